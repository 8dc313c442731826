/* Tells the compilers' array descriptors apart. Each reader checks fields that no other layout can satisfy. */

#include "descriptor.h"

#include <string.h>

/* No element is this large. In a standard descriptor the third word holds a type code, and so exceeds it. */
#define HUGE_BYTES ((ptrdiff_t)1 << 40)

/* The standard's CFI_cdesc_t, as flang lays it out. */
struct flang {
    char *base;
    size_t element_bytes;
    int version;
    unsigned char rank, type, attribute, extra;
    struct {
        ptrdiff_t lower, extent, stride;
    } dimensions[];
};

static int read_flang(struct array *array, const struct flang *from) {
    if ((from->version != 20180515 && from->version != 20240719) || from->rank > 15 || from->type == 0)
        return 0;
    array->element_bytes = from->element_bytes;
    array->rank = from->rank;
    for (int each = 0; each < from->rank; each++) {
        array->extents[each] = from->dimensions[each].extent;
        array->strides[each] = from->dimensions[each].stride;
    }
    return 1;
}

/* Of gfortran 8 and later. Version 1 marks memory from OpenMP's allocators. */
struct gfortran {
    char *base;
    size_t offset, element_bytes;
    unsigned version;
    unsigned char rank, type;
    unsigned short attribute;
    ptrdiff_t span;
    struct {
        ptrdiff_t stride, lower, upper;
    } dimensions[];
};

static int read_gfortran(struct array *array, const struct gfortran *from) {
    if (from->element_bytes >= (size_t)HUGE_BYTES || from->version > 1 || from->rank > 15 || from->type == 0 ||
        from->type > 20 || from->attribute > 2)
        return 0;
    array->element_bytes = from->element_bytes;
    array->rank = from->rank;
    for (int each = 0; each < from->rank; each++) {
        array->extents[each] = from->dimensions[each].upper - from->dimensions[each].lower + 1;
        array->strides[each] = from->dimensions[each].stride * from->span;
    }
    return 1;
}

/* Of ifort and ifx, as their manual gives it under "Handle Fortran Array Descriptors". */
struct intel {
    char *base;
    size_t element_bytes;
    ptrdiff_t offset;
    size_t flags, rank, reserved;
    struct {
        ptrdiff_t extent, stride, lower;
    } dimensions[];
};

static int read_intel(struct array *array, const struct intel *from) {
    enum { DEFINED = 1 };
    /* gfortran's type code is in the flags' upper bits. */
    if (from->element_bytes >= (size_t)HUGE_BYTES || from->offset >= HUGE_BYTES || !(from->flags & DEFINED) ||
        from->flags >= (size_t)HUGE_BYTES || from->rank > HIGHEST_RANK)
        return 0;
    size_t to_origin = 0;
    array->element_bytes = from->element_bytes;
    array->rank = from->rank;
    for (int each = 0; each < array->rank; each++) {
        array->extents[each] = from->dimensions[each].extent;
        array->strides[each] = from->dimensions[each].stride;
        to_origin -= (size_t)from->dimensions[each].lower * from->dimensions[each].stride;
    }
    return from->offset == 0 || (size_t)from->offset == to_origin;
}

void read_descriptor(struct array *array, const struct descriptor *descriptor) {
    const void *from = descriptor;
    array->base = base_of(descriptor);
    array->element_bytes = array->rank = 0;
    /* An array that is not allocated has nothing else filled in. flang's is the shortest, so it is tried first. */
    if (!array->base || read_flang(array, from) || read_gfortran(array, from) || read_intel(array, from))
        return;
    const char *cause = "a buffer of mpi_f08 has an array descriptor that is not gfortran's (8 or later), flang's or "
                        "Intel's, so its elements cannot be found; rebuild the program with Hawser's mpifort";
    Hawser_end_job(MPI_ERR_BUFFER, cause, strlen(cause));
}

int has_gaps(const struct array *array) {
    ptrdiff_t expected = array->element_bytes;
    int found = 0;
    for (int each = 0; each < array->rank; each++) {
        /* An empty section, or an assumed-size array. */
        if (array->extents[each] <= 0)
            return 0;
        found |= array->extents[each] > 1 && array->strides[each] != expected;
        expected *= array->extents[each];
    }
    return found;
}

int is_contiguous(const struct descriptor *descriptor) {
    struct array array;
    read_descriptor(&array, descriptor);
    return !has_gaps(&array);
}
