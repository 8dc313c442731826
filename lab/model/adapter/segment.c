/* The shared segment, with its heap, locks and clock. */
#include "fabric.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <time.h>

/* Only what is touched takes memory. */
static const size_t SEGMENT_BYTES = 64ull << 30;

pid_t own_pid;

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("model-fabric: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _exit(125);
}

static void note_pid(void) { own_pid = getpid(); }

bool attach_fabric(void) {
    if (own_pid) return true;
    int file = open(STATE "/fabric", O_RDWR | O_CLOEXEC);
    if (file < 0) return false;
    int flags = MAP_SHARED | MAP_FIXED_NOREPLACE | MAP_NORESERVE;
    if (mmap(fabric, SEGMENT_BYTES, PROT_READ | PROT_WRITE, flags, file, 0) != fabric) die("cannot map the fabric: %m");
    madvise(fabric, SEGMENT_BYTES, MADV_DONTDUMP);
    close(file);
    note_pid();
    pthread_atfork(NULL, NULL, note_pid);
    return true;
}

void create_fabric(void) {
    int file = open(STATE "/fabric", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, SEGMENT_BYTES) || !attach_fabric()) die("cannot create the fabric: %m");
    close(file);
    init_lock(&fabric->heap_lock);
    fabric->heap_top = (char *)(fabric + 1);
}

struct host *own_host(void) {
    int index;
    FILE *file = fopen(HOST_FILE, "re");
    if (!file || fscanf(file, "%d", &index) != 1) die("this process is on no host of the fabric");
    fclose(file);
    return &fabric->hosts[index];
}

static int size_class(size_t bytes) { return __builtin_ctzll(power_of_two(MAX(bytes, 64))); }

static void *take_block(size_t bytes, bool *is_fresh) {
    int class = size_class(bytes);
    lock(&fabric->heap_lock);
    void **block = fabric->free_blocks[class];
    *is_fresh = !block;
    if (block) {
        fabric->free_blocks[class] = *block;
    } else {
        block = (void **)fabric->heap_top;
        fabric->heap_top += 1ull << class;
        if (fabric->heap_top > (char *)fabric + SEGMENT_BYTES) die("the fabric's memory is used up");
    }
    unlock(&fabric->heap_lock);
    return block;
}

void *allocate(size_t bytes) { return take_block(bytes, &(bool){0}); }

/* A fresh block is left untouched, and so takes no memory yet. */
void *allocate_zeroed(size_t bytes) {
    bool is_fresh;
    void *block = take_block(bytes, &is_fresh);
    return is_fresh ? block : memset(block, 0, bytes);
}

void release(void *block, size_t bytes) {
    lock(&fabric->heap_lock);
    *(void **)block = fabric->free_blocks[size_class(bytes)];
    fabric->free_blocks[size_class(bytes)] = block;
    unlock(&fabric->heap_lock);
}

/* Robust, because tests kill processes at any moment. */
void init_lock(pthread_mutex_t *mutex) {
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &kind);
}

void lock(pthread_mutex_t *mutex) {
    if (pthread_mutex_lock(mutex) == EOWNERDEAD) pthread_mutex_consistent(mutex);
}

bool try_lock(pthread_mutex_t *mutex) {
    int status = pthread_mutex_trylock(mutex);
    if (status == EOWNERDEAD) pthread_mutex_consistent(mutex);
    return status == 0 || status == EOWNERDEAD;
}

void unlock(pthread_mutex_t *mutex) { pthread_mutex_unlock(mutex); }

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + time.tv_nsec;
}

void sleep_until(uint64_t time) {
    struct timespec end = {time / SECOND, time % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
}

/* Queues for something that serves one at a time, and returns when this turn will be over. */
uint64_t reserve(_Atomic uint64_t *until, uint64_t earliest, uint64_t duration) {
    uint64_t before = *until;
    while (!atomic_compare_exchange_weak(until, &before, MAX(before, earliest) + duration)) {}
    return MAX(before, earliest) + duration;
}
