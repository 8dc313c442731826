/* The kinds of host: their adapters, and how these are cabled. Limits are those that such adapters report. */
#include "command.h"

#include <endian.h>

#define COMMON_LIMITS \
    .max_mr_size = UINT64_MAX, .page_size_cap = ~0xfffull, .max_ah = INT32_MAX, .local_ca_ack_delay = 16, \
    .device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN

static const struct driver CONNECTX_3 = {MLX4, "mlx4_core", "MT_1090120019", 0x15b3, {
    COMMON_LIMITS, .fw_ver = "2.42.5000", .vendor_id = 0x02c9, .vendor_part_id = 4099, .max_qp = 131000,
    .max_qp_wr = 16351, .max_sge = 32, .max_sge_rd = 30, .max_cq = 65408, .max_cqe = 4194303, .max_mr = 524032,
    .max_pd = 32764, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 128, .atomic_cap = IBV_ATOMIC_HCA,
    .max_srq = 65472, .max_srq_wr = 16383, .max_srq_sge = 31, .max_pkeys = 128}};
static const struct driver CONNECTX_6 = {MLX5, "mlx5_core", "MT_0000000225", 0x15b3, {
    COMMON_LIMITS, .fw_ver = "20.39.1002", .vendor_id = 0x02c9, .vendor_part_id = 4123, .max_qp = 131072,
    .max_qp_wr = 32768, .max_sge = 30, .max_sge_rd = 30, .max_cq = 16777216, .max_cqe = 4194303, .max_mr = 16777216,
    .max_pd = 8388608, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .atomic_cap = IBV_ATOMIC_HCA,
    .max_srq = 8388608, .max_srq_wr = 32767, .max_srq_sge = 31, .max_pkeys = 128}};
static const struct driver E810 = {IRDMA, "ice", "", 0x8086, {
    COMMON_LIMITS, .fw_ver = "1.71", .vendor_id = 0x8086, .vendor_part_id = 0x1592, .max_qp = 131068,
    .max_qp_wr = 4063, .max_sge = 13, .max_sge_rd = 13, .max_cq = 262141, .max_cqe = 1048574, .max_mr = 4194302,
    .max_pd = 262141, .max_qp_rd_atom = 127, .max_qp_init_rd_atom = 255, .max_pkeys = 1}};
static const struct driver OMNI_PATH = {HFI1, "hfi1", "Omni-Path HFI", 0x8086, {
    COMMON_LIMITS, .fw_ver = "1.27.0", .vendor_id = 0x1175, .vendor_part_id = 0x24f0, .max_qp = 16384,
    .max_qp_wr = 16383, .max_sge = MOST_SGES, .max_sge_rd = MOST_SGES, .max_cq = 131071, .max_cqe = 196607,
    .max_mr = 65536, .max_pd = 65535, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 255, .atomic_cap = IBV_ATOMIC_GLOB,
    .max_srq = 1024, .max_srq_wr = 131071, .max_srq_sge = MOST_SGES, .max_pkeys = 16}};

static const struct profile {
    const char *name, *prefix;
    const struct driver *driver;
    int gigabits, ports_per_device;
    bool is_roce, has_gpus;
} PROFILES[] = {
    {"mlx4-ib", "mlx4_", &CONNECTX_3, 56, 2, false, false},
    {"mlx5-ib", "mlx5_", &CONNECTX_6, 200, 1, false, false},
    {"mlx5-roce", "mlx5_", &CONNECTX_6, 100, 1, true, false},
    {"irdma-roce", "irdma", &E810, 100, 1, true, false},
    {"hfi1", "hfi1_", &OMNI_PATH, 100, 1, false, false},
    {"eight-rails", "mlx5_", &CONNECTX_6, 400, 1, false, true},
};

/* Each adapter is below a PCIe switch of its own, which on a GPU host it shares with a GPU. */
static struct device *add_device(struct host *host, const struct profile *profile, int slot, int numa_node) {
    struct device *device = host->devices[host->device_count] = allocate_zeroed(sizeof *device);
    device->host = host, device->index = host->device_count++, device->numa_node = numa_node;
    device->driver = *profile->driver;
    sprintf(device->name, "%s%d", profile->prefix, device->index);
    int bus = slot * 16;
    sprintf(device->pci_path, "devices/pci0000:%02x/0000:%02x:01.0/0000:%02x:00.0/0000:%02x:00.0/0000:%02x:00.0", bus,
            bus, bus + 1, bus + 2, bus + 3);
    struct ibv_device_attr *limits = &device->driver.limits;
    limits->node_guid = limits->sys_image_guid = htobe64(0x0002c90300000000 | host->index << 16 | device->index << 8);
    limits->max_res_rd_atom = limits->max_qp * limits->max_qp_rd_atom;
    init_tables(device);
    return device;
}

