/* `all_pairs BYTES`: every rank sends a checked block to every other, by MPI_Alltoall and then with all sends at once.
 * With a second argument, rank 0 prints how often the ranks dialled a peer again. */
#include "mpi/check.h"

int main(int argc, char **argv) {
    MPI_T_pvar_session session;
    MPI_T_pvar_handle counter;
    unsigned long long redials;
    int index, unused;
    start();
    EQUAL(MPI_T_init_thread(MPI_THREAD_SINGLE, &unused), MPI_SUCCESS);
    EQUAL(MPI_T_pvar_session_create(&session), MPI_SUCCESS);
    EQUAL(MPI_T_pvar_get_index("redials", MPI_T_PVAR_CLASS_COUNTER, &index), MPI_SUCCESS);
    EQUAL(MPI_T_pvar_handle_alloc(session, index, NULL, &counter, &unused), MPI_SUCCESS);
    EQUAL(MPI_T_pvar_start(session, counter), MPI_SUCCESS);
    int count = atoi(argv[1]) / sizeof(int), *out = blank(count * size), *in = blank(count * size);
    MPI_Request *requests = calloc(2 * size, sizeof *requests);
    EACH(to, size) EACH(i, count) out[to * count + i] = pattern(rank, to, i);
    MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
    EACH(from, size) HOLDS(in + from * count, count, from, rank);
    memset(in, 0, sizeof(int) * count * size);
    EACH(from, size) MPI_Irecv(in + from * count, count, MPI_INT, from, 0, WORLD, &requests[from]);
    EACH(to, size) MPI_Isend(out + to * count, count, MPI_INT, to, 0, WORLD, &requests[size + to]);
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    EACH(from, size) HOLDS(in + from * count, count, from, rank);
    EQUAL(MPI_T_pvar_read(session, counter, &redials), MPI_SUCCESS);
    if (argc > 2) MPI_Allreduce(MPI_IN_PLACE, &redials, 1, MPI_UNSIGNED_LONG_LONG, MPI_SUM, WORLD);
    if (argc > 2 && rank == 0) printf("%llu redials\n", redials);
    return finish();
}
