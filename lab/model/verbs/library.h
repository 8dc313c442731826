/* The process's side of each object: the struct that programs see, and what only that process needs. */
#pragma once

#include "fabric.h"

/* The header makes macros of these. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

struct user_context {
    struct verbs_context verbs;
    struct context *shared;
    struct user_context *next;
};

struct user_pd {
    struct ibv_pd verbs;
    _Atomic int users;
};

struct user_cq {
    struct ibv_cq verbs;
    struct cq *shared;
    pthread_mutex_t lock;
    size_t pinned_bytes;
    _Atomic int users;
    _Atomic uint32_t events_got, async_events_got;
};

struct user_srq {
    struct ibv_srq verbs;
    struct srq *shared;
    pthread_mutex_t lock;
    size_t pinned_bytes;
    _Atomic int users;
    _Atomic uint32_t events_got;
};

struct user_qp {
    struct ibv_qp_ex verbs;
    struct qp *shared;
    pthread_mutex_t receive_lock;
    size_t pinned_bytes;
    _Atomic uint32_t events_got;
    /* The options that the next change of state asks for. */
    uint32_t ece;
    /* For the ibv_wr_ calls, if they were asked for. */
    struct batch *batch;
};

struct user_ah {
    struct ibv_ah verbs;
    struct route route;
};

static inline struct context *shared_context(struct ibv_context *context) {
    return ((struct user_context *)verbs_get_ctx(context))->shared;
}
static inline struct qp *shared_qp(struct ibv_qp *qp) { return ((struct user_qp *)qp)->shared; }
static inline void hold_pd(struct ibv_pd *pd, int more) { ((struct user_pd *)pd)->users += more; }
static inline void *failure(int error) { return errno = error, NULL; }
static inline int status(int error) { return error ? errno = error : 0; }

/* device.c */
int run_commands(struct ibv_context *context, int commands);
int run_destroy_command(struct ibv_context *context, int commands);
struct port *find_port(struct ibv_context *context, uint32_t number);

/* address.c */
int check_address(struct ibv_context *context, const struct ibv_ah_attr *address);
int resolve_address(struct port *port, const struct ibv_ah_attr *address, struct route *route);

/* events.c */
int open_event_pipe(void);
void wait_for_acks(pthread_mutex_t *mutex, pthread_cond_t *changed, const uint32_t *acked, _Atomic uint32_t *got);

/* memory.c */
bool pin(size_t bytes);
void unpin(size_t bytes);

/* gpu.c */
struct mapping {
    void *start;
    size_t bytes;
};
int map_peer_memory(const struct device *device, char **address, size_t length, struct mapping *mapping);
int map_dmabuf(const struct device *device, int fd, uint64_t offset, size_t length, struct mapping *mapping);

/* sizes.c: each rounds what is asked for up to what the driver grants, and gives the bytes that it pins. */
int size_cq(const struct driver *driver, int *entries, size_t *pinned_bytes);
int size_srq(const struct driver *driver, struct ibv_srq_attr *asked, size_t *pinned_bytes);
int size_qp(const struct driver *driver, struct ibv_qp_init_attr *asked, size_t *pinned_bytes);

/* cq.c */
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *into);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
void discard_completions(struct ibv_qp *qp);

/* receive.c */
void init_receives(struct receive_queue *queue, struct ibv_pd *pd, uint32_t depth, uint32_t max_sges);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* send.c */
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);

/* batch.c */
struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *asked);
void free_batch(struct batch *batch);
