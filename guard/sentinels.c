/* One definition of Fortran's sentinels for the whole process. Without it, an extension that is loaded after
 * the guard has loaded our libraries locally would keep its own MPI_IN_PLACE, which they would not know. */

#include "../fortran/sentinels.h"

OPEN_MPI_SENTINELS(DEFINE_SENTINEL, 24)
MPICH_SENTINELS(DEFINE_SENTINEL)
