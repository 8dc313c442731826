/* Point-to-point messages of every protocol, within each host and between hosts. */

#include <stdio.h>

#include "selftest.h"

enum { BURST = 64, LONGEST = 4 * MIB };

/* Each buffer is new, so a registration that outlived its memory would show. */
static void shift(int distance, size_t count, int round) {
    int to = rank_after(distance), from = rank_after(-distance), found;
    word *out = filled(count, seed(rank, to, round)), *in = blank(count + 1), beyond = pattern(~(word)0, count);
    MPI_Status status;
    MPI_Sendrecv(out, count, WORD, to, round, in, count + 1, WORD, from, round, WORLD, &status);
    MPI_Get_count(&status, WORD, &found);
    if ((size_t)found != count) fail("rank %d sent %zu words, and %d arrived", from, count, found);
    expect(in, count, seed(from, rank, round), from);
    expect_words(in + count, &beyond, 1, from);
    memory->release(out), memory->release(in);
}

static size_t burst_length(int index) { return index % 8 == 7 ? 80 * KIB : (size_t)index * 37 + 1; }

/* Short and long messages are sent before any receive is posted, and must match in their order. */
static void burst(int distance) {
    int to = rank_after(distance), from = rank_after(-distance);
    word *out[BURST], *in = blank(burst_length(7));
    MPI_Request sends[BURST];
    for (int index = 0; index < BURST; index++) {
        out[index] = filled(burst_length(index), seed(rank, to, index));
        MPI_Isend(out[index], burst_length(index), WORD, to, index, WORLD, &sends[index]);
    }
    for (int index = 0; index < BURST; index++) {
        MPI_Status status;
        MPI_Recv(in, burst_length(7), WORD, from, MPI_ANY_TAG, WORLD, &status);
        if (status.MPI_TAG != index) fail("message %d of rank %d came in place of %d", status.MPI_TAG, from, index);
        expect(in, burst_length(index), seed(from, rank, index), from);
    }
    MPI_Waitall(BURST, sends, MPI_STATUSES_IGNORE);
    for (int index = 0; index < BURST; index++) memory->release(out[index]);
    memory->release(in);
}

/* The first half of every row is sent, and arrives in one piece. */
static void strided(int distance) {
    enum { ROWS = 1024, WIDTH = 32 };
    int to = rank_after(distance), from = rank_after(-distance);
    word *out = filled(ROWS * 2 * WIDTH, seed(rank, to, 0)), *in = blank(ROWS * WIDTH);
    static word expected[ROWS * WIDTH];
    MPI_Datatype halves;
    MPI_Type_vector(ROWS, WIDTH, 2 * WIDTH, WORD, &halves);
    MPI_Type_commit(&halves);
    MPI_Sendrecv(out, 1, halves, to, 0, in, ROWS * WIDTH, WORD, from, 0, WORLD, MPI_STATUS_IGNORE);
    for (size_t index = 0; index < COUNT(expected); index++)
        expected[index] = pattern(seed(from, rank, 0), index + index / WIDTH * WIDTH);
    expect_words(in, expected, COUNT(expected), from);
    MPI_Type_free(&halves);
    memory->release(out), memory->release(in);
}

void check_messages(void) {
    const size_t counts[] = {0, 1, 23, KIB, 4 * KIB, 16 * KIB + 1, 62 * KIB, 256 * KIB, MIB + 1, MIB + 1, LONGEST};
    /* A neighbour on the host, the next host, and the host that is farthest in the list. */
    const int distances[] = {1, ranks_per_host, hosts / 2 * ranks_per_host};
    for (int way = 0; way < (hosts > 3 ? 3 : hosts > 1 ? 2 : 1); way++) {
        for (size_t round = 0; round < COUNT(counts); round++) {
            step("sending %zu bytes to the rank %d further on", counts[round] * sizeof(word), distances[way]);
            shift(distances[way], counts[round], round);
        }
        step("sending a strided datatype to the rank %d further on", distances[way]);
        strided(distances[way]);
        step("sending %d messages at once to the rank %d further on", BURST, distances[way]);
        burst(distances[way]);
    }
}

struct trip {
    int partner;
    word *buffer;
    size_t count;
};

static void round_trip(void *argument) {
    struct trip *trip = argument;
    if (rank < trip->partner) MPI_Send(trip->buffer, trip->count, WORD, trip->partner, 0, WORLD);
    MPI_Recv(trip->buffer, trip->count, WORD, trip->partner, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank > trip->partner) MPI_Send(trip->buffer, trip->count, WORD, trip->partner, 0, WORLD);
}

/* Rank 0 and `other` send to and fro. */
static void time_pair(int other, const char *where) {
    MPI_Comm pair;
    char name[64];
    step("timing messages %s", where);
    MPI_Comm_split(WORLD, rank == 0 || rank == other ? 0 : MPI_UNDEFINED, 0, &pair);
    if (pair == MPI_COMM_NULL) return;
    struct trip trip = {other - rank, blank(LONGEST), 1};
    snprintf(name, sizeof name, "8 B %s, one way", where);
    figure(name, time_of(pair, round_trip, &trip) / 2 * 1e6, "us");
    trip.count = LONGEST;
    snprintf(name, sizeof name, "4 MiB %s", where);
    figure(name, 2e-9 * LONGEST * sizeof(word) / time_of(pair, round_trip, &trip), "GB/s");
    memory->release(trip.buffer);
    MPI_Comm_free(&pair);
}

void time_messages(void) {
    if (ranks_per_host > 1) time_pair(1, "within a host");
    if (hosts > 1) time_pair(ranks_per_host, "between hosts");
}
