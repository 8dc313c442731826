/* The command that sets a fabric up and keeps its time, and that steers it from inside. */
#pragma once

#include "fabric.h"

#define PRINTF(position) __attribute__((format(printf, position, position + 1)))
#define AGENT STATE "/bin/model-agent"

/* Network 0 carries logins and host names. Ethernet networks have a bridge each. */
enum { MANAGEMENT = 0, SWITCH = -1 };

/* profiles.c */
void build_hosts(const char *profile);

/* files.c */
char *text(const char *format, ...) PRINTF(1);
void make_folder(const char *path);
void put(const char *folder, const char *name, const char *format, ...) PRINTF(3);
void make_link(const char *target, const char *folder, const char *name);
void link_entries(const char *from, const char *into);
void bind_mount(const char *from, const char *onto);

/* network.c */
char *interface_name(int network);
void enter_network(int host);
void ip(int host, const char *commands);
void wire_networks(void);

/* hosts.c */
char *host_folder(int host);
void prepare_machine(const char *build_folder, const char *other_library);
void prepare_host(struct host *host);
struct host *find_host(const char *name);
_Noreturn void run_on(struct host *host, char **command);
_Noreturn void log_in(char **arguments);

/* sysfs.c */
void write_sysfs(struct host *host);
void write_port_state(const struct port *port);
void list_device(const struct device *device, bool is_present);

/* sockets.c */
void write_sockets(const char *system);

/* timers.c, reaper.c */
void *keep_time(void *unused);
int listen_for_contexts(void);
void *reap_contexts(void *listener);

/* faults.c, counts.c */
bool apply_fault(int count, char **words);
void print_counts(void);
