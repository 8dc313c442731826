/* Long data to and from the memory of MPI_Alloc_mem, which the ranks of a host can map, and of malloc, which they cannot. */
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { LONGEST = 700001, SHIFT = 3 };
static const int COUNTS[] = {1, 4097, 8192, 20000, 70001, 300000, LONGEST};

/* Blank ints, which start within a page. */
static int *obtain(int is_from_mpi, int count) {
    int *values = NULL;
    if (is_from_mpi) MPI_Alloc_mem(sizeof(int) * (count + SHIFT + 1), MPI_INFO_NULL, &values);
    else values = malloc(sizeof(int) * (count + SHIFT + 1));
    EACH(i, count + SHIFT + 1) values[i] = -1;
    return values + SHIFT;
}

static void release(int is_from_mpi, int *values) {
    EQUAL(values[-1], -1);
    if (is_from_mpi) MPI_Free_mem(values - SHIFT);
    else free(values - SHIFT);
}

static MPI_Datatype spaced(int count, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(count, 1, stride, MPI_INT, &type);
    return committed(&type);
}

/* A bit of `ways` for each of: either end's memory, either end's gaps, and whether all ranks send at once. */
static void pass_on(int count, int ways) {
    int from_mpi = ways & 1, into_mpi = ways >> 1 & 1, out_stride = 1 + (ways >> 2 & 1), in_stride = 1 + (ways >> 3 & 1);
    int *out = obtain(from_mpi, out_stride * count), *in = obtain(into_mpi, in_stride * count);
    MPI_Datatype sent = spaced(count, out_stride), received = spaced(count, in_stride);
    EACH(i, count) out[i * out_stride] = pattern(rank, ways, i);
    if (ways >> 4 || size == 1) {
        MPI_Sendrecv(out, 1, sent, right, 0, in, 1, received, left, 0, WORLD, MPI_STATUS_IGNORE);
    } else {
        if (rank > 0) MPI_Recv(in, 1, received, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(out, 1, sent, right, 0, WORLD);
        memset(out, 0, sizeof(int) * out_stride * count);
        if (rank == 0) MPI_Recv(in, 1, received, left, 0, WORLD, MPI_STATUS_IGNORE);
    }
    EACH(i, in_stride * count + 1) EQUAL(in[i], i % in_stride || i == in_stride * count ? -1 : pattern(left, ways, i / in_stride));
    MPI_Type_free(&sent), MPI_Type_free(&received);
    release(from_mpi, out), release(into_mpi, in);
}

static void messages_arrive_whichever_end_can_be_mapped(void) {
    EACH(c, LENGTH(COUNTS)) EACH(ways, 32) pass_on(COUNTS[c], ways);
}

static void a_truncated_message_stops_at_the_buffers_end(void) {
    EACH(ways, 4) {
        int *out = obtain(ways & 1, LONGEST), *in = obtain(ways >> 1, LONGEST), kept = LONGEST / 2;
        MPI_Request request;
        EACH(i, LONGEST) out[i] = pattern(rank, 0, i);
        MPI_Isend(out, LONGEST, MPI_INT, right, 0, WORLD, &request);
        FAILS(MPI_Recv(in, kept, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EACH(i, LONGEST - kept) EQUAL(in[kept + i], -1);
        release(ways & 1, out), release(ways >> 1, in);
    }
}

static void reductions_read_their_operands_in_place(void) {
    int *out = obtain(1, LONGEST), *in = obtain(rank % 2, LONGEST);
    EACH(i, LONGEST) out[i] = rank + i;
    MPI_Allreduce(out, in, LONGEST, MPI_INT, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, out, LONGEST, MPI_INT, MPI_MAX, WORLD);
    EACH(i, LONGEST) EQUAL(in[i], size * i + size * (size - 1) / 2), EQUAL(out[i], size - 1 + i);
    release(1, out), release(rank % 2, in);
}

/* The counter is each part's first int. */
static void use_window(int is_from_mpi) {
    enum { COUNT = 20000, TURNS = 50 };
    int *part = obtain(is_from_mpi, 1 + COUNT), *data = filled(COUNT, rank, right), one = 1, seen;
    MPI_Win window;
    part[0] = 0;
    MPI_Win_create(part, sizeof(int) * (1 + COUNT), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(data, COUNT, MPI_INT, right, 1, COUNT, MPI_INT, window);
    MPI_Win_fence(0, window);
    HOLDS(part + 1, COUNT, left, rank);
    MPI_Get(data, COUNT, MPI_INT, left, 1, COUNT, MPI_INT, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    HOLDS(data, COUNT, (left + size - 1) % size, left);
    EACH(turn, TURNS) EACH(target, size) {
        MPI_Win_lock(turn % 2 ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, target, 0, window);
        MPI_Fetch_and_op(&one, &seen, MPI_INT, target, 0, MPI_SUM, window);
        MPI_Win_flush(target, window);
        seen++;
        if (turn % 2) MPI_Put(&seen, 1, MPI_INT, target, 0, 1, MPI_INT, window);
        MPI_Win_unlock(target, window);
    }
    MPI_Win_free(&window);
    EQUAL(part[0], TURNS * size), EQUAL(part[1 + COUNT], -1);
    release(is_from_mpi, part), free(data);
}

static void windows_work_whichever_parts_can_be_mapped(void) { use_window(1), use_window(rank % 2), use_window(rank == 0); }

static void a_child_has_its_own_copy(void) {
    int *values = obtain(1, LONGEST), turn[2], status;
    char signal;
    EACH(i, LONGEST) values[i] = i;
    EQUAL(pipe(turn), 0);
    pid_t child = fork();
    if (child == 0) {
        int is_wrong = read(turn[0], &signal, 1) != 1;
        EACH(i, LONGEST) is_wrong |= values[i] != i, values[i] = 0;
        _exit(is_wrong);
    }
    EACH(i, LONGEST) values[i] = -i;
    EQUAL(write(turn[1], "", 1), 1), EQUAL(waitpid(child, &status, 0), child), EQUAL(status, 0);
    EACH(i, LONGEST) EQUAL(values[i], -i);
    release(1, values);
}

static void blocks_are_aligned_and_apart_however_many_there_are(void) {
    enum { BLOCKS = 5000 };
    static int *blocks[BLOCKS];
    void *huge = NULL;
    EACH(i, BLOCKS) MPI_Alloc_mem(i % 2 ? 20000 : 8, MPI_INFO_NULL, &blocks[i]), *blocks[i] = i;
    EACH(i, BLOCKS) EQUAL(*blocks[i], i), EQUAL((uintptr_t)blocks[i] % 64, 0), MPI_Free_mem(blocks[i]);
    FAILS(MPI_Alloc_mem((MPI_Aint)1 << 60, MPI_INFO_NULL, &huge), MPI_ERR_NO_MEM);
}

int main(void) {
    start();
    return_errors();
    RUN(messages_arrive_whichever_end_can_be_mapped());
    RUN(a_truncated_message_stops_at_the_buffers_end());
    RUN(reductions_read_their_operands_in_place());
    RUN(windows_work_whichever_parts_can_be_mapped());
    RUN(a_child_has_its_own_copy());
    RUN(blocks_are_aligned_and_apart_however_many_there_are());
    return finish();
}
