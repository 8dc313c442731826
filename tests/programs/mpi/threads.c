/* MPI_THREAD_MULTIPLE: threads that send, match, reduce and create objects all at once. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 3, ROUNDS = 20, LARGE = 50000, SHARED_TAG = 99 };
static MPI_Comm own[THREADS];
static int claimed[THREADS * ROUNDS];

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument, is_main, sum;
    int *out = filled(LARGE, rank, thread), *in = blank(LARGE);
    MPI_Is_thread_main(&is_main);
    CHECK(!is_main);
    EACH(round, ROUNDS) {
        int count = round % 5 ? round : LARGE, ticket = thread * ROUNDS + round, got;
        MPI_Datatype type;
        MPI_Type_contiguous(count, MPI_INT, &type);
        MPI_Sendrecv(out, 1, committed(&type), right, thread, in, count, MPI_INT, left, thread, WORLD,
                     MPI_STATUS_IGNORE);
        MPI_Type_free(&type);
        HOLDS(in, count, left, thread);

        /* The threads compete for these messages, and each message must go to exactly one. */
        MPI_Request request;
        MPI_Message message;
        MPI_Isend(&ticket, 1, MPI_INT, right, SHARED_TAG, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, SHARED_TAG, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&got, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        claimed[got]++;
        MPI_Wait(&request, MPI_STATUS_IGNORE);

        MPI_Comm copy;
        MPI_Comm_dup(own[thread], &copy);
        MPI_Allreduce(&ticket, &sum, 1, MPI_INT, MPI_SUM, copy);
        EQUAL(sum, size * ticket);
        MPI_Comm_free(&copy);
    }
    free(out), free(in);
    return NULL;
}

static void *wait_for_main(void *value) {
    MPI_Recv(value, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    return NULL;
}

static atomic_int answers;

static void *answer_main(void *unused) {
    EACH(round, ROUNDS) {
        int *in = blank(LARGE);
        MPI_Recv(in, LARGE, MPI_INT, left, round, own[0], MPI_STATUS_IGNORE);
        HOLDS(in, LARGE, left, round);
        answers++;
        free(in);
    }
    return NULL;
}

/* A thread that has waited for long leaves the polling to a busy one, which may stop at any moment. */
static void a_long_wait_ends_whether_or_not_another_thread_goes_on_polling(void) {
    pthread_t listener;
    pthread_create(&listener, NULL, answer_main, NULL);
    EACH(round, ROUNDS) {
        int *out = filled(LARGE, rank, round), flag;
        MPI_Request request;
        for (double end = MPI_Wtime() + 0.002 * round; MPI_Wtime() < end;) MPI_Iprobe(left, 0, WORLD, &flag, MPI_STATUS_IGNORE);
        MPI_Isend(out, LARGE, MPI_INT, right, round, own[0], &request);
        while (answers <= round) round % 2 ? usleep(100) : MPI_Iprobe(left, 0, WORLD, &flag, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out);
    }
    pthread_join(listener, NULL);
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS], sleeper;
    int level, value = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    EQUAL(level, MPI_THREAD_MULTIPLE);
    MPI_Query_thread(&level);
    EQUAL(level, MPI_THREAD_MULTIPLE);
    MPI_Is_thread_main(&level);
    CHECK(level);
    learn_ranks();

    /* One thread stays blocked throughout, and only another thread of its rank can release it. */
    pthread_create(&sleeper, NULL, wait_for_main, &value);
    EACH(i, THREADS) MPI_Comm_dup(WORLD, &own[i]);
    EACH(i, THREADS) pthread_create(&threads[i], NULL, work, (void *)(intptr_t)i);
    EACH(i, THREADS) pthread_join(threads[i], NULL);
    a_long_wait_ends_whether_or_not_another_thread_goes_on_polling();
    EACH(i, THREADS) MPI_Comm_free(&own[i]);
    EACH(i, LENGTH(claimed)) EQUAL(claimed[i], 1);
    MPI_Ssend(&size, 1, MPI_INT, 0, 0, MPI_COMM_SELF);
    pthread_join(sleeper, NULL);
    EQUAL(value, size);
    return finish();
}
