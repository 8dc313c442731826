/* What each call does about a death. The argument names the scene, which takes four ranks. */
#include "faults.h"

enum { LONG = 1 << 20 };

static void die_if(int is_victim) {
    if (is_victim) raise(SIGKILL);
}

static void expect_members(MPI_Group group, int count, const int *expected) {
    MPI_Group world;
    int found;
    MPI_Comm_group(WORLD, &world);
    MPI_Group_size(group, &found);
    EQUAL(found, count);
    EACH(i, count) {
        MPI_Group_translate_ranks(group, 1, &i, world, &found);
        EQUAL(found, expected[i]);
    }
}

/* The ranks of `rest` can still talk. */
static void expect_working(MPI_Comm rest, int count) {
    int total = 1;
    EQUAL(size_of(rest), count);
    OK(MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, rest));
    EQUAL(total, count);
}

static void shrink_to(MPI_Comm comm, int count) {
    MPI_Comm rest;
    OK(MPIX_Comm_shrink(comm, &rest));
    expect_working(rest, count);
    OK(MPI_Comm_free(&rest));
}

/* It needs no death, and no fault tolerance. */
static void revoke_(void) {
    MPI_Comm comm;
    MPI_Request requests[3];
    int *data = blank(LONG), flag = 0;
    OK(MPI_Comm_dup(WORLD, &comm));
    /* The fast paths know these calls afterwards. */
    expect_working(comm, size);
    OK(MPIX_Comm_is_revoked(comm, &flag));
    EQUAL(flag, 0);
    OK(MPI_Isend(data, LONG, MPI_INT, right, 1, comm, &requests[0]));
    OK(MPI_Irecv(&flag, 1, MPI_INT, MPI_ANY_SOURCE, 2, comm, &requests[1]));
    OK(MPI_Recv_init(&flag, 1, MPI_INT, left, 3, comm, &requests[2]));
    OK(MPI_Barrier(WORLD));
    if (rank == 2) OK(MPIX_Comm_revoke(comm));
    FAILS(MPI_Barrier(comm), MPIX_ERR_REVOKED);
    OK(MPI_Start(&requests[2]));
    EACH(i, 3) FAILS(MPI_Wait(&requests[i], MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    OK(MPI_Request_free(&requests[2]));
    FAILS(MPI_Send(&flag, 1, MPI_INT, right, 0, comm), MPIX_ERR_REVOKED);
    FAILS(MPI_Recv(&flag, 1, MPI_INT, MPI_PROC_NULL, 0, comm, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    FAILS(MPI_Probe(left, 0, comm, MPI_STATUS_IGNORE), MPIX_ERR_REVOKED);
    FAILS(MPI_Allreduce(MPI_IN_PLACE, &flag, 1, MPI_INT, MPI_SUM, comm), MPIX_ERR_REVOKED);
    OK(MPIX_Comm_is_revoked(comm, &flag));
    EQUAL(flag, 1);
    flag = ~(1 << rank);
    OK(MPIX_Comm_agree(comm, &flag));
    EQUAL(flag, ~15);
    shrink_to(comm, size);
    OK(MPI_Comm_free(&comm));
    if (rank == 1) OK(MPIX_Comm_revoke(WORLD));
}

static void wildcards(void) {
    MPI_Request request;
    MPI_Status status;
    MPI_Group failed;
    int value = 7, count;
    if (rank == 3) OK(MPI_Ssend(&value, 1, MPI_INT, 0, 0, WORLD));
    die_if(rank == 3);
    if (rank > 0) OK(MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE));
    die_if(rank == 1);
    if (rank == 2) OK(MPI_Send(&value, 1, MPI_INT, 0, 1, WORLD));
    if (rank > 0) return;

    value = 0;
    OK(MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 1, WORLD, &request));
    OK(MPI_Recv(&count, 1, MPI_INT, 3, 0, WORLD, MPI_STATUS_IGNORE));
    FAILS(MPI_Wait(&request, &status), MPIX_ERR_PROC_FAILED_PENDING);
    FAILS(MPI_Waitall(1, &request, &status), MPI_ERR_IN_STATUS);
    FAILS(status.MPI_ERROR, MPIX_ERR_PROC_FAILED_PENDING);
    FAILS(MPI_Recv(&count, 1, MPI_INT, MPI_ANY_SOURCE, 2, WORLD, &status), MPIX_ERR_PROC_FAILED);
    FAILS(MPI_Probe(MPI_ANY_SOURCE, 2, WORLD, &status), MPIX_ERR_PROC_FAILED);
    FAILS(MPI_Send(&value, 1, MPI_INT, 3, 0, WORLD), MPIX_ERR_PROC_FAILED);
    OK(MPIX_Comm_failure_ack(WORLD));
    OK(MPI_Test(&request, &count, &status));
    EQUAL(count, 0);

    OK(MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD));
    FAILS(MPI_Recv(&count, 1, MPI_INT, 1, 0, WORLD, &status), MPIX_ERR_PROC_FAILED);
    OK(MPIX_Comm_get_failed(WORLD, &failed));
    expect_members(failed, 2, (int[]){3, 1});
    OK(MPIX_Comm_failure_get_acked(WORLD, &failed));
    expect_members(failed, 1, (int[]){3});
    OK(MPIX_Comm_ack_failed(WORLD, 0, &count));
    EQUAL(count, 1);
    OK(MPIX_Comm_ack_failed(WORLD, size, &count));
    EQUAL(count, 2);
    OK(MPI_Send(NULL, 0, MPI_INT, 2, 0, WORLD));
    OK(MPI_Wait(&request, &status));
    CHECK(value == 7 && status.MPI_SOURCE == 2);
}

static void agreements(void) {
    MPI_Comm rest;
    MPI_Request requests[2];
    int flag = ~(1 << rank), count;
    die_if(rank == 0);
    /* Nobody revokes, and not every rank waits for the dead one itself. */
    FAILS(MPI_Barrier(WORLD), MPIX_ERR_PROC_FAILED);
    FAILS(MPIX_Comm_agree(WORLD, &flag), MPIX_ERR_PROC_FAILED);
    EQUAL(flag, ~14);
    if (rank != 2) OK(MPIX_Comm_ack_failed(WORLD, size, &count));
    FAILS(MPIX_Comm_agree(WORLD, &flag), MPIX_ERR_PROC_FAILED);
    OK(MPIX_Comm_ack_failed(WORLD, size, &count));
    flag = rank | 4;
    OK(MPIX_Comm_iagree(WORLD, &flag, &requests[0]));
    OK(MPIX_Comm_ishrink(WORLD, &rest, &requests[1]));
    OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    EQUAL(flag, 4);
    EQUAL(rank_in(rest), rank - 1);
    expect_working(rest, 3);
}

static void intercommunicator(void) {
    MPI_Comm half, between, rest;
    int flag = rank < 2 ? 3 : 6, remote = 0;
    OK(MPI_Comm_split(WORLD, rank / 2, 0, &half));
    OK(MPI_Intercomm_create(half, 0, WORLD, rank < 2 ? 2 : 0, 0, &between));
    went_well(MPIX_Comm_agree(WORLD, &remote));
    die_if(rank == 2);
    FAILS(MPIX_Comm_agree(between, &flag), MPIX_ERR_PROC_FAILED);
    EQUAL(flag, rank < 2 ? 6 : 3);
    OK(MPIX_Comm_shrink(between, &rest));
    OK(MPI_Comm_remote_size(rest, &remote));
    CHECK(rank < 2 ? size_of(rest) == 2 && remote == 1 : size_of(rest) == 1 && remote == 2);
    OK(MPI_Barrier(rest));
}

static void rendezvous(void) {
    MPI_Request request;
    int *data = blank(LONG);
    /* Its data has yet to be pulled when it dies. */
    if (rank == 1) OK(MPI_Isend(data, LONG, MPI_INT, 0, 0, WORLD, &request));
    if (rank == 1) OK(MPI_Probe(2, 0, WORLD, MPI_STATUS_IGNORE));
    die_if(rank == 1);
    if (rank == 2) FAILS(MPI_Send(data, LONG, MPI_INT, 1, 0, WORLD), MPIX_ERR_PROC_FAILED);
    if (rank == 0) FAILS(MPI_Recv(NULL, 0, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE), MPIX_ERR_PROC_FAILED);
    if (rank == 0) FAILS(MPI_Recv(data, LONG, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), MPIX_ERR_PROC_FAILED);
    shrink_to(WORLD, 3);
}

static void lock(void) {
    MPI_Win window;
    int *own, flag = 0;
    OK(MPI_Win_allocate(sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &own, &window));
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    if (rank == 1) OK(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 2, 0, window));
    OK(MPIX_Comm_agree(WORLD, &flag));
    die_if(rank == 1);
    if (rank == 3) FAILS(MPI_Win_lock_all(0, window), MPIX_ERR_PROC_FAILED);
    if (rank != 3) FAILS(MPI_Win_lock(MPI_LOCK_SHARED, 2, 0, window), MPIX_ERR_PROC_FAILED);
    FAILS(MPI_Win_fence(0, window), MPIX_ERR_PROC_FAILED);
    OK(MPI_Win_free(&window));
    shrink_to(WORLD, 3);
}

