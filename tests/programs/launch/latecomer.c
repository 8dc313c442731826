/* Every rank says "ready", and waits until the file that the argument names exists. Only then does it call
   MPI_Init or, with a second argument, first talk to the other ranks. Either needs the launcher. */

#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int early = argc > 2, rank, sum;
    if (early)
        MPI_Init(NULL, NULL);
    printf("ready\n");
    while (access(argv[1], F_OK) != 0)
        usleep(10000);
    if (!early)
        MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d\n", sum);
    MPI_Finalize();
    return 0;
}
