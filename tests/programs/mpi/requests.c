/* The wait and test family, cancelling, and statuses. */
#include "check.h"

enum { N = 5, GAP = 2 };
static int in[N];
static MPI_Request requests[N];
static MPI_Status statuses[N];

/* One entry stays null, as in a list that is partly done. */
static void post_receives(void) {
    EACH(i, N) {
        in[i] = -1;
        requests[i] = MPI_REQUEST_NULL;
        if (i != GAP) MPI_Irecv(&in[i], 1, MPI_INT, left, i, WORLD, &requests[i]);
    }
}

static void send_tag(int tag) { MPI_Send(&tag, 1, MPI_INT, right, tag, WORLD); }

static void check_done(int index, MPI_Status *status) {
    EQUAL(in[index], index);
    EQUAL(status->MPI_TAG, index);
    EQUAL(status->MPI_SOURCE, left);
    CHECK(requests[index] == MPI_REQUEST_NULL);
}

static void check_empty(MPI_Status *status) {
    int cancelled;
    EQUAL(status->MPI_SOURCE, MPI_ANY_SOURCE);
    EQUAL(status->MPI_TAG, MPI_ANY_TAG);
    EQUAL(count_of(status, MPI_INT), 0);
    MPI_Test_cancelled(status, &cancelled);
    CHECK(!cancelled);
    memset(status, 0x55, sizeof *status);
}

static void any_returns_each_request_once(int polling) {
    int index, flag;
    post_receives();
    MPI_Testany(N, requests, &index, &flag, statuses);
    CHECK(!flag && index == MPI_UNDEFINED);
    for (int tag = N - 1; tag >= 0; tag--) {
        if (tag == GAP) continue;
        MPI_Barrier(WORLD);
        send_tag(tag);
        if (!polling) MPI_Waitany(N, requests, &index, statuses);
        for (flag = !polling; !flag;) MPI_Testany(N, requests, &index, &flag, statuses);
        EQUAL(index, tag);
        check_done(index, statuses);
    }
}

static void some_returns_each_request_once(int polling) {
    int count, indices[N], seen = 0;
    post_receives();
    MPI_Testsome(N, requests, &count, indices, statuses);
    EQUAL(count, 0);
    MPI_Barrier(WORLD);
    EACH(tag, N) if (tag != GAP) send_tag(tag);
    for (;;) {
        (polling ? MPI_Testsome : MPI_Waitsome)(N, requests, &count, indices, statuses);
        if (count == MPI_UNDEFINED) break;
        CHECK(polling || count > 0);
        EACH(i, count) check_done(indices[i], &statuses[i]);
        seen += count;
    }
    EQUAL(seen, N - 1);
}

static void testall_changes_nothing_until_all_are_done(void) {
    int flag;
    post_receives();
    send_tag(0);
    do MPI_Request_get_status(requests[0], &flag, statuses);
    while (!flag);
    EQUAL(statuses[0].MPI_SOURCE, left);
    MPI_Testall(N, requests, &flag, statuses);
    CHECK(!flag && requests[0] != MPI_REQUEST_NULL);
    MPI_Barrier(WORLD);
    EACH(tag, N) if (tag != GAP && tag != 0) send_tag(tag);
    while (!flag) MPI_Testall(N, requests, &flag, statuses);
    EACH(i, N) if (i != GAP) check_done(i, &statuses[i]);
    check_empty(&statuses[GAP]);
}

static void null_and_inactive_requests_are_done(void) {
    int flag, index, count;
    MPI_Request idle[2] = {MPI_REQUEST_NULL};
    MPI_Recv_init(in, 1, MPI_INT, left, 0, WORLD, &idle[1]);
    EACH(i, 2) {
        MPI_Wait(&idle[i], statuses);
        check_empty(statuses);
        MPI_Test(&idle[i], &flag, statuses);
        CHECK(flag);
        check_empty(statuses);
        MPI_Request_get_status(idle[i], &flag, statuses);
        CHECK(flag);
        check_empty(statuses);
    }
    MPI_Waitany(2, idle, &index, statuses);
    EQUAL(index, MPI_UNDEFINED);
    check_empty(statuses);
    MPI_Testany(2, idle, &index, &flag, statuses);
    CHECK(flag && index == MPI_UNDEFINED);
    MPI_Waitsome(2, idle, &count, in, statuses);
    EQUAL(count, MPI_UNDEFINED);
    MPI_Waitall(2, idle, statuses);
    EACH(i, 2) check_empty(&statuses[i]);
    MPI_Waitall(0, NULL, MPI_STATUSES_IGNORE);
    CHECK(idle[1] != MPI_REQUEST_NULL);
    MPI_Request_free(&idle[1]);
    CHECK(idle[1] == MPI_REQUEST_NULL);
}

