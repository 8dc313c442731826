/* collectives GATE count|time|memory CALLS NAME:BYTES...: makes each call once and then CALLS times, checks what it
 * gives, and prints the case with one of these:
 *
 *   count    the bytes that the busiest host sends in a call, the most connections that a host opens after the first
 *            call, and the most that a rank holds
 *   time     the microseconds of a call, from the first rank's start to the last one's end
 *   memory   the KiB of all ranks, as proportional set size and page tables, once the buffers are freed
 *
 * The hosts are network namespaces of one kernel, so ranks meet and pool their figures in the empty file GATE. That
 * keeps the measuring off the network that is measured. BYTES is a rank's block, or a vector. In the v and w forms,
 * blocks are a half, one or one and a half times that: see `share`. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <malloc.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IS(text) (!strcmp(name, text))
#define EXPECT(condition) ((condition) ? (void)0 : fail(#condition))

/* The items of `allreduce_few`, which are fewer than the ranks. */
enum { FEW = 8 };
/* Values repeat after this many. It is a prime, so that a block in the wrong place shows. */
enum { PERIOD = 8191 };

enum { HOST, SENT, DIALS, CONNECTIONS, KIB, NEGATED_START, END, FIGURES };
static struct {
    atomic_long arrived;
    long figures[][FIGURES];
} *gate;

static int rank, size;
static const char *name;
/* The case's doubles in a block, its buffers with their lengths, and the layout of the v and w forms. */
static int n, *counts, *starts, *byte_starts;
static long in_length, out_length;
static double *in, *out;
static MPI_Datatype *types, record;
static MPI_Op add;

static void fail(const char *what) {
    fprintf(stderr, "rank %d, %s of %d doubles: it is not true that %s\n", rank, name, n, what);
    MPI_Abort(WORLD, 1);
}

/* It polls, since another rank may still need this one. */
static void meet(void) {
    static long meetings;
    int any;
    gate->arrived++;
    for (meetings++; gate->arrived < meetings * size; usleep(200 * size))
        MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &any, MPI_STATUS_IGNORE);
}

static long most(int figure) {
    long found = gate->figures[0][figure];
    for (int other = 1; other < size; other++)
        if (gate->figures[other][figure] > found) found = gate->figures[other][figure];
    return found;
}

/* Number `column`, from 0, after `label` on the last line that starts with it. */
static long read_number(const char *path, const char *label, int column) {
    char line[1024];
    long value = -1;
    FILE *file = fopen(path, "r");
    EXPECT(file);
    while (fgets(line, sizeof line, file)) {
        char *at = line + strspn(line, " ");
        if (strncmp(at, label, strlen(label))) continue;
        at += strlen(label);
        for (int i = 0; i <= column; i++) value = strtol(at, &at, 10);
    }
    fclose(file);
    EXPECT(value >= 0);
    return value;
}

static long host_bytes_sent(void) { return read_number("/proc/net/dev", "data0:", 8); }
static long host_dials(void) { return read_number("/proc/net/snmp", "Tcp:", 4); }

static long own_connections(void) {
    long count = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        struct sockaddr_storage peer;
        if (entry->d_name[0] == '.') continue;
        if (getpeername(atoi(entry->d_name), (struct sockaddr *)&peer, &(socklen_t){sizeof peer})) continue;
        count += peer.ss_family == AF_INET || peer.ss_family == AF_INET6;
    }
    closedir(descriptors);
    return count;
}

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

/* Item `at` of a rank's input, and the sum of those of the first `ranks`. All are exact. */
static double item(int of, long at) { return (double)of * PERIOD + at % PERIOD; }
static double sum(int ranks, long at) { return ranks * (ranks - 1.0) / 2 * PERIOD + ranks * (double)(at % PERIOD); }

/* The doubles in the block of rank `index`, or in that between two ranks whose sum it is. */
static int share(int index) { return n / 2 * (1 + index % 3); }

static void add_records(void *from, void *into, int *count, MPI_Datatype *type) {
    (void)type;
    for (long i = 0; i < (long)*count * (n / FEW); i++) ((double *)into)[i] += ((double *)from)[i];
}

static int is_uneven(void) { return name[strlen(name) - 1] == 'v' || IS("alltoallw") || IS("reduce_scatter"); }
static int is_alltoall(void) { return strstr(name, "alltoall") != NULL; }

static void prepare(int bytes) {
    long all = 0;
    n = bytes / sizeof(double);
    for (int other = 0; other < size; all += counts[other++]) {
        counts[other] = is_uneven() ? share(other + (is_alltoall() ? rank : 0)) : n;
        starts[other] = all, byte_starts[other] = all * sizeof(double), types[other] = MPI_DOUBLE;
    }
    in_length = is_alltoall() || strstr(name, "scatter") ? all : counts[rank];
    out_length = is_alltoall() || strstr(name, "gather") ? all : counts[rank];
    if (rank > 0 && (IS("scatter") || IS("scatterv"))) in_length = 0;
    if (rank > 0 && (IS("gather") || IS("gatherv") || IS("reduce"))) out_length = 0;
    in = calloc(in_length + 1, sizeof(double)), out = calloc(out_length + 1, sizeof(double));
    EXPECT(in && out);
    for (long at = 0; at < in_length; at++) in[at] = item(rank, at);
    MPI_Type_contiguous(n / FEW, MPI_DOUBLE, &record), MPI_Type_commit(&record);
}

