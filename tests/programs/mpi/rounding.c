/* Reductions round as their caller does, also while that is outside MPI and another thread does the work. */
#include "check.h"
#include <fenv.h>
#include <float.h>
#include <unistd.h>

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    EACH(i, *count) ((double *)inout)[i] += ((double *)in)[i];
}

static void reduce_upwards(int count, MPI_Op op, int persistent) {
    double *in = malloc(count * sizeof *in), *out = malloc(count * sizeof *out);
    MPI_Request request;
    EACH(i, count) in[i] = rank ? 1e-20 : 1;
    if (persistent) MPI_Allreduce_init(in, out, count, MPI_DOUBLE, op, WORLD, MPI_INFO_NULL, &request);
    if (rank == 0) usleep(20000);
    fesetround(FE_UPWARD);
    persistent ? MPI_Start(&request) : MPI_Iallreduce(in, out, count, MPI_DOUBLE, op, WORLD, &request);
    fesetround(FE_TONEAREST);
    if (rank == 1) usleep(100000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(fegetround(), FE_TONEAREST);
    EACH(i, count) CHECK(out[i] == 1 + DBL_EPSILON);
    if (persistent) MPI_Request_free(&request);
}

static void accumulate_upwards(void) {
    long double cell = 1, tiny = 1e-40L;
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    if (rank == 0) fesetround(FE_UPWARD), MPI_Accumulate(&tiny, 1, MPI_LONG_DOUBLE, 1, 0, 1, MPI_LONG_DOUBLE, MPI_SUM, window);
    fesetround(FE_TONEAREST);
    MPI_Win_fence(0, window);
    CHECK(cell == 1 + rank * LDBL_EPSILON);
    MPI_Win_free(&window);
}

int main(void) {
    MPI_Op own;
    start();
    MPI_Op_create(add, 1, &own);
    EACH(persistent, 2) {
        RUN(reduce_upwards(4, MPI_SUM, persistent));
        RUN(reduce_upwards(100000, MPI_SUM, persistent));
        RUN(reduce_upwards(4, own, persistent));
    }
    RUN(accumulate_upwards());
    return finish();
}
