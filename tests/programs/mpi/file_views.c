/* Views, pointers, collective and nonblocking access, and representations, on files in the directory that the
 * argument names. What was written is checked with plain reads. */
#include <arpa/inet.h>
#include <float.h>
#include <stddef.h>

#include "check.h"

static char path[4096];
static MPI_File file;
static MPI_Status status;

/* `hints` holds keys and values in turn, and ends with a null pointer. */
static void open_with(int mode, const char **hints) {
    MPI_Info info;
    MPI_Info_create(&info);
    for (; hints && *hints; hints += 2) MPI_Info_set(info, hints[0], hints[1]);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, path, mode | MPI_MODE_CREATE | MPI_MODE_DELETE_ON_CLOSE, info, &file);
    MPI_Info_free(&info);
}

/* The file's first ints, once every rank has written. */
static int *contents(int count) {
    int *values = blank(count);
    MPI_Barrier(WORLD);
    FILE *stream = fopen(path, "rb");
    EQUAL(fread(values, sizeof(int), count, stream), count);
    fclose(stream);
    MPI_Barrier(WORLD);
    return values;
}

enum { ALONE, TOGETHER, STARTED_ALONE, STARTED_TOGETHER, SPLIT, WAYS };

static void transfer(int way, int writes, int *values, MPI_Datatype type) {
    MPI_Request request;
#define EITHER(read, write, ...) (writes ? write(file, __VA_ARGS__) : read(file, __VA_ARGS__))
    MPI_File_seek(file, 0, MPI_SEEK_SET);
    if (way == ALONE) EITHER(MPI_File_read, MPI_File_write, values, 1, type, &status);
    if (way == TOGETHER) EITHER(MPI_File_read_all, MPI_File_write_all, values, 1, type, &status);
    if (way == STARTED_ALONE) EITHER(MPI_File_iread_at, MPI_File_iwrite_at, 0, values, 1, type, &request);
    if (way == STARTED_TOGETHER) EITHER(MPI_File_iread_all, MPI_File_iwrite_all, values, 1, type, &request);
    if (way == STARTED_ALONE || way == STARTED_TOGETHER) MPI_Wait(&request, &status);
    if (way != SPLIT) return;
    EITHER(MPI_File_read_at_all_begin, MPI_File_write_at_all_begin, 0, values, 1, type);
    EITHER(MPI_File_read_at_all_end, MPI_File_write_at_all_end, values, &status);
}

/* After a header of one int come rows, in which each rank has `run` ints and one int is nobody's. */
static void interleaved_writes_leave_the_holes_alone(int way, int run, int rows, const char **hints) {
    int row = size * run + 1, total = 1 + rows * row, own = rows * run, elements, start = rank * run;
    int *before = blank(total), *out = filled(2 * own, rank, 0), *in = blank(2 * own);
    MPI_Datatype tile, spaced;
    MPI_Offset offset;
    open_with(MPI_MODE_RDWR, hints);
    if (rank == 0) MPI_File_write(file, before, total, MPI_INT, &status);
    MPI_Type_create_subarray(1, &row, &run, &start, MPI_ORDER_C, MPI_INT, &tile);
    MPI_Type_vector(own, 1, 2, MPI_INT, &spaced);
    MPI_File_set_view(file, sizeof(int), MPI_INT, committed(&tile), "native", MPI_INFO_NULL);
    MPI_Type_free(&tile);
    transfer(way, 1, out, committed(&spaced));
    EQUAL(count_of(&status, spaced), 1);
    int *after = contents(total);
    EQUAL(after[0], -1);
    EACH(y, rows) EACH(x, row) EQUAL(after[1 + y * row + x], x == row - 1 ? -1 : pattern(x / run, 0, 2 * (y * run + x % run)));
    MPI_File_get_byte_offset(file, run, &offset);
    EQUAL(offset, 4 * (1 + row + start));

    /* Of the last row, only rank 0's first int is left to read. */
    MPI_File_set_size(file, 4 * (2 + (rows - 1) * row));
    transfer(way, 0, in, spaced);
    MPI_Get_elements(&status, spaced, &elements);
    EQUAL(elements, own - run + (rank == 0));
    EACH(i, 2 * own) EQUAL(in[i], i % 2 || i / 2 >= elements ? -1 : out[i]);
    MPI_File_seek(file, 0, MPI_SEEK_END), MPI_File_get_position(file, &offset);
    EQUAL(offset, elements);
    MPI_Type_free(&spaced), MPI_File_close(&file);
    free(before), free(out), free(in), free(after);
}

