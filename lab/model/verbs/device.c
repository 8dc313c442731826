/* Devices, their ports and firmware, and protection domains. */
#include "library.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

struct user_device {
    struct ibv_device verbs;
    /* Debian's libmlx5 looks here to see whether the device is its own. */
    char private_part[128];
    struct device *shared;
};

static struct user_device devices[MOST_DEVICES];
static int device_count;
static struct user_context *contexts;
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;

/* A child must not keep its parent's objects alive, for they lead into the parent's memory. */
static void forget_contexts(void) {
    for (; contexts; contexts = contexts->next) close(contexts->verbs.context.cmd_fd);
    pthread_mutex_init(&contexts_lock, NULL);
}

static void find_devices(void) {
    if (!attach_fabric()) return;
    struct host *host = own_host();
    for (; device_count < host->device_count; device_count++) {
        struct ibv_device *device = &devices[device_count].verbs;
        const char *name = (devices[device_count].shared = host->devices[device_count])->name;
        *device = (struct ibv_device){.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
        strcpy(device->name, name);
        sprintf(device->dev_name, "uverbs%d", device_count);
        sprintf(device->dev_path, "/sys/class/infiniband_verbs/uverbs%d", device_count);
        sprintf(device->ibdev_path, "/sys/class/infiniband/%s", name);
    }
    /* Under Yama, peers could otherwise not reach this process's memory. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pthread_atfork(NULL, NULL, forget_contexts);
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_devices);
    struct ibv_device **list = calloc(MOST_DEVICES + 1, sizeof *list), **end = list;
    for (int i = 0; i < device_count; i++)
        if (!devices[i].shared->is_removed) *end++ = &devices[i].verbs;
    if (count) *count = end - list;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
int ibv_get_device_index(struct ibv_device *device) { return ((struct user_device *)device)->shared->index; }
__be64 ibv_get_device_guid(struct ibv_device *device) {
    return ((struct user_device *)device)->shared->driver.limits.node_guid;
}

/* All processes of an adapter wait in one queue for its firmware. */
int run_commands(struct ibv_context *context, int commands) {
    struct context *shared = shared_context(context);
    struct device *device = shared->device;
    if (device->driver.kind != HFI1 && commands && !shared->is_dead) {
        COUNT(device->ports, firmware_commands, commands);
        uint64_t duration = commands * fabric->options.firmware_ns;
        if (duration) sleep_until(reserve(&device->firmware_until, now(), duration));
    }
    return status(shared->is_dead ? EIO : 0);
}

/* After a removal rdma-core reports even a destruction as failed, unless it is told not to. */
int run_destroy_command(struct ibv_context *context, int commands) {
    int error = run_commands(context, commands);
    return error && getenv("RDMAV_ALLOW_DISASSOC_DESTROY") ? 0 : error;
}

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *into, size_t bytes) {
    struct port *port = find_port(context, number);
    if (!port) return status(EINVAL);
    COUNT(port, port_queries, 1);
    bool is_slow = port->device->driver.kind == MLX5 && !is_roce(port);
    int error = run_commands(context, is_slow ? 6 : 1);
    if (error) return error;
    struct ibv_port_attr attributes = port->attributes;
    if (port->is_down) attributes.state = IBV_PORT_DOWN, attributes.phys_state = is_roce(port) ? 3 : 2;
    memcpy(memset(into, 0, bytes), &attributes, MIN(bytes, sizeof attributes));
    return 0;
}

/* The command frees what is left of a context when this connection ends. */
static int connect_to_reaper(struct context *context) {
    struct sockaddr_un address = {AF_UNIX, REAPER_SOCKET};
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), error;
    if (fd < 0) return -1;
    while ((error = connect(fd, (struct sockaddr *)&address, sizeof address)) && errno == EINTR) {}
    if (error || send(fd, &context, sizeof context, MSG_NOSIGNAL) < 0) die("the fabric has ended: %m");
    return fd;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct device *adapter = ((struct user_device *)device)->shared;
    if (adapter->is_removed) return failure(ENODEV);
    int async_fd = open_event_pipe();
    if (async_fd < 0) return NULL;
    struct user_context *user = calloc(1, sizeof *user);
    struct context *shared = user->shared = new_object(adapter, CONTEXT, user);
    shared->device = adapter, shared->pid = own_pid, shared->async_fd = async_fd, shared->is_dead = false;
    publish(&shared->object, shared);
    user->verbs = (struct verbs_context){
        .query_port = query_port, .create_qp_ex = create_qp_ex, .sz = sizeof user->verbs,
        .context = {
            .device = device, .cmd_fd = connect_to_reaper(shared), .async_fd = async_fd,
            .num_comp_vectors = sysconf(_SC_NPROCESSORS_CONF), .abi_compat = __VERBS_ABI_IS_EXTENDED,
            .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
                    .post_recv = post_recv, .post_srq_recv = post_srq_recv},
        },
    };
    if (user->verbs.context.cmd_fd < 0) {
        free_context(shared), close(async_fd), free(user);
        return failure(EMFILE);
    }
    pthread_mutex_lock(&contexts_lock);
    user->next = contexts, contexts = user;
    pthread_mutex_unlock(&contexts_lock);
    COUNT(adapter->ports, opens, 1);
    run_commands(&user->verbs.context, 1);
    return &user->verbs.context;
}

