/* Collectives that move data: blocking and not, in place and not, dense and with holes. */
#include "check.h"

/* The case under test. Every receive buffer uses `spaced`, whose ints lie `step` apart. */
static int count, step, in_place, nonblocking, root;
static MPI_Datatype spaced;
static MPI_Request request;

#define CALL(blocking, immediate, ...)                                                        \
    (nonblocking ? (immediate(__VA_ARGS__, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE)) \
                 : blocking(__VA_ARGS__, WORLD))

enum { MAX_RANKS = 16 };
static int *out, *in, counts[MAX_RANKS], offsets[MAX_RANKS];

static void put(int *values, int spacing, int first, int length, int from, int to) {
    EACH(i, length) values[(first + i) * spacing] = pattern(from, to, i);
}

static void take(int first, int length, int from, int to) {
    EACH(i, length) {
        EQUAL(in[(first + i) * step], pattern(from, to, i));
        in[(first + i) * step] = -1;
    }
}

static int capacity(void) { return size * (count + 3) * step; }

static void check_nothing_else_was_written(void) { EACH(i, capacity()) EQUAL(in[i], -1); }

/* Uneven blocks lie in reverse order with gaps. Their lengths are the same seen from either end. */
static void lay_out(int uneven, int other) {
    EACH(i, size) {
        counts[i] = uneven ? ((i + other) % 3 == 2 ? 0 : count + (i + other) % 3) : count;
        offsets[i] = uneven ? (size - 1 - i) * (count + 3) : i * count;
    }
}

static void broadcast(void) {
    if (rank == root) put(in, step, 0, count, root, 0);
    CALL(MPI_Bcast, MPI_Ibcast, in, count, spaced, root);
    take(0, count, root, 0);
}

/* Arguments that the standard calls insignificant are given as nonsense. */
static void gather(int uneven) {
    int here = rank == root, own = here && in_place;
    lay_out(uneven, 0);
    put(own ? in : out, own ? step : 1, own ? offsets[rank] : 0, counts[rank], rank, root);
    const void *from = own ? MPI_IN_PLACE : out;
    MPI_Datatype sent = own ? MPI_DATATYPE_NULL : MPI_INT, received = here ? spaced : MPI_DATATYPE_NULL;
    if (uneven)
        CALL(MPI_Gatherv, MPI_Igatherv, from, counts[rank], sent, here ? in : NULL, here ? counts : NULL,
             here ? offsets : NULL, received, root);
    else
        CALL(MPI_Gather, MPI_Igather, from, count, sent, here ? in : NULL, here ? count : -1, received, root);
    if (here) EACH(i, size) take(offsets[i], counts[i], i, root);
}

static void scatter(int uneven) {
    int here = rank == root, own = here && in_place;
    lay_out(uneven, 0);
    EACH(i, size) put(out, 1, offsets[i], counts[i], root, i);
    void *to = own ? MPI_IN_PLACE : in;
    MPI_Datatype sent = here ? MPI_INT : MPI_DATATYPE_NULL, received = own ? MPI_DATATYPE_NULL : spaced;
    if (uneven)
        CALL(MPI_Scatterv, MPI_Iscatterv, here ? out : NULL, here ? counts : NULL, here ? offsets : NULL, sent, to,
             counts[rank], received, root);
    else
        CALL(MPI_Scatter, MPI_Iscatter, here ? out : NULL, here ? count : -1, sent, to, count, received, root);
    if (!own) take(0, counts[rank], root, rank);
}

static void allgather(int uneven) {
    lay_out(uneven, 0);
    put(in_place ? in : out, in_place ? step : 1, in_place ? offsets[rank] : 0, counts[rank], rank, 0);
    const void *from = in_place ? MPI_IN_PLACE : out;
    MPI_Datatype sent = in_place ? MPI_DATATYPE_NULL : MPI_INT;
    if (uneven)
        CALL(MPI_Allgatherv, MPI_Iallgatherv, from, counts[rank], sent, in, counts, offsets, spaced);
    else
        CALL(MPI_Allgather, MPI_Iallgather, from, count, sent, in, count, spaced);
    EACH(i, size) take(offsets[i], counts[i], i, 0);
}

