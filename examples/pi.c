/* Integrates 4 / (1 + x^2) from 0 to 1, which is pi. Each rank sums its share of the strips. */

#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    const long strips = 100000000;
    char host[MPI_MAX_PROCESSOR_NAME], library[MPI_MAX_LIBRARY_VERSION_STRING];
    int rank, size, length;
    double share = 0, pi;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);

    double start = MPI_Wtime();
    for (long strip = rank; strip < strips; strip += size) {
        double x = (strip + 0.5) / strips;
        share += 4 / (1 + x * x);
    }
    share /= strips;
    printf("rank %d of %d on %s: my share is %.10f\n", rank, size, host, share);
    MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);

    if (rank == 0) {
        MPI_Get_library_version(library, &length);
        printf("pi is %.10f, in %.2f s on %s\n", pi, MPI_Wtime() - start, library);
    }
    MPI_Finalize();
    return 0;
}
