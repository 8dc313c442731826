/* Prints what each way of asking about GPUs says, with no driver in the process. */
#include "mpi/check.h"

#ifndef MPICH
#include <mpi-ext.h>
#endif

static void print_kinds(MPI_Info info) {
    char kinds[256] = "unset";
    int is_set;
    MPI_Info_get(info, "mpi_memory_alloc_kinds", sizeof kinds - 1, kinds, &is_set);
    puts(kinds);
}

int main(void) {
    int support = MPIX_Query_cuda_support();
    start();
    EQUAL(MPIX_Query_cuda_support(), support);
#ifdef MPIX_ROCM_AWARE_SUPPORT
    EQUAL(MPIX_Query_rocm_support(), support);
#endif
#ifdef MPICH
    int kinds[] = {MPIX_GPU_SUPPORT_CUDA, MPIX_GPU_SUPPORT_HIP, MPIX_GPU_SUPPORT_ZE}, answer;
    EQUAL(MPIX_Query_hip_support(), support);
    EQUAL(MPIX_Query_ze_support(), 0);
    EACH(i, 3) EQUAL(MPIX_GPU_query_support(kinds[i], &answer), MPI_SUCCESS), EQUAL(answer, support && i < 2);
    return_errors();
    FAILS(MPIX_GPU_query_support(7, &answer), MPI_ERR_ARG);
#endif
    MPI_Info info;
    MPI_Comm_get_info(WORLD, &info);
    printf("%d\n", support);
    print_kinds(info);
    print_kinds(MPI_INFO_ENV);
    return finish();
}
