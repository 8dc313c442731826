/* A job that is slow for the cause that its argument names. slow.py is the same in Python.
 * Work is sleep, except where CPUs are the point, so that the cause is the same on a busy machine. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { STEPS = 2, STEP_US = 30000, LONG_BYTES = 1 << 20 };

static int rank, size;
static char data[LONG_BYTES];

static void steps(int is_slow) {
    for (int step = 0; step < STEPS; step++) {
        usleep(STEP_US * (is_slow ? 10 : 1));
        MPI_Allreduce(MPI_IN_PLACE, data, 8, MPI_CHAR, MPI_MAX, MPI_COMM_WORLD); /* in steps */
    }
}

/* Only the last rank works, and each other waits for the one above it. */
static void chain(int polls) {
    MPI_Request request;
    int is_done = 0;
    if (rank == size - 1)
        usleep(20 * STEP_US);
    else {
        MPI_Irecv(data, 100, MPI_INT, rank + 1, 0, MPI_COMM_WORLD, &request);
        while (polls && !is_done)
            MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    if (rank > 0)
        MPI_Send(data, 100, MPI_INT, rank - 1, 0, MPI_COMM_WORLD);
}

static void ping_pong(int rounds, int bytes) {
    for (int round = 0; round < rounds; round++)
        MPI_Sendrecv(data, bytes, MPI_BYTE, rank ^ 1, 0, data + LONG_BYTES / 2, bytes, MPI_BYTE, rank ^ 1, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void share_a_core(void) {
    int cpu = sched_getcpu();
    cpu_set_t one;
    MPI_Bcast(&cpu, 1, MPI_INT, 0, MPI_COMM_WORLD);
    CPU_ZERO(&one);
    CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
    for (double end = cpu_seconds() + 0.15; cpu_seconds() < end;)
        ;
}

static void write_a_file(void) {
    MPI_File file;
    char name[32];
    sprintf(name, "scratch%d", rank);
    MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    for (double end = MPI_Wtime() + 0.5; MPI_Wtime() < end;)
        MPI_File_write_at(file, 0, data, LONG_BYTES, MPI_BYTE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

/* Both ranks must make the same number of rounds. */
static void tiny_messages(void) {
    int goes_on = 1, batches = 0;
    for (double end = MPI_Wtime() + 0.3; goes_on; batches++) {
        ping_pong(1000, 8);
        goes_on = batches < 6 || MPI_Wtime() < end;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
}

static void until_stopped(void) {
    for (int goes_on = 1, step = 0; goes_on; step++) {
        usleep(STEP_US);
        ping_pong(1, 1000);
        goes_on = step < 20 || access("stop", F_OK) != 0;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
        if (step == 2 && rank == 0) {
            puts("connected");
            fflush(stdout);
        }
    }
}

int main(int argc, char **argv) {
    const char *cause = argv[1];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!strcmp(cause, "none"))
        steps(1);
    else if (!strcmp(cause, "work"))
        steps(rank == size - 1);
    else if (!strcmp(cause, "host"))
        steps(rank >= size / 2);
    else if (!strcmp(cause, "chain") || !strcmp(cause, "polling"))
        chain(cause[0] == 'p');
    else if (!strcmp(cause, "cores"))
        share_a_core();
    else if (!strcmp(cause, "path"))
        ping_pong(2, LONG_BYTES / 2);
    else if (!strcmp(cause, "failover"))
        until_stopped();
    else if (!strcmp(cause, "tiny"))
        tiny_messages();
    else if (!strcmp(cause, "files"))
        write_a_file();
    else if (!strcmp(cause, "count"))
        ping_pong(atoi(argv[2]), 24);
    else if (!strcmp(cause, "endless"))
        for (;;)
            steps(rank == size - 1);
    else
        MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Finalize();
    return 0;
}
