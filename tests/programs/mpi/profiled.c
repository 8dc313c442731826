/* Calls MPI_Send and MPI_Barrier once, among calls that an MPI might build out of those two. */
#include "check.h"

int main(void) {
    MPI_Comm copy;
    start();
    int value = rank;
    MPI_Comm_dup(WORLD, &copy);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, right, 0, left, 0, copy, MPI_STATUS_IGNORE);
    if (rank == 0) MPI_Send(&value, 1, MPI_INT, 1, 0, copy);
    if (rank == 1) MPI_Recv(&value, 1, MPI_INT, 0, 0, copy, MPI_STATUS_IGNORE);
    EQUAL(value, size - 1);
    MPI_Barrier(copy);
    MPI_Comm_free(&copy);
    return finish();
}
