/* flood BYTES: rank 0 starts a million sends that rank 1 leaves unreceived. Rank 1 prints how many bytes
 * of memory each one cost it, then takes one from the far end of the queue and the first thousand. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { SENDS = 1000000, CHECKED = 1000, LAST = SENDS };

static long peak_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

int main(int argc, char **argv) {
    int rank, bytes = atoi(argv[1]);
    unsigned char *data = malloc(bytes + CHECKED);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < bytes + CHECKED; i++) data[i] = rank == 0 ? i : 0;
    long before = peak_bytes();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        for (int tag = 0; tag < SENDS; tag++) {
            MPI_Request request;
            MPI_Isend(data + tag % CHECKED, bytes, MPI_BYTE, 1, tag, MPI_COMM_WORLD, &request);
            MPI_Request_free(&request);
        }
        MPI_Send(NULL, 0, MPI_BYTE, 1, LAST, MPI_COMM_WORLD);
    } else {
        /* Searching the whole queue builds its index, which counts too. */
        MPI_Recv(NULL, 0, MPI_BYTE, 0, LAST, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        printf("%ld\n", (peak_bytes() - before + SENDS - 1) / SENDS);
        for (int i = -1; i < CHECKED; i++) {
            MPI_Status status;
            MPI_Recv(data, bytes, MPI_BYTE, 0, i < 0 ? SENDS - 1 : MPI_ANY_TAG, MPI_COMM_WORLD, &status);
            assert(status.MPI_TAG == (i + SENDS) % SENDS);
            assert(data[bytes - 1] == (unsigned char)(status.MPI_TAG % CHECKED + bytes - 1));
        }
    }
    return MPI_Finalize();
}
