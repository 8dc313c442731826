/* The MPI program that `hawser selftest` runs, once for each check. It is linked like any program, so it tests the
 * installed library. Rank 0 reports to the command; a rank that finds a fault says so and ends the job. */
#ifndef SELFTEST_H
#define SELFTEST_H

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PRINTF(position) __attribute__((format(printf, position, position + 1)))

/* Buffers hold words of 8 bytes. */
typedef uint64_t word;
#define WORD MPI_UINT64_T
enum { KIB = 1024 / sizeof(word), MIB = 1024 * KIB };

/* main.c. Ranks are numbered host by host, and every host has as many. */
extern int rank, size, ranks_per_host, hosts;
int rank_after(int distance);

/* report.c */
PRINTF(1) void step(const char *format, ...);
PRINTF(1) _Noreturn void fail(const char *format, ...);
PRINTF(1) void remark(const char *format, ...);
void skip(const char *reason);
void figure(const char *name, double value, const char *unit);
void conclude(void);

/* buffers.c. Data is told apart by a seed, which is made from what it is meant for. */
struct memory {
    void *(*allocate)(size_t bytes);
    void (*release)(void *start);
    /* Either side may be host memory. */
    void (*copy)(void *to, const void *from, size_t bytes);
};
extern const struct memory host_memory, *memory;
word seed(int from, int to, int round);
word pattern(word seed, size_t index);
word *blank(size_t count);
word *filled(size_t count, word seed);
void fill(word *buffer, size_t count, word seed);
void expect(const word *buffer, size_t count, word seed, int from);
void expect_words(const word *buffer, const word *expected, size_t count, int from);

/* timing.c. Every rank of `comm` calls `operation` equally often. The result is the seconds of one call. */
double time_of(MPI_Comm comm, void (*operation)(void *), void *argument);

void check_messages(void), time_messages(void);
void check_collectives(void), time_collectives(void);
void check_one_sided(void), time_one_sided(void);
void check_files(const char *path);
void check_gpus(void);
void check_failover(void);

#endif
