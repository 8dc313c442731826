/* What both test drivers share: two devices whose memory faults when the CPU touches it.
 *
 * It is as strict as a real driver may be. A copy on a stream happens only when the stream is waited for, and
 * both its sides must be the driver's memory. With TEST_GPU_MAPPED set nothing faults, so Soft-RoCE can register it. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_HANDLE = 400, NOT_FOUND = 500, DEVICES = 2, MOST_ALLOCATIONS = 2048 };
enum kind { UNKNOWN, PLAIN, POOLED, MANAGED, IMPORTED, PINNED };

static struct allocation {
    enum kind kind;
    /* The address that programs get, and the one through which the driver reaches the same bytes. */
    char *start, *inside;
    size_t bytes;
    int device, file;
    unsigned long long id;
} allocations[MOST_ALLOCATIONS];

struct copy {
    char *to;
    const char *from;
    size_t to_pitch, from_pitch, width, height;
};

struct stream {
    int device, resets;
    size_t length;
    struct copy *queue;
};

struct handle {
    int process, file;
    size_t bytes;
    char unused[48];
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static unsigned long long last_id;
static int resets, slots_used;

/* For the tests to read. */
struct {
    long staged_bytes, copies, most_busy_streams, opens, mappings;
} test_driver_counts;

static long busy_streams;

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED __attribute__((cleanup(unlock))) pthread_mutex_t *held = (pthread_mutex_lock(&lock), &lock)

static void require(int holds, const char *mistake) {
    if (holds) return;
    fprintf(stderr, "test driver: %s\n", mistake);
    abort();
}

static struct allocation find(const char *address) {
    LOCKED;
    for (struct allocation *each = allocations; each < allocations + slots_used; each++)
        if (each->kind && address >= each->start && address < each->start + each->bytes) return *each;
    return (struct allocation){UNKNOWN};
}

static char *map(enum kind kind, int device, int file, size_t bytes) {
    LOCKED;
    struct allocation *vacant = allocations;
    while (vacant->kind) require(++vacant < allocations + MOST_ALLOCATIONS, "too many allocations");
    if (vacant == allocations + slots_used) slots_used++;
    int rights = kind == PINNED || getenv("TEST_GPU_MAPPED") ? PROT_READ | PROT_WRITE : PROT_NONE;
    char *start = mmap(NULL, bytes, rights, MAP_SHARED, file, 0);
    /* Far away, so that allocations can touch each other. */
    char *inside = mmap(start - (1L << 36), bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(start != MAP_FAILED && inside != MAP_FAILED, "cannot map memory");
    *vacant = (struct allocation){kind, start, inside, bytes, device, file, ++last_id};
    return start;
}

static int allocate(enum kind kind, int device, char **start, size_t bytes) {
    int file = memfd_create("test-gpu", MFD_CLOEXEC);
    if (file < 0) file = open("/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600); /* With newer system calls refused. */
    require(file >= 0 && ftruncate(file, bytes) == 0, "cannot allocate memory");
    *start = map(kind, device, file, bytes);
    return SUCCESS;
}

static int release(char *start) {
    LOCKED;
    for (struct allocation *each = allocations; each < allocations + slots_used; each++) {
        if (!each->kind || each->start != start) continue;
        test_driver_counts.mappings -= each->kind == IMPORTED;
        munmap(each->start, each->bytes);
        munmap(each->inside, each->bytes);
        close(each->file);
        each->kind = UNKNOWN;
        return SUCCESS;
    }
    return INVALID_VALUE;
}

static int reset(enum kind spared) {
    LOCKED;
    for (int i = 0; i < slots_used; i++)
        if (allocations[i].kind != spared) release(allocations[i].start);
    resets++;
    return SUCCESS;
}

static char *reach(const char *address) {
    struct allocation found = find(address);
    return found.kind ? found.inside + (address - found.start) : (char *)address;
}

static int copy_now(struct copy copy) {
    char *to = reach(copy.to), *from = reach(copy.from);
    for (size_t row = 0; row < copy.height; row++)
        memcpy(to + row * copy.to_pitch, from + row * copy.from_pitch, copy.width);
    return SUCCESS;
}

static int create_stream(struct stream **stream, int device) {
    LOCKED;
    *stream = malloc(sizeof **stream);
    **stream = (struct stream){device, resets};
    return SUCCESS;
}

static int fits(const char *start, size_t pitch, struct copy copy) {
    struct allocation found = find(start);
    require(found.kind, "a copy on a stream names memory that is neither pinned nor a device's");
    return pitch >= copy.width && start + (copy.height - 1) * pitch + copy.width <= found.start + found.bytes;
}

static int enqueue(struct stream *stream, int device, struct copy copy) {
    LOCKED;
    if (stream->device != device || stream->resets != resets) return INVALID_HANDLE;
    if (!fits(copy.to, copy.to_pitch, copy) || !fits(copy.from, copy.from_pitch, copy)) return INVALID_VALUE;
    if (getenv("TEST_GPU_BROKEN")) return INVALID_VALUE;
    if (find(copy.to).kind == PINNED || find(copy.from).kind == PINNED)
        test_driver_counts.staged_bytes += copy.width * copy.height;
    test_driver_counts.copies++;
    if (!stream->length && ++busy_streams > test_driver_counts.most_busy_streams)
        test_driver_counts.most_busy_streams = busy_streams;
    stream->queue = realloc(stream->queue, ++stream->length * sizeof copy);
    stream->queue[stream->length - 1] = copy;
    return SUCCESS;
}

static int drain(struct stream *stream) {
    LOCKED;
    for (size_t i = 0; i < stream->length; i++) copy_now(stream->queue[i]);
    busy_streams -= stream->length > 0;
    stream->length = 0;
    return SUCCESS;
}

static int address_range(char **start, size_t *bytes, char *address) {
    struct allocation found = find(address);
    *start = found.start, *bytes = found.bytes;
    return found.kind ? SUCCESS : NOT_FOUND;
}

static int export_memory(struct handle *handle, char *start) {
    struct allocation found = find(start);
    *handle = (struct handle){getpid(), found.file, found.bytes};
    return found.kind == PLAIN && found.start == start ? SUCCESS : INVALID_VALUE;
}

/* An allocation's own file stands in for its dma-buf. */
static inline int export_pages(char *start, size_t bytes, int *file, size_t *offset) {
    struct allocation found = find(start);
    size_t page = getpagesize();
    require(((size_t)start | bytes) % page == 0, "a dma-buf is asked for part of a page");
    if (found.kind != PLAIN || start + bytes >= found.start + found.bytes + page) return INVALID_VALUE;
    *file = fcntl(found.file, F_DUPFD_CLOEXEC, 0), *offset = start - found.start;
    return SUCCESS;
}

/* With TEST_GPU_APART set, no device can reach another process's memory. */
static int import_memory(char **start, struct handle handle, int device) {
    LOCKED;
    char path[64];
    test_driver_counts.opens++;
    if (handle.process == getpid() || getenv("TEST_GPU_APART")) return INVALID_HANDLE;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    require(file >= 0, "a handle was opened after its memory was freed");
    *start = map(IMPORTED, device, file, handle.bytes);
    test_driver_counts.mappings++;
    return SUCCESS;
}

static const char *name_of(int code) { return code == INVALID_VALUE ? "INVALID_VALUE" : "OTHER_ERROR"; }

/* TEST_GPU_BUS puts both devices at that address. */
static int pci_address(char *text, int length, int device) {
    const char *chosen = getenv("TEST_GPU_BUS");
    if (chosen) snprintf(text, length, "%s", chosen);
    else snprintf(text, length, "0000:F%d:00.0", device);
    return SUCCESS;
}
