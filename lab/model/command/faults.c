/* Faults of ports and adapters. A port has one at a time, and its Ethernet interface shares it. */
#include "command.h"

struct fault {
    const char *name, *how;
    bool is_down, is_removed, overruns;
    int losses;
};

static const struct fault FAULTS[] = {
    {.name = "heal"},
    {.name = "down", .is_down = true},
    {.name = "remove", .is_removed = true},
    {.name = "overrun", .overruns = true},
    {.name = "cut", .losses = LOSES_SENT | LOSES_RECEIVED},
    {.name = "cut", .how = "tx", .losses = LOSES_SENT},
    {.name = "cut", .how = "rx", .losses = LOSES_RECEIVED},
};

static void announce(struct device *device, enum ibv_event_type type, int port) {
    struct table *table = &device->tables[CONTEXT];
    lock(&device->lock);
    for (uint32_t slot = 1; slot <= table->used; slot++) {
        struct context *context = (struct context *)table->slots[slot];
        if (!context->object.number || context->is_dead) continue;
        context->is_dead = type == IBV_EVENT_DEVICE_FATAL;
        raise_event(context, type, port);
    }
    unlock(&device->lock);
}

static void overrun_queues(struct port *port) {
    struct device *device = port->device;
    struct table *table = &device->tables[CQ];
    lock(&device->lock);
    for (uint32_t slot = 1; slot <= table->used; slot++) {
        struct cq *cq = (struct cq *)table->slots[slot];
        if (cq->object.number && !atomic_exchange(&cq->is_overrun, true))
            raise_event(cq->object.owner, IBV_EVENT_CQ_ERR, cq->object.number);
    }
    unlock(&device->lock);
}

static void set_switch_port(const struct host *host, const char *interface, const struct fault *fault) {
    ip(SWITCH, text("link set %s-%d %s %s\n", interface, host->index, fault->is_down || fault->is_removed ? "down" : "up",
                    fault->losses ? "nomaster" : text("master %s", interface)));
}

static void apply(struct port *port, const struct fault *fault) {
    struct device *device = port->device;
    if (fault->overruns) overrun_queues(port);
    port->losses = fault->losses;
    if (atomic_exchange(&port->is_down, fault->is_down) != fault->is_down) {
        write_port_state(port);
        announce(device, fault->is_down ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE, port->number);
    }
    if (atomic_exchange(&device->is_removed, fault->is_removed) != fault->is_removed) {
        list_device(device, !fault->is_removed);
        if (fault->is_removed) announce(device, IBV_EVENT_DEVICE_FATAL, 0);
    }
    if (is_roce(port)) set_switch_port(device->host, port->interface, fault);
}

/* `rail` counts the ports that are not on the management network. */
static bool is_named(const struct port *port, int rail, const char *name) {
    if (!strcmp(name, port->device->name) || !strcmp(name, text("%s:%d", port->device->name, port->number))) return true;
    if (port->network == MANAGEMENT) return !strcmp(name, "mgmt");
    return !strcmp(name, "all") || !strcmp(name, text("%d", rail));
}

/* The words are a fault's name, a host, ports, and for a cut perhaps a direction. False if they are not. */
bool apply_fault(int count, char **words) {
    const struct fault *fault = FAULTS, *end = FAULTS + sizeof FAULTS / sizeof *FAULTS;
    if (count != 3 && count != 4) return false;
    while (fault < end && (strcmp(fault->name, words[0]) || strcmp(fault->how ?: "", words[3] ?: ""))) fault++;
    if (fault == end) return false;
    struct host *host = find_host(words[1]);
    bool is_found = !strcmp(words[2], "mgmt");
    if (is_found) set_switch_port(host, "mgmt", fault);
    for (int i = 0, rail = 0; i < host->device_count; i++)
        for (int j = 0; j < host->devices[i]->port_count; j++) {
            struct port *port = &host->devices[i]->ports[j];
            if (is_named(port, rail, words[2])) apply(port, fault), is_found = true;
            rail += port->network != MANAGEMENT;
        }
    if (!is_found) die("%s has no port '%s'", words[1], words[2]);
    return true;
}
