/* Valid uses of MPI that come close to the mistakes of mistakes.c. It takes 4 ranks. */
#include <pthread.h>
#include <unistd.h>

#include "mpi/check.h"

#define NO_STATUS MPI_STATUS_IGNORE

static int ints[64], more[64], memory[64];
static double doubles[64];

/* One envelope carries two types, and the later receive ends first. */
static void ends_out_of_order(void) {
    MPI_Request sends[2], first;
    MPI_Isend(ints, 2, MPI_INT, right, 0, WORLD, &sends[0]);
    MPI_Isend(doubles, 1, MPI_DOUBLE, right, 0, WORLD, &sends[1]);
    MPI_Irecv(more, 8, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &first);
    MPI_Recv(doubles + 1, 8, MPI_DOUBLE, left, 0, WORLD, NO_STATUS);
    MPI_Wait(&first, NO_STATUS);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
}

static void cancelled_send(void) {
    MPI_Request request;
    MPI_Isend(ints, 2, MPI_INT, left, 5, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, NO_STATUS);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(doubles, 1, MPI_DOUBLE, left, 5, doubles + 1, 1, MPI_DOUBLE, right, 5, WORLD, NO_STATUS);
}

static void interleaved_buffers(void) {
    MPI_Datatype every_other;
    MPI_Request request;
    MPI_Type_vector(8, 1, 2, MPI_INT, &every_other);
    MPI_Irecv(ints, 1, committed(&every_other), left, 0, WORLD, &request);
    MPI_Send(ints + 1, 1, every_other, right, 0, WORLD);
    ints[1]++;
    MPI_Wait(&request, NO_STATUS);
    MPI_Type_free(&every_other);
}

static void empty_token(void) {
    MPI_Send(NULL, 0, MPI_INT, right, 0, WORLD);
    MPI_Recv(NULL, 0, MPI_INT, left, 0, WORLD, NO_STATUS);
}

static void discarded_data(void) {
    MPI_Request requests[4];
    EACH(i, 4) MPI_Irecv(more, 4, MPI_INT, left, 0, WORLD, &requests[i]);
    EACH(i, 4) MPI_Send(ints, 4, MPI_INT, right, 0, WORLD);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
}

static void other_names_and_shapes(void) {
    MPI_Sendrecv(ints, 2, MPI_2INT, right, 0, more, 9, MPI_INT32_T, left, 0, WORLD, NO_STATUS);
    MPI_Bcast(doubles, rank ? 16 : 2, rank ? MPI_BYTE : MPI_DOUBLE, 0, WORLD);
    MPI_Gather(rank ? ints : MPI_IN_PLACE, 2, MPI_INT, more, rank ? -1 : 1, rank ? MPI_DATATYPE_NULL : MPI_2INT, 0, WORLD);
}

/* The send waits for a rank that sleeps, while the others wait for the sender. */
static void late_receiver(void) {
    if (rank == 0) MPI_Send(ints, 1, MPI_INT, 1, 0, WORLD);
    if (rank == 1) usleep(100000), MPI_Recv(ints, 1, MPI_INT, 0, 0, WORLD, NO_STATUS);
}

/* Two ranks wait for each other, but the sender's part of the collective goes on once rank 0 has come. */
static void late_member(int sender, int receiver) {
    static int sums[20000];
    MPI_Request request;
    if (rank == 0) usleep(50000);
    MPI_Iallreduce(MPI_IN_PLACE, sums, LENGTH(sums), MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == sender) MPI_Send(ints, 1, MPI_INT, receiver, 0, WORLD);
    MPI_Wait(&request, NO_STATUS);
    if (rank == receiver) MPI_Recv(ints, 1, MPI_INT, sender, 0, WORLD, NO_STATUS);
}

static void *receive_late(void *unused) {
    usleep(100000);
    MPI_Recv(more, 1, MPI_INT, rank, 0, WORLD, NO_STATUS);
    return NULL;
}

