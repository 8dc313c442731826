/* latecomer FILE late|never|needed|world: the last two ranks use a session together, and create FILE. Until then rank 0
 * stays outside MPI. Then it joins them late; or never; or never, although they need it; or through MPI_Init. */
#include "mpi/check.h"
#include <unistd.h>

static void add_ranks(MPI_Session session, int first) {
    MPI_Group all, some;
    MPI_Comm comm;
    int sum;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_range_incl(all, 1, (int[][3]){{first, 2, 1}}, &some);
    MPI_Comm_create_from_group(some, "sum", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    EQUAL(sum, 3);
    MPI_Comm_free(&comm);
}

int main(int argc, char **argv) {
    MPI_Session session;
    int is_world = !strcmp(argv[2], "world");
    rank = atoi(getenv("PMIX_RANK") ?: getenv("PMI_RANK"));
    if (rank == 0) {
        while (access(argv[1], F_OK)) usleep(10000);
        /* Long enough for a dial to it to count as an outage. */
        if (!strcmp(argv[2], "late")) sleep(3);
        else if (!is_world) return 0;
    }
    if (rank == 0 && is_world) MPI_Init(NULL, NULL);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    if (rank > 0) add_ranks(session, 1), fclose(fopen(argv[1], "w"));
    if (rank > 0 && is_world) MPI_Init(NULL, NULL);
    if (strcmp(argv[2], "never")) {
        /* Once with the latecomer as the one that is sent to first. */
        MPI_Group all, turned;
        MPI_Comm comm;
        MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
        MPI_Group_incl(all, 3, (int[]){1, 2, 0}, &turned);
        MPI_Comm_create_from_group(turned, "turned", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
        MPI_Barrier(comm);
        add_ranks(session, 0);
    }
    if (is_world) MPI_Finalize();
    if (rank == 1) puts("passed");
    return MPI_Session_finalize(&session);
}
