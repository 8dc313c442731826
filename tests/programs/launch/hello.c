/* Prints "RANK of SIZE, sum S, on LIBRARY". With an argument, rank 0 also runs that command after MPI_Init.
 * Built as a shared library, it is what loader.c calls. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    char library[MPI_MAX_LIBRARY_VERSION_STRING];
    int rank, size, sum, length, status = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_library_version(library, &length);
    if (argc > 1 && rank == 0)
        status = system(argv[1]);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of %d, sum %d, on %.6s\n", rank, size, sum, library);
    MPI_Finalize();
    return status != 0;
}
