/* Array sections, which mpi_f08 passes by descriptor.
 *
 * MPI must act as if the section's elements were adjacent. Where the call has a count and a datatype that
 * divides the elements, a derived datatype describes the section in place. Otherwise the section is staged in
 * a contiguous copy, which a nonblocking call keeps until its request is complete. */
#ifndef SECTIONS_H
#define SECTIONS_H

#include "descriptor.h"

#pragma GCC visibility push(hidden)

struct section {
    void *address;
    /* If so, the call takes one instance of `datatype` in place of its own count and datatype. */
    int is_described;
    MPI_Fint datatype;
    struct staging *staging;
};

enum { WRITTEN = 1, MAY_STAGE = 2, PERSISTENT = 4 };

/* `datatype` is null if the section must be copied, and not described by a derived type. Says whether the call can go ahead. */
int open_section(struct section *section, const struct descriptor *array, int flags, MPI_Count count,
                 const MPI_Fint *datatype);
/* `request` is null unless the call made one. */
void close_section(struct section *section, const MPI_Fint *request);
/* Raises the error for a section that could not be opened, and gives its code. */
int refuse_section(void);

#pragma GCC visibility pop

#endif
