/* Has callgrind count rank 0's instructions in calls that never have to wait. Each dump is named "CASE OPERATIONS".
 * With an argument it does that many requests, communicators and blocks instead, and prints the heap that they took. */
#include <malloc.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { BATCH = 64, DEPTH = 4096, ROUNDS = 4 };

static int rank;
static _Atomic long *turn;
static long words[DEPTH];
static MPI_Request requests[DEPTH];

#define COUNT(name, operations, ...)                                                                                 \
    do {                                                                                                             \
        char label[64];                                                                                              \
        snprintf(label, sizeof label, "%s %d", name, operations);                                                    \
        CALLGRIND_ZERO_STATS;                                                                                        \
        __VA_ARGS__;                                                                                                 \
        CALLGRIND_DUMP_STATS_AT(label);                                                                              \
    } while (0)
#define EACH(count) for (int i = 0; i < (count); i++)

/* Outside MPI, which would take the messages out of their ring. */
static void meet(void) {
    static long meetings;
    meetings += 2;
    for (++*turn; *turn < meetings;) sched_yield();
}

static void send_batch(int to, int tag_step) {
    EACH(BATCH) MPI_Send(words, 1, MPI_LONG, to, tag_step * (DEPTH - 1 - i), MPI_COMM_WORLD);
}

