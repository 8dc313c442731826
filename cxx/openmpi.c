/* What only libmpi_cxx.so.40 has. Open MPI 4's mpi.h gives every C++ program the inline part of the bindings,
 * whether it uses them or not. */

#include "objects.h"

extern PUBLIC struct ompi_predefined_errhandler_t ompi_mpi_errors_throw_exceptions;
OBJECT(_ZN3MPI23ERRORS_THROW_EXCEPTIONSE, Errhandler, Errhandler, (void *)&ompi_mpi_errors_throw_exceptions)
PUBLIC int _ZN3MPI9mpi_errnoE = MPI_SUCCESS;
PUBLIC const char _ZN3MPI26ompi_libcxx_version_stringE[] = "Hawser " HAWSER_VERSION;

/* MPI::Init calls this. */
PUBLIC void _ZN3MPI20InitializeInterceptsEv(void) { find_cxx(); }

void construct_comm(struct object *this) { *this = AS_OBJECT(Comm, Comm, MPI_COMM_NULL); }
EXPORT(_ZN3MPI4CommC1Ev, construct_comm)
EXPORT(_ZN3MPI4CommC2Ev, construct_comm)

void copy_comm(struct object *this, const struct object *from) { *this = AS_OBJECT(Comm, Comm, from->Comm); }
EXPORT(_ZN3MPI4CommC1ERKNS_9Comm_NullE, copy_comm)
EXPORT(_ZN3MPI4CommC2ERKNS_9Comm_NullE, copy_comm)

/* An intercommunicator converts to MPI_COMM_NULL. */
void construct_intracomm(struct object *this, MPI_Comm comm) {
    int is_running = 0, is_inter = 0;
    PMPI_Initialized(&is_running);
    if (is_running && comm != MPI_COMM_NULL)
        PMPI_Comm_test_inter(comm, &is_inter);
    *this = AS_OBJECT(Intracomm, Comm, is_inter ? MPI_COMM_NULL : comm);
}
EXPORT(_ZN3MPI9IntracommC1EP19ompi_communicator_t, construct_intracomm)
EXPORT(_ZN3MPI9IntracommC2EP19ompi_communicator_t, construct_intracomm)

void Win_Call_errhandler(struct object *this, int code) { MPI_Win_call_errhandler(this->Win, code); }
EXPORT(_ZNK3MPI3Win15Call_errhandlerEi, Win_Call_errhandler)

#define KEYS(Kind, symbol)                                                                               \
    PUBLIC int symbol(void *c_copy, void *c_delete, void *copy, void *delete, void *state, int *keyval) { \
        return create_##Kind##_key((struct key){c_copy, c_delete, copy, delete, state}, keyval);         \
    }

KEYS(Comm, _ZN3MPI4Comm16do_create_keyvalEPFiP19ompi_communicator_tiPvS3_S3_PiEPFiS2_iS3_S3_EPFiRKS0_iS3_S3_S3_RbEPFiRS0_iS3_S3_ES3_Ri)
KEYS(Datatype, _ZN3MPI8Datatype16do_create_keyvalEPFiP15ompi_datatype_tiPvS3_S3_PiEPFiS2_iS3_S3_EPFiRKS0_iS3_PKvS3_RbEPFiRS0_iS3_S3_ES3_Ri)
KEYS(Win, _ZN3MPI3Win16do_create_keyvalEPFiP10ompi_win_tiPvS3_S3_PiEPFiS2_iS3_S3_EPFiRKS0_iS3_S3_S3_RbEPFiRS0_iS3_S3_ES3_Ri)

/* There is an overload for each language of each conversion. */
#define REGISTER(reader, writer, types)                                                                              \
    PUBLIC void _ZN3MPI16Register_datarepEPKc##types(char *name, void *in, void *out, void *extent, void *state) {   \
        register_representation(name, (struct representation){.reader = in, .writer = out, .extent = extent, state}); \
    }

REGISTER(c_read, write, PFiPvP15ompi_datatype_tiS2_xS2_EPFvS2_RNS_8DatatypeEiS2_xS2_EPFvRKS7_RlS2_ES2_)
REGISTER(c_read, c_write, PFiPvP15ompi_datatype_tiS2_xS2_ES6_PFvRKNS_8DatatypeERlS2_ES2_)
REGISTER(read, c_write, PFvPvRNS_8DatatypeEiS2_xS2_EPFiS2_P15ompi_datatype_tiS2_xS2_EPFvRKS3_RlS2_ES2_)
REGISTER(read, write, PFvPvRNS_8DatatypeEiS2_xS2_ES6_PFvRKS3_RlS2_ES2_)
