/* A forked child uses its stack and heap, while windows that lie in them are open. */
#include <sys/wait.h>
#include <unistd.h>

#include "mpi/check.h"

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    learn_ranks();
    int on_stack[2] = {0, 7}, *parts[2] = {on_stack, blank(2)}, status;
    parts[1][1] = 7;
    MPI_Win windows[2];
    EACH(i, 2) {
        MPI_Win_create(parts[i], sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &windows[i]);
        EACH(round, 20) {
            MPI_Win_fence(0, windows[i]);
            MPI_Put(&rank, 1, MPI_INT, right, 0, 1, MPI_INT, windows[i]);
        }
        MPI_Win_fence(0, windows[i]);
        CHECK(parts[i][0] == left);
    }
    pid_t child = fork();
    if (child == 0) _exit(parts[0][1] + parts[1][1]);
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 14);
    EACH(i, 2) MPI_Win_free(&windows[i]);
    return finish();
}
