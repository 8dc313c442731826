/* The C++ bindings' callbacks, which take objects. MPI calls a function here, which calls the user's. */

#include "objects.h"

#include <stdatomic.h>

/* A callback may cast a communicator to its real class. */
static struct object Comm_object(MPI_Comm comm) {
    int is_inter = 0, topology = MPI_UNDEFINED;
    if (comm != MPI_COMM_NULL && PMPI_Comm_test_inter(comm, &is_inter) == MPI_SUCCESS && !is_inter)
        PMPI_Topo_test(comm, &topology);
    find_cxx();
    return is_inter                ? AS_OBJECT(Intercomm, Comm, comm)
           : topology == MPI_CART  ? AS_OBJECT(Cartcomm, Comm, comm)
           : topology == MPI_GRAPH ? AS_OBJECT(Graphcomm, Comm, comm)
                                   : AS_OBJECT(Intracomm, Comm, comm);
}

#define Datatype_object(handle) AS_OBJECT(Datatype, Datatype, handle)
#define File_object(handle) AS_OBJECT(File, File, handle)
#define Win_object(handle) AS_OBJECT(Win, Win, handle)

/* Operations */

typedef void user_function(const void *input, void *inout, int count, const struct object *datatype);
PUBLIC int Hawser_set_cxx_function(MPI_Op op, user_function *user);

/* Every operation is created with this, and is then told `user`. Open MPI's header does that itself. */
PUBLIC void ompi_mpi_cxx_op_intercept(void *input, void *inout, int *count, MPI_Datatype *datatype, user_function *user) {
    user(input, inout, *count, &Datatype_object(*datatype));
}

void Op_Init(struct object *this, user_function *user, _Bool commutes) {
    void *function = ompi_mpi_cxx_op_intercept;
    CHECK(Comm, MPI_COMM_WORLD, MPI_Op_create(function, commutes, &this->Op) ?: Hawser_set_cxx_function(this->Op, user));
}
EXPORT(_ZN3MPI2Op4InitEPFvPKvPviRKNS_8DatatypeEEb, Op_Init)

/* An error handler has no extra state, so a list maps each handle to the user's function. */

typedef void handler_function(struct object *owner, int *code, ...);

static struct handler {
    MPI_Errhandler handle;
    handler_function *user;
    struct handler *next;
} *_Atomic handlers;

static void remember(MPI_Errhandler handle, handler_function *user) {
    struct handler *made = cxx_new(sizeof *made);
    *made = (struct handler){handle, user, handlers};
    while (!atomic_compare_exchange_weak(&handlers, &made->next, made))
        continue;
}

/* Frees `handle`. */
static handler_function *recall(MPI_Errhandler handle) {
    struct handler *each = handlers;
    while (each && each->handle != handle)
        each = each->next;
    PMPI_Errhandler_free(&handle);
    return each ? each->user : NULL;
}

/* MPICH's inline methods would call the handler again for any code that they are returned. */
#ifdef MPICH
#define HANDLED(code) MPI_SUCCESS
#else
#define HANDLED(code) code
#endif

