/* The Ethernet side: a network namespace for each host, and one with the bridges. No route leads out. */
#include "command.h"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/wait.h>

char *interface_name(int network) { return network == MANAGEMENT ? "mgmt" : text("rail%d", network - 1); }

static char *namespace_file(int host) { return host == SWITCH ? STATE "/switch" : text("%s/net", host_folder(host)); }

void enter_network(int host) {
    int file = open(namespace_file(host), O_RDONLY | O_CLOEXEC);
    if (file < 0 || setns(file, CLONE_NEWNET)) die("cannot enter %s: %m", namespace_file(host));
    close(file);
}

/* Runs commands of `ip`, one a line. The process stays in that namespace. */
void ip(int host, const char *commands) {
    enter_network(host);
    FILE *input = popen("PATH=$PATH:/usr/sbin:/sbin ip -batch -", "w");
    if (!input || fputs(commands, input) < 0 || pclose(input)) die("ip failed with these commands:\n%s", commands);
}

static void add_namespace(int host) {
    if (unshare(CLONE_NEWNET)) die("cannot make a network namespace: %m");
    put("", namespace_file(host), "%s", "");
    bind_mount("/proc/self/ns/net", namespace_file(host));
    if (host == SWITCH) return;
    /* A sysfs shows the interfaces of the namespace that mounted it. */
    char *kernel = text("%s/kernel", host_folder(host));
    make_folder(kernel);
    if (mount("sysfs", kernel, "sysfs", 0, NULL)) die("cannot mount sysfs: %m");
}

/* The kernel reports a carrier up to a second late. */
static void wait_for_carrier(int host, int network) {
    struct ifreq request = {0};
    strcpy(request.ifr_name, interface_name(network));
    enter_network(host);
    int probe = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    for (uint64_t deadline = now() + 10ull * SECOND;; sleep_until(now() + 5 * MILLISECOND)) {
        if (ioctl(probe, SIOCGIFFLAGS, &request) == 0 && request.ifr_flags & IFF_RUNNING) break;
        if (now() > deadline) die("%s of node%d stays down", request.ifr_name, host);
    }
    close(probe);
}

void wire_networks(void) {
    int hosts = fabric->options.hosts;
    for (int host = SWITCH; host < hosts; host++) add_namespace(host);
    char *commands = "";
    for (int network = 0; network < fabric->networks; network++) {
        char *name = interface_name(network);
        int mtu = network == MANAGEMENT ? 1500 : 4200;
        commands = text("%slink add %s up type bridge\n", commands, name);
        for (int host = 0; host < hosts; host++)
            commands = text("%slink add %s-%d mtu %d up master %s type veth peer name %s mtu %d "
                            "address 52:54:00:77:%02x:%02x netns %s\n",
                            commands, name, host, mtu, name, name, mtu, network, host, namespace_file(host));
    }
    ip(SWITCH, commands);
    for (int host = 0; host < hosts; host++) {
        commands = "link set lo up\n";
        for (int network = 0; network < fabric->networks; network++)
            commands = text("%saddress add 10.77.%d.%d/24 dev %s\nlink set %s up\n", commands, network, 10 + host,
                            interface_name(network), interface_name(network));
        ip(host, commands);
    }
    for (int host = 0; host < hosts; host++)
        for (int network = 0; network < fabric->networks; network++) wait_for_carrier(host, network);
    enter_network(SWITCH);
}
