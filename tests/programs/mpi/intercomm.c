/* Intercommunicators between the first third of the ranks and the rest, so that the two sizes differ. */
#include "check.h"

static MPI_Comm side, inter;
static int low, me, here, there, first_there;

static void messages_name_ranks_of_the_other_group(void) {
    int flag, got, mine = rank;
    MPI_Comm_test_inter(inter, &flag);
    CHECK(flag);
    MPI_Comm_remote_size(inter, &got);
    EQUAL(got, there);
    MPI_Request *sends = malloc(there * sizeof *sends);
    EACH(to, there) MPI_Isend(&mine, 1, MPI_INT, to, 4, inter, &sends[to]);
    EACH(i, there) {
        MPI_Status status;
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 4, inter, &status);
        EQUAL(got, first_there + status.MPI_SOURCE);
    }
    EACH(to, there) MPI_Wait(&sends[to], MPI_STATUS_IGNORE);
    FAILS(MPI_Send(&mine, 1, MPI_INT, there, 0, inter), MPI_ERR_RANK);
}

/* The root is the last rank of the low group, and then of the high one. */
static void rooted_collectives_cross_over(int count) {
    EACH(turn, 2) {
        int ours = low == !turn, root = !ours ? there - 1 : me == here - 1 ? MPI_ROOT : MPI_PROC_NULL;
        int *data = root == MPI_ROOT ? filled(count, 9, 9) : blank(count), *all = blank(count * there);
        MPI_Bcast(data, count, MPI_INT, root, inter);
        if (!ours) HOLDS(data, count, 9, 9);
        MPI_Gather(filled(count, me, 0), count, MPI_INT, all, count, MPI_INT, root, inter);
        if (root == MPI_ROOT) EACH(from, there) HOLDS(all + from * count, count, from, 0);
        MPI_Scatter(all, count, MPI_INT, data, count, MPI_INT, root, inter);
        if (!ours) HOLDS(data, count, me, 0);
        MPI_Reduce(filled(count, me, 0), all, count, MPI_INT, MPI_MAX, root, inter);
        if (root == MPI_ROOT) HOLDS(all, count, there - 1, 0);
    }
}

static void each_group_gets_the_others_data(int count) {
    int *all = blank(count * there), *out = blank(count * there);
    MPI_Allgather(filled(count, rank, 0), count, MPI_INT, all, count, MPI_INT, inter);
    EACH(from, there) HOLDS(all + from * count, count, first_there + from, 0);
    EACH(to, there) EACH(i, count) out[to * count + i] = pattern(rank, to, i);
    MPI_Request request;
    MPI_Ialltoall(out, count, MPI_INT, all, count, MPI_INT, inter, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EACH(from, there) HOLDS(all + from * count, count, first_there + from, me);
    MPI_Allreduce(filled(count, rank, 0), all, count, MPI_INT, MPI_MIN, inter);
    HOLDS(all, count, first_there, 0);
    MPI_Reduce_scatter_block(filled(here * there, rank, 0), all, there, MPI_INT, MPI_MIN, inter);
    EACH(i, there) EQUAL(all[i], pattern(first_there, 0, me * there + i));
    FAILS(MPI_Allreduce(MPI_IN_PLACE, all, 1, MPI_INT, MPI_SUM, inter), MPI_ERR_BUFFER);
    FAILS(MPI_Scan(out, all, 1, MPI_INT, MPI_SUM, inter), MPI_ERR_COMM);
}

static void new_communicators_keep_both_groups(void) {
    MPI_Comm copy, evens, merged;
    int result;
    MPI_Comm_dup(inter, &copy);
    MPI_Comm_compare(inter, copy, &result);
    EQUAL(result, MPI_CONGRUENT);
    MPI_Comm_compare(inter, side, &result);
    EQUAL(result, MPI_UNEQUAL);
    MPI_Comm_split(copy, me % 2, -me, &evens);
    EQUAL(evens == MPI_COMM_NULL, me % 2 == 1 && there == 1);
    if (evens != MPI_COMM_NULL) {
        int *ranks = blank(there);
        MPI_Allgather(&me, 1, MPI_INT, ranks, 1, MPI_INT, evens);
        EQUAL(ranks[0], there - 1 - (there - 1 + me) % 2);
    }
    MPI_Intercomm_merge(copy, low, &merged);
    MPI_Comm_rank(merged, &result);
    EQUAL(result, low ? there + me : me);
    MPI_Comm_disconnect(&copy);
    CHECK(copy == MPI_COMM_NULL);
}

int main(void) {
    start();
    return_errors();
    int border = (size + 2) / 3;
    low = rank < border;
    me = low ? rank : rank - border;
    here = low ? border : size - border;
    there = size - here;
    first_there = low ? border : 0;
    MPI_Comm_split(WORLD, low, 0, &side);
    MPI_Intercomm_create(side, here - 1, me == here - 1 ? WORLD : MPI_COMM_NULL, first_there + there - 1, 7, &inter);
    RUN(messages_name_ranks_of_the_other_group());
    EACH(i, 2) RUN(rooted_collectives_cross_over(i ? 30000 : 3));
    EACH(i, 2) RUN(each_group_gets_the_others_data(i ? 30000 : 3));
    RUN(new_communicators_keep_both_groups());
    return finish();
}
