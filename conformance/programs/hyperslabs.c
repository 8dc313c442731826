/* `hyperslabs write FILE` stores a matrix twice, contiguous and chunked, with the ranks' columns interleaved.
 * `hyperslabs read FILE` reads both by rows, on any number of ranks, and checks every cell. */
#include <hdf5.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Primes, so that no share is even and the last chunks are partial. */
enum { ROWS = 211, COLUMNS = 307 };

static const char *const DATASETS[] = {"contiguous", "chunked"};
static double cells[ROWS * COLUMNS];
static int rank, size;

#define MUST(call) must(call, #call)

static hid_t must(hid_t outcome, const char *call) {
    if (outcome < 0) {
        fprintf(stderr, "rank %d: %s failed\n", rank, call);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return outcome;
}

static double value_at(hsize_t row, hsize_t column) { return 1000.0 * row + column + 0.25; }

/* Moves this rank's share of a dataset, and returns how many of its cells are right. */
static long transfer(hid_t dataset, int writes) {
    int axis = writes ? 1 : 0;
    hsize_t start[2] = {0, 0}, stride[2] = {1, 1}, count[2] = {ROWS, COLUMNS};
    start[axis] = rank;
    stride[axis] = size;
    count[axis] = (count[axis] - rank + size - 1) / size;
    hid_t in_file = MUST(H5Dget_space(dataset)), in_memory = MUST(H5Screate_simple(2, count, NULL));
    hid_t manner = MUST(H5Pcreate(H5P_DATASET_XFER));
    MUST(H5Sselect_hyperslab(in_file, H5S_SELECT_SET, start, stride, count, NULL));
    MUST(H5Pset_dxpl_mpio(manner, H5FD_MPIO_COLLECTIVE));

    memset(cells, 0, sizeof cells);
    if (!writes) MUST(H5Dread(dataset, H5T_NATIVE_DOUBLE, in_memory, in_file, manner, cells));
    long right = 0;
    for (hsize_t at = 0; at < count[0] * count[1]; at++) {
        double value = value_at(start[0] + at / count[1] * stride[0], start[1] + at % count[1] * stride[1]);
        if (writes) cells[at] = value;
        right += cells[at] == value;
    }
    if (writes) MUST(H5Dwrite(dataset, H5T_NATIVE_DOUBLE, in_memory, in_file, manner, cells));

    /* HDF5 falls back to independent access without a word. */
    H5D_mpio_actual_io_mode_t mode;
    MUST(H5Pget_mpio_actual_io_mode(manner, &mode));
    must(mode == H5D_MPIO_CONTIGUOUS_COLLECTIVE || mode == H5D_MPIO_CHUNK_COLLECTIVE ? 0 : -1, "collective access");
    MUST(H5Pclose(manner));
    MUST(H5Sclose(in_memory));
    MUST(H5Sclose(in_file));
    return right;
}

static hid_t create(hid_t file, const char *name, int chunked) {
    hid_t space = MUST(H5Screate_simple(2, (hsize_t[]){ROWS, COLUMNS}, NULL));
    hid_t layout = MUST(H5Pcreate(H5P_DATASET_CREATE));
    if (chunked) MUST(H5Pset_chunk(layout, 2, (hsize_t[]){64, 48}));
    hid_t dataset = MUST(H5Dcreate2(file, name, H5T_IEEE_F64LE, space, H5P_DEFAULT, layout, H5P_DEFAULT));
    MUST(H5Pclose(layout));
    MUST(H5Sclose(space));
    return dataset;
}

int main(int argc, char **argv) {
    if (argc != 3 || (strcmp(argv[1], "write") != 0 && strcmp(argv[1], "read") != 0)) {
        fprintf(stderr, "usage: %s write|read FILE\n", argv[0]);
        return 2;
    }
    int writes = strcmp(argv[1], "write") == 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);

    hid_t access = MUST(H5Pcreate(H5P_FILE_ACCESS));
    MUST(H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL));
    hid_t file = writes ? MUST(H5Fcreate(argv[2], H5F_ACC_TRUNC, H5P_DEFAULT, access))
                        : MUST(H5Fopen(argv[2], H5F_ACC_RDONLY, access));
    long right = 0;
    for (int chunked = 0; chunked < 2; chunked++) {
        const char *name = DATASETS[chunked];
        hid_t dataset = writes ? create(file, name, chunked) : MUST(H5Dopen2(file, name, H5P_DEFAULT));
        right += transfer(dataset, writes);
        MUST(H5Dclose(dataset));
    }
    MUST(H5Fclose(file));
    MUST(H5Pclose(access));

    MPI_Allreduce(MPI_IN_PLACE, &right, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0 && !writes) printf("%ld of %d cells are right\n", right, 2 * ROWS * COLUMNS);
    MPI_Finalize();
    return right == 2 * ROWS * COLUMNS ? EXIT_SUCCESS : EXIT_FAILURE;
}
