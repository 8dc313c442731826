/* Array descriptors. MPICH and Intel MPI use the same link names under every compiler, so a descriptor itself has
 * to say whose it is. */
#ifndef DESCRIPTOR_H
#define DESCRIPTOR_H

#include "marshal.h"

#pragma GCC visibility push(hidden)

/* Intel's limit. The standard's is 15. */
enum { HIGHEST_RANK = 31 };

struct descriptor;

/* Strides count bytes. */
struct array {
    char *base;
    size_t element_bytes;
    int rank;
    ptrdiff_t extents[HIGHEST_RANK], strides[HIGHEST_RANK];
};

/* Ends the job unless the layout is one that we know. */
void read_descriptor(struct array *array, const struct descriptor *descriptor);
int has_gaps(const struct array *array);
/* Reads the descriptor, and says whether the section is contiguous. */
int is_contiguous(const struct descriptor *descriptor);

/* Every known layout starts with it. */
static inline char *base_of(const struct descriptor *descriptor) { return *(char *const *)descriptor; }

#pragma GCC visibility pop

#endif
