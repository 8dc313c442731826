/* Queue pairs and their states. */
#include "library.h"

static void hold_parts(struct ibv_qp *qp, int more) {
    hold_pd(qp->pd, more);
    ((struct user_cq *)qp->send_cq)->users += more;
    ((struct user_cq *)qp->recv_cq)->users += more;
    if (qp->srq) ((struct user_srq *)qp->srq)->users += more;
}

/* Under both locks. */
static void reset(struct qp *qp, struct ibv_qp_cap cap) {
    qp->is.state = IBV_QPS_RESET;
    qp->is.attributes = (struct ibv_qp_attr){.cap = cap};
    memset(&qp->send, 0, sizeof qp->send);
    memset(&qp->receive, 0, sizeof qp->receive);
    if (!qp->is.srq) qp->is.receives->posted = qp->is.receives->taken = qp->is.receives->retired = 0;
}

static void lock_both(struct qp *qp) { lock(&qp->send_lock), lock(&qp->receive_lock); }
static void unlock_both(struct qp *qp) { unlock(&qp->receive_lock), unlock(&qp->send_lock); }

static void set_up(struct qp *qp, struct ibv_pd *pd, const struct ibv_qp_init_attr *asked) {
    struct ibv_qp_cap cap = asked->cap;
    lock_both(qp);
    qp->is.type = asked->qp_type, qp->is.signals_all = asked->sq_sig_all, qp->is.pd = pd;
    qp->is.port = find_port(pd->context, 1);
    qp->is.send_cq = ((struct user_cq *)asked->send_cq)->shared;
    qp->is.receive_cq = ((struct user_cq *)asked->recv_cq)->shared;
    qp->is.srq = asked->srq ? ((struct user_srq *)asked->srq)->shared : NULL;
    qp->is.receives = asked->srq ? &qp->is.srq->queue : allocate(sizeof *qp->is.receives);
    if (!asked->srq) init_receives(qp->is.receives, pd, cap.max_recv_wr, cap.max_recv_sge);
    size_t data_bytes = MAX(cap.max_send_sge * sizeof(struct ibv_sge), roundup(cap.max_inline_data, 8));
    qp->is.request_bytes = sizeof(struct request) + data_bytes;
    qp->is.requests = allocate((size_t)cap.max_send_wr * qp->is.request_bytes);
    reset(qp, cap);
    publish(&qp->object, shared_context(pd->context));
    unlock_both(qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *asked) {
    struct ibv_context *context = pd->context;
    struct device *device = shared_context(context)->device;
    if (asked->qp_type != IBV_QPT_RC && asked->qp_type != IBV_QPT_UD) return failure(EOPNOTSUPP);
    if (!asked->send_cq || !asked->recv_cq || asked->send_cq->context != context || asked->recv_cq->context != context ||
        (asked->srq && asked->srq->context != context))
        return failure(EINVAL);
    struct ibv_qp_init_attr granted = *asked;
    size_t pinned_bytes;
    int error = size_qp(&device->driver, &granted, &pinned_bytes) ?: run_commands(context, 1);
    if (error || !pin(pinned_bytes)) return failure(error ?: ENOMEM);
    struct user_qp *user = calloc(1, sizeof *user);
    if (!(user->shared = new_object(device, QP, user))) return unpin(pinned_bytes), free(user), failure(ENOMEM);
    set_up(user->shared, pd, &granted);
    asked->cap = granted.cap;
    user->pinned_bytes = pinned_bytes;
    user->verbs.qp_base = (struct ibv_qp){
        .context = context, .qp_context = asked->qp_context, .pd = pd, .send_cq = asked->send_cq,
        .recv_cq = asked->recv_cq, .srq = asked->srq, .qp_num = user->shared->object.number, .qp_type = asked->qp_type,
    };
    hold_parts(&user->verbs.qp_base, 1);
    COUNT(device->ports, pairs_created, 1);
    return &user->verbs.qp_base;
}

/* The transitions of the InfiniBand specification, but for draining and for alternate paths. */
static bool is_allowed(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    bool is_rc = type == IBV_QPT_RC;
    int rights = is_rc ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY, needed = 0, optional = 0;
    int while_sending = IBV_QP_CUR_STATE | rights | (is_rc ? IBV_QP_MIN_RNR_TIMER : 0);
    if (to == IBV_QPS_INIT && from <= IBV_QPS_INIT) {
        *(from == IBV_QPS_RESET ? &needed : &optional) = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    } else if (to == IBV_QPS_RTR && from == IBV_QPS_INIT) {
        int route = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        needed = is_rc ? route | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
        optional = IBV_QP_PKEY_INDEX | rights;
    } else if (to == IBV_QPS_RTS && from == IBV_QPS_RTR) {
        int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        needed = IBV_QP_SQ_PSN | (is_rc ? retries | IBV_QP_MAX_QP_RD_ATOMIC : 0);
        optional = while_sending;
    } else if (to == IBV_QPS_RTS && from == IBV_QPS_RTS) {
        optional = while_sending;
    } else if (to != IBV_QPS_RESET && (to != IBV_QPS_ERR || from == IBV_QPS_RESET)) {
        return false;
    }
    return (mask & needed) == needed && !(mask & ~(needed | optional | IBV_QP_STATE));
}

static int check_values(struct ibv_qp *verbs, const struct ibv_qp_attr *new, int mask) {
    struct port *port = mask & IBV_QP_PORT ? find_port(verbs->context, new->port_num) : shared_qp(verbs)->is.port;
    if (!port) return EINVAL;
    const struct ibv_device_attr *limits = &port->device->driver.limits;
    bool is_wrong =
        (mask & IBV_QP_PKEY_INDEX && new->pkey_index >= port->attributes.pkey_tbl_len) ||
        (mask & IBV_QP_AV && new->ah_attr.port_num != port->number) ||
        (mask & IBV_QP_PATH_MTU && (new->path_mtu < IBV_MTU_256 || new->path_mtu > port->attributes.active_mtu)) ||
        (mask & IBV_QP_DEST_QPN && new->dest_qp_num >> 24) ||
        (mask & IBV_QP_MAX_QP_RD_ATOMIC && new->max_rd_atomic > limits->max_qp_init_rd_atom) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && new->max_dest_rd_atomic > limits->max_qp_rd_atom) ||
        (mask & IBV_QP_MIN_RNR_TIMER && new->min_rnr_timer > 31) || (mask & IBV_QP_TIMEOUT && new->timeout > 31) ||
        (mask & IBV_QP_RETRY_CNT && new->retry_cnt > 7) || (mask & IBV_QP_RNR_RETRY && new->rnr_retry > 7);
    return is_wrong ? EINVAL : mask & IBV_QP_AV ? check_address(verbs->context, &new->ah_attr) : 0;
}

