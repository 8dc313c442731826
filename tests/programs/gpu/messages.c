/* Point-to-point calls, derived datatypes and packing, on GPU memory. */
#include <pthread.h>
#include <unistd.h>

#include "gpu.h"

/* Inline, eager, announced, and several stages with a part of another. */
static const int lengths[] = {0, 1, 1000, 20000, 200003};
enum { LONG = 200003 };

static void exchange(const int *out, int *into, int count) {
    MPI_Request requests[2];
    MPI_Irecv(into, count, MPI_INT, left, 0, WORLD, &requests[0]);
    MPI_Isend(out, count, MPI_INT, right, 0, WORLD, &requests[1]);
    EACH(i, 2) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

static void between(enum kind from, enum kind to, int count) {
    int *into = in(to, blank(count), count);
    exchange(in(from, filled(count, rank, right), count), into, count);
    ARRIVED(into, count, left, rank);
}

static void each_mode(int count) {
    int bytes = count * sizeof(int) + MPI_BSEND_OVERHEAD, *out = gpu_filled(count, rank, right);
    void *attached = malloc(bytes);
    MPI_Buffer_attach(attached, bytes);
    int (*sends[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    EACH(mode, LENGTH(sends)) {
        MPI_Request request;
        int *into = gpu_blank(count);
        MPI_Irecv(into, count, MPI_INT, left, mode, WORLD, &request);
        MPI_Barrier(WORLD);
        sends[mode](out, count, MPI_INT, right, mode, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        ARRIVED(into, count, left, rank);
    }
    MPI_Buffer_detach(&attached, &bytes);
    free(attached);
}

static void unexpected_and_replaced(int count) {
    MPI_Request requests[2];
    MPI_Message message;
    int *out = gpu_filled(count, rank, right), *into = gpu_blank(count), *probed = gpu_blank(count);
    EACH(tag, 2) MPI_Isend(out, count, MPI_INT, right, tag, WORLD, &requests[tag]);
    MPI_Recv(into, count, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Mprobe(left, 1, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(probed, count, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    ARRIVED(into, count, left, rank);
    ARRIVED(probed, count, left, rank);
    MPI_Sendrecv_replace(into, count, MPI_INT, left, 2, right, 2, WORLD, MPI_STATUS_IGNORE);
    ARRIVED(into, count, rank, right);
}

static void persistent(int count) {
    MPI_Request requests[2];
    int *out = gpu_blank(count), *into = gpu_blank(count);
    MPI_Recv_init(into, count, MPI_INT, left, 0, WORLD, &requests[0]);
    MPI_Send_init(out, count, MPI_INT, right, 0, WORLD, &requests[1]);
    EACH(round, 3) {
        copy(out, gpu_filled(count, rank, round), count);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        ARRIVED(into, count, left, round);
    }
    EACH(i, 2) MPI_Request_free(&requests[i]);
}

static void partitioned(int each) {
#if MPI_VERSION >= 4
    MPI_Request requests[2];
    int *into = gpu_blank(4 * each);
    MPI_Precv_init(into, 2, 2 * each, MPI_INT, left, 0, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Psend_init(gpu_filled(4 * each, rank, right), 4, each, MPI_INT, right, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    MPI_Startall(2, requests);
    EACH(i, 4) MPI_Pready(3 - i, requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    ARRIVED(into, 4 * each, left, rank);
    EACH(i, 2) MPI_Request_free(&requests[i]);
#endif
}

static void truncated_and_short(void) {
    MPI_Request request;
    int *out = gpu_filled(LONG, rank, right), *into = gpu_blank(LONG);
    MPI_Isend(out, LONG, MPI_INT, right, 0, WORLD, &request);
    FAILS(MPI_Recv(into, LONG / 2, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    ARRIVED(into, LONG / 2, left, rank);
    into = gpu_blank(LONG);
    MPI_Sendrecv(out, LONG / 2, MPI_INT, right, 0, into, LONG, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    ARRIVED(into, LONG / 2, left, rank);
}

/* More transfers than there are pipelines, into parts of one allocation and into more than are kept mapped. */
static void many_at_once(void) {
    enum { MANY = 70, EACH_HAS = 17000 };
    MPI_Request requests[2 * MANY];
    int *out = gpu_filled(MANY * EACH_HAS, rank, right), *whole = gpu_blank(MANY * EACH_HAS), *apart[MANY];
    EACH(pass, 2) {
        EACH(i, MANY) {
            apart[i] = pass ? gpu_blank(EACH_HAS) : whole + i * EACH_HAS;
            MPI_Irecv(apart[i], EACH_HAS, MPI_INT, left, i, WORLD, &requests[i]);
        }
        EACH(i, MANY) MPI_Isend(out + i * EACH_HAS, EACH_HAS, MPI_INT, right, i, WORLD, &requests[MANY + i]);
        MPI_Waitall(2 * MANY, requests, MPI_STATUSES_IGNORE);
        EACH(i, MANY) EXPECT(apart[i], EACH_HAS, pattern(left, rank, i * EACH_HAS + at));
    }
}

/* Three of every five ints go out, and land as two of every three. */
static void strided(enum kind from, enum kind to, int n) {
    int *out = in(from, filled(10 * n, rank, right), 10 * n), *into = in(to, blank(9 * n), 9 * n);
    MPI_Sendrecv(out, 1, rows(2 * n, 3, 5), right, 0, into, 1, rows(3 * n, 2, 3), left, 0, WORLD, MPI_STATUS_IGNORE);
#define PACKED (at / 3 * 2 + at % 3)
    EXPECT(into, 9 * n, at % 3 == 2 ? -1 : pattern(left, rank, PACKED / 3 * 5 + PACKED % 3));
}

/* Blocks that go backwards, to blocks in separate allocations. */
static void irregular(void) {
    int widths[] = {4, 1, 3}, starts[] = {20, 9, 2}, order[] = {20, 21, 22, 23, 9, 2, 3, 4}, *pieces[4];
    MPI_Aint addresses[4];
    MPI_Datatype backwards, absolute;
    EACH(i, 4) pieces[i] = gpu_blank(2);
    EACH(i, 4) MPI_Get_address(pieces[i ^ 1], &addresses[i]);
    MPI_Type_indexed(3, widths, starts, MPI_INT, &backwards);
    MPI_Type_create_hindexed_block(4, 2, addresses, MPI_INT, &absolute);
    MPI_Sendrecv(gpu_filled(24, rank, right), 1, committed(&backwards), right, 0, MPI_BOTTOM, 1, committed(&absolute), left,
                 0, WORLD, MPI_STATUS_IGNORE);
    EACH(i, 4) EXPECT(pieces[i ^ 1], 3, at < 2 ? pattern(left, rank, order[2 * i + at]) : -1);
}

static int ascending(const void *a, const void *b) { return *(MPI_Aint *)a < *(MPI_Aint *)b ? -1 : 1; }

/* Allocations of whole pages mostly touch, and the datatype then sees one block where the driver has several. */
static void touching_allocations(void) {
    enum { PIECES = 16, PAGE = 1024 };
    MPI_Aint addresses[PIECES];
    MPI_Datatype absolute;
    EACH(i, PIECES) MPI_Get_address(gpu_blank(PAGE - 1), &addresses[i]);
    qsort(addresses, PIECES, sizeof *addresses, ascending);
    MPI_Type_create_hindexed_block(PIECES, PAGE, addresses, MPI_INT, &absolute);
    MPI_Sendrecv(gpu_filled(PIECES * PAGE, rank, right), PIECES * PAGE, MPI_INT, right, 0, MPI_BOTTOM, 1,
                 committed(&absolute), left, 0, WORLD, MPI_STATUS_IGNORE);
    EACH(i, PIECES) EXPECT((int *)addresses[i], PAGE, pattern(left, rank, i * PAGE + at));
}

static void packing(enum kind of_data, enum kind of_packed) {
    enum { N = 70000 };
    MPI_Datatype odd_ones = rows(N, 1, 2);
    int *data = in(of_data, filled(2 * N, 1, 2), 2 * N), *packed = in(of_packed, blank(N), N), position = 0;
    int *unpacked = in(of_data, blank(2 * N), 2 * N), *decoded = in(of_data, blank(N), N);
    MPI_Pack(data + 1, 1, odd_ones, packed, N * sizeof(int), &position, WORLD);
    EXPECT(packed, N, pattern(1, 2, 2 * at + 1));
    position = 0;
    MPI_Unpack(packed, N * sizeof(int), &position, unpacked + 1, 1, odd_ones, WORLD);
    EXPECT(unpacked, 2 * N, at % 2 ? pattern(1, 2, at) : -1);
    MPI_Aint written = 0, read = 0;
    MPI_Pack_external("external32", data, N, MPI_INT, packed, N * 4, &written);
    EXPECT(packed, N, (int)__builtin_bswap32(pattern(1, 2, at)));
    MPI_Unpack_external("external32", packed, N * 4, &read, decoded, N, MPI_INT);
    ARRIVED(decoded, N, 1, 2);
}

/* New memory mostly gets the address of the old, so a mapping that outlived that would take the data. */
static void freed_and_allocated_again(void) {
    long mappings = counts ? counts->mappings : 0;
    EACH(round, 6) RUN_AND_FREE(between(DEVICE, DEVICE, LONG));
    if (counts) CHECK(counts->mappings <= mappings + 3);
}

/* Only rank 1, so that what it had mapped is still there in its neighbour. */
static void after_a_reset(void) {
    int *into = gpu_blank(LONG);
    RUN(exchange(gpu_filled(LONG, rank, 0), into, LONG));
    if (rank == 1) {
        free_buffers();
        if (is_cuda) DRIVER("cuDevicePrimaryCtxReset", (int), device);
        else {
            enter();
            DRIVER("hipDeviceReset", (void));
            leave();
        }
        choose_device();
        into = gpu_blank(LONG);
    }
    exchange(gpu_filled(LONG, rank, 1), into, LONG);
    ARRIVED(into, LONG, left, 1);
    between(DEVICE, DEVICE, 1);
}

/* Rank 0 stays outside MPI, so its progress thread, which has no context, has to move the data. */
static void while_away(void) {
    enum { BEYOND_RINGS = 4 * LONG };
    MPI_Request request;
    int *into = gpu_blank(BEYOND_RINGS), *out = in(HOST, filled(BEYOND_RINGS, 1, 0), BEYOND_RINGS);
    if (rank == 0) MPI_Irecv(into, BEYOND_RINGS, MPI_INT, 1, 0, WORLD, &request);
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Send(out, BEYOND_RINGS, MPI_INT, 0, 0, WORLD);
    if (rank != 0) return;
    for (int waits = 0; *seen(into, 1) == -1; waits++) CHECK(waits < 60000), usleep(1000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    ARRIVED(into, BEYOND_RINGS, 1, 0);
}

static int *outs[2], *intos[2];

static void *exchange_on_own_tag(void *argument) {
    int tag = (long)argument;
    EACH(round, 4)
    MPI_Sendrecv(outs[tag], LONG, MPI_INT, right, tag, intos[tag], LONG, MPI_INT, left, tag, WORLD, MPI_STATUS_IGNORE);
    return NULL;
}

static void from_threads(void) {
    pthread_t threads[2];
    EACH(tag, 2) outs[tag] = gpu_filled(LONG, rank, tag), intos[tag] = in(tag ? POOLED : DEVICE, blank(LONG), LONG);
    EACH(tag, 2) pthread_create(&threads[tag], NULL, exchange_on_own_tag, (void *)(long)tag);
    EACH(tag, 2) pthread_join(threads[tag], NULL);
    EACH(tag, 2) ARRIVED(intos[tag], LONG, left, tag);
}

int main(int argc, char **argv) {
    start_with_gpu(argv, MPI_THREAD_MULTIPLE);
    return_errors();
    RUN_AND_FREE(between(DEVICE, DEVICE, 1));
    if (size > 1) RUN(freed_and_allocated_again());
    EACH(i, LENGTH(lengths)) {
        for (enum kind other = DEVICE; other <= PINNED; other++)
            RUN_AND_FREE((between(DEVICE, other, lengths[i]), between(other, DEVICE, lengths[i])));
        RUN_AND_FREE(each_mode(lengths[i]));
        RUN_AND_FREE(unexpected_and_replaced(lengths[i]));
        RUN_AND_FREE(persistent(lengths[i]));
        RUN_AND_FREE(partitioned(lengths[i] / 2 + 1));
    }
    EACH(from, 2) EACH(to, 2) {
        RUN_AND_FREE((strided(from, to, 2), strided(from, to, 25000)));
        RUN_AND_FREE(packing(from, to));
    }
    RUN_AND_FREE(irregular());
    RUN_AND_FREE(touching_allocations());
    RUN_AND_FREE(truncated_and_short());
    RUN_AND_FREE(many_at_once());
    if (size > 1) RUN_AND_FREE(while_away());
    RUN_AND_FREE(after_a_reset());
    RUN_AND_FREE(from_threads());
    return finish();
}
