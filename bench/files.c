/* MPI-IO in the current folder. For each case it prints the fewest milliseconds of processor time, summed over the
 * ranks, and of time by the clock, that one of five tries took. */
#include <mpi.h>
#include <stdio.h>
#include <time.h>

enum { DOUBLES = 1 << 20, TRIES = 5 };

static int rank, size;
static double values[DOUBLES];

static MPI_File create(void) {
    MPI_File file;
    MPI_File_open(MPI_COMM_WORLD, "bench.data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    return file;
}

/* Each rank writes 8 MiB in runs of `run` doubles. They take turns, and leave `holes` turns out. */
static void strided(int run, int holes, int is_collective) {
    MPI_File file = create();
    MPI_Datatype runs;
    MPI_Type_vector(DOUBLES / run, run, run * (size + holes), MPI_DOUBLE, &runs);
    MPI_Type_commit(&runs);
    MPI_File_set_view(file, 8L * run * rank, MPI_DOUBLE, runs, "native", MPI_INFO_NULL);
    (is_collective ? MPI_File_write_all : MPI_File_write)(file, values, DOUBLES, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Type_free(&runs);
}

static void contiguous(int calls) {
    MPI_File file = create();
    for (long at = 0; at < DOUBLES; at += DOUBLES / calls)
        MPI_File_write_at(file, 8 * (rank * DOUBLES + at), values, DOUBLES / calls, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

static void open_and_close(int times) {
    for (MPI_File file; times--; MPI_File_close(&file)) file = create();
}

#define MEASURE(name, work)                                                                   \
    do {                                                                                      \
        double best[2] = {1e9, 1e9};                                                          \
        for (int try = 0; try < TRIES; try++) {                                               \
            MPI_Barrier(MPI_COMM_WORLD);                                                      \
            double spent[2] = {clock(), MPI_Wtime()};                                         \
            work;                                                                             \
            spent[0] = (clock() - spent[0]) / CLOCKS_PER_SEC, spent[1] = MPI_Wtime() - spent[1]; \
            MPI_Allreduce(MPI_IN_PLACE, spent, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);       \
            for (int i = 0; i < 2; i++) best[i] = spent[i] < best[i] ? spent[i] : best[i];    \
            if (rank == 0) MPI_File_delete("bench.data", MPI_INFO_NULL);                      \
        }                                                                                     \
        if (rank == 0) printf("%-44s %8.1f %8.1f\n", name, 1e3 * best[0], 1e3 * best[1]);     \
    } while (0)

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    for (int i = 0; i < DOUBLES; i++) values[i] = i;
    MEASURE("independent, runs of 8 bytes", strided(1, 1, 0));
    MEASURE("independent, runs of 1 KiB", strided(128, 1, 0));
    MEASURE("independent, runs of 4 KiB", strided(512, 1, 0));
    MEASURE("collective, runs of 1 KiB with holes", strided(128, 1, 1));
    MEASURE("contiguous, in one call", contiguous(1));
    MEASURE("contiguous, in calls of 512 bytes", contiguous(1 << 14));
    MEASURE("100 opens and closes", open_and_close(100));
    MEASURE("collective, runs of 8 bytes", strided(1, 0, 1));
    MEASURE("collective, runs of 8 bytes with holes", strided(1, 1, 1));
    return MPI_Finalize();
}
