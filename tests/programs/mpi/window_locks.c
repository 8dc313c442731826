/* Locks neither deadlock nor starve, and calls on a window return whatever else goes on. For four ranks. */
#include "check.h"
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { ROUNDS = 150, BULK = 1 << 18, DEPTH = 16 };
static MPI_Win window;

static int get(int target) {
    int value;
    MPI_Get(&value, 1, MPI_INT, target, 0, 1, MPI_INT, window);
    MPI_Win_flush(target, window);
    return value;
}

static void put(int target, int value) {
    MPI_Put(&value, 1, MPI_INT, target, 0, 1, MPI_INT, window);
    MPI_Win_flush(target, window);
}

static void tell(int other) { MPI_Send(NULL, 0, MPI_INT, other, 0, WORLD); }
static void hear(int other) { MPI_Recv(NULL, 0, MPI_INT, other, 0, WORLD, MPI_STATUS_IGNORE); }

/* Writers move a unit from rank 0 to rank 1 under two locks, so readers of both must see a sum of nothing. */
static void readers_of_all_and_writers_of_two(void) {
    EACH(round, ROUNDS) {
        if (rank < 2) {
            MPI_Win_lock_all(0, window);
            int first = get(1 - rank);
            EQUAL(first + get(rank), 0);
            MPI_Win_unlock_all(window);
        } else {
            EACH(target, 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window), put(target, get(target) + 2 * target - 1);
            EACH(target, 2) MPI_Win_unlock(target, window);
        }
    }
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, window);
    EQUAL(get(1), 2 * ROUNDS);
    MPI_Win_unlock_all(window);
}

static void read_lock(int all) { all ? MPI_Win_lock_all(0, window) : MPI_Win_lock(MPI_LOCK_SHARED, 3, 0, window); }
static void read_unlock(int all) { all ? MPI_Win_unlock_all(window) : MPI_Win_unlock(3, window); }

/* Rank 0 keeps its lock until rank 1 has one too, which asks after a writer has. */
static void a_reader_passes_a_waiting_writer(int first_all, int all) {
    if (rank == 0) read_lock(first_all), tell(2), hear(1), read_unlock(first_all);
    if (rank == 1) hear(2), usleep(30000), read_lock(all), tell(0), read_unlock(all);
    if (rank == 2) hear(0), tell(1), MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 3, 0, window), MPI_Win_unlock(3, window);
}

/* The readers' epochs overlap, and they go on until the writer has been. */
static void readers_do_not_starve_a_writer(int all) {
    if (rank == 3) usleep(20000), MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 3, 0, window), put(3, 5 + all), MPI_Win_unlock(3, window);
    for (int seen = 0; rank < 3 && seen != 5 + all;) read_lock(all), usleep(5000), seen = get(3), read_unlock(all);
}

static void detaching_waits_for_no_later_access(void) {
    static char big[BULK], small[64], into[DEPTH][BULK];
    MPI_Win dynamic;
    MPI_Aint at;
    MPI_Request requests[DEPTH];
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &dynamic);
    MPI_Win_attach(dynamic, big, BULK);
    MPI_Win_attach(dynamic, small, sizeof small);
    MPI_Get_address(big, &at);
    MPI_Bcast(&at, 1, MPI_AINT, 0, WORLD);
    if (rank == 0) hear(1), MPI_Win_detach(dynamic, small), tell(1);
    if (rank == 1) {
        MPI_Win_lock_all(0, dynamic);
        for (int i = 0, stop = 0; !stop; i++) {
            if (i >= DEPTH) MPI_Wait(requests + i % DEPTH, MPI_STATUS_IGNORE);
            MPI_Rget(into[i % DEPTH], BULK, MPI_BYTE, 0, at, BULK, MPI_BYTE, dynamic, requests + i % DEPTH);
            if (i == 2 * DEPTH) tell(0);
            MPI_Iprobe(0, 0, WORLD, &stop, MPI_STATUS_IGNORE);
        }
        MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
        MPI_Win_unlock_all(dynamic);
        hear(0);
    }
    MPI_Win_free(&dynamic);
}

static atomic_int started, stop;

static void *keep_locking(void *target) {
    while (!stop) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, *(int *)target, 0, window);
        started = 1;
        usleep(4000 + 1700 * *(int *)target);
        MPI_Win_unlock(*(int *)target, window);
    }
    return NULL;
}

static void writing_threads_do_not_starve_a_reader(void) {
    pthread_t threads[3];
    int targets[3] = {0, 1, 2};
    if (rank == 2) hear(1), read_lock(1), read_unlock(1), tell(1);
    if (rank != 1) return;
    started = stop = 0;
    EACH(i, 3) pthread_create(threads + i, NULL, keep_locking, targets + i);
    while (!started) usleep(20000);
    tell(2), hear(2), stop = 1;
    EACH(i, 3) pthread_join(threads[i], NULL);
}

static void *keep_getting(void *unused) {
    static int into[DEPTH];
    MPI_Request requests[DEPTH];
    for (int i = 0; !stop; started = ++i > DEPTH) {
        if (i >= DEPTH) MPI_Wait(requests + i % DEPTH, MPI_STATUS_IGNORE);
        MPI_Rget(into + i % DEPTH, 1, MPI_INT, 1, 0, 1, MPI_INT, window, requests + i % DEPTH);
    }
    MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
    return unused;
}

static void a_flush_waits_for_no_later_access(void) {
    pthread_t thread;
    if (rank != 0) return;
    MPI_Win_lock_all(0, window);
    started = stop = 0;
    pthread_create(&thread, NULL, keep_getting, NULL);
    while (!started) usleep(1000);
    EACH(i, 10) MPI_Win_flush(1, window), MPI_Win_flush_all(window);
    stop = 1;
    pthread_join(thread, NULL);
    MPI_Win_unlock_all(window);
}

int main(void) {
    int provided, own = 0, *base = &own;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    learn_ranks();
    EACH(allocated, 2) {
        if (allocated) MPI_Win_allocate(sizeof own, sizeof own, MPI_INFO_NULL, WORLD, &base, &window), *base = 0;
        else MPI_Win_create(base, sizeof own, sizeof own, MPI_INFO_NULL, WORLD, &window);
        MPI_Barrier(WORLD);
        RUN(readers_of_all_and_writers_of_two());
        EACH(kinds, 4) RUN(a_reader_passes_a_waiting_writer(kinds / 2, kinds % 2));
        EACH(all, 2) RUN(readers_do_not_starve_a_writer(all));
        RUN(writing_threads_do_not_starve_a_reader());
        RUN(a_flush_waits_for_no_later_access());
        MPI_Win_free(&window);
    }
    RUN(detaching_waits_for_no_later_access());
    return finish();
}
