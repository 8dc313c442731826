/* Fortran's callbacks for generalized requests and data representations. Both kinds come with an extra
 * state, which here carries the user's own functions to ours. */

#include "marshal.h"

struct generalized {
    void (*query)(MPI_Aint *extra_state, MPI_Status *status, int *ierror);
    void (*release)(MPI_Aint *extra_state, int *ierror);
    void (*cancel)(MPI_Aint *extra_state, int *is_complete, int *ierror);
    MPI_Aint extra_state, *variable;
};

/* The callbacks get a copy, since the program's variable may be gone. But both peers pass the variable itself,
 * and programs written there change it. */
static void pass_on_change(struct generalized *user, MPI_Aint seen) {
    if (seen != user->extra_state)
        *user->variable = user->extra_state = seen;
}

static int query_request(void *state, MPI_Status *status) {
    struct generalized *user = state;
    int code = MPI_SUCCESS;
    MPI_Aint seen = user->extra_state;
    user->query(&seen, status, &code);
    pass_on_change(user, seen);
    return code;
}

static int release_request(void *state) {
    struct generalized *user = state;
    int code = MPI_SUCCESS;
    MPI_Aint seen = user->extra_state;
    user->release(&seen, &code);
    pass_on_change(user, seen);
    free(user);
    return code;
}

static int cancel_request(void *state, int is_complete) {
    struct generalized *user = state;
    int code = MPI_SUCCESS;
    MPI_Aint seen = user->extra_state;
    user->cancel(&seen, &is_complete, &code);
    pass_on_change(user, seen);
    return code;
}

int fortran_grequest_start(void *query, void *release, void *cancel, MPI_Aint *extra_state, MPI_Request *request) {
    struct generalized *user = allocate(sizeof *user);
    *user = (struct generalized){query, release, cancel, *extra_state, extra_state};
    int code = PROFILED(MPI_Grequest_start)(query_request, release_request, cancel_request, user, request);
    if (code != MPI_SUCCESS)
        free(user);
    return code;
}

typedef void conversion(void *buffer, MPI_Fint *datatype, void *count, void *file_buffer, MPI_Offset *position,
                        MPI_Aint *extra_state, int *ierror);

struct representation {
    conversion *read, *write;
    void (*extent)(MPI_Fint *datatype, MPI_Aint *extent, MPI_Aint *extra_state, int *ierror);
    MPI_Aint extra_state;
};

#define CONVERTER(name, direction, Count)                                                                     \
    static int name(void *buffer, MPI_Datatype datatype, Count count, void *file_buffer, MPI_Offset position, \
                    void *state) {                                                                            \
        struct representation *user = state;                                                                  \
        int code = MPI_SUCCESS, fortran = PMPI_Type_c2f(datatype);                                            \
        user->direction(buffer, &fortran, &count, file_buffer, &position, &user->extra_state, &code);         \
        return code;                                                                                          \
    }

CONVERTER(read_small, read, int)
CONVERTER(write_small, write, int)
CONVERTER(read_large, read, MPI_Count)
CONVERTER(write_large, write, MPI_Count)

static int file_extent(MPI_Datatype datatype, MPI_Aint *extent, void *state) {
    struct representation *user = state;
    int code = MPI_SUCCESS, fortran = PMPI_Type_c2f(datatype);
    user->extent(&fortran, extent, &user->extra_state, &code);
    return code;
}

/* A data representation cannot be unregistered, so its state is never freed. */
#define REGISTER(name, procedure, reader, writer)                                                                 \
    int name(const char *datarep, void *read, void *write, void *extent, void *extra_state) {                     \
        struct representation *user = allocate(sizeof *user);                                                     \
        *user = (struct representation){read, write, extent, (MPI_Aint)extra_state};                              \
        int code = PROFILED(procedure)(datarep, converts(read) ? reader : NULL, converts(write) ? writer : NULL,  \
                                       file_extent, user);                                                        \
        if (code != MPI_SUCCESS)                                                                                  \
            free(user);                                                                                           \
        return code;                                                                                              \
    }

REGISTER(fortran_register_datarep, MPI_Register_datarep, read_small, write_small)
REGISTER(fortran_register_datarep_c, MPI_Register_datarep_c, read_large, write_large)
