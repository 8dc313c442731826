/* Writes or checks ("write" or "read", then a path) a distributed array, so that runtimes can trade files.
 * The array is there twice: in the native representation, and in external32. */
#include "check.h"

enum { SIDE = 60 };

int main(int argc, char **argv) {
    int sizes[] = {SIDE, SIDE}, ways[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC};
    int blocks[] = {MPI_DISTRIBUTE_DFLT_DARG, 1};
    double values[SIDE * SIDE];
    MPI_Datatype part;
    MPI_File file;
    start();
    CHECK(argc == 3 && SIDE % size == 0);
    int writes = strcmp(argv[1], "write") == 0, grid[] = {1, size}, count = SIDE * SIDE / size;
    MPI_Type_create_darray(size, rank, 2, sizes, ways, blocks, grid, MPI_ORDER_C, MPI_DOUBLE, &part);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, argv[2], writes ? MPI_MODE_CREATE | MPI_MODE_WRONLY : MPI_MODE_RDONLY, MPI_INFO_NULL, &file);
    EACH(copy, 2) {
        MPI_File_set_view(file, copy * sizeof values, MPI_DOUBLE, committed(&part), copy ? "external32" : "native", MPI_INFO_NULL);
        EACH(i, count) values[i] = writes ? (i * size + rank) / 7.0 : -1;
        if (writes) MPI_File_write_all(file, values, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
        else MPI_File_read_all(file, values, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
        EACH(i, count) CHECK(values[i] == (i * size + rank) / 7.0);
    }
    MPI_Type_free(&part), MPI_File_close(&file);
    return finish();
}
