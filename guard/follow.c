/* Follows a rank through a script that clears its environment, as `env -i` does.
 *
 * Until the rank has joined its job, a program that would start without the guard gets it back, with the variables
 * that lead to the job. The exec functions may run after vfork, so they use only the stack. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "guard.h"

#define PRELOAD "LD_PRELOAD"

/* The ticket, what stops a static Open MPI, and then what PMI needs. */
static const char *const names[] = {"HAWSER_TICKET", "OMPI_MCA_pml", "PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_HAWSER"};
enum { NAMES_BEFORE_PMI = 2, NAMES = sizeof names / sizeof *names };
static char *saved[NAMES];
/* Null unless this process is followed. */
static const char *guard_file;

#define HIDDEN_FUNCTIONS(X) X(execve) X(execv) X(execvp) X(execvpe) X(posix_spawn) X(posix_spawnp) X(system) X(popen)
#define DECLARE(name) static __typeof__(name) *next_##name;
HIDDEN_FUNCTIONS(DECLARE)
/* Another library's constructor can call one before ours has run. */
#define NEXT(name) (next_##name ?: (__typeof__(name) *)dlsym(RTLD_NEXT, #name))

void start_following(const char *guard) {
#define FIND(name) next_##name = NEXT(name);
    HIDDEN_FUNCTIONS(FIND)
    if (!guard || !variable(names[0]))
        return;
    for (int i = 0; i < NAMES; i++) {
        char **entry = entry_in(environ, names[i]);
        saved[i] = entry ? strdup(*entry) : NULL;
    }
    guard_file = guard;
}

/* Hawser's library calls this. What the rank starts from now on is a job of its own, whatever its MPI. */
void hawser_guard_rank_has_joined(void) {
    guard_file = NULL;
    if (variable("PMI_FD") && !is_under_other_launcher())
        remove_variable("PMI_FD");
}

static int has_lost_guard(char *const *environment) {
    return guard_file && !strstr(value_in(environment, PRELOAD) ?: "", strrchr(guard_file, '/') ?: guard_file) &&
           !swap_is_off(environment) && access(guard_file, R_OK) == 0;
}

static size_t entries_needed(char *const *environment) {
    size_t count = 0;
    while (environment && environment[count])
        count++;
    return count + NAMES + 3;
}

static size_t bytes_needed(char *const *environment) {
    return sizeof PRELOAD "=:" + strlen(value_in(environment, PRELOAD) ?: "") + strlen(guard_file ?: "");
}

static char **mend(char *const *environment, char **entries, char *preloads) {
    char **next = entries, *others = value_in(environment, PRELOAD) ?: "";
    for (char *const *entry = environment; entry && *entry; entry++)
        if (!starts_with(*entry, PRELOAD "="))
            *next++ = *entry;
    strcpy(stpcpy(stpcpy(stpcpy(preloads, PRELOAD "="), others), *others ? ":" : ""), guard_file ?: "");
    *next++ = preloads;
    if (!entry_in(environment, CARRIED_VARIABLE))
        *next++ = CARRIED_VARIABLE "=1";
    int has_offer = entry_in(environment, "PMI_FD") || entry_in(environment, "PMI_PORT");
    for (int i = 0; i < (has_offer ? NAMES_BEFORE_PMI : NAMES); i++)
        if (saved[i] && !entry_in(environment, names[i]))
            *next++ = saved[i];
    *next = NULL;
    return entries;
}

#define MENDED(environment)                                                                                  \
    (has_lost_guard(environment)                                                                             \
         ? ({                                                                                                \
               char **entries = alloca(entries_needed(environment) * sizeof *entries);                       \
               char *preloads = alloca(bytes_needed(environment));                                           \
               mend(environment, entries, preloads);                                                         \
           })                                                                                                \
         : (environment))

int execve(const char *file, char *const argv[], char *const envp[]) { return NEXT(execve)(file, argv, MENDED(envp)); }

int execvpe(const char *file, char *const argv[], char *const envp[]) {
    return NEXT(execvpe)(file, argv, MENDED(envp));
}

int execv(const char *file, char *const argv[]) {
    return has_lost_guard(environ) ? execve(file, argv, environ) : NEXT(execv)(file, argv);
}

int execvp(const char *file, char *const argv[]) {
    return has_lost_guard(environ) ? execvpe(file, argv, environ) : NEXT(execvp)(file, argv);
}

/* Declares `argv`, and leaves `rest` after its null pointer. */
#define GATHER_ARGUMENTS(first)                                                                              \
    va_list rest;                                                                                            \
    size_t count = 1;                                                                                        \
    va_start(rest, first);                                                                                   \
    while (va_arg(rest, char *))                                                                             \
        count++;                                                                                             \
    va_end(rest);                                                                                            \
    char *argv[count + 1];                                                                                   \
    argv[0] = (char *)first;                                                                                 \
    va_start(rest, first);                                                                                   \
    for (size_t i = 1; i <= count; i++)                                                                      \
        argv[i] = va_arg(rest, char *)

int execl(const char *file, const char *first, ...) {
    GATHER_ARGUMENTS(first);
    va_end(rest);
    return execv(file, argv);
}

int execlp(const char *file, const char *first, ...) {
    GATHER_ARGUMENTS(first);
    va_end(rest);
    return execvp(file, argv);
}

int execle(const char *file, const char *first, ...) {
    GATHER_ARGUMENTS(first);
    char **envp = va_arg(rest, char **);
    va_end(rest);
    return execve(file, argv, envp);
}

int posix_spawn(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    return NEXT(posix_spawn)(pid, file, actions, attributes, argv, MENDED(envp));
}

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    return NEXT(posix_spawnp)(pid, file, actions, attributes, argv, MENDED(envp));
}

/* system and popen take no environment, so the process's own has to be mended. */
static void mend_own_environment(void) {
    if (!has_lost_guard(environ))
        return;
    size_t entries = entries_needed(environ);
    char **room = malloc(entries * sizeof *room + bytes_needed(environ));
    if (room)
        environ = mend(environ, room, (char *)(room + entries));
}

int system(const char *command) {
    mend_own_environment();
    return NEXT(system)(command);
}

FILE *popen(const char *command, const char *mode) {
    mend_own_environment();
    return NEXT(popen)(command, mode);
}
