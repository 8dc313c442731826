/* The standard's rules of consistency, in each folder that the arguments name. They are hard to keep when the ranks
 * are different clients of NFS, and when some write through the gaps between others' bytes. It needs two ranks. */
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

#define NO_STATUS MPI_STATUS_IGNORE
enum { CREATE = MPI_MODE_CREATE | MPI_MODE_RDWR, TURNS = 6 };

static char path[4096];
static MPI_File file;
static MPI_Info hints;

static void open_on(MPI_Comm comm, int mode) { MPI_File_open(comm, path, mode, MPI_INFO_NULL, &file); }

static void settle(void) { MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file); }

static void put(int index, int value) { MPI_File_write_at(file, 4 * index, &value, 1, MPI_INT, NO_STATUS); }

static int get(int index) {
    int value = -1;
    MPI_File_read_at(file, 4 * index, &value, 1, MPI_INT, NO_STATUS);
    return value;
}

static MPI_Offset bytes(void) {
    MPI_Offset length;
    MPI_File_get_size(file, &length);
    return length;
}

/* Closes the file, and deletes it once a new reader has found exactly the numbers from 1 to count. */
static void ends_up_counting_to(int count) {
    int *values = blank(count);
    MPI_File_close(&file), MPI_Barrier(WORLD);
    open_on(WORLD, MPI_MODE_RDONLY | MPI_MODE_DELETE_ON_CLOSE);
    EQUAL(bytes(), 4 * count);
    MPI_File_read_at(file, 0, values, count, MPI_INT, NO_STATUS);
    EACH(i, count) EQUAL(values[i], i + 1);
    MPI_File_close(&file), free(values);
}

static void blocks_that_meet_within_a_page(int count) {
    int *values = blank(count);
    open_on(WORLD, CREATE);
    EACH(round, 2) {
        EACH(i, count) values[i] = round * (rank * count + i + 1);
        MPI_File_write_at_all(file, 4L * rank * count, values, count, MPI_INT, NO_STATUS);
        settle();
        MPI_File_read_at_all(file, 4L * right * count, values, count, MPI_INT, NO_STATUS);
        EACH(i, count) EQUAL(values[i], round * (right * count + i + 1));
        settle();
    }
    ends_up_counting_to(size * count), free(values);
}

static void turns_at_counting_and_appending(MPI_Comm comm) {
    if (rank == 0) open_on(MPI_COMM_SELF, CREATE), put(0, TURNS + 1), MPI_File_close(&file);
    MPI_Barrier(WORLD);
    open_on(comm, MPI_MODE_RDWR);
    EACH(turn, TURNS) {
        int next = turn + 2;
        EQUAL(bytes(), 4 * (turn + 1));
        EQUAL(get(0), TURNS + 1 - turn);
        settle();
        if (turn % size == rank) {
            put(0, get(0) - 1);
            MPI_File_seek(file, 0, MPI_SEEK_END), MPI_File_write(file, &next, 1, MPI_INT, NO_STATUS);
        }
        settle();
    }
    ends_up_counting_to(TURNS + 1);
}

static void resizing_appending_and_the_shared_pointer(void) {
    int next = rank + 3;
    MPI_Offset position;
    open_on(WORLD, CREATE);
    MPI_File_preallocate(file, 10000);
    EQUAL(bytes(), 10000);
    if (rank == size - 1) put(0, 1), put(1, 2), put(2, 9);
    settle();
    EQUAL(get(2), 9);
    MPI_File_set_size(file, 8);
    EQUAL(bytes(), 8);
    EQUAL(get(2), -1);
    MPI_File_close(&file);
    open_on(WORLD, MPI_MODE_WRONLY | MPI_MODE_APPEND);
    MPI_File_get_position(file, &position);
    EQUAL(position, 8);
    MPI_File_write_ordered(file, &next, 1, MPI_INT, NO_STATUS);
    EACH(turn, size) {
        next = size + 3 + turn;
        if (turn == rank) MPI_File_write_shared(file, &next, 1, MPI_INT, NO_STATUS);
        MPI_Barrier(WORLD);
    }
    ends_up_counting_to(2 + 2 * size);
}

/* Each rank has every size-th number. The first `one_by_one` ranks write theirs singly, and the others through a view,
 * again and again, so that a span that they write back meets the others' writes. */
