/* Another MPI that stays in a process. It may run where it finds the rest of its job, or where there is no rest.
 * Otherwise each task would be a job of one rank, and the process is stopped. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "guard.h"

/* hawser_boot has these, and the ticket's form and the request's bytes. */
#define REFUSED_PML "replaced_by_hawser."
#define OWN_PMI_VARIABLE "PMI_HAWSER"

static int has_other_pmi(void) {
    char offer[64];
    const char *fd = variable("PMI_FD"), *own = variable(OWN_PMI_VARIABLE);
    snprintf(offer, sizeof offer, "%s %s %s", fd ?: "", variable("PMI_RANK") ?: "", variable("PMI_SIZE") ?: "");
    return variable("PMI_PORT") || (fd && (!own || strcmp(own, offer) != 0));
}

static int is_under_open_mpis_launcher(void) { return variable("PMIX_RANK") || variable("OMPI_MCA_orte_hnp_uri"); }

/* Our daemon removes other launchers' variables, so a launcher that has left some is the nearer. */
int is_under_other_launcher(void) { return has_other_pmi() || is_under_open_mpis_launcher(); }

/* Gives OMPI_MCA_pml back its user's value. */
void let_open_mpi_start(void) {
    char *value = variable("OMPI_MCA_pml");
    if (!value || !starts_with(value, REFUSED_PML))
        return;
    memmove(value, value + strlen(REFUSED_PML), strlen(value) - strlen(REFUSED_PML) + 1);
    if (!*value || strcmp(value, "several") == 0)
        remove_variable("OMPI_MCA_pml");
}

static int is_task_of_many(void) {
    static const char *const sizes[] = {"SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (atoi(variable(sizes[i]) ?: "1") > 1)
            return 1;
    return 0;
}

/* The daemon answers if the process may go on. If not, it ends the job with one message. */
static int daemon_allows(const char *ticket) {
    static const char request[] = {1, 0, 0, 0, 1};
    struct sockaddr_un daemon = {.sun_family = AF_UNIX};
    size_t length = strcspn(ticket, ":");
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), allows = 0;
    char reply;
    if (length > 0 && length < sizeof daemon.sun_path) {
        memcpy(daemon.sun_path + 1, ticket, length);
        if (connect(fd, (struct sockaddr *)&daemon, offsetof(struct sockaddr_un, sun_path) + 1 + length) == 0 &&
            send(fd, request, sizeof request, MSG_NOSIGNAL) > 0 &&
            !(allows = TEMP_FAILURE_RETRY(recv(fd, &reply, 1, 0)) > 0))
            sleep(3);
    }
    close(fd);
    return allows;
}

static _Noreturn void stop(const char *trouble) {
    dprintf(STDERR_FILENO, "hawser: this process loaded another MPI %s; rebuild it with Hawser's mpicc, "
            "or start it with that MPI's own launcher and HAWSER_SWAP=0\n", trouble);
    _exit(1);
}

static void stop_if_alone_by_mistake(void) {
    const char *ticket = variable("HAWSER_TICKET");
    if (ticket ? !daemon_allows(ticket) : is_task_of_many())
        stop("in place of Hawser, and would have run alone");
}

void judge_other_mpi(int is_mixed_with_ours) {
    if (is_mixed_with_ours)
        stop("beside Hawser");
    /* Open MPI is checked later, in its MPI_Init, and MPICH and its kin join any job that offers PMI. */
    int is_mpich = dlsym(RTLD_DEFAULT, "MPIR_Dup_fn") != NULL;
    if (dlsym(RTLD_NEXT, "ompi_mpi_init") || (is_mpich ? variable("PMI_FD") || has_other_pmi() : is_under_other_launcher()))
        return;
    stop_if_alone_by_mistake();
}

/* Every version of the functions below takes at most six words. */
typedef int start_function(long, long, long, long, long, long);

static start_function *hidden_by_ours(const char *name, void *caller) {
    void *start = dlsym(RTLD_NEXT, name);
    /* The caller's libraries need not be in the global scope. */
    Dl_info file;
    void *library = !start && dladdr(caller, &file) ? dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library)
        start = dlsym(library, name);
    if (!start || start == dlsym(RTLD_DEFAULT, name))
        stop("whose start the guard cannot find");
    return (start_function *)start;
}

static start_function *admit_open_mpi(const char *name, void *caller) {
    if (!is_left_alone && !is_under_open_mpis_launcher())
        stop_if_alone_by_mistake();
    let_open_mpi_start();
    return hidden_by_ours(name, caller);
}

/* Open MPI's MPI_Init and MPI_Session_init call these, and ours come first. */
int ompi_mpi_init(long a, long b, long c, long d, long e, long f) {
    return admit_open_mpi(__func__, __builtin_return_address(0))(a, b, c, d, e, f);
}

int ompi_mpi_instance_init(long a, long b, long c, long d, long e, long f) {
    return admit_open_mpi(__func__, __builtin_return_address(0))(a, b, c, d, e, f);
}

/* A static MPICH exports nothing, but has the text that MPI_Get_library_version gives. */
static int is_mpich_around(struct dl_phdr_info *file, size_t size, void *address) {
    static const char mark[] = "MPICH Version:";
    const ElfW(Phdr) *first = file->dlpi_phdr, *end = first + file->dlpi_phnum;
    int is_around = 0, has_mark = 0;
    (void)size;
    for (const ElfW(Phdr) *part = first; part < end; part++)
        is_around |= part->p_type == PT_LOAD && (ElfW(Addr))address - file->dlpi_addr - part->p_vaddr < part->p_memsz;
    for (const ElfW(Phdr) *part = first; is_around && part < end; part++)
        if (part->p_type == PT_LOAD && (part->p_flags & (PF_R | PF_W)) == PF_R)
            has_mark |= !!memmem((void *)(file->dlpi_addr + part->p_vaddr), part->p_filesz, mark, strlen(mark));
    return has_mark;
}

/* An MPICH that was built for PMIx does not look at PMI_FD. */
int PMIx_Init(long a, long b, long c, long d, long e, long f) {
    void *caller = __builtin_return_address(0);
    if (!is_left_alone && !variable("PMIX_RANK") && dl_iterate_phdr(is_mpich_around, caller))
        stop_if_alone_by_mistake();
    return hidden_by_ours(__func__, caller)(a, b, c, d, e, f);
}
