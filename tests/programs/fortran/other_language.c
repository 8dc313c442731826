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

/* Completes a request of sections.F90 in the way of that number. */
void c_completes(MPI_Fint *fortran, int way) {
    MPI_Request both[] = {MPI_REQUEST_NULL, MPI_Request_f2c(*fortran)};
    MPI_Status statuses[2];
    int done = 0, which[2];
    while (!done) {
        switch (way) {
        case 0: done = !MPI_Wait(&both[1], statuses); break;
        case 1: done = !MPI_Waitall(2, both, statuses); break;
        case 2: done = !MPI_Waitany(2, both, which, statuses); break;
        case 3: MPI_Waitsome(2, both, &done, which, statuses); break;
        case 4: MPI_Test(&both[1], &done, statuses); break;
        case 5: MPI_Testall(2, both, &done, statuses); break;
        case 6: MPI_Testany(2, both, which, &done, statuses); break;
        case 7: MPI_Testsome(2, both, &done, which, statuses); break;
        default: MPI_Request_get_status(both[1], &done, statuses);
        }
    }
    *fortran = MPI_Request_c2f(both[1]);
}

void c_starts(MPI_Fint fortran) {
    MPI_Request request = MPI_Request_f2c(fortran);
    MPI_Start(&request);
}