static struct port *add_port(struct device *device, int network, int gigabits) {
    struct port *port = &device->ports[device->port_count++];
    port->device = device, port->network = network, port->gigabits = gigabits;
    port->number = device->driver.limits.phys_port_cnt = device->port_count;
    /* The codes of 1X and 4X, and of FDR, EDR, HDR and NDR. */
    uint8_t width = gigabits == 25 ? 1 : 2, speed = gigabits == 56 ? 16 : gigabits <= 100 ? 32 : gigabits == 200 ? 64 : 128;
    port->attributes = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE, .phys_state = 5, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096,
        .max_msg_sz = 1 << 30, .active_width = width, .active_speed = speed, .max_vl_num = 4,
    };
    return port;
}

static void make_infiniband(struct port *port, uint16_t lid) {
    struct ibv_port_attr *attributes = &port->attributes;
    const struct driver *driver = &port->device->driver;
    attributes->link_layer = IBV_LINK_LAYER_INFINIBAND, attributes->lid = lid, attributes->sm_lid = 1;
    attributes->gid_tbl_len = driver->kind == MLX4 ? 128 : driver->kind == MLX5 ? 8 : 5;
    attributes->pkey_tbl_len = driver->limits.max_pkeys, attributes->subnet_timeout = 18;
    port->gids[port->gid_count++].gid.global = (typeof(port->gids->gid.global)){
        htobe64(0xfe80ull << 48), driver->limits.node_guid | htobe64(port->number)};
}

/* The GIDs are those of the interface's link-local and IPv4 addresses, on mlx5 for both versions of RoCE. */
static void make_roce(struct port *port) {
    uint8_t host = port->device->host->index, network = port->network;
    bool is_mlx5 = port->device->driver.kind == MLX5;
    union ibv_gid addresses[] = {
        {.raw = {0xfe, 0x80, [8] = 0x50, 0x54, 0, 0xff, 0xfe, 0x77, network, host}},
        {.raw = {[10] = 0xff, 0xff, 10, 77, network, 10 + host}},
    };
    for (int i = 0; i < 2; i++)
        for (uint32_t type = is_mlx5 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2; type <= IBV_GID_TYPE_ROCE_V2; type++)
            port->gids[port->gid_count++] = (struct ibv_gid_entry){.gid = addresses[i], .gid_type = type};
    strcpy(port->interface, interface_name(network));
    port->attributes.link_layer = IBV_LINK_LAYER_ETHERNET, port->attributes.port_cap_flags = IBV_PORT_IP_BASED_GIDS;
    port->attributes.gid_tbl_len = is_mlx5 ? 255 : 32, port->attributes.pkey_tbl_len = 1;
    if (network == MANAGEMENT) port->attributes.active_mtu = IBV_MTU_1024;
}

static void build_host(struct host *host, const struct profile *profile) {
    int rails = fabric->options.rails;
    if (profile->has_gpus) make_roce(add_port(add_device(host, profile, 9, 0), MANAGEMENT, 25));
    struct device *device = NULL;
    for (int rail = 0; rail < rails; rail++) {
        if (rail % profile->ports_per_device == 0)
            device = add_device(host, profile, 1 + rail, rail * fabric->sockets / rails);
        bool is_isolated = profile->is_roce || profile->has_gpus;
        struct port *port = add_port(device, is_isolated ? 1 + rail : 1, profile->gigabits);
        if (profile->is_roce) make_roce(port);
        else make_infiniband(port, 2 + (is_isolated ? host->index : host->index * rails + rail));
    }
}

void build_hosts(const char *name) {
    const struct profile *profile = PROFILES, *end = PROFILES + sizeof PROFILES / sizeof *PROFILES;
    while (profile < end && strcmp(profile->name, name)) profile++;
    if (profile == end) die("there is no profile '%s': see --help", name);
    if (!fabric->options.rails) fabric->options.rails = profile->has_gpus ? 8 : 2;
    fabric->sockets = profile->has_gpus ? 2 : 1;
    fabric->gpus = profile->has_gpus ? fabric->options.rails : 0;
    fabric->networks = 1 + (profile->is_roce ? fabric->options.rails : 0);
    fabric->fastest_gigabits = profile->gigabits;
    for (int index = 0; index < fabric->options.hosts; index++) {
        fabric->hosts[index].index = index;
        build_host(&fabric->hosts[index], profile);
    }
}
