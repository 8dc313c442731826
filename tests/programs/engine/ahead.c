/* ahead PATTERN BYTES COUNT: ranks run ahead of one that is busy at first. Each prints how many MiB it grew by.
 * With a pattern that starts with "first", all ranks send everything before any receives, and nothing is printed. */
#include "mpi/check.h"
#include <sys/resource.h>
#include <unistd.h>

enum { DATA, LATER };
static int bytes, count;
static unsigned char *data, *other;

static long peak_mib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss >> 10;
}

static void be_busy(int who) {
    if (rank == who) usleep(700000);
}

static void send_one(int to, int number) {
    if (bytes) data[0] = data[bytes - 1] = number;
    MPI_Send(data, bytes, MPI_BYTE, to, DATA, WORLD);
}

static void receive_one(int from, int number) {
    MPI_Recv(other, bytes, MPI_BYTE, from, DATA, WORLD, MPI_STATUS_IGNORE);
    if (bytes) CHECK(other[0] == (unsigned char)number && other[bytes - 1] == other[0]);
}

static void many_to_one(void) {
    be_busy(0);
    EACH(i, count) {
        if (rank > 0) send_one(0, i);
        else EACH(from, size - 1) receive_one(from + 1, i);
    }
}

static void isend_and_test(void) {
    be_busy(0);
    EACH(i, count) {
        MPI_Request request;
        int done = 0;
        if (rank == 0) MPI_Irecv(other, bytes, MPI_BYTE, 1, DATA, WORLD, &request);
        else MPI_Isend(data, bytes, MPI_BYTE, 0, DATA, WORLD, &request);
        while (!done) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
}

static void pipeline(void) {
    be_busy(size - 1);
    EACH(i, count) {
        if (rank > 0) receive_one(rank - 1, i);
        if (rank < size - 1) send_one(rank + 1, i);
    }
}

/* The receiver waits within MPI all the while, but for a third rank. */
static void waiting_elsewhere(int source) {
    be_busy(2);
    if (rank == 2) MPI_Send(NULL, 0, MPI_BYTE, 0, LATER, WORLD);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, source, LATER, WORLD, MPI_STATUS_IGNORE);
    if (rank < 2) EACH(i, count) rank ? send_one(0, i) : receive_one(1, i);
}

/* It works between its looks for a message that will come only after the flood. */
static void working_and_probing(void) {
    int found;
    if (rank == 0) EACH(i, 3000) usleep(200), MPI_Iprobe(1, LATER, WORLD, &found, MPI_STATUS_IGNORE);
    EACH(i, count) rank ? send_one(0, i) : receive_one(1, i);
}

/* The partitions are marked one by one, backwards. */
static void partitions(void) {
    MPI_Request request;
    unsigned char *all = calloc(count, bytes);
    if (rank) MPI_Psend_init(all, count, bytes, MPI_BYTE, 0, DATA, WORLD, MPI_INFO_NULL, &request);
    else MPI_Precv_init(all, 1, count * bytes, MPI_BYTE, 1, DATA, WORLD, MPI_INFO_NULL, &request);
    be_busy(0);
    MPI_Start(&request);
    if (rank) for (int i = count - 1; i >= 0; i--) all[i * bytes] = i, MPI_Pready(i, request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EACH(i, count) EQUAL(all[i * bytes], i % 256);
}

static void collective(int reduces) {
    be_busy(0);
    EACH(i, count) {
        if (reduces) MPI_Reduce(data, other, bytes, MPI_UNSIGNED_CHAR, MPI_MAX, 0, WORLD);
        else MPI_Bcast(data, bytes, MPI_BYTE, 1, WORLD);
    }
}

static void first_in_a_ring(void) {
    EACH(i, count) send_one(right, i);
    EACH(i, count) receive_one(left, i);
}

static void first_with_requests(void) {
    MPI_Request *requests = calloc(count, sizeof *requests);
    memset(data, 7, bytes);
    EACH(i, count) MPI_Isend(data, bytes, MPI_BYTE, right, DATA, WORLD, requests + i);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    memset(data, 0, bytes);
    EACH(i, count) receive_one(left, 7);
}

static void first_and_then_a_barrier(void) {
    if (rank == 1) EACH(i, count) send_one(0, i);
    MPI_Barrier(WORLD);
    if (rank == 0) EACH(i, count) receive_one(1, i);
}

static void first_to_one_that_polls(void) {
    int found = 0;
    if (rank == 1) EACH(i, count) send_one(0, i);
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, LATER, WORLD);
    if (rank != 0) return;
    while (!found) MPI_Iprobe(MPI_ANY_SOURCE, LATER, WORLD, &found, MPI_STATUS_IGNORE);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, LATER, WORLD, MPI_STATUS_IGNORE);
    EACH(i, count) receive_one(1, i);
}

/* Nothing shows that the receiver waits for the sender, and not for the two that never come to rest. */
static void first_beside_others_at_work(void) {
    int stop = 0, theirs = 0;
    if (rank == 1) EACH(i, count) send_one(0, i);
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, LATER, WORLD);
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, LATER, WORLD, MPI_STATUS_IGNORE), MPI_Send(NULL, 0, MPI_BYTE, 2, LATER, WORLD);
    if (rank == 0) EACH(i, count) receive_one(1, i);
    while (rank > 1 && !stop && !theirs) {
        usleep(1000);
        if (rank == 2) MPI_Iprobe(0, LATER, WORLD, &stop, MPI_STATUS_IGNORE);
        MPI_Sendrecv(&stop, 1, MPI_INT, rank ^ 1, DATA, &theirs, 1, MPI_INT, rank ^ 1, DATA, WORLD, MPI_STATUS_IGNORE);
    }
}

#define PATTERN(name, call) if (!strcmp(argv[1], name)) is_known = 1, call

int main(int argc, char **argv) {
    int is_known = 0;
    start();
    bytes = atoi(argv[2]), count = atoi(argv[3]);
    data = calloc(bytes + 1, 1), other = calloc(bytes + 1, 1);
    MPI_Barrier(WORLD);
    long before = peak_mib();
    PATTERN("send", many_to_one());
    PATTERN("test", isend_and_test());
    PATTERN("pipeline", pipeline());
    PATTERN("elsewhere", waiting_elsewhere(2));
    PATTERN("anywhere", waiting_elsewhere(MPI_ANY_SOURCE));
    PATTERN("probing", working_and_probing());
    PATTERN("partitions", partitions());
    PATTERN("bcast", collective(0));
    PATTERN("reduce", collective(1));
    PATTERN("first", first_in_a_ring());
    PATTERN("first-requests", first_with_requests());
    PATTERN("first-barrier", first_and_then_a_barrier());
    PATTERN("first-polls", first_to_one_that_polls());
    PATTERN("first-unsure", first_beside_others_at_work());
    CHECK(is_known);
    if (strncmp(argv[1], "first", 5)) printf("%ld\n", peak_mib() - before);
    return MPI_Finalize();
}
