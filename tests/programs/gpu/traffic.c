/* `traffic DRIVER ROUNDS [STOP_FILE]` passes checked messages of 4 MiB round a ring of GPUs, until that many rounds
 * have gone or the file exists. With the file it also sends strided ones, puts and reduces.
 * On a test driver, rank 0 then prints that driver's counts. */
#include <unistd.h>

#include "gpu.h"

#ifndef SHRINK
#define SHRINK 1
#endif

enum { LONG = (1 << 20) / SHRINK, SHORT = 50000 / SHRINK };

static void fill(int *values, int round) {
    int *next = filled(LONG, rank, round);
    copy(values, next, LONG);
    free(next);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    start_with_gpu(argv, MPI_THREAD_SINGLE);
    int *out = gpu_blank(LONG), *into = gpu_blank(LONG), *part = gpu_blank(SHORT), stops = 0;
    MPI_Datatype even_ones = rows(SHORT, 1, 2);
    MPI_Win window;
    MPI_Win_create(part, SHORT * sizeof(int), sizeof(int), MPI_INFO_NULL, WORLD, &window);
    for (int round = 0; round < atoi(argv[2]) && !stops; round++) {
        fill(out, round);
        MPI_Sendrecv(out, LONG, MPI_INT, right, 0, into, LONG, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        ARRIVED(into, LONG, left, round);
        if (argc < 4) continue;
        MPI_Sendrecv(out, 1, even_ones, right, 0, into, SHORT, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        EXPECT(into, SHORT, pattern(left, round, 2 * at));
        MPI_Win_fence(0, window);
        MPI_Put(out, SHORT, MPI_INT, right, 0, SHORT, MPI_INT, window);
        MPI_Win_fence(0, window);
        ARRIVED(part, SHORT, left, round);
        MPI_Allreduce(out, into, SHORT, MPI_INT, MPI_MAX, WORLD);
        EXPECT(into, SHORT, pattern(size - 1, round, at));
        stops = access(argv[3], F_OK) == 0;
        MPI_Bcast(&stops, 1, MPI_INT, 0, WORLD);
        if (rank == 0) puts("checked a round");
    }
    MPI_Win_free(&window);
    if (rank == 0 && counts)
        printf("staged %ld\ncopies %ld\nstreams %ld\nopens %ld\n", counts->staged_bytes, counts->copies,
               counts->most_busy_streams, counts->opens);
    return finish();
}
