/* Stands between a rank and libpmix. At the first fence it prints how many calls the rank has made, and whether it
 * has mapped its host's segment. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static int calls, fences;

static int has_segment(void) {
    char line[1024];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        found |= strstr(line, " rw-s ") && strstr(line, "hawser");
    fclose(maps);
    return found;
}

static void *count(const char *name) {
    calls += strcmp(name, "PMIx_Error_string") != 0;
    if (strcmp(name, "PMIx_Fence") == 0 && fences++ == 0)
        dprintf(1, "%d calls, %s\n", calls, has_segment() ? "mapped" : "not mapped");
    return dlsym(dlopen("libpmix.so.2", RTLD_NOW), name);
}

/* No call has more than five arguments, each an integer or a pointer. */
typedef intptr_t word;
#define PASS_ON(name)                                                                                                  \
    word name(word a, word b, word c, word d, word e) {                                                                \
        return ((word(*)(word, word, word, word, word))count(#name))(a, b, c, d, e);                                   \
    }

PASS_ON(PMIx_Init)
PASS_ON(PMIx_Put)
PASS_ON(PMIx_Commit)
PASS_ON(PMIx_Fence)
PASS_ON(PMIx_Get)
PASS_ON(PMIx_Resolve_nodes)
PASS_ON(PMIx_Resolve_peers)
PASS_ON(PMIx_Abort)
PASS_ON(PMIx_Finalize)
PASS_ON(PMIx_Error_string)
