/* Works in rounds, and shrinks after each death, until only as many ranks are left as its argument says.
 * The test does the killing. Every call that succeeds must have given the right data. */
#include "faults.h"

enum { LONG = 50000, LAST_ROUNDS = 3 };

static int exchange(MPI_Comm comm, int round) {
    int me = rank_in(comm), all = size_of(comm), from = (me + all - 1) % all;
    int *out = filled(LONG, me, round), *in = blank(LONG);
    int ok = went_well(MPI_Sendrecv(out, LONG, MPI_INT, (me + 1) % all, 0, in, LONG, MPI_INT, from, 0, comm,
                                    MPI_STATUS_IGNORE));
    if (ok) HOLDS(in, LONG, from, round);
    EACH(i, LONG) out[i] = -1;
    free(out), free(in);
    return ok;
}

static int broadcast(MPI_Comm comm, int round) {
    int root = round % size_of(comm), *data = filled(LONG / 4, rank_in(comm), round);
    int ok = went_well(MPI_Bcast(data, LONG / 4, MPI_INT, root, comm));
    if (ok) HOLDS(data, LONG / 4, root, round);
    free(data);
    return ok;
}

static int sum(MPI_Comm comm, int round) {
    int total = rank_in(comm) + round, all = size_of(comm);
    int ok = went_well(MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, comm));
    if (ok) EQUAL(total, all * (all - 1) / 2 + all * round);
    return ok;
}

/* Each rank adds 1 to a counter under its lock, and must then find it counted. */
static int count_in_window(MPI_Comm comm, int round) {
    int *own, one = 1, before = -1, after = -1, target = round % size_of(comm);
    MPI_Win window;
    if (!went_well(MPI_Win_allocate(sizeof(int), sizeof(int), MPI_INFO_NULL, comm, &own, &window))) return 0;
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    *own = 0;
    int ok = went_well(MPI_Win_fence(MPI_MODE_NOSUCCEED, window)) &&
             went_well(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window));
    if (ok) {
        ok = went_well(MPI_Fetch_and_op(&one, &before, MPI_INT, target, 0, MPI_SUM, window)) &&
             went_well(MPI_Fetch_and_op(NULL, &after, MPI_INT, target, 0, MPI_NO_OP, window));
        ok &= went_well(MPI_Win_unlock(target, window));
    }
    if (ok) CHECK(before >= 0 && before < size_of(comm) && after == before + 1);
    OK(MPI_Win_free(&window));
    return ok;
}

int main(int argc, char **argv) {
    MPI_Comm comm = WORLD, rest;
    start();
    return_errors();
    printf("rank %d is process %d\n", rank, (int)getpid());
    fflush(stdout);
    for (int round = 0, rounds_left = LAST_ROUNDS; rounds_left > 0; round++) {
        /* Some ranks leave a failed round only by a revocation, but all take part in the window. */
        int ok = sum(comm, round) && exchange(comm, round) && broadcast(comm, round);
        if (!ok) OK(MPIX_Comm_revoke(comm));
        if (round % 3 == 2) ok &= count_in_window(comm, round);
        if (went_well(MPIX_Comm_agree(comm, &ok)) && ok) {
            rounds_left -= size_of(comm) <= atoi(argv[1]);
            usleep(1000);
            continue;
        }
        OK(MPIX_Comm_shrink(comm, &rest));
        if (comm != WORLD) OK(MPI_Comm_free(&comm));
        comm = rest;
        if (rank_in(comm) == 0) printf("shrunk to %d\n", size_of(comm));
        fflush(stdout);
    }
    OK(MPI_Finalize());
    printf("finished\n");
}