/* Returns whether the case is a collective. */
static int move_data(void) {
    const MPI_Datatype type = MPI_DOUBLE;
    if IS("barrier") MPI_Barrier(WORLD);
    else if IS("bcast") MPI_Bcast(rank ? out : in, n, type, 0, WORLD);
    else if IS("gather") MPI_Gather(in, n, type, out, n, type, 0, WORLD);
    else if IS("gatherv") MPI_Gatherv(in, counts[rank], type, out, counts, starts, type, 0, WORLD);
    else if IS("scatter") MPI_Scatter(in, n, type, out, n, type, 0, WORLD);
    else if IS("scatterv") MPI_Scatterv(in, counts, starts, type, out, counts[rank], type, 0, WORLD);
    else if IS("allgather") MPI_Allgather(in, n, type, out, n, type, WORLD);
    else if IS("allgatherv") MPI_Allgatherv(in, counts[rank], type, out, counts, starts, type, WORLD);
    else if IS("alltoall") MPI_Alltoall(in, n, type, out, n, type, WORLD);
    else if IS("alltoallv") MPI_Alltoallv(in, counts, starts, type, out, counts, starts, type, WORLD);
    else if IS("alltoallw") MPI_Alltoallw(in, counts, byte_starts, types, out, counts, byte_starts, types, WORLD);
    else if IS("reduce") MPI_Reduce(in, out, n, type, MPI_SUM, 0, WORLD);
    else if IS("allreduce") MPI_Allreduce(in, out, n, type, MPI_SUM, WORLD);
    else if IS("allreduce_few") MPI_Allreduce(in, out, FEW, record, add, WORLD);
    else if IS("reduce_scatter_block") MPI_Reduce_scatter_block(in, out, n, type, MPI_SUM, WORLD);
    else if IS("reduce_scatter") MPI_Reduce_scatter(in, out, counts, type, MPI_SUM, WORLD);
    else if IS("scan") MPI_Scan(in, out, n, type, MPI_SUM, WORLD);
    else if IS("exscan") MPI_Exscan(in, out, n, type, MPI_SUM, WORLD);
    else return 0;
    return 1;
}

/* Also spoils the output, so that the next call has to write it again. */
static void check_data(void) {
    if (strstr(name, "gather") || is_alltoall()) {
        for (int from = 0; from < size && out_length > 0; from++) {
            long start = 0;
            for (int to = 0; to < rank && is_alltoall(); to++) start += is_uneven() ? share(from + to) : n;
            for (int at = 0; at < counts[from]; at++) EXPECT(out[starts[from] + at] == item(from, start + at));
        }
    } else if (rank > 0 || !(IS("bcast") || IS("exscan"))) {
        long start = strstr(name, "scatter") ? starts[rank] : 0;
        int terms = strstr(name, "reduce") ? size : IS("scan") ? rank + 1 : IS("exscan") ? rank : 1;
        for (long at = 0; at < out_length; at++) EXPECT(out[at] == sum(terms, start + at));
    }
    for (long at = 0; at < out_length; at++) out[at] = -1;
}

static void check_comm(MPI_Comm *comm, int expected_rank, int expected_size) {
    int own, members;
    MPI_Comm_rank(*comm, &own), MPI_Comm_size(*comm, &members), MPI_Comm_free(comm);
    EXPECT(own == expected_rank && members == expected_size);
}

static void make_ring(void) {
    MPI_Comm made;
    int one = 1, next = (rank + 1) % size, last = (rank + size - 1) % size, from = -1, to = -1, weights[2];
    if IS("cart_create") {
        MPI_Cart_create(WORLD, 1, &size, &one, 0, &made);
        MPI_Cart_shift(made, 0, 1, &from, &to);
    } else if IS("graph_create") {
        int ends[size], edges[2 * size], own[2];
        for (int i = 0; i < size; i++)
            ends[i] = 2 * i + 2, edges[2 * i] = (i + size - 1) % size, edges[2 * i + 1] = (i + 1) % size;
        MPI_Graph_create(WORLD, size, ends, edges, 0, &made);
        MPI_Graph_neighbors(made, rank, 2, own);
        from = own[0], to = own[1];
    } else {
        if IS("dist_graph_create") MPI_Dist_graph_create(WORLD, 1, &rank, &one, &next, &one, MPI_INFO_NULL, 0, &made);
        else if IS("dist_graph_adjacent")
            MPI_Dist_graph_create_adjacent(WORLD, 1, &last, &one, 1, &next, &one, MPI_INFO_NULL, 0, &made);
        else fail("there is such a case");
        MPI_Dist_graph_neighbors(made, 1, &from, weights, 1, &to, weights + 1);
    }
    EXPECT(from == last && to == next);
    check_comm(&made, rank, size);
}

