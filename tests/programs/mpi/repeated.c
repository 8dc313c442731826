/* A call that is repeated may take a shorter way than its first time. The results and the errors stay the same. */
#include <stdint.h>

#include "check.h"

enum { TIMES = 200, LONGEST = 40 };

/* Sums of these depend on the order. The ranks come to each in another order, and some with messages waiting. */
static void small_reductions_give_the_same_bits_in_every_form(void) {
    EACH(time, TIMES) {
        int count = 1 + time % LONGEST, token = time;
        double mine[LONGEST], blocking[LONGEST], in_place[LONGEST], nonblocking[LONGEST], longer[2 * LONGEST] = {0};
        MPI_Request request;
        EACH(i, count) longer[i] = in_place[i] = mine[i] = (rank % 2 ? 1e15 : -0.1) / (1 + rank + i + time);
        if (time % 3 == 0) MPI_Isend(&token, 1, MPI_INT, right, 0, WORLD, &request);
        MPI_Allreduce(mine, blocking, count, MPI_DOUBLE, MPI_SUM, WORLD);
        if (time % 3 == 0) MPI_Recv(&token, 1, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE), MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Iallreduce(mine, nonblocking, count, MPI_DOUBLE, MPI_SUM, WORLD, &request);
        MPI_Allreduce(MPI_IN_PLACE, in_place, count, MPI_DOUBLE, MPI_SUM, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, longer, 2 * LONGEST, MPI_DOUBLE, MPI_SUM, WORLD);
        CHECK(!memcmp(blocking, in_place, 8 * count) && !memcmp(blocking, nonblocking, 8 * count));
        CHECK(!memcmp(blocking, longer, 8 * count));
        MPI_Allreduce(&rank, &token, 1, MPI_INT, MPI_SUM, WORLD);
        EQUAL(token, size * (size - 1) / 2);
    }
}

/* Neighbouring calls differ in one thing only: the other ranks' counts, the operation, the datatype, or being in place. */
static void reduce_scatters_that_look_alike_get_their_own_results(void) {
    int *counts = blank(size), *values = blank(3 * size), result[3];
    EACH(time, TIMES) {
        int form = time ^ time >> 1, sums = form & 1, is_signed = form & 2, in_place = form & 4, first = 0;
        EACH(to, size) counts[to] = 1 + (to == (form & 8 ? 0 : size - 1)) * (form & 16 ? 2 : 1);
        EACH(to, rank) first += counts[to];
        EACH(i, 3 * size) values[i] = rank == 0 ? -1 - i : i + time;
        MPI_Reduce_scatter(in_place ? MPI_IN_PLACE : values, in_place ? values : result, counts,
                           is_signed ? MPI_INT : MPI_UNSIGNED, sums ? MPI_SUM : MPI_MAX, WORLD);
        EACH(i, counts[rank]) {
            int negative = -1 - first - i, others = first + i + time;
            EQUAL((in_place ? values : result)[i], sums ? negative + (size - 1) * others : is_signed && size > 1 ? others : negative);
        }
    }
    free(counts), free(values);
}

/* The senders are released from the last to the first, so that others' messages come after the probed one. */
static void a_wildcard_receive_gets_what_the_same_probe_has_shown(void) {
    EACH(time, TIMES) {
        int values[LONGEST] = {rank}, count = 1 + (rank + time) % LONGEST;
        MPI_Status probed, received;
        if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), MPI_Send(values, count, MPI_INT, 0, rank, WORLD);
        if (rank > 0) continue;
        MPI_Send(NULL, 0, MPI_INT, size > 1 ? size - 1 : MPI_PROC_NULL, 0, WORLD);
        for (int next = size - 2; next >= 0; next--) {
            MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &probed);
            MPI_Send(NULL, 0, MPI_INT, next > 0 ? next : MPI_PROC_NULL, 0, WORLD);
            for (double end = MPI_Wtime() + 50e-6; MPI_Wtime() < end;) {}
            MPI_Recv(values, LONGEST, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &received);
            CHECK(probed.MPI_SOURCE == next + 1 && probed.MPI_TAG == next + 1 && values[0] == next + 1);
            EQUAL(count_of(&probed, MPI_INT), count_of(&received, MPI_INT));
        }
    }
}

