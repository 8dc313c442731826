/* A signal handler interrupts a call while that copies the program's data, and makes calls of its own. */
#include "mpi/check.h"
#include <signal.h>
#include <sys/mman.h>

static void *page;
static volatile int own_rank = -1, code;

static void on_fault(int signal) {
    int seen;
    MPI_Comm_rank(WORLD, &seen);
    own_rank = seen;
    code = MPI_Send(&seen, 1, MPI_INT, right, 1, WORLD);
    mprotect(page, 1, PROT_READ);
}

int main(void) {
    int value = -1, found;
    start();
    return_errors();
    page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, on_fault);
    MPI_Sendrecv(page, 1, MPI_INT, right, 0, &value, 1, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    EQUAL(value, 0);
    EQUAL(own_rank, rank);
    FAILS(code, MPI_ERR_OTHER);
    MPI_Barrier(WORLD);
    MPI_Iprobe(left, 1, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found);
    return finish();
}
