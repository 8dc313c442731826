/* For a job that is started with mpi_errors_return. */
#include "check.h"

int main(void) {
    MPI_Errhandler handler;
    char value[64];
    int length = sizeof value, found;
    FAILS(MPI_Barrier(WORLD), MPI_ERR_OTHER);
    start();
    EACH(i, 2) {
        MPI_Comm_get_errhandler(i ? WORLD : MPI_COMM_SELF, &handler);
        CHECK(handler == MPI_ERRORS_RETURN);
    }
    FAILS(MPI_Send(NULL, 0, MPI_INT, size, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Type_size(MPI_DATATYPE_NULL, &found), MPI_ERR_TYPE);
    MPI_Info_get_string(MPI_INFO_ENV, "mpi_initial_errhandler", &length, value, &found);
    CHECK(found && !strcmp(value, "mpi_errors_return"));
    finish();
    FAILS(MPI_Barrier(WORLD), MPI_ERR_OTHER);
    return 0;
}
