/* A linker plugin that refuses a link which mixes MPI ABIs.
 *
 * mpicc checks the links that it runs. CMake and Meson only ask it for flags, and this plugin is among those. It
 * claims no file: it hands the linker's command line to `hawser check-link`. Its file is lib/hawser/link-check-ABI. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* The exit status of `hawser check-link` for a mixed link. No other failure stops the link. */
enum { IS_MIXED = 3 };
enum { OWN_WORDS = 3 };

/* The loader passes these to a library's constructors. */
static int linker_argc;
static char **linker_argv;

__attribute__((constructor)) static void keep_arguments(int argc, char **argv) {
    linker_argc = argc;
    linker_argv = argv;
}

static int is_mixed(const char *plugin) {
    const char *name = strrchr(plugin, '/');
    char **words = calloc(OWN_WORDS + linker_argc, sizeof *words);
    int status = 0;
    pid_t checker;
    if (!name || !words || asprintf(&words[0], "%.*s/../../bin/hawser", (int)(name - plugin), plugin) < 0)
        return 0;
    words[1] = "check-link";
    words[2] = strrchr(name, '-') + 1;
    memcpy(words + OWN_WORDS, linker_argv + 1, (linker_argc - 1) * sizeof *words);
    if (posix_spawn(&checker, words[0], NULL, NULL, words, environ) == 0)
        TEMP_FAILURE_RETRY(waitpid(checker, &status, 0));
    return WIFEXITED(status) && WEXITSTATUS(status) == IS_MIXED;
}

/* mold loads only the last plugin, and only for link-time optimisation. So there ours stands in for the compiler's. */
static const char *displaced_plugin(const char *plugin) {
    char linker[4096] = "";
    if (readlink("/proc/self/exe", linker, sizeof linker - 1) < 0 || !strstr(strrchr(linker, '/'), "mold"))
        return NULL;
    for (int i = 1; i + 1 < linker_argc; i++)
        if (strcmp(linker_argv[i], "-plugin") == 0 && strcmp(linker_argv[i + 1], plugin) != 0)
            return linker_argv[i + 1];
    return NULL;
}

int onload(void *interface) {
    Dl_info plugin;
    if (!dladdr(&linker_argc, &plugin))
        return 0;
    if (is_mixed(plugin.dli_fname))
        exit(1);
    const char *displaced = displaced_plugin(plugin.dli_fname);
    void *library = displaced ? dlopen(displaced, RTLD_NOW) : NULL;
    int (*its_onload)(void *) = library ? (int (*)(void *))dlsym(library, "onload") : NULL;
    return its_onload ? its_onload(interface) : 0;
}
