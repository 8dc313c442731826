/* The state of a model fabric, which all its processes map at one address, and what the adapters do with it.
 *
 * Whoever posts a request carries it out, in both processes' memory. What must wait is left to the timer thread of
 * the command. Polling and posting receives take no shared lock, so a process that is stopped there holds nobody up.
 * Atomics are sequentially consistent unless they only count. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

#define STATE "/run/model-fabric"
#define REAPER_SOCKET STATE "/reaper"
#define HOST_FILE "/sys/.host"
#define APART _Alignas(64)

enum { MOST_HOSTS = 64, MOST_DEVICES = 9, MOST_PORTS = 2, MOST_SGES = 32, PAGE_BYTES = 4096, GRH_BYTES = 40 };
enum { MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND, SECOND = 1000 * MILLISECOND };
enum { PSN_MASK = 0xffffff, DEFAULT_PKEY = 0xffff };

#define COUNTERS(X) \
    X(doorbells) X(sends) X(writes) X(reads) X(atomics) X(inline_requests) X(receives_posted) X(completions) \
    X(error_completions) X(interrupts) X(bytes_sent) X(rnr_naks) X(timeouts) X(overruns) X(unmapped_accesses) \
    X(pairs_created) X(pairs_destroyed) X(registrations) X(relaxed_registrations) X(gpu_registrations) \
    X(dmabuf_registrations) X(refused_registrations) X(registered_bytes) X(deregistrations) X(opens) \
    X(port_queries) X(firmware_commands) X(traffic_class) X(bytes_received) X(datagrams_dropped) \
    X(pairs_with_ece) X(completion_vector)
#define COUNT(port, name, more) atomic_fetch_add_explicit(&(port)->counts.name, more, memory_order_relaxed)

struct counts {
#define X(name) _Atomic uint64_t name;
    COUNTERS(X)
#undef X
};

/* HFI1 runs in the kernel: it checks a request as it is posted, pins no queues, and has no firmware. */
enum driver_kind { MLX4, MLX5, IRDMA, HFI1 };

struct driver {
    enum driver_kind kind;
    char module[16], board[16];
    uint16_t pci_vendor;
    struct ibv_device_attr limits;
};

enum { LOSES_SENT = 1, LOSES_RECEIVED = 2 };

struct port {
    struct device *device;
    uint8_t number;
    /* Ports reach each other only within one network. */
    int network;
    /* On RoCE. Empty on InfiniBand. */
    char interface[16];
    int gigabits, gid_count;
    struct ibv_gid_entry gids[4];
    struct ibv_port_attr attributes;
    _Atomic bool is_down;
    _Atomic int losses;
    /* Until when each direction of the wire is taken. */
    APART _Atomic uint64_t sends_until, receives_until;
    APART struct counts counts;
};

/* Starts each object of a table. Its memory only ever holds that kind, so a stale pointer is safe to check. */
struct object {
    /* Zero while it is free. */
    _Atomic uint32_t number;
    uint32_t last_number;
    struct context *_Atomic owner;
    struct object *next_free;
    /* In the owner's address space. */
    void *user;
};

enum kind { CONTEXT, QP, CQ, SRQ, MR, KINDS };

struct table {
    struct object **slots, *free;
    _Atomic uint32_t used;
};

struct device {
    struct host *host;
    char name[16];
    /* Its folder below /sys. */
    char pci_path[112];
    int index, numa_node, port_count;
    struct driver driver;
    _Atomic bool is_removed;
    _Atomic uint64_t firmware_until;
    pthread_mutex_t lock, atomic_lock;
    struct table tables[KINDS];
    struct port ports[MOST_PORTS];
};

struct host {
    int index, device_count;
    struct device *devices[MOST_DEVICES];
    /* A logical clock: the most crossings of the wire, one after another, that led to a completion polled here. */
    APART _Atomic uint64_t hops;
};

struct options {
    int hosts, rails, traffic_class;
    /* Of the fastest ports. Zero for no limit. */
    double gigabits;
    uint64_t firmware_ns, refused_gpu_bytes;
    long memlock_kib;
    bool has_peer_memory, has_old_kernel, has_dmabuf;
};

struct fabric {
    struct options options;
    int sockets, gpus, networks, fastest_gigabits;
    pthread_mutex_t heap_lock;
    char *heap_top;
    void *free_blocks[48];
    /* Queue pairs with a new timer, and the futex of the thread that takes them. */
    APART struct qp *_Atomic new_timers;
    _Atomic uint32_t timer_bell;
    _Atomic uint64_t timer_sleeps_until;
    struct host hosts[MOST_HOSTS];
};

#define fabric ((struct fabric *)0x200000000000)

struct context {
    struct object object;
    struct device *device;
    pid_t pid;
    int async_fd;
    /* Its device was removed. It stays so when that comes back. */
    _Atomic bool is_dead;
};

/* What travels through the pipe of a completion channel, or of asynchronous events. */
struct event {
    uint32_t type, number;
};

struct mr {
    struct object object;
    const void *pd;
    uint64_t iova, length;
    char *memory;
    unsigned access;
    _Atomic int users;
};

struct cqe {
    /* One more than its position, once it is written. */
    APART _Atomic uint64_t turn;
    struct ibv_wc wc;
    bool is_receive, is_discarded;
    struct qp *qp;
    uint64_t sends_done, hops;
};

enum arming { UNARMED, FOR_SOLICITED, FOR_ANY };

struct cq {
    struct object object;
    uint32_t capacity, mask;
    int channel_fd;
    struct cqe *entries;
    _Atomic bool is_overrun;
    _Atomic enum arming arming;
    APART _Atomic uint64_t tail;
    APART _Atomic uint64_t head;
};

