/* Reads the command line. Outside a fabric it makes one, and serves it for as long as the command runs. */
#include "command.h"

#include <getopt.h>
#include <libgen.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const char USAGE[] =
    "usage: model-fabric [OPTION...] -- COMMAND...    runs it on node0 of a new fabric\n"
    "  --hosts N              2 unless given\n"
    "  --profile NAME         mlx4-ib, mlx5-ib (the default), mlx5-roce, irdma-roce, hfi1 or eight-rails\n"
    "  --rails N              fast ports on each host, in place of the profile's 2 or 8\n"
    "  --gigabits RATE        what each fast port carries, shared by its users; otherwise there is no limit\n"
    "  --firmware-us TIME     what each firmware command takes\n"
    "  --memlock KIB          the limit on pinned memory, even for root\n"
    "  --traffic-class N      the global class of mlx5's RoCE ports\n"
    "  --gpu-memory WAY       how it can be registered: peermem, dmabuf, both (the default) or none\n"
    "  --refuse-gpu BYTES     GPU allocations of this size cannot be registered\n"
    "  --old-kernel           as before Linux 5.12: ibv_fork_init hides registered pages from a child\n"
    "  --cover LIBRARY        replaces this libibverbs too, besides the system's\n"
    "       model-fabric --join PID COMMAND...        runs one of the commands below in that process's fabric\n"
    "Inside a fabric:\n"
    "       model-fabric on HOST COMMAND...\n"
    "       model-fabric counts\n"
    "       model-fabric down|remove|overrun|heal HOST PORT\n"
    "       model-fabric cut HOST PORT [tx|rx]\n"
    "PORT is like mlx5_0:1 or mlx5_0, the number of a rail, 'all' (every rail) or 'mgmt'.\n";

static const char *profile = "mlx5-ib", *other_library;
static pid_t child;

static _Noreturn void usage(void) {
    fputs(USAGE, stderr);
    exit(2);
}

static double number(double least, double most) {
    char *end;
    double value = strtod(optarg, &end);
    if (end == optarg || *end || !(value >= least && value <= most)) die("'%s' is not from %g to %g", optarg, least, most);
    return value;
}

static void read_options(int count, char **words, struct options *options) {
    static const struct option KNOWN[] = {
        {"hosts", 1, 0, 'n'}, {"profile", 1, 0, 'p'}, {"rails", 1, 0, 'r'}, {"gigabits", 1, 0, 'g'},
        {"firmware-us", 1, 0, 'f'}, {"memlock", 1, 0, 'm'}, {"traffic-class", 1, 0, 't'}, {"gpu-memory", 1, 0, 'w'},
        {"refuse-gpu", 1, 0, 'x'}, {"old-kernel", 0, 0, 'k'}, {"cover", 1, 0, 'c'}, {"help", 0, 0, 'h'}, {0},
    };
    const char *way = "both";
    *options = (struct options){.hosts = 2, .traffic_class = -1, .memlock_kib = -1};
    for (int option; (option = getopt_long(count, words, "+", KNOWN, NULL)) != -1;) switch (option) {
        case 'n': options->hosts = number(1, MOST_HOSTS); break;
        case 'p': profile = optarg; break;
        case 'r': options->rails = number(1, MOST_DEVICES - 1); break;
        case 'g': options->gigabits = number(1e-6, 1e6); break;
        case 'f': options->firmware_ns = number(0, 1e7) * MICROSECOND; break;
        case 'm': options->memlock_kib = number(0, 1e12); break;
        case 't': options->traffic_class = number(0, 255); break;
        case 'w': way = optarg; break;
        case 'x': options->refused_gpu_bytes = number(1, 1e15); break;
        case 'k': options->has_old_kernel = true; break;
        case 'c': other_library = realpath(optarg, NULL) ?: (die("%s: %m", optarg), NULL); break;
        case 'h': fputs(USAGE, stdout), exit(0);
        default: usage();
        }
    options->has_peer_memory = !strcmp(way, "both") || !strcmp(way, "peermem");
    options->has_dmabuf = !strcmp(way, "both") || !strcmp(way, "dmabuf");
    if (optind == count || !(options->has_peer_memory || options->has_dmabuf || !strcmp(way, "none"))) usage();
}

/* Nothing of the fabric is seen outside these namespaces, so nothing is left behind, however the command ends. */
static void enter_own_namespaces(void) {
    uid_t user = geteuid();
    gid_t group = getegid();
    if (unshare(CLONE_NEWNS | (user ? CLONE_NEWUSER : 0))) die("cannot make namespaces: %m");
    const char *maps[][2] = {{"setgroups", "deny"}, {"uid_map", text("0 %d 1", user)}, {"gid_map", text("0 %d 1", group)}};
    for (int i = 0; user && i < 3; i++) {
        FILE *file = fopen(text("/proc/self/%s", maps[i][0]), "we");
        if (!file || fputs(maps[i][1], file) < 0 || fclose(file)) die("cannot become root of a namespace: %m");
    }
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) || mount("model", "/run", "tmpfs", 0, "mode=755"))
        die("cannot mount /run: %m");
    make_folder(STATE);
}

/* What the terminal sends reaches the command by itself. */
static void pass_on(int signal, siginfo_t *sender, void *unused) {
    (void)unused;
    if (sender->si_code != SI_KERNEL) kill(child, signal);
}

static int serve(char **command) {
    static int listener;
    listener = listen_for_contexts();
    if ((child = fork()) < 0) die("cannot fork: %m");
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_on(fabric->hosts, command);
    }
    struct sigaction action = {.sa_sigaction = pass_on, .sa_flags = SA_SIGINFO | SA_RESTART};
    for (const int *signal = (int[]){SIGHUP, SIGINT, SIGTERM, 0}; *signal; signal++) sigaction(*signal, &action, NULL);
    pthread_t thread;
    if (pthread_create(&thread, NULL, keep_time, NULL) || pthread_create(&thread, NULL, reap_contexts, &listener))
        die("cannot start a thread");
    int status;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int start(int count, char **words) {
    struct options options;
    read_options(count, words, &options);
    char *build_folder = dirname(realpath("/proc/self/exe", NULL));
    enter_own_namespaces();
    create_fabric();
    fabric->options = options;
    build_hosts(profile);
    prepare_machine(build_folder, other_library);
    wire_networks();
    for (int index = 0; index < options.hosts; index++) prepare_host(&fabric->hosts[index]);
    return serve(words + optind);
}

int main(int count, char **words) {
    bool is_agent = !strcmp(program_invocation_short_name, strrchr(AGENT, '/') + 1);
    if (count < 2) usage();
    if (!is_agent && words[1][0] == '-') return start(count, words);
    if (!attach_fabric()) die("'%s' only works inside a fabric: see --help", words[1]);
    if (is_agent) log_in(words + 1);
    if (!strcmp(words[1], "on") && count > 3) run_on(find_host(words[2]), words + 3);
    if (!strcmp(words[1], "counts") && count == 2) print_counts();
    else if (!apply_fault(count - 1, words + 1)) usage();
    return 0;
}
