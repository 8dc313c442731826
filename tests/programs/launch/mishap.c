/* Every rank says "ready". Then rank 1 has the mishap that the argument names, while the others wait for it. */

#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <link.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *mishap;

static int is(const char *name) { return strcmp(mishap, name) == 0; }

/* Rank 1's buffer has only half the room that its count says. */
static void overrun(int rank, int sender) {
    enum { BYTES = 1 << 20 };
    char *buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (rank == 1)
        mprotect(buffer + BYTES / 2, BYTES / 2, PROT_NONE);
    if (rank == sender)
        MPI_Send(buffer, BYTES, MPI_BYTE, 1 - sender, 0, MPI_COMM_WORLD);
    if (rank == 1 - sender)
        MPI_Recv(buffer, BYTES, MPI_BYTE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

__attribute__((noinline)) static int follow(volatile int *pointer) { return *pointer; }

__attribute__((noinline)) static int use_stack(size_t words) {
    volatile int array[words];
    for (size_t i = words; i-- > 0;) array[i] = 0;
    return array[0];
}

static void *read_for_ever(void *stream) {
    while (fgetc(stream) != EOF) {}
    return NULL;
}

/* Returns once another thread holds the lock of a stream that is newer than standard output. */
static void start_reader(void) {
    int ends[2];
    pthread_t thread;
    FILE *stream = pipe(ends) == 0 ? fdopen(ends[0], "r") : NULL;
    pthread_create(&thread, NULL, read_for_ever, stream);
    while (ftrylockfile(stream) == 0) funlockfile(stream), usleep(1000);
}

/* The C library finds the damage while it holds the heap's lock. */
__attribute__((noinline)) static void wreck_heap(void) {
    static char *volatile block;
    volatile size_t bytes = 100000;
    for (int i = 0; i < 1000; i++) {
        block = malloc(bytes);
        memset(block, 0x7f, bytes + 64);
    }
}

static void abort_job(int signal) { MPI_Abort(MPI_COMM_WORLD, signal); }

static int crash_in_listing(struct dl_phdr_info *library, size_t size, void *null) { return follow(null) + 1; }

static void *outlive_main(void *unused) {
    usleep(100000);
    return unused;
}

int main(int argc, char **argv) {
    int rank, size, data[10] = {0};
    mishap = argv[1];
    if (!is("dump"))
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("ready\n");
    fflush(stdout);
    MPI_Barrier(MPI_COMM_WORLD);

    if ((is("truncate") || is("truncate-freed")) && rank == 0)
        MPI_Send(data, 10, MPI_INT, 1, 77, MPI_COMM_WORLD);
    if (is("overrun-send") || is("overrun-receive"))
        overrun(rank, is("overrun-send"));
    int first = getpid();
    if (is("kill-leaving-a-child"))
        MPI_Bcast(&first, 1, MPI_INT, 0, MPI_COMM_WORLD);
    if (is("all-abort"))
        MPI_Abort(MPI_COMM_WORLD, 9);
    assert(!is("all-assert"));
    if (rank == 1 || size == 1) {
        if (is("null"))
            return follow((int *)argv[argc]) + 1;
        if (is("overflow"))
            return use_stack((size_t)argc << 26);
        if (is("crash") || is("dump"))
            raise(SIGSEGV);
        if (is("kill-leaving-a-child") && fork() == 0) {
            while (kill(first, 0) == 0) usleep(10000);
            _exit(0);
        }
        if (is("kill") || is("kill-leaving-a-child"))
            raise(SIGKILL);
        if (is("abort-beside-reader") || is("bad-rank-beside-reader"))
            start_reader();
        if (is("abort-in-wrecked-heap"))
            signal(SIGABRT, abort_job);
        if (is("wrecked-heap") || is("abort-in-wrecked-heap"))
            wreck_heap();
        if (is("crash-in-constructor"))
            dlopen(argv[2], RTLD_NOW);
        if (is("crash-in-listing"))
            dl_iterate_phdr(crash_in_listing, NULL);
        if (is("other-thread-exits-last"))
            pthread_create(&(pthread_t){0}, NULL, outlive_main, NULL);
        if (is("main-thread-exits") || is("other-thread-exits-last"))
            pthread_exit(NULL);
        if (is("abort") || is("abort-beside-reader")) {
            printf("last words");
            MPI_Abort(MPI_COMM_WORLD, 7);
        }
        if (is("exit-0"))
            exit(0);
        if (is("exit-5"))
            exit(5);
        if (is("bad-rank") || is("bad-rank-beside-reader"))
            MPI_Send(data, 1, MPI_INT, 4321, 0, MPI_COMM_WORLD);
        if (is("truncate"))
            MPI_Recv(data, 3, MPI_INT, 0, 77, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (is("truncate-freed")) {
            MPI_Request request;
            MPI_Irecv(data, 3, MPI_INT, 0, 77, MPI_COMM_WORLD, &request);
            MPI_Request_free(&request);
            MPI_Probe(0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        if (is("hang"))
            pause();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();

    if (is("late-failure")) {
        if (rank == 1)
            return 4;
        usleep(300000);
        printf("results written\n");
    }
    return 0;
}
