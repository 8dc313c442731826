/* Buffers in the memory under test, and the patterns that show whether the right data has arrived in them. */

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "selftest.h"

static void *allocate(size_t bytes) {
    void *start = malloc(bytes ? bytes : 1);
    if (!start) fail("cannot allocate %zu bytes", bytes);
    return start;
}

static void copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }

const struct memory host_memory = {allocate, free, copy}, *memory = &host_memory;

word seed(int from, int to, int round) { return (word)from << 40 ^ (word)to << 20 ^ (word)round; }

/* The factors are odd, so no two words of a buffer are alike, nor the same word of two buffers. */
word pattern(word seed, size_t index) { return (seed + 1) * 0x9e3779b97f4a7c15 + index * 0xbf58476d1ce4e5b9; }

void fill(word *buffer, size_t count, word seed) {
    word *words = allocate(count * sizeof(word));
    for (size_t index = 0; index < count; index++) words[index] = pattern(seed, index);
    memory->copy(buffer, words, count * sizeof(word));
    free(words);
}

word *filled(size_t count, word seed) {
    word *buffer = memory->allocate((count ? count : 1) * sizeof(word));
    fill(buffer, count, seed);
    return buffer;
}

word *blank(size_t count) { return filled(count, ~(word)0); }

/* `expected` is in host memory. A negative `from` stands for a result that no one rank has sent. */
void expect_words(const word *buffer, const word *expected, size_t count, int from) {
    word *found = allocate(count * sizeof(word));
    size_t wrong = 0, first = 0;
    memory->copy(found, buffer, count * sizeof(word));
    for (size_t index = count; index-- > 0;)
        if (found[index] != expected[index]) wrong++, first = index;
#define WRONG "%zu of %zu words. The first is at byte %zu: %#" PRIx64 " in place of %#" PRIx64
#define WHICH wrong, count, first * sizeof(word), found[first], expected[first]
    if (wrong && from >= 0) fail("the data from rank %d is wrong in " WRONG, from, WHICH);
    if (wrong) fail("the result is wrong in " WRONG, WHICH);
    free(found);
}

void expect(const word *buffer, size_t count, word seed, int from) {
    word *expected = allocate(count * sizeof(word));
    for (size_t index = 0; index < count; index++) expected[index] = pattern(seed, index);
    expect_words(buffer, expected, count, from);
    free(expected);
}
