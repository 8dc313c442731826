/* bystander FILE: rank 0's send to rank 1, which stays outside MPI until FILE exists, must end although rank 2
 * never lets rank 0 be idle. */
#include "mpi/check.h"
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Request request;
    int done = 0, stop = 0;
    start();
    if (rank == 1) MPI_Irecv(NULL, 0, MPI_INT, 0, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        usleep(50000);
        MPI_Issend(NULL, 0, MPI_INT, 1, 0, WORLD, &request);
        while (!stop) {
            MPI_Request echo;
            stop = done;
            /* The answer is there before each test. */
            MPI_Irecv(NULL, 0, MPI_INT, 2, 0, WORLD, &echo);
            MPI_Send(&stop, 1, MPI_INT, 2, 0, WORLD);
            usleep(200);
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
            MPI_Wait(&echo, MPI_STATUS_IGNORE);
        }
        fclose(fopen(argv[1], "w"));
    }
    while (rank == 1 && access(argv[1], F_OK)) usleep(10000);
    if (rank == 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
    while (rank == 2 && !stop) MPI_Recv(&stop, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    return finish();
}