static void alltoall(int form) {
    int out_bytes[MAX_RANKS], in_bytes[MAX_RANKS];
    MPI_Datatype out_types[MAX_RANKS], in_types[MAX_RANKS];
    lay_out(form > 0, rank);
    EACH(i, size) {
        put(in_place ? in : out, in_place ? step : 1, offsets[i], counts[i], rank, i);
        out_bytes[i] = 4 * offsets[i], in_bytes[i] = 4 * step * offsets[i];
        out_types[i] = MPI_INT, in_types[i] = spaced;
    }
    const void *from = in_place ? MPI_IN_PLACE : out;
    if (form == 0) CALL(MPI_Alltoall, MPI_Ialltoall, from, count, MPI_INT, in, count, spaced);
    if (form == 1) CALL(MPI_Alltoallv, MPI_Ialltoallv, from, counts, offsets, MPI_INT, in, counts, offsets, spaced);
    if (form == 2)
        CALL(MPI_Alltoallw, MPI_Ialltoallw, from, counts, out_bytes, out_types, in, counts, in_bytes, in_types);
    EACH(i, size) take(offsets[i], counts[i], i, rank);
}

static void every_collective_delivers(void) {
    out = blank(capacity()), in = blank(capacity());
    broadcast();
    check_nothing_else_was_written();
    EACH(uneven, 2) {
        gather(uneven);
        scatter(uneven);
        allgather(uneven);
        check_nothing_else_was_written();
    }
    EACH(form, 3) alltoall(form);
    check_nothing_else_was_written();
    free(out), free(in);
}

