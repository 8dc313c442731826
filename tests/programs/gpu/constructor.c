/* `constructor LIBRARY`, where the library is this file too. Its constructor waits for another thread's MPI call. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

enum { BEGUN = 200, MAY_END = 202 };

#ifdef AS_LIBRARY
__attribute__((constructor)) static void wait_for_mpi(void) {
    char byte = 0;
    if (write(BEGUN + 1, &byte, 1) != 1 || read(MAY_END, &byte, 1) != 1) _exit(1);
}
#else
#include "mpi/check.h"

static void *load(void *name) { return dlopen(name, RTLD_NOW); }

static void make_pipe(int at) {
    int ends[2];
    CHECK(pipe(ends) == 0 && dup2(ends[0], at) == at && dup2(ends[1], at + 1) == at + 1);
}

int main(int argc, char **argv) {
    pthread_t loader;
    void *library;
    char byte;
    int one = 1, all;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &all);
    learn_ranks(), make_pipe(BEGUN), make_pipe(MAY_END);
    pthread_create(&loader, NULL, load, argv[1]);
    EQUAL(read(BEGUN, &byte, 1), 1);
    MPI_Allreduce(&one, &all, 1, MPI_INT, MPI_SUM, WORLD);
    EQUAL(write(MAY_END + 1, &byte, 1), 1);
    pthread_join(loader, &library);
    CHECK(library && all == size);
    return finish();
}
#endif
