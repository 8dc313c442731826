/* The variables whose addresses stand for MPI_IN_PLACE and its kin in Fortran.
 *
 * A program defines them too, as common blocks, and the loader makes every use mean the first definition.
 * A symbol depends on the compiler and its options, so each sentinel has several. The standard ABI borrows
 * Open MPI's names. */
#ifndef SENTINELS_H
#define SENTINELS_H

/* Each of these calls `each` with a symbol and `number`, for every spelling. The usual one comes first. */
#define COMMON_BLOCK(each, lower, UPPER, number) \
    each(lower##_, number) each(lower##__, number) each(lower, number) each(UPPER, number)
#define OPEN_MPI_BLOCK(each, lower, UPPER, number) COMMON_BLOCK(each, mpi_fortran_##lower, MPI_FORTRAN_##UPPER, number)
/* A variable of MPICH's mpi_f08, as gfortran, Intel's compilers and flang name it. */
#define LINK_CONSTANT(each, name, number)                 \
    each(__mpi_f08_link_constants_MOD_mpi_##name, number) \
    each(mpi_f08_link_constants_mp_mpi_##name##_, number) \
    each(_QMmpi_f08_link_constantsEmpi_##name, number)

/* Every symbol, with its size in the peer's library. */
#define OPEN_MPI_SENTINELS(each, status_bytes)                       \
    OPEN_MPI_BLOCK(each, bottom, BOTTOM, 4)                          \
    OPEN_MPI_BLOCK(each, in_place, IN_PLACE, 4)                      \
    OPEN_MPI_BLOCK(each, buffer_automatic, BUFFER_AUTOMATIC, 4)      \
    OPEN_MPI_BLOCK(each, argv_null, ARGV_NULL, 1)                    \
    OPEN_MPI_BLOCK(each, argvs_null, ARGVS_NULL, 1)                  \
    OPEN_MPI_BLOCK(each, errcodes_ignore, ERRCODES_IGNORE, 4)        \
    OPEN_MPI_BLOCK(each, unweighted, UNWEIGHTED, 4)                  \
    OPEN_MPI_BLOCK(each, weights_empty, WEIGHTS_EMPTY, 4)            \
    OPEN_MPI_BLOCK(each, status_ignore, STATUS_IGNORE, status_bytes) \
    OPEN_MPI_BLOCK(each, statuses_ignore, STATUSES_IGNORE, status_bytes)

/* MPICH has one set for mpif.h and `use mpi`, and another for mpi_f08. */
#define MPICH_SENTINELS(each)                                                                     \
    COMMON_BLOCK(each, mpipriv1, MPIPRIV1, 28) COMMON_BLOCK(each, mpipriv2, MPIPRIV2, 24)         \
    COMMON_BLOCK(each, mpiprivc, MPIPRIVC, 2) COMMON_BLOCK(each, mpifcmb5, MPIFCMB5, 4)           \
    COMMON_BLOCK(each, mpifcmb9, MPIFCMB9, 4) COMMON_BLOCK(each, mpifcmba, MPIFCMBA, 4)           \
    each(MPIR_F08_MPI_BOTTOM, 4) each(MPIR_F08_MPI_IN_PLACE, 4)                                   \
    each(MPIR_F08_MPI_STATUS_IGNORE_OBJ, 20) each(MPIR_F08_MPI_STATUSES_IGNORE_OBJ, 20)           \
    LINK_CONSTANT(each, argv_null, 1) LINK_CONSTANT(each, argvs_null, 1)                          \
    LINK_CONSTANT(each, unweighted, 4) LINK_CONSTANT(each, weights_empty, 4)                      \
    LINK_CONSTANT(each, errcodes_ignore, 4) LINK_CONSTANT(each, buffer_automatic, 4)

#define DECLARE_SENTINEL(symbol, bytes) extern char symbol[bytes];
/* The linker warns of a definition that is less aligned than a common block. */
#define DEFINE_SENTINEL(symbol, bytes) __attribute__((aligned(32))) char symbol[bytes] = {0};

/* After mpi.h: the symbols that each sentinel may lie in, with its offset there. */
#ifdef MPICH
#define SENTINELS MPICH_SENTINELS
#define SENTINEL_BOTTOM(at) COMMON_BLOCK(at, mpipriv1, MPIPRIV1, 0) at(MPIR_F08_MPI_BOTTOM, 0)
#define SENTINEL_IN_PLACE(at) COMMON_BLOCK(at, mpipriv1, MPIPRIV1, 4) at(MPIR_F08_MPI_IN_PLACE, 0)
#define SENTINEL_STATUS_IGNORE(at) COMMON_BLOCK(at, mpipriv1, MPIPRIV1, 8) at(MPIR_F08_MPI_STATUS_IGNORE_OBJ, 0)
#define SENTINEL_STATUSES_IGNORE(at) COMMON_BLOCK(at, mpipriv2, MPIPRIV2, 0) at(MPIR_F08_MPI_STATUSES_IGNORE_OBJ, 0)
#define SENTINEL_ERRCODES_IGNORE(at) COMMON_BLOCK(at, mpipriv2, MPIPRIV2, 20) LINK_CONSTANT(at, errcodes_ignore, 0)
#define SENTINEL_ARGVS_NULL(at) COMMON_BLOCK(at, mpiprivc, MPIPRIVC, 0) LINK_CONSTANT(at, argvs_null, 0)
#define SENTINEL_ARGV_NULL(at) COMMON_BLOCK(at, mpiprivc, MPIPRIVC, 1) LINK_CONSTANT(at, argv_null, 0)
#define SENTINEL_UNWEIGHTED(at) COMMON_BLOCK(at, mpifcmb5, MPIFCMB5, 0) LINK_CONSTANT(at, unweighted, 0)
#define SENTINEL_WEIGHTS_EMPTY(at) COMMON_BLOCK(at, mpifcmb9, MPIFCMB9, 0) LINK_CONSTANT(at, weights_empty, 0)
#define SENTINEL_BUFFER_AUTOMATIC(at) COMMON_BLOCK(at, mpifcmba, MPIFCMBA, 0) LINK_CONSTANT(at, buffer_automatic, 0)
#define F08_BUFFER_AUTOMATIC __mpi_f08_link_constants_MOD_mpi_buffer_automatic
#else
#define SENTINELS(each) OPEN_MPI_SENTINELS(each, sizeof(MPI_Status))
#define SENTINEL_BOTTOM(at) OPEN_MPI_BLOCK(at, bottom, BOTTOM, 0)
#define SENTINEL_IN_PLACE(at) OPEN_MPI_BLOCK(at, in_place, IN_PLACE, 0)
#define SENTINEL_STATUS_IGNORE(at) OPEN_MPI_BLOCK(at, status_ignore, STATUS_IGNORE, 0)
#define SENTINEL_STATUSES_IGNORE(at) OPEN_MPI_BLOCK(at, statuses_ignore, STATUSES_IGNORE, 0)
#define SENTINEL_ERRCODES_IGNORE(at) OPEN_MPI_BLOCK(at, errcodes_ignore, ERRCODES_IGNORE, 0)
#define SENTINEL_ARGVS_NULL(at) OPEN_MPI_BLOCK(at, argvs_null, ARGVS_NULL, 0)
#define SENTINEL_ARGV_NULL(at) OPEN_MPI_BLOCK(at, argv_null, ARGV_NULL, 0)
#define SENTINEL_UNWEIGHTED(at) OPEN_MPI_BLOCK(at, unweighted, UNWEIGHTED, 0)
#define SENTINEL_WEIGHTS_EMPTY(at) OPEN_MPI_BLOCK(at, weights_empty, WEIGHTS_EMPTY, 0)
#define SENTINEL_BUFFER_AUTOMATIC(at) OPEN_MPI_BLOCK(at, buffer_automatic, BUFFER_AUTOMATIC, 0)
#define F08_BUFFER_AUTOMATIC mpi_fortran_buffer_automatic_
#endif

#endif
