/* selftest CHECK [FILE] */

#include <stdio.h>
#include <string.h>

#include "selftest.h"

int rank, size, ranks_per_host, hosts;

int rank_after(int distance) { return ((rank + distance) % size + size) % size; }

static void learn_layout(void) {
    MPI_Comm host;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &ranks_per_host);
    MPI_Comm_free(&host);
    MPI_Allreduce(MPI_IN_PLACE, &ranks_per_host, 1, MPI_INT, MPI_MAX, WORLD);
    hosts = size / ranks_per_host;
}

int main(int argc, char **argv) {
    const char *check = argc > 1 ? argv[1] : "";
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (size < 2) fail("this program is only for hawser selftest to run");
    if (strcmp(check, "failover") == 0) {
        check_failover();
    } else {
        step("making the first connections");
        learn_layout();
        if (strcmp(check, "messages") == 0) check_messages(), time_messages();
        else if (strcmp(check, "collectives") == 0) check_collectives(), time_collectives();
        else if (strcmp(check, "one-sided") == 0) check_one_sided(), time_one_sided();
        else if (strcmp(check, "files") == 0 && argc > 2) check_files(argv[2]);
        else if (strcmp(check, "gpu") == 0) check_gpus();
        else fail("there is no check called \"%s\"", check);
    }
    step("finalizing");
    MPI_Finalize();
    conclude();
    return 0;
}