#define HANDLERS(Kind, symbol)                                                              \
    static void handle_##Kind(MPI_##Kind *owner, int *code, ...) {                          \
        MPI_Errhandler handle = MPI_ERRHANDLER_NULL;                                        \
        struct object object = Kind##_object(*owner);                                       \
        PMPI_##Kind##_get_errhandler(*owner, &handle);                                      \
        handler_function *user = recall(handle);                                            \
        if (user)                                                                           \
            user(&object, code);                                                            \
        *code = HANDLED(*code);                                                             \
    }                                                                                       \
    RETURNS_OBJECT(Kind##_Create_errhandler, handler_function *user) {                      \
        MPI_Errhandler made = MPI_ERRHANDLER_NULL;                                          \
        CHECK(Comm, MPI_COMM_WORLD, MPI_##Kind##_create_errhandler(handle_##Kind, &made));  \
        remember(made, user);                                                               \
        return CONSTRUCT(RESULT, Errhandler, Errhandler, made);                             \
    }                                                                                       \
    EXPORT(symbol, Kind##_Create_errhandler)

HANDLERS(Comm, _ZN3MPI4Comm17Create_errhandlerEPFvRS0_PizE)
HANDLERS(File, _ZN3MPI4File17Create_errhandlerEPFvRS0_PizE)
HANDLERS(Win, _ZN3MPI3Win17Create_errhandlerEPFvRS0_PizE)

/* Attributes. They can outlive their key, so the key's state is never freed. */

#define KEYS(Kind, Prefix)                                                                                        \
    static int copy_##Kind(MPI_##Kind owner, int keyval, void *state, void *value, void *copy, int *keep) {       \
        struct key *key = state;                                                                                  \
        MPI_##Prefix##_copy_attr_function *c = key->c_copy;                                                       \
        int (*cxx)(struct object *, int, void *, void *, void *, _Bool *) = key->copy;                            \
        if (c)                                                                                                    \
            return c(owner, keyval, key->state, value, copy, keep);                                               \
        struct object object = Kind##_object(owner);                                                              \
        _Bool keeps = 0;                                                                                          \
        int code = cxx ? cxx(&object, keyval, key->state, value, copy, &keeps) : MPI_SUCCESS;                     \
        *keep = keeps;                                                                                            \
        return code;                                                                                              \
    }                                                                                                             \
    static int delete_##Kind(MPI_##Kind owner, int keyval, void *value, void *state) {                            \
        struct key *key = state;                                                                                  \
        MPI_##Prefix##_delete_attr_function *c = key->c_delete;                                                   \
        int (*cxx)(struct object *, int, void *, void *) = key->delete;                                           \
        if (c)                                                                                                    \
            return c(owner, keyval, value, key->state);                                                           \
        struct object object = Kind##_object(owner);                                                              \
        return cxx ? cxx(&object, keyval, value, key->state) : MPI_SUCCESS;                                       \
    }                                                                                                             \
    int create_##Kind##_key(struct key key, int *keyval) {                                                        \
        struct key *kept = cxx_new(sizeof key);                                                                   \
        *kept = key;                                                                                              \
        return MPI_##Prefix##_create_keyval(copy_##Kind, delete_##Kind, keyval, kept);                            \
    }

KEYS(Comm, Comm)
KEYS(Datatype, Type)
KEYS(Win, Win)

/* Generalized requests */

int query_request(void *state, MPI_Status *status) {
    struct generalized *user = state;
    struct {
        const void *table;
        MPI_Status status;
    } object = {TABLE(Status), *status};
    int code = user->query(user->state, &object);
    *status = object.status;
    return code;
}

int release_request(void *state) {
    struct generalized *user = state;
    int code = user->release(user->state);
    cxx_delete(user);
    return code;
}

int cancel_request(void *state, int is_complete) {
    struct generalized *user = state;
    return user->cancel(user->state, is_complete);
}

#ifdef OPEN_MPI
EXPORT(ompi_mpi_cxx_grequest_query_fn_intercept, query_request)
EXPORT(ompi_mpi_cxx_grequest_free_fn_intercept, release_request)
EXPORT(ompi_mpi_cxx_grequest_cancel_fn_intercept, cancel_request)
#endif

/* Data representations. Open MPI's C++ callbacks return nothing. */

#ifdef OPEN_MPI
typedef void outcome;
#define CODE_OF(call) (call, MPI_SUCCESS)
#else
typedef int outcome;
#define CODE_OF(call) call
#endif

#define CONVERTER(name, direction)                                                                                   \
    static int name(void *buffer, MPI_Datatype datatype, int count, void *stored, MPI_Offset position, void *state) { \
        struct representation *user = state;                                                                         \
        MPI_Datarep_conversion_function *c = user->c_##direction;                                                    \
        outcome (*cxx)(void *, struct object *, int, void *, MPI_Offset, void *) = user->direction;                  \
        return c ? c(buffer, datatype, count, stored, position, user->state)                                         \
                 : CODE_OF(cxx(buffer, &Datatype_object(datatype), count, stored, position, user->state));           \
    }

CONVERTER(read_stored, read)
CONVERTER(write_stored, write)

static int stored_extent(MPI_Datatype datatype, MPI_Aint *extent, void *state) {
    struct representation *user = state;
    outcome (*cxx)(struct object *, MPI_Aint *, void *) = user->extent;
    return CODE_OF(cxx(&Datatype_object(datatype), extent, user->state));
}

void register_representation(const char *name, struct representation user) {
    struct representation *kept = cxx_new(sizeof user);
    *kept = user;
    CHECK(File, MPI_FILE_NULL,
          MPI_Register_datarep(name, user.read || user.c_read ? read_stored : NULL,
                               user.write || user.c_write ? write_stored : NULL, stored_extent, kept));
}
