/* What the programs that outlive a death share. */
#ifndef FAULTS_H
#define FAULTS_H

#include <signal.h>
#include <unistd.h>

#include "../mpi/check.h"

#include <mpi-ext.h>

/* The job would outlive a rank that just exits, so a failed check aborts it. */
#undef EQUAL
#define EQUAL(got, expected) must_equal((long long)(got), (long long)(expected), #got, __LINE__)

static inline void must_equal(long long got, long long expected, const char *what, int line) {
    if (got == expected) return;
    fprintf(stderr, "line %d: rank %d: %s is %lld, expected %lld\n", line, rank, what, got, expected);
    MPI_Abort(WORLD, 3);
}

#define OK(call) EQUAL(call, MPI_SUCCESS)

/* Whether a call has succeeded. Only a fault may keep it from that. */
static inline int went_well(int code) {
    CHECK(code == MPI_SUCCESS || class_of(code) == MPIX_ERR_PROC_FAILED || class_of(code) == MPIX_ERR_REVOKED);
    return code == MPI_SUCCESS;
}

static inline int size_of(MPI_Comm comm) {
    int count;
    MPI_Comm_size(comm, &count);
    return count;
}

static inline int rank_in(MPI_Comm comm) {
    int own;
    MPI_Comm_rank(comm, &own);
    return own;
}

#endif
