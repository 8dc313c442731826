/* Collectives over all ranks, short and long, since they take different algorithms. */

#include <stdlib.h>

#include "selftest.h"

static void broadcast(size_t count) {
    int root = size - 1;
    word *buffer = rank == root ? filled(count, seed(root, 0, 1)) : blank(count);
    MPI_Bcast(buffer, count, WORD, root, WORLD);
    expect(buffer, count, seed(root, 0, 1), root);
    memory->release(buffer);
}

static void allreduce(size_t count) {
    word *out = filled(count, rank), *in = blank(count), *sums = host_memory.allocate(count * sizeof(word)), first = 0;
    MPI_Request request;
    MPI_Iallreduce(out, in, count, WORD, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    /* Every rank's pattern rises by the same amounts. */
    for (int each = 0; each < size; each++) first += pattern(each, 0);
    for (size_t index = 0; index < count; index++) sums[index] = first + size * (pattern(0, index) - pattern(0, 0));
    expect_words(in, sums, count, -1);
    MPI_Allreduce(MPI_IN_PLACE, out, count, WORD, MPI_SUM, WORLD);
    expect_words(out, sums, count, -1);
    memory->release(out), memory->release(in), free(sums);
}

static void allgather(size_t count) {
    word *out = filled(count, seed(rank, 0, 2)), *in = blank(count * size);
    MPI_Allgather(out, count, WORD, in, count, WORD, WORLD);
    for (int from = 0; from < size; from++) expect(in + from * count, count, seed(from, 0, 2), from);
    memory->release(out), memory->release(in);
}

static void alltoall(size_t count) {
    word *out = blank(count * size), *in = blank(count * size);
    for (int to = 0; to < size; to++) fill(out + to * count, count, seed(rank, to, 3));
    MPI_Alltoall(out, count, WORD, in, count, WORD, WORLD);
    for (int from = 0; from < size; from++) expect(in + from * count, count, seed(from, rank, 3), from);
    memory->release(out), memory->release(in);
}

/* 128 KiB for each rank, or as much as keeps a buffer to 8 MiB. */
static size_t long_block(void) { return size <= 64 ? 128 * KIB : size < 8 * MIB ? 8 * MIB / size : 1; }

void check_collectives(void) {
    const struct {
        const char *name;
        void (*run)(size_t count);
        size_t long_count;
    } kinds[] = {
        {"MPI_Bcast", broadcast, MIB},
        {"MPI_Allreduce", allreduce, MIB},
        {"MPI_Allgather", allgather, long_block()},
        {"MPI_Alltoall", alltoall, long_block()},
    };
    for (size_t kind = 0; kind < COUNT(kinds); kind++) {
        const size_t counts[] = {1, kinds[kind].long_count / 128 + 1, kinds[kind].long_count};
        for (size_t index = 0; index < COUNT(counts); index++) {
            step("in %s of %zu bytes", kinds[kind].name, counts[index] * sizeof(word));
            kinds[kind].run(counts[index]);
        }
    }
}

static void reduce_word(void *buffer) { MPI_Allreduce(MPI_IN_PLACE, buffer, 1, WORD, MPI_SUM, WORLD); }

static void exchange_blocks(void *buffer) {
    MPI_Alltoall(buffer, long_block(), WORD, (word *)buffer + long_block() * size, long_block(), WORD, WORLD);
}

void time_collectives(void) {
    word *buffer = blank(2 * long_block() * size);
    step("timing collectives");
    figure("allreduce of 8 B", time_of(WORLD, reduce_word, buffer) * 1e6, "us");
    double bytes = long_block() * sizeof(word) * (size - 1.0);
    figure("all-to-all, from each rank", bytes * 1e-9 / time_of(WORLD, exchange_blocks, buffer), "GB/s");
    memory->release(buffer);
}