int ibv_close_device(struct ibv_context *context) {
    struct user_context *user = (struct user_context *)verbs_get_ctx(context), **link = &contexts;
    run_commands(context, 1);
    pthread_mutex_lock(&contexts_lock);
    while (*link && *link != user) link = &(*link)->next;
    bool is_ours = *link;
    if (is_ours) *link = user->next;
    pthread_mutex_unlock(&contexts_lock);
    if (is_ours) {
        /* Nothing may write to the event pipe once its number is free, so this waits for the reaper's end. */
        shutdown(context->cmd_fd, SHUT_WR);
        while (read(context->cmd_fd, &(char){0}, 1) < 0 && errno == EINTR) {}
        close(context->cmd_fd);
    }
    close(context->async_fd);
    free(user);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *into) {
    *into = shared_context(context)->device->driver.limits;
    return run_commands(context, 1);
}

struct port *find_port(struct ibv_context *context, uint32_t number) {
    struct device *device = shared_context(context)->device;
    return number >= 1 && number <= (uint32_t)device->port_count ? &device->ports[number - 1] : NULL;
}

/* This symbol is from before the struct's last field. */
int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *into) {
    return query_port(context, number, (struct ibv_port_attr *)into, offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* In hundreds of megabits. */
int ibv_query_port_speed(struct ibv_context *context, uint32_t number, uint64_t *speed) {
    struct port *port = find_port(context, number);
    return port ? *speed = port->gigabits * 10, run_commands(context, 1) : status(EINVAL);
}

int ibv_query_pkey(struct ibv_context *context, uint8_t number, int index, __be16 *key) {
    struct port *port = find_port(context, number);
    if (!port || index < 0 || index >= port->attributes.pkey_tbl_len || run_commands(context, 0)) return -1;
    return *key = index ? 0 : htons(DEFAULT_PKEY), 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t number, __be16 key) {
    return find_port(context, number) && key == htons(DEFAULT_PKEY) ? 0 : -1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    if (run_commands(context, 1)) return NULL;
    struct user_pd *pd = calloc(1, sizeof *pd);
    pd->verbs.context = context;
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    int error = run_destroy_command(pd->context, 1) ?: status(((struct user_pd *)pd)->users ? EBUSY : 0);
    if (!error) free(pd);
    return error;
}

const char *ibv_get_sysfs_path(void) { return "/sys"; }

int ibv_read_sysfs_file(const char *folder, const char *name, char *into, size_t room) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return -1;
    int length = read(file, into, room - 1);
    close(file);
    if (length > 0 && into[length - 1] == '\n') length--;
    if (length >= 0) into[length] = 0;
    return length;
}