static void late_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, receive_late, NULL);
    MPI_Send(ints, 1, MPI_INT, rank, 0, WORLD);
    pthread_join(thread, NULL);
}

static void ordered_accesses(void) {
    MPI_Win win;
    MPI_Win_create(memory, sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    MPI_Accumulate(ints, 1, MPI_INT, 1, 0, 1, MPI_INT, MPI_SUM, win);
    MPI_Put(ints, 1, MPI_INT, 1, 1 + rank, 1, MPI_INT, win);
    MPI_Win_fence(0, win);
    MPI_Get(more, 4, MPI_INT, 1, 0, 4, MPI_INT, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    MPI_Put(ints, 1, MPI_INT, 1, 0, 1, MPI_INT, win);
    MPI_Win_unlock(1, win);
    MPI_Barrier(WORLD);
    if (rank == 2) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, NO_STATUS);
    if (rank == 0 || rank == 2) {
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
        MPI_Put(ints, 1, MPI_INT, 1, 0, 1, MPI_INT, win);
        MPI_Win_unlock(1, win);
    }
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 2, 0, WORLD);
    MPI_Win_free(&win);
}

/* Each rank has a communicator of its own from one split, and a message orders the puts. */
static void teams_that_take_turns(void) {
    MPI_Comm team;
    MPI_Win win;
    MPI_Comm_split(WORLD, rank, 0, &team);
    MPI_Win_create(memory, sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, NO_STATUS);
    if (rank < 2) {
        MPI_Barrier(team);
        MPI_Win_lock(MPI_LOCK_SHARED, 2, 0, win);
        MPI_Put(ints, 1, MPI_INT, 2, 0, 1, MPI_INT, win);
        MPI_Win_unlock(2, win);
    }
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    MPI_Win_free(&win);
    MPI_Comm_free(&team);
}

static void exposures_in_turn(void) {
    MPI_Group all, partner;
    MPI_Win win;
    MPI_Win_create(memory, sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    MPI_Comm_group(WORLD, &all);
    EACH(origin, 2) {
        if (rank != origin && rank != 2) continue;
        MPI_Group_incl(all, 1, (int[]){rank == 2 ? origin : 2}, &partner);
        if (rank == 2) MPI_Win_post(partner, 0, win), MPI_Win_wait(win);
        else MPI_Win_start(partner, 0, win), MPI_Put(ints, 1, MPI_INT, 2, 0, 1, MPI_INT, win), MPI_Win_complete(win);
        MPI_Group_free(&partner);
    }
    MPI_Group_free(&all);
    MPI_Win_free(&win);
}

/* After this the checker no longer follows the rank. */
static void failed_send(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Send(ints, 1, MPI_INT, size, 0, WORLD) != MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void no_requests(void) {
    MPI_Request none = MPI_REQUEST_NULL;
    int index, flag;
    MPI_Waitany(0, &none, &index, NO_STATUS);
    MPI_Testany(0, &none, &index, &flag, NO_STATUS);
}

static int free_request(MPI_Comm comm, int key, void *request, void *state) { return MPI_Request_free(request); }

static void freed_by_finalize(void) {
    static MPI_Request request;
    int key;
    MPI_Recv_init(ints, 1, MPI_INT, left, 0, WORLD, &request);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_request, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &request);
}

/* With an argument it uses threads, after which less is checked. */
int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(NULL, NULL, argc > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    learn_ranks();
    if (argc > 1) RUN(late_thread());
    RUN(ends_out_of_order());
    RUN(interleaved_buffers());
    RUN(empty_token());
    RUN(discarded_data());
    RUN(other_names_and_shapes());
    RUN(late_receiver());
    EACH(i, 3) EACH(j, 3) if (i != j) RUN(late_member(1 + i, 1 + j));
    RUN(ordered_accesses());
    RUN(teams_that_take_turns());
    RUN(no_requests());
    if (argc > 1) RUN(failed_send());
    RUN(exposures_in_turn());
    RUN(cancelled_send());
    RUN(freed_by_finalize());
    return finish();
}