static void interleaved_writers(MPI_Comm comm, int mode, int one_by_one, int count) {
    int *values = blank(count), is_single = rank < one_by_one;
    MPI_Datatype spaced;
    MPI_Request request;
    MPI_Type_create_resized(MPI_INT, 0, is_single ? 4 : 4 * size, &spaced);
    EACH(i, count) values[i] = i * size + rank + 1;
    MPI_File_open(comm, path, MPI_MODE_CREATE | mode, hints, &file);
    MPI_File_set_view(file, is_single ? 0 : 4 * rank, MPI_BYTE, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_Barrier(WORLD);
    if (is_single) EACH(i, count) put(i * size + rank, values[i]);
    MPI_Ibarrier(WORLD, &request);
    for (int all_done = 0, round = 0; !all_done; round++) {
        if (!is_single && round < 30) MPI_File_write_at(file, 0, values, count, MPI_INT, NO_STATUS);
        MPI_Test(&request, &all_done, NO_STATUS);
    }
    ends_up_counting_to(size * count), MPI_Type_free(&spaced), free(values);
}

/* A look that finds nothing is remembered. */
static void names_that_appear_elsewhere(void) {
    char *name = path + strlen(path);
    /* Often, so that some changes of the folder fall within one tick of the server's clock. */
    EACH(turn, 32) {
        int way = turn % 4;
        sprintf(name, way == 3 ? ".%02d/inner" : ".%02d", turn);
        EACH(look, 2) CHECK(access(path, F_OK) != 0);
        MPI_Barrier(WORLD);
        if (way == 3 && rank == 0) name[3] = 0, mkdir(path, 0777), name[3] = '/';
        if (way > 0 && rank == 0) open_on(MPI_COMM_SELF, CREATE), MPI_File_close(&file);
        if (way == 0) open_on(WORLD, CREATE | MPI_MODE_EXCL), MPI_File_close(&file);
        MPI_Barrier(WORLD);
        if (way % 2) open_on(MPI_COMM_SELF, MPI_MODE_RDONLY), MPI_File_close(&file);
        MPI_Barrier(WORLD);
        if (rank == 1) MPI_File_delete(path, MPI_INFO_NULL);
        if (way == 3 && rank == 1) name[3] = 0, EQUAL(rmdir(path), 0);
    }
    *name = 0;
}

/* As a checkpoint is: the last one stays under another name, and a new file takes its place. */
static void a_file_that_is_replaced_elsewhere(void) {
    char old[sizeof path + 4];
    sprintf(old, "%s.old", path);
    for (int version = 3; version > 0; version--) {
        if (rank == 0) rename(path, old), open_on(MPI_COMM_SELF, CREATE), put(0, version), MPI_File_close(&file);
        MPI_Barrier(WORLD);
        open_on(WORLD, MPI_MODE_RDONLY);
        EQUAL(get(0), version);
        MPI_File_close(&file), MPI_Barrier(WORLD);
    }
    if (rank == 0) MPI_File_delete(old, MPI_INFO_NULL), MPI_File_delete(path, MPI_INFO_NULL);
}

static void atomic_writes_are_seen_before_their_requests_complete(void) {
    open_on(WORLD, CREATE);
    MPI_File_set_atomicity(file, 1);
    for (int round = 20; round >= 0; round--) {
        int value = 100 * round + rank + 1;
        MPI_Request request;
        (round % 2 ? MPI_File_iwrite_at : MPI_File_iwrite_at_all)(file, 4 * rank, &value, 1, MPI_INT, &request);
        MPI_Barrier(WORLD);
        EQUAL(get(right), 100 * round + right + 1);
        MPI_Wait(&request, NO_STATUS), MPI_Barrier(WORLD);
    }
    ends_up_counting_to(size);
}

/* All ranks write the same runs, each its own number, so a reader must find one number throughout. */
static void atomic_accesses_do_not_mix(void) {
    int values[8];
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 200000, &spaced);
    open_on(WORLD, CREATE | MPI_MODE_DELETE_ON_CLOSE);
    MPI_File_set_view(file, 0, MPI_INT, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_File_set_atomicity(file, 1);
    EACH(round, 10) {
        EACH(i, LENGTH(values)) values[i] = pattern(rank, round, 0);
        (round % 2 ? MPI_File_write_at : MPI_File_write_at_all)(file, 0, values, LENGTH(values), MPI_INT, NO_STATUS);
        MPI_File_read_at(file, 0, values, LENGTH(values), MPI_INT, NO_STATUS);
        EACH(i, LENGTH(values)) EQUAL(values[i], values[0]);
    }
    MPI_File_close(&file), MPI_Type_free(&spaced);
}

int main(int argc, char **argv) {
    start();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    for (int folder = 1; folder < argc; folder++) {
        snprintf(path, sizeof path - 20, "%s/data%d", argv[folder], folder);
        RUN(blocks_that_meet_within_a_page(25));
        RUN(blocks_that_meet_within_a_page(270001));
        RUN(turns_at_counting_and_appending(WORLD));
        RUN(turns_at_counting_and_appending(MPI_COMM_SELF));
        RUN(resizing_appending_and_the_shared_pointer());
        hints = MPI_INFO_NULL;
        RUN(interleaved_writers(WORLD, MPI_MODE_RDWR, size, 40));
        EACH(sieves, 2) {
            /* Without the hint, each number is a round trip on NFS. */
            int count = sieves ? 100 : 10;
            if (sieves) MPI_Info_create(&hints), MPI_Info_set(hints, "romio_ds_write", "enable");
            RUN(interleaved_writers(WORLD, MPI_MODE_WRONLY, 0, count));
            RUN(interleaved_writers(WORLD, MPI_MODE_RDWR, 1, count));
            RUN(interleaved_writers(MPI_COMM_SELF, MPI_MODE_WRONLY, 1, count));
        }
        MPI_Info_free(&hints);
        RUN(names_that_appear_elsewhere());
        RUN(a_file_that_is_replaced_elsewhere());
        RUN(atomic_accesses_do_not_mix());
        RUN(atomic_writes_are_seen_before_their_requests_complete());
    }
    return finish();
}
