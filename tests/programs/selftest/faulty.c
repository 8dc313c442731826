/* A profiling library that makes MPI go wrong on rank 1, in the ways that TEST_FAULTS lists. */

#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int has(const char *fault) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank == 1 && strstr(getenv("TEST_FAULTS"), fault);
}

int MPI_Sendrecv(const void *out, int out_count, MPI_Datatype out_type, int to, int out_tag, void *in, int count,
                 MPI_Datatype type, int from, int tag, MPI_Comm comm, MPI_Status *status) {
    int code = PMPI_Sendrecv(out, out_count, out_type, to, out_tag, in, count, type, from, tag, comm, status);
    if (count > 100000 && has("flipped-bit")) ((char *)in)[70000] ^= 4;
    return code;
}

int MPI_Alltoall(const void *out, int out_count, MPI_Datatype out_type, void *in, int count, MPI_Datatype type, MPI_Comm comm) {
    if (has("hang")) sleep(100);
    return PMPI_Alltoall(out, out_count, out_type, in, count, type, comm);
}

int MPI_Put(const void *out, int out_count, MPI_Datatype out_type, int to, MPI_Aint at, int count, MPI_Datatype type, MPI_Win window) {
    return has("lost-put") ? MPI_SUCCESS : PMPI_Put(out, out_count, out_type, to, at, count, type, window);
}

int MPI_File_write_at(MPI_File file, MPI_Offset at, const void *out, int count, MPI_Datatype type, MPI_Status *status) {
    return PMPI_File_write_at(file, at, out, count - has("short-write"), type, status);
}

int MPI_Accumulate(const void *out, int out_count, MPI_Datatype out_type, int to, MPI_Aint at, int count, MPI_Datatype type,
                   MPI_Op op, MPI_Win window) {
    if (has("replay")) PMPI_Accumulate(out, out_count, out_type, to, at, count, type, op, window);
    return PMPI_Accumulate(out, out_count, out_type, to, at, count, type, op, window);
}
