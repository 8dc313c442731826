/* Datatypes: what each constructor selects, its bounds and contents, and packing. */
#include <stddef.h>

#include "check.h"

#define INTS(...) ((int[]){__VA_ARGS__})
#define BYTES(...) ((MPI_Aint[]){__VA_ARGS__})
#define LIST(...) INTS(__VA_ARGS__), LENGTH(INTS(__VA_ARGS__))
#define NONE NULL, 0

static MPI_Datatype type;

/* `type` has these bounds in ints, and selects these ints: in both directions, and when packed. */
static void check_layout(int lower, int extent, const int *picked, int count) {
    enum { SPAN = 200, ORIGIN = 20, COPIES = 2 };
    int *memory = filled(SPAN, 0, 0), *dense = blank(SPAN), *back = blank(SPAN), bytes, position = 0;
    MPI_Aint got_lower, got_extent;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &got_lower, &got_extent);
    EQUAL(bytes, count * 4);
    EQUAL(got_lower, lower * 4);
    EQUAL(got_extent, extent * 4);

    MPI_Sendrecv(memory + ORIGIN, COPIES, type, right, 0, dense, SPAN, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(dense, COPIES * count, MPI_INT, right, 0, back + ORIGIN, COPIES, type, left, 0, WORLD,
                 MPI_STATUS_IGNORE);
    EACH(copy, COPIES) EACH(i, count) {
        int at = ORIGIN + copy * extent + picked[i];
        EQUAL(dense[copy * count + i], memory[at]);
        EQUAL(back[at], memory[at]);
        back[at] = -1;
    }
    EACH(i, SPAN) EQUAL(back[i], -1);

    MPI_Pack(memory + ORIGIN, 1, type, dense, SPAN * 4, &position, WORLD);
    MPI_Pack_size(1, type, WORLD, &bytes);
    CHECK(position <= bytes);
    position = 0;
    MPI_Unpack(dense, bytes, &position, back, count, MPI_INT, WORLD);
    EACH(i, count) EQUAL(back[i], memory[ORIGIN + picked[i]]);
    free(memory), free(dense), free(back);
}

/* `type` was built from MPI_INT with these arguments. Frees it. */
static void check_contents(int combiner, const int *ints, int int_count, const int *addresses, int address_count) {
    int counts[3], got_combiner, got_ints[20];
    MPI_Aint got_addresses[4];
    MPI_Datatype inner[4];
    MPI_Type_get_envelope(type, &counts[0], &counts[1], &counts[2], &got_combiner);
    EQUAL(got_combiner, combiner);
    EQUAL(counts[0], int_count);
    EQUAL(counts[1], address_count);
    MPI_Type_get_contents(type, counts[0], counts[1], counts[2], got_ints, got_addresses, inner);
    EACH(i, int_count) EQUAL(got_ints[i], ints[i]);
    EACH(i, address_count) EQUAL(got_addresses[i], addresses[i]);
    CHECK(inner[0] == MPI_INT);
    MPI_Type_free(&type);
    CHECK(type == MPI_DATATYPE_NULL);
}

static void each_constructor_selects_its_elements(void) {
    MPI_Type_dup(MPI_INT, &type);
    check_layout(0, 1, LIST(0));
    check_contents(MPI_COMBINER_DUP, NONE, NONE);
    MPI_Type_contiguous(3, MPI_INT, &type);
    check_layout(0, 3, LIST(0, 1, 2));
    check_contents(MPI_COMBINER_CONTIGUOUS, LIST(3), NONE);
    MPI_Type_vector(3, 2, -4, MPI_INT, &type);
    check_layout(-8, 10, LIST(0, 1, -4, -3, -8, -7));
    check_contents(MPI_COMBINER_VECTOR, LIST(3, 2, -4), NONE);
    MPI_Type_create_hvector(2, 1, 12, MPI_INT, &type);
    check_layout(0, 4, LIST(0, 3));
    check_contents(MPI_COMBINER_HVECTOR, LIST(2, 1), LIST(12));
    MPI_Type_indexed(3, INTS(2, 0, 1), INTS(5, 3, 1), MPI_INT, &type);
    check_layout(1, 6, LIST(5, 6, 1));
    check_contents(MPI_COMBINER_INDEXED, LIST(3, 2, 0, 1, 5, 3, 1), NONE);
    MPI_Type_create_hindexed(2, INTS(1, 2), BYTES(16, 4), MPI_INT, &type);
    check_layout(1, 4, LIST(4, 1, 2));
    check_contents(MPI_COMBINER_HINDEXED, LIST(2, 1, 2), LIST(16, 4));
    MPI_Type_create_indexed_block(2, 2, INTS(4, 0), MPI_INT, &type);
    check_layout(0, 6, LIST(4, 5, 0, 1));
    check_contents(MPI_COMBINER_INDEXED_BLOCK, LIST(2, 2, 4, 0), NONE);
    MPI_Type_create_hindexed_block(2, 1, BYTES(8, 20), MPI_INT, &type);
    check_layout(2, 4, LIST(2, 5));
    check_contents(MPI_COMBINER_HINDEXED_BLOCK, LIST(2, 1), LIST(8, 20));
    MPI_Type_create_struct(2, INTS(1, 1), BYTES(12, 0), (MPI_Datatype[]){MPI_INT, MPI_2INT}, &type);
    check_layout(0, 4, LIST(3, 0, 1));
    check_contents(MPI_COMBINER_STRUCT, LIST(2, 1, 1), LIST(12, 0));
    MPI_Type_create_resized(MPI_INT, -4, 12, &type);
    check_layout(-1, 3, LIST(0));
    check_contents(MPI_COMBINER_RESIZED, NONE, LIST(-4, 12));
}

