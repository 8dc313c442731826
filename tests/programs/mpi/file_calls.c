/* What MPI-IO asks of the system, counted by standing in for the C library's functions. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

enum { RUNS = 1 << 18, MIB = 1 << 20 };

static long writes, locks, syncs;
static int pauses_before_writing, is_on_gpfs;
static MPI_Info sieving;
static char path[4096];
static double values[RUNS];
static MPI_File file;

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    writes++;
    if (pauses_before_writing) usleep(50000);
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

int fcntl(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int outcome = syscall(SYS_fcntl, descriptor, command, argument);
    locks += outcome == 0 && command == F_OFD_SETLK && ((struct flock *)argument)->l_type != F_UNLCK;
    return outcome;
}

int fstatfs(int descriptor, struct statfs *facts) {
    int outcome = syscall(SYS_fstatfs, descriptor, facts);
    if (is_on_gpfs) facts->f_type = 0x47504653;
    return outcome;
}

int fsync(int descriptor) { return syncs++, syscall(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return syncs++, syscall(SYS_fdatasync, descriptor); }

/* With a view of one double in every `stride`, from the `first`. */
static void open_with(MPI_File *handle, MPI_Comm comm, int first, int stride, MPI_Info info) {
    MPI_Datatype spaced;
    MPI_File_open(comm, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, info, handle);
    MPI_Type_create_resized(MPI_DOUBLE, 0, 8 * stride, &spaced);
    MPI_File_set_view(*handle, 8 * first, MPI_DOUBLE, committed(&spaced), "native", MPI_INFO_NULL);
    MPI_Type_free(&spaced);
    writes = locks = 0;
}

/* ROMIO makes one write, and takes one lock, for each half mebibyte. Holes stay between the ranks' runs. */
static void strided_writes_go_in_large_spans(int (*write)(MPI_File, const void *, int, MPI_Datatype, MPI_Status *)) {
    long most = 16L * size * RUNS / (MIB / 2);
    open_with(&file, WORLD, 2 * rank, 2 * size, is_on_gpfs ? sieving : MPI_INFO_NULL);
    write(file, values, RUNS, MPI_DOUBLE, MPI_STATUS_IGNORE);
    CHECK(writes <= most && locks <= most * is_on_gpfs && (rank > 0 || !is_on_gpfs || (writes > 0 && locks > 0)));
    MPI_File_close(&file);
}

static void only_short_writes_under_the_sieving_hint_take_a_lock(void) {
    open_with(&file, WORLD, rank * RUNS, 1, sieving);
    MPI_File_write(file, values, MIB / 64, MPI_DOUBLE, MPI_STATUS_IGNORE);
    CHECK(writes == 1 && locks == 0);
    MPI_File_write(file, values, 1, MPI_DOUBLE, MPI_STATUS_IGNORE);
    CHECK(writes == 2 && locks == 1);
    MPI_File_close(&file);
    open_with(&file, WORLD, rank, size + 1, MPI_INFO_NULL);
    MPI_File_write(file, values, 7, MPI_DOUBLE, MPI_STATUS_IGNORE);
    CHECK(writes == 7 && locks == 0);
    MPI_File_close(&file);
}

static atomic_int has_written;

/* Counts upwards in the first gap, with no lock, and must always find what it last wrote. */
static void *count_in_the_gap(void *unused) {
    int descriptor = open(path, O_RDWR);
    for (long count = 1, found; !has_written; count++) {
        EQUAL(syscall(SYS_pwrite64, descriptor, &count, 8, 8), 8);
        usleep(2000);
        CHECK(pread(descriptor, &found, 8, 8) == 8 && found == count);
    }
    close(descriptor);
    return unused;
}

