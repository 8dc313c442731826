/* Partitions arrive as they become ready, however each end cuts its buffer. For two ranks. */
#include "check.h"

static MPI_Request make(int *data, int partitions, int each) {
    MPI_Request request;
    if (rank == 0) MPI_Psend_init(data, partitions, each, MPI_INT, 1, 9, WORLD, MPI_INFO_NULL, &request);
    else MPI_Precv_init(data, partitions, each, MPI_INT, 0, 9, WORLD, MPI_INFO_NULL, &request);
    return request;
}

/* The sender goes backwards, and marks no more until all that is whole at the receiver has arrived there. */
static void one_at_a_time(int total, int sent, int received) {
    int *data = blank(total), each[2] = {total / sent, total / received};
    MPI_Request request = make(data, rank ? received : sent, each[rank]);
    EACH(round, 2) {
        MPI_Start(&request);
        for (int partition = sent - 1; partition >= 0; partition--) {
            int first = partition * each[0];
            if (rank == 0) EACH(i, each[0]) data[first + i] = pattern(round, 1, first + i);
            if (rank == 0) MPI_Pready(partition, request);
            if (rank == 1) EACH(own, received) {
                int arrived, is_whole = own * each[1] >= first;
                do MPI_Parrived(request, own, &arrived); while (is_whole && !arrived);
                EQUAL(arrived, is_whole);
                if (arrived) EQUAL(data[own * each[1]], pattern(round, 1, own * each[1]));
            }
            MPI_Barrier(WORLD);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        HOLDS(data, total, round, 1);
    }
    MPI_Request_free(&request);
}

/* The sender may be several rounds ahead. */
static void unequal_sizes(int sent, int room) {
    int *data = blank(sent + room), kept = sent < room ? sent : room, arrived;
    MPI_Request request = make(data, 4, (rank ? room : sent) / 4);
    MPI_Status status;
    EACH(round, 3) {
        if (rank == 0) EACH(i, sent) data[i] = pattern(round, 1, i);
        MPI_Start(&request);
        if (rank == 0) MPI_Pready_list(4, (int[]){2, 3, 0, 1}, request);
        if (rank == 1) do MPI_Parrived(request, 3, &arrived); while (!arrived);
        FAILS(MPI_Wait(&request, &status), rank == 1 && room < sent ? MPI_ERR_TRUNCATE : MPI_SUCCESS);
        if (rank == 0) continue;
        HOLDS(data, kept, round, 1);
        EQUAL(data[kept], -1);
        EQUAL(count_of(&status, MPI_INT), kept);
    }
    MPI_Request_free(&request);
}

static void empty_partitions_arrive_only_once_they_are_ready(void) {
    MPI_Request request = make(blank(0), 3, 0);
    int arrived;
    MPI_Start(&request);
    MPI_Barrier(WORLD);
    if (rank == 1) EACH(partition, 3) MPI_Parrived(request, partition, &arrived), CHECK(!arrived);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Pready_range(0, 2, request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
}

int main(void) {
    start();
    return_errors();
    RUN(empty_partitions_arrive_only_once_they_are_ready());
    RUN(one_at_a_time(2, 2, 2));
    RUN(one_at_a_time(30, 5, 3));
    RUN(one_at_a_time(300000, 3, 10));
    int sizes[][2] = {{0, 0}, {0, 8}, {8, 16}, {16, 8}, {65536, 131072}, {131072, 65536}};
    EACH(i, LENGTH(sizes)) RUN(unequal_sizes(sizes[i][0], sizes[i][1]));
    return finish();
}
