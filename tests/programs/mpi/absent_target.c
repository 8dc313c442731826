/* Rank 0 sleeps outside MPI until the last rank has made all its accesses, and says so in the window itself.
 * With an argument, it prints how long the rounds of fetch-and-add took. */
#include <unistd.h>

#include "check.h"

enum { ROUNDS = 2000, BULK = 1 << 20, COUNTER = 0, DONE = 1, DATA = 2 };

static void work_on(MPI_Win win, int timed) {
    int one = 1, seen, *out = filled(BULK, rank, 0), *in = blank(BULK);
    double began = MPI_Wtime();
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    EACH(round, ROUNDS) {
        MPI_Fetch_and_op(&one, &seen, MPI_INT, 0, COUNTER, MPI_SUM, win);
        MPI_Win_flush(0, win);
        EQUAL(seen, round);
    }
    if (timed) printf("%d rounds in %.3f s\n", ROUNDS, MPI_Wtime() - began);
    MPI_Put(out, BULK, MPI_INT, 0, DATA, BULK, MPI_INT, win);
    MPI_Win_flush(0, win);
    MPI_Get(in, BULK, MPI_INT, 0, DATA, BULK, MPI_INT, win);
    MPI_Win_unlock(0, win);
    HOLDS(in, BULK, rank, 0);
    MPI_Win_lock_all(0, win);
    MPI_Accumulate(&one, 1, MPI_INT, 0, DONE, 1, MPI_INT, MPI_REPLACE, win);
    MPI_Win_unlock_all(win);
}

int main(int argc, char **argv) {
    volatile int *memory = calloc(DATA + BULK, sizeof(int));
    MPI_Win win;
    (void)argv;
    start();
    MPI_Win_create((void *)memory, sizeof(int) * (DATA + BULK), sizeof(int), MPI_INFO_NULL, WORLD, &win);
    if (rank == size - 1) work_on(win, argc > 1);
    for (int naps = 0; rank == 0 && !memory[DONE]; naps++) {
        CHECK(naps < 3000);
        usleep(10000);
    }
    MPI_Win_free(&win);
    if (rank == 0) EQUAL(memory[COUNTER], ROUNDS);
    return finish();
}
