/* The words for statuses and events. Programs print them, so they are those of the real library. */
#include "library.h"

#include <dlfcn.h>

/* The command keeps the real library here, because this one covers it. */
static void *real(const char *name) {
    void *library = dlopen(STATE "/real-libibverbs", RTLD_NOW | RTLD_LOCAL);
    return (library ? dlsym(library, name) : NULL) ?: (die("the real libibverbs lacks %s", name), NULL);
}

#define FORWARD(name, type) \
    const char *name(type value) { return ((const char *(*)(type))real(#name))(value); }

FORWARD(ibv_wc_status_str, enum ibv_wc_status)
FORWARD(ibv_event_type_str, enum ibv_event_type)
FORWARD(ibv_node_type_str, enum ibv_node_type)
FORWARD(ibv_port_state_str, enum ibv_port_state)
