/* Mistakes that the standard leaves undefined and Hawser catches. Other MPIs may crash on these. */
#include <stdint.h>

#include "check.h"

static int value;

static void garbage_and_misplaced_handles_are_errors(void) {
    const uintptr_t garbage[] = {0, 8, 0x7ff, 0xdeadbeef00, UINTPTR_MAX, (uintptr_t)&value};
    EACH(i, LENGTH(garbage)) {
        MPI_Request request = (MPI_Request)garbage[i];
        FAILS(MPI_Barrier((MPI_Comm)garbage[i]), MPI_ERR_COMM);
        FAILS(MPI_Send(&value, 1, (MPI_Datatype)garbage[i], 0, 0, WORLD), MPI_ERR_TYPE);
        FAILS(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_ERR_REQUEST);
        FAILS(MPI_Waitall(1, &request, MPI_STATUSES_IGNORE), MPI_ERR_REQUEST);
    }
    MPI_Group group;
    MPI_Comm_group(WORLD, &group);
    FAILS(MPI_Comm_size((MPI_Comm)group, &value), MPI_ERR_COMM);
    FAILS(MPI_Comm_size((MPI_Comm)MPI_INT, &value), MPI_ERR_COMM);
    FAILS(MPI_Type_size((MPI_Datatype)MPI_SUM, &value), MPI_ERR_TYPE);
    FAILS(MPI_Comm_size(MPI_Comm_f2c(1 << 20), &value), MPI_ERR_COMM);
    FAILS(MPI_Comm_size(MPI_Comm_f2c(-7), &value), MPI_ERR_COMM);
    MPI_Group_free(&group);
}

static void freed_handles_are_errors(void) {
    MPI_Comm comm, stale_comm;
    MPI_Datatype type, stale_type;
    MPI_Info info, stale_info;
    MPI_Request request, stale_request;
    MPI_Comm_dup(WORLD, &comm), stale_comm = comm, MPI_Comm_free(&comm);
    FAILS(MPI_Barrier(stale_comm), MPI_ERR_COMM);
    FAILS(MPI_Comm_set_name(stale_comm, "late"), MPI_ERR_COMM);
    FAILS(MPI_Comm_free(&stale_comm), MPI_ERR_COMM);
    MPI_Type_dup(MPI_INT, &type), stale_type = type, MPI_Type_free(&type);
    FAILS(MPI_Send(&value, 1, stale_type, 0, 0, WORLD), MPI_ERR_TYPE);
    MPI_Info_create(&info), stale_info = info, MPI_Info_free(&info);
    FAILS(MPI_Info_set(stale_info, "a", "b"), MPI_ERR_INFO);
    MPI_Recv_init(&value, 1, MPI_INT, 0, 0, WORLD, &request), stale_request = request, MPI_Request_free(&request);
    FAILS(MPI_Wait(&stale_request, MPI_STATUS_IGNORE), MPI_ERR_REQUEST);
}

static void calls_in_the_wrong_state_are_errors(void) {
    char space[MPI_BSEND_OVERHEAD + 8];
    int large[1000] = {0};
    void *returned;
    MPI_Request request;
    MPI_Group group, made;
    FAILS(MPI_Bsend(large, 1000, MPI_INT, right, 0, WORLD), MPI_ERR_BUFFER);
    MPI_Buffer_attach(space, sizeof space);
    FAILS(MPI_Buffer_attach(space, sizeof space), MPI_ERR_BUFFER);
    FAILS(MPI_Bsend(large, 1000, MPI_INT, right, 0, WORLD), MPI_ERR_BUFFER);
    MPI_Buffer_detach(&returned, &value);
    MPI_Recv_init(&value, 1, MPI_INT, 0, 0, WORLD, &request);
    MPI_Start(&request);
    FAILS(MPI_Start(&request), MPI_ERR_REQUEST);
    MPI_Cancel(&request), MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Request_free(&request);
    FAILS(MPI_Send(MPI_IN_PLACE, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Allreduce(&value, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Allgatherv(&value, 1, MPI_INT, large, NULL, large, MPI_INT, WORLD), MPI_ERR_ARG);
    FAILS(MPI_Comm_set_attr(WORLD, MPI_TAG_UB, NULL), MPI_ERR_KEYVAL);
    FAILS(MPI_Init(NULL, NULL), MPI_ERR_OTHER);
    MPI_Comm_group(WORLD, &group);
    FAILS(MPI_Group_incl(group, 2, (int[]){0, 0}, &made), MPI_ERR_RANK);
    FAILS(MPI_Group_range_incl(group, 1, (int[][3]){{0, 0, 0}}, &made), MPI_ERR_ARG);
    FAILS(MPI_Group_range_incl(group, 1, (int[][3]){{0, 2147483647, 1}}, &made), MPI_ERR_RANK);
    MPI_Group_free(&group);
}

/* Each of these ends the job, and the caller checks the message. */
static void commit(const char *mistake) {
    if (!strcmp(mistake, "early")) MPI_Barrier(WORLD);
    start();
    if (!strcmp(mistake, "count")) MPI_Send(&value, -3, MPI_INT, 0, 0, WORLD);
    if (!strcmp(mistake, "handle")) MPI_Barrier((MPI_Comm)0xbad0);
    if (!strcmp(mistake, "element")) MPI_Allgatherv(&value, 1, MPI_INT, &value, (int[]){-2}, &value, MPI_INT, WORLD);
    if (!strcmp(mistake, "waitall")) {
        MPI_Request request;
        MPI_Irecv(&value, 1, MPI_INT, 0, 6, WORLD, &request);
        MPI_Send((int[]){1, 2, 3}, 3, MPI_INT, 0, 6, WORLD);
        MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
    }
    MPI_Finalize();
    if (!strcmp(mistake, "late")) MPI_Comm_rank(WORLD, &value);
}

int main(int argc, char **argv) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    if (argc > 1) return commit(argv[1]), 0;
    MPI_Get_library_version(version, &value);
    CHECK(!strncmp(version, "Hawser ", 7) && value == (int)strlen(version));
    start();
    return_errors();
    RUN(garbage_and_misplaced_handles_are_errors());
    RUN(freed_handles_are_errors());
    RUN(calls_in_the_wrong_state_are_errors());
    return finish();
}
