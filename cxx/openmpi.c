/* What stands in for libmpi_cxx.so.40.
 *
 * Open MPI 4's mpi.h gives every C++ program the inline part of the bindings that MPI 3 removed, whether it
 * uses them or not, and that part imports these. An object there is a table of virtual functions and a handle. */

#include <mpi.h>

struct object {
    const void *virtual_functions;
    void *handle;
};

/* The constructor of MPI::Comm, which is abstract: the derived class sets the table. */
void construct_comm(struct object *comm) __asm__("_ZN3MPI4CommC2Ev");
void construct_comm(struct object *comm) { comm->handle = MPI_COMM_NULL; }

void free_datatype(struct object *datatype) __asm__("_ZN3MPI8Datatype4FreeEv");
void free_datatype(struct object *datatype) { MPI_Type_free((MPI_Datatype *)&datatype->handle); }

void free_window(struct object *window) __asm__("_ZN3MPI3Win4FreeEv");
void free_window(struct object *window) { MPI_Win_free((MPI_Win *)&window->handle); }

/* The program has this table. An object points past its first two words. */
extern const void *const datatype_table[] __asm__("_ZTVN3MPI8DatatypeE") __attribute__((weak));

typedef void user_function(const void *input, void *inout, int count, const struct object *datatype);

/* Every operation is created with this, and then ompi_op_set_cxx_callback names `user`. */
void ompi_mpi_cxx_op_intercept(void *input, void *inout, int *count, MPI_Datatype *datatype, user_function *user) {
    user(input, inout, *count, &(struct object){datatype_table + 2, *datatype});
}
