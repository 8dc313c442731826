/* Every rank takes tickets from a counter at the next rank, and adds to a long array there, until the file that the
 * argument names appears. Then no ticket may be missing or repeated, and every sum must be exact. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { WORDS = 12000, TICKETS_PER_ROUND = 10 };
static long memory[1 + WORDS], ones[WORDS], seen[WORDS];

int main(int argc, char **argv) {
    int rank, size, stop = 0;
    long rounds = 0, ticket;
    MPI_Win win;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size;
    for (int i = 0; i < WORDS; i++) ones[i] = 1;
    MPI_Win_create(memory, sizeof memory, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    if (rank == 0) puts("counting"), fflush(stdout);
    for (; !stop; rounds++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
        for (int i = 0; i < TICKETS_PER_ROUND; i++) {
            MPI_Fetch_and_op(ones, &ticket, MPI_LONG, next, 0, MPI_SUM, win);
            MPI_Win_flush(next, win);
            assert(ticket == rounds * TICKETS_PER_ROUND + i);
        }
        MPI_Accumulate(ones, WORDS, MPI_LONG, next, 1, WORDS, MPI_LONG, MPI_SUM, win);
        MPI_Win_flush(next, win);
        MPI_Get(seen, WORDS, MPI_LONG, next, 1, WORDS, MPI_LONG, win);
        MPI_Win_unlock(next, win);
        for (int i = 0; i < WORDS; i++) assert(seen[i] == rounds + 1);
        stop = rank == 0 && access(argv[1], F_OK) == 0;
        MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Win_free(&win);
    assert(memory[0] == rounds * TICKETS_PER_ROUND);
    if (rank == 0) puts("the counters are exact");
    return MPI_Finalize();
}
