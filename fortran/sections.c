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
    struct staging *next;
    struct shape shape;
    int flags, is_in_flight;
    MPI_Fint request;
    /* While held: where its request is among the call's. */
    int position;
    _Alignas(max_align_t) char copy[];
};

struct staging *_Atomic staged;
/* Guards the list. Reading its head alone needs none: whoever was given a request has seen its staging. */
static pthread_mutex_t staged_lock = PTHREAD_MUTEX_INITIALIZER;

/* Counts each element as units of `unit_bytes`. Gives the number of units in all. */
static ptrdiff_t measure(struct shape *shape, const struct descriptor *array, ptrdiff_t unit_bytes) {
    ptrdiff_t units = array->element_bytes / unit_bytes;
    *shape = (struct shape){array->base, array->rank + 1, {units}, {unit_bytes}};
    for (int level = 1; level < shape->levels; level++) {
        const struct dimension *dimension = &array->dimensions[level - 1];
        shape->strides[level] = dimension->stride * array->bytes_per_stride;
        units *= shape->extents[level] = dimension->upper - dimension->lower + 1;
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

int open_section(struct section *section, const struct descriptor *array, int flags, MPI_Count count,
                 const MPI_Fint *datatype) {
    struct shape shape;
    *section = (struct section){.address = array->base};
    if (is_contiguous(array) || array->element_bytes == 0 || (datatype && count <= 0))
        return 1;
    MPI_Aint unit = datatype ? unit_of(PMPI_Type_f2c(*datatype), array->element_bytes) : 0;
    if (unit) {
        if (count > measure(&shape, array, unit))
            return 0;
        section->datatype = PMPI_Type_c2f(describe(&shape, count, PMPI_Type_f2c(*datatype)));
        return section->is_described = 1;
    }
    if (!(flags & MAY_STAGE))
        return 0;
    size_t bytes = measure(&shape, array, 1);
    struct staging *staging = section->staging = allocate(sizeof *staging + bytes);
    *staging = (struct staging){.shape = shape, .flags = flags};
    if (!(flags & PERSISTENT))
        gather(staging);
    section->address = staging->copy;
    return 1;
}

static void keep(struct staging *staging) {
    pthread_mutex_lock(&staged_lock);
    staging->next = staged;
    staged = staging;
    pthread_mutex_unlock(&staged_lock);
}

void close_section(struct section *section, const MPI_Fint *request) {
    if (section->is_described) {
        MPI_Datatype datatype = PMPI_Type_f2c(section->datatype);
        PMPI_Type_free(&datatype);
    } else if (section->staging && request) {
        section->staging->request = *request;
        keep(section->staging);
    } else if (section->staging) {
        land(section->staging);
        free(section->staging);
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

static void land_if_done(struct staging *staging) {
    int is_done = 0;
    if (staging->is_in_flight)
        PMPI_Request_get_status(PMPI_Request_f2c(staging->request), &is_done, MPI_STATUS_IGNORE);
    if (is_done)
        land(staging);
}

struct staging *hold_all(const MPI_Fint *requests, int count, enum purpose purpose) {
    struct staging *held = NULL, *others = NULL;
    pthread_mutex_lock(&staged_lock);
    for (struct staging *each = staged, *next; each; each = next) {
        next = each->next;
        for (each->position = 0; each->position < count && requests[each->position] != each->request;)
            each->position++;
        struct staging **list = each->position < count ? &held : &others;
        each->next = *list;
        *list = each;
    }
    staged = others;
    pthread_mutex_unlock(&staged_lock);

    for (struct staging *each = held; each; each = each->next)
        if (purpose == FREEING)
            land_if_done(each);
        else if (purpose == STARTING && !each->is_in_flight)
            gather(each);
    return held;
}

void release_all(struct staging *held, const MPI_Fint *requests, enum purpose purpose) {
    for (struct staging *each = held, *next; each; each = next) {
        next = each->next;
        if (PMPI_Request_f2c(requests[each->position]) != MPI_REQUEST_NULL) {
            if (purpose == COMPLETING)
                land_if_done(each);
            keep(each);
        } else if (purpose != FREEING || !each->is_in_flight) {
            land(each);
            free(each);
        }
        /* Nothing will say when MPI has finished with the copy of a request freed in flight, so that one stays. */
    }
}
