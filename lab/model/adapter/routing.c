/* The switches: which port an address leads to, and whether packets get there. */
#include "fabric.h"

static bool has_gid(const struct port *port, const struct route *route) {
    for (int i = 0; i < port->gid_count; i++) {
        const struct ibv_gid_entry *entry = &port->gids[i];
        if (entry->gid_type == route->source.gid_type && !memcmp(&entry->gid, &route->destination, 16)) return true;
    }
    return false;
}

static bool answers(const struct port *port, const struct route *route, uint16_t lid) {
    return (is_roce(port) || port->attributes.lid == lid) && (!route->is_global || has_gid(port, route));
}

/* The index of the source GID must be valid. */
struct route find_route(struct port *port, const struct ibv_ah_attr *address) {
    struct route route = {.is_global = address->is_global, .service_level = address->sl};
    if (route.is_global) {
        route.source = port->gids[address->grh.sgid_index];
        route.destination = address->grh.dgid;
        route.traffic_class = address->grh.traffic_class;
    }
    for (struct host *host = fabric->hosts; host < fabric->hosts + fabric->options.hosts; host++)
        for (int i = 0; i < host->device_count; i++)
            for (int j = 0; j < host->devices[i]->port_count; j++) {
                struct port *far = &host->devices[i]->ports[j];
                if (far->network == port->network && answers(far, &route, address->dlid)) route.far = far;
            }
    return route;
}

static bool works(const struct port *port) { return !port->is_down && !port->device->is_removed; }

bool carries(const struct port *from, const struct port *to) {
    if (!to || !works(from) || !works(to)) return false;
    return from == to || !(from->losses & LOSES_SENT || to->losses & LOSES_RECEIVED);
}
