/* What stands in for libmpi_cxx.so.40.
 *
 * Open MPI 4's mpi.h gives every C++ program the inline part of the bindings that MPI 3 removed, whether it
 * uses them or not, and that part imports these. An object there is a table of virtual functions and a handle.
 * Callbacks other than operations, and exceptions, are not here: a program that has them fails to load. */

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

void copy_comm(struct object *comm, const struct object *from) __asm__("_ZN3MPI4CommC2ERKNS_9Comm_NullE");
void copy_comm(struct object *comm, const struct object *from) { comm->handle = from->handle; }

/* MPI::Init calls this to prepare MPI::ERRORS_THROW_EXCEPTIONS, which is not here. */
void prepare_exceptions(void) __asm__("_ZN3MPI20InitializeInterceptsEv");
void prepare_exceptions(void) {}

/* The program has the tables. An object points past the first two words of one. A name in namespace MPI is
 * given as C++ encodes it, after its length. */
#define TABLE(class, name) extern const void *const class##_table[] __asm__("_ZTVN3MPI" #name "E") __attribute__((weak));
#define OBJECT(class, name, handle) struct object _ZN3MPI##name##E = {class##_table + 2, handle};

TABLE(datatype, 8Datatype)
TABLE(errhandler, 10Errhandler)
TABLE(file, 4File)
TABLE(group, 5Group)
TABLE(info, 4Info)
TABLE(intracomm, 9Intracomm)
TABLE(null_comm, 9Comm_Null)
TABLE(op, 2Op)
TABLE(request, 7Request)
TABLE(win, 3Win)

