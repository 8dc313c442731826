/* What the generated Fortran entry points use to turn their arguments into C's.
 *
 * A Fortran status has the bytes of a C one, and a LOGICAL is an int that is false when zero, so both pass as
 * they are. A string comes with its length, as a hidden argument after all the others. */
#ifndef MARSHAL_H
#define MARSHAL_H

#include <mpi.h>
#include <stdlib.h>

#include "sentinels.h"

SENTINELS(DECLARE_SENTINEL)

/* crates/hawser-abi/src/language.rs has the same numbers. */
enum language { C, FORTRAN, FORTRAN77 };
void Hawser_set_language(enum language language);
_Noreturn void Hawser_end_job(int status, const char *cause, size_t cause_bytes);

/* A tool that wraps only C sees Fortran's calls under MPICH and not under Open MPI, and is written for that. */
#ifdef OPEN_MPI
#define PROFILED(name) P##name
#else
#define PROFILED(name) name
#endif

/* Gives a static function or object an exported name, which may be one that mpi.h defines as a macro. */
#define EXPORT(name, target) __asm__(".globl " #name "\n.set " #name ", " #target);
#define EXPORTED static __attribute__((used))

#pragma GCC visibility push(hidden)

#define IS_AT(symbol, offset) || sought == symbol + offset
#define IS(name, address)                 \
    ({                                    \
        const void *sought = address;     \
        0 SENTINEL_##name(IS_AT);         \
    })

static inline void *c_buffer(void *buffer) {
    return IS(IN_PLACE, buffer) ? MPI_IN_PLACE : IS(BOTTOM, buffer) ? MPI_BOTTOM : buffer;
}

static inline void *c_attached_buffer(void *buffer) {
    return IS(BUFFER_AUTOMATIC, buffer) ? MPI_BUFFER_AUTOMATIC : buffer;
}

static inline void *fortran_detached_buffer(void *buffer) {
    return buffer == MPI_BUFFER_AUTOMATIC ? F08_BUFFER_AUTOMATIC : buffer;
}

/* Programs confuse MPI_STATUS_IGNORE and MPI_STATUSES_IGNORE, which are the same in C, so both are accepted. */
static inline MPI_Status *c_status(void *status) {
    return IS(STATUS_IGNORE, status) || IS(STATUSES_IGNORE, status) ? MPI_STATUS_IGNORE : status;
}

static inline int *c_weights(int *weights) {
    return IS(UNWEIGHTED, weights) ? MPI_UNWEIGHTED : IS(WEIGHTS_EMPTY, weights) ? MPI_WEIGHTS_EMPTY : weights;
}

static inline int *c_errcodes(int *codes) { return IS(ERRCODES_IGNORE, codes) ? MPI_ERRCODES_IGNORE : codes; }

/* Ends the process when there is no memory. */
void *allocate(size_t bytes);

/* Room for a converted argument, until the entry point returns. */
struct scratch {
    void *heap;
    void *near[32];
};

static inline void free_scratch(struct scratch *scratch) {
    if (scratch->heap)
        free(scratch->heap);
}

#define SCRATCH(name)                                              \
    __attribute__((cleanup(free_scratch))) struct scratch name; \
    name.heap = NULL

/* Call it once for each scratch. A negative count is left for C to refuse. */
static inline void *take(struct scratch *scratch, MPI_Count count, size_t each) {
    size_t bytes = count > 0 ? (size_t)count * each : 0;
    return bytes <= sizeof scratch->near ? (void *)scratch->near : (scratch->heap = allocate(bytes));
}

/* Every string that MPI returns fits in this. */
enum { LONGEST_STRING = 8192 };
enum leading_blanks { KEEP, STRIP };

char *c_string(struct scratch *scratch, const char *text, size_t length, enum leading_blanks leading);
void fortran_string(char *text, size_t length, const char *from);
/* `count` strings, or with a negative count those before the first blank one. */
char **c_strings(struct scratch *scratch, const char *texts, size_t length, int count);
/* The `count` rows of a two-dimensional array, each of which ends with a blank string. */
char ***c_argument_lists(struct scratch *scratch, const char *texts, size_t length, int count);

/* The lengths of arrays that no argument gives. Each is zero where the call is about to fail. */
int is_root(MPI_Fint comm, int root);
int peers(MPI_Fint comm);
int sources(MPI_Fint comm);
int destinations(MPI_Fint comm);

/* Fortran gets the value of a predefined attribute, where C gets its address. */
int c_keyval(int key);
MPI_Aint fortran_attribute(int key, void *value);
enum language attribute_language(int key, enum language caller);

/* Whether `function` is other than MPI_CONVERSION_FN_NULL. */
int converts(void *function);

/* These take C's arguments, with Fortran's callbacks and extra state. */
int fortran_grequest_start(void *query, void *release, void *cancel, MPI_Aint *extra_state, MPI_Request *request);
int fortran_register_datarep(const char *name, void *read, void *write, void *extent, void *extra_state);
int fortran_register_datarep_c(const char *name, void *read, void *write, void *extent, void *extra_state);

#pragma GCC visibility pop

#endif
