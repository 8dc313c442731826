/* Gets stuck, or only seems to, in the way that the argument names. Ranks beyond the second go straight to MPI_Finalize.
 * A second argument names a rank that then exits with status 3. */

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Longer than a deadlock takes to be proven. */
enum { SLOW_SECONDS = 7 };
static const char *how;
static int rank, data[4];

static int is(const char *name) { return strcmp(how, name) == 0; }

static void *send_late(void *unused) {
    sleep(SLOW_SECONDS);
    MPI_Send(data, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
    return unused;
}

static void *wait_for_work(void *unused) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&lock);
    for (;;) pthread_cond_wait(&work, &lock);
    return unused;
}

static void *doze(void *unused) {
    for (;;) sleep(1);
    return unused;
}

static void receive(int tag) { MPI_Recv(data, 1, MPI_INT, 1 - rank, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

static void lock_crosswise(void) {
    MPI_Win win;
    MPI_Win_create(data, sizeof data, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    if (rank < 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank < 2) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1 - rank, 0, win);
}

int main(int argc, char **argv) {
    int provided;
    how = argv[1];
    if (is("undeclared-thread")) MPI_Init(&argc, &argv);
    else MPI_Init_thread(&argc, &argv, strstr(how, "thread") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    puts("ready"), fflush(stdout);

    if (is("tags") && rank < 2) {
        MPI_Send(data, 2, MPI_INT, 1 - rank, 6, MPI_COMM_WORLD);
        receive(5);
    }
    if (is("sends") && rank < 2) MPI_Ssend(data, 3, MPI_INT, 1 - rank, 9, MPI_COMM_WORLD);
    if (is("collectives")) {
        if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
        else MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    if (is("parked-thread") || is("dozing-thread")) {
        pthread_create(&(pthread_t){0}, NULL, is("parked-thread") ? wait_for_work : doze, NULL);
        if (rank == 0) MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    if (is("locks")) lock_crosswise();
    if (is("slow") && rank == 1) send_late(NULL);
    if (is("slow") && rank == 0) receive(0);
    if ((is("thread") || is("undeclared-thread")) && rank < 2) {
        pthread_t sender;
        pthread_create(&sender, NULL, send_late, NULL);
        receive(0);
        pthread_join(sender, NULL);
    }
    while (is("until-stop") && access("stop", F_OK) != 0) usleep(10000);
    if (is("unreceived") && rank == 0) {
        MPI_Send(data, 2, MPI_INT, 1, 6, MPI_COMM_WORLD);
        MPI_Bcast(data, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    MPI_Finalize();
    return argc > 2 && rank == atoi(argv[2]) ? 3 : 0;
}
