/* The guard, which mpirun preloads into every process of a job.
 *
 * LD_LIBRARY_PATH puts most binaries on Hawser. The guard catches the rest: an RPATH, a script that resets
 * the path, a dlopen. foreign.c deals with an MPI that stays. A process without MPI must not notice it. */

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "guard.h"

/* Beside the guard, each ABI has a folder with a library for every name that Hawser answers to. */
enum { OPEN_MPI, MPICH, STANDARD, ABIS };
static const char *const abi_names[ABIS] = {"openmpi", "mpich", "standard"};
static char folder[PATH_MAX / 2];
int is_left_alone;

/* Which MPI libraries are loaded. */
struct survey {
    int has_ours[ABIS];
    /* Intel's libmpi_ilp64 has no soname, so it may be loaded after ours. Ours then reports that ILP64 is unsupported. */
    int has_our_ilp64;
    int has_unreplaceable;
    int has_open_mpis_runtime;
    /* The paths of our libraries in whose place another MPI's were loaded, each after a colon. */
    char *missed;
};

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Another library's constructor can call dlopen before ours has run, so this is done on demand. */
static const char *our_folder(void) {
    Dl_info guard;
    if (!*folder && dladdr(folder, &guard))
        snprintf(folder, sizeof folder, "%.*s", (int)(file_name(guard.dli_fname) - guard.dli_fname),
                 guard.dli_fname);
    return folder;
}

/* Gives the ABI of the library at `path` and the path of ours of that name, or -1 if we have none. */
static int find_replacement(const char *path, char ours[PATH_MAX]) {
    const char *name = file_name(path), *version = strstr(name, ".so.");
    if (!starts_with(name, "libmpi"))
        return -1;
    int length = version ? (int)(version + 4 + strcspn(version + 4, ".") - name) : NAME_MAX;
    for (int abi = 0; abi < ABIS; abi++) {
        snprintf(ours, PATH_MAX, "%s%s/%.*s", our_folder(), abi_names[abi], length, name);
        if (access(ours, F_OK) == 0)
            return abi;
    }
    return -1;
}

static int same_file(const char *one, const char *other) {
    struct stat a, b;
    return stat(one, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

static int survey_library(struct dl_phdr_info *library, size_t size, void *result) {
    struct survey *survey = result;
    char ours[PATH_MAX], *earlier = survey->missed;
    const char *name = file_name(library->dlpi_name);
    int abi = find_replacement(name, ours);
    (void)size;
    if (abi < 0) {
        survey->has_unreplaceable |= starts_with(name, "libmpi.so.") || starts_with(name, "libmpich.so.");
        survey->has_open_mpis_runtime |= starts_with(name, "libopen-rte") || starts_with(name, "libprrte");
    } else if (same_file(ours, library->dlpi_name)) {
        survey->has_ours[abi] = 1;
        survey->has_our_ilp64 |= starts_with(name, "libmpi_ilp64");
    } else if (!(survey->has_our_ilp64 && starts_with(name, "libmpi_ilp64"))) {
        if (asprintf(&survey->missed, "%s:%s", earlier ? earlier : "", ours) < 0)
            abort();
        free(earlier);
    }
    return 0;
}

/* AddressSanitizer otherwise refuses to start behind any preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* Starts this program again. Returns only on failure. */
static void restart(char **argv) {
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    /* Run as `ld.so PROGRAM`, our own file is the loader, and argv no longer says so. */
    if (length < 0 || getauxval(AT_BASE) == 0)
        return;
    program[length] = '\0';
    execve(program, argv, environ);
}

/* Undoes what `restart` added, which a child on another ABI must not inherit. Says whether it was there. */
static int remove_replacements(char *preloads) {
    char ours[PATH_MAX], *last;
    int removed = 0;
    while ((last = strrchr(preloads, ':')) && find_replacement(last + 1, ours) >= 0 && !strcmp(last + 1, ours)) {
        *last = '\0';
        removed = 1;
    }
    return removed;
}

/* Removes all that mpirun or `hawser env` has set. The loader has read its variables already, hence the restart. */
static void withdraw(char **argv) {
    let_open_mpi_start();
    if (*our_folder() && (remove_paths("LD_PRELOAD", folder) | remove_paths("LD_LIBRARY_PATH", folder)))
        restart(argv);
}

__attribute__((constructor)) static void replace_linked_mpi(int argc, char **argv) {
    struct survey survey = {0};
    Dl_info guard;
    (void)argc;
    if (swap_is_off(environ))
        withdraw(argv);
    /* A script that drops the guard and then runs another launcher wants that launcher's MPI. */
    is_left_alone = swap_is_off(environ) || (variable(CARRIED_VARIABLE) && is_under_other_launcher());
    start_following(!is_left_alone && dladdr(folder, &guard) ? guard.dli_fname : NULL);
    dl_iterate_phdr(survey_library, &survey);
    int has_other_mpi = survey.missed || survey.has_unreplaceable;
    /* Open MPI's launcher hands its variables on, and refuses to run as a rank. */
    if (survey.has_open_mpis_runtime && !has_other_mpi && variable("HAWSER_TICKET") && !is_under_other_launcher())
        remove_variable("OMPI_UNIVERSE_SIZE");
    if (is_left_alone || variable("PMIX_RANK") || (survey.has_open_mpis_runtime && !has_other_mpi))
        let_open_mpi_start();
    if (is_left_alone)
        return;

    char **preloads = entry_in(environ, "LD_PRELOAD");
    if (preloads && !remove_replacements(*preloads) && survey.missed) {
        char *before = *preloads;
        if (asprintf(preloads, "%s%s", before, survey.missed) > 0)
            restart(argv);
        *preloads = before;
    }
    if (has_other_mpi)
        judge_other_mpi(survey.missed && (survey.has_ours[OPEN_MPI] || survey.has_ours[MPICH]));
    free(survey.missed);
}

typedef void *dlopen_function(const char *, int);

/* Loads those of our libraries in `subfolder` that match `pattern`, where they shadow nobody's symbols. */
static void load_locally(dlopen_function *real_dlopen, const char *subfolder, const char *pattern) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s%s/", our_folder(), subfolder);
    DIR *listing = opendir(path);
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) == 0) {
            strcpy(path + length, entry->d_name);
            real_dlopen(path, RTLD_LAZY | RTLD_LOCAL);
        }
    closedir(listing);
}

