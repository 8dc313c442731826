/* What C sees of the objects of arguments.F90. */
#include <mpi.h>
#include <stdint.h>

int c_sees_ignore(MPI_Fint *status) { return status == MPI_F_STATUS_IGNORE; }

intptr_t c_reads_attribute(MPI_Fint comm, int key) {
    MPI_Aint *value;
    int found;
    MPI_Comm_get_attr(MPI_Comm_f2c(comm), key, &value, &found);
    return found ? *value : 0;
}

intptr_t c_sets_attribute(MPI_Fint comm, int key) {
    static int target;
    MPI_Comm_set_attr(MPI_Comm_f2c(comm), key, &target);
    return (intptr_t)&target;
}
