/* The part of Fortran that the peers keep in their C library, where programs expect to find it: the
 * sentinels, C's view of them, and the predefined callbacks. The link script gives the functions their names. */

#include <mpi.h>

#include "sentinels.h"

SENTINELS(DEFINE_SENTINEL)

#define FIRST_OF(first, ...) first
#define ADDRESS(symbol, offset) (void *)(symbol + offset),
#define EXPANDED(macro, ...) macro(__VA_ARGS__)
#define USUAL(name) EXPANDED(FIRST_OF, SENTINEL_##name(ADDRESS))

MPI_Fint *MPI_F_STATUS_IGNORE = USUAL(STATUS_IGNORE);
MPI_Fint *MPI_F_STATUSES_IGNORE = USUAL(STATUSES_IGNORE);

#ifdef MPICH
MPI_F08_status *MPI_F08_STATUS_IGNORE = (void *)MPIR_F08_MPI_STATUS_IGNORE_OBJ;
MPI_F08_status *MPI_F08_STATUSES_IGNORE = (void *)MPIR_F08_MPI_STATUSES_IGNORE_OBJ;

/* Tools that wrap Fortran's calls learn the sentinels from these. MPICH fills them in when asked to. */
void *MPI_F_ARGV_NULL = USUAL(ARGV_NULL), *MPI_F_ARGVS_NULL = USUAL(ARGVS_NULL);
void *MPI_F_ERRCODES_IGNORE = USUAL(ERRCODES_IGNORE), *MPIR_F_MPI_BUFFER_AUTOMATIC = USUAL(BUFFER_AUTOMATIC);
void *MPIR_F_MPI_BOTTOM = USUAL(BOTTOM), *MPIR_F_MPI_IN_PLACE = USUAL(IN_PLACE);
void *MPIR_F_MPI_UNWEIGHTED = USUAL(UNWEIGHTED), *MPIR_F_MPI_WEIGHTS_EMPTY = USUAL(WEIGHTS_EMPTY);
int MPIR_F_NeedInit = 0;
void mpirinitf_(void) {}
#else
MPI_F08_status *MPI_F08_STATUS_IGNORE = USUAL(STATUS_IGNORE);
MPI_F08_status *MPI_F08_STATUSES_IGNORE = USUAL(STATUSES_IGNORE);
#endif

#define UNUSED __attribute__((unused))
#define OBJECT_AND_KEY UNUSED void *object, UNUSED void *key

void hawser_fortran_null_copy_fn(OBJECT_AND_KEY, UNUSED void *extra_state, UNUSED void *value, UNUSED void *copy,
                                 int *keep, int *ierror) {
    *keep = 0;
    *ierror = MPI_SUCCESS;
}

void hawser_fortran_dup_fn(OBJECT_AND_KEY, UNUSED void *extra_state, MPI_Aint *value, MPI_Aint *copy, int *keep,
                           int *ierror) {
    *copy = *value;
    *keep = 1;
    *ierror = MPI_SUCCESS;
}

/* MPI-1's attributes are default integers. */
void hawser_fortran77_dup_fn(OBJECT_AND_KEY, UNUSED void *extra_state, int *value, int *copy, int *keep,
                             int *ierror) {
    *copy = *value;
    *keep = 1;
    *ierror = MPI_SUCCESS;
}

void hawser_fortran_null_delete_fn(OBJECT_AND_KEY, UNUSED void *value, UNUSED void *extra_state, int *ierror) {
    *ierror = MPI_SUCCESS;
}

/* MPI_REGISTER_DATAREP knows this by its address. It converts nothing, so calling it is an error. */
void hawser_fortran_conversion_fn_null(UNUSED void *buffer, UNUSED void *datatype, UNUSED void *count,
                                       UNUSED void *file_buffer, UNUSED void *position, UNUSED void *extra_state,
                                       int *ierror) {
    *ierror = MPI_ERR_CONVERSION;
}

/* The `use mpi` of early releases of Open MPI calls its four functions as subroutines. */

void hawser_fortran_wtime_f90(double *seconds) { *seconds = PMPI_Wtime(); }
void hawser_fortran_wtick_f90(double *seconds) { *seconds = PMPI_Wtick(); }
void hawser_fortran_aint_add_f90(MPI_Aint *base, MPI_Aint *step, MPI_Aint *sum) { *sum = PMPI_Aint_add(*base, *step); }
void hawser_fortran_aint_diff_f90(MPI_Aint *to, MPI_Aint *from, MPI_Aint *step) { *step = PMPI_Aint_diff(*to, *from); }
