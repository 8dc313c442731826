/* Starts MPI, then loads the library that the argument names and starts that too, as a plug-in might. */
#include <dlfcn.h>

#include "check.h"

int main(int argc, char **argv) {
    start();
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    CHECK(library);
    int (*init)(int *, char ***) = (int (*)(int *, char ***))dlsym(library, "MPI_Init");
    init(NULL, NULL);
    return finish();
}
