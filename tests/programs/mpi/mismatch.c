/* A collective whose counts disagree fails on every rank whose result it spoils, and the job goes on. */
#include "check.h"

static int *in, *out;

static void broadcast(int at_root, int elsewhere) {
    MPI_Request request;
    int count = rank ? elsewhere : at_root, expected = rank ? MPI_ERR_TRUNCATE : MPI_SUCCESS;
    FAILS(MPI_Bcast(out, count, MPI_INT, 0, WORLD), expected);
    MPI_Ibcast(out, count, MPI_INT, 0, WORLD, &request);
    FAILS(MPI_Wait(&request, MPI_STATUS_IGNORE), expected);
}

static void rooted(int sent, int expected) {
    FAILS(MPI_Gather(in, rank ? sent : expected, MPI_INT, out, expected, MPI_INT, 0, WORLD), rank ? MPI_SUCCESS : MPI_ERR_TRUNCATE);
    FAILS(MPI_Scatter(in, sent, MPI_INT, out, rank ? expected : sent, MPI_INT, 0, WORLD), rank ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
}

/* The last rank differs, and may even choose another algorithm. */
static void all_to_all(int most, int last) {
    int count = rank == size - 1 ? last : most;
    FAILS(MPI_Allreduce(in, out, count, MPI_INT, MPI_SUM, WORLD), MPI_ERR_TRUNCATE);
    FAILS(MPI_Allgather(in, count, MPI_INT, out, count, MPI_INT, WORLD), MPI_ERR_TRUNCATE);
}

/* A rank with no data takes no part, so its mistake shows once the next collective has begun. */
static void one_has_no_data(void) {
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank < 2 ? 0 : MPI_UNDEFINED, 0, &pair);
    if (pair == MPI_COMM_NULL) return;
    EQUAL(MPI_Bcast(out, rank ? 0 : 5, MPI_INT, 0, pair), MPI_SUCCESS);
    FAILS(MPI_Barrier(pair), rank ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
    FAILS(MPI_Bcast(out, rank ? 5 : 0, MPI_INT, 0, pair), rank ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
    EQUAL(MPI_Barrier(pair), MPI_SUCCESS);
    MPI_Comm_free(&pair);
}

static void ends_within_an_element(int bytes) {
    MPI_Datatype spaced;
    MPI_Type_vector(3, 1, 2, MPI_INT, &spaced);
    if (rank == 1) MPI_Send(in, bytes, MPI_PACKED, 0, 0, WORLD);
    if (rank == 0) FAILS(MPI_Recv(out, 1, committed(&spaced), 1, 0, WORLD, MPI_STATUS_IGNORE), bytes % 4 ? MPI_ERR_TYPE : MPI_SUCCESS);
    MPI_Type_free(&spaced);
}

int main(void) {
    int counts[][2] = {{1, 2}, {2, 1}, {60, 70}, {70, 60}, {20000, 20001}, {20001, 20000}}, sum;
    start();
    return_errors();
    in = filled(20001 * size, rank, 0), out = blank(20001 * size);
    EACH(i, LENGTH(counts)) {
        RUN(broadcast(counts[i][0], counts[i][1]));
        RUN(rooted(counts[i][0], counts[i][1]));
        RUN(all_to_all(counts[i][0], counts[i][1]));
    }
    RUN(one_has_no_data());
    EACH(bytes, 13) RUN(ends_within_an_element(bytes));
    FAILS(MPI_Allgather(in, 1, MPI_INT, out, 2, MPI_INT, MPI_COMM_SELF), MPI_ERR_TRUNCATE);
    EQUAL(MPI_Allreduce(&size, &sum, 1, MPI_INT, MPI_SUM, WORLD), MPI_SUCCESS);
    EQUAL(sum, size * size);
    return finish();
}
