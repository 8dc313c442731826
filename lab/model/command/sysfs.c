/* A host's /sys: plain files for its adapters, GPUs and interfaces, and links to the machine's for the rest. */
#include "command.h"

#include <sys/stat.h>

static char *root_of(const struct host *host) { return text("%s/sys", host_folder(host->index)); }
static char *pci_folder(const struct device *device) { return text("%s/%s", root_of(device->host), device->pci_path); }
static char *device_folder(const struct device *device) { return text("%s/infiniband/%s", pci_folder(device), device->name); }
static char *port_folder(const struct port *port) { return text("%s/ports/%d", device_folder(port->device), port->number); }

static char *in_groups(const void *value, int bytes) {
    const uint8_t *at = value;
    char *groups = text("%02x%02x", at[0], at[1]);
    for (int i = 2; i < bytes; i += 2) groups = text("%s:%02x%02x", groups, at[i], at[i + 1]);
    return groups;
}

/* The function at `path`, and the bridges above it. */
static void write_pci(const char *root, const char *path, int numa_node, int class, int vendor, int part) {
    char *folder = text("%s/%s", root, path), *name = strrchr(folder, '/') + 1;
    if (!strncmp(name, "pci", 3)) return;
    put(folder, "class", "0x%06x", class);
    put(folder, "vendor", "0x%04x", vendor);
    put(folder, "device", "0x%04x", part);
    put(folder, "irq", "0");
    put(folder, "resource", "0x0 0x0 0x0");
    uint16_t config[128] = {vendor, part, [5] = class >> 8};
    FILE *file = fopen(text("%s/config", folder), "we");
    if (!file || !fwrite(config, sizeof config, 1, file) || fclose(file)) die("cannot write to %s: %m", folder);
    put(folder, "numa_node", "%d", fabric->sockets > 1 ? numa_node : -1);
    for (const char **which = (const char *[]){"current", "max", NULL}; *which; which++) {
        put(folder, text("%s_link_width", *which), "16");
        put(folder, text("%s_link_speed", *which), "%s GT/s PCIe", fabric->fastest_gigabits > 200 ? "32.0" : "16.0");
    }
    make_link("/sys/bus/pci", folder, "subsystem");
    make_link(text("../../../%s", path), text("%s/bus/pci/devices", root), name);
    write_pci(root, strndup(path, strrchr(path, '/') - path), numa_node, 0x060400, 0x1000, 0xc030);
}

/* Thousands of entries are alike, so they share a file. */
static void fill_table(const char *folder, int first, int length, const char *unused) {
    if (first < length) put(folder, text("%d", first), "%s", unused);
    for (int index = first + 1; index < length; index++)
        if (link(text("%s/%d", folder, first), text("%s/%d", folder, index))) die("cannot fill %s: %m", folder);
}

void write_port_state(const struct port *port) {
    put(port_folder(port), "state", port->is_down ? "1: DOWN" : "4: ACTIVE");
    put(port_folder(port), "phys_state", !port->is_down ? "5: LinkUp" : is_roce(port) ? "3: Disabled" : "2: Polling");
}

static void write_port(const struct port *port) {
    const struct ibv_port_attr *attributes = &port->attributes;
    const char *folder = port_folder(port), *speeds[] = {"FDR", "EDR", "HDR", "NDR"};
    write_port_state(port);
    put(folder, "link_layer", is_roce(port) ? "Ethernet" : "InfiniBand");
    put(folder, "rate", "%d Gb/sec (%dX %s)", port->gigabits, attributes->active_width == 1 ? 1 : 4,
        speeds[__builtin_ctz(attributes->active_speed / 16)]);
    put(folder, "lid", "0x%x", attributes->lid);
    put(folder, "sm_lid", "0x%x", attributes->sm_lid);
    put(folder, "lid_mask_count", "0");
    put(folder, "cap_mask", "0x%08x", attributes->port_cap_flags);
    put(folder, "pkeys/0", "0x%04x", DEFAULT_PKEY);
    fill_table(text("%s/pkeys", folder), 1, attributes->pkey_tbl_len, "0x0000");
    for (int index = 0; index < port->gid_count; index++) {
        bool is_second = port->gids[index].gid_type == IBV_GID_TYPE_ROCE_V2;
        put(folder, text("gids/%d", index), "%s", in_groups(&port->gids[index].gid, 16));
        put(folder, text("gid_attrs/types/%d", index), is_second ? "RoCE v2" : "IB/RoCE v1");
        if (is_roce(port)) put(folder, text("gid_attrs/ndevs/%d", index), "%s", port->interface);
    }
    fill_table(text("%s/gids", folder), port->gid_count, attributes->gid_tbl_len, in_groups(&(union ibv_gid){0}, 16));
    if (is_roce(port) && port->device->driver.kind == MLX5) {
        int class = fabric->options.traffic_class;
        put(device_folder(port->device), text("tc/%d/traffic_class", port->number), "%s",
            class < 0 ? "" : text("Global tclass=%d", class));
    }
}

