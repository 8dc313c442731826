/* Long messages between buffers whose pages keep being replaced under the same address. A registration
 * that outlived its pages would send old data, or receive into pages that nobody sees.
 * Each rank prints how many KiB stay pinned after a transfer, and how many more after its repetition. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORDS = 1 << 16, BYTES = WORDS * sizeof(int), WAYS = 6, ROUNDS = 2 * WAYS };

static int *map(int *at) {
    int *mapped = mmap(at, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
    assert(mapped != MAP_FAILED);
    return mapped;
}

static void transfer(int rank, int *data, int mark) {
    for (int i = 0; i < WORDS; i++) data[i] = rank == 0 ? mark + i : -1;
    MPI_Bcast(data, WORDS, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; i < WORDS; i++) assert(data[i] == mark + i);
}

/* Through its file, so that nothing happens to the mapping itself. */
static void discard_shared_pages(int rank) {
    int file = memfd_create("shared", 0);
    assert(ftruncate(file, BYTES) == 0);
    int *shared = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    transfer(rank, shared, 1);
    assert(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, BYTES / 4, BYTES / 2) == 0);
    transfer(rank, shared, 2);
    assert(ftruncate(file, 0) == 0 && ftruncate(file, BYTES) == 0);
    transfer(rank, shared, 3);
}

static int pinned_kib(void) {
    int kib = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmPin: %d", &kib);
    fclose(status);
    return kib;
}

int main(int argc, char **argv) {
    int rank, status, *data = map(NULL);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int before = pinned_kib();
    transfer(rank, data, 1);
    int kept = pinned_kib();
    transfer(rank, data, 2);
    printf("%d %d\n", kept - before, pinned_kib() - kept);
    fflush(stdout);
    for (int round = 0; round < ROUNDS; round++) {
        transfer(rank, data, round);
        switch (round % WAYS) {
        case 0: map(data); break;
        case 1: munmap(data, BYTES), data = map(NULL); break;
        case 2: madvise(data + WORDS / 2, BYTES / 2, MADV_DONTNEED); break;
        case 3:
            if (fork() == 0) _exit(data[WORDS - 1] != round + WORDS - 1);
            transfer(rank, data, -round);
            assert(wait(&status) > 0 && status == 0);
            break;
        case 4:
            for (int again = 0; again < 3; again++) {
                int *heap = malloc(BYTES);
                transfer(rank, heap, again);
                free(heap);
            }
            break;
        }
    }
    discard_shared_pages(rank);
    return MPI_Finalize();
}
