/* Runs until it is ended, unless it has been started again as often as its argument says. */
#include <unistd.h>

#include "../mpi/check.h"

int main(int argc, char **argv) {
    char host[MPI_MAX_PROCESSOR_NAME], line[80] = "";
    int length, count = atoi(getenv("HAWSER_RESTART"));
    start();
    MPI_Get_processor_name(host, &length);
    if (rank == 0 && fgets(line, sizeof line, stdin)) printf("start %d reads %s", count, line);
    printf("start %d: rank %d of %d on %s\n", count, rank, size, host);
    fflush(stdout);
    do {
        MPI_Barrier(WORLD);
        usleep(10000);
    } while (count < atoi(argv[1]));
    MPI_Finalize();
}
