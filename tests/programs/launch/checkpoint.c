/* Runs until SIGTERM, and then saves its work: it says "saving", and "saved" once the file `go` exists. */

#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static volatile sig_atomic_t is_told;

static void note(int signal) { is_told = signal; }

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Init(&argc, &argv);
    signal(SIGTERM, note);
    puts("ready");
    while (!is_told) usleep(10000);
    puts("saving");
    while (access("go", F_OK) != 0) usleep(10000);
    MPI_Barrier(MPI_COMM_WORLD);
    puts("saved");
    return MPI_Finalize();
}
