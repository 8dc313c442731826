/* Times MPI operations in batches; builds with any MPI.
 *
 *   cases PAGE BATCHES [CASE...]     prints "CASE LABEL MICROSECONDS" for each batch
 *
 * A hypervisor may move two CPUs together or apart at any moment, which changes shared-memory times
 * threefold. So around each batch two ranks bounce a cache line of the file PAGE, outside MPI, and label
 * the batch near or far; it is dropped if the label changed. With more than two ranks the label is "any".
 *
 * Between hosts, PAGE is the folder of a Soft-RoCE port's counters instead. The label is then "any", and two
 * more lines give the "packets" and "sends" of one operation, both ways together. On the model fabric, PAGE is
 * "model:" and the file, and such lines give what the adapters of both hosts were asked to do.
 *
 * With "bare:" or "bare-tcp:" before the file, the cases are those of bare.c. With "alloc:", the buffers are from
 * MPI_Alloc_mem. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { KIB = 1 << 10, MIB = 1 << 20, POOL = 32 * MIB, MATCHED = 4096, STRIDED = 16384, BOUNCES = 2000 };
static const double BATCH_SECONDS = 0.025, NEAR_SECONDS = 150e-9;

static int rank, size;
static double *out, *in;
static MPI_Datatype strided;
static MPI_Request requests[MATCHED];
static MPI_Status statuses[MATCHED];
static _Atomic long *line;
static MPI_Win exposed;
static void *exposed_memory;
static long fetches, miscounted;
static const char *port_counters, *page_name;
static int is_on_model;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Each of these does one round and returns the operations in it. */

