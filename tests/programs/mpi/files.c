/* MPI-IO on a file in the directory that the argument names. */
#include <unistd.h>

#include "check.h"

static char path[4096];

static int open_as(int mode, MPI_File *file) { return MPI_File_open(WORLD, path, mode, MPI_INFO_NULL, file); }

static void ranks_read_what_others_wrote(int count) {
    int *out = filled(count, rank, 0), *in = blank(2 * count), mode;
    MPI_Offset block = 4LL * count, bytes;
    MPI_Datatype spaced;
    MPI_Status status;
    MPI_File file;
    EQUAL(open_as(MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_RDWR, &file), MPI_SUCCESS);
    MPI_File_write_at_all(file, rank * block, out, count, MPI_INT, &status);
    EQUAL(count_of(&status, MPI_INT), count);
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    MPI_File_get_size(file, &bytes);
    EQUAL(bytes, size * block);
    MPI_Type_create_resized(MPI_INT, 0, 8, &spaced);
    MPI_File_read_at(file, right * block, in, count, committed(&spaced), &status);
    MPI_Type_free(&spaced);
    EACH(i, 2 * count) EQUAL(in[i], i % 2 ? -1 : pattern(right, 0, i / 2));
    MPI_Barrier(WORLD);
    MPI_File_set_size(file, block);
    MPI_File_close(&file);
    CHECK(file == MPI_FILE_NULL);

    EQUAL(open_as(MPI_MODE_RDONLY | MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE, &file), MPI_SUCCESS);
    MPI_File_get_amode(file, &mode);
    EQUAL(mode, MPI_MODE_RDONLY | MPI_MODE_APPEND | MPI_MODE_DELETE_ON_CLOSE);
    MPI_File_get_position(file, &bytes);
    EQUAL(bytes, block);
    MPI_File_seek(file, -block, MPI_SEEK_CUR);
    MPI_File_read(file, in, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_read(file, in + 1, count, MPI_INT, &status);
    EQUAL(count_of(&status, MPI_INT), count - 1);
    HOLDS(in, count, 0, 0);
    MPI_File_close(&file);
    MPI_Barrier(WORLD);
    CHECK(access(path, F_OK) != 0);
    free(out), free(in);
}

static void errors_are_returned_with_their_classes(void) {
    MPI_File file;
    MPI_Errhandler handler;
    int value = 0;
    FAILS(open_as(MPI_MODE_RDONLY, &file), MPI_ERR_NO_SUCH_FILE);
    FAILS(open_as(MPI_MODE_RDONLY | MPI_MODE_CREATE, &file), MPI_ERR_AMODE);
    FAILS(open_as(MPI_MODE_RDWR | MPI_MODE_WRONLY, &file), MPI_ERR_AMODE);
    FAILS(MPI_File_delete(path, MPI_INFO_NULL), MPI_ERR_NO_SUCH_FILE);
    MPI_Barrier(WORLD);
    EQUAL(open_as(MPI_MODE_CREATE | MPI_MODE_WRONLY, &file), MPI_SUCCESS);
    FAILS(MPI_File_read_at(file, 0, &value, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_ACCESS);
    MPI_File_get_errhandler(file, &handler);
    CHECK(handler == MPI_ERRORS_RETURN);
    MPI_File_close(&file);
    FAILS(MPI_File_sync(file), MPI_ERR_FILE);
    FAILS(open_as(MPI_MODE_CREATE | MPI_MODE_EXCL | MPI_MODE_WRONLY, &file), MPI_ERR_FILE_EXISTS);
    EQUAL(open_as(MPI_MODE_RDONLY, &file), MPI_SUCCESS);
    FAILS(MPI_File_write_at(file, 0, &value, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_ERR_READ_ONLY);
    MPI_File_close(&file);
    if (rank == 0) EQUAL(MPI_File_delete(path, MPI_INFO_NULL), MPI_SUCCESS);
}

static MPI_File heard_on;
static int heard_class;

static void hear(MPI_File *file, int *code, ...) { heard_on = *file, heard_class = class_of(*code); }

static void replace_code(MPI_File *file, int *code, ...) { (void)file, *code = MPI_ERR_OTHER; }

static void a_handler_may_replace_the_code(void) {
    MPI_Errhandler handler;
    MPI_File_create_errhandler(replace_code, &handler);
    MPI_File_set_errhandler(MPI_FILE_NULL, handler);
    MPI_Errhandler_free(&handler);
    FAILS(MPI_File_delete(path, MPI_INFO_NULL), MPI_ERR_OTHER);
}

static void a_file_has_a_position_a_group_and_the_default_handler(void) {
    MPI_Errhandler handler;
    MPI_File file;
    MPI_Group group;
    MPI_Offset position;
    int members;
    MPI_File_create_errhandler(hear, &handler);
    MPI_File_set_errhandler(MPI_FILE_NULL, handler);
    MPI_Errhandler_free(&handler);
    FAILS(open_as(MPI_MODE_RDONLY, &file), MPI_ERR_NO_SUCH_FILE);
    CHECK(heard_on == MPI_FILE_NULL && heard_class == MPI_ERR_NO_SUCH_FILE);
    open_as(MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, &file);
    MPI_File_call_errhandler(file, MPI_ERR_IO);
    CHECK(heard_on == file && heard_class == MPI_ERR_IO);
    MPI_File_get_group(file, &group);
    MPI_Group_size(group, &members);
    EQUAL(members, size);
    MPI_File_seek(file, 4 * rank, MPI_SEEK_SET);
    MPI_File_write_all(file, &rank, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_get_position(file, &position);
    EQUAL(position, 4 * rank + 4);
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    MPI_File_seek(file, -4, MPI_SEEK_END);
    MPI_File_read_all(file, &members, 1, MPI_INT, MPI_STATUS_IGNORE);
    EQUAL(members, size - 1);
    MPI_Group_free(&group), MPI_File_close(&file);
}

static void romios_prefixes_are_no_part_of_a_name(void) {
    const char *prefixes[] = {"ufs", "NFS", "lustre", "gpfs", "xfs", "panfs", "daos", "ime", "pvfs2", "testfs"};
    char name[sizeof path + 10];
    MPI_File file;
    EACH(i, LENGTH(prefixes)) {
        snprintf(name, sizeof name, "%s:%s", prefixes[i], path);
        EQUAL(MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file), MPI_SUCCESS);
        MPI_File_close(&file);
        EQUAL(access(path, F_OK), 0);
        EQUAL(MPI_File_delete(name, MPI_INFO_NULL), MPI_SUCCESS);
    }
    snprintf(name, sizeof name, "other:%s", path);
    FAILS(MPI_File_open(MPI_COMM_SELF, name, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file), MPI_ERR_NO_SUCH_FILE);
}

int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    snprintf(path, sizeof path, "%s/data", argv[1]);
    RUN(ranks_read_what_others_wrote(3));
    RUN(ranks_read_what_others_wrote(400009));
    RUN(errors_are_returned_with_their_classes());
    RUN(rank == 0 ? romios_prefixes_are_no_part_of_a_name() : (void)0);
    RUN(a_file_has_a_position_a_group_and_the_default_handler());
    RUN(a_handler_may_replace_the_code());
    return finish();
}
