/* `parting FILE`: all ranks but the first enter MPI_Finalize at once. The first follows once the file exists, so that
 * links can be cut in the middle of finalizing. It takes the others' last messages first, and prints its stall. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int rank, size, word;
    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank > 0) {
        MPI_Send(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
        puts("parting");
        return MPI_Finalize();
    }
    while (access(argv[1], F_OK) != 0) usleep(20000);
    double start = now();
    for (int from = 1; from < size; from++) {
        MPI_Recv(&word, 1, MPI_INT, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        assert(word == from);
    }
    MPI_Finalize();
    printf("finalized; the longest stall was %.2f s\n", now() - start);
}