static int ping_pong(int count, MPI_Datatype type) {
    if (rank == 0) MPI_Send(out, count, type, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(in, count, type, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, count, type, 0, 0, MPI_COMM_WORLD);
    return 2;
}

static int latency(int bytes) { return ping_pong(bytes, MPI_BYTE); }

static int vector(int bytes) { return ping_pong(bytes / (STRIDED * 8), strided); }

static void signal_rank_0(void) {
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, MATCHED, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else MPI_Send(NULL, 0, MPI_BYTE, 0, MATCHED, MPI_COMM_WORLD);
}

static int stream(int bytes) {
    int window = bytes < MIB ? 64 : 8;
    for (int i = 0; i < window; i++)
        if (rank == 0) MPI_Isend((char *)out + i * bytes, bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
        else MPI_Irecv((char *)in + i * bytes, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Waitall(window, requests, statuses);
    signal_rank_0();
    return window;
}

static int match(int bytes) {
    for (int tag = 0; rank == 1 && tag < MATCHED; tag++)
        MPI_Irecv(in + tag, bytes, MPI_BYTE, 0, tag, MPI_COMM_WORLD, &requests[tag]);
    signal_rank_0();
    for (int tag = MATCHED - 1; rank == 0 && tag >= 0; tag--) MPI_Send(out + tag, bytes, MPI_BYTE, 1, tag, MPI_COMM_WORLD);
    if (rank == 1) MPI_Waitall(MATCHED, requests, statuses);
    return MATCHED;
}

static int allreduce(int bytes) {
    MPI_Allreduce(out, in, bytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return 1;
}

static int alltoall(int bytes) {
    MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
    return 1;
}

static int fetch(int bytes) {
    long one = bytes / 8, seen;
    if (rank != 0) return 1;
    MPI_Fetch_and_op(&one, &seen, MPI_LONG, 1, 0, MPI_SUM, exposed);
    MPI_Win_flush(1, exposed);
    miscounted |= seen != fetches;
    fetches += one;
    return 1;
}

static int put(int bytes) {
    if (rank != 0) return 1;
    MPI_Put(out, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
    return 1;
}

static int get(int bytes) {
    if (rank != 0) return 1;
    MPI_Get(in, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
    return 1;
}

static const struct pattern {
    const char *name;
    int (*round)(int bytes);
    /* What comes before and after all of a case's rounds, if anything does. */
    void (*open)(int bytes), (*close)(void);
} PATTERNS[] = {{"latency", latency},   {"stream", stream}, {"vector", vector}, {"match", match}, {"allreduce", allreduce},
                {"alltoall", alltoall}, {"fetch", fetch},   {"put", put},       {"get", get}};

#include "everyday.c"

#include "bare.c"

static const char *distance(void) {
    static long turn;
    if (size != 2 || !line) return "any";
    double start = 0;
    for (int i = -10; i < BOUNCES; i++, turn += 2) {
        if (i == 0) start = now();
        while (atomic_load_explicit(line, memory_order_acquire) != turn + rank) {}
        atomic_store_explicit(line, turn + rank + 1, memory_order_release);
    }
    return (now() - start) / BOUNCES / 2 < NEAR_SECONDS ? "near" : "far";
}

static double timed(const struct pattern *pattern, int bytes, int rounds, long *operations) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now();
    *operations = 0;
    for (int i = 0; i < rounds; i++) *operations += pattern->round(bytes);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = now() - start;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return seconds;
}

static void fail(const char *what, const char *detail) {
    fprintf(stderr, "cases: %s %s\n", what, detail);
    MPI_Abort(MPI_COMM_WORLD, 2);
}

/* Only for the cases that use it, since a window changes how some runtimes poll. */
static void open_window(const struct pattern *pattern, int bytes) {
    MPI_Win_allocate(bytes, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed_memory, &exposed);
    memcpy(exposed_memory, pattern->round == get ? out : in, bytes);
    fetches = 0;
    MPI_Win_lock_all(0, exposed);
}

static void close_window(const struct pattern *pattern, int bytes) {
    MPI_Win_sync(exposed);
    if (pattern->round == put && rank == 1) miscounted |= memcmp(exposed_memory, out, bytes);
    if (pattern->round == get && rank == 0) miscounted |= memcmp(in, out, bytes);
    MPI_Win_unlock_all(exposed);
    MPI_Win_free(&exposed);
}

static double counter(const char *name) {
    char path[4096];
    double value = 0;
    snprintf(path, sizeof path, "%s/%s", port_counters, name);
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%lf", &value) != 1) fail("cannot read", path);
    fclose(file);
    return value;
}

static void read_counters(double *packets, double *sends) {
    MPI_Barrier(MPI_COMM_WORLD);
    usleep(20000); /* The kernel serves old values for 10 ms. */
    *packets = counter("sent_pkts") + counter("rcvd_pkts");
    *sends = counter("rdma_sends") + counter("rdma_recvs");
}

/* It takes enough operations that the barriers do not matter. */
static void count_traffic(const char *name, const struct pattern *pattern, int bytes) {
    double packets[2], sends[2];
    long operations = 0;
    read_counters(&packets[0], &sends[0]);
    while (operations < (bytes < MIB ? 1024 : 32)) operations += pattern->round(bytes);
    read_counters(&packets[1], &sends[1]);
    if (rank == 0) printf("%s packets %.4f\n", name, (packets[1] - packets[0]) / operations);
    if (rank == 0) printf("%s sends %.4f\n", name, (sends[1] - sends[0]) / operations);
}

/* A label, and the model's counters that add up to it. Each host has its own count of hops, and both are alike. */
static const struct {
    const char *label, *counters;
    double weight;
} MODEL_COUNTS[] = {{"doorbells", " doorbells ", 1},
                    {"work-requests", " sends writes reads atomics ", 1},
                    {"completions", " completions ", 1},
                    {"round-trips", " hops ", 0.25}};
enum { MODEL_LABELS = sizeof MODEL_COUNTS / sizeof *MODEL_COUNTS };

static void add_model_counts(double *sums, double sign) {
    char word[64], name[70];
    MPI_Barrier(MPI_COMM_WORLD);
    FILE *lines = rank == 0 ? popen("model-fabric counts", "r") : NULL;
    for (double value; lines && fscanf(lines, "%*s %*s %63s %lf", word, &value) == 2;) {
        sprintf(name, " %s ", word);
        for (int i = 0; i < MODEL_LABELS; i++)
            if (strstr(MODEL_COUNTS[i].counters, name)) sums[i] += sign * value * MODEL_COUNTS[i].weight;
    }
    if (rank == 0 && (!lines || pclose(lines))) fail("cannot read", "the model's counts");
    MPI_Barrier(MPI_COMM_WORLD);
}

static void count_on_model(const char *name, const struct pattern *pattern, int bytes) {
    double sums[MODEL_LABELS] = {0};
    long operations = 0;
    add_model_counts(sums, -1);
    while (operations < 2048) operations += pattern->round(bytes);
    add_model_counts(sums, 1);
    for (int i = 0; rank == 0 && i < MODEL_LABELS; i++)
        printf("%s %s %.2f\n", name, MODEL_COUNTS[i].label, sums[i] / operations);
}

static void take_cpu(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) fail("cannot bind", "a thread to its CPU");
}

static const struct pattern *find(const struct pattern *patterns, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(patterns[i].name, name) == 0) return &patterns[i];
    return NULL;
}

/* A case is PATTERN:BYTES, with the bytes a multiple of 8. */
static void measure(const char *name, int batches) {
    char wanted[32] = "";
    int bytes = 0, rounds = 1;
    sscanf(name, "%31[a-z-]:%d", wanted, &bytes);
    const struct pattern *everyday = find(EVERYDAY, sizeof EVERYDAY / sizeof *EVERYDAY, wanted);
    const struct pattern *pattern = everyday ? everyday : find(PATTERNS, sizeof PATTERNS / sizeof *PATTERNS, wanted);
    if (everyone) pattern = everyday = find(BARE, sizeof BARE / sizeof *BARE, wanted);
    if (!pattern || bytes < 8 || bytes % 8 || bytes > POOL / 8) fail("no such case:", name);

    long operations;
    double seconds;
    memset(in, 0, POOL);
    for (size_t i = 0; i < POOL / sizeof *out; i++) out[i] = i + 1;
    stamp = 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (pattern->open) pattern->open(bytes);
    int has_window = pattern->round == fetch || pattern->round == put || pattern->round == get;
    if (has_window) open_window(pattern, bytes);
    timed(pattern, bytes, 1, &operations);
    while ((seconds = timed(pattern, bytes, rounds, &operations)) < BATCH_SECONDS / 3) rounds *= 2;
    rounds = 1 + rounds * BATCH_SECONDS / seconds;
    for (int batch = 0; batch < batches; batch++) {
        const char *before = distance();
        seconds = timed(pattern, bytes, rounds, &operations);
        if (strcmp(before, distance()) == 0 && rank == 0) printf("%s %s %.4f\n", name, before, seconds / operations * 1e6);
    }
    if (port_counters) count_traffic(name, pattern, bytes);
    if (is_on_model) count_on_model(name, pattern, bytes);
    if (pattern->close) pattern->close();
    if (has_window) close_window(pattern, bytes);
    if (miscounted) fail("wrong data in", name);
    if (has_window || everyday) return;
    int last = bytes / 8 - 1 - (pattern->round == vector ? 3 : 0);
    double expected = out[last + (pattern->round == alltoall ? bytes / 8 : 0)] * (pattern->round == allreduce ? size : 1);
    if (rank == 1 && in[last] != expected) fail("wrong data in", name);
}

static void show_memory(void) {
    char text[256];
    long kibibytes = 0, sum;
    MPI_Barrier(MPI_COMM_WORLD);
    FILE *usage = fopen("/proc/self/smaps_rollup", "r");
    if (!usage) fail("cannot read", "smaps_rollup");
    while (fgets(text, sizeof text, usage)) sscanf(text, "Pss: %ld", &kibibytes);
    fclose(usage);
    MPI_Allreduce(&kibibytes, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("memory MiB %.3f\n", sum / 1024.0 / size);
}

static int skip_prefix(char **text, const char *prefix) {
    return strncmp(*text, prefix, strlen(prefix)) == 0 && (*text += strlen(prefix));
}

int main(int argc, char **argv) {
    int level = MPI_THREAD_SINGLE;
    for (int i = 3; i < argc; i++)
        if (strstr(argv[i], "threads:") || strstr(argv[i], "listener:") || strstr(argv[i], "parallel:")) level = MPI_THREAD_MULTIPLE;
    MPI_Init_thread(&argc, &argv, level, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc < 3 || size < 2) fail("usage, on two or more ranks:", "cases PAGE BATCHES [CASE...]");
    if (argc > 3 && strcmp(argv[3], "memory") == 0) {
        show_memory();
    } else if (argc > 3) {
        struct stat page;
        int is_from_mpi = skip_prefix(&argv[1], "alloc:");
        /* The model's hosts share this machine's CPUs, and each would bind its rank to the first. */
        if ((is_on_model = skip_prefix(&argv[1], "model:"))) take_cpu(rank);
        if (skip_prefix(&argv[1], "bare:")) set_up_bare(0);
        if (skip_prefix(&argv[1], "bare-tcp:")) set_up_bare(1);
        page_name = argv[1];
        if (stat(argv[1], &page) == 0 && S_ISDIR(page.st_mode)) port_counters = argv[1];
        else line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
        if (is_from_mpi) MPI_Alloc_mem(POOL, MPI_INFO_NULL, &out), MPI_Alloc_mem(POOL, MPI_INFO_NULL, &in);
        if (!out) out = aligned_alloc(4 * KIB, POOL), in = aligned_alloc(4 * KIB, POOL);
        if (line == MAP_FAILED || !out || !in) fail("cannot allocate memory or map", argv[1]);
        MPI_Type_vector(STRIDED, 1, 4, MPI_DOUBLE, &strided);
        MPI_Type_commit(&strided);
        for (int i = 3; i < argc; i++) measure(argv[i], atoi(argv[2]));
        MPI_Type_free(&strided);
        if (is_from_mpi) MPI_Free_mem(out), MPI_Free_mem(in);
        if (everyone) MPI_Win_free(&bare_memory);
    }
    return MPI_Finalize();
}