static void make_window(void) {
    MPI_Win window;
    MPI_Aint bytes = 4096 + (IS("win_allocate_uneven") ? 64 * rank : 0), *found_bytes;
    static char memory[4096];
    void *base = memory, *found_base;
    int has;
    if IS("win_create") MPI_Win_create(base, bytes, 1, MPI_INFO_NULL, WORLD, &window);
    else MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &base, &window);
    MPI_Win_get_attr(window, MPI_WIN_BASE, &found_base, &has);
    MPI_Win_get_attr(window, MPI_WIN_SIZE, &found_bytes, &has);
    EXPECT(found_base == base && *found_bytes == bytes);
    memset(base, 1, bytes);
    MPI_Win_free(&window);
}

/* Makes something, checks it without sending anything, and frees it. */
static void construct(void) {
    MPI_Comm made, grid;
    if IS("dup") {
        MPI_Comm_dup(WORLD, &made);
        check_comm(&made, rank, size);
    } else if IS("split") {
        MPI_Comm_split(WORLD, rank % 2, -rank, &made);
        check_comm(&made, (size - 1 - rank) / 2, (size + 1 - rank % 2) / 2);
    } else if IS("split_type") {
        int near = 0, above = 0;
        for (int other = 0; other < size; other++)
            if (gate->figures[other][HOST] == gate->figures[rank][HOST]) near++, above += other > rank;
        MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &made);
        check_comm(&made, above, near);
    } else if IS("cart_sub") {
        int lengths[2] = {0, 0};
        MPI_Dims_create(size, 2, lengths);
        MPI_Cart_create(WORLD, 2, lengths, (int[]){0, 0}, 0, &grid);
        MPI_Cart_sub(grid, (int[]){1, 0}, &made);
        check_comm(&made, rank / lengths[1], lengths[0]);
        check_comm(&grid, rank, size);
    } else if (IS("win_create") || IS("win_allocate") || IS("win_allocate_uneven")) {
        make_window();
    } else {
        make_ring();
    }
}

static void call(int times) {
    for (int i = 0; i < times; i++)
        if (!move_data()) construct();
}

static void measure(const char *mode, int calls, int bytes) {
    long *own = gate->figures[rank];
    prepare(bytes);
    call(1), meet(), check_data();
    if (!strcmp(mode, "time")) {
        meet(), MPI_Barrier(WORLD);
        own[NEGATED_START] = -nanoseconds(), call(calls), own[END] = nanoseconds();
        /* At the gate a rank polls too seldom for those that are still being timed. */
        MPI_Barrier(WORLD);
    } else {
        long sent = host_bytes_sent(), dials = host_dials();
        meet(), call(calls), meet();
        own[SENT] = (host_bytes_sent() - sent) / calls, own[DIALS] = host_dials() - dials;
        own[CONNECTIONS] = own_connections();
    }
    check_data();
    free(in), free(out), MPI_Type_free(&record);
    if (!strcmp(mode, "memory")) {
        malloc_trim(0), meet();
        own[KIB] = read_number("/proc/self/smaps_rollup", "Pss:", 0) + read_number("/proc/self/status", "VmPTE:", 0);
    }
    meet();
    if (rank == 0) {
        long kib = 0;
        for (int other = 0; other < size; other++) kib += gate->figures[other][KIB];
        printf("%s:%d ", name, bytes);
        if (!strcmp(mode, "time")) printf("%.1f\n", (most(END) + most(NEGATED_START)) / 1e3 / calls);
        else if (!strcmp(mode, "memory")) printf("%ld\n", kib);
        else printf("%ld %ld %ld\n", most(SENT), most(DIALS), most(CONNECTIONS));
        fflush(stdout);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    MPI_Op_create(add_records, 1, &add);
    counts = calloc(size, sizeof(int)), starts = calloc(size, sizeof(int)), byte_starts = calloc(size, sizeof(int));
    types = calloc(size, sizeof(MPI_Datatype));

    char host[64] = "";
    size_t gate_bytes = sizeof *gate + size * sizeof gate->figures[0];
    int file = open(argv[1], O_RDWR);
    name = "start";
    EXPECT(ftruncate(file, gate_bytes) == 0 && gethostname(host, sizeof host - 1) == 0);
    gate = mmap(NULL, gate_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    EXPECT(gate != MAP_FAILED && sscanf(host, "node%ld", &gate->figures[rank][HOST]) == 1);
    meet();
    if (rank == 0) {
        printf("hosts");
        for (int other = 0; other < size; other++) printf(" %ld", gate->figures[other][HOST]);
        puts("");
    }
    for (int i = 4; i < argc; i++) {
        name = strsep(&argv[i], ":");
        measure(argv[2], atoi(argv[3]), argv[i] ? atoi(argv[i]) : 0);
    }
    MPI_Op_free(&add);
    return MPI_Finalize();
}
