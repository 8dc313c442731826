/* Where the peers' extents differ, a program gets those of its own. Each value is what that peer gives. */
#include "check.h"

#ifdef MPICH
#define EITHER(mpich, standard) mpich
#else
#define EITHER(mpich, standard) standard
#endif

static MPI_Aint extent_of(MPI_Datatype type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return extent;
}

/* The target builds the type again, and must arrive at the same layout. */
static void is_laid_out_alike_by_a_target(MPI_Datatype pair) {
    double values[4] = {1, 2, 3, 4}, got;
    char *memory;
    MPI_Win window;
    MPI_Datatype two;
    MPI_Type_contiguous(2, pair, &two);
    MPI_Win_create(memory = calloc(64, 1), 64, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(values, 4, MPI_DOUBLE, right, 0, 1, committed(&two), window);
    MPI_Win_fence(0, window);
    memcpy(&got, memory + extent_of(pair), sizeof got);
    EQUAL(got, 3);
    MPI_Win_free(&window);
}

int main(void) {
    MPI_Datatype pair, type, members[] = {MPI_DOUBLE, MPI_DOUBLE};
    MPI_Aint at[] = {0, 12};
    int ones[] = {1, 1};
    start();
    MPI_Type_create_hvector(2, 1, 12, MPI_DOUBLE, &pair);
    EQUAL(extent_of(pair), EITHER(20, 24));
    MPI_Type_create_hindexed(2, ones, at, MPI_DOUBLE, &type);
    EQUAL(extent_of(type), EITHER(20, 24));
    MPI_Type_create_hindexed_block(2, 1, at, MPI_DOUBLE, &type);
    EQUAL(extent_of(type), EITHER(20, 24));
    MPI_Type_vector(2, 1, 2, pair, &type);
    EQUAL(extent_of(type), EITHER(60, 72));
    MPI_Type_dup(pair, &type);
    EQUAL(extent_of(type), EITHER(20, 24));
    MPI_Type_create_struct(2, ones, at, members, &type);
    EQUAL(extent_of(type), EITHER(20, 24));
    members[0] = MPI_INT;
    MPI_Type_create_struct(2, ones, at, members, &type);
    EQUAL(extent_of(type), 24);
    MPI_Type_create_resized(MPI_DOUBLE, 0, 10, &members[0]);
    MPI_Type_create_struct(2, ones, at, members, &type);
    EQUAL(extent_of(type), EITHER(24, 10));
    is_laid_out_alike_by_a_target(pair);
    return finish();
}
