/* A large host's ranks exchange 1 KiB with all others many times, and then eager and long messages with a few
 * neighbours. Rank 0 prints by how many KiB the mean rank has grown after each: proportional set size and page tables. */
#include "mpi/check.h"

enum { SHORT = 256, LONG = 20000, ROUNDS = 40 };

static long field(const char *file, const char *format) {
    long value = 0;
    char line[256];
    FILE *lines = fopen(file, "r");
    while (fgets(line, sizeof line, lines)) sscanf(line, format, &value);
    fclose(lines);
    return value;
}

static long mean_kib(void) {
    MPI_Barrier(WORLD);
    long kib = field("/proc/self/smaps_rollup", "Pss: %ld") + field("/proc/self/status", "VmPTE: %ld");
    MPI_Allreduce(MPI_IN_PLACE, &kib, 1, MPI_LONG, MPI_SUM, WORLD);
    return kib / size;
}

/* Sends to the next `peers` ranks, and receives from as many before. */
static void exchange(int peers, int count, int round, int *in, int *out, MPI_Request *requests) {
    EACH(step, peers) {
        int to = (rank + 1 + step) % size, from = (rank + size - 1 - step) % size;
        out[step * count] = out[(step + 1) * count - 1] = pattern(rank, to, round);
        MPI_Irecv(in + step * count, count, MPI_INT, from, 0, WORLD, requests + step);
        MPI_Isend(out + step * count, count, MPI_INT, to, 0, WORLD, requests + peers + step);
    }
    MPI_Waitall(2 * peers, requests, MPI_STATUSES_IGNORE);
    EACH(step, peers) {
        int expected = pattern((rank + size - 1 - step) % size, rank, round);
        EQUAL(in[step * count], expected);
        EQUAL(in[(step + 1) * count - 1], expected);
    }
}

int main(void) {
    start();
    int *in = blank(size * SHORT + 4 * LONG), *out = blank(size * SHORT + 4 * LONG);
    MPI_Request *requests = malloc(2 * size * sizeof *requests);
    long before = mean_kib();
    EACH(round, ROUNDS) exchange(size - 1, SHORT, round, in, out, requests);
    long after_all = mean_kib();
    EACH(round, ROUNDS) exchange(4, round % 2 ? LONG : 4096, round, in, out, requests);
    long after_few = mean_kib();
    if (rank == 0) printf("%ld %ld\n", after_all - before, after_few - before);
    return MPI_Finalize();
}
