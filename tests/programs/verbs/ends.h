/* What the verbs programs share: an end of a reliable connection, and short ways to post and to wait. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BYTES = 1 << 16, DEPTH = 8, FIRST_PSN = 0xfffffe, PATIENCE_MS = 20000, QUIET_MS = 50, NOTHING = -1 };
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };
enum { ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE };

#define MUST(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not %s (%m)\n", __FILE__, __LINE__, #condition), exit(1)))

struct adapter {
    struct ibv_context *context;
    struct ibv_pd *pd;
    uint16_t lid;
    /* On RoCE the last one, which is for version 2 and IPv4. */
    int gid_index;
    union ibv_gid gid;
};

struct end {
    struct adapter *adapter;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_qp_cap granted;
    struct ibv_mr *mr;
    char *memory;
    /* What `join` sets. A program may change them first. */
    struct ibv_qp_attr attributes;
};

static inline double milliseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static inline struct adapter *open_adapter(int index) {
    int count;
    struct ibv_device **list = ibv_get_device_list(&count);
    struct adapter *adapter = calloc(1, sizeof *adapter);
    struct ibv_port_attr port;
    MUST(list && index < count && (adapter->context = ibv_open_device(list[index])));
    MUST((adapter->pd = ibv_alloc_pd(adapter->context)) && !ibv_query_port(adapter->context, 1, &port));
    fcntl(adapter->context->async_fd, F_SETFL, O_NONBLOCK);
    adapter->lid = port.lid;
    for (struct ibv_gid_entry entry; !ibv_query_gid_ex(adapter->context, 1, adapter->gid_index, &entry, 0);)
        adapter->gid = entry.gid, adapter->gid_index++;
    adapter->gid_index--;
    return adapter;
}

static inline struct ibv_ah_attr address_of(const struct adapter *far, const struct adapter *near) {
    return (struct ibv_ah_attr){.dlid = far->lid, .port_num = 1, .is_global = !far->lid,
                                .grh = {.dgid = far->gid, .sgid_index = near->gid_index, .hop_limit = 1}};
}

static inline struct end make_end(struct adapter *adapter, enum ibv_qp_type type, int completions, struct ibv_srq *srq) {
    struct end end = {.adapter = adapter};
    end.memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(end.mr = ibv_reg_mr(adapter->pd, end.memory, BYTES, ALL_RIGHTS));
    MUST(end.channel = ibv_create_comp_channel(adapter->context));
    MUST(end.cq = ibv_create_cq(adapter->context, completions, NULL, end.channel, 0));
    struct ibv_qp_init_attr wanted = {
        .send_cq = end.cq, .recv_cq = end.cq, .srq = srq, .cap = {DEPTH, DEPTH, 2, 2, 32}, .qp_type = type};
    MUST(end.qp = ibv_create_qp(adapter->pd, &wanted));
    end.granted = wanted.cap;
    end.attributes = (struct ibv_qp_attr){
        .port_num = 1, .qp_access_flags = REMOTE, .path_mtu = IBV_MTU_1024, .rq_psn = FIRST_PSN, .sq_psn = FIRST_PSN,
        .max_dest_rd_atomic = 4, .max_rd_atomic = 4, .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
        .qkey = 77};
    return end;
}

static inline struct end new_end(struct adapter *adapter) { return make_end(adapter, IBV_QPT_RC, 1024, NULL); }

static const int MASKS[IBV_QPS_UNKNOWN] = {
    [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
    [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                    IBV_QP_MIN_RNR_TIMER,
    [IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
};

static inline int move_with(struct end *end, enum ibv_qp_state state, int mask) {
    end->attributes.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attributes, IBV_QP_STATE | mask);
}

static inline int move(struct end *end, enum ibv_qp_state state) { return move_with(end, state, MASKS[state]); }

static inline void aim(struct end *end, const struct adapter *far, uint32_t number) {
    end->attributes.ah_attr = address_of(far, end->adapter);
    end->attributes.dest_qp_num = number;
}

static inline void make_ready(struct end *end) { MUST(!move(end, IBV_QPS_INIT) && !move(end, IBV_QPS_RTR) && !move(end, IBV_QPS_RTS)); }

static inline void join(struct end *a, struct end *b) {
    aim(a, b->adapter, b->qp->qp_num), make_ready(a);
    aim(b, a->adapter, a->qp->qp_num), make_ready(b);
}

static inline enum ibv_qp_state state_of(struct end *end) {
    struct ibv_qp_attr attributes;
    MUST(!ibv_query_qp(end->qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attributes.qp_state;
}

static inline struct ibv_sge piece(const struct end *end, size_t offset, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)end->memory + offset, length, end->mr->lkey};
}

/* A signalled request for one piece, and for the start of `far`'s memory. */
static inline struct ibv_send_wr request(enum ibv_wr_opcode opcode, struct ibv_sge *sge, const struct end *far) {
    return (struct ibv_send_wr){.sg_list = sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)far->memory, far->mr->rkey}};
}

static inline int post(struct end *end, struct ibv_send_wr wr) { return ibv_post_send(end->qp, &wr, &(struct ibv_send_wr *){0}); }

static inline int transfer(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, const struct end *far) {
    struct ibv_sge sge = piece(end, 0, length);
    return post(end, request(opcode, &sge, far));
}

static inline int receive(struct end *end, uint64_t id, struct ibv_sge into) {
    struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &into, .num_sge = 1}, *bad;
    return end->qp->srq ? ibv_post_srq_recv(end->qp->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
}

/* Its status is NOTHING if none came. */
static inline struct ibv_wc next_within(struct end *end, int limit_ms) {
    struct ibv_wc wc;
    for (double start = milliseconds(); ibv_poll_cq(end->cq, 1, &wc) != 1; usleep(200))
        if (milliseconds() - start > limit_ms) return (struct ibv_wc){.status = NOTHING};
    return wc;
}

static inline struct ibv_wc next(struct end *end) { return next_within(end, PATIENCE_MS); }
static inline int is_quiet(struct end *end) { return (int)next_within(end, QUIET_MS).status == NOTHING; }
static inline int is_readable(int fd, int limit_ms) { return poll(&(struct pollfd){fd, POLLIN}, 1, limit_ms) == 1; }

/* Whether it comes. Others before it are passed over. */
static inline int has_event(struct adapter *adapter, enum ibv_event_type type) {
    for (struct ibv_async_event event; is_readable(adapter->context->async_fd, PATIENCE_MS);) {
        if (ibv_get_async_event(adapter->context, &event)) continue;
        ibv_ack_async_event(&event);
        if (event.event_type == type) return 1;
    }
    return 0;
}
