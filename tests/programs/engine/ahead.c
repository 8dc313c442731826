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

/* The receiver polls a flag, which the sender sets once all its sends have returned. */
static void first_to_one_that_polls_a_window(int holder) {
    int *flag, one = 1, seen = 0;
    MPI_Win window;
    MPI_Win_allocate(sizeof *flag, sizeof *flag, MPI_INFO_NULL, WORLD, &flag, &window);
    *flag = 0;
    MPI_Win_lock_all(0, window), MPI_Barrier(WORLD);
    if (rank == 1) EACH(i, count) send_one(0, i);
    if (rank == 1) MPI_Accumulate(&one, 1, MPI_INT, holder, 0, 1, MPI_INT, MPI_REPLACE, window);
    while (rank == 0 && !seen) MPI_Fetch_and_op(NULL, &seen, MPI_INT, holder, 0, MPI_NO_OP, window), MPI_Win_flush(holder, window);
    MPI_Win_unlock_all(window);
    if (rank == 0) EACH(i, count) receive_one(1, i);
    MPI_Win_free(&window);
}

static void first_to_one_that_polls_a_file(int reads) {
    char name[64], seen = 0;
    int pid = getpid();
    MPI_Offset length = 0;
    MPI_File file;
    MPI_Bcast(&pid, 1, MPI_INT, 0, WORLD), sprintf(name, "/tmp/hawser-ahead-%d", pid);
    MPI_File_open(WORLD, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_atomicity(file, 1);
    if (rank == 1) EACH(i, count) send_one(0, i);
    if (rank == 1) MPI_File_write_at(file, 0, "!", 1, MPI_CHAR, MPI_STATUS_IGNORE);
    while (rank == 0 && !seen && !length) {
        usleep(100);
        if (reads) MPI_File_read_at(file, 0, &seen, 1, MPI_CHAR, MPI_STATUS_IGNORE);
        else MPI_File_get_size(file, &length);
    }
    if (rank == 0) EACH(i, count) receive_one(1, i);
    MPI_File_close(&file);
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
    PATTERN("first-own-window", first_to_one_that_polls_a_window(0));
    PATTERN("first-their-window", first_to_one_that_polls_a_window(1));
    PATTERN("first-file-size", first_to_one_that_polls_a_file(0));
    PATTERN("first-file-read", first_to_one_that_polls_a_file(1));
    PATTERN("first-unsure", first_beside_others_at_work());
    CHECK(is_known);
    if (strncmp(argv[1], "first", 5)) printf("%ld\n", peak_mib() - before);
    return MPI_Finalize();
}
