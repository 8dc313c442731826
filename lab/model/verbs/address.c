/* GIDs, address vectors and address handles. */
#include "library.h"

#include <net/if.h>

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t number, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t entry_bytes) {
    struct port *port = find_port(context, number);
    if (!port || index >= (uint32_t)port->attributes.gid_tbl_len || flags || entry_bytes < sizeof *entry) return EINVAL;
    if (run_commands(context, 0)) return EIO;
    if (index >= (uint32_t)port->gid_count) return ENODATA;
    *entry = port->gids[index];
    entry->gid_index = index, entry->port_num = number;
    entry->ndev_ifindex = is_roce(port) ? if_nametoindex(port->interface) : 0;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags,
                             size_t entry_bytes) {
    size_t count = 0;
    for (struct port *port = find_port(context, 1); port; port = find_port(context, port->number + 1))
        for (int index = 0; index < port->gid_count; index++) {
            if (count == room) return -EINVAL;
            void *entry = (char *)entries + count++ * entry_bytes;
            int error = _ibv_query_gid_ex(context, port->number, index, entry, flags, entry_bytes);
            if (error) return -error;
        }
    return count;
}

/* An unused entry reads as zeros. */
int ibv_query_gid(struct ibv_context *context, uint8_t number, int index, union ibv_gid *gid) {
    struct ibv_gid_entry entry = {0};
    int error = ibv_query_gid_ex(context, number, index, &entry, 0);
    *gid = entry.gid;
    return error && error != ENODATA ? (errno = error, -1) : 0;
}

/* Private to rdma-core, for ibv_devinfo: 1 means RoCE v2. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t number, unsigned index, int *type) {
    struct ibv_gid_entry entry = {0};
    int error = ibv_query_gid_ex(context, number, index, &entry, 0);
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return error && error != ENODATA ? -1 : 0;
}

int check_address(struct ibv_context *context, const struct ibv_ah_attr *address) {
    struct port *port = find_port(context, address->port_num);
    if (!port || (is_roce(port) && !address->is_global)) return EINVAL;
    if (!address->is_global || address->grh.sgid_index < port->gid_count) return 0;
    return address->grh.sgid_index < port->attributes.gid_tbl_len ? ENODATA : EINVAL;
}

/* On RoCE the kernel looks for the neighbour, and gives up after a second. One that is cut off may still be known. */
int resolve_address(struct port *port, const struct ibv_ah_attr *address, struct route *route) {
    *route = find_route(port, address);
    port->counts.traffic_class = route->traffic_class;
    if (!is_roce(port) || (route->far && !port->is_down && !route->far->is_down)) return 0;
    sleep_until(now() + SECOND);
    return ETIMEDOUT;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *address) {
    struct route route;
    int error = run_commands(pd->context, 0) ?: check_address(pd->context, address) ?:
                resolve_address(find_port(pd->context, address->port_num), address, &route);
    if (error) return failure(error);
    struct user_ah *ah = malloc(sizeof *ah);
    *ah = (struct user_ah){{.context = pd->context, .pd = pd}, route};
    hold_pd(pd, 1);
    return &ah->verbs;
}

int ibv_destroy_ah(struct ibv_ah *ah) {
    int error = run_destroy_command(ah->context, 0);
    if (!error) hold_pd(ah->pd, -1), free(ah);
    return error;
}
