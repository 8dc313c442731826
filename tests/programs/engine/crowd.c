/* Two ranks swap half a million synchronous sends, all of them pending at once. */
#include <mpi.h>

enum { MESSAGES = 500000 };
static int out[MESSAGES], in[MESSAGES];
static MPI_Request requests[2][MESSAGES];

int main(int argc, char **argv) {
    int rank, wrong = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < MESSAGES; i++) {
        out[i] = i + rank;
        MPI_Issend(out + i, 1, MPI_INT, 1 - rank, i, MPI_COMM_WORLD, &requests[0][i]);
    }
    for (int i = MESSAGES - 1; i >= 0; i--)
        MPI_Irecv(in + i, 1, MPI_INT, 1 - rank, i, MPI_COMM_WORLD, &requests[1][i]);
    for (int half = 0; half < 2; half++)
        MPI_Waitall(MESSAGES, requests[half], MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++)
        wrong |= in[i] != i + 1 - rank;
    MPI_Finalize();
    return wrong;
}
