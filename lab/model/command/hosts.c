/* What makes a host: its name, network, /sys and /dev. All else is the machine's. */
#include "command.h"

#include <linux/capability.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

char *host_folder(int host) { return text(STATE "/node%d", host); }

static void keep(const char *path, const char *name, bool is_folder) {
    char *kept = text(STATE "/%s", name);
    if (is_folder) make_folder(kept);
    else put(STATE, name, "%s", "");
    bind_mount(path, kept);
}

/* In the fabric's own mount namespace. Covering the real library needs no variable, which a login would lose. */
void prepare_machine(const char *build_folder, const char *other_library) {
    keep("/sys", "real-sys", true);
    keep("/dev", "real-dev", true);
    keep(REAL_LIBRARY, "real-libibverbs", false);
    keep(text("%s/model-fabric", build_folder), "bin/model-fabric", false);
    make_link("model-fabric", STATE "/bin", strrchr(AGENT, '/') + 1);
    bind_mount(text("%s/covers" REAL_LIBRARY, build_folder), REAL_LIBRARY);
    if (other_library) bind_mount(text("%s/covers%s", build_folder, other_library), other_library);
    char *names = "127.0.0.1 localhost";
    for (int host = 0; host < fabric->options.hosts; host++) names = text("%s\n10.77.0.%d node%d", names, 10 + host, host);
    put(STATE, "hosts", "%s", names);
    bind_mount(STATE "/hosts", "/etc/hosts");
}

void prepare_host(struct host *host) {
    char *folder = host_folder(host->index);
    write_sysfs(host);
    make_folder(text("%s/dev/shm", folder));
    chmod(text("%s/dev/shm", folder), 01777);
    link_entries(STATE "/real-dev", text("%s/dev", folder));
    /* UCX and others tell hosts apart by this. */
    put(folder, "boot_id", "6d6f6465-6c00-4000-8000-%012x", host->index + 1);
}

struct host *find_host(const char *name) {
    for (int index = 0; index < fabric->options.hosts; index++)
        if (!strcmp(name, text("node%d", index))) return &fabric->hosts[index];
    die("there is no host '%s'", name);
}

/* Root ignores the limit, unless it lacks the capability. */
static void limit_memlock(long kib) {
    struct rlimit limit = {kib << 10, kib << 10};
    if (setrlimit(RLIMIT_MEMLOCK, &limit) || prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK)) die("cannot set memlock to %ld KiB: %m", kib);
}

void run_on(struct host *host, char **command) {
    char *folder = host_folder(host->index), *name = text("node%d", host->index);
    enter_network(host->index);
    if (unshare(CLONE_NEWNS | CLONE_NEWUTS) || sethostname(name, strlen(name))) die("cannot enter %s: %m", name);
    bind_mount(text("%s/sys", folder), "/sys");
    bind_mount(text("%s/dev", folder), "/dev");
    bind_mount(text("%s/boot_id", folder), "/proc/sys/kernel/random/boot_id");
    if (fabric->options.memlock_kib >= 0) limit_memlock(fabric->options.memlock_kib);
    const char *path = getenv("PATH") ?: "/usr/bin:/bin";
    if (!strstr(path, STATE "/bin:")) setenv("PATH", text(STATE "/bin:%s", path), true);
    setenv("HAWSER_AGENT", AGENT, true);
    execvp(command[0], command);
    fprintf(stderr, "model-fabric: cannot run %s: %m\n", command[0]);
    _exit(127);
}

/* As ssh does, it joins the words after the host into one command, for a shell with a bare environment. */
void log_in(char **arguments) {
    while (*arguments && **arguments == '-') arguments++;
    if (!*arguments) die("the agent needs a host and a command");
    struct host *host = find_host(*arguments++);
    char *line = "";
    while (*arguments) line = text("%s %s", line, *arguments++);
    /* The tests find their processes by the mark. */
    char *home = getenv("HOME") ?: "/", *mark = getenv("TEST_JOB_MARK");
    clearenv();
    setenv("HOME", home, true);
    setenv("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", true);
    if (mark) setenv("TEST_JOB_MARK", mark, true);
    if (chdir(home) && chdir("/")) die("cannot leave the working folder: %m");
    run_on(host, (char *[]){"sh", "-c", line, NULL});
}
