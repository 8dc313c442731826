/* Rank 1 stops itself. Meanwhile rank 0 receives 1 MiB from it, and puts and gets. Rank 0 prints the other's process id,
 * and begins once the file that is its argument exists. */
#include <signal.h>
#include <unistd.h>

#include "mpi/check.h"

enum { LONG = 1 << 18 };

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    learn_ranks();
    int *part = blank(LONG), *message = rank ? filled(LONG, 1, 0) : blank(LONG), pid = getpid();
    MPI_Win window;
    MPI_Win_create(part, LONG * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Bcast(&pid, 1, MPI_INT, 1, WORLD);
    /* Connecting needs both ranks, and their first dials may cross. */
    EACH(round, 20) usleep(5000), MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Request request;
        MPI_Isend(message, LONG, MPI_INT, 0, 0, WORLD, &request);
        raise(SIGSTOP);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        printf("stops %d\n", pid), fflush(stdout);
        for (int waited = 0; access(argv[1], F_OK); waited++) CHECK(waited < 60000), usleep(2000);
        MPI_Recv(message, LONG, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        HOLDS(message, LONG, 1, 0);
        for (int count = 1; count <= LONG; count *= 64) {
            int *back = blank(count);
            MPI_Put(message, count, MPI_INT, 1, 0, count, MPI_INT, window);
            MPI_Win_flush(1, window);
            MPI_Get(back, count, MPI_INT, 1, 0, count, MPI_INT, window);
            MPI_Win_flush(1, window);
            HOLDS(back, count, 1, 0);
        }
        puts("received, put and got"), fflush(stdout);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 1) HOLDS(part, LONG, 1, 0);
    return finish();
}
