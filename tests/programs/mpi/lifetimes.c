/* What lasts as long as something else: a freed communicator, room in a buffer, half of an exchange. */
#include "check.h"
#include <malloc.h>

static int handled;

static void note_error(MPI_Comm *comm, int *code, ...) {
    int members;
    EQUAL(MPI_Comm_size(*comm, &members), MPI_SUCCESS);
    EQUAL(members, size);
    handled++;
}

static void a_request_keeps_its_communicators_handler(void) {
    MPI_Comm comm, later[40];
    MPI_Errhandler handler;
    MPI_Request requests[2];
    int two[2] = {0}, one;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    MPI_Irecv(&one, 1, MPI_INT, left, 0, comm, requests);
    MPI_Isend(two, 2, MPI_INT, right, 0, comm, requests + 1);
    MPI_Comm_free(&comm);
    /* These have the fatal handler, and would take a free id. */
    EACH(i, LENGTH(later)) MPI_Comm_dup(WORLD, later + i);
    EACH(i, LENGTH(later) - 1) MPI_Comm_free(later + i + 1);
    FAILS(MPI_Wait(requests, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
    MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
    EQUAL(handled, 1);
    MPI_Comm_free(later);
}

static void requests_that_outlive_a_communicator_leak_nothing(void) {
    size_t before = 0;
    EACH(i, 2000) {
        MPI_Comm comm;
        MPI_Request requests[2];
        int in, out = i;
        if (i == 200) before = mallinfo2().uordblks;
        MPI_Comm_dup(MPI_COMM_SELF, &comm);
        MPI_Recv_init(&in, 1, MPI_INT, 0, 0, comm, requests);
        MPI_Send_init(&out, 1, MPI_INT, 0, 0, comm, requests + 1);
        MPI_Comm_free(&comm);
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EQUAL(in, i);
        EACH(each, 2) MPI_Request_free(requests + each);
    }
    CHECK(mallinfo2().uordblks < before + 100000);
}

static void a_buffer_holds_what_fits_until_it_is_received(void) {
    enum { COUNT = 1 << 16 };
    int bytes = 2 * (COUNT * sizeof(int) + MPI_BSEND_OVERHEAD), *data = filled(COUNT, rank, right), *into = blank(COUNT);
    void *room = malloc(bytes);
    MPI_Request request;
    MPI_Buffer_attach(room, bytes);
    MPI_Bsend_init(data, COUNT, MPI_INT, right, 0, WORLD, &request);
    EACH(round, 20) {
        EACH(i, 2) EQUAL(MPI_Bsend(data, COUNT, MPI_INT, right, 0, WORLD), MPI_SUCCESS);
        if (round % 2) FAILS(MPI_Bsend(data, COUNT, MPI_INT, right, 0, WORLD), MPI_ERR_BUFFER);
        else FAILS(MPI_Start(&request), MPI_ERR_BUFFER);
        MPI_Barrier(WORLD);
        EACH(i, 2) MPI_Recv(into, COUNT, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        HOLDS(into, COUNT, left, rank);
        MPI_Barrier(WORLD);
    }
    MPI_Request_free(&request);
    MPI_Buffer_detach(&room, &bytes);
}

static int cancel(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

static void an_exchange_can_be_cancelled(void) {
    enum { COUNT = 1 << 16 };
    int *data = filled(COUNT, rank, right), *into = blank(COUNT), found;
    MPI_Request request;
    EACH(halves, 3) {
        int to = halves == 1 ? MPI_PROC_NULL : right, from = halves == 2 ? MPI_PROC_NULL : left;
        MPI_Isendrecv(data, COUNT, MPI_INT, to, 1, into, COUNT, MPI_INT, from, 2, WORLD, &request);
        CHECK(cancel(&request));
        MPI_Isendrecv_replace(data, COUNT, MPI_INT, to, 1, from, 2, WORLD, &request);
        CHECK(cancel(&request));
    }
    MPI_Barrier(WORLD);
    MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found);
}

static void a_new_objects_handler_hears_of_bad_arguments(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", "MPI_THREAD_MULTIPEL");
    FAILS(MPI_Session_init(info, MPI_ERRORS_RETURN, &session), MPI_ERR_INFO_VALUE);
    FAILS(MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, NULL), MPI_ERR_ARG);
    MPI_Comm_group(MPI_COMM_SELF, &group);
    FAILS(MPI_Comm_create_from_group(group, "tag", MPI_INFO_NULL, MPI_ERRORS_RETURN, NULL), MPI_ERR_ARG);
    FAILS(MPI_Intercomm_create_from_groups(group, 0, group, 0, "tag", MPI_INFO_NULL, MPI_ERRORS_RETURN, NULL), MPI_ERR_ARG);
}

int main(void) {
    start();
    RUN(a_request_keeps_its_communicators_handler());
    RUN(requests_that_outlive_a_communicator_leak_nothing());
    RUN(an_exchange_can_be_cancelled());
    RUN(a_new_objects_handler_hears_of_bad_arguments());
    return_errors();
    RUN(a_buffer_holds_what_fits_until_it_is_received());
    return finish();
}
