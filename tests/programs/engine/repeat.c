/* `repeat WHAT BYTES TIMES` does one thing so many times, for a test that counts what that costs.
 * pingpong, put, get: between ranks 0 and 1. burst: every rank sends to rank 0, which is busy at first.
 * exchange: each rank sends to the next before it receives. */
#include <unistd.h>

#include "mpi/check.h"

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    learn_ranks();
    const char *what = argv[1];
    int count = atoi(argv[2]) / sizeof(int), times = atoi(argv[3]), is_put = !strcmp(what, "put");
    int *out = filled(count, rank, 0), *in = blank(count), *part = filled(count, rank, 0);
    MPI_Win window;
    MPI_Win_create(part, count * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(WORLD);
    if (!strcmp(what, "pingpong")) {
        EACH(turn, 2 * times) {
            if (turn % 2 == rank) MPI_Send(out, count, MPI_INT, right, 0, WORLD);
            else MPI_Recv(in, count, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        }
        HOLDS(in, count, left, 0);
    } else if (!strcmp(what, "exchange")) {
        EACH(round, times) {
            EACH(i, count) out[i] = pattern(rank, round, i);
            MPI_Send(out, count, MPI_INT, right, 0, WORLD);
            memset(out, 0, count * sizeof(int));
            MPI_Recv(in, count, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
            HOLDS(in, count, left, round);
        }
    } else if (!strcmp(what, "burst")) {
        if (rank == 0) usleep(200000);
        EACH(round, times) {
            if (rank > 0) MPI_Send(out, count, MPI_INT, 0, 0, WORLD);
            else EACH(other, size - 1) {
                MPI_Recv(in, count, MPI_INT, other + 1, 0, WORLD, MPI_STATUS_IGNORE);
                HOLDS(in, count, other + 1, 0);
            }
        }
    } else if (rank == 0) {
        EACH(round, times) {
            if (is_put) MPI_Put(out, count, MPI_INT, 1, 0, count, MPI_INT, window);
            else MPI_Get(in, count, MPI_INT, 1, 0, count, MPI_INT, window);
            MPI_Win_flush(1, window);
        }
        if (!is_put) HOLDS(in, count, 1, 0);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (is_put) HOLDS(part, count, 0, 0);
    return finish();
}
