/* Makes the mistake that its argument names, on 3 ranks. The test finds a line by the word after its @. */
#include "mpi/check.h"

#define NO_STATUS MPI_STATUS_IGNORE

static int ints[64], more[64], memory[64];
static float floats[64];
static MPI_Request request, second;

static MPI_Win window(void) {
    MPI_Win win;
    MPI_Win_create(memory, sizeof memory, sizeof(int), MPI_INFO_NULL, WORLD, &win);
    return win;
}

static void types(void) {
    if (rank == 0) MPI_Send(ints, 4, MPI_INT, 1, 7, WORLD); /* @send_ints */
    if (rank == 1) MPI_Recv(floats, 8, MPI_FLOAT, 0, 7, WORLD, NO_STATUS); /* @receive_floats */
}

static void longer(void) {
    if (rank == 0) MPI_Send(ints, 8, MPI_INT, 1, 7, WORLD); /* @send_long */
    if (rank == 1) MPI_Recv(ints, 4, MPI_INT, 0, 7, WORLD, NO_STATUS); /* @receive_short */
}

static MPI_Datatype pair_of(MPI_Datatype first, MPI_Datatype last) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 4}, (MPI_Datatype[]){first, last}, &type);
    return committed(&type);
}

static void members(void) {
    if (rank == 0) MPI_Send(ints, 3, pair_of(MPI_INT, MPI_FLOAT), 2, 0, WORLD); /* @send_pairs */
    if (rank != 2) return;
    MPI_Recv_init(ints, 5, pair_of(MPI_FLOAT, MPI_INT), MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request); /* @receive_pairs */
    MPI_Start(&request);
    for (int done = 0; !done;) MPI_Test(&request, &done, NO_STATUS);
    MPI_Request_free(&request);
}

static void probed(void) {
    MPI_Message message;
    if (rank == 0) MPI_Send(ints, 4, MPI_INT, 1, 7, WORLD); /* @send_probed */
    if (rank != 1) return;
    MPI_Mprobe(0, 7, WORLD, &message, NO_STATUS);
    MPI_Mrecv(floats, 4, MPI_FLOAT, &message, NO_STATUS); /* @receive_probed */
}

static void calls(void) {
    if (rank == 2) MPI_Barrier(WORLD); /* @barrier */
    else MPI_Bcast(ints, 1, MPI_INT, 0, WORLD); /* @broadcast */
}

static void manners(void) {
    if (rank == 2) MPI_Barrier(WORLD); /* @blocking */
    else MPI_Ibarrier(WORLD, &request), MPI_Wait(&request, NO_STATUS); /* @nonblocking */
}

static void roots(void) { MPI_Bcast(ints, 1, MPI_INT, rank / 2, WORLD); /* @roots */ }

static void operations(void) {
    MPI_Iallreduce(ints, more, 1, MPI_INT, rank ? MPI_SUM : MPI_MAX, WORLD, &request); /* @operations */
    MPI_Wait(&request, NO_STATUS);
}

static void counts(void) { MPI_Allreduce(ints, more, rank ? 2 : 3, MPI_INT, MPI_SUM, WORLD); /* @counts */ }

static void blocks(void) {
    MPI_Datatype type = rank == 2 ? MPI_FLOAT : MPI_INT;
    void *own = rank == 2 ? (void *)floats : ints;
    MPI_Gatherv(own, 1, type, more, (int[]){1, 1, 1}, (int[]){0, 1, 2}, MPI_INT, 0, WORLD); /* @blocks */
}

static void too_small(void) {
    int few[4] = {0};
    if (rank == 0) MPI_Send(few, 2 * size, MPI_INT, 1, 0, WORLD); /* @too_small */
    if (rank == 1) MPI_Recv(ints, 6, MPI_INT, 0, 0, WORLD, NO_STATUS);
}

static void declared(void) { MPI_Bcast(floats, 4, MPI_INT, 0, WORLD); /* @declared */ }

static void overlap(void) {
    if (rank == 1) EACH(tag, 2) MPI_Send(ints, 4, MPI_INT, 0, tag, WORLD);
    if (rank != 0) return;
    MPI_Irecv(ints, 4, MPI_INT, 1, 0, WORLD, &request); /* @first_receive */
    MPI_Recv(ints + 3, 4, MPI_INT, 1, 1, WORLD, NO_STATUS); /* @second_receive */
    MPI_Wait(&request, NO_STATUS);
}

static void changed_send(void) {
    if (rank == 1) MPI_Recv(ints, 4, MPI_INT, 0, 0, WORLD, NO_STATUS);
    if (rank != 0) return;
    MPI_Isend(ints, 4, MPI_INT, 1, 0, WORLD, &request); /* @lend */
    ints[3]++;
    MPI_Wait(&request, NO_STATUS); /* @take_back */
}

static void changed_receive(void) {
    if (rank == 1) MPI_Send(ints, 4, MPI_INT, 0, 0, WORLD);
    if (rank == 0) MPI_Irecv(ints, 4, MPI_INT, 1, 0, WORLD, &request); /* @filled */
    MPI_Barrier(WORLD);
    ints[3]++;
    if (rank == 0) MPI_Wait(&request, NO_STATUS);
}

