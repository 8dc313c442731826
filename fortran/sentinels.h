/* The variables whose addresses stand for MPI_IN_PLACE and its kin in Fortran.
 *
 * A program defines them too, as common blocks, and the loader makes every use mean the first definition.
 * Each list gives a symbol and its size in the peer's library. The standard ABI borrows Open MPI's names. */
#ifndef SENTINELS_H
#define SENTINELS_H

#define OPEN_MPI_SENTINELS(each, status_bytes)                                                                   \
    each(mpi_fortran_bottom_, 4) each(mpi_fortran_in_place_, 4) each(mpi_fortran_buffer_automatic_, 4)           \
    each(mpi_fortran_argv_null_, 1) each(mpi_fortran_argvs_null_, 1) each(mpi_fortran_errcodes_ignore_, 4)       \
    each(mpi_fortran_unweighted_, 4) each(mpi_fortran_weights_empty_, 4)                                         \
    each(mpi_fortran_status_ignore_, status_bytes) each(mpi_fortran_statuses_ignore_, status_bytes)

/* MPICH has one set for mpif.h and `use mpi`, and another for mpi_f08. */
#define LINK_CONSTANT(name) __mpi_f08_link_constants_MOD_mpi_##name
#define MPICH_SENTINELS(each)                                                                                    \
    each(mpipriv1_, 28) each(mpipriv2_, 24) each(mpiprivc_, 2)                                                   \
    each(mpifcmb5_, 4) each(mpifcmb9_, 4) each(mpifcmba_, 4)                                                     \
    each(MPIR_F08_MPI_BOTTOM, 4) each(MPIR_F08_MPI_IN_PLACE, 4) each(LINK_CONSTANT(buffer_automatic), 4)         \
    each(LINK_CONSTANT(argv_null), 1) each(LINK_CONSTANT(argvs_null), 1) each(LINK_CONSTANT(errcodes_ignore), 4) \
    each(LINK_CONSTANT(unweighted), 4) each(LINK_CONSTANT(weights_empty), 4)                                     \
    each(MPIR_F08_MPI_STATUS_IGNORE_OBJ, 20) each(MPIR_F08_MPI_STATUSES_IGNORE_OBJ, 20)

#define DECLARE_SENTINEL(symbol, bytes) extern char symbol[bytes];
/* The linker warns of a definition that is less aligned than a common block. */
#define DEFINE_SENTINEL(symbol, bytes) __attribute__((aligned(32))) char symbol[bytes] = {0};

/* After mpi.h, each sentinel has its address in mpif.h and its address in mpi_f08. */
#ifdef MPICH
#define SENTINELS MPICH_SENTINELS
#define SENTINEL_BOTTOM(both) both(mpipriv1_, MPIR_F08_MPI_BOTTOM)
#define SENTINEL_IN_PLACE(both) both(mpipriv1_ + 4, MPIR_F08_MPI_IN_PLACE)
#define SENTINEL_STATUS_IGNORE(both) both(mpipriv1_ + 8, MPIR_F08_MPI_STATUS_IGNORE_OBJ)
#define SENTINEL_STATUSES_IGNORE(both) both(mpipriv2_, MPIR_F08_MPI_STATUSES_IGNORE_OBJ)
#define SENTINEL_ERRCODES_IGNORE(both) both(mpipriv2_ + 20, LINK_CONSTANT(errcodes_ignore))
#define SENTINEL_ARGVS_NULL(both) both(mpiprivc_, LINK_CONSTANT(argvs_null))
#define SENTINEL_ARGV_NULL(both) both(mpiprivc_ + 1, LINK_CONSTANT(argv_null))
#define SENTINEL_UNWEIGHTED(both) both(mpifcmb5_, LINK_CONSTANT(unweighted))
#define SENTINEL_WEIGHTS_EMPTY(both) both(mpifcmb9_, LINK_CONSTANT(weights_empty))
#define SENTINEL_BUFFER_AUTOMATIC(both) both(mpifcmba_, LINK_CONSTANT(buffer_automatic))
#else
#define SENTINELS(each) OPEN_MPI_SENTINELS(each, sizeof(MPI_Status))
#define TWICE(both, name) both(mpi_fortran_##name##_, mpi_fortran_##name##_)
#define SENTINEL_BOTTOM(both) TWICE(both, bottom)
#define SENTINEL_IN_PLACE(both) TWICE(both, in_place)
#define SENTINEL_STATUS_IGNORE(both) TWICE(both, status_ignore)
#define SENTINEL_STATUSES_IGNORE(both) TWICE(both, statuses_ignore)
#define SENTINEL_ERRCODES_IGNORE(both) TWICE(both, errcodes_ignore)
#define SENTINEL_ARGVS_NULL(both) TWICE(both, argvs_null)
#define SENTINEL_ARGV_NULL(both) TWICE(both, argv_null)
#define SENTINEL_UNWEIGHTED(both) TWICE(both, unweighted)
#define SENTINEL_WEIGHTS_EMPTY(both) TWICE(both, weights_empty)
#define SENTINEL_BUFFER_AUTOMATIC(both) TWICE(both, buffer_automatic)
#endif

#endif