static void array_constructors_follow_the_storage_order(void) {
    enum { BLOCK = MPI_DISTRIBUTE_BLOCK, CYCLIC = MPI_DISTRIBUTE_CYCLIC, DEFAULT = MPI_DISTRIBUTE_DFLT_DARG };
    MPI_Type_create_subarray(2, INTS(3, 4), INTS(2, 2), INTS(1, 1), MPI_ORDER_C, MPI_INT, &type);
    check_layout(0, 12, LIST(5, 6, 9, 10));
    check_contents(MPI_COMBINER_SUBARRAY, LIST(2, 3, 4, 2, 2, 1, 1, MPI_ORDER_C), NONE);
    MPI_Type_create_subarray(2, INTS(3, 4), INTS(2, 2), INTS(1, 1), MPI_ORDER_FORTRAN, MPI_INT, &type);
    check_layout(0, 12, LIST(4, 5, 7, 8));
    MPI_Type_free(&type);
    MPI_Type_create_darray(4, 2, 2, INTS(3, 5), INTS(BLOCK, CYCLIC), INTS(DEFAULT, 2), INTS(2, 2), MPI_ORDER_C,
                           MPI_INT, &type);
    check_layout(0, 15, LIST(10, 11, 14));
    check_contents(MPI_COMBINER_DARRAY, LIST(4, 2, 2, 3, 5, BLOCK, CYCLIC, DEFAULT, 2, 2, 2, MPI_ORDER_C), NONE);
}

static void an_inner_type_outlives_its_handle(void) {
    MPI_Datatype inner;
    MPI_Aint lower, extent;
    int count;
    MPI_Type_vector(2, 1, 2, MPI_INT, &inner);
    MPI_Type_contiguous(2, inner, &type);
    MPI_Type_free(&inner);
    check_layout(0, 6, LIST(0, 2, 3, 5));
    MPI_Type_get_contents(type, 1, 0, 1, &count, NULL, &inner);
    MPI_Type_free(&type);
    MPI_Type_create_resized(inner, 4, 400, &type);
    MPI_Type_get_true_extent(type, &lower, &extent);
    CHECK(lower == 0 && extent == 12);
    MPI_Type_free(&type);
    type = inner;
    check_contents(MPI_COMBINER_VECTOR, LIST(2, 1, 2), NONE);
}

static void large_strided_messages_survive_freeing_their_type(void) {
    enum { COUNT = 100003 };
    int *out = filled(3 * COUNT, rank, right), *in = blank(2 * COUNT);
    MPI_Request requests[2];
    MPI_Type_vector(COUNT, 1, 3, MPI_INT, &type);
    MPI_Isend(out, 1, committed(&type), right, 0, WORLD, &requests[0]);
    MPI_Type_free(&type);
    MPI_Type_create_resized(MPI_INT, 0, 8, &type);
    MPI_Irecv(in, COUNT, committed(&type), left, 0, WORLD, &requests[1]);
    MPI_Type_free(&type);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    EACH(i, 2 * COUNT) EQUAL(in[i], i % 2 ? -1 : pattern(left, rank, i / 2 * 3));
    free(out), free(in);
}

