/* Finalizes from atexit, and forks a child that leaves through exit, and so runs that handler too. */
#include <mpi.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void finalize(void) { MPI_Finalize(); }

int main(int argc, char **argv) {
    int status;
    MPI_Init(&argc, &argv);
    atexit(finalize);
    MPI_Barrier(MPI_COMM_WORLD);
    if (fork() == 0)
        exit(0);
    wait(&status);
    MPI_Barrier(MPI_COMM_WORLD);
    return status != 0;
}
