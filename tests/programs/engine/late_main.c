/* Runs the `main` of the library that the first argument names, with no MPI loaded before. */
#include <assert.h>
#include <dlfcn.h>

int main(int argc, char **argv) {
    assert(!dlsym(dlopen(0, RTLD_NOW), "MPI_Comm_rank"));
    int (*late)(int, char **) = dlsym(dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL), "main");
    return late(argc - 1, argv + 1);
}