static void structs_travel_by_address_and_count_their_elements(void) {
    struct record { double weight; short id; char letter; } out = {rank + 0.5, 7, 'x'}, in[2] = {{0}};
    MPI_Datatype members[] = {MPI_DOUBLE, MPI_SHORT, MPI_CHAR}, absolute;
    MPI_Aint at[3], lower, extent;
    MPI_Status status;
    int elements;
    MPI_Get_address(&out.weight, &at[0]);
    MPI_Get_address(&out.id, &at[1]);
    EQUAL(MPI_Aint_diff(at[1], at[0]), offsetof(struct record, id));
    at[2] = MPI_Aint_add(at[0], offsetof(struct record, letter));
    MPI_Type_create_struct(2, INTS(1, 1), at, members, &absolute);
    EACH(i, 3) at[2 - i] -= at[0];
    MPI_Type_create_struct(3, INTS(1, 1, 1), at, members, &type);
    MPI_Type_get_extent(type, &lower, &extent);
    EQUAL(extent, sizeof out);
    MPI_Sendrecv(MPI_BOTTOM, 1, committed(&absolute), right, 0, in, 2, committed(&type), left, 0, WORLD, &status);
    CHECK(in[0].weight == left + 0.5 && in[0].id == 7 && in[0].letter == 0);
    MPI_Get_elements(&status, type, &elements);
    EQUAL(elements, 2);
    EQUAL(count_of(&status, type), MPI_UNDEFINED);
    MPI_Type_free(&absolute), MPI_Type_free(&type);
}

static void predefined_types_have_their_c_sizes_and_names(void) {
#define ROW(handle, c) {handle, #handle, sizeof(c)}
    const struct { MPI_Datatype type; const char *name; int extent; } rows[] = {
        ROW(MPI_CHAR, char), ROW(MPI_SIGNED_CHAR, char), ROW(MPI_UNSIGNED_CHAR, char), ROW(MPI_BYTE, char),
        ROW(MPI_WCHAR, wchar_t), ROW(MPI_SHORT, short), ROW(MPI_UNSIGNED_SHORT, short), ROW(MPI_INT, int),
        ROW(MPI_UNSIGNED, int), ROW(MPI_LONG, long), ROW(MPI_UNSIGNED_LONG, long), ROW(MPI_FLOAT, float),
        ROW(MPI_LONG_LONG_INT, long long), ROW(MPI_DOUBLE, double), ROW(MPI_LONG_DOUBLE, long double),
        ROW(MPI_INT8_T, char), ROW(MPI_UINT16_T, short), ROW(MPI_INT32_T, int), ROW(MPI_UINT64_T, long long),
        ROW(MPI_C_BOOL, _Bool), ROW(MPI_C_DOUBLE_COMPLEX, double _Complex), ROW(MPI_AINT, MPI_Aint),
        ROW(MPI_OFFSET, MPI_Offset), ROW(MPI_COUNT, MPI_Count), ROW(MPI_2INT, int[2]), ROW(MPI_PACKED, char),
        ROW(MPI_DOUBLE_INT, struct { double value; int index; }), ROW(MPI_DOUBLE_PRECISION, double),
        ROW(MPI_SHORT_INT, struct { short value; int index; }), ROW(MPI_INTEGER, int),
    };
    char name[MPI_MAX_OBJECT_NAME];
    int length, unused, combiner;
    MPI_Count lower, extent;
    EACH(i, LENGTH(rows)) {
        MPI_Type_get_extent_x(rows[i].type, &lower, &extent);
        EQUAL(extent, rows[i].extent);
        MPI_Type_get_name(rows[i].type, name, &length);
        CHECK(!strcmp(name, rows[i].name));
        MPI_Type_get_envelope(rows[i].type, &unused, &unused, &unused, &combiner);
        EQUAL(combiner, MPI_COMBINER_NAMED);
    }
    MPI_Type_match_size(MPI_TYPECLASS_COMPLEX, 16, &type);
    MPI_Type_size(type, &length);
    EQUAL(length, 16);
}

static void a_size_beyond_an_int_is_undefined(void) {
    MPI_Count large;
    int small;
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Type_contiguous(1 << 30, MPI_DOUBLE, &type);
    MPI_Type_size(type, &small);
    MPI_Type_size_x(type, &large);
    EQUAL(small, MPI_UNDEFINED);
    EQUAL(large, 8LL << 30);
    MPI_Type_set_name(type, "huge");
    MPI_Type_get_name(type, name, &small);
    CHECK(small == 4 && !strcmp(name, "huge"));
    MPI_Type_free(&type);
    MPI_Type_contiguous(0, MPI_INT, &type);
    MPI_Type_get_name(type, name, &small);
    EQUAL(small, 0);
    MPI_Type_free(&type);
}

int main(void) {
    start();
    RUN(each_constructor_selects_its_elements());
    RUN(array_constructors_follow_the_storage_order());
    RUN(an_inner_type_outlives_its_handle());
    RUN(large_strided_messages_survive_freeing_their_type());
    RUN(structs_travel_by_address_and_count_their_elements());
    RUN(predefined_types_have_their_c_sizes_and_names());
    RUN(a_size_beyond_an_int_is_undefined());
    return finish();
}
