/* `all_pairs BYTES`: every rank sends a checked block to every other, by MPI_Alltoall and then with all sends at once. */
#include "mpi/check.h"

int main(int argc, char **argv) {
    start();
    int count = atoi(argv[1]) / sizeof(int), *out = blank(count * size), *in = blank(count * size);
    MPI_Request *requests = calloc(2 * size, sizeof *requests);
    EACH(to, size) EACH(i, count) out[to * count + i] = pattern(rank, to, i);
    MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, WORLD);
    EACH(from, size) HOLDS(in + from * count, count, from, rank);
    memset(in, 0, sizeof(int) * count * size);
    EACH(from, size) MPI_Irecv(in + from * count, count, MPI_INT, from, 0, WORLD, &requests[from]);
    EACH(to, size) MPI_Isend(out + to * count, count, MPI_INT, to, 0, WORLD, &requests[size + to]);
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    EACH(from, size) HOLDS(in + from * count, count, from, rank);
    return finish();
}
