/* Point-to-point: each send mode, wildcards, order, probes and buffering. */
#include "check.h"

typedef int Send(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int Isend(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void check_arrival(MPI_Status *status, int *in, int count, int tag) {
    EQUAL(status->MPI_SOURCE, left);
    EQUAL(status->MPI_TAG, tag);
    EQUAL(count_of(status, MPI_INT), count);
    HOLDS(in, count, left, rank);
    EQUAL(in[count], -1);
    EACH(i, count) in[i] = -1;
}

static void every_mode_delivers(int count) {
    Send *blocking[] = {MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend};
    Isend *immediate[] = {MPI_Isend, MPI_Issend, MPI_Irsend, MPI_Ibsend};
    Isend *persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    int *out = filled(count, rank, right), *in = blank(count + 1);
    int bytes = 4 * (count * (int)sizeof(int) + MPI_BSEND_OVERHEAD);
    void *space = malloc(bytes);
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Buffer_attach(space, bytes);
    EACH(mode, 4) {
        MPI_Irecv(in, count + 1, MPI_INT, left, mode, WORLD, &requests[0]);
        MPI_Barrier(WORLD);
        blocking[mode](out, count, MPI_INT, right, mode, WORLD);
        MPI_Wait(&requests[0], &statuses[0]);
        check_arrival(&statuses[0], in, count, mode);

        MPI_Irecv(in, count, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &requests[0]);
        MPI_Barrier(WORLD);
        immediate[mode](out, count, MPI_INT, right, 10 + mode, WORLD, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        check_arrival(&statuses[0], in, count, 10 + mode);
        CHECK(requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);

        MPI_Recv_init(in, count, MPI_INT, left, 20, WORLD, &requests[0]);
        persistent[mode](out, count, MPI_INT, right, 20, WORLD, &requests[1]);
        EACH(round, 2) {
            MPI_Start(&requests[0]);
            MPI_Barrier(WORLD);
            MPI_Startall(1, &requests[1]);
            MPI_Waitall(2, requests, statuses);
            check_arrival(&statuses[0], in, count, 20);
        }
        EACH(i, 2) MPI_Request_free(&requests[i]);
    }
    void *returned;
    int returned_bytes;
    MPI_Buffer_detach(&returned, &returned_bytes);
    CHECK(returned == space);
    EQUAL(returned_bytes, bytes);
    free(space), free(out), free(in);
}

static void buffered_sends_finish_before_their_receive(int count) {
    int *out = filled(count, rank, right), *in = blank(count);
    int bytes = 2 * (count * (int)sizeof(int) + MPI_BSEND_OVERHEAD);
    void *space = malloc(bytes);
    MPI_Request request;
    MPI_Status status;
    MPI_Buffer_attach(space, bytes);
    MPI_Bsend(out, count, MPI_INT, right, 0, WORLD);
    MPI_Ibsend(out, count, MPI_INT, right, 1, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    memset(out, 0, count * sizeof(int));
    EACH(tag, 2) {
        MPI_Recv(in, count, MPI_INT, left, tag, WORLD, &status);
        check_arrival(&status, in, count, tag);
    }
    MPI_Buffer_detach(&space, &bytes);
    free(space), free(out), free(in);
}

static void sendrecv_shifts_a_ring(int count) {
    int *out = filled(count, rank, right), *in = blank(count);
    MPI_Status status;
    MPI_Sendrecv(out, count, MPI_INT, right, 1, in, count, MPI_INT, left, 1, WORLD, &status);
    check_arrival(&status, in, count, 1);
    MPI_Sendrecv_replace(out, count, MPI_INT, right, 2, left, 2, WORLD, &status);
    check_arrival(&status, out, count, 2);
    free(out), free(in);
}

static void probes_see_a_message_without_taking_it(int count) {
    int *out = filled(count, rank, right), *in = blank(count), flag;
    MPI_Request sends[3], receive;
    MPI_Status status;
    MPI_Message first, second;
    EACH(i, 3) MPI_Isend(out, count, MPI_INT, right, i, WORLD, &sends[i]);
    MPI_Iprobe(MPI_ANY_SOURCE, 99, WORLD, &flag, &status);
    CHECK(!flag);
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    EQUAL(status.MPI_TAG, 0);
    EQUAL(count_of(&status, MPI_INT), count);
    MPI_Iprobe(left, 0, WORLD, &flag, MPI_STATUS_IGNORE);
    CHECK(flag);

    MPI_Mprobe(left, MPI_ANY_TAG, WORLD, &first, &status);
    EQUAL(status.MPI_TAG, 0);
    do MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, &second, &status);
    while (!flag);
    EQUAL(status.MPI_TAG, 1);
    MPI_Recv(in, count, MPI_INT, left, MPI_ANY_TAG, WORLD, &status);
    check_arrival(&status, in, count, 2);
    MPI_Imrecv(in, count, MPI_INT, &second, &receive);
    MPI_Wait(&receive, &status);
    check_arrival(&status, in, count, 1);
    MPI_Mrecv(in, count, MPI_INT, &first, &status);
    check_arrival(&status, in, count, 0);
    CHECK(first == MPI_MESSAGE_NULL && second == MPI_MESSAGE_NULL);
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
    free(out), free(in);
}

static void small_and_large_messages_keep_their_order(void) {
    enum { MESSAGES = 300, LARGE = 40000 };
    int *out = filled(LARGE, rank, right), *in = blank(LARGE);
    MPI_Request sends[MESSAGES];
    MPI_Status status;
    EACH(i, MESSAGES) MPI_Isend(out, i % 50 ? i : LARGE, MPI_INT, right, i, WORLD, &sends[i]);
    EACH(i, MESSAGES) {
        MPI_Recv(in, LARGE, MPI_INT, i % 2 ? left : MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        check_arrival(&status, in, i % 50 ? i : LARGE, i);
    }
    MPI_Waitall(MESSAGES, sends, MPI_STATUSES_IGNORE);
    free(out), free(in);
}

static void a_synchronous_send_waits_for_its_receive(void) {
    const int counts[] = {1, 9, 500, 2047, 4000, 16383, 16384, 40000};
    int flag, *limit;
    MPI_Request request;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &limit, &flag);
    EACH(i, LENGTH(counts)) {
        int *out = filled(counts[i], rank, i), *in = blank(counts[i]);
        MPI_Issend(out, counts[i], MPI_INT, right, *limit, WORLD, &request);
        MPI_Barrier(WORLD);
        MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
        CHECK(!flag);
        MPI_Barrier(WORLD);
        MPI_Recv(in, counts[i], MPI_INT, left, *limit, WORLD, MPI_STATUS_IGNORE);
        HOLDS(in, counts[i], left, i);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        /* This time the receive may come first. */
        memset(in, 0, counts[i] * sizeof *in);
        MPI_Issend(out, counts[i], MPI_INT, right, 0, WORLD, &request);
        MPI_Recv(in, counts[i], MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        HOLDS(in, counts[i], left, i);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out), free(in);
    }
}

static void check_from_nobody(MPI_Status *status) {
    EQUAL(status->MPI_SOURCE, MPI_PROC_NULL);
    EQUAL(status->MPI_TAG, MPI_ANY_TAG);
    EQUAL(count_of(status, MPI_INT), 0);
    memset(status, 0x55, sizeof *status);
}

static void the_null_process_answers_at_once(void) {
    int value = 7;
    MPI_Status status;
    MPI_Request request;
    MPI_Message message;
    MPI_Ssend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Bsend(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    check_from_nobody(&status);
    MPI_Irecv(&value, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    MPI_Wait(&request, &status);
    check_from_nobody(&status);
    MPI_Probe(MPI_PROC_NULL, 0, WORLD, &status);
    check_from_nobody(&status);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, &status);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    MPI_Mrecv(&value, 1, MPI_INT, &message, &status);
    check_from_nobody(&status);
    EQUAL(value, 7);
}

int main(void) {
    const int counts[] = {0, 1, 11, 1000, 9000, 300001};
    start();
    EACH(i, LENGTH(counts)) {
        RUN(every_mode_delivers(counts[i]));
        RUN(buffered_sends_finish_before_their_receive(counts[i]));
        RUN(sendrecv_shifts_a_ring(counts[i]));
        RUN(probes_see_a_message_without_taking_it(counts[i]));
    }
    RUN(small_and_large_messages_keep_their_order());
    RUN(a_synchronous_send_waits_for_its_receive());
    RUN(the_null_process_answers_at_once());
    return finish();
}
