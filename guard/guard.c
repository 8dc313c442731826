/* The guard, which mpirun preloads into every process of a job.
 *
 * LD_LIBRARY_PATH puts most binaries on Hawser. The guard catches the rest: an RPATH, a script that resets
 * the path, a dlopen. Where it cannot, it has the job ended. A process without MPI must not notice it. */

#define _GNU_SOURCE
#include <dlfcn.h>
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

/* The libraries that Hawser stands in for. */
static struct replacement {
    const char *soname;
    const char *link_name;
    const char *folder; /* beside the guard */
    char path[PATH_MAX];
} replacements[] = {
    {"libmpi.so.40", "libmpi.so", "openmpi", ""},
    {"libmpi_abi.so.1", "libmpi_abi.so", "standard", ""},
};
enum { OPEN_MPI = 0, REPLACEMENTS = sizeof replacements / sizeof *replacements };
/* The library that the Open MPI stub depends on. */
static char behind_stub[PATH_MAX];

/* What the loader has brought in. */
struct survey {
    int has_ours;
    int has_unreplaceable;
    const struct replacement *missed;
};

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static int starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Another library's constructor can call dlopen before ours has run, so this is done on demand. */
static void locate_replacements(void) {
    Dl_info guard;
    if (*behind_stub || !dladdr(replacements, &guard))
        return;
    int folder_length = (int)(file_name(guard.dli_fname) - guard.dli_fname);
    for (struct replacement *each = replacements; each < replacements + REPLACEMENTS; each++)
        snprintf(each->path, sizeof each->path, "%.*s%s/%s", folder_length, guard.dli_fname, each->folder,
                 each->soname);
    snprintf(behind_stub, sizeof behind_stub, "%.*slibhawser-openmpi.so", folder_length, guard.dli_fname);
}

static const struct replacement *replacement_for(const char *path) {
    const char *name = file_name(path);
    for (const struct replacement *each = replacements; each < replacements + REPLACEMENTS; each++)
        if (starts_with(name, each->soname) || strcmp(name, each->link_name) == 0) {
            locate_replacements();
            return each;
        }
    return NULL;
}

static int same_file(const char *one, const char *other) {
    struct stat a, b;
    return stat(one, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

static int survey_library(struct dl_phdr_info *library, size_t size, void *result) {
    struct survey *survey = result;
    const struct replacement *replacement = replacement_for(library->dlpi_name);
    const char *name = file_name(library->dlpi_name);
    (void)size;
    if (replacement && same_file(replacement->path, library->dlpi_name))
        survey->has_ours = 1;
    else if (replacement)
        survey->missed = replacement;
    else if (starts_with(name, "libmpi.so.") || starts_with(name, "libmpich.so."))
        survey->has_unreplaceable = 1;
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

/* Starts this program again with `library` added to `*preloads`. Returns only on failure. */
static void restart(char **argv, char **envp, char **preloads, const char *library) {
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);
    /* Run as `ld.so PROGRAM`, our own file is the loader, and argv no longer says so. */
    if (length < 0 || getauxval(AT_BASE) == 0)
        return;
    program[length] = '\0';
    if (asprintf(preloads, "%s:%s", *preloads, library) > 0)
        execve(program, argv, envp);
}

/* Undoes what `restart` added, which a child on another ABI must not inherit. Says whether it was there. */
static int remove_replacement(char *preloads) {
    char *last = strrchr(preloads, ':');
    const struct replacement *replacement = last ? replacement_for(last + 1) : NULL;
    if (!replacement || strcmp(last + 1, replacement->path) != 0)
        return 0;
    *last = '\0';
    return 1;
}

__attribute__((constructor)) static void replace_linked_mpi(int argc, char **argv, char **envp) {
    struct survey survey = {0};
    char **preloads = envp;
    (void)argc;
    while (*preloads && !starts_with(*preloads, "LD_PRELOAD="))
        preloads++;
    int may_restart = *preloads && !remove_replacement(*preloads);
    dl_iterate_phdr(survey_library, &survey);
    if (survey.missed && may_restart)
        restart(argv, envp, preloads, survey.missed->path);
    if (survey.missed || survey.has_unreplaceable)
        report_foreign_mpi();
}

typedef void *dlopen_function(const char *, int);

/* Kept apart so that no local of dlopen has its address taken, which would forbid the tail call. */
__attribute__((noinline)) static const char *redirect(dlopen_function *real_dlopen, const char *file) {
    const struct replacement *replacement = replacement_for(file);
    struct survey survey = {0};
    if (replacement)
        return replacement->path;
    /* The file may depend on Open MPI through an RPATH of its own, as Python extensions do. A library of
     * that soname that is already loaded wins over any path, and a local one shadows nobody's symbols. */
    dl_iterate_phdr(survey_library, &survey);
    if (!survey.has_ours && !survey.missed) {
        locate_replacements();
        /* Spares the loader the stub's $ORIGIN, whose expansion draws a false report from valgrind. */
        real_dlopen(behind_stub, RTLD_LAZY | RTLD_LOCAL);
        real_dlopen(replacements[OPEN_MPI].path, RTLD_LAZY | RTLD_LOCAL);
    }
    return file;
}

void *dlopen(const char *file, int flags) {
    dlopen_function *real_dlopen = (dlopen_function *)dlsym(RTLD_NEXT, "dlopen");
    /* This must be a tail call: the loader takes the RUNPATH to search from the return address. */
    return real_dlopen(file && !(flags & RTLD_NOLOAD) ? redirect(real_dlopen, file) : file, flags);
}
