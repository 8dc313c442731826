/* A correct program with the habit that the argument names. It exits with 0 if all went well. */

#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { COUNT = 1000 };
__thread char scratch[LOCAL_BYTES];
static int rank, cells[COUNT], ones[COUNT];

/* Rank 0 makes no call meanwhile, so its progress thread does the work, and often holds the engine's lock. */
static void accumulate_into_rank_0(void (*meanwhile)(void)) {
    MPI_Win window;
    int is_over = 0;
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0) {
        while (*(volatile int *)cells == 0) usleep(1000);
        meanwhile();
        MPI_Send(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    }
    while (rank == 1 && !is_over) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Accumulate(ones, COUNT, MPI_INT, 0, 0, COUNT, MPI_INT, MPI_SUM, window);
        MPI_Win_unlock(0, window);
        MPI_Iprobe(0, 0, MPI_COMM_WORLD, &is_over, MPI_STATUS_IGNORE);
    }
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Win_free(&window);
    assert(rank == 1 || cells[0] == cells[COUNT - 1]);
}

static void use_local_data(void) { memset(scratch, 1, sizeof scratch); }

static void ask_in_children(void) {
    for (int i = 0; i < 500; i++) {
        int status, size;
        if (fork() == 0) {
            alarm(20);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Comm_size(MPI_COMM_WORLD, &size);
            _exit(rank != 0 || size != 2);
        }
        assert(wait(&status) > 0 && status == 0);
    }
}

/* The streams are closed, and must stay as good as closed. */
static void use_standard_streams(void) {
    char noise[256] = "noise";
    assert(read(0, noise, sizeof noise) < 0 && write(1, noise, sizeof noise) < 0 && write(2, noise, sizeof noise) < 0);
}

/* The connection is made only now, when the lowest free numbers are those of the streams. */
static void close_streams_and_talk(void) {
    for (int stream = 0; stream < 3; stream++) close(stream);
    usleep(100000);
    accumulate_into_rank_0(use_standard_streams);
}

/* The child must not take the parent's place in the barrier. */
static void talk_in_child(void) {
    int status;
    if (rank == 0 && fork() == 0) _exit(MPI_Barrier(MPI_COMM_WORLD));
    assert(rank == 1 || (wait(&status) > 0 && WEXITSTATUS(status) == 1));
    MPI_Barrier(MPI_COMM_WORLD);
}

static void *finish(void *unused) {
    usleep(700000);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    puts("finished");
    return unused;
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!strcmp(argv[1], "local-data")) accumulate_into_rank_0(use_local_data);
    if (!strcmp(argv[1], "forks")) accumulate_into_rank_0(ask_in_children);
    if (!strcmp(argv[1], "closed-streams")) accumulate_into_rank_0(use_standard_streams);
    if (!strcmp(argv[1], "closing-streams")) close_streams_and_talk();
    if (!strcmp(argv[1], "talking-child")) talk_in_child();
    if (!strcmp(argv[1], "main-leaves-early")) {
        pthread_create(&(pthread_t){0}, NULL, finish, NULL);
        pthread_exit(NULL);
    }
    return MPI_Finalize();
}
