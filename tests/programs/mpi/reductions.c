/* Reductions: each collective with a predefined and a non-commutative operation, and each operation. */
#include <complex.h>

#include "check.h"

/* An element is the map x -> scale * x + shift. Composing maps is associative and does not commute.
 * The datatype leaves a hole, which nothing may touch. */
typedef struct { unsigned scale, hole, shift; } Map;
enum { HOLE = 12345, MAX_RANKS = 16 };

static int count, in_place, nonblocking, composing;
static MPI_Datatype map_type, type;
static MPI_Op op;
static MPI_Request request;

#define CALL(blocking, immediate, ...)                                                        \
    (nonblocking ? (immediate(__VA_ARGS__, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE)) \
                 : blocking(__VA_ARGS__, WORLD))

static Map operand(int from, int index) { return (Map){2 * from + 3 + index, HOLE, pattern(from, 0, index)}; }

static Map combine(Map a, Map b) {
    if (composing) return (Map){a.scale * b.scale, b.hole, a.shift * b.scale + b.shift};
    return (Map){a.scale + b.scale, a.hole + b.hole, a.shift + b.shift};
}

static void compose(void *in, void *inout, int *length, MPI_Datatype *datatype) {
    Map *a = in, *b = inout;
    int ranks;
    CHECK(*datatype == map_type);
    MPI_Comm_size(WORLD, &ranks);
    EACH(i, *length) {
        Map both = combine(a[i], b[i]);
        b[i].scale = both.scale, b[i].shift = both.shift;
    }
}

static Map *out, *in;

static const void *operands(int length, int here) {
    EACH(i, length) {
        out[i] = operand(rank, i);
        in[i] = here ? out[i] : (Map){0, HOLE, 0};
    }
    return here ? MPI_IN_PLACE : out;
}

/* `in` holds elements `first..` of the reduction over the first `ranks` ranks. */
static void check_result(int first, int length, int ranks) {
    EACH(i, length) {
        Map expected = operand(0, first + i);
        for (int from = 1; from < ranks; from++) expected = combine(expected, operand(from, first + i));
        CHECK(!memcmp(&in[i], &expected, sizeof expected));
    }
}

static void every_reduction_combines_in_rank_order(int root) {
    int unit = composing ? 1 : 3, items = count * unit, counts[MAX_RANKS], first = 0, total = 0;
    out = malloc(sizeof(Map) * size * (count + 2)), in = malloc(sizeof(Map) * size * (count + 2));
    CALL(MPI_Reduce, MPI_Ireduce, operands(count, in_place && rank == root), rank == root ? in : NULL, items, type,
         op, root);
    if (rank == root) check_result(0, count, size);
    CALL(MPI_Allreduce, MPI_Iallreduce, operands(count, in_place), in, items, type, op);
    check_result(0, count, size);
    CALL(MPI_Scan, MPI_Iscan, operands(count, in_place), in, items, type, op);
    check_result(0, count, rank + 1);
    CALL(MPI_Exscan, MPI_Iexscan, operands(count, in_place), in, items, type, op);
    if (rank > 0) check_result(0, count, rank);
    CALL(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, operands(size * count, in_place), in, items, type, op);
    check_result(rank * count, count, size);
    EACH(i, size) {
        int length = i % 3 == 2 ? 0 : count + i % 3;
        if (i == rank) first = total;
        counts[i] = length * unit, total += length;
    }
    CALL(MPI_Reduce_scatter, MPI_Ireduce_scatter, operands(total, in_place), in, counts, type, op);
    check_result(first, counts[rank] / unit, size);

    EACH(i, count) out[i] = operand(0, i), in[i] = operand(1, i);
    MPI_Reduce_local(out, in, items, type, op);
    check_result(0, count, 2);
    free(out), free(in);
}

#define REDUCES(c, datatype, operation, value, step)                      \
    do {                                                                  \
        c mine = 0, got, a = 0;                                           \
        EACH(r, size) {                                                   \
            c b = value;                                                  \
            if (r == rank) mine = b;                                      \
            a = r == 0 ? b : (step);                                      \
        }                                                                 \
        MPI_Allreduce(&mine, &got, 1, datatype, operation, WORLD);        \
        CHECK(got == a);                                                  \
    } while (0)

