/* The time of a cheap MPI call. The difference between these two runs is what profiling costs:
 *   mpirun -n 2 ./calls
 *   mpirun -n 2 --profile DIR ./calls
 */
#include <mpi.h>
#include <stdio.h>

enum { CALLS = 100000, REPEATS = 50 };

static MPI_Win window;
static double value;

static void put(void) { MPI_Put(&value, 1, MPI_DOUBLE, 1, 0, 1, MPI_DOUBLE, window); }

static void probe(void) {
    int has_come;
    MPI_Iprobe(1, 0, MPI_COMM_WORLD, &has_come, MPI_STATUS_IGNORE);
}

static void time_calls(const char *name, void (*call)(void)) {
    double best = 1e9;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        double start = MPI_Wtime();
        for (int index = 0; index < CALLS; index++)
            call();
        double time = MPI_Wtime() - start;
        best = time < best ? time : best;
    }
    printf("%s %.1f ns\n", name, best / CALLS * 1e9);
}

int main(int argc, char **argv) {
    int rank;
    double *base;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate(sizeof value, sizeof value, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    MPI_Win_lock_all(0, window);
    if (rank == 0) {
        time_calls("MPI_Put", put);
        time_calls("MPI_Iprobe", probe);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
