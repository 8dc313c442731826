/* The reductions on long double, which Rust has no type for. Operands are packed and may be unaligned. */
#include <stddef.h>
#include <string.h>

typedef struct { long double re, im; } complex_pair;
typedef struct __attribute__((packed)) { long double value; int index; } located;

#define KERNEL(name, type, ...)                                                                    \
    void hawser_long_double_##name(const char *left, const char *right, char *out, size_t bytes) { \
        for (size_t at = 0; at + sizeof(type) <= bytes; at += sizeof(type)) {                      \
            type a, b;                                                                             \
            memcpy(&a, left + at, sizeof a);                                                       \
            memcpy(&b, right + at, sizeof b);                                                      \
            type result = __VA_ARGS__;                                                             \
            memcpy(out + at, &result, sizeof result);                                              \
        }                                                                                          \
    }

KERNEL(sum, long double, a + b)
KERNEL(prod, long double, a * b)
KERNEL(min, long double, a < b ? a : b)
KERNEL(max, long double, a > b ? a : b)
KERNEL(complex_prod, complex_pair, {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re})
KERNEL(minloc, located, a.value < b.value || (a.value == b.value && a.index < b.index) ? a : b)
KERNEL(maxloc, located, a.value > b.value || (a.value == b.value && a.index < b.index) ? a : b)