static void a_barrier_holds_until_the_last_rank_enters(void) {
    int flag;
    if (rank == 0) EACH(i, size - 1) MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Ibarrier(WORLD, &request);
    if (rank != 0) {
        MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
        MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void overlapping_collectives_stay_apart(void) {
    enum { AT_ONCE = 20 };
    int values[AT_ONCE], sum, flag;
    MPI_Request requests[AT_ONCE];
    EACH(i, AT_ONCE) {
        values[i] = rank * 100 + i;
        MPI_Ibcast(&values[i], 1, MPI_INT, i % size, WORLD, &requests[i]);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    EQUAL(sum, size * (size - 1) / 2);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);
    EACH(i, AT_ONCE) MPI_Wait(&requests[AT_ONCE - 1 - i], MPI_STATUS_IGNORE);
    EACH(i, AT_ONCE) EQUAL(values[i], i % size * 100 + i);
}

/* Roots run far ahead of the others, and ranks differ in whether their type is a predefined one. */
static void short_broadcasts_keep_their_order(void) {
    MPI_Datatype same;
    int values[600];
    MPI_Type_dup(MPI_INT, &same);
    EACH(turn, 3000) {
        int from = turn / 400 % size, length = turn * 37 % LENGTH(values);
        EACH(i, length) values[i] = rank == from ? pattern(from, turn, i) : -1;
        MPI_Bcast(values, length, (turn + rank) % 50 ? MPI_INT : same, from, WORLD);
        HOLDS(values, length, from, turn);
    }
    MPI_Type_free(&same);
}

/* Plans are kept by their blocks' lengths. These lengths come back with other buffers, places and types, some at once
 * and some after more shapes than are kept. */
static int uneven_length(int from, int to, int shape) { return (from * 3 + to * 5 + shape) % 7 * (1 + shape / 7); }

static void repeated_counts_reach_their_new_places(void) {
    enum { ROOM = 32 };
    int counts[2][MAX_RANKS], places[2][MAX_RANKS];
    MPI_Datatype every_other;
    MPI_Type_create_resized(MPI_INT, 0, 8, &every_other);
    MPI_Type_commit(&every_other);
    EACH(turn, 120) {
        int shape = turn < 60 ? turn % 3 : turn % 20, spread = 1 + turn / 4 % 2, from = turn % size;
        int *out = blank(size * ROOM), *in = blank(2 * size * ROOM);
        MPI_Datatype type = spread == 1 ? MPI_INT : every_other;
        EACH(other, size) {
            counts[0][other] = uneven_length(rank, other, shape), counts[1][other] = uneven_length(other, rank, shape);
            places[0][other] = other * ROOM, places[1][other] = (other + turn) % size * ROOM;
            EACH(i, ROOM) out[other * ROOM + i] = pattern(rank, other, i + turn);
        }
        MPI_Alltoallv(out, counts[0], places[0], MPI_INT, in, counts[1], places[1], type, WORLD);
        EACH(other, size) EACH(i, ROOM)
            EQUAL(in[(places[1][other] + i) * spread], i < counts[1][other] ? pattern(other, rank, i + turn) : -1);
        MPI_Scatterv(out, counts[0], places[0], MPI_INT, in, counts[1][from], type, from, WORLD);
        EACH(i, counts[1][from]) EQUAL(in[i * spread], pattern(from, rank, i + turn));
        MPI_Gatherv(out, counts[0][from], MPI_INT, in, counts[1], places[1], type, from, WORLD);
        if (rank == from) EACH(other, size) EACH(i, counts[1][other])
            EQUAL(in[(places[1][other] + i) * spread], pattern(other, 0, i + turn));
        free(out), free(in);
    }
    MPI_Type_free(&every_other);
}

/* Each rank makes its calls only when the one before has finished them. */
static void empty_collectives_wait_for_nobody(void) {
    int from = 1, into = 2;
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(&into, 0, MPI_INT, size - 1, WORLD);
    MPI_Gather(&from, 0, MPI_INT, &into, 0, MPI_INT, 0, WORLD);
    MPI_Scatter(&from, 0, MPI_INT, &into, 0, MPI_INT, size - 1, WORLD);
    MPI_Allgather(&from, 0, MPI_INT, &into, 0, MPI_INT, WORLD);
    MPI_Reduce(&from, &into, 0, MPI_INT, MPI_SUM, 0, WORLD);
    MPI_Allreduce(&from, &into, 0, MPI_INT, MPI_SUM, WORLD);
    MPI_Reduce_scatter_block(&from, &into, 0, MPI_INT, MPI_SUM, WORLD);
    MPI_Request requests[2];
    MPI_Ibcast(&into, 0, MPI_INT, size - 1, WORLD, &requests[0]);
    MPI_Iallreduce(&from, &into, 0, MPI_INT, MPI_SUM, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    if (right > 0) MPI_Send(NULL, 0, MPI_INT, right, 0, WORLD);
    EQUAL(into, 2);
    return_errors();
    FAILS(MPI_Bcast(&into, 0, MPI_INT, size, WORLD), MPI_ERR_ROOT);
    FAILS(MPI_Allreduce(&from, &into, 0, MPI_DOUBLE, MPI_BXOR, WORLD), MPI_ERR_OP);
}

int main(void) {
    const int lengths[] = {0, 1, 13, 700, 20011};
    start();
    CHECK(size <= MAX_RANKS);
    EACH(i, LENGTH(lengths)) EACH(variant, 8) {
        count = lengths[i];
        step = 1 + (variant & 1), in_place = variant >> 1 & 1, nonblocking = variant >> 2;
        root = (i + variant) % size;
        MPI_Type_create_resized(MPI_INT, 0, 4 * step, &spaced);
        MPI_Type_commit(&spaced);
        every_collective_delivers();
        MPI_Type_free(&spaced);
    }
    RUN(a_barrier_holds_until_the_last_rank_enters());
    RUN(overlapping_collectives_stay_apart());
    RUN(short_broadcasts_keep_their_order());
    RUN(repeated_counts_reach_their_new_places());
    RUN(empty_collectives_wait_for_nobody());
    return finish();
}
