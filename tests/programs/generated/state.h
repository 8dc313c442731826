/* What the steps of a generated program share. Each step is one call on every rank. What a rank sends follows from
 * the step's number, so each receiver works out what it must get, and all is compared once its requests have ended. */
#include "mpi/check.h"
#include <unistd.h>

enum { SLOTS = 4, MOST_PENDING = 4096, GAP = -1 };
enum { DENSE, SPACED };

typedef struct {
    int *data, *expected, words, stride, step;
    MPI_Datatype type;
} Buffer;

static MPI_Comm comms[SLOTS], comm;
static MPI_Datatype spaced;
static MPI_Op compose;
/* Within the step's communicator. */
static int step, me, members;
static Buffer buffers[MOST_PENDING];
static MPI_Request requests[MOST_PENDING];
static int buffer_count, request_count;

static unsigned mix(unsigned a, unsigned b, unsigned c) {
    unsigned long long x = ((step * 1000003ull + a) * 1000003ull + b) * 1000003ull + c;
    EACH(round, 2) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull;
    return x >> 33;
}

/* Small enough for sums. */
static int value(int from, int to, int index) { return mix(from, to, index) % 1000000; }
/* A fifth of these are zero. */
static int count_for(int from, int to, int most) { return mix(from, to, -1) % 5 ? mix(from, to, -2) % (most + 1) : 0; }
static int around(int rank_in_comm) { return (rank_in_comm % members + members) % members; }

static void begin(int slot) {
    step++;
    comm = comms[slot];
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &members);
}

static Buffer *buffer(int count, int layout) {
    CHECK(buffer_count < MOST_PENDING);
    int stride = 1 + layout, words = count * stride;
    buffers[buffer_count] = (Buffer){blank(words), blank(words), words, stride, step, layout ? spaced : MPI_INT};
    return buffers + buffer_count++;
}

static void expect(Buffer *into, int at, int count, int from, int to) {
    EACH(i, count) into->expected[(at + i) * into->stride] = value(from, to, i);
}

static Buffer *fill(Buffer *own, int at, int count, int from, int to) {
    expect(own, at, count, from, to);
    EACH(i, count) own->data[(at + i) * own->stride] = value(from, to, i);
    return own;
}

static MPI_Request *request(void) {
    CHECK(request_count < MOST_PENDING);
    return requests + request_count++;
}

static void start_last(void) { MPI_Start(requests + request_count - 1); }

enum { WAITALL, WAITANY, TESTSOME, BACKWARDS };

static void complete(int way) {
    static int indices[MOST_PENDING];
    int done = 0;
    if (way == WAITALL) MPI_Waitall(request_count, requests, MPI_STATUSES_IGNORE);
    while (way == WAITANY && done != MPI_UNDEFINED) MPI_Waitany(request_count, requests, &done, MPI_STATUS_IGNORE);
    while (way == TESTSOME && done != MPI_UNDEFINED) MPI_Testsome(request_count, requests, &done, indices, MPI_STATUSES_IGNORE);
    for (; request_count > 0; request_count--) {
        MPI_Request *last = requests + request_count - 1;
        if (way == BACKWARDS) MPI_Wait(last, MPI_STATUS_IGNORE);
        if (*last != MPI_REQUEST_NULL) MPI_Request_free(last);
    }
    for (Buffer *each = buffers; buffer_count > 0; each++, buffer_count--) {
        EACH(i, each->words + 1) if (each->data[i] != each->expected[i]) {
            fprintf(stderr, "step %d, word %d of %d: ", each->step, i, each->words);
            EQUAL(each->data[i], each->expected[i]);
        }
        free(each->data), free(each->expected);
    }
}

/* Some ranks fall behind, so that messages come before their receives. */
static void dawdle(int slot) {
    begin(slot);
    if (mix(rank, 0, 0) % 3 == 0) usleep(mix(rank, 0, 1) % 20000);
}

/* An int is the map x -> ax + b on 15 bits. Composing those is associative, and does not commute. */
static int composed(int first, int then) {
    int a = first >> 15 | 1, b = first & 0x7fff, c = then >> 15 | 1, d = then & 0x7fff;
    return (a * c & 0x7fff) << 15 | ((c * b + d) & 0x7fff);
}

static void compose_all(void *in, void *inout, int *count, MPI_Datatype *type) {
    EACH(i, *count) ((int *)inout)[i] = composed(((int *)in)[i], ((int *)inout)[i]);
}

enum { DUP, IDUP, SPLIT, BY_HOST, BY_GROUP, GRID, MERGE };

/* Every rank is in one of the new communicators. The old one goes, whatever is pending on it. */
static void remake(int slot, int parent, int way) {
    MPI_Comm made, half, inter;
    MPI_Group all, own;
    MPI_Request making;
    begin(parent);
    int colors = 1 + mix(0, 0, 0) % 3, key = mix(me, 0, 1) % 100, grid[2] = {0, 0};
    if (way == DUP || (way == MERGE && members == 1)) MPI_Comm_dup(comm, &made);
    else if (way == IDUP) MPI_Comm_idup(comm, &made, &making), MPI_Wait(&making, MPI_STATUS_IGNORE);
    else if (way == SPLIT) MPI_Comm_split(comm, mix(me, 0, 2) % colors, key, &made);
    else if (way == BY_HOST) MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, key, MPI_INFO_NULL, &made);
    else if (way == GRID) MPI_Dims_create(members, 2, grid), MPI_Cart_create(comm, 2, grid, (int[]){1, 0}, 1, &made);
    else if (way == BY_GROUP) {
        MPI_Comm_group(comm, &all);
        MPI_Group_range_incl(all, 1, (int[][3]){{me % colors, members - 1, colors}}, &own);
        MPI_Comm_create_group(comm, own, 0, &made);
        MPI_Group_free(&all), MPI_Group_free(&own);
    } else {
        MPI_Comm bridge;
        MPI_Comm_dup(comm, &bridge);
        MPI_Comm_split(comm, me % 2, me, &half);
        MPI_Intercomm_create(half, 0, bridge, 1 - me % 2, 0, &inter);
        MPI_Intercomm_merge(inter, me % 2, &made);
        MPI_Comm_free(&half), MPI_Comm_free(&inter), MPI_Comm_free(&bridge);
    }
    MPI_Comm_free(comms + slot);
    comms[slot] = made;
}

static void set_up(void) {
    enum { ROOM = 256 << 20 };
    start();
    comms[0] = WORLD;
    EACH(i, SLOTS - 1) MPI_Comm_dup(WORLD, comms + i + 1);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    MPI_Op_create(compose_all, 0, &compose);
    MPI_Buffer_attach(malloc(ROOM), ROOM);
}

static int tear_down(void) {
    void *room;
    int bytes;
    complete(WAITALL);
    MPI_Buffer_detach(&room, &bytes);
    MPI_Type_free(&spaced);
    return finish();
}
