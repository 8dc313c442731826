/* Array sections, which mpi_f08 passes by descriptor.
 *
 * MPI must act as if the section's elements were adjacent. Where the call has a count and a datatype that
 * divides the elements, a derived datatype describes the section in place. Otherwise the section is staged in
 * a contiguous copy, which a nonblocking call keeps until Fortran sees its request complete. */
#ifndef SECTIONS_H
#define SECTIONS_H

#include "marshal.h"

#pragma GCC visibility push(hidden)

enum { HIGHEST_RANK = 15 };

/* As gfortran 8 and later lay it out. Only `rank` dimensions are there. */
struct descriptor {
    char *base;
    size_t offset, element_bytes;
    int version;
    signed char rank, type;
    short attribute;
    ptrdiff_t bytes_per_stride;
    struct dimension {
        ptrdiff_t stride, lower, upper;
    } dimensions[];
};

static inline int is_contiguous(const struct descriptor *array) {
    ptrdiff_t expected = array->element_bytes;
    int has_gaps = 0;
    for (const struct dimension *each = array->dimensions; each < array->dimensions + array->rank; each++) {
        ptrdiff_t extent = each->upper - each->lower + 1;
        /* An empty section, or an assumed-size array. */
        if (extent <= 0)
            return 1;
        has_gaps |= extent > 1 && each->stride * array->bytes_per_stride != expected;
        expected *= extent;
    }
    return !has_gaps;
}

struct section {
    void *address;
    /* If so, the call takes one instance of `datatype` in place of its own count and datatype. */
    int is_described;
    MPI_Fint datatype;
    struct staging *staging;
};

enum { WRITTEN = 1, MAY_STAGE = 2, PERSISTENT = 4 };

/* `datatype` is null if the section may not be described. Says whether the call can go ahead. */
int open_section(struct section *section, const struct descriptor *array, int flags, MPI_Count count,
                 const MPI_Fint *datatype);
/* `request` is null unless the call made one. */
void close_section(struct section *section, const MPI_Fint *request);
/* Raises the error for a section that could not be opened, and gives its code. */
int refuse_section(void);

/* What is staged for requests that no call is looking at. Null in nearly every program. */
extern struct staging *_Atomic staged;

enum purpose { COMPLETING, STARTING, FREEING };

/* A call that is given requests holds their copies from before it, since afterwards a handle may be another's. */
struct staging *hold_all(const MPI_Fint *requests, int count, enum purpose purpose);
void release_all(struct staging *held, const MPI_Fint *requests, enum purpose purpose);

static inline struct staging *hold(const MPI_Fint *requests, int count, enum purpose purpose) {
    return staged ? hold_all(requests, count, purpose) : NULL;
}

#pragma GCC visibility pop

#endif
