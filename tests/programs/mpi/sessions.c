/* Sessions: alone, or with the argument "world" before, around and after MPI_Init and MPI_Finalize. With "kept"
 * rank 0 alone has one open across MPI_Finalize, and with "gone" the last rank opens none after it. */
#include "check.h"

static void use_a_session(void) {
    MPI_Session session;
    MPI_Group all, halves[2];
    MPI_Comm comm, inter;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session);
    char name[MPI_MAX_PSET_NAME_LEN];
    int length = sizeof name, sum;
    MPI_Session_get_nth_pset(session, MPI_INFO_NULL, 0, &length, name);
    FAILS(MPI_Group_from_session_pset(session, "mpi://NOBODY", &all), MPI_ERR_ARG);
    MPI_Group_from_session_pset(session, name, &all);
    MPI_Comm_create_from_group(all, "test", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    EQUAL(sum, size * (size - 1) / 2);
    FAILS(MPI_Send(&sum, 1, MPI_INT, size, 0, comm), MPI_ERR_RANK);
    if (size > 1) {
        MPI_Group_incl(all, 1, (int[]){0}, &halves[0]);
        MPI_Group_excl(all, 1, (int[]){0}, &halves[1]);
        MPI_Intercomm_create_from_groups(halves[rank > 0], 0, halves[rank == 0], 0, "test", MPI_INFO_NULL,
                                         MPI_ERRORS_ARE_FATAL, &inter);
        MPI_Allreduce((int[]){1}, &sum, 1, MPI_INT, MPI_SUM, inter);
        EQUAL(sum, rank ? 1 : size - 1);
        MPI_Comm_disconnect(&inter);
    }
    MPI_Comm_disconnect(&comm);
    MPI_Session_finalize(&session);
    CHECK(session == MPI_SESSION_NULL);
}

static MPI_Session last = MPI_SESSION_NULL;

/* Registered before MPI starts, as a C++ global's destructor is, so it runs after the library's own handler. */
static void close_the_last(void) {
    if (last != MPI_SESSION_NULL) MPI_Session_finalize(&last);
}

int main(int argc, char **argv) {
    int flag;
    atexit(close_the_last);
    use_a_session();
    MPI_Initialized(&flag);
    CHECK(!flag);
    /* Ranks need not open equal numbers of sessions. */
    EACH(i, rank) {
        MPI_Session own;
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &own);
        MPI_Session_finalize(&own);
    }
    if (argc > 1) {
        start();
        use_a_session();
        if (rank == 0 && !strcmp(argv[1], "kept")) MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &last);
        MPI_Finalize();
    }
    if (argc > 1 && !strcmp(argv[1], "gone")) {
        if (rank < size - 1) MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &last);
        return rank == 0 && puts("passed") < 0;
    }
    use_a_session();
    if (rank == 1) MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &last);
    if (rank == 0) puts("passed");
    return 0;
}
