/* What only the standard ABI has: large counts, integer handles, and the procedures of MPI 4 and 5. */
#include "check.h"

enum { MAX_RANKS = 16 };

static void large_count_forms_communicate(void) {
    int *out = filled(2 * size, rank, 0), *in = blank(2 * size), source;
    MPI_Count counts[MAX_RANKS], got;
    MPI_Aint offsets[MAX_RANKS];
    MPI_Request request;
    MPI_Status status;
    MPI_Isend_c(out, 2, MPI_INT, right, 0, WORLD, &request);
    MPI_Recv_c(in, 2, MPI_INT, left, 0, WORLD, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Get_count_c(&status, MPI_INT, &got);
    MPI_Status_get_source(&status, &source);
    CHECK(got == 2 && source == left);
    EACH(i, size) counts[i] = 2, offsets[i] = 2 * (size - 1 - i);
    MPI_Iallgatherv_c(out, 2, MPI_INT, in, counts, offsets, MPI_INT, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EACH(i, size) HOLDS(in + offsets[i], 2, i, 0);
    free(out), free(in);
}

static void add(void *in, void *inout, MPI_Count *length, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    EACH(i, *length) ((int *)inout)[i] += ((int *)in)[i];
}

static void a_large_count_operation_gets_a_large_count(void) {
    int values[] = {1, 2};
    MPI_Op op;
    MPI_Op_create_c(add, 1, &op);
    MPI_Allreduce_c(MPI_IN_PLACE, values, 2, MPI_INT, op, WORLD);
    CHECK(values[0] == size && values[1] == 2 * size);
    MPI_Op_free(&op);
}

static void large_count_types_report_large_counts(void) {
    const MPI_Count huge = 5000000000;
    MPI_Count numbers[4], large[3], bytes;
    MPI_Datatype type, outer, inner;
    int combiner, small[3];
    MPI_Type_vector_c(huge, 1, 2, MPI_SHORT, &type);
    MPI_Type_size_c(type, &bytes);
    EQUAL(bytes, 2 * huge);
    MPI_Type_dup(type, &outer);
    MPI_Type_free(&type);
    MPI_Type_get_contents(outer, 0, 0, 1, NULL, NULL, &type);
    MPI_Type_get_envelope_c(type, &numbers[0], &numbers[1], &numbers[2], &numbers[3], &combiner);
    CHECK(numbers[0] == 0 && numbers[1] == 0 && numbers[2] == 3 && numbers[3] == 1);
    MPI_Type_get_contents_c(type, 0, 0, 3, 1, NULL, NULL, large, &inner);
    CHECK(large[0] == huge && large[1] == 1 && large[2] == 2 && inner == MPI_SHORT);
    CHECK(MPI_Type_get_envelope(type, &small[0], &small[1], &small[2], &combiner) != MPI_SUCCESS);
    MPI_Type_free(&type), MPI_Type_free(&outer);
}

static void an_automatic_buffer_has_room_for_anything(void) {
    enum { COUNT = 100000 };
    int *values = filled(COUNT, rank, right), bytes;
    void *space;
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    MPI_Bsend(values, COUNT, MPI_INT, right, 0, WORLD);
    MPI_Recv(values, COUNT, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    HOLDS(values, COUNT, left, rank);
    MPI_Buffer_flush();
    MPI_Buffer_detach(&space, &bytes);
    CHECK(space == MPI_BUFFER_AUTOMATIC);
    free(values);
}

static void predefined_handles_are_their_own_integers(void) {
    MPI_Comm comm;
    EQUAL(MPI_Comm_toint(WORLD), 0x101);
    CHECK(MPI_Type_fromint(0x209) == MPI_INT);
    MPI_Comm_dup(WORLD, &comm);
    CHECK(MPI_Comm_toint(comm) >= 4096 && MPI_Comm_fromint(MPI_Comm_toint(comm)) == comm);
    MPI_Comm_free(&comm);
}

static void added_error_codes_can_be_removed(void) {
    int class, code;
    MPI_Add_error_class(&class);
    MPI_Add_error_code(class, &code);
    MPI_Add_error_string(code, "gone soon");
    CHECK(MPI_Remove_error_class(class) != MPI_SUCCESS);
    EQUAL(MPI_Remove_error_string(code) | MPI_Remove_error_code(code) | MPI_Remove_error_class(class), MPI_SUCCESS);
}

static void info_works_before_start_up(void) {
    MPI_Info info;
    char text[4];
    int major, minor, flag, room = sizeof text;
    MPI_Abi_get_version(&major, &minor);
    CHECK(major == MPI_ABI_VERSION && minor == MPI_ABI_SUBVERSION);
    MPI_Abi_get_info(&info);
    MPI_Info_get_string(info, "mpi_count_size", &room, text, &flag);
    CHECK(flag && room == 2 && !strcmp(text, "8"));
    MPI_Info_set(info, "key", "too long");
    MPI_Info_get_string(info, "key", &room, text, &flag);
    CHECK(flag && room == 9 && !strcmp(text, "t"));
    MPI_Info_free(&info);
}

int main(void) {
    info_works_before_start_up();
    start();
    CHECK(size <= MAX_RANKS);
    RUN(large_count_forms_communicate());
    RUN(a_large_count_operation_gets_a_large_count());
    RUN(an_automatic_buffer_has_room_for_anything());
    RUN(predefined_handles_are_their_own_integers());
    return_errors();
    RUN(large_count_types_report_large_counts());
    RUN(added_error_codes_can_be_removed());
    return finish();
}
