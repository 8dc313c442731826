/* The guard, which mpirun preloads into every process of a job.
 *
 * LD_LIBRARY_PATH puts most binaries on Hawser. The guard catches the rest: an RPATH, a script that resets
 * the path, a dlopen. Where it cannot, it has the job ended. A process without MPI must not notice it. */

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* Beside the guard, each ABI has a folder with a library for every name that Hawser answers to. */
enum { OPEN_MPI, MPICH, STANDARD, ABIS };
static const char *const abi_names[ABIS] = {"openmpi", "mpich", "standard"};
static char folder[PATH_MAX / 2];

/* What the loader has brought in. */
struct survey {
    int has_ours[ABIS];
    int has_unreplaceable;
    /* Our libraries that others have displaced, each after a colon. */
    char *missed;
};

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static int starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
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
    } else if (same_file(ours, library->dlpi_name)) {
        survey->has_ours[abi] = 1;
    } else {
        if (asprintf(&survey->missed, "%s:%s", earlier ? earlier : "", ours) < 0)
            abort();
        free(earlier);
    }
    return 0;
}

/* Has the daemon end the job with one message. See hawser_boot::wire for the ticket and the bytes. */
static _Noreturn void report_foreign_mpi(void) {
    static const char request[] = {1, 0, 0, 0, 1};
    const char *ticket = getenv("HAWSER_TICKET");
    struct sockaddr_un daemon = {.sun_family = AF_UNIX};
    size_t length = ticket ? strcspn(ticket, ":") : 0;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (length > 0 && length < sizeof daemon.sun_path) {
        memcpy(daemon.sun_path + 1, ticket, length);
        if (connect(fd, (struct sockaddr *)&daemon, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
            send(fd, request, sizeof request, MSG_NOSIGNAL) > 0)
            sleep(3);
    }
    fputs("hawser: this process loaded another MPI in place of Hawser, and would have run alone; "
          "rebuild it with Hawser's mpicc\n",
          stderr);
    _exit(1);
}

/* Open MPI's MPI_Init and MPI_Session_init call these, and ours come first. */
_Noreturn int ompi_mpi_init(void) { report_foreign_mpi(); }
_Noreturn int ompi_mpi_instance_init(void) { report_foreign_mpi(); }

/* AddressSanitizer otherwise refuses to start behind any preloaded library. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }

/* Starts this program again with `libraries` added to `*preloads`. Returns only on failure. */
static void restart(char **argv, char **envp, char **preloads, const char *libraries) {
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    /* Run as `ld.so PROGRAM`, our own file is the loader, and argv no longer says so. */
    if (length < 0 || getauxval(AT_BASE) == 0)
        return;
    program[length] = '\0';
    if (asprintf(preloads, "%s%s", *preloads, libraries) > 0)
        execve(program, argv, envp);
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

__attribute__((constructor)) static void replace_linked_mpi(int argc, char **argv, char **envp) {
    struct survey survey = {0};
    char **preloads = envp;
    (void)argc;
    while (*preloads && !starts_with(*preloads, "LD_PRELOAD="))
        preloads++;
    int may_restart = *preloads && !remove_replacements(*preloads);
    dl_iterate_phdr(survey_library, &survey);
    if (survey.missed && may_restart)
        restart(argv, envp, preloads, survey.missed);
    if (survey.missed || survey.has_unreplaceable)
        report_foreign_mpi();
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
        if (fnmatch(pattern, entry->d_name, 0) == 0) {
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
            load_locally(real_dlopen, abi_names[abi], "*.so.*");
            is_covered[abi] = 1;
        }
    free(survey.missed);
    return file;
}

void *dlopen(const char *file, int flags) {
    dlopen_function *real_dlopen = (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
    /* This must be a tail call: the loader takes the RUNPATH to search from the return address. */
    return real_dlopen(file && !(flags & RTLD_NOLOAD) ? redirect(real_dlopen, file) : file, flags);
}
