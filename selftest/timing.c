/* Times an operation for about as long on a slow machine as on a fast one. */

#include "selftest.h"

static const double LEAST_SECONDS = 0.1;

double time_of(MPI_Comm comm, void (*operation)(void *), void *argument) {
    /* The first call connects, and registers the buffers. */
    operation(argument);
    for (long calls = 1;; calls *= 2) {
        MPI_Barrier(comm);
        double began = MPI_Wtime();
        for (long call = 0; call < calls; call++) operation(argument);
        double seconds = MPI_Wtime() - began;
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, comm);
        if (seconds >= LEAST_SECONDS) return seconds / calls;
    }
}
