/* `short DRIVER` passes short messages between the GPUs of two ranks, and prints how many copies the driver made for
 * them. Then both ranks send before they receive. */
#include "gpu.h"

int main(int argc, char **argv) {
    (void)argc;
    start_with_gpu(argv, MPI_THREAD_SINGLE);
    MPI_Barrier(WORLD);
    long copies = 0;
    for (int count = 1; count <= 4096; count *= 4) {
        int *out = gpu_filled(count, rank, 0), *into = gpu_blank(count);
        long before = counts->copies;
        MPI_Request request;
        MPI_Irecv(into, count, MPI_INT, left, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        MPI_Ssend(out, count, MPI_INT, right, 0, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Irecv(into, count, MPI_INT, left, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        MPI_Send(out, count, MPI_INT, right, 0, WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        copies += counts->copies - before;
        ARRIVED(into, count, left, 0);
        into = gpu_blank(count);
        MPI_Send(out, count, MPI_INT, right, 0, WORLD);
        MPI_Recv(into, count, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        ARRIVED(into, count, left, 0);
    }
    if (rank == 0) printf("copies %ld\n", copies);
    return finish();
}
