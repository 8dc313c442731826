/* Posting receives, and shared receive queues. */
#include "library.h"

void init_receives(struct receive_queue *queue, struct ibv_pd *pd, uint32_t depth, uint32_t max_sges) {
    *queue = (struct receive_queue){.depth = depth, .max_sges = max_sges, .pd = pd};
    queue->entries = allocate(depth * receive_bytes(queue));
}

static int post_to(struct receive_queue *queue, struct port *port, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    enum driver_kind driver = port->device->driver.kind;
    uint64_t position = queue->posted, count = 0;
    int error = 0;
    for (; wr; wr = wr->next, position++, count++) {
        if (position - (driver == HFI1 ? queue->taken : queue->retired) == queue->depth) error = ENOMEM;
        else if ((uint32_t)wr->num_sge > queue->max_sges) error = driver == MLX4 ? ENOMEM : EINVAL;
        if (error) break;
        struct receive *entry = (struct receive *)(queue->entries + position % queue->depth * receive_bytes(queue));
        entry->id = wr->wr_id, entry->sge_count = wr->num_sge;
        for (int i = 0; i < wr->num_sge; i++) entry->sges[i] = wr->sg_list[i];
    }
    queue->posted = position;
    COUNT(port, receives_posted, count);
    if (error) *bad = wr;
    return error;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct user_qp *user = (struct user_qp *)verbs;
    struct qp *qp = user->shared;
    if (qp->is.srq || qp->is.state == IBV_QPS_RESET) return *bad = wr, EINVAL;
    pthread_mutex_lock(&user->receive_lock);
    int error = post_to(qp->is.receives, qp->is.port, wr, bad);
    pthread_mutex_unlock(&user->receive_lock);
    if (qp->is.state == IBV_QPS_ERR && !qp->object.owner->is_dead) {
        lock(&qp->receive_lock);
        flush_receives(qp);
        unlock(&qp->receive_lock);
    }
    return error;
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct user_srq *user = (struct user_srq *)verbs;
    pthread_mutex_lock(&user->lock);
    int error = post_to(&user->shared->queue, device_of(&user->shared->object)->ports, wr, bad);
    pthread_mutex_unlock(&user->lock);
    return error;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *asked) {
    struct context *owner = shared_context(pd->context);
    size_t pinned_bytes;
    int error = size_srq(&owner->device->driver, &asked->attr, &pinned_bytes) ?: run_commands(pd->context, 1);
    if (error || !pin(pinned_bytes)) return failure(error ?: ENOMEM);
    struct user_srq *user = calloc(1, sizeof *user);
    struct srq *srq = user->shared = new_object(owner->device, SRQ, user);
    if (!srq) return unpin(pinned_bytes), free(user), failure(ENOMEM);
    srq->limit = 0;
    init_receives(&srq->queue, pd, asked->attr.max_wr, asked->attr.max_sge);
    publish(&srq->object, owner);
    user->verbs = (struct ibv_srq){.context = pd->context, .srq_context = asked->srq_context, .pd = pd};
    user->pinned_bytes = pinned_bytes;
    hold_pd(pd, 1);
    return &user->verbs;
}

int ibv_modify_srq(struct ibv_srq *verbs, struct ibv_srq_attr *attributes, int mask) {
    struct srq *srq = ((struct user_srq *)verbs)->shared;
    if (mask != IBV_SRQ_LIMIT || attributes->srq_limit > srq->queue.depth) return status(EINVAL);
    srq->limit = attributes->srq_limit;
    return run_commands(verbs->context, 1);
}

int ibv_query_srq(struct ibv_srq *verbs, struct ibv_srq_attr *into) {
    struct srq *srq = ((struct user_srq *)verbs)->shared;
    *into = (struct ibv_srq_attr){srq->queue.depth, srq->queue.max_sges, srq->limit};
    return run_commands(verbs->context, 1);
}

int ibv_destroy_srq(struct ibv_srq *srq) {
    struct user_srq *user = (struct user_srq *)srq;
    int error = run_destroy_command(srq->context, 1) ?: status(user->users ? EBUSY : 0);
    if (error) return error;
    free_object(&user->shared->object, SRQ);
    wait_for_acks(&srq->mutex, &srq->cond, &srq->events_completed, &user->events_got);
    hold_pd(srq->pd, -1);
    unpin(user->pinned_bytes);
    free(user);
    return 0;
}
