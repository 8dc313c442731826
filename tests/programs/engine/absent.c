/* absent FILE: transfers finish while the rank at the other end stays outside MPI. That rank waits for
 * FILE, which the other makes once its own calls have returned, so no progress means no end. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { LONG = 1 << 20, MANY = 5000 };
static int data[LONG];
static MPI_Request requests[MANY];
static MPI_Status statuses[MANY];

static void stay_away(const char *file, int pending) {
    while (unlink(file) != 0) usleep(1000);
    MPI_Waitall(pending, requests, statuses);
}

static void call_back(const char *file) { fclose(fopen(file, "w")); }

int main(int argc, char **argv) {
    int rank, done = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    /* The sender of a long message is away, and the receiver only tests. */
    if (rank == 0) {
        for (int i = 0; i < LONG; i++) data[i] = i;
        MPI_Isend(data, LONG, MPI_INT, 1, 0, MPI_COMM_WORLD, requests);
        stay_away(argv[1], 1);
    } else {
        MPI_Irecv(data, LONG, MPI_INT, 0, 0, MPI_COMM_WORLD, requests);
        while (!done) MPI_Test(requests, &done, MPI_STATUS_IGNORE);
        assert(data[LONG - 1] == LONG - 1);
        call_back(argv[1]);
    }
    MPI_Barrier(MPI_COMM_WORLD);

    /* The receiver of a long message is away. */
    if (rank == 0) {
        data[LONG - 1] = 0;
        MPI_Irecv(data, LONG, MPI_INT, 1, 0, MPI_COMM_WORLD, requests);
        stay_away(argv[1], 1);
        assert(data[LONG - 1] == LONG - 1);
    } else {
        MPI_Send(data, LONG, MPI_INT, 0, 0, MPI_COMM_WORLD);
        call_back(argv[1]);
    }
    MPI_Barrier(MPI_COMM_WORLD);

    /* The sender is away with more short messages than the transport holds. */
    if (rank == 0) {
        for (int i = 0; i < MANY; i++) MPI_Isend(data + i, 256, MPI_INT, 1, 0, MPI_COMM_WORLD, requests + i);
        stay_away(argv[1], MANY);
    } else {
        usleep(50000);
        for (int i = 0; i < MANY; i++) {
            MPI_Recv(data, 256, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            assert(data[0] == i);
        }
        call_back(argv[1]);
    }

    /* A receiver that has gone to sleep is woken. */
    if (rank == 0) usleep(200000);
    MPI_Bcast(&rank, 1, MPI_INT, 0, MPI_COMM_WORLD);
    assert(rank == 0);
    return MPI_Finalize();
}
