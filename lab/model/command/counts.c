/* Prints the counters, a line each: the host, the port, the name and the value. */
#include "command.h"

#include <inttypes.h>

void print_counts(void) {
    for (struct host *host = fabric->hosts; host < fabric->hosts + fabric->options.hosts; host++) {
        printf("node%d - hops %" PRIu64 "\n", host->index, host->hops);
        for (int i = 0; i < host->device_count; i++)
            for (int j = 0; j < host->devices[i]->port_count; j++) {
                const struct port *port = &host->devices[i]->ports[j];
#define X(counter) \
    printf("node%d %s:%d " #counter " %" PRIu64 "\n", host->index, port->device->name, port->number, port->counts.counter);
                COUNTERS(X)
            }
    }
}
