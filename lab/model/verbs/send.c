/* Posting to a send queue: what each provider refuses at once. The rest fails with a completion. */
#include "library.h"

static bool is_supported(const struct qp *qp, const struct driver *driver, enum ibv_wr_opcode opcode) {
    if (qp->is.type == IBV_QPT_UD) return is_send(opcode);
    return is_atomic(opcode) ? driver->limits.atomic_cap != IBV_ATOMIC_NONE : (unsigned)opcode <= IBV_WR_RDMA_READ;
}

static bool has_valid_keys(struct qp *qp, const struct ibv_send_wr *wr) {
    struct span span = own_memory(NULL, 0);
    bool is_valid = true;
    for (int i = 0; i < wr->num_sge; i++)
        is_valid &= add_piece(&span, qp->object.owner, qp->is.pd, wr->sg_list[i],
                              fetches(wr->opcode) ? IBV_ACCESS_LOCAL_WRITE : 0);
    let_go(&span);
    return is_valid;
}

static void fill(struct request *request, const struct qp *qp, const struct ibv_send_wr *wr) {
    request->id = wr->wr_id, request->opcode = wr->opcode, request->immediate = wr->imm_data;
    request->sge_count = wr->num_sge;
    request->hops = qp->is.port->device->host->hops;
    request->paced_bytes = 0, request->posted_at = fabric->options.gigabits ? now() : 0;
    if (qp->is.type == IBV_QPT_UD) {
        request->datagram_route = ((struct user_ah *)wr->wr.ud.ah)->route;
        request->remote_qp = wr->wr.ud.remote_qpn, request->remote_key = wr->wr.ud.remote_qkey;
    } else if (is_atomic(wr->opcode)) {
        request->remote_address = wr->wr.atomic.remote_addr, request->remote_key = wr->wr.atomic.rkey;
        request->compare_add = wr->wr.atomic.compare_add, request->swap = wr->wr.atomic.swap;
    } else {
        request->remote_address = wr->wr.rdma.remote_addr, request->remote_key = wr->wr.rdma.rkey;
    }
    char *data = (char *)request->sges;
    for (int i = 0; i < wr->num_sge; i++) {
        if (request->flags & IBV_SEND_INLINE) data = mempcpy(data, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
        else request->sges[i] = wr->sg_list[i];
    }
}

static int enqueue(struct qp *qp, const struct ibv_send_wr *wr) {
    const struct ibv_qp_cap *cap = &qp->is.attributes.cap;
    struct port *port = qp->is.port;
    const struct driver *driver = &port->device->driver;
    bool is_in_kernel = driver->kind == HFI1;
    int too_much = driver->kind == MLX4 || driver->kind == MLX5 ? ENOMEM : EINVAL;
    if (is_in_kernel && qp->object.owner->is_dead) return EIO;
    if (qp->is.state < IBV_QPS_RTS) return driver->kind == MLX5 ? ENOMEM : EINVAL;
    if (!is_supported(qp, driver, wr->opcode)) return EINVAL;
    if ((is_in_kernel ? qp->send.waiting : qp->send.posted - qp->send.retired) == cap->max_send_wr) return ENOMEM;
    if ((uint32_t)wr->num_sge > cap->max_send_sge) return too_much;
    uint64_t length = 0;
    for (int i = 0; i < wr->num_sge; i++) length += wr->sg_list[i].length;
    /* rdmavt ignores the flag, and so wants a key. */
    unsigned flags = is_in_kernel ? wr->send_flags & ~IBV_SEND_INLINE : wr->send_flags;
    if (is_in_kernel && !has_valid_keys(qp, wr)) return EINVAL;
    if (flags & IBV_SEND_INLINE && fetches(wr->opcode)) return EINVAL;
    if (flags & IBV_SEND_INLINE && length > cap->max_inline_data) return too_much;
    struct request *request = request_at(qp, qp->send.waiting);
    request->length = length, request->flags = flags;
    fill(request, qp, wr);
    qp->send.waiting++, qp->send.posted++;
    if (is_send(wr->opcode)) COUNT(port, sends, 1);
    else if (is_atomic(wr->opcode)) COUNT(port, atomics, 1);
    else if (wr->opcode == IBV_WR_RDMA_READ) COUNT(port, reads, 1);
    else COUNT(port, writes, 1);
    if (flags & IBV_SEND_INLINE) COUNT(port, inline_requests, 1);
    return 0;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    struct qp *qp = shared_qp(verbs);
    struct ibv_send_wr *wr = first;
    int error = 0;
    lock(&qp->send_lock);
    while (wr && !(error = enqueue(qp, wr))) wr = wr->next;
    if (wr != first) {
        COUNT(qp->is.port, doorbells, 1);
        run_send_queue(qp);
    }
    unlock(&qp->send_lock);
    if (error) *bad = wr;
    return error;
}
