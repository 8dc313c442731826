/* What only libmpicxx.so.12 has: exceptions, and the functions that Open MPI's header defines itself. */

#include "objects.h"

/* To C this handler is MPI_ERRORS_RETURN. */
#define THROW_EXCEPTIONS ((MPI_Errhandler)0x54000002)
OBJECT(_ZN3MPI23ERRORS_THROW_EXCEPTIONSE, Errhandler, Errhandler, THROW_EXCEPTIONS)

/* Frees `handler`. */
static void throw_if_asked(MPI_Errhandler handler, int code) {
    struct {
        const void *table;
        int code;
        char text[MPI_MAX_ERROR_STRING];
    } exception = {TABLE(Exception), code, ""};
    /* The second word of a vtable points to the class's type_info. */
    if (handler == THROW_EXCEPTIONS)
        cxx_throw(&exception, sizeof exception, Exception_table[1]);
    PMPI_Errhandler_free(&handler);
}

/* An error on a null communicator or window goes to MPI_COMM_WORLD's handler. */
#define ERRORS(Kind, has_handler, symbol)                                                                  \
    void check_##Kind(MPI_##Kind owner, int code) {                                                        \
        MPI_Errhandler handler;                                                                            \
        if ((has_handler ? PMPI_##Kind##_get_errhandler(owner, &handler)                                   \
                         : PMPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler)) == MPI_SUCCESS)             \
            throw_if_asked(handler, code);                                                                 \
    }                                                                                                      \
    void Kind##_Call_errhandler(struct object *this, int code) {                                           \
        check_##Kind(this->Kind, code);                                                                    \
        MPI_##Kind##_call_errhandler(this->Kind, code);                                                    \
    }                                                                                                      \
    EXPORT(symbol, Kind##_Call_errhandler)

ERRORS(Comm, owner != MPI_COMM_NULL, _ZNK3MPI4Comm15Call_errhandlerEi)
ERRORS(File, 1, _ZNK3MPI4File15Call_errhandlerEi)
ERRORS(Win, owner != MPI_WIN_NULL, _ZNK3MPI3Win15Call_errhandlerEi)

PUBLIC void _ZN3MPI23MPIR_Call_world_errhandEi(int code) { check_Comm(MPI_COMM_WORLD, code); }
#define ON_WORLD(call) CHECK(Comm, MPI_COMM_WORLD, call)

void prepare(void) {
    find_cxx();
    PMPI_Type_set_name(MPI_CXX_BOOL, "MPI::BOOL");
    PMPI_Type_set_name(MPI_CXX_FLOAT_COMPLEX, "MPI::COMPLEX");
    PMPI_Type_set_name(MPI_CXX_DOUBLE_COMPLEX, "MPI::DOUBLE_COMPLEX");
    PMPI_Type_set_name(MPI_CXX_LONG_DOUBLE_COMPLEX, "MPI::LONG_DOUBLE_COMPLEX");
}
EXPORT(_ZN3MPI26MPIR_CXX_InitDatatypeNamesEv, prepare)

PUBLIC void _ZN3MPI4InitERiRPPc(int *argc, char ***argv) {
    ON_WORLD(MPI_Init(argc, argv));
    prepare();
}

PUBLIC int _ZN3MPI11Init_threadERiRPPci(int *argc, char ***argv, int required) {
    int provided = MPI_THREAD_SINGLE;
    ON_WORLD(MPI_Init_thread(argc, argv, required, &provided));
    prepare();
    return provided;
}

PUBLIC void _ZN3MPI4InitEv(void) { _ZN3MPI4InitERiRPPc(NULL, NULL); }
PUBLIC int _ZN3MPI11Init_threadEi(int required) { return _ZN3MPI11Init_threadERiRPPci(NULL, NULL, required); }
PUBLIC double _ZN3MPI5WtimeEv(void) { return MPI_Wtime(); }
PUBLIC double _ZN3MPI5WtickEv(void) { return MPI_Wtick(); }
PUBLIC void _ZN3MPI8PcontrolEiz(int level, ...) { MPI_Pcontrol(level); }
PUBLIC void _ZN3MPI8Free_memEPv(void *memory) { ON_WORLD(MPI_Free_mem(memory)); }
PUBLIC void _ZN3MPI13Attach_bufferEPvi(void *buffer, int bytes) { ON_WORLD(MPI_Buffer_attach(buffer, bytes)); }

PUBLIC int _ZN3MPI13Detach_bufferERPv(void **buffer) {
    int bytes = 0;
    ON_WORLD(MPI_Buffer_detach(buffer, &bytes));
    return bytes;
}

#define KEYS(Kind, symbol)                                                                   \
    PUBLIC int symbol(void *copy, void *delete, void *state) {                               \
        int keyval = MPI_KEYVAL_INVALID;                                                     \
        ON_WORLD(create_##Kind##_key((struct key){NULL, NULL, copy, delete, state}, &keyval)); \
        return keyval;                                                                       \
    }

KEYS(Comm, _ZN3MPI4Comm13Create_keyvalEPFiRKS0_iPvS3_S3_RbEPFiRS0_iS3_S3_ES3_)
KEYS(Datatype, _ZN3MPI8Datatype13Create_keyvalEPFiRKS0_iPvS3_S3_RbEPFiRS0_iS3_S3_ES3_)
KEYS(Win, _ZN3MPI3Win13Create_keyvalEPFiRKS0_iPvS3_S3_RbEPFiRS0_iS3_S3_ES3_)

#define UNUSED __attribute__((unused))

int copy_nothing(UNUSED void *owner, UNUSED int key, UNUSED void *state, UNUSED void *value, UNUSED void *copy, _Bool *keep) {
    *keep = 0;
    return MPI_SUCCESS;
}

int delete_nothing(void) { return MPI_SUCCESS; }

#define NULL_CALLBACKS(Class)                                                  \
    EXPORT(_ZN3MPI##Class##12NULL_COPY_FNERKS0_iPvS3_S3_Rb, copy_nothing)      \
    EXPORT(_ZN3MPI##Class##14NULL_DELETE_FNERS0_iPvS2_, delete_nothing)
NULL_CALLBACKS(4Comm) NULL_CALLBACKS(8Datatype) NULL_CALLBACKS(3Win)

/* A member function that ignores `this`. */
RETURNS_OBJECT(Grequest_Start, UNUSED void *this, void *query, void *release, void *cancel, void *state) {
    MPI_Request made = MPI_REQUEST_NULL;
    struct generalized *user = cxx_new(sizeof *user);
    *user = (struct generalized){state, query, release, cancel};
    ON_WORLD(MPI_Grequest_start(query_request, release_request, cancel_request, user, &made));
    return CONSTRUCT(RESULT, Grequest, Request, made);
}
EXPORT(_ZN3MPI8Grequest5StartEPFiPvRNS_6StatusEEPFiS1_EPFiS1_bES1_, Grequest_Start)

void Register_datarep(const char *name, void *read, void *write, void *extent, void *state) {
    register_representation(name, (struct representation){NULL, NULL, read, write, extent, state});
}
EXPORT(_ZN3MPI16Register_datarepEPKcPFiPvRNS_8DatatypeEiS2_lS2_ES6_PFiRKS3_RlS2_ES2_, Register_datarep)
EXPORT(_ZN3MPI16Register_datarepEPKcPFiPvRNS_8DatatypeEiS2_xS2_ES6_PFiRKS3_RlS2_ES2_, Register_datarep)
