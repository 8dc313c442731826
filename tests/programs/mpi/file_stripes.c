/* A local folder poses as Lustre: this program stands in for the C library's functions, and takes the two requests on
 * stripes as lustre_user.h lays them out. No Lustre runs. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "check.h"

enum { KIB = 1024, MAGIC = 0x0BD10BD0, ANY = 0xffff, DELAY_CREATE = O_NOCTTY | FASYNC, COUNT = 300000 };

struct __attribute__((packed)) layout {
    uint32_t magic, pattern;
    uint64_t object[2];
    uint32_t stripe_size;
    uint16_t stripe_count, stripe_offset;
};

static char path[4096];
/* Only the first rank creates the file and asks about it. */
static struct layout asked, actual;
static long unit, writes, misaligned, pause_microseconds;
static MPI_File file;

int fstatfs(int descriptor, struct statfs *facts) {
    int outcome = syscall(SYS_fstatfs, descriptor, facts);
    facts->f_type = 0x0BD00BD0;
    return outcome;
}

/* A file gets the default stripes when it is opened, unless that is delayed. */
int open64(const char *name, int flags, ...) {
    if (!strcmp(name, path) && (flags & DELAY_CREATE) != DELAY_CREATE && !actual.magic)
        actual = (struct layout){MAGIC, 1, {0, 0}, 256 * KIB, 1, 0};
    return syscall(SYS_openat, AT_FDCWD, name, flags, 0600);
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    struct layout *layout = va_arg(rest, void *);
    va_end(rest);
    if (request == _IOW('f', 154, long)) {
        asked = *layout;
        if (actual.magic || asked.stripe_offset == 99) return errno = actual.magic ? EEXIST : EINVAL, -1;
        CHECK(asked.magic == MAGIC && asked.pattern <= 1 && asked.stripe_size % (64 * KIB) == 0);
        actual = asked;
        actual.stripe_count = asked.stripe_count == ANY ? 8 : asked.stripe_count ?: 1;
        actual.stripe_size = asked.stripe_size ?: 256 * KIB;
        return 0;
    }
    if (request != _IOW('f', 155, long)) return syscall(SYS_ioctl, descriptor, request, layout);
    if (!actual.magic) return errno = ENODATA, -1;
    CHECK(layout->magic == MAGIC && layout->stripe_count >= actual.stripe_count);
    memset(layout + 1, 0xee, 24 * actual.stripe_count);
    *layout = actual;
    return 0;
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    writes++, misaligned += offset % unit != 0;
    usleep(pause_microseconds);
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

static long hint(const char *key) {
    char text[32];
    int is_set;
    MPI_Info info;
    MPI_File_get_info(file, &info), MPI_Info_get(info, key, sizeof text - 1, text, &is_set), MPI_Info_free(&info);
    return is_set ? atol(text) : -1;
}

/* Opens the file with these hints, any of which may be null, and writes it with the ranks' numbers interleaved. */
static void gets(const char *factor, const char *bytes, const char *first, long count, long kibibytes) {
    int *values = filled(COUNT, rank, 0);
    MPI_Info info;
    MPI_Datatype spaced;
    MPI_Info_create(&info), MPI_Info_set(info, "cb_nodes", "2"), MPI_Info_set(info, "cb_buffer_size", "500000");
    if (factor) MPI_Info_set(info, "striping_factor", factor);
    if (bytes) MPI_Info_set(info, "striping_unit", bytes);
    if (first) MPI_Info_set(info, "romio_lustre_start_iodevice", first);
    MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, info, &file);
    EQUAL(hint("striping_factor"), count);
    EQUAL(unit = hint("striping_unit"), kibibytes * KIB);
    MPI_Type_create_resized(MPI_INT, 0, 4 * size, &spaced);
    MPI_File_set_view(file, 4 * rank, MPI_INT, committed(&spaced), "native", MPI_INFO_NULL);
    writes = 0;
    MPI_File_write_all(file, values, COUNT, MPI_INT, MPI_STATUS_IGNORE);
    CHECK(misaligned == 0 && (rank > 0 || writes > 0));
    memset(values, 0, 4 * COUNT);
    MPI_File_read_at(file, 0, values, COUNT, MPI_INT, MPI_STATUS_IGNORE);
    HOLDS(values, COUNT, rank, 0);
    MPI_File_close(&file), MPI_Type_free(&spaced), MPI_Info_free(&info), free(values);
}

/* Checks what the file's creator has asked for, and deletes the file. */
static void was_asked(int count, int kibibytes, int first) {
    if (rank > 0) return;
    CHECK(asked.stripe_count == count && asked.stripe_size == kibibytes * KIB && asked.stripe_offset == first);
    asked = actual = (struct layout){0};
    unlink(path);
}

/* No mount says that its locks are shared, and this one grants them all. */
int fcntl(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    return command == F_OFD_SETLKW ? 0 : syscall(SYS_fcntl, descriptor, command, argument);
}

static void atomic_mode_needs_no_locks(void) {
    int values[8];
    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_INT, 0, 8, &spaced);
    MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 0, MPI_INT, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_File_set_atomicity(file, 1);
    pause_microseconds = 100 * (rank + 1);
    EACH(round, 10) {
        EACH(i, LENGTH(values)) values[i] = pattern(rank, round, 0);
        MPI_File_write_at(file, 0, values, LENGTH(values), MPI_INT, MPI_STATUS_IGNORE);
        MPI_File_read_at(file, 0, values, LENGTH(values), MPI_INT, MPI_STATUS_IGNORE);
        EACH(i, LENGTH(values)) EQUAL(values[i], values[0]);
    }
    MPI_File_close(&file), MPI_Type_free(&spaced);
}

int main(int argc, char **argv) {
    start();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    snprintf(path, sizeof path, "%s/data", argv[1]);
    gets("4", "196608", NULL, 4, 192), was_asked(4, 192, ANY);
    gets("-1", NULL, "3", 8, 256), was_asked(ANY, 0, 3);
    gets("5000", "1000000", NULL, 2000, 1024), was_asked(2000, 1024, ANY);
    gets("many", "-1", NULL, 1, 256), was_asked(0, 0, 0);
    /* A layout that Lustre refuses is no error, and a file that exists keeps its own. */
    gets("2", NULL, "99", 1, 256), gets("6", "65536", NULL, 1, 256), was_asked(6, 64, ANY);
    MPI_Barrier(WORLD);
    atomic_mode_needs_no_locks();
    return finish();
}
