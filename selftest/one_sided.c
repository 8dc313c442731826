/* Puts, gets and atomics, with fences and with locks. */

#include <stdlib.h>

#include "selftest.h"

enum { WINDOW = MIB, TICKETS = 4 };

static void put_and_get(MPI_Win window, word *exposed, int distance, size_t count) {
    int to = rank_after(distance), from = rank_after(-distance);
    word *out = filled(count, seed(rank, to, count)), *in = blank(count);
    MPI_Win_fence(0, window);
    MPI_Put(out, count, WORD, to, 0, count, WORD, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    expect(exposed, count, seed(from, rank, count), from);
    fill(exposed, count, seed(rank, from, count + 1));
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, to, 0, window);
    MPI_Get(in, count, WORD, to, 0, count, WORD, window);
    MPI_Win_unlock(to, window);
    expect(in, count, seed(to, rank, count + 1), to);
    MPI_Barrier(WORLD);
    memory->release(out), memory->release(in);
}

/* Every rank draws from a counter at rank 0, and no number may be drawn twice. */
static void draw_tickets(void) {
    word *counter, one = 1, own[TICKETS];
    size_t total = (size_t)size * TICKETS;
    word *all = host_memory.allocate(total * sizeof(word));
    char *is_drawn = host_memory.allocate(total);
    MPI_Win window;
    MPI_Win_allocate(sizeof(word), sizeof(word), MPI_INFO_NULL, WORLD, &counter, &window);
    *counter = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    for (int index = 0; index < TICKETS; index++) MPI_Fetch_and_op(&one, &own[index], WORD, 0, 0, MPI_SUM, window);
    MPI_Win_unlock(0, window);
    MPI_Gather(own, TICKETS, WORD, all, TICKETS, WORD, 0, WORLD);
    for (size_t index = 0; index < total; index++) is_drawn[index] = 0;
    for (size_t index = 0; rank == 0 && index < total; index++)
        if (all[index] >= total || is_drawn[all[index]]++)
            fail("rank %zu drew number %llu of %zu, which is not its own", index / TICKETS, (unsigned long long)all[index], total);
    MPI_Win_free(&window);
    free(all), free(is_drawn);
}

void check_one_sided(void) {
    const size_t counts[] = {1, 4 * KIB, WINDOW};
    word *exposed = blank(WINDOW);
    MPI_Win window;
    step("making a window");
    MPI_Win_create(exposed, WINDOW * sizeof(word), sizeof(word), MPI_INFO_NULL, WORLD, &window);
    for (int way = 0; way < (hosts > 1 ? 2 : 1); way++)
        for (size_t index = 0; index < COUNT(counts); index++) {
            int distance = way ? ranks_per_host : 1;
            step("putting and getting %zu bytes at the rank %d further on", counts[index] * sizeof(word), distance);
            put_and_get(window, exposed, distance, counts[index]);
        }
    MPI_Win_free(&window);
    memory->release(exposed);
    step("in MPI_Fetch_and_op");
    draw_tickets();
}

static void put_word(void *window) {
    static const word value = 1;
    MPI_Put(&value, 1, WORD, size - 1, 0, 1, WORD, *(MPI_Win *)window);
    MPI_Win_flush(size - 1, *(MPI_Win *)window);
}

void time_one_sided(void) {
    word *exposed;
    MPI_Win window;
    step("timing puts");
    MPI_Win_allocate(sizeof(word), sizeof(word), MPI_INFO_NULL, WORLD, &exposed, &window);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_SHARED, size - 1, 0, window);
        const char *name = hosts > 1 ? "put of 8 B and flush, between hosts" : "put of 8 B and flush, within a host";
        figure(name, time_of(MPI_COMM_SELF, put_word, &window) * 1e6, "us");
        MPI_Win_unlock(size - 1, window);
    }
    MPI_Win_free(&window);
}