static void same_buffer(void) {
    MPI_Request both[2];
    if (rank != 0) MPI_Send(&rank, 1, MPI_INT, 0, 0, WORLD);
    if (rank != 0) return;
    EACH(i, 2) MPI_Irecv(ints, 1, MPI_INT, 1 + i, 0, WORLD, &both[i]); /* @same_buffer */
    MPI_Waitall(2, both, MPI_STATUSES_IGNORE);
}

static void changed_get(void) {
    MPI_Win win = window();
    MPI_Win_lock_all(0, win);
    if (rank == 0) MPI_Get(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, win); /* @get */
    ints[1]++;
    MPI_Win_unlock_all(win); /* @unlock */
    MPI_Win_free(&win);
}

static void no_epoch(void) {
    MPI_Win win = window();
    if (rank == 0) MPI_Put(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, win); /* @no_epoch */
    MPI_Win_free(&win);
}

static void open_epoch(void) {
    MPI_Win win = window();
    MPI_Win_fence(0, win);
    if (rank == 0) MPI_Put(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, win); /* @unfenced */
    MPI_Win_free(&win); /* @free_window */
}

static void clash(MPI_Win win) {
    if (rank == 0) MPI_Put(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, win); /* @clashing_put */
    if (rank == 2) MPI_Get(ints, 2, MPI_INT, 1, 1, 2, MPI_INT, win); /* @clashing_get */
}

static void fence_conflict(void) {
    MPI_Win win = window();
    MPI_Win_fence(0, win);
    clash(win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
}

static void lock_conflict(void) {
    MPI_Win win = window();
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
    clash(win);
    MPI_Win_unlock(1, win);
    MPI_Win_free(&win);
}

static void post_conflict(void) {
    MPI_Win win = window();
    MPI_Group all;
    MPI_Comm_group(WORLD, &all);
    MPI_Win_post(all, 0, win);
    MPI_Win_start(all, 0, win);
    clash(win);
    MPI_Win_complete(win);
    MPI_Win_wait(win);
    MPI_Win_free(&win);
}

static void own_conflict(void) {
    MPI_Win win = window();
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        MPI_Put(ints, 2, MPI_INT, 1, 0, 2, MPI_INT, win); /* @own_put */
        MPI_Win_flush_local(1, win);
        MPI_Get(more, 2, MPI_INT, 1, 1, 2, MPI_INT, win); /* @own_get */
        MPI_Win_unlock(1, win);
    }
    MPI_Win_free(&win);
}

static void leaked_request(void) {
    if (rank == 1) MPI_Isend(ints, 1, MPI_INT, 0, 0, WORLD, &second); /* @leak */
    if (rank == 0) MPI_Recv(ints, 1, MPI_INT, 1, 0, WORLD, NO_STATUS);
}

static void leaked_file(void) {
    MPI_File file;
    if (rank == 1) MPI_File_open(MPI_COMM_SELF, "/proc/self/exe", MPI_MODE_RDONLY, MPI_INFO_NULL, &file); /* @open */
}

static void leaked_communicator(void) {
    MPI_Comm freed, kept;
    MPI_Comm_dup(WORLD, &freed);
    MPI_Comm_free(&freed);
    if (rank == 1) MPI_Comm_dup(MPI_COMM_SELF, &kept); /* @duplicate */
}

static void unreceived(void) {
    if (rank == 0) MPI_Send(ints, 3, MPI_INT, 2, 9, WORLD); /* @unreceived */
}

static void buffered(void) {
    MPI_Send(ints, 4, MPI_INT, right, 0, WORLD); /* @send_first */
    MPI_Recv(more, 4, MPI_INT, left, 0, WORLD, NO_STATUS);
}

static void buffered_past_barrier(void) {
    if (rank == 0) MPI_Isend(ints, 64, MPI_INT, 1, 0, WORLD, &request), MPI_Wait(&request, NO_STATUS); /* @send_early */
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Recv(more, 64, MPI_INT, 0, 0, WORLD, NO_STATUS);
}

static void deadlock(void) { MPI_Recv(ints, 1, MPI_INT, left, 0, WORLD, NO_STATUS); /* @deadlock */ }

static void repeated(void) { EACH(round, 5) types(); }

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    struct { const char *name; void (*make)(void); } cases[] = {
        CASE(types), CASE(longer), CASE(members), CASE(probed), CASE(calls), CASE(manners), CASE(roots),
        CASE(operations), CASE(counts), CASE(blocks), CASE(too_small), CASE(declared), CASE(overlap),
        CASE(changed_send), CASE(changed_receive), CASE(changed_get), CASE(no_epoch), CASE(open_epoch),
        CASE(fence_conflict), CASE(lock_conflict), CASE(post_conflict), CASE(own_conflict), CASE(leaked_request),
        CASE(leaked_file), CASE(leaked_communicator), CASE(unreceived), CASE(buffered), CASE(buffered_past_barrier),
        CASE(same_buffer), CASE(deadlock), CASE(repeated),
    };
    start();
    EACH(i, LENGTH(cases)) if (strcmp(argv[1], cases[i].name) == 0) cases[i].make();
    return finish();
}