static int was_cancelled(MPI_Request *request) {
    int flag;
    MPI_Cancel(request);
    MPI_Wait(request, statuses);
    MPI_Test_cancelled(statuses, &flag);
    return flag;
}

static void only_an_unmatched_receive_is_cancelled(void) {
    int flag;
    MPI_Irecv(in, 1, MPI_INT, MPI_ANY_SOURCE, 3, WORLD, requests);
    CHECK(was_cancelled(requests));
    MPI_Recv_init(in, 1, MPI_INT, left, 3, WORLD, requests);
    MPI_Start(requests);
    CHECK(was_cancelled(requests));
    MPI_Barrier(WORLD);
    MPI_Start(requests);
    send_tag(3);
    do MPI_Request_get_status(requests[0], &flag, MPI_STATUS_IGNORE);
    while (!flag);
    CHECK(!was_cancelled(requests));
    EQUAL(in[0], 3);
    MPI_Request_free(requests);
}

static void a_freed_send_still_arrives(void) {
    enum { COUNT = 100000 };
    int *out = filled(COUNT, rank, right), *got = blank(COUNT);
    MPI_Isend(out, COUNT, MPI_INT, right, 0, WORLD, requests);
    MPI_Request_free(requests);
    MPI_Recv(got, COUNT, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    HOLDS(got, COUNT, left, rank);
    MPI_Barrier(WORLD);
    free(out), free(got);
}

/* The message is sent only once its receive is posted, so nothing but the loop can bring it in. */
static void waitsome_does_not_starve_a_receive_beside_sends_that_are_always_done(void) {
    int got = -1, count, indices[2];
    MPI_Request requests[2];
    if (rank == size - 1 && rank != 0) {
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(&rank, 1, MPI_INT, 0, 0, WORLD);
    }
    if (rank != 0 || size == 1) return;
    MPI_Irecv(&got, 1, MPI_INT, size - 1, 0, WORLD, requests);
    MPI_Send(NULL, 0, MPI_INT, size - 1, 0, WORLD);
    for (double began = MPI_Wtime(); requests[0] != MPI_REQUEST_NULL;) {
        CHECK(MPI_Wtime() - began < 20);
        MPI_Isend(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, WORLD, requests + 1);
        MPI_Waitsome(2, requests, &count, indices, MPI_STATUSES_IGNORE);
    }
    MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
    EQUAL(got, size - 1);
}

static void a_status_keeps_what_is_put_in_it(void) {
    int flag, elements;
    MPI_Count many;
    MPI_Fint fortran[sizeof(MPI_Status) / sizeof(MPI_Fint)];
    MPI_Status status = {0}, copy;
    status.MPI_TAG = 9;
    MPI_Status_set_cancelled(&status, 1);
    MPI_Status_set_elements_x(&status, MPI_SHORT, 5000000001);
    MPI_Status_c2f(&status, fortran);
    MPI_Status_f2c(fortran, &copy);
    MPI_Test_cancelled(&copy, &flag);
    MPI_Get_elements_x(&copy, MPI_SHORT, &many);
    MPI_Get_elements(&copy, MPI_SHORT, &elements);
    CHECK(flag && copy.MPI_TAG == 9);
    EQUAL(many, 5000000001);
    EQUAL(elements, MPI_UNDEFINED);
    MPI_Status_set_elements(&status, MPI_SHORT, 3);
    EQUAL(count_of(&status, MPI_BYTE), 6);
    EQUAL(count_of(&status, MPI_INT), MPI_UNDEFINED);
}

int main(void) {
    start();
    EACH(polling, 2) {
        RUN(any_returns_each_request_once(polling));
        RUN(some_returns_each_request_once(polling));
    }
    RUN(testall_changes_nothing_until_all_are_done());
    RUN(null_and_inactive_requests_are_done());
    RUN(only_an_unmatched_receive_is_cancelled());
    RUN(a_freed_send_still_arrives());
    RUN(waitsome_does_not_starve_a_receive_beside_sends_that_are_always_done());
    RUN(a_status_keeps_what_is_put_in_it());
    return finish();
}
