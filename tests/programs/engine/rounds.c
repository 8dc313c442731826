/* All-to-all exchanges with pauses in which connections fall idle. Each rank then waits up to 10 s for its
 * connections to other ranks to be no more than HAWSER_CONNECTIONS, and prints how many there are. */
#include <assert.h>
#include <mpi.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_RANKS = 8, LONG = 20000 };
static int out[MOST_RANKS * LONG], in[MOST_RANKS * LONG];

/* Soft-RoCE maps each queue: a port's completions, its receives, and the sends of each connection. */
static int queue_pairs(void) {
    int queues = 0;
    char line[512];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) queues += strstr(line, "/dev/infiniband/") != NULL;
    fclose(maps);
    return queues ? queues - 2 : 0;
}

static int connections(void) {
    int count = queue_pairs();
    for (int fd = 3; fd < 200; fd++) {
        struct sockaddr_in6 peer;
        socklen_t length = sizeof peer;
        count += getpeername(fd, (struct sockaddr *)&peer, &length) == 0 &&
                 (peer.sin6_family == AF_INET || peer.sin6_family == AF_INET6);
    }
    return count;
}

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int round = 0; round < 6; round++) {
        int words = round % 2 ? LONG : 3;
        usleep(round * 70000);
        for (int i = 0; i < size * words; i++) out[i] = round + rank * 100 + i % words;
        MPI_Alltoall(out, words, MPI_INT, in, words, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < size * words; i++) assert(in[i] == round + i / words * 100 + i % words);
    }
    int count;
    for (int tries = 0; (count = connections()) > atoi(getenv("HAWSER_CONNECTIONS")) && tries < 200; tries++) usleep(50000);
    printf("%d\n", count);
    return MPI_Finalize();
}
