/* A full disk, a limit or one rank's mistake fails a collective call on every rank, with the right class. */
#include <sys/resource.h>

#include "check.h"

enum { COUNT = 5000 };

static MPI_File file;
static int values[COUNT];

static void open_interleaved(const char *path, int mode, const char *aggregation) {
    MPI_Datatype spaced;
    MPI_Info info;
    MPI_Info_create(&info), MPI_Info_set(info, "romio_cb_write", aggregation);
    EQUAL(MPI_File_open(WORLD, path, mode, info, &file), MPI_SUCCESS);
    MPI_Type_create_resized(MPI_INT, 0, 4 * size, &spaced);
    MPI_File_set_view(file, 4 * rank, MPI_INT, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_Type_free(&spaced), MPI_Info_free(&info);
}

/* Only the last rank has data. A request's failure must go to the file's handler, since the others are fatal. */
static void collective_writes_fail(int class) {
    int count = rank == size - 1 ? COUNT : 0;
    MPI_Request request;
    FAILS(MPI_File_write_at_all(file, 0, values, count, MPI_INT, MPI_STATUS_IGNORE), class);
    FAILS(MPI_File_write_ordered(file, values, count, MPI_INT, MPI_STATUS_IGNORE), class);
    EQUAL(MPI_File_iwrite_all(file, values, count, MPI_INT, &request), MPI_SUCCESS);
    FAILS(MPI_Wait(&request, MPI_STATUS_IGNORE), class);
    EQUAL(MPI_File_write_all_begin(file, values, count, MPI_INT), MPI_SUCCESS);
    FAILS(MPI_File_write_all_end(file, values, MPI_STATUS_IGNORE), class);
    FAILS(MPI_File_write_at(file, 0, values, COUNT, MPI_INT, MPI_STATUS_IGNORE), class);
}

static void a_limit_on_file_size_is_an_error_and_not_a_signal(const char *path, const char *aggregation) {
    struct rlimit before, small;
    MPI_Offset bytes;
    getrlimit(RLIMIT_FSIZE, &before);
    small = before, small.rlim_cur = 4096;
    open_interleaved(path, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, aggregation);
    setrlimit(RLIMIT_FSIZE, &small);
    collective_writes_fail(MPI_ERR_QUOTA);
    FAILS(MPI_File_set_size(file, 4097), MPI_ERR_QUOTA);
    FAILS(MPI_File_preallocate(file, 4097), MPI_ERR_QUOTA);
    EQUAL(MPI_File_preallocate(file, 4096), MPI_SUCCESS);
    EQUAL(MPI_File_preallocate(file, 100), MPI_SUCCESS);
    MPI_File_get_size(file, &bytes);
    EQUAL(bytes, 4096);
    setrlimit(RLIMIT_FSIZE, &before);
    MPI_File_close(&file);
}

static void one_ranks_mistake_fails_all(const char *path) {
    int last = rank == size - 1, lengths[] = {1, 1}, places[] = {1, 0};
    MPI_Datatype backwards;
    FAILS(MPI_File_open(WORLD, last ? "/dev/null/file" : "/dev/null", MPI_MODE_RDONLY, MPI_INFO_NULL, &file), MPI_ERR_BAD_FILE);
    open_interleaved(path, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, "automatic");
    FAILS(MPI_File_write_all(file, values, last ? -1 : 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_COUNT);
    FAILS(MPI_File_read_at_all(file, last ? -1 : 0, values, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_ARG);
    FAILS(MPI_File_write_at_all(file, last ? 1LL << 61 : 0, values, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_ARG);
    FAILS(MPI_File_read_ordered(file, values, 1, last ? MPI_DATATYPE_NULL : MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_TYPE);
    MPI_Type_indexed(2, lengths, places, MPI_INT, &backwards), committed(&backwards);
    FAILS(MPI_File_set_view(file, 0, MPI_INT, last ? backwards : MPI_INT, "native", MPI_INFO_NULL), MPI_ERR_IO);
    FAILS(MPI_File_set_view(file, 0, MPI_INT, MPI_SHORT, "native", MPI_INFO_NULL), MPI_ERR_TYPE);
    FAILS(MPI_File_set_size(file, rank), size > 1 ? MPI_ERR_NOT_SAME : MPI_SUCCESS);
    FAILS(MPI_File_read_all_end(file, values, MPI_STATUS_IGNORE), MPI_ERR_IO);
    MPI_Type_free(&backwards), MPI_File_close(&file);
    open_interleaved("/dev/null", MPI_MODE_WRONLY | MPI_MODE_SEQUENTIAL, "automatic");
    FAILS(MPI_File_write(file, values, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_UNSUPPORTED_OPERATION);
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    char path[4096];
    start();
    CHECK(argc == 2);
    snprintf(path, sizeof path, "%s/limited", argv[1]);
    EACH(aggregates, 2) {
        const char *aggregation = aggregates ? "enable" : "disable";
        open_interleaved("/dev/full", MPI_MODE_WRONLY, aggregation);
        collective_writes_fail(MPI_ERR_NO_SPACE);
        MPI_File_close(&file);
        a_limit_on_file_size_is_an_error_and_not_a_signal(path, aggregation);
    }
    one_ranks_mistake_fails_all(path);
    return finish();
}