static void the_shared_pointer_gives_each_access_its_own_place(void) {
    enum { RECORDS = 20 };
    int *out = filled(rank, rank, 0), *in = blank(rank), ordered = size * (size - 1) / 2, seen = 0;
    MPI_Request request;
    MPI_Offset position;
    open_with(MPI_MODE_RDWR, NULL);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "internal", MPI_INFO_NULL);
    MPI_File_write_ordered(file, out, rank, MPI_INT, &status);
    MPI_Barrier(WORLD);
    EACH(i, RECORDS / 2) {
        MPI_File_write_shared(file, &rank, 1, MPI_INT, &status);
        MPI_File_iwrite_shared(file, &rank, 1, MPI_INT, &request), MPI_Wait(&request, &status);
    }
    int *all = contents(ordered + RECORDS * size);
    HOLDS(all + rank * (rank - 1) / 2, rank, rank, 0);
    EACH(i, RECORDS * size) seen += all[ordered + i] == rank;
    EQUAL(seen, RECORDS);
    MPI_File_get_position_shared(file, &position);
    EQUAL(position, ordered + RECORDS * size);
    MPI_File_seek_shared(file, -position, MPI_SEEK_END);
    MPI_File_read_ordered_begin(file, in, rank, MPI_INT), MPI_File_read_ordered_end(file, in, &status);
    HOLDS(in, rank, rank, 0);
    MPI_File_close(&file);

    open_with(MPI_MODE_WRONLY | MPI_MODE_SEQUENTIAL, NULL);
    MPI_File_write_ordered(file, "abc", 3, MPI_CHAR, &status);
    MPI_File_set_view(file, MPI_DISPLACEMENT_CURRENT, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    char name[MPI_MAX_DATAREP_STRING];
    MPI_Datatype etype, filetype;
    MPI_File_get_view(file, &position, &etype, &filetype, name);
    CHECK(position == 3 * size && etype == MPI_INT && filetype == MPI_INT && strcmp(name, "native") == 0);
    MPI_File_close(&file);
    free(out), free(in), free(all);
}

static void atomic_accesses_never_mix(void) {
    enum { COUNT = 300 };
    int out[COUNT], in[COUNT], flag;
    MPI_Datatype spaced;
    open_with(MPI_MODE_RDWR, NULL);
    MPI_Type_create_resized(MPI_INT, 0, 8, &spaced);
    MPI_File_set_view(file, 0, MPI_INT, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_File_set_atomicity(file, 1), MPI_File_get_atomicity(file, &flag);
    CHECK(flag);
    EACH(round, 20) {
        EACH(i, COUNT) out[i] = pattern(rank, 0, round);
        MPI_File_write_at(file, 0, out, COUNT, MPI_INT, &status);
        MPI_File_read_at(file, 0, in, COUNT, MPI_INT, &status);
        EACH(i, COUNT) EQUAL(in[i], in[0]);
    }
    MPI_Type_free(&spaced), MPI_File_close(&file);
}

static void external32_is_big_endian_and_unpadded(void) {
    struct Record { short small; long wide; double real; long double longer; } out[2] = {{258, -2, 1.0, -1.5L}, {1, 2, 0.1, LDBL_MAX}}, in[2];
    static const unsigned char FIRST[30] = {1, 2, 255, 255, 255, 254, 0x3f, 0xf0, 0, 0, 0, 0, 0, 0, 0xbf, 0xff, 0x80};
    int lengths[] = {1, 1, 1, 1};
    MPI_Aint places[] = {0, offsetof(struct Record, wide), offsetof(struct Record, real), offsetof(struct Record, longer)};
    MPI_Datatype members[] = {MPI_SHORT, MPI_LONG, MPI_DOUBLE, MPI_LONG_DOUBLE}, record;
    MPI_Aint position = 0, bytes;
    unsigned char packed[60];
    MPI_Type_create_struct(4, lengths, places, members, &record);
    MPI_Pack_external_size("external32", 2, committed(&record), &bytes);
    MPI_Pack_external("external32", out, 2, record, packed, sizeof packed, &position);
    CHECK(bytes == 60 && position == 60 && memcmp(packed, FIRST, sizeof FIRST) == 0);
    position = 0;
    MPI_Unpack_external("external32", packed, sizeof packed, &position, in, 2, record);
    EACH(i, 2) CHECK(in[i].small == out[i].small && in[i].wide == out[i].wide && in[i].real == out[i].real && in[i].longer == out[i].longer);
    MPI_Type_free(&record);

    /* A portable filetype is scaled to the file's longs. */
    long values[] = {rank, -rank}, back[3] = {0};
    int one = 1;
    MPI_Datatype tile;
    open_with(MPI_MODE_RDWR, NULL);
    MPI_Type_create_subarray(1, &size, &one, &rank, MPI_ORDER_C, MPI_LONG, &tile);
    MPI_File_set_view(file, 0, MPI_LONG, committed(&tile), "external32", MPI_INFO_NULL);
    MPI_File_get_type_extent(file, tile, &bytes);
    EQUAL(bytes, 4 * size);
    MPI_File_write_all(file, values, 2, MPI_LONG, &status);
    int *all = contents(2 * size);
    EACH(i, size) CHECK((int)ntohl(all[i]) == i && (int)ntohl(all[size + i]) == -i);
    MPI_File_read_at_all(file, 0, back, 3, MPI_LONG, &status);
    CHECK(count_of(&status, MPI_LONG) == 2 && back[0] == rank && back[1] == -rank);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN);
    values[0] = rank == 0 ? 1L << 40 : 0;
    FAILS(MPI_File_write_all(file, values, 1, MPI_LONG, &status), MPI_ERR_CONVERSION);
    MPI_Type_free(&tile), MPI_File_close(&file);
    free(all);
}