OBJECT(datatype, 4BOOL, MPI_CXX_BOOL) OBJECT(datatype, 4BYTE, MPI_BYTE) OBJECT(datatype, 4CHAR, MPI_CHAR)
OBJECT(datatype, 9CHARACTER, MPI_CHARACTER) OBJECT(datatype, 7COMPLEX, MPI_CXX_FLOAT_COMPLEX)
OBJECT(datatype, 13DATATYPE_NULL, MPI_DATATYPE_NULL) OBJECT(datatype, 6DOUBLE, MPI_DOUBLE)
OBJECT(datatype, 14DOUBLE_COMPLEX, MPI_CXX_DOUBLE_COMPLEX) OBJECT(datatype, 10DOUBLE_INT, MPI_DOUBLE_INT)
OBJECT(datatype, 16DOUBLE_PRECISION, MPI_DOUBLE_PRECISION) OBJECT(datatype, 5FLOAT, MPI_FLOAT)
OBJECT(datatype, 9FLOAT_INT, MPI_FLOAT_INT) OBJECT(datatype, 9F_COMPLEX, MPI_COMPLEX)
OBJECT(datatype, 16F_DOUBLE_COMPLEX, MPI_DOUBLE_COMPLEX) OBJECT(datatype, 3INT, MPI_INT)
OBJECT(datatype, 7INTEGER, MPI_INTEGER) OBJECT(datatype, 8INTEGER1, MPI_INTEGER1)
OBJECT(datatype, 8INTEGER2, MPI_INTEGER2) OBJECT(datatype, 8INTEGER4, MPI_INTEGER4)
OBJECT(datatype, 7LOGICAL, MPI_LOGICAL) OBJECT(datatype, 4LONG, MPI_LONG)
OBJECT(datatype, 11LONG_DOUBLE, MPI_LONG_DOUBLE) OBJECT(datatype, 19LONG_DOUBLE_COMPLEX, MPI_CXX_LONG_DOUBLE_COMPLEX)
OBJECT(datatype, 15LONG_DOUBLE_INT, MPI_LONG_DOUBLE_INT) OBJECT(datatype, 8LONG_INT, MPI_LONG_INT)
OBJECT(datatype, 9LONG_LONG, MPI_LONG_LONG) OBJECT(datatype, 13LONG_LONG_INT, MPI_LONG_LONG_INT)
OBJECT(datatype, 6PACKED, MPI_PACKED) OBJECT(datatype, 4REAL, MPI_REAL) OBJECT(datatype, 5REAL2, MPI_REAL2)
OBJECT(datatype, 5REAL4, MPI_REAL4) OBJECT(datatype, 5REAL8, MPI_REAL8) OBJECT(datatype, 5SHORT, MPI_SHORT)
OBJECT(datatype, 9SHORT_INT, MPI_SHORT_INT) OBJECT(datatype, 11SIGNED_CHAR, MPI_SIGNED_CHAR)
OBJECT(datatype, 19TWODOUBLE_PRECISION, MPI_2DOUBLE_PRECISION) OBJECT(datatype, 6TWOINT, MPI_2INT)
OBJECT(datatype, 10TWOINTEGER, MPI_2INTEGER) OBJECT(datatype, 7TWOREAL, MPI_2REAL)
OBJECT(datatype, 8UNSIGNED, MPI_UNSIGNED) OBJECT(datatype, 13UNSIGNED_CHAR, MPI_UNSIGNED_CHAR)
OBJECT(datatype, 13UNSIGNED_LONG, MPI_UNSIGNED_LONG) OBJECT(datatype, 18UNSIGNED_LONG_LONG, MPI_UNSIGNED_LONG_LONG)
OBJECT(datatype, 14UNSIGNED_SHORT, MPI_UNSIGNED_SHORT) OBJECT(datatype, 5WCHAR, MPI_WCHAR)
OBJECT(errhandler, 15ERRHANDLER_NULL, MPI_ERRHANDLER_NULL)
OBJECT(errhandler, 16ERRORS_ARE_FATAL, MPI_ERRORS_ARE_FATAL) OBJECT(errhandler, 13ERRORS_RETURN, MPI_ERRORS_RETURN)
OBJECT(file, 9FILE_NULL, MPI_FILE_NULL) OBJECT(group, 11GROUP_EMPTY, MPI_GROUP_EMPTY)
OBJECT(group, 10GROUP_NULL, MPI_GROUP_NULL) OBJECT(info, 9INFO_NULL, MPI_INFO_NULL)
OBJECT(intracomm, 9COMM_SELF, MPI_COMM_SELF) OBJECT(intracomm, 10COMM_WORLD, MPI_COMM_WORLD)
OBJECT(null_comm, 9COMM_NULL, MPI_COMM_NULL) OBJECT(op, 4BAND, MPI_BAND) OBJECT(op, 3BOR, MPI_BOR)
OBJECT(op, 4BXOR, MPI_BXOR) OBJECT(op, 4LAND, MPI_LAND) OBJECT(op, 3LOR, MPI_LOR) OBJECT(op, 4LXOR, MPI_LXOR)
OBJECT(op, 3MAX, MPI_MAX) OBJECT(op, 6MAXLOC, MPI_MAXLOC) OBJECT(op, 3MIN, MPI_MIN) OBJECT(op, 6MINLOC, MPI_MINLOC)
OBJECT(op, 7OP_NULL, MPI_OP_NULL) OBJECT(op, 4PROD, MPI_PROD) OBJECT(op, 7REPLACE, MPI_REPLACE)
OBJECT(op, 3SUM, MPI_SUM) OBJECT(request, 12REQUEST_NULL, MPI_REQUEST_NULL) OBJECT(win, 8WIN_NULL, MPI_WIN_NULL)

void *_ZN3MPI6BOTTOME = MPI_BOTTOM, *_ZN3MPI8IN_PLACEE = MPI_IN_PLACE;
void *_ZN3MPI9ARGV_NULLE = MPI_ARGV_NULL, *_ZN3MPI10ARGVS_NULLE = MPI_ARGVS_NULL;

typedef void user_function(const void *input, void *inout, int count, const struct object *datatype);

/* Every operation is created with this, and then ompi_op_set_cxx_callback names `user`. */
void ompi_mpi_cxx_op_intercept(void *input, void *inout, int *count, MPI_Datatype *datatype, user_function *user) {
    user(input, inout, *count, &(struct object){datatype_table + 2, *datatype});
}
