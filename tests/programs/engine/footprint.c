/* What MPI takes from a rank that talks to all others, and writes a file in the background. Then rank 0 waits for the
 * others, which rest for as many seconds as the argument says. It prints the most that any rank has had of threads
 * while it connected, of malloc's arenas, and of MiB of address space beyond what it had at the start. */
#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include "mpi/check.h"

static int status_of(const char *format) {
    int value = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, format, &value);
    fclose(status);
    return value;
}

static int arenas(void) {
    char *text;
    size_t length;
    int count = 0;
    FILE *report = open_memstream(&text, &length);
    malloc_info(0, report);
    fclose(report);
    for (char *next = text; (next = strstr(next + 1, "<heap nr="));) count++;
    return count;
}

int main(int argc, char **argv) {
    int before = status_of("VmSize: %d"), most[3] = {0};
    start();
    MPI_Request *requests = malloc(2 * size * sizeof *requests);
    int *in = blank(size), *out = blank(size);
    EACH(peer, size) {
        out[peer] = pattern(rank, peer, 0);
        MPI_Irecv(in + peer, 1, MPI_INT, peer, 0, WORLD, requests + peer);
        MPI_Isend(out + peer, 1, MPI_INT, peer, 0, WORLD, requests + size + peer);
    }
    for (int done = 0; !done; usleep(20000)) {
        int threads = status_of("Threads: %d");
        if (threads > most[0]) most[0] = threads;
        MPI_Testall(2 * size, requests, &done, MPI_STATUSES_IGNORE);
    }
    EACH(peer, size) EQUAL(in[peer], pattern(peer, rank, 0));

    MPI_File file;
    EQUAL(MPI_File_open(MPI_COMM_SELF, "/dev/null", MPI_MODE_WRONLY, MPI_INFO_NULL, &file), MPI_SUCCESS);
    MPI_File_iwrite(file, out, size, MPI_INT, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    if (rank > 0) sleep(atoi(argv[1]));
    MPI_Barrier(WORLD);

    most[1] = arenas();
    most[2] = (status_of("VmSize: %d") - before) >> 10;
    MPI_Allreduce(MPI_IN_PLACE, most, 3, MPI_INT, MPI_MAX, WORLD);
    if (rank == 0) printf("%d %d %d\n", most[0], most[1], most[2]);
    return MPI_Finalize();
}
