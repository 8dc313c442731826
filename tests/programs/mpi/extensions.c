/* The peers' procedures beyond the standard. Each argument names one that Hawser lacks. */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>
#include <mpi-ext.h>

static int handled;

static void count_refusal(MPI_Comm *comm, int *code, ...) { handled += *code == MPI_ERR_UNSUPPORTED_OPERATION; }

static void absent(char **names) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(count_refusal, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    for (; *names; names++) {
        int (*procedure)() = dlsym(RTLD_DEFAULT, *names);
        handled = 0;
        int code = procedure(0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L, 0L);
        EQUAL(handled, 1);
        EQUAL(code, strcmp(*names, "MPIX_Async_get_state") ? MPI_ERR_UNSUPPORTED_OPERATION : 0);
    }
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
#ifdef MPICH
    /* The handler is that of the call's own communicator. */
    int MPIX_Threadcomm_start(MPI_Comm comm);
    MPI_Comm own;
    MPI_Comm_dup(WORLD, &own);
    MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN);
    FAILS(MPIX_Threadcomm_start(own), MPI_ERR_UNSUPPORTED_OPERATION);
    MPI_Comm_free(&own);
#endif
}

#if defined OPEN_MPI || defined MPICH
static void nobody_has_failed(void) {
    MPI_Comm rest, half, between;
    MPI_Group failed;
    int flag = ~(1 << rank), same;
    MPIX_Comm_agree(WORLD, &flag);
    EQUAL(flag, ~((1 << size) - 1));
    MPIX_Comm_shrink(WORLD, &rest);
    MPI_Comm_compare(rest, WORLD, &same);
    EQUAL(same, MPI_CONGRUENT);
    MPIX_Comm_failure_ack(rest);
    MPIX_Comm_failure_get_acked(rest, &failed);
    CHECK(failed == MPI_GROUP_EMPTY);

    MPI_Comm_split(WORLD, rank == 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, rank == 0, 0, &between);
    flag = rank ? 6 : 3;
#ifdef OPEN_MPI
    MPI_Request request;
    MPIX_Comm_iagree(between, &flag, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
#else
    MPIX_Comm_agree(between, &flag);
#endif
    EQUAL(flag, rank ? 3 : 6);
}
#endif

#ifdef MPICH
static void add_scaled(void *input, void *inout, MPI_Count count, MPI_Datatype type, void *scale) {
    EACH(i, type == MPI_INT ? count : 0) ((int *)inout)[i] += *(int *)scale * ((int *)input)[i];
}

static void keep_code(MPI_Comm comm, int code, void *kept) { *(int *)kept = comm == MPI_COMM_SELF ? code : 0; }
static void destroy(void *state) { *(int *)state = -1; }

static void callbacks_with_a_state(void) {
    int state = 10, values[] = {2, 3};
    MPI_Op op;
    MPI_Errhandler handler;
    MPIX_Op_create_x(add_scaled, destroy, 1, &state, &op);
    MPI_Reduce_local(&values[0], &values[1], 1, MPI_INT, op);
    MPI_Op_free(&op);
    CHECK(values[1] == 23 && state == -1);
    MPIX_Comm_create_errhandler_x(keep_code, destroy, &state, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    MPI_Errhandler_free(&handler);
    MPI_Send(NULL, 0, MPI_INT, 5, 0, MPI_COMM_SELF);
    EQUAL(state, MPI_ERR_RANK);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
    EQUAL(state, -1);
}
#endif

static void of_this_peer(void) {
    MPI_Request request = MPI_REQUEST_NULL;
#ifdef OPEN_MPI
    int sum;
    MPIX_Allreduce_init(&size, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(sum, size * size);
    MPI_Request_free(&request);
#elif defined MPICH
    int class, flag = 1;
    char text[8];
    MPI_Info info;
    callbacks_with_a_state();
    MPI_Add_error_class(&class);
    EQUAL(MPIX_Delete_error_class(class), MPI_SUCCESS);
    MPIX_Comm_test_threadcomm(WORLD, &flag);
    EQUAL(flag, 0);
    MPI_Info_create(&info);
    MPIX_Info_set_hex(info, "key", "\x01\xfe", 2);
    MPI_Info_get(info, "key", 7, text, &flag);
    EQUAL(strcmp(text, "01fe"), 0);
    MPI_Irecv(NULL, 0, MPI_INT, rank, 0, WORLD, &request);
    CHECK(!MPIX_Request_is_complete(request));
    MPI_Send(NULL, 0, MPI_INT, rank, 0, WORLD);
    while (!MPIX_Request_is_complete(request)) MPIX_Stream_progress(MPIX_STREAM_NULL);
#endif
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    start();
    RUN(absent(argv + 1));
#if defined OPEN_MPI || defined MPICH
    RUN(nobody_has_failed());
#endif
    RUN(of_this_peer());
    return finish();
}
