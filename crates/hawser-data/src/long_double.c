/* The reductions on long double and on quadruple precision, which Rust has no types for.
 * Operands are packed and may be unaligned. */
#include <float.h>
#include <stddef.h>
#include <string.h>

typedef long double long_double;
#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif
typedef struct __attribute__((packed)) { long double value; int index; } located;

#define KERNEL(name, type, ...)                                                        \
    void hawser_##name(const char *left, const char *right, char *out, size_t bytes) { \
        for (size_t at = 0; at + sizeof(type) <= bytes; at += sizeof(type)) {          \
            type a, b;                                                                 \
            memcpy(&a, left + at, sizeof a);                                           \
            memcpy(&b, right + at, sizeof b);                                          \
            type result = __VA_ARGS__;                                                 \
            memcpy(out + at, &result, sizeof result);                                  \
        }                                                                              \
    }

#define ARITHMETIC(type)                         \
    typedef struct { type re, im; } type##_pair; \
    KERNEL(type##_sum, type, a + b)              \
    KERNEL(type##_prod, type, a * b)             \
    KERNEL(type##_min, type, a < b ? a : b)      \
    KERNEL(type##_max, type, a > b ? a : b)      \
    KERNEL(type##_complex_prod, type##_pair, {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re})

ARITHMETIC(long_double)
ARITHMETIC(quad)
KERNEL(long_double_minloc, located, a.value < b.value || (a.value == b.value && a.index < b.index) ? a : b)
KERNEL(long_double_maxloc, located, a.value > b.value || (a.value == b.value && a.index < b.index) ? a : b)