static void messages_are_still_checked(void) {
    EACH(time, 3) {
        int two[2] = {rank, time}, got[2] = {-1, -1};
        MPI_Request requests[2];
        MPI_Status status;
        FAILS(MPI_Send(two, 1, MPI_INT, size, 0, WORLD), MPI_ERR_RANK);
        FAILS(MPI_Send(two, 1, MPI_INT, right, -7, WORLD), MPI_ERR_TAG);
        FAILS(MPI_Send(NULL, 1, MPI_INT, right, 0, WORLD), MPI_ERR_BUFFER);
        FAILS(MPI_Irecv(got, -1, MPI_INT, left, 0, WORLD, requests), MPI_ERR_COUNT);
        FAILS(MPI_Irecv(got, 1, MPI_INT, left, -7, WORLD, requests), MPI_ERR_TAG);
        MPI_Irecv(got, 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, requests);
        MPI_Isend(two, 2, MPI_INT, right, 1, WORLD, requests + 1);
        MPI_Barrier(WORLD);
        FAILS(MPI_Wait(requests, &status), MPI_ERR_TRUNCATE);
        MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
        CHECK(status.MPI_SOURCE == left && got[0] == left && got[1] == -1);
    }
}

static void accesses_keep_to_their_window_and_epoch(void) {
    struct part {
        uint32_t counter, beside;
        double sum;
    } *part;
    uint32_t step = UINT32_MAX, word;
    double half = 0.5, sum;
    MPI_Win window;
    MPI_Win_allocate(sizeof *part, 4, MPI_INFO_NULL, WORLD, &part, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    *part = (struct part){0, 7, 0};
    MPI_Win_fence(0, window);
    EACH(time, 3) {
        MPI_Get(&word, 1, MPI_UINT32_T, right, 1, 1, MPI_UINT32_T, window);
        FAILS(MPI_Win_flush(right, window), MPI_ERR_RMA_SYNC);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    EQUAL(word, 7);
    FAILS(MPI_Get(&word, 1, MPI_UINT32_T, right, 1, 1, MPI_UINT32_T, window), MPI_ERR_RMA_SYNC);
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    EACH(time, TIMES) {
        MPI_Fetch_and_op(&step, &word, MPI_UINT32_T, 0, 0, MPI_SUM, window);
        MPI_Fetch_and_op(&half, &sum, MPI_DOUBLE, 0, 2, MPI_SUM, window);
        MPI_Win_flush(0, window);
        FAILS(MPI_Put(&half, 1, MPI_DOUBLE, 0, 3, 1, MPI_DOUBLE, window), MPI_ERR_RMA_RANGE);
        FAILS(MPI_Put(&step, 1, MPI_UINT32_T, 0, -1, 1, MPI_UINT32_T, window), MPI_ERR_DISP);
        if (size > 1) FAILS(MPI_Put(&step, 1, MPI_UINT32_T, size - 1, 0, 1, MPI_UINT32_T, window), MPI_ERR_RMA_SYNC);
    }
    MPI_Win_unlock(0, window);
    FAILS(MPI_Fetch_and_op(&step, &word, MPI_UINT32_T, 0, 0, MPI_SUM, window), MPI_ERR_RMA_SYNC);
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    if (rank == 0) CHECK(part->counter == 0u - size * TIMES && part->beside == 7 && part->sum == size * TIMES / 2);
    EACH(time, 3) {
        uint32_t next = 8 + time;
        MPI_Fetch_and_op(&next, &word, MPI_UINT32_T, rank, 1, MPI_REPLACE, window);
        MPI_Win_flush(rank, window);
        EQUAL(word, next - 1);
        MPI_Fetch_and_op(NULL, &word, MPI_UINT32_T, rank, 1, MPI_NO_OP, window);
        MPI_Win_flush(rank, window);
        EQUAL(word, next);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

int main(void) {
    start();
    return_errors();
    RUN(small_reductions_give_the_same_bits_in_every_form());
    RUN(reduce_scatters_that_look_alike_get_their_own_results());
    RUN(a_wildcard_receive_gets_what_the_same_probe_has_shown());
    RUN(messages_are_still_checked());
    RUN(accesses_keep_to_their_window_and_epoch());
    return finish();
}