/* A replacement takes the dead rank's place. Then one of the first job dies, and then the replacement. */
static void replace(char **argv) {
    MPI_Comm rest, between, whole;
    int flag = 0;
    MPI_Comm_get_parent(&between);
    int is_new = between != MPI_COMM_NULL;
    if (!is_new) {
        die_if(rank == 3);
        OK(MPIX_Comm_shrink(WORLD, &rest));
        OK(MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, rest, &between, MPI_ERRCODES_IGNORE));
    }
    OK(MPI_Intercomm_merge(between, is_new, &whole));
    MPI_Comm_set_errhandler(whole, MPI_ERRORS_RETURN);
    expect_working(whole, 4);
    went_well(MPIX_Comm_agree(whole, &flag));
    die_if(rank_in(whole) == 1);
    OK(MPIX_Comm_shrink(whole, &rest));
    expect_working(rest, 3);
    went_well(MPIX_Comm_agree(rest, &flag));
    die_if(is_new);
    shrink_to(rest, 2);
}

/* Rank 1 cannot get through MPI_Finalize before its alarm, since rank 2 waits for its death. */
static void die_in_finalize(void) {
    if (rank == 1) ualarm(200000, 0);
    if (rank == 2) FAILS(MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE), MPIX_ERR_PROC_FAILED);
}

int main(int argc, char **argv) {
    start();
    return_errors();
    if (!strcmp(argv[1], "revoke")) revoke_();
    if (!strcmp(argv[1], "wildcards")) wildcards();
    if (!strcmp(argv[1], "agreements")) agreements();
    if (!strcmp(argv[1], "intercommunicator")) intercommunicator();
    if (!strcmp(argv[1], "rendezvous")) rendezvous();
    if (!strcmp(argv[1], "lock")) lock();
    if (!strcmp(argv[1], "replace")) replace(argv);
    if (!strcmp(argv[1], "crash") && rank == 1) raise(SIGSEGV);
    if (!strcmp(argv[1], "abort") && rank == 1) MPI_Abort(WORLD, 5);
    die_if(!strcmp(argv[1], "all"));
    if (!strcmp(argv[1], "finalize")) die_in_finalize();
    OK(MPI_Finalize());
    printf("finished\n");
}