static void take_values(struct qp *qp, const struct ibv_qp_attr *new, int mask) {
#define TAKE(flag, field) if (mask & IBV_QP_##flag) qp->is.attributes.field = new->field
    TAKE(ACCESS_FLAGS, qp_access_flags);
    TAKE(PKEY_INDEX, pkey_index);
    TAKE(PORT, port_num);
    TAKE(QKEY, qkey);
    TAKE(AV, ah_attr);
    TAKE(PATH_MTU, path_mtu);
    TAKE(TIMEOUT, timeout);
    TAKE(RETRY_CNT, retry_cnt);
    TAKE(RNR_RETRY, rnr_retry);
    TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic);
    TAKE(MIN_RNR_TIMER, min_rnr_timer);
    TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    TAKE(DEST_QPN, dest_qp_num);
    if (mask & IBV_QP_PORT) qp->is.port = &device_of(&qp->object)->ports[new->port_num - 1];
    if (mask & IBV_QP_SQ_PSN) qp->send.psn = new->sq_psn & PSN_MASK;
    if (mask & IBV_QP_RQ_PSN) qp->receive.psn = new->rq_psn & PSN_MASK;
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *new, int mask) {
    struct qp *qp = shared_qp(verbs);
    struct route route = qp->is.route;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? new->qp_state : qp->is.state;
    int error = is_allowed(qp->is.type, qp->is.state, to, mask) ? check_values(verbs, new, mask) : EINVAL;
    if (!error && mask & IBV_QP_AV) error = resolve_address(qp->is.port, &new->ah_attr, &route);
    if ((error = error ?: run_commands(verbs->context, 1))) return status(error);
    lock_both(qp);
    /* It may have failed meanwhile. */
    if (is_allowed(qp->is.type, qp->is.state, to, mask)) {
        take_values(qp, new, mask);
        qp->is.route = route;
        verbs->state = qp->is.state = to;
        if (to == IBV_QPS_RTR && ((struct user_qp *)verbs)->ece) COUNT(qp->is.port, pairs_with_ece, 1);
        if (to == IBV_QPS_ERR) flush_sends(qp), flush_receives(qp);
        if (to == IBV_QPS_RESET) discard_completions(verbs), reset(qp, qp->is.attributes.cap);
    } else {
        error = EINVAL;
    }
    unlock_both(qp);
    return status(error);
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *into, int mask, struct ibv_qp_init_attr *made_with) {
    struct qp *qp = shared_qp(verbs);
    *into = qp->is.attributes;
    into->qp_state = into->cur_qp_state = qp->is.state;
    into->sq_psn = qp->send.psn, into->rq_psn = qp->receive.psn;
    if (mask & IBV_QP_STATE) verbs->state = into->qp_state;
    *made_with = (struct ibv_qp_init_attr){verbs->qp_context, verbs->send_cq, verbs->recv_cq, verbs->srq, into->cap,
                                           verbs->qp_type, qp->is.signals_all};
    return run_commands(verbs->context, 1);
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct user_qp *user = (struct user_qp *)verbs;
    struct qp *qp = user->shared;
    /* The driver resets a pair before it destroys it. */
    int error = run_destroy_command(verbs->context, qp->is.state == IBV_QPS_RESET ? 1 : 2);
    if (error) return error;
    lock_both(qp);
    qp->is.state = IBV_QPS_RESET;
    unlock_both(qp);
    discard_completions(verbs);
    COUNT(device_of(&qp->object)->ports, pairs_destroyed, 1);
    free_object(&qp->object, QP);
    wait_for_acks(&verbs->mutex, &verbs->cond, &verbs->events_completed, &user->events_got);
    hold_parts(verbs, -1);
    unpin(user->pinned_bytes);
    free_batch(user->batch);
    free(user);
    return 0;
}

/* Enhanced connection establishment, as mlx5's provider has it. The options stand for selective repeat on RoCE. */
enum { MELLANOX = 0x15b3, ROCE_OPTIONS = 0x20000001 };

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    struct port *port = shared_qp(qp)->is.port;
    if (port->device->driver.kind != MLX5) return status(EOPNOTSUPP);
    *ece = (struct ibv_ece){MELLANOX, port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET ? ROCE_OPTIONS : 0, 0};
    return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
    if (shared_qp(qp)->is.port->device->driver.kind != MLX5) return status(EOPNOTSUPP);
    if (ece->comp_mask || ece->vendor_id != MELLANOX) return status(EINVAL);
    ((struct user_qp *)qp)->ece = ece->options;
    return 0;
}