/* A representation that keeps a short as an int, plus what the extra state points to. */
static int widen(void *memory, MPI_Datatype type, int count, void *stored, MPI_Offset position, void *state) {
    EACH(i, count) ((int *)stored)[i] = ((short *)memory)[position + i] + *(int *)state;
    return type == MPI_SHORT ? MPI_SUCCESS : MPI_ERR_TYPE;
}

static int narrow(void *memory, MPI_Datatype type, int count, void *stored, MPI_Offset position, void *state) {
    EACH(i, count) ((short *)memory)[position + i] = ((int *)stored)[i] - *(int *)state;
    return type == MPI_SHORT ? MPI_SUCCESS : MPI_ERR_TYPE;
}

static int extent_of(MPI_Datatype type, MPI_Aint *extent, void *state) {
    (void)type, (void)state;
    return *extent = 4, MPI_SUCCESS;
}

static void a_registered_representation_converts_both_ways(void) {
    static int bias = 100000;
    short out[] = {rank, 7}, in[2];
    MPI_Request request;
    MPI_Register_datarep("wide", narrow, widen, extent_of, &bias);
    open_with(MPI_MODE_RDWR, NULL);
    MPI_File_set_view(file, 0, MPI_SHORT, MPI_SHORT, "wide", MPI_INFO_NULL);
    MPI_File_write_at_all(file, 2 * rank, out, 2, MPI_SHORT, &status);
    int *all = contents(2 * size);
    EACH(i, size) CHECK(all[2 * i] == bias + i && all[2 * i + 1] == bias + 7);
    MPI_File_iread_at_all(file, 2 * right, in, 2, MPI_SHORT, &request), MPI_Wait(&request, &status);
    CHECK(count_of(&status, MPI_SHORT) == 2 && in[0] == right && in[1] == 7);
    MPI_File_set_errhandler(file, MPI_ERRORS_RETURN), MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_RETURN);
    FAILS(MPI_File_write(file, out, 1, MPI_UNSIGNED_SHORT, &status), MPI_ERR_CONVERSION);
    FAILS(MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "narrow", MPI_INFO_NULL), MPI_ERR_UNSUPPORTED_DATAREP);
    FAILS(MPI_Register_datarep("wide", narrow, widen, extent_of, &bias), MPI_ERR_DUP_DATAREP);
    MPI_File_close(&file);
    free(all);
}

int main(int argc, char **argv) {
    const char *many_rounds[] = {"cb_buffer_size", "10001", "cb_nodes", "2", "romio_cb_write", "enable", "romio_cb_read", "enable", NULL};
    start();
    CHECK(argc == 2);
    snprintf(path, sizeof path, "%s/views", argv[1]);
    EACH(way, WAYS) {
        interleaved_writes_leave_the_holes_alone(way, 3, 1500, many_rounds);
        interleaved_writes_leave_the_holes_alone(way, 1, 70, NULL);
    }
    interleaved_writes_leave_the_holes_alone(TOGETHER, 30000, 4, NULL);
    interleaved_writes_leave_the_holes_alone(ALONE, 1, 70000, NULL);
    interleaved_writes_leave_the_holes_alone(TOGETHER, 600000, 2, NULL);
    the_shared_pointer_gives_each_access_its_own_place();
    atomic_accesses_never_mix();
    external32_is_big_endian_and_unpadded();
    a_registered_representation_converts_both_ways();
    return finish();
}
