/* What the bindings need of C++'s library, found on first use.
 *
 * The guard loads this library into any process that calls dlopen. Linking to libstdc++ would load the system's
 * there too, ahead of the newer one that an environment may bring. */

#define _GNU_SOURCE
#include "objects.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static void *(*new_object)(size_t), *(*allocate_exception)(size_t);
static void (*delete_object)(void *), (*throw_exception)(void *, const void *, void (*)(void *));

static void *find(const char *symbol) {
    /* A program may have its own new and delete. */
    void *found = dlsym(RTLD_DEFAULT, symbol), *library;
    if (!found && (library = dlopen("libstdc++.so.6", RTLD_LAZY)))
        found = dlsym(library, symbol);
    if (!found) {
        fprintf(stderr, "hawser: MPI's C++ bindings need %s, from libstdc++.so.6\n", symbol);
        PMPI_Abort(MPI_COMM_WORLD, MPI_ERR_OTHER);
    }
    return found;
}

static void find_all(void) {
    new_object = find("_Znwm");
    delete_object = find("_ZdlPv");
    allocate_exception = find("__cxa_allocate_exception");
    throw_exception = find("__cxa_throw");
}

static pthread_once_t once = PTHREAD_ONCE_INIT;

static void complete_types(void) {
    const void **root = find(ROOT_CLASS), **derived = find(DERIVED_CLASS);
    for (const void **const *type = root_types; *type; type++)
        if (**type == root_class + 2)
            **type = root + 2;
    for (const void **const *type = derived_types; *type; type++)
        if (**type == derived_class + 2)
            **type = derived + 2;
}

static void prepare(void) {
    find_all();
    if (!root_class)
        complete_types();
}

void find_cxx(void) { pthread_once(&once, prepare); }

void *cxx_new(size_t bytes) {
    find_cxx();
    return new_object(bytes);
}

void cxx_delete(void *object) {
    find_cxx();
    delete_object(object);
}

void cxx_throw(const void *exception, size_t bytes, const void *type) {
    find_cxx();
    throw_exception(memcpy(allocate_exception(bytes), exception, bytes), type, NULL);
    abort();
}
