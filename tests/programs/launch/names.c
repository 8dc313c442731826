/* Rank 0 publishes a name, which every rank looks up before and after it is withdrawn. */

#include <assert.h>
#include <mpi.h>
#include <string.h>

int main(int argc, char **argv) {
    char port[MPI_MAX_PORT_NAME];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    assert(rank > 0 || MPI_Publish_name("ocean", MPI_INFO_NULL, "pier#7") == MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    assert(MPI_Lookup_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS && !strcmp(port, "pier#7"));
    MPI_Barrier(MPI_COMM_WORLD);
    assert(rank > 0 || MPI_Unpublish_name("ocean", MPI_INFO_NULL, port) == MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    assert(MPI_Lookup_name("ocean", MPI_INFO_NULL, port) != MPI_SUCCESS);
    return MPI_Finalize();
}
