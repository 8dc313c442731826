/* Reads and edits the environment in place. Nothing here allocates. */

#define _GNU_SOURCE
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "guard.h"

int starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

char **entry_in(char *const *environment, const char *name) {
    for (; environment && *environment; environment++)
        if (starts_with(*environment, name) && (*environment)[strlen(name)] == '=')
            return (char **)environment;
    return NULL;
}

char *value_in(char *const *environment, const char *name) {
    char **entry = entry_in(environment, name);
    return entry ? *entry + strlen(name) + 1 : NULL;
}

char *variable(const char *name) { return value_in(environ, name); }

void remove_variable(const char *name) {
    for (char **entry = entry_in(environ, name); entry && *entry; entry++)
        entry[0] = entry[1];
}

int remove_paths(const char *name, const char *prefix) {
    char *list = variable(name), *item = list;
    int removed = 0;
    while (item && *item) {
        char *end = item + strcspn(item, ": ");
        if (!starts_with(item, prefix)) {
            item = end + !!*end;
            continue;
        }
        removed = 1;
        if (*end)
            memmove(item, end + 1, strlen(end + 1) + 1);
        else
            /* A colon at the end would stand for the working directory. */
            *item = item[-(item > list)] = '\0';
    }
    if (removed && !*list)
        remove_variable(name);
    return removed;
}

/* The spellings are those of hawser_boot's settings. */
int swap_is_off(char *const *environment) {
    static const char *const spellings[] = {"0", "n", "no", "off", "false"};
    const char *value = value_in(environment, "HAWSER_SWAP");
    for (size_t i = 0; value && i < sizeof spellings / sizeof *spellings; i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return 1;
    return 0;
}