/* Kept apart so that no local of dlopen has its address taken, which would forbid the tail call. */
__attribute__((noinline)) static const char *redirect(dlopen_function *real_dlopen, const char *file) {
    static int is_covered[ABIS];
    char ours[PATH_MAX];
    struct survey survey = {0};
    if (find_replacement(file, ours) >= 0) {
        /* Both peers have a libmpi.so, and only what it links to says whose it is. */
        char real[PATH_MAX], better[PATH_MAX];
        int is_known = strchr(file, '/') && realpath(file, real) && find_replacement(real, better) >= 0;
        return strdup(is_known ? better : ours) ?: file;
    }
    /* The file may depend on another MPI through an RPATH of its own, as Python extensions do. A library of
     * that soname that is already loaded wins over any path. */
    dl_iterate_phdr(survey_library, &survey);
    int has_mpi = survey.missed || survey.has_ours[OPEN_MPI] || survey.has_ours[MPICH] || survey.has_ours[STANDARD];
    for (int abi = OPEN_MPI; abi <= MPICH; abi++)
        if (!is_covered[abi] && (!has_mpi || (survey.has_ours[abi] && strchr(file, '/')))) {
            /* Spares the loader the stubs' $ORIGIN, whose expansion draws a false report from valgrind. */
            load_locally(real_dlopen, "", abi == MPICH ? "libhawser-mpich*.so" : "libhawser-openmpi*.so");
            /* Cray's names are many, and only its own machines have libraries that an RPATH could find. */
            int wants_all = abi != MPICH || access("/opt/cray", F_OK) == 0;
            load_locally(real_dlopen, abi_names[abi], wants_all ? "*.so.*" : "+([!_]).so.*");
            is_covered[abi] = 1;
        }
    free(survey.missed);
    return file;
}

void *dlopen(const char *file, int flags) {
    dlopen_function *real_dlopen = (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
    /* This must be a tail call: the loader takes the RUNPATH to search from the return address. */
    return real_dlopen(file && !is_left_alone && !(flags & RTLD_NOLOAD) ? redirect(real_dlopen, file) : file, flags);
}