static void set_link(bool is_present, const char *target, const char *folder, const char *name) {
    if (is_present) make_link(target, folder, name);
    else unlink(text("%s/%s", folder, name));
}

void list_device(const struct device *device, bool is_present) {
    char *root = root_of(device->host), *verbs = text("uverbs%d", device->index), *path = text("../../%s", device->pci_path);
    set_link(is_present, text("%s/infiniband/%s", path, device->name), text("%s/class/infiniband", root), device->name);
    set_link(is_present, text("%s/infiniband_verbs/%s", path, verbs), text("%s/class/infiniband_verbs", root), verbs);
    /* Programs only check that it is a character device which they may open. */
    set_link(is_present, "/dev/null", text("%s/dev/infiniband", host_folder(device->host->index)), verbs);
}

static void write_device(const struct device *device) {
    const struct driver *driver = &device->driver;
    char *root = root_of(device->host), *folder = device_folder(device);
    int class = is_roce(device->ports) ? 0x020000 : driver->kind == HFI1 ? 0x020800 : 0x020700;
    write_pci(root, device->pci_path, device->numa_node, class, driver->pci_vendor, driver->limits.vendor_part_id);
    make_folder(text("%s/bus/pci/drivers/%s", root, driver->module));
    make_link(text("/sys/bus/pci/drivers/%s", driver->module), pci_folder(device), "driver");
    put(folder, "node_type", "1: CA");
    put(folder, "node_guid", "%s", in_groups(&driver->limits.node_guid, 8));
    put(folder, "sys_image_guid", "%s", in_groups(&driver->limits.sys_image_guid, 8));
    put(folder, "node_desc", "node%d %s", device->host->index, device->name);
    put(folder, "fw_ver", "%s", driver->limits.fw_ver);
    put(folder, "board_id", "%s", driver->board);
    make_link("../..", folder, "device");
    char *verbs = text("%s/infiniband_verbs/uverbs%d", pci_folder(device), device->index);
    put(verbs, "ibdev", "%s", device->name);
    make_link("../..", verbs, "device");
    for (int i = 0; i < device->port_count; i++) write_port(&device->ports[i]);
    list_device(device, true);
}

static void write_gpu(const struct device *beside) {
    int bus = beside->index * 16;
    char *upstream = strndup(beside->pci_path, strlen(beside->pci_path) - 2 * strlen("/0000:00:00.0"));
    char *path = text("%s/0000:%02x:01.0/0000:%02x:00.0", upstream, bus + 2, bus + 4);
    write_pci(root_of(beside->host), path, beside->numa_node, 0x030200, 0x10de, 0x2330);
}

/* An interface has the kernel's own files, but for its speed and its adapter. */
static void write_interface(const struct host *host, const char *name) {
    char *root = root_of(host), *path = text("devices/virtual/net/%s", name);
    int gigabits = 1;
    for (int i = 0; i < host->device_count; i++) {
        const struct device *device = host->devices[i];
        if (strcmp(device->ports->interface, name)) continue;
        path = text("%s/net/%s", device->pci_path, name);
        gigabits = device->ports->gigabits;
        make_link("../..", text("%s/%s", root, path), "device");
    }
    if (strcmp(name, "lo")) put(text("%s/%s", root, path), "speed", "%d", gigabits * 1000);
    link_entries(text("%s/kernel/class/net/%s", host_folder(host->index), name), text("%s/%s", root, path));
    make_link(text("../../%s", path), text("%s/class/net", root), name);
}

void write_sysfs(struct host *host) {
    char *root = root_of(host);
    put(root, strrchr(HOST_FILE, '/') + 1, "%d", host->index);
    put(root, "class/infiniband_verbs/abi_version", "6");
    for (int i = 0; i < host->device_count; i++) write_device(host->devices[i]);
    for (int gpu = 0; gpu < fabric->gpus; gpu++) write_gpu(host->devices[1 + gpu]);
    write_interface(host, "lo");
    for (int network = 0; network < fabric->networks; network++) write_interface(host, interface_name(network));
    if (fabric->sockets > 1) write_sockets(text("%s/devices/system", root));
    else make_link(STATE "/real-sys/devices/system", root, "devices/system");
    make_folder(text("%s/module", root));
    if (fabric->gpus && fabric->options.has_peer_memory) put(root, "module/nvidia_peermem/version", "550.54.15");
    link_entries(STATE "/real-sys", root);
}
