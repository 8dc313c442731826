/* What only binaries built for Open MPI use: its Fortran integers, and the names that MPI 3 removed. */
#define _GNU_SOURCE
#define OMPI_OMIT_MPI1_COMPAT_DECLS 0
#include <dlfcn.h>

#include "check.h"

/* The library still exports these, though Debian's header no longer names them. */
extern struct ompi_predefined_datatype_t ompi_mpi_lb, ompi_mpi_ub;
#define MPI_LB ((MPI_Datatype)&ompi_mpi_lb)
#define MPI_UB ((MPI_Datatype)&ompi_mpi_ub)

static void fortran_integers_are_open_mpis(void) {
    CHECK(MPI_Comm_f2c(0) == WORLD && MPI_Comm_f2c(1) == MPI_COMM_SELF && MPI_Comm_f2c(2) == MPI_COMM_NULL);
    CHECK(MPI_Type_c2f(MPI_INTEGER) == 7 && MPI_Type_c2f(MPI_DOUBLE_PRECISION) == 17 && MPI_Op_c2f(MPI_SUM) == 3);
}

static void markers_set_the_bounds_of_a_struct(void) {
    MPI_Datatype marked, strided, listed;
    MPI_Aint lower, upper, extent;
    MPI_Type_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){-4, 0, 12}, (MPI_Datatype[]){MPI_LB, MPI_INT, MPI_UB}, &marked);
    MPI_Type_hvector(2, 1, 32, marked, &strided);
    MPI_Type_hindexed(1, (int[]){1}, (MPI_Aint[]){8}, strided, &listed);
    MPI_Type_lb(listed, &lower);
    MPI_Type_ub(listed, &upper);
    MPI_Type_extent(listed, &extent);
    CHECK(lower == 4 && upper == 52 && extent == 48);
    MPI_Address(&extent, &lower);
    CHECK(lower == (MPI_Aint)&extent);
    MPI_Type_free(&marked), MPI_Type_free(&strided), MPI_Type_free(&listed);
}

static int heard;

static void hear(MPI_Comm *comm, int *code, ...) { heard = *comm == WORLD ? class_of(*code) : -1; }

/* These programs never set a handler on MPI_COMM_SELF. */
static void the_world_hears_of_errors_that_have_no_communicator(void) {
    MPI_Errhandler handler, got;
    int bytes;
    MPI_Errhandler_create(hear, &handler);
    MPI_Errhandler_set(WORLD, handler);
    MPI_Errhandler_get(WORLD, &got);
    CHECK(got == handler);
    FAILS(MPI_Type_size(MPI_DATATYPE_NULL, &bytes), MPI_ERR_TYPE);
    EQUAL(heard, MPI_ERR_TYPE);
    MPI_Errhandler_free(&got), MPI_Errhandler_free(&handler);
}

/* mpi4py asks this to tell the ABIs apart. Open MPI itself does not have it. */
static void the_library_does_not_claim_the_standard_abi(void) {
    int major = 0, minor = 0;
    int (*query)(int *, int *) = (int (*)(int *, int *))dlsym(RTLD_DEFAULT, "MPI_Abi_get_version");
    CHECK(query && query(&major, &minor) == MPI_SUCCESS && major == -1 && minor == -1);
}

static void completing_several_requests_marks_each_as_a_success(void) {
    int got, done, index;
    EACH(some, 2) {
        MPI_Request request;
        MPI_Status status = {.MPI_ERROR = 77};
        MPI_Irecv(&got, 1, MPI_INT, left, 0, WORLD, &request);
        MPI_Send(&rank, 1, MPI_INT, right, 0, WORLD);
        if (some) MPI_Waitsome(1, &request, &done, &index, &status);
        else MPI_Waitall(1, &request, &status);
        EQUAL(status.MPI_ERROR, MPI_SUCCESS);
    }
}

static void open_mpis_own_name_for_a_host_splits_by_host(void) {
    int likeness;
    MPI_Comm host;
    MPI_Comm_split_type(WORLD, OMPI_COMM_TYPE_HOST, 0, MPI_INFO_NULL, &host);
    MPI_Comm_compare(WORLD, host, &likeness);
    EQUAL(likeness, MPI_CONGRUENT);
    MPI_Comm_free(&host);
}

int main(void) {
    the_library_does_not_claim_the_standard_abi();
    start();
    fortran_integers_are_open_mpis();
    markers_set_the_bounds_of_a_struct();
    completing_several_requests_marks_each_as_a_success();
    open_mpis_own_name_for_a_host_splits_by_host();
    the_world_hears_of_errors_that_have_no_communicator();
    return finish();
}