#define ARITHMETIC(c, datatype)                                  \
    REDUCES(c, datatype, MPI_SUM, r + 1, a + b);                 \
    REDUCES(c, datatype, MPI_PROD, r % 2 + 1, a * b);            \
    REDUCES(c, datatype, MPI_MIN, r * 3 % 5 - 1, a < b ? a : b); \
    REDUCES(c, datatype, MPI_MAX, r * 3 % 5 + 1, a > b ? a : b)

#define INTEGRAL(c, datatype)                             \
    ARITHMETIC(c, datatype);                              \
    REDUCES(c, datatype, MPI_BAND, 127 - r, a & b);       \
    REDUCES(c, datatype, MPI_BOR, 1 << r % 7, a | b);     \
    REDUCES(c, datatype, MPI_BXOR, r * 5, a ^ b);         \
    REDUCES(c, datatype, MPI_LAND, r + 1, a && b);        \
    REDUCES(c, datatype, MPI_LOR, r % 2 * 4, a || b);     \
    REDUCES(c, datatype, MPI_LXOR, r + 1, !a != !b)

/* Ties go to the lower index. */
#define LOCATES(c, datatype)                                                  \
    do {                                                                      \
        struct { c value; int index; } mine[2] = {{rank / 2, rank}, {-rank, rank}}, got[2]; \
        MPI_Allreduce(mine, got, 2, datatype, MPI_MINLOC, WORLD);             \
        CHECK(got[0].index == 0 && got[1].index == size - 1 && got[1].value == 1 - size); \
        MPI_Allreduce(mine, got, 2, datatype, MPI_MAXLOC, WORLD);             \
        CHECK(got[0].index == (size - 1) / 2 * 2 && got[1].index == 0);       \
    } while (0)

static void predefined_operations_match_c(void) {
    INTEGRAL(signed char, MPI_SIGNED_CHAR);
    INTEGRAL(unsigned short, MPI_UNSIGNED_SHORT);
    INTEGRAL(int, MPI_INT);
    INTEGRAL(unsigned, MPI_UINT32_T);
    INTEGRAL(long long, MPI_LONG_LONG);
    ARITHMETIC(float, MPI_FLOAT);
    ARITHMETIC(double, MPI_DOUBLE);
    ARITHMETIC(long double, MPI_LONG_DOUBLE);
    REDUCES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_PROD, r + I, a * b);
    REDUCES(float complex, MPI_C_FLOAT_COMPLEX, MPI_SUM, r + I, a + b);
    REDUCES(_Bool, MPI_C_BOOL, MPI_LXOR, 1, a != b);
    LOCATES(int, MPI_2INT);
    LOCATES(short, MPI_SHORT_INT);
    LOCATES(double, MPI_DOUBLE_INT);
    LOCATES(long double, MPI_LONG_DOUBLE_INT);
}

static void every_rank_gets_the_same_rounding(void) {
    double mine = 1.0 / (3 + rank) + (rank % 2 ? 1e15 : -1e15), sum, first;
    MPI_Allreduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    first = sum;
    MPI_Bcast(&first, 1, MPI_DOUBLE, 0, WORLD);
    CHECK(sum == first);
}

int main(void) {
    const int lengths[] = {0, 1, 5, 400, 12007};
    MPI_Op composition;
    int commutes;
    start();
    CHECK(size <= MAX_RANKS);
    MPI_Type_vector(2, 1, 2, MPI_UNSIGNED, &map_type);
    MPI_Type_commit(&map_type);
    MPI_Op_create(compose, 0, &composition);
    EACH(i, LENGTH(lengths)) EACH(variant, 8) {
        count = lengths[i];
        composing = variant & 1, in_place = variant >> 1 & 1, nonblocking = variant >> 2;
        op = composing ? composition : MPI_SUM;
        type = composing ? map_type : MPI_UNSIGNED;
        MPI_Op_commutative(op, &commutes);
        EQUAL(commutes, !composing);
        every_reduction_combines_in_rank_order((i + variant) % size);
    }
    MPI_Op_free(&composition);
    CHECK(composition == MPI_OP_NULL);
    MPI_Type_free(&map_type);
    predefined_operations_match_c();
    every_rank_gets_the_same_rounding();
    return finish();
}
