/* Persistent collectives, and partitioned, generalized and joint requests. */
#include "check.h"

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    EACH(i, *count) ((int *)inout)[i] += ((int *)in)[i];
}

static void persistent_collectives_may_start_in_any_order_and_outlive_their_handles(int count) {
    MPI_Comm comm;
    MPI_Op op;
    MPI_Request requests[2];
    int *in = blank(count), *sum = blank(count), *data = blank(count);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Op_create(add, 1, &op);
    MPI_Allreduce_init(in, sum, count, MPI_INT, op, comm, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(data, count, MPI_INT, size - 1, comm, MPI_INFO_NULL, &requests[1]);
    MPI_Op_free(&op);
    MPI_Comm_free(&comm);
    EACH(round, 3) {
        EACH(i, count) in[i] = round + i, data[i] = pattern(rank, round, i);
        EACH(i, 2) MPI_Start(&requests[(i + rank) % 2]);
        MPI_Status statuses[2];
        MPI_Waitall(2, requests, statuses);
        EACH(i, count) EQUAL(sum[i], size * (round + i));
        HOLDS(data, count, size - 1, round);
    }
    EACH(i, 2) MPI_Request_free(&requests[i]);
}

static void a_partition_arrives_before_later_ones_are_ready(void) {
    enum { COUNT = 600000 };
    int *out = blank(COUNT), *in = blank(COUNT), arrived;
    MPI_Request send, receive;
    MPI_Psend_init(out, 6, COUNT / 6, MPI_INT, right, 3, WORLD, MPI_INFO_NULL, &send);
    MPI_Precv_init(in, 4, COUNT / 4, MPI_INT, left, 3, WORLD, MPI_INFO_NULL, &receive);
    FAILS(MPI_Pready(0, send), MPI_ERR_REQUEST);
    EACH(round, 2) {
        MPI_Start(&send);
        MPI_Start(&receive);
        EACH(i, COUNT) out[i] = pattern(rank, round, i);
        MPI_Pready_list(2, (int[]){1, 0}, send);
        FAILS(MPI_Pready(1, send), MPI_ERR_ARG);
        do MPI_Parrived(receive, 0, &arrived);
        while (!arrived);
        HOLDS(in, COUNT / 4, left, round);
        MPI_Parrived(receive, 1, &arrived);
        CHECK(!arrived);
        MPI_Barrier(WORLD);
        MPI_Pready_range(2, 5, send);
        MPI_Status status;
        MPI_Wait(&receive, &status);
        CHECK(status.MPI_SOURCE == left && status.MPI_TAG == 3 && count_of(&status, MPI_INT) == COUNT);
        HOLDS(in, COUNT, left, round);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&send);
    MPI_Request_free(&receive);
}

static void a_joint_request_gives_the_receives_status(int count) {
    int *data = filled(count, rank, right), done, index;
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status status;
    MPI_Isendrecv_replace(data, count, MPI_INT, right, rank, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &requests[1]);
    do MPI_Request_get_status_any(2, requests, &index, &done, &status);
    while (!done);
    CHECK(index == 1 && status.MPI_TAG == left && requests[1] != MPI_REQUEST_NULL);
    MPI_Wait(&requests[1], &status);
    CHECK(status.MPI_SOURCE == left && count_of(&status, MPI_INT) == count);
    HOLDS(data, count, left, rank);
}

static void a_communicators_buffer_is_flushed_once_its_sends_have_left(void) {
    enum { COUNT = 100000, BYTES = 4 * COUNT + MPI_BSEND_OVERHEAD };
    int *data = filled(COUNT, rank, right), done, bytes;
    void *room = malloc(BYTES), *given_back;
    MPI_Request flush;
    MPI_Comm_attach_buffer(WORLD, room, BYTES);
    FAILS(MPI_Bsend(data, 1, MPI_INT, 0, 0, MPI_COMM_SELF), MPI_ERR_BUFFER);
    MPI_Bsend(data, COUNT, MPI_INT, right, 0, WORLD);
    MPI_Comm_iflush_buffer(WORLD, &flush);
    MPI_Test(&flush, &done, MPI_STATUS_IGNORE);
    CHECK(!done);
    MPI_Barrier(WORLD);
    MPI_Recv(data, COUNT, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    HOLDS(data, COUNT, left, rank);
    MPI_Wait(&flush, MPI_STATUS_IGNORE);
    MPI_Comm_detach_buffer(WORLD, &given_back, &bytes);
    CHECK(given_back == room && bytes == BYTES);
}

struct task {
    int frees, cancelled, code;
};

static int query(void *task, MPI_Status *status) {
    MPI_Status_set_elements(status, MPI_INT, 5);
    MPI_Status_set_cancelled(status, ((struct task *)task)->cancelled);
    status->MPI_TAG = 77;
    return ((struct task *)task)->code;
}

static int release(void *task) { return ((struct task *)task)->frees++; }

static int cancel(void *task, int complete) {
    ((struct task *)task)->cancelled = !complete;
    return MPI_SUCCESS;
}

static void a_generalized_request_ends_when_the_program_says(void) {
    struct task task = {0, 0, MPI_SUCCESS};
    MPI_Request request, copy;
    MPI_Status status;
    int flag, class;
    MPI_Grequest_start(query, release, cancel, &task, &request);
    MPI_Cancel(&request);
    MPI_Test(&request, &flag, &status);
    CHECK(!flag);
    MPI_Grequest_complete(request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag && task.frees == 1 && status.MPI_TAG == 77 && count_of(&status, MPI_INT) == 5);

    MPI_Add_error_class(&class);
    task = (struct task){0, 0, class};
    MPI_Grequest_start(query, release, cancel, &task, &request);
    MPI_Grequest_complete(request);
    FAILS(MPI_Waitall(1, &request, &status), MPI_ERR_IN_STATUS);
    CHECK(status.MPI_ERROR == class && task.frees == 1);

    task.frees = 0;
    MPI_Grequest_start(query, release, cancel, &task, &request);
    copy = request;
    MPI_Request_free(&request);
    EQUAL(task.frees, 0);
    MPI_Grequest_complete(copy);
    EQUAL(task.frees, 1);
}

int main(void) {
    start();
    return_errors();
    EACH(i, 2) RUN(persistent_collectives_may_start_in_any_order_and_outlive_their_handles(i ? 50000 : 3));
    RUN(a_partition_arrives_before_later_ones_are_ready());
    EACH(i, 2) RUN(a_joint_request_gives_the_receives_status(i ? 50000 : 3));
    RUN(a_communicators_buffer_is_flushed_once_its_sends_have_left());
    RUN(a_generalized_request_ends_when_the_program_says());
    return finish();
}
