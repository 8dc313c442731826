/* `blocks COUNT KIB PASSES [MODE]`: ranks 0 and 1 exchange all the blocks of a buffer at once, and check them. After
 * the first pass and the last, rank 0 prints the model fabric's counters. The modes:
 *
 *   window   a window of 64 MiB is made and used between the passes
 *   crowd    rank 0 then hears from every other rank
 *   renew    the buffers are from MPI_Alloc_mem, and each pass has new ones
 *   free     the buffers are then freed, and rank 0 waits, outside MPI, until they are deregistered */
#include <unistd.h>

#include "mpi/check.h"

static void print_counts(const char *when) {
    char command[64];
    snprintf(command, sizeof command, "model-fabric counts | sed 's/^/%s /'", when);
    if (rank == 0) EQUAL(system(command), 0);
}

static void exchange(int *out, int *in, int count, int words, int pass) {
    MPI_Request *requests = malloc(2 * count * sizeof *requests);
    EACH(at, count * words) out[at] = pattern(rank, pass, at);
    EACH(block, count) {
        MPI_Irecv(in + block * words, words, MPI_INT, 1 - rank, 0, WORLD, &requests[2 * block]);
        MPI_Isend(out + block * words, words, MPI_INT, 1 - rank, 0, WORLD, &requests[2 * block + 1]);
    }
    MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
    HOLDS(in, count * words, 1 - rank, pass);
    free(requests);
}

static void use_a_window(void) {
    enum { BYTES = 64 << 20 };
    char *memory = calloc(BYTES, 1), one = 1;
    MPI_Win window;
    MPI_Win_create(memory, BYTES, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(&one, 1, MPI_CHAR, right, BYTES - 1, 1, MPI_CHAR, window);
    MPI_Win_fence(0, window);
    EQUAL(memory[BYTES - 1], 1);
    MPI_Win_free(&window);
}

static long deregistrations(void) {
    long count = -1;
    FILE *sum = popen("model-fabric counts | awk '$1 == \"node0\" && $3 == \"deregistrations\" { n += $4 } END { print n }'", "r");
    EQUAL(fscanf(sum, "%ld", &count), 1);
    pclose(sum);
    return count;
}

int main(int argc, char **argv) {
    /* Blocks share pages with their neighbours. */
    int count = atoi(argv[1]), words = atoi(argv[2]) * 256 + 3, passes = atoi(argv[3]);
    const char *mode = argc > 4 ? argv[4] : "";
    start();
    int *out = rank < 2 ? blank(count * words) : NULL, *in = rank < 2 ? blank(count * words) : NULL;
    EACH(pass, passes) {
        int is_renewed = !strcmp(mode, "renew");
        if (is_renewed) MPI_Alloc_mem(sizeof(int) * count * words, MPI_INFO_NULL, &out), MPI_Alloc_mem(sizeof(int) * count * words, MPI_INFO_NULL, &in);
        if (rank < 2) exchange(out, in, count, words, pass);
        if (is_renewed) MPI_Free_mem(in), MPI_Free_mem(out);
        if (pass == 0) print_counts("first");
        if (pass == 0 && !strcmp(mode, "window")) use_a_window();
    }
    print_counts("last");
    if (!strcmp(mode, "crowd"))
        for (int other = 2; other < size; other++) {
            if (rank == 0) MPI_Ssend(NULL, 0, MPI_INT, other, 0, WORLD);
            if (rank == other) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        }
    if (!strcmp(mode, "free")) {
        MPI_Barrier(WORLD);
        /* Until nothing is left that would make the library poll. */
        sleep(1);
        long before = deregistrations();
        free(out), free(in);
        for (int tries = 0; rank == 0 && deregistrations() == before; tries++, usleep(50000)) CHECK(tries < 200);
    }
    return finish();
}
