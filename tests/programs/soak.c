/* Checked traffic for experiments with links. `soak SECONDS` passes short, long and strided messages
 * round a ring and reduces over all ranks, until the time is up. It forks while transfers are under way.
 * It stops early once a file named by a second argument exists. Its longest wait for one message is the stall.
 * With a third argument, from the second round on it leaves MPI for that many seconds during each exchange. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_WORDS = 1 << 18 };

static const struct {
    int words, stride;
} shapes[] = {{2, 1}, {1024, 1}, {6000, 1}, {20000, 2}, {MOST_WORDS, 1}};

static unsigned out[MOST_WORDS], in[MOST_WORDS];
static int rank, size, seconds_away;
static double stall;

static void note_wait(double since) {
    double waited = MPI_Wtime() - since;
    if (waited > stall) stall = waited;
}

static unsigned word(int from, long round, int index) { return (from + 1) * 2654435761u + round * 40503u + index; }

static void require(int holds, const char *what, long round) {
    if (holds) return;
    fprintf(stderr, "rank %d, round %ld: %s\n", rank, round, what);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static void exchange(long round, int words, int stride) {
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    MPI_Datatype layout;
    MPI_Type_vector(words, 1, stride, MPI_UNSIGNED, &layout);
    MPI_Type_commit(&layout);
    for (int i = 0; i < words; i++) out[i * stride] = word(rank, round, words + i);
    MPI_Request requests[2];
    MPI_Irecv(in, 1, layout, left, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out, 1, layout, right, 0, MPI_COMM_WORLD, &requests[1]);
    if (round % 16 == 1) {
        int status = -1;
        pid_t child = fork();
        if (child == 0) _exit(0);
        require(child > 0 && waitpid(child, &status, 0) == child && status == 0, "a child failed", round);
    }
    if (seconds_away && round > 0) sleep(seconds_away);
    double since = MPI_Wtime();
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    note_wait(since);
    MPI_Type_free(&layout);
    for (int i = 0; i < words; i++) require(in[i * stride] == word(left, round, words + i), "a damaged message", round);
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 4) return fputs("usage: soak SECONDS [STOP_FILE [SECONDS_AWAY]]\n", stderr), 2;
    if (argc == 4) seconds_away = atoi(argv[3]);
    setvbuf(stdout, NULL, _IOLBF, 0);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double start = MPI_Wtime(), longest;
    long round = 0;
    for (long ranks_out_of_time = 0; round < 2 || !ranks_out_of_time; round++) {
        for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) exchange(round, shapes[i].words, shapes[i].stride);
        int told_to_stop = argc > 2 && rank == 0 && access(argv[2], F_OK) == 0;
        double since = MPI_Wtime();
        long mine[2] = {round, told_to_stop || since - start > atof(argv[1])}, sums[2];
        MPI_Allreduce(mine, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        require(sums[0] == round * size, "a wrong sum", round);
        ranks_out_of_time = sums[1];
        note_wait(since);
        if (rank == 0 && round == 0) puts("connected");
    }
    MPI_Reduce(&stall, &longest, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("checked %ld rounds; the longest stall was %.2f s\n", round, longest);
    return MPI_Finalize();
}
