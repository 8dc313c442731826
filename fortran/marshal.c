/* The conversions of marshal.h that are not worth inlining. */

#include "marshal.h"

#include <stdio.h>
#include <string.h>

void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) {
        fprintf(stderr, "hawser: there is no memory for %zu bytes of a Fortran call's arguments\n", bytes);
        PMPI_Abort(MPI_COMM_WORLD, MPI_ERR_NO_MEM);
    }
    return memory;
}

static size_t without_trailing_blanks(const char *text, size_t length) {
    while (length > 0 && text[length - 1] == ' ')
        length--;
    return length;
}

/* `room` has `length` + 1 bytes. */
static char *terminated(char *room, const char *text, size_t length, enum leading_blanks leading) {
    length = without_trailing_blanks(text, length);
    memcpy(room, text, length);
    room[length] = '\0';
    return leading == STRIP ? room + strspn(room, " ") : room;
}

char *c_string(struct scratch *scratch, const char *text, size_t length, enum leading_blanks leading) {
    return terminated(take(scratch, length + 1, 1), text, length, leading);
}

void fortran_string(char *text, size_t length, const char *from) {
    size_t used = strnlen(from, length);
    memcpy(text, from, used);
    memset(text + used, ' ', length - used);
}

/* The strings are `step` bytes apart. */
static size_t count_until_blank(const char *texts, size_t length, size_t step) {
    size_t count = 0;
    while (without_trailing_blanks(texts + count * step, length) > 0)
        count++;
    return count;
}

/* A list is its pointers, a null one, and then its strings. */
static size_t list_bytes(size_t count, size_t length) {
    return ((count + 1) + (count * (length + 1)) / sizeof(char *) + 1) * sizeof(char *);
}

static char **fill_list(char **list, const char *texts, size_t length, size_t step, size_t count) {
    char *room = (char *)(list + count + 1);
    for (size_t each = 0; each < count; each++)
        list[each] = terminated(room + each * (length + 1), texts + each * step, length, STRIP);
    list[count] = NULL;
    return list;
}

char **c_strings(struct scratch *scratch, const char *texts, size_t length, int count) {
    if (IS(ARGV_NULL, texts))
        return MPI_ARGV_NULL;
    size_t words = count < 0 ? count_until_blank(texts, length, length) : (size_t)count;
    return fill_list(take(scratch, list_bytes(words, length), 1), texts, length, length, words);
}

char ***c_argument_lists(struct scratch *scratch, const char *texts, size_t length, int count) {
    if (IS(ARGVS_NULL, texts) || count <= 0)
        return MPI_ARGVS_NULL;
    size_t step = count * length, bytes = count * sizeof(char **);
    for (int row = 0; row < count; row++)
        bytes += list_bytes(count_until_blank(texts + row * length, length, step), length);
    char ***lists = take(scratch, bytes, 1), *room = (char *)(lists + count);
    for (int row = 0; row < count; row++) {
        size_t words = count_until_blank(texts + row * length, length, step);
        lists[row] = fill_list((char **)room, texts + row * length, length, step, words);
        room += list_bytes(words, length);
    }
    return lists;
}

int is_root(MPI_Fint fortran, int root) {
    MPI_Comm comm = PMPI_Comm_f2c(fortran);
    int rank;
    return comm != MPI_COMM_NULL && PMPI_Comm_rank(comm, &rank) == MPI_SUCCESS && rank == root;
}

int peers(MPI_Fint fortran) {
    MPI_Comm comm = PMPI_Comm_f2c(fortran);
    int is_inter, count = 0;
    if (comm != MPI_COMM_NULL && PMPI_Comm_test_inter(comm, &is_inter) == MPI_SUCCESS)
        (is_inter ? PMPI_Comm_remote_size : PMPI_Comm_size)(comm, &count);
    return count;
}

static int neighbours(MPI_Fint fortran, int incoming) {
    MPI_Comm comm = PMPI_Comm_f2c(fortran);
    int topology, rank, is_weighted, in = 0, out = 0;
    if (comm == MPI_COMM_NULL || PMPI_Topo_test(comm, &topology) != MPI_SUCCESS)
        return 0;
    if (topology == MPI_CART) {
        PMPI_Cartdim_get(comm, &in);
        return 2 * in;
    }
    if (topology == MPI_GRAPH) {
        PMPI_Comm_rank(comm, &rank);
        PMPI_Graph_neighbors_count(comm, rank, &in);
        return in;
    }
    if (topology == MPI_DIST_GRAPH)
        PMPI_Dist_graph_neighbors_count(comm, &in, &out, &is_weighted);
    return incoming ? in : out;
}

int sources(MPI_Fint comm) { return neighbours(comm, 1); }
int destinations(MPI_Fint comm) { return neighbours(comm, 0); }

static int is_predefined(int key) {
    static const int keys[] = {MPI_TAG_UB,       MPI_HOST,          MPI_IO,       MPI_WTIME_IS_GLOBAL,
                               MPI_APPNUM,       MPI_UNIVERSE_SIZE, MPI_WIN_BASE, MPI_WIN_DISP_UNIT,
                               MPI_LASTUSEDCODE, MPI_WIN_MODEL,     MPI_WIN_SIZE, MPI_WIN_CREATE_FLAVOR};
    for (size_t each = 0; each < sizeof keys / sizeof *keys; each++)
        if (keys[each] == key)
            return 1;
    return 0;
}

int c_keyval(int key) {
#ifdef MPICH /* There each predefined key is one higher in Fortran. */
    if (key > 0 && is_predefined(key - 1))
        return key - 1;
#endif
    return key;
}

enum language attribute_language(int key, enum language caller) { return is_predefined(key) ? C : caller; }

MPI_Aint fortran_attribute(int key, void *value) {
    if (!is_predefined(key) || key == MPI_WIN_BASE)
        return (MPI_Aint)value;
    return key == MPI_WIN_SIZE ? *(MPI_Aint *)value : *(int *)value;
}
