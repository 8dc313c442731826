/* A fixed amount of checked traffic between two ranks, for links that change bytes: many short messages, then
 * medium, strided and long ones, and accumulates. A wrong tag, length or word ends the job with status 3. */
#include <mpi.h>
#include <stdio.h>

enum { MOST_WORDS = 1 << 18, SUMMED_WORDS = 20000, ACCUMULATES = 10 };

static const struct {
    int times, words, stride;
} shapes[] = {{1500, 2, 1}, {30, 3000, 1}, {4, 40000, 2}, {2, MOST_WORDS, 1}};

static unsigned out[MOST_WORDS], in[MOST_WORDS], sums[SUMMED_WORDS];
static int rank;

static unsigned word(int from, int turn, int index) { return (from + 1) * 2654435761u + turn * 40503u + index; }

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static void exchange(int turn, int words, int stride) {
    MPI_Datatype layout;
    MPI_Status status;
    int count;
    MPI_Type_vector(words, 1, stride, MPI_UNSIGNED, &layout);
    MPI_Type_commit(&layout);
    for (int i = 0; i < words; i++) out[i * stride] = word(rank, turn, i);
    MPI_Sendrecv(out, 1, layout, !rank, turn, in, 1, layout, !rank, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, layout, &count);
    require(status.MPI_TAG == turn && count == 1, "a wrong envelope");
    for (int i = 0; i < words; i++) require(in[i * stride] == word(!rank, turn, i), "a wrong word");
    MPI_Type_free(&layout);
}

static void accumulate(void) {
    MPI_Win window;
    MPI_Win_create(sums, sizeof sums, sizeof *sums, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int i = 0; i < SUMMED_WORDS; i++) out[i] = word(rank, 0, i);
    MPI_Win_fence(0, window);
    for (int i = 0; i < ACCUMULATES; i++)
        MPI_Accumulate(out, SUMMED_WORDS, MPI_UNSIGNED, !rank, 0, SUMMED_WORDS, MPI_UNSIGNED, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get(in, SUMMED_WORDS, MPI_UNSIGNED, !rank, 0, SUMMED_WORDS, MPI_UNSIGNED, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < SUMMED_WORDS; i++)
        require(sums[i] == ACCUMULATES * word(!rank, 0, i) && in[i] == ACCUMULATES * out[i], "a wrong sum");
    MPI_Win_free(&window);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int turn = 0;
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++)
        for (int time = 0; time < shapes[i].times; time++) exchange(turn++, shapes[i].words, shapes[i].stride);
    accumulate();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) puts("all is right");
    return MPI_Finalize();
}
