/* Programs include this to ask which of Open MPI's extensions are there. Hawser has none. */
#ifndef HAWSER_MPI_EXT_H
#define HAWSER_MPI_EXT_H

#include <mpi.h>

/* Messages must lie in host memory. */
#define MPIX_CUDA_AWARE_SUPPORT 0
#define MPIX_ROCM_AWARE_SUPPORT 0
#define MPIX_Query_cuda_support() 0
#define MPIX_Query_rocm_support() 0

#endif
