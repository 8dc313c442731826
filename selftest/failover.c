/* Two ranks keep traffic of every kind in flight, while the first has Hawser fail the path between them.
 * Only that one connection is closed. No link, and no other process, notices. */

#include <stdio.h>
#include <string.h>

#include "selftest.h"

/* Private to Hawser: see hawser-abi's drill.rs. */
void Hawser_fail_path(int world_rank);
void Hawser_end_failures(void);
void Hawser_name_path(int world_rank, char *name, size_t room);

enum { LONG = MIB, SHORT = 64, SHORTS = 32, NAME = 96, MOST_FAILURES = 16, ATTEMPTS = 5 };
/* A route is retried at least every 10 s. */
static const double RETURN_SECONDS = 15;
enum order { STOP, EXCHANGE, EXCHANGE_AND_FAIL };

static MPI_Win window;
static word *counter, *out, *in;
static int rounds;

/* Returns the seconds that it took. */
static double exchange(enum order order) {
    const word one = 1;
    int other = 1 - rank, is_done;
    MPI_Request requests[2 * (1 + SHORTS)];
    fill(out, LONG + SHORTS * SHORT, seed(rank, other, ++rounds));
    double began = MPI_Wtime();
    for (int index = 0; index <= SHORTS; index++) {
        size_t start = index ? LONG + (index - 1) * SHORT : 0, count = index ? SHORT : LONG;
        MPI_Irecv(in + start, count, WORD, other, 1, WORLD, &requests[2 * index]);
        MPI_Isend(out + start, count, WORD, other, 1, WORLD, &requests[2 * index + 1]);
    }
    /* Once a short message is here, the long one before it is on its way. */
    for (is_done = 0; !is_done;) MPI_Request_get_status(requests[2], &is_done, MPI_STATUS_IGNORE);
    MPI_Accumulate(&one, 1, WORD, other, 0, 1, WORD, MPI_SUM, window);
    if (rank == 0 && order == EXCHANGE_AND_FAIL) Hawser_fail_path(other);
    MPI_Win_flush(other, window);
    MPI_Waitall(COUNT(requests), requests, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
    double seconds = MPI_Wtime() - began;
    expect(in, LONG + SHORTS * SHORT, seed(other, rank, rounds), other);
    MPI_Win_sync(window);
    if (*counter != (word)rounds) fail("%d accumulates were made, and %llu took effect", rounds, (unsigned long long)*counter);
    return seconds;
}

/* Rank 0's side. It leaves the name of the path in `path`. */
static double lead(enum order order, char *path) {
    int message = order;
    MPI_Send(&message, 1, MPI_INT, 1, 0, WORLD);
    double seconds = order == STOP ? 0 : exchange(order);
    Hawser_name_path(1, path, NAME);
    return seconds;
}

static void follow(void) {
    for (;;) {
        int order;
        MPI_Recv(&order, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        if (order == STOP) return;
        exchange(order);
    }
}

static int is_among(const char *path, char paths[][NAME], int count) {
    while (count-- > 0)
        if (strcmp(path, paths[count]) == 0) return 1;
    return 0;
}

/* Fails one path after another, down to TCP, and then waits for traffic to return to one of them. */
static void drill(void) {
    char failed[MOST_FAILURES][NAME], path[NAME];
    int failures = 0;
    double longest = 0;
    lead(EXCHANGE, path);
    if (!*path) fail("no network path leads to rank 1");
    remark("%s", path);
    do {
        strcpy(failed[failures], path);
        step("failing the path over %s", path);
        /* The other rank dials too, and knows no reason to avoid those that have failed. */
        for (int attempt = 0; attempt < ATTEMPTS && is_among(path, failed, failures + 1); attempt++) {
            double seconds = lead(EXCHANGE_AND_FAIL, path);
            longest = seconds > longest ? seconds : longest;
        }
        if (is_among(path, failed, failures + 1)) break;
        remark(", then %s", path);
        failures++;
    } while (failures < MOST_FAILURES && !strstr(path, "TCP"));
    Hawser_end_failures();
    figure("longest exchange with a failure in it", longest * 1e3, "ms");
    if (failures == 0) {
        remark(" was connected again, since there is no other route");
    } else {
        step("waiting for traffic to return to %s", failed[0]);
        for (double began = MPI_Wtime(); !is_among(path, failed, failures); lead(EXCHANGE, path))
            if (MPI_Wtime() - began > RETURN_SECONDS) fail("it is still on %s after %.0f s", path, RETURN_SECONDS);
        remark(", and back to %s", path);
    }
    lead(STOP, path);
}

void check_failover(void) {
    if (size != 2) fail("this check takes two ranks");
    step("connecting");
    /* Rank 0 dials, so that the path is the one that it will want back. */
    if (rank == 0) MPI_Ssend(NULL, 0, WORD, 1, 0, WORLD);
    else MPI_Recv(NULL, 0, WORD, 0, 0, WORLD, MPI_STATUS_IGNORE);
    out = blank(LONG + SHORTS * SHORT), in = blank(LONG + SHORTS * SHORT);
    MPI_Win_allocate(sizeof(word), sizeof(word), MPI_INFO_NULL, WORLD, &counter, &window);
    *counter = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    step("exchanging data while paths fail");
    if (rank == 0) drill();
    else follow();
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    memory->release(out), memory->release(in);
}
