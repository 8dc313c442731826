/* Errors that are returned or handled: their classes, their handlers, and that the job goes on. */
#include "check.h"

static int value;

static void bad_arguments_have_their_classes(void) {
    MPI_Datatype type = MPI_INT;
    MPI_Comm comm = WORLD;
    MPI_Group group, made;
    MPI_Op op = MPI_SUM;
    MPI_Info info;
    double real = 0, result;
    FAILS(MPI_Send(&value, 1, MPI_INT, size, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Send(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Recv(&value, 1, MPI_INT, -9, 0, WORLD, MPI_STATUS_IGNORE), MPI_ERR_RANK);
    FAILS(MPI_Send(&value, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD), MPI_ERR_TAG);
    FAILS(MPI_Probe(0, -9, WORLD, MPI_STATUS_IGNORE), MPI_ERR_TAG);
    FAILS(MPI_Send(&value, -1, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT);
    FAILS(MPI_Send(&value, 1, MPI_DATATYPE_NULL, 0, 0, WORLD), MPI_ERR_TYPE);
    FAILS(MPI_Send(&value, 1, MPI_INT, 0, 0, MPI_COMM_NULL), MPI_ERR_COMM);
    FAILS(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Comm_rank(WORLD, NULL), MPI_ERR_ARG);
    FAILS(MPI_Bcast(&value, 1, MPI_INT, size, WORLD), MPI_ERR_ROOT);
    FAILS(MPI_Allreduce(&real, &result, 1, MPI_DOUBLE, MPI_BAND, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&real, &result, 1, MPI_DOUBLE, MPI_OP_NULL, WORLD), MPI_ERR_OP);
    FAILS(MPI_Type_free(&type), MPI_ERR_TYPE);
    FAILS(MPI_Comm_free(&comm), MPI_ERR_COMM);
    FAILS(MPI_Op_free(&op), MPI_ERR_OP);
    CHECK(type == MPI_INT && comm == WORLD && op == MPI_SUM);
    FAILS(MPI_Cartdim_get(WORLD, &value), MPI_ERR_TOPOLOGY);
    FAILS(MPI_Dims_create(7, 2, (int[]){2, 0}), MPI_ERR_DIMS);
    FAILS(MPI_Comm_get_attr(WORLD, MPI_KEYVAL_INVALID, &result, &value), MPI_ERR_KEYVAL);

    MPI_Type_contiguous(1, MPI_INT, &type);
    FAILS(MPI_Send(&value, 1, type, 0, 0, WORLD), MPI_ERR_TYPE);
    MPI_Type_free(&type);
    MPI_Comm_group(WORLD, &group);
    FAILS(MPI_Group_incl(group, 1, &size, &made), MPI_ERR_RANK);
    MPI_Group_free(&group);
    FAILS(MPI_Group_size(group, &value), MPI_ERR_GROUP);
    MPI_Info_create(&info);
    FAILS(MPI_Info_delete(info, "absent"), MPI_ERR_INFO_NOKEY);
    FAILS(MPI_Info_set(info, "", "x"), MPI_ERR_INFO_KEY);
    MPI_Info_free(&info);
    int position = 0;
    FAILS(MPI_Pack(&real, 1, MPI_DOUBLE, &result, 7, &position, WORLD), MPI_ERR_TRUNCATE);
}

static void truncation_spares_what_follows(int count) {
    int *out = filled(2 * count, rank, right), *in = blank(count);
    MPI_Request send, requests[2];
    MPI_Status statuses[2];
    MPI_Isend(out, 2 * count, MPI_INT, right, 4, WORLD, &send);
    FAILS(MPI_Recv(in, count, MPI_INT, left, 4, WORLD, statuses), MPI_ERR_TRUNCATE);
    CHECK(statuses[0].MPI_SOURCE == left && statuses[0].MPI_TAG == 4 && in[count] == -1);
    EQUAL(MPI_Wait(&send, MPI_STATUS_IGNORE), MPI_SUCCESS);

    MPI_Irecv(&value, 1, MPI_INT, left, 5, WORLD, &requests[0]);
    MPI_Irecv(in, count, MPI_INT, left, 6, WORLD, &requests[1]);
    MPI_Send(out, 1, MPI_INT, right, 5, WORLD);
    MPI_Send(out, 2 * count, MPI_INT, right, 6, WORLD);
    FAILS(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS);
    FAILS(statuses[0].MPI_ERROR, MPI_SUCCESS);
    FAILS(statuses[1].MPI_ERROR, MPI_ERR_TRUNCATE);
    EQUAL(value, pattern(left, rank, 0));
    free(out), free(in);
}

/* The first request's message is sent only after the failure has been reported. */
static void waitall_reports_a_failure_behind_a_pending_request(int count) {
    int *out = filled(2 * count, rank, right), *in = blank(count), late = -1;
    MPI_Request send, requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(&late, 1, MPI_INT, left, 5, WORLD, &requests[0]);
    MPI_Irecv(in, count, MPI_INT, left, 6, WORLD, &requests[1]);
    MPI_Isend(out, 2 * count, MPI_INT, right, 6, WORLD, &send);
    FAILS(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS);
    FAILS(statuses[0].MPI_ERROR, MPI_ERR_PENDING);
    FAILS(statuses[1].MPI_ERROR, MPI_ERR_TRUNCATE);
    MPI_Barrier(WORLD);
    MPI_Send(out, 1, MPI_INT, right, 5, WORLD);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE), MPI_Wait(&send, MPI_STATUS_IGNORE);
    EQUAL(late, pattern(left, rank, 0));
    free(out), free(in);
}

static MPI_Comm heard_on;
static int heard_class;

static void hear(MPI_Comm *comm, int *code, ...) { heard_on = *comm, heard_class = class_of(*code); }

static void a_handler_is_inherited_and_hears_of_its_requests(void) {
    MPI_Comm parent, child;
    MPI_Errhandler handler, got;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &parent);
    MPI_Comm_create_errhandler(hear, &handler);
    MPI_Comm_set_errhandler(parent, handler);
    MPI_Comm_get_errhandler(parent, &got);
    CHECK(got == handler);
    MPI_Errhandler_free(&got), MPI_Errhandler_free(&handler);
    CHECK(handler == MPI_ERRHANDLER_NULL);
    MPI_Comm_split(parent, 0, 0, &child);
    MPI_Comm_free(&parent);

    FAILS(MPI_Send(&value, 1, MPI_INT, size, 0, child), MPI_ERR_RANK);
    CHECK(heard_on == child && heard_class == MPI_ERR_RANK);
    EQUAL(MPI_Comm_call_errhandler(child, MPI_ERR_IO), MPI_SUCCESS);
    EQUAL(heard_class, MPI_ERR_IO);
    MPI_Irecv(&value, 1, MPI_INT, left, 0, child, &request);
    MPI_Send((int[]){1, 2}, 2, MPI_INT, right, 0, child);
    FAILS(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_TRUNCATE);
    CHECK(heard_on == child && heard_class == MPI_ERR_TRUNCATE);
    MPI_Comm_free(&child);
}

static void users_add_classes_codes_and_strings(void) {
    char text[MPI_MAX_ERROR_STRING];
    int class, code, length, flag, *last;
    MPI_Error_string(MPI_ERR_TRUNCATE, text, &length);
    CHECK(length == (int)strlen(text) && strstr(text, "truncated"));
    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "the mesh is tangled");
    CHECK(class > MPI_ERR_LASTCODE && code != class && class_of(code) == class);
    MPI_Error_string(code, text, &length);
    CHECK(!strcmp(text, "the mesh is tangled"));
    MPI_Comm_get_attr(WORLD, MPI_LASTUSEDCODE, &last, &flag);
    CHECK(*last >= class);
}

static int refuse(MPI_Comm comm, int key, void *extra, void *original, void *copy, int *keep) {
    (void)comm, (void)key, (void)extra, (void)original, (void)copy, (void)keep;
    return MPI_ERR_NO_MEM;
}

static void a_failing_callback_fails_its_call(void) {
    MPI_Comm copy;
    int key;
    MPI_Comm_create_keyval(refuse, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(WORLD, key, NULL);
    CHECK(MPI_Comm_dup(WORLD, &copy) != MPI_SUCCESS);
    MPI_Comm_delete_attr(WORLD, key);
    MPI_Comm_free_keyval(&key);
}

int main(void) {
    start();
    return_errors();
    RUN(bad_arguments_have_their_classes());
    RUN(truncation_spares_what_follows(3));
    RUN(truncation_spares_what_follows(100000));
    RUN(waitall_reports_a_failure_behind_a_pending_request(3));
    RUN(waitall_reports_a_failure_behind_a_pending_request(100000));
    RUN(a_handler_is_inherited_and_hears_of_its_requests());
    RUN(users_add_classes_codes_and_strings());
    RUN(a_failing_callback_fails_its_call());
    return finish();
}
