/* What the self-checking MPI programs share. They use only the standard, so they run on any MPI.
 * A failed check ends the job; otherwise rank 0 prints "passed" and nothing else. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define LENGTH(array) ((int)(sizeof(array) / sizeof(array)[0]))
#define EACH(index, count) for (int index = 0; index < (count); index++)

static int rank, size, left, right;

static inline void check_equal(long long got, long long expected, const char *what, const char *file, int line) {
    if (got == expected) return;
    fprintf(stderr, "%s:%d: rank %d of %d: %s is %lld, expected %lld\n", file, line, rank, size, what, got, expected);
    exit(1);
}

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

#define EQUAL(got, expected) check_equal((long long)(got), (long long)(expected), #got, __FILE__, __LINE__)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define FAILS(call, class) EQUAL(class_of(call), class)

/* A value that tells apart whose it is, for whom, and where in the message. */
static inline int pattern(int from, int to, int index) { return 1 + from * 1009 + to * 101 + index * 7; }

/* Ints that no pattern matches. */
static inline int *blank(int count) {
    int *values = malloc(sizeof(int) * (count + 1));
    EACH(i, count + 1) values[i] = -1;
    return values;
}

static inline int *filled(int count, int from, int to) {
    int *values = blank(count);
    EACH(i, count) values[i] = pattern(from, to, i);
    return values;
}

#define HOLDS(values, count, from, to) EACH(held, count) EQUAL((values)[held], pattern(from, to, held))

static inline int count_of(MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline MPI_Datatype committed(MPI_Datatype *type) {
    MPI_Type_commit(type);
    return *type;
}

static inline void return_errors(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
}

static inline void learn_ranks(void) {
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size;
    right = (rank + 1) % size;
}

static inline void start(void) {
    MPI_Init(NULL, NULL);
    learn_ranks();
}

/* The barrier keeps one test's wildcards away from the next one's messages. */
#define RUN(test) (test, MPI_Barrier(WORLD))

static inline int finish(void) {
    MPI_Finalize();
    if (rank == 0) puts("passed");
    return 0;
}

#endif
