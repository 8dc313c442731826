/* Calls MPICH's mpi_f08 as the compiler that the argument names would, with sections of a(3, 4). The layouts are
 * those of flang's ISO_Fortran_binding.h and of Intel's manual. */
#include "mpi/check.h"

typedef long descriptor[16];

void mpi_allreduce_f08ts_(descriptor from, descriptor to, int *count, int *datatype, int *op, int *comm, int *ierror);
void mpi_sendrecv_replace_f08ts_(descriptor buffer, int *count, int *datatype, int *to, int *tag, int *from,
                                 int *from_tag, int *comm, void *status, int *ierror);
void mpi_get_address_f08ts_(descriptor buffer, MPI_Aint *address, int *ierror);
void mpi_dist_graph_create_adjacent_f08_(int *comm, int *in, int *sources, int *in_weights, int *out, int *targets,
                                         int *out_weights, int *info, int *reorder, int *made, int *ierror);

extern int MPIR_F08_MPI_IN_PLACE, MPIR_F08_MPI_STATUS_IGNORE_OBJ[5];
extern int mpi_f08_link_constants_mp_mpi_unweighted_, _QMmpi_f08_link_constantsEmpi_unweighted;
extern const int mpi_f08_compile_constants_mp_mpi_sum_, _QMmpi_f08_compile_constantsECmpi_sum;
int mpi_f08_types_mp_mpi_op_f08_ne_f_(const int *, const int *), _QMmpi_f08_typesPmpi_op_eq(const int *, const int *);
void mpi_sizeofs_mp_mpi_sizeof_d_(void *, int *, int *), _QMmpi_sizeofsPmpi_sizeof_d(void *, int *, int *);

static const char *layout;
static int is(const char *name) { return strcmp(layout, name) == 0; }

/* `shape` has an extent and a stride in elements for each dimension. */
static long *describe(descriptor made, int *base, long dimensions, const long shape[][2]) {
    const long int32 = 9;
    long version = is("flang") ? 20180515 : is("flang-20") ? 20240719 : is("flang-future") ? 20990101 : 0;
    memset(made, 0, sizeof(descriptor));
    made[0] = (long)base;
    made[1] = sizeof(int);
    if (version) {
        made[2] = version | dimensions << 32 | int32 << 40;
        EACH(i, dimensions) made[3 + 3 * i] = 1, made[4 + 3 * i] = shape[i][0], made[5 + 3 * i] = 4 * shape[i][1];
    } else if (is("intel") || is("intel-offset")) {
        made[3] = 1;
        made[4] = dimensions;
        EACH(i, dimensions) made[6 + 3 * i] = shape[i][0], made[7 + 3 * i] = 4 * shape[i][1], made[8 + 3 * i] = 1;
        EACH(i, is("intel-offset") ? dimensions : 0) made[2] -= 4 * shape[i][1];
    } else if (is("gfortran-7")) {
        made[1] = -1;
        made[2] = dimensions | 1 << 3 | sizeof(int) << 6;
        EACH(i, dimensions) made[3 + 3 * i] = shape[i][1], made[4 + 3 * i] = 1, made[5 + 3 * i] = shape[i][0];
    }
    return made;
}

static void module_symbols(void) {
    int sum = MPI_SUM, world = WORLD, info = MPI_INFO_NULL, one = 1, no = 0, bytes, graph, in, out, is_weighted;
    int *unweighted = is("intel") ? &mpi_f08_link_constants_mp_mpi_unweighted_ : &_QMmpi_f08_link_constantsEmpi_unweighted;
    CHECK(!mpi_f08_types_mp_mpi_op_f08_ne_f_(&mpi_f08_compile_constants_mp_mpi_sum_, &sum));
    CHECK(_QMmpi_f08_typesPmpi_op_eq(&_QMmpi_f08_compile_constantsECmpi_sum, &sum));
    (is("intel") ? mpi_sizeofs_mp_mpi_sizeof_d_ : _QMmpi_sizeofsPmpi_sizeof_d)(NULL, &bytes, &out);
    EQUAL(bytes, 8);
    mpi_dist_graph_create_adjacent_f08_(&world, &one, &left, unweighted, &one, &right, unweighted, &info, &no, &graph, NULL);
    MPI_Dist_graph_neighbors_count(graph, &in, &out, &is_weighted);
    CHECK(!is_weighted);
}

int main(int argc, char **argv) {
    int a[12], b[4], world = WORLD, integer = MPI_INTEGER, sum = MPI_SUM, four = 4, one = 1, tag = 0;
    descriptor from, to;
    MPI_Aint address;
    layout = argv[1];
    start();
    EACH(i, 12) a[i] = 100 * rank + i;

    /* a(2, :) */
    describe(from, a + 1, 1, (const long[][2]){{4, 3}});
    mpi_allreduce_f08ts_(from, describe(to, b, 1, (const long[][2]){{4, 1}}), &four, &integer, &sum, &world, NULL);
    EACH(i, 4) EQUAL(b[i], 50 * size * (size - 1) + size * (1 + 3 * i));
    mpi_get_address_f08ts_(from, &address, NULL);
    EQUAL(address, a + 1);

    /* a(::2, 4:1:-2) */
    describe(from, a + 9, 2, (const long[][2]){{2, 2}, {2, -6}});
    mpi_sendrecv_replace_f08ts_(from, &four, &integer, &right, &tag, &left, &tag, &world, MPIR_F08_MPI_STATUS_IGNORE_OBJ, NULL);
    EACH(i, 12) EQUAL(a[i], 100 * (i == 3 || i == 5 || i == 9 || i == 11 ? left : rank) + i);

    /* Scalars. */
    b[0] = 1;
    describe(from, &MPIR_F08_MPI_IN_PLACE, 0, NULL);
    mpi_allreduce_f08ts_(from, describe(to, b, 0, NULL), &one, &integer, &sum, &world, NULL);
    EQUAL(b[0], size);
    module_symbols();
    return finish();
}
