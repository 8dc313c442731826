/* Describes and stages array sections that are not contiguous. See sections.h. */

#include "sections.h"

#include <pthread.h>
#include <string.h>

/* Level 0 is the run within an element, and level n is the array's dimension n. */
struct shape {
    char *base;
    int levels;
    ptrdiff_t extents[HIGHEST_RANK + 1], strides[HIGHEST_RANK + 1];
};

struct staging {
    struct shape shape;
    int flags, is_in_flight;
    _Alignas(max_align_t) char copy[];
};

/* Counts each element as units of `unit_bytes`. Gives the number of units in all. */
static ptrdiff_t measure(struct shape *shape, const struct array *array, ptrdiff_t unit_bytes) {
    ptrdiff_t units = array->element_bytes / unit_bytes;
    *shape = (struct shape){array->base, array->rank + 1, {units}, {unit_bytes}};
    for (int level = 1; level < shape->levels; level++) {
        shape->strides[level] = array->strides[level - 1];
        units *= shape->extents[level] = array->extents[level - 1];
    }
    return units;
}

enum direction { GATHER, SCATTER };

/* `shape` is in bytes. Gives the end of what it used of `copy`. */
static char *transfer(const struct shape *shape, int level, char *at, char *copy, enum direction direction) {
    if (level == 0) {
        memcpy(direction == GATHER ? copy : at, direction == GATHER ? at : copy, shape->extents[0]);
        return copy + shape->extents[0];
    }
    for (ptrdiff_t each = 0; each < shape->extents[level]; each++)
        copy = transfer(shape, level - 1, at + each * shape->strides[level], copy, direction);
    return copy;
}

static void gather(struct staging *staging) {
    transfer(&staging->shape, staging->shape.levels - 1, staging->shape.base, staging->copy, GATHER);
    staging->is_in_flight = 1;
}

static void land(struct staging *staging) {
    if (staging->is_in_flight && staging->flags & WRITTEN)
        transfer(&staging->shape, staging->shape.levels - 1, staging->shape.base, staging->copy, SCATTER);
    staging->is_in_flight = 0;
}

/* The first `count` units of `shape`: so many whole slabs of the top level, then so many of the next, and so on. */
static MPI_Datatype describe(const struct shape *shape, MPI_Count count, MPI_Datatype unit) {
    enum { MOST = HIGHEST_RANK + 1 };
    MPI_Datatype slabs[MOST] = {unit}, parts[MOST], whole;
    MPI_Count units[MOST] = {1}, ones[MOST], offsets[MOST], offset = 0;
    int top = shape->levels - 1;
    for (int level = 0; level < top; level++) {
        PMPI_Type_create_hvector_c(shape->extents[level], 1, shape->strides[level], slabs[level], &slabs[level + 1]);
        units[level + 1] = units[level] * shape->extents[level];
    }
    for (int level = top; level >= 0; level--) {
        MPI_Count taken = count / units[level];
        PMPI_Type_create_hvector_c(taken, 1, shape->strides[level], slabs[level], &parts[top - level]);
        ones[top - level] = 1;
        offsets[top - level] = offset;
        offset += taken * shape->strides[level];
        count %= units[level];
    }
    PMPI_Type_create_struct_c(shape->levels, ones, offsets, parts, &whole);
    PMPI_Type_commit(&whole);
    for (int level = 0; level <= top; level++) {
        PMPI_Type_free(&parts[level]);
        if (level > 0)
            PMPI_Type_free(&slabs[level]);
    }
    return whole;
}

/* The extent of `datatype` if each instance lies within one element, and otherwise zero. */
static MPI_Aint unit_of(MPI_Datatype datatype, size_t element_bytes) {
    MPI_Aint lower, extent, first, span;
    if (datatype == MPI_DATATYPE_NULL || PMPI_Type_get_extent(datatype, &lower, &extent) != MPI_SUCCESS)
        return 0;
    PMPI_Type_get_true_extent(datatype, &first, &span);
    return extent > 0 && element_bytes % extent == 0 && first >= 0 && first + span <= extent ? extent : 0;
}

int open_section(struct section *section, const struct descriptor *descriptor, int flags, MPI_Count count,
                 const MPI_Fint *datatype) {
    struct shape shape;
    struct array array;
    read_descriptor(&array, descriptor);
    *section = (struct section){.address = array.base};
    if (!has_gaps(&array) || array.element_bytes == 0 || (datatype && count <= 0))
        return 1;
    MPI_Aint unit = datatype ? unit_of(PMPI_Type_f2c(*datatype), array.element_bytes) : 0;
    if (unit) {
        if (count > measure(&shape, &array, unit))
            return 0;
        section->datatype = PMPI_Type_c2f(describe(&shape, count, PMPI_Type_f2c(*datatype)));
        return section->is_described = 1;
    }
    if (!(flags & MAY_STAGE))
        return 0;
    size_t bytes = measure(&shape, &array, 1);
    struct staging *staging = section->staging = allocate(sizeof *staging + bytes);
    *staging = (struct staging){.shape = shape, .flags = flags};
    if (!(flags & PERSISTENT))
        gather(staging);
    section->address = staging->copy;
    return 1;
}

/* crates/hawser-abi/src/body/staging.rs has the same numbers, and calls `notify`. */
enum event { STARTING, COMPLETE, GONE };
int Hawser_watch_request(MPI_Request request, void notify(struct staging *, enum event), struct staging *staging,
                         int is_written);

static void notify(struct staging *staging, enum event event) {
    if (event == STARTING && !staging->is_in_flight)
        gather(staging);
    else if (event == COMPLETE)
        land(staging);
    else if (event == GONE)
        free(staging);
}

void close_section(struct section *section, const MPI_Fint *request) {
    if (section->is_described) {
        MPI_Datatype datatype = PMPI_Type_f2c(section->datatype);
        PMPI_Type_free(&datatype);
    } else if (section->staging && request) {
        Hawser_watch_request(PMPI_Request_f2c(*request), notify, section->staging, section->staging->flags & WRITTEN);
    } else if (section->staging) {
        notify(section->staging, COMPLETE);
        notify(section->staging, GONE);
    }
}

static int refusal;

static void add_refusal(void) {
    PMPI_Add_error_code(MPI_ERR_BUFFER, &refusal);
    PMPI_Add_error_string(refusal, "an array section with gaps is shorter than its count says, or is given to a "
                                   "call that needs a contiguous array or a datatype within one element");
}

int refuse_section(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_refusal);
    PMPI_Comm_call_errhandler(MPI_COMM_WORLD, refusal);
    return refusal;
}
