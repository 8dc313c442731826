/* Messages from a rank to itself. As many programs do, it counts on short ones being buffered. */
#include "check.h"

static void sendrecv_with_oneself_overtakes_nothing(void) {
    int row[6] = {0, 1, 2, 3, 4, 0}, older = 7, got = 0, count;
    MPI_Request request;
    MPI_Status status;
    MPI_Sendrecv(&row[4], 1, MPI_INT, rank, 3, &row[0], 2, MPI_INT, rank, MPI_ANY_TAG, WORLD, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(row[0] == 4 && row[1] == 1 && count == 1 && status.MPI_SOURCE == rank && status.MPI_TAG == 3);
    EACH(is_probed, 2) {
        MPI_Isend(&older, 1, MPI_INT, rank, 3, WORLD, &request);
        if (is_probed) MPI_Probe(rank, 3, WORLD, &status);
        MPI_Sendrecv(&row[1], 1, MPI_INT, rank, 3, &row[5], 1, MPI_INT, rank, 3, WORLD, &status);
        MPI_Recv(&got, 1, MPI_INT, rank, 3, WORLD, &status);
        MPI_Wait(&request, &status);
        CHECK(row[5] == older && got == 1);
    }
    MPI_Irecv(&got, 1, MPI_INT, rank, 3, WORLD, &request);
    MPI_Send(&older, 1, MPI_INT, rank, 4, WORLD);
    MPI_Sendrecv(&row[2], 1, MPI_INT, rank, 3, &row[5], 1, MPI_INT, rank, MPI_ANY_TAG, WORLD, &status);
    CHECK(row[5] == older && status.MPI_TAG == 4);
    MPI_Wait(&request, &status);
    EQUAL(got, 2);
}

static void short_buffers_may_overlap(void) {
    int row[6] = {0, 1, 2, 3, 4, 5};
    MPI_Datatype every_other;
    MPI_Type_vector(3, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Sendrecv(row, 3, MPI_INT, rank, 0, row + 1, 1, every_other, rank, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(row[1] == 0 && row[3] == 1 && row[5] == 2);
    MPI_Type_free(&every_other);
}

int main(void) {
    start();
    RUN(sendrecv_with_oneself_overtakes_nothing());
    RUN(short_buffers_may_overlap());
    return finish();
}
