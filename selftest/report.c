/* What the ranks tell `hawser selftest`: lines of JSON from rank 0, and a failure on any rank's standard error. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "selftest.h"

/* As in hawser-cli's fabric/job.rs. */
#define MARK "hawser-fabric "

static char current_step[256] = "starting", remarks[2048], figures[4096];
static int is_skipped;

#define FORMAT(into, room, format) \
    do { \
        va_list arguments; \
        va_start(arguments, format); \
        vsnprintf(into, room, format, arguments); \
        va_end(arguments); \
    } while (0)

/* Makes the text fit between the quotes of a JSON string. */
static char *plain(char *text) {
    for (char *at = text; *at; at++)
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\') *at = '?';
    return text;
}

void step(const char *format, ...) {
    FORMAT(current_step, sizeof current_step, format);
    if (rank != 0) return;
    printf(MARK "{\"Progress\": \"%s\"}\n", plain(current_step));
    fflush(stdout);
}

void fail(const char *format, ...) {
    char cause[512], host[256] = "";
    FORMAT(cause, sizeof cause, format);
    gethostname(host, sizeof host - 1);
    fprintf(stderr, "rank %d on %s, %s: %s\n", rank, host, current_step, cause);
    MPI_Abort(WORLD, 1);
    exit(1);
}

void remark(const char *format, ...) {
    size_t used = strlen(remarks);
    FORMAT(remarks + used, sizeof remarks - used, format);
}

void skip(const char *reason) {
    is_skipped = 1;
    remark("%s", reason);
}

void figure(const char *name, double value, const char *unit) {
    char copy[256];
    size_t used = strlen(figures);
    snprintf(copy, sizeof copy, "%s", name);
    snprintf(figures + used, sizeof figures - used, "%s{\"name\": \"%s\", \"value\": %.4g, \"unit\": \"%s\"}",
             used ? ", " : "", plain(copy), value, unit);
}

void conclude(void) {
    if (rank != 0) return;
    printf(MARK "{\"Done\": {\"is_skipped\": %s, \"remark\": \"%s\", \"figures\": [%s]}}\n", is_skipped ? "true" : "false",
           plain(remarks), figures);
}
