/* /sys/devices/system for a host of two sockets. The first half of the machine's CPUs are the first socket's. */
#include "command.h"

/* As a list, and as a mask in words of 32 bits. */
static void put_cpus(const char *folder, const char *list, const char *mask, int first, int end) {
    char *words = "";
    for (int word = MAX(end - 1, 0) / 32; word >= 0; word--) {
        uint32_t bits = 0;
        for (int cpu = MAX(first, word * 32); cpu < MIN(end, word * 32 + 32); cpu++) bits |= 1u << cpu % 32;
        words = text("%s%08x%s", words, bits, word ? "," : "");
    }
    put(folder, mask, "%s", words);
    put(folder, list, "%s", first == end ? "" : first + 1 == end ? text("%d", first) : text("%d-%d", first, end - 1));
}

void write_sockets(const char *system) {
    int cpus = sysconf(_SC_NPROCESSORS_CONF), bounds[] = {0, (cpus + 1) / 2, cpus};
    for (const char **name = (const char *[]){"online", "possible", NULL}; *name; name++) {
        put(system, text("cpu/%s", *name), "0-%d", cpus - 1);
        put(system, text("node/%s", *name), "0-1");
    }
    put(system, "cpu/present", "0-%d", cpus - 1);
    for (int socket = 0; socket < 2; socket++) {
        char *node = text("%s/node/node%d", system, socket);
        put_cpus(node, "cpulist", "cpumap", bounds[socket], bounds[socket + 1]);
        put(node, "distance", socket ? "21 10" : "10 21");
        put(node, "meminfo", "Node %d MemTotal: %ld kB", socket, sysconf(_SC_PHYS_PAGES) / 2 * (getpagesize() >> 10));
        for (int cpu = bounds[socket]; cpu < bounds[socket + 1]; cpu++) {
            char *folder = text("%s/cpu/cpu%d", system, cpu);
            make_link(text("../../node/node%d", socket), folder, text("node%d", socket));
            make_link(text("../../cpu/cpu%d", cpu), node, text("cpu%d", cpu));
            put(folder, "topology/physical_package_id", "%d", socket);
            put(folder, "topology/core_id", "%d", cpu - bounds[socket]);
            put_cpus(folder, "topology/thread_siblings_list", "topology/thread_siblings", cpu, cpu + 1);
            put_cpus(folder, "topology/core_siblings_list", "topology/core_siblings", bounds[socket], bounds[socket + 1]);
        }
    }
}