struct receive {
    uint64_t id;
    int sge_count;
    struct ibv_sge sges[MOST_SGES];
};

/* An entry is posted, then taken by the adapter, and retired when its completion is polled. */
struct receive_queue {
    uint32_t depth, max_sges;
    const void *pd;
    char *entries;
    APART _Atomic uint64_t posted, retired;
    APART _Atomic uint64_t taken;
};

struct srq {
    struct object object;
    _Atomic uint32_t limit;
    struct receive_queue queue;
};

/* Where an address vector leads. */
struct route {
    /* Null if nothing has that address. */
    struct port *far;
    bool is_global;
    uint8_t service_level, traffic_class;
    struct ibv_gid_entry source;
    union ibv_gid destination;
};

struct request {
    uint64_t id, remote_address, compare_add, swap, length, hops;
    /* For shared bandwidth: when it was posted, and how much of it has had its turn on the wire. */
    uint64_t posted_at, paced_bytes;
    enum ibv_wr_opcode opcode;
    unsigned flags;
    uint32_t immediate, remote_key, remote_qp;
    int sge_count;
    struct route datagram_route;
    /* Or the inline data. */
    struct ibv_sge sges[];
};

struct qp {
    struct object object;
    /* Taken in this order, of one pair or of two. Changing the attributes takes both. */
    pthread_mutex_t send_lock, receive_lock;
    struct qp *next_timer;
    _Atomic bool has_new_timer;
    struct {
        enum ibv_qp_type type;
        _Atomic enum ibv_qp_state state;
        struct ibv_qp_attr attributes;
        bool signals_all;
        const void *pd;
        struct port *port;
        struct route route;
        struct cq *send_cq, *receive_cq;
        struct srq *srq;
        struct receive_queue *receives;
        char *requests;
        uint32_t request_bytes;
    } is;
    APART struct {
        uint32_t first, waiting, psn, retries, rnr_retries;
        uint64_t posted;
        _Atomic uint64_t retired, due;
    } send;
    APART struct {
        uint32_t psn;
        uint64_t last_atomic;
        bool is_established, is_drained;
    } receive;
};

/* Pieces of one process's memory, and the regions that are held for them. */
struct span {
    pid_t pid;
    int count, held;
    struct iovec pieces[MOST_SGES + 1];
    struct mr *regions[MOST_SGES];
};

/* A responder's answer is a completion status, or one of these. */
enum { NO_ANSWER = -1, NOT_READY = -2, OUT_OF_SEQUENCE = -3, LOCKED = -4 };

static inline bool is_roce(const struct port *port) { return port->interface[0]; }
static inline struct device *device_of(const struct object *object) { return object->owner->device; }
static inline uint32_t mtu_bytes(enum ibv_mtu mtu) { return 128u << mtu; }
static inline uint64_t power_of_two(uint64_t least) { return least < 2 ? 1 : 2ull << (63 - __builtin_clzll(least - 1)); }
static inline bool is_send(enum ibv_wr_opcode opcode) { return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM; }
static inline bool is_atomic(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}
/* Whether its data comes back with the answer. */
static inline bool fetches(enum ibv_wr_opcode opcode) { return opcode == IBV_WR_RDMA_READ || is_atomic(opcode); }

/* adapter/segment.c */
extern pid_t own_pid;
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void create_fabric(void);
bool attach_fabric(void);
struct host *own_host(void);
void *allocate(size_t bytes);
void *allocate_zeroed(size_t bytes);
void release(void *block, size_t bytes);
void init_lock(pthread_mutex_t *mutex);
void lock(pthread_mutex_t *mutex);
bool try_lock(pthread_mutex_t *mutex);
void unlock(pthread_mutex_t *mutex);
uint64_t now(void);
void sleep_until(uint64_t time);
uint64_t reserve(_Atomic uint64_t *until, uint64_t earliest, uint64_t duration);

/* adapter/objects.c */
void init_tables(struct device *device);
void *new_object(struct device *device, enum kind kind, void *user);
void publish(struct object *object, struct context *owner);
void *find_object(struct device *device, enum kind kind, uint32_t number);
void free_object(struct object *object, enum kind kind);
void free_context(struct context *context);

/* adapter/routing.c */
struct route find_route(struct port *port, const struct ibv_ah_attr *address);
bool carries(const struct port *from, const struct port *to);

/* adapter/dma.c */
bool add_piece(struct span *span, struct context *owner, const void *pd, struct ibv_sge piece, unsigned access);
void let_go(struct span *span);
struct span own_memory(void *start, size_t bytes);
bool copy(struct span *to, struct span *from, size_t bytes, struct port *port);

/* adapter/queues.c */
void raise_event(struct context *context, enum ibv_event_type type, uint32_t number);
void complete(struct qp *qp, struct cqe *entry, bool is_solicited);
size_t receive_bytes(const struct receive_queue *queue);
bool take_receive(struct qp *qp, struct receive *into);
void flush_receives(struct qp *qp);

/* adapter/requester.c */
void set_timer(struct qp *qp);
struct request *request_at(struct qp *qp, uint32_t place);
void flush_sends(struct qp *qp);
void run_send_queue(struct qp *qp);

/* adapter/responder.c */
uint32_t packets_of(const struct qp *qp, const struct request *request);
int respond(struct qp *from, const struct request *request, struct span *local, uint8_t *rnr_timer);
int deliver_datagram(struct qp *from, const struct request *request, struct span *local);