/* The ranks have every other double between them. A sieve would dawdle between its read and its write. */
static void a_writer_that_is_not_mpi_keeps_its_bytes_in_the_gaps(int is_collective, int runs) {
    pthread_t counter;
    double found;
    open_with(&file, WORLD, 2 * rank, 2 * size, MPI_INFO_NULL);
    has_written = 0;
    pauses_before_writing = 1;
    if (rank == 0) pthread_create(&counter, NULL, count_in_the_gap, NULL);
    EACH(round, runs < 100 ? 1 : 20) {
        EACH(i, runs) values[i] = pattern(rank, round, i);
        (is_collective ? MPI_File_write_at_all : MPI_File_write_at)(file, 0, values, runs, MPI_DOUBLE, MPI_STATUS_IGNORE);
    }
    MPI_File_close(&file), MPI_Barrier(WORLD);
    has_written = 1;
    pauses_before_writing = 0;
    if (rank == 0) pthread_join(counter, NULL);
    int descriptor = open(path, O_RDONLY);
    EACH(i, runs) CHECK(pread(descriptor, &found, 8, 16L * (rank + i * size)) == 8 && found == values[i]);
    close(descriptor), MPI_Barrier(WORLD);
}

/* The sieve dawdles between its read and its write, while its gap is written by another rank or by another thread. */
static void a_write_into_a_gap_outlives_the_sieve(int writer) {
    double mark = 7 + writer, found;
    MPI_File other;
    MPI_Request request = MPI_REQUEST_NULL;
    open_with(&file, MPI_COMM_SELF, 0, 2, sieving), open_with(&other, MPI_COMM_SELF, 1, 1, sieving);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        pauses_before_writing = 1;
        MPI_File_iwrite(file, values, 2, MPI_DOUBLE, &request);
        usleep(10000);
        pauses_before_writing = 0;
        /* This would end a lock that belonged to the process. */
        close(open(path, O_RDONLY));
    }
    MPI_Barrier(WORLD);
    if (rank == writer) MPI_File_write(other, &mark, 1, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_File_close(&file), MPI_File_close(&other), MPI_Barrier(WORLD);
    int descriptor = open(path, O_RDONLY);
    CHECK(pread(descriptor, &found, 8, 8) == 8 && found == mark);
    close(descriptor);
}

static void the_programs_own_lock_neither_holds_writes_up_nor_is_lost(void) {
    struct flock whole = {.l_type = F_WRLCK};
    double marks[2] = {rank + 0.5, rank + 0.25}, found;
    int descriptor = open(path, O_RDWR);
    open_with(&file, WORLD, rank, size, sieving);
    if (rank == 0) EQUAL(fcntl(descriptor, F_SETLK, &whole), 0);
    MPI_Barrier(WORLD);
    MPI_File_write(file, marks, 2, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    fcntl(descriptor, F_OFD_GETLK, &whole);
    CHECK(whole.l_type == F_WRLCK && whole.l_start == 0 && whole.l_len == 0);
    EACH(i, 2) CHECK(pread(descriptor, &found, 8, 8 * (rank + i * size)) == 8 && found == marks[i]);
    MPI_Barrier(WORLD), MPI_File_close(&file), close(descriptor);
}

static void one_rank_can_sync_alone_and_nothing_else_has_waited_for_the_device(void) {
    open_with(&file, WORLD, rank, 1, MPI_INFO_NULL);
    MPI_File_write(file, values, 1, MPI_DOUBLE, MPI_STATUS_IGNORE);
    if (rank == size - 1) MPI_File_sync(file);
    MPI_Barrier(WORLD), MPI_File_close(&file);
    EQUAL(syncs, rank == size - 1);
}

int main(int argc, char **argv) {
    start();
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    snprintf(path, sizeof path, "%s/data", argv[1]);
    MPI_Info_create(&sieving), MPI_Info_set(sieving, "romio_ds_write", "enable");
    EACH(is_collective, 2) RUN(a_writer_that_is_not_mpi_keeps_its_bytes_in_the_gaps(is_collective, 5000));
    EACH(is_remote, 2) {
        is_on_gpfs = is_remote;
        RUN(only_short_writes_under_the_sieving_hint_take_a_lock());
        RUN(strided_writes_go_in_large_spans(MPI_File_write));
        RUN(strided_writes_go_in_large_spans(MPI_File_write_all));
        EACH(is_collective, 2) RUN(a_writer_that_is_not_mpi_keeps_its_bytes_in_the_gaps(is_collective, 3));
    }
    RUN(the_programs_own_lock_neither_holds_writes_up_nor_is_lost());
    EACH(writer, size) RUN(a_write_into_a_gap_outlives_the_sieve(writer));
    RUN(one_rank_can_sync_alone_and_nothing_else_has_waited_for_the_device());
    return finish();
}