static void receive_batch(int from) {
    EACH(BATCH) MPI_Recv(words, 1, MPI_LONG, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void help(void) {
    EACH(2) meet(), receive_batch(0), meet();
    EACH(3) send_batch(0, i == 2), meet(), meet();
    meet();
    MPI_Allreduce(words, words + 1, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
}

static void count_calls(MPI_Win window) {
    COUNT("send", BATCH, send_batch(1, 0));
    meet(), meet();
    COUNT("isend", BATCH, EACH(BATCH) MPI_Isend(words, 1, MPI_LONG, 1, 0, MPI_COMM_WORLD, requests + i);
          MPI_Waitall(BATCH, requests, MPI_STATUSES_IGNORE));
    meet(), meet(), meet();
    COUNT("recv", BATCH, receive_batch(1));
    meet(), meet();
    COUNT("irecv", BATCH, EACH(BATCH) MPI_Irecv(words + i, 1, MPI_LONG, 1, 0, MPI_COMM_WORLD, requests + i);
          MPI_Waitall(BATCH, requests, MPI_STATUSES_IGNORE));
    meet(), meet();
    COUNT("post", DEPTH, EACH(DEPTH) MPI_Irecv(words + i, 1, MPI_LONG, 1, i, MPI_COMM_WORLD, requests + i));
    COUNT("match", BATCH, MPI_Waitall(BATCH, requests + DEPTH - BATCH, MPI_STATUSES_IGNORE));
    EACH(DEPTH - BATCH) MPI_Cancel(requests + i);
    MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
    meet(), meet();
    usleep(10000);
    COUNT("allreduce", 1, MPI_Allreduce(words, words + 1, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD));
    COUNT("fetch", BATCH, EACH(BATCH) MPI_Fetch_and_op(words, words + 1, MPI_LONG, 1, 0, MPI_SUM, window), MPI_Win_flush(1, window));
    COUNT("put", BATCH, EACH(BATCH) MPI_Put(words, 1, MPI_LONG, 1, 0, 1, MPI_LONG, window), MPI_Win_flush(1, window));
}

static long heap(void) {
    struct mallinfo2 now = mallinfo2();
    return now.uordblks + now.hblkhd;
}

static void count_growth(int count) {
    MPI_Request *pending = calloc(count, sizeof *pending);
    MPI_Comm *comms = calloc(count, sizeof *comms);
    int *places = calloc(count, sizeof *places), *data = calloc(3 * count, sizeof *data), at = 0;
    long start = heap(), most[3];
    MPI_Datatype type;
    EACH(count) places[i] = 2 * (count - 1 - i);
    COUNT("requests", count, EACH(count) MPI_Irecv(data + i, 1, MPI_INT, 0, i, MPI_COMM_SELF, pending + i);
          EACH(count) MPI_Send(words, 1, MPI_INT, 0, count - 1 - i, MPI_COMM_SELF); most[0] = heap() - start;
          MPI_Waitall(count, pending, MPI_STATUSES_IGNORE));
    start = heap();
    COUNT("communicators", count, EACH(count) MPI_Comm_dup(MPI_COMM_SELF, comms + i);
          EACH(count) MPI_Sendrecv_replace(data, 1, MPI_INT, 0, 0, 0, 0, comms[i], MPI_STATUS_IGNORE);
          most[1] = heap() - start; EACH(count) MPI_Comm_free(comms + i));
    start = heap();
    COUNT("blocks", count, MPI_Type_create_indexed_block(count, 1, places, MPI_INT, &type); MPI_Type_commit(&type);
          MPI_Pack(data, 1, type, data + 2 * count, count * sizeof *data, &at, MPI_COMM_SELF); most[2] = heap() - start;
          MPI_Type_free(&type));
    printf("%ld %ld %ld\n", most[0] / count, most[1] / count, most[2] / count);
}

/* Each undoes things in an order that suits no list: a prime stride through them. */
static void count_undoing(int count) {
    MPI_Request *pending = calloc(count, sizeof *pending);
    MPI_Comm *comms = calloc(count, sizeof *comms);
    int *keys = calloc(count, sizeof *keys), found;
    char key[MPI_MAX_INFO_KEY];
    void *value;
    MPI_Info info;
#define ANY_ONE (int)(i * 7919L % count)
    COUNT("cancelling", count, EACH(count) MPI_Irecv(words, 1, MPI_INT, 0, 0, MPI_COMM_SELF, pending + i);
          EACH(count) MPI_Cancel(pending + ANY_ONE);
          MPI_Waitall(count, pending, MPI_STATUSES_IGNORE);
          EACH(count) MPI_Issend(words, 1, MPI_INT, 0, 0, MPI_COMM_SELF, pending + i);
          EACH(count) MPI_Cancel(pending + ANY_ONE);
          MPI_Waitall(count, pending, MPI_STATUSES_IGNORE));
    COUNT("freeing", count, EACH(count) MPI_Comm_dup(MPI_COMM_SELF, comms + i);
          EACH(count) MPI_Irecv(words, 1, MPI_INT, 0, 0, comms[i], pending + i);
          EACH(count) MPI_Comm_free(comms + ANY_ONE);
          EACH(count) MPI_Cancel(pending + i);
          MPI_Waitall(count, pending, MPI_STATUSES_IGNORE));
    COUNT("disconnecting", count, EACH(count) MPI_Comm_dup(MPI_COMM_SELF, comms + i); EACH(count) MPI_Comm_disconnect(comms + i));
    COUNT("attributes", count, EACH(count) MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, keys + i, NULL);
          EACH(count) MPI_Comm_set_attr(MPI_COMM_SELF, keys[i], keys);
          EACH(count) MPI_Comm_get_attr(MPI_COMM_SELF, keys[i], &value, &found);
          MPI_Comm_dup(MPI_COMM_SELF, comms);
          EACH(count) MPI_Comm_delete_attr(MPI_COMM_SELF, keys[ANY_ONE]);
          EACH(count) MPI_Comm_free_keyval(keys + i);
          MPI_Comm_free(comms));
    MPI_Info_create(&info);
    COUNT("info", count, EACH(count) sprintf(key, "%07d", i), MPI_Info_set(info, key, "");
          EACH(count) MPI_Info_get_nthkey(info, i, key);
          EACH(count) sprintf(key, "%07d", ANY_ONE), MPI_Info_delete(info, key));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc > 1) {
        count_growth(atoi(argv[1]));
        count_undoing(atoi(argv[1]));
        return MPI_Finalize();
    }
    MPI_Win window;
    MPI_Aint bytes;
    int unit;
    MPI_Win_allocate_shared(sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &turn, &window);
    *turn = 0;
    MPI_Win_shared_query(window, 0, &bytes, &unit, &turn);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int round = 0; round < ROUNDS; round++) rank == 0 ? count_calls(window) : help();
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return MPI_Finalize();
}
