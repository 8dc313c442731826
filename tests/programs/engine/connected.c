/* `connected HOST STOP_FILE` spawns a copy on HOST. Until the file exists, the two jobs then check a persistent
 * collective between them, one among neighbours, and a partitioned transfer. Rank 0 counts link events as a tool would. */
#include <stdatomic.h>
#include <unistd.h>

#include "mpi/check.h"

enum { COUNT = 40000 };
static atomic_int departures;

static void note_event(MPI_T_event_instance event, MPI_T_event_registration own, MPI_T_cb_safety safety, void *data) {
    (void)own, (void)safety, (void)data;
    int kind = -1;
    MPI_T_event_read(event, 0, &kind);
    departures += kind == 0;
}

int main(int argc, char **argv) {
    start();
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(argc == 3);
    int number, is_child, remote_size, stop = 0, round = 0;
    MPI_T_event_registration registration;
    MPI_T_init_thread(MPI_THREAD_MULTIPLE, &number);
    MPI_T_event_get_index("link_change", &number);
    MPI_T_event_handle_alloc(number, NULL, MPI_INFO_NULL, &registration);
    MPI_T_event_register_callback(registration, MPI_T_CB_REQUIRE_THREAD_SAFE, MPI_INFO_NULL, NULL, note_event);

    MPI_Comm inter, merged, ring;
    MPI_Comm_get_parent(&inter);
    if (!(is_child = inter != MPI_COMM_NULL)) {
        MPI_Info info;
        MPI_Info_create(&info);
        MPI_Info_set(info, "host", argv[1]);
        MPI_Comm_spawn(argv[0], argv + 1, 1, info, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
    }
    MPI_Comm_remote_size(inter, &remote_size);
    MPI_Intercomm_merge(inter, is_child, &merged);
    MPI_Comm_rank(merged, &rank);
    MPI_Comm_size(merged, &size);
    MPI_Cart_create(merged, 1, &size, (int[]){1}, 0, &ring);
    MPI_Cart_shift(ring, 0, 1, &left, &right);

    int *out = blank(COUNT), *in = blank(COUNT), sum, beside[2];
    MPI_Request requests[4];
    MPI_Allreduce_init(&round, &sum, 1, MPI_INT, MPI_SUM, inter, MPI_INFO_NULL, &requests[0]);
    MPI_Neighbor_allgather_init(out, 1, MPI_INT, beside, 1, MPI_INT, ring, MPI_INFO_NULL, &requests[1]);
    MPI_Psend_init(out, 4, COUNT / 4, MPI_INT, right, 0, ring, MPI_INFO_NULL, &requests[2]);
    MPI_Precv_init(in, 5, COUNT / 5, MPI_INT, left, 0, ring, MPI_INFO_NULL, &requests[3]);
    for (; !stop; round++) {
        EACH(i, COUNT) out[i] = pattern(rank, round % 1000, i);
        MPI_Startall(4, requests);
        EACH(i, 4) MPI_Pready(3 - i, requests[2]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        HOLDS(in, COUNT, left, round % 1000);
        CHECK(sum == round * remote_size && beside[0] == in[0] && beside[1] == pattern(right, round % 1000, 0));
        if (rank == 0 && round == 0) puts("connected");
        stop = rank == 0 && access(argv[2], F_OK) == 0;
        MPI_Bcast(&stop, 1, MPI_INT, 0, merged);
    }
    MPI_Allreduce((int[]){departures}, &sum, 1, MPI_INT, MPI_MAX, merged);
    if (rank == 0) printf("checked %d rounds; tools heard of %s\n", round, sum ? "a link that was left" : "nothing");
    return MPI_Finalize();
}
