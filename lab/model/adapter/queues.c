/* The adapter's end of completion queues, receive queues and events. */
#include "fabric.h"

#include <fcntl.h>

static void write_event(pid_t pid, int fd, struct event event) {
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    int pipe = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (pipe < 0) return;
    /* A process that leaves thousands of events unread loses the later ones. */
    if (write(pipe, &event, sizeof event) < 0 && errno != EAGAIN) die("cannot raise an event: %m");
    close(pipe);
}

void raise_event(struct context *context, enum ibv_event_type type, uint32_t number) {
    write_event(context->pid, context->async_fd, (struct event){type, number});
}

/* An overrun is for good: the queue takes nothing more, and only an event tells of it. */
static bool claim_entry(struct cq *cq, struct port *port, uint64_t *position) {
    while (!cq->is_overrun) {
        uint64_t head = cq->head;
        *position = cq->tail;
        if (*position - head < cq->capacity) {
            if (atomic_compare_exchange_weak(&cq->tail, position, *position + 1)) return true;
        } else if (head == cq->head && !atomic_exchange(&cq->is_overrun, true)) {
            COUNT(port, overruns, 1);
            raise_event(cq->object.owner, IBV_EVENT_CQ_ERR, cq->object.number);
        }
    }
    return false;
}

/* The caller holds one of the pair's locks. */
void complete(struct qp *qp, struct cqe *entry, bool is_solicited) {
    struct cq *cq = entry->is_receive ? qp->is.receive_cq : qp->is.send_cq;
    struct port *port = qp->is.port;
    uint64_t position;
    if (entry->wc.status != IBV_WC_SUCCESS) {
        /* ibv_poll_cq(3) leaves the other fields undefined, so they get values that mislead whoever reads them. */
        entry->wc = (struct ibv_wc){.wr_id = entry->wc.wr_id, .status = entry->wc.status, .opcode = 0x7f, .byte_len = ~0u};
        COUNT(port, error_completions, 1);
        is_solicited = true;
    }
    entry->wc.qp_num = qp->object.last_number;
    entry->qp = qp;
    if (!claim_entry(cq, port, &position)) {
        if (atomic_exchange(&qp->is.state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
        raise_event(qp->object.owner, IBV_EVENT_QP_FATAL, qp->object.number);
        set_timer(qp);
        return;
    }
    struct cqe *slot = &cq->entries[position & cq->mask];
    memcpy(&slot->wc, &entry->wc, sizeof *slot - offsetof(struct cqe, wc));
    slot->turn = position + 1;
    COUNT(port, completions, 1);
    if (cq->arming >= (is_solicited ? FOR_SOLICITED : FOR_ANY) && atomic_exchange(&cq->arming, UNARMED)) {
        COUNT(port, interrupts, 1);
        if (cq->channel_fd >= 0) write_event(cq->object.owner->pid, cq->channel_fd, (struct event){0, cq->object.number});
    }
}

size_t receive_bytes(const struct receive_queue *queue) {
    return offsetof(struct receive, sges) + queue->max_sges * sizeof(struct ibv_sge);
}

bool take_receive(struct qp *qp, struct receive *into) {
    struct receive_queue *queue = qp->is.receives;
    size_t bytes = receive_bytes(queue);
    uint64_t position = queue->taken;
    /* An entry is only overwritten once it is taken, and then the exchange fails. */
    do {
        if (position == queue->posted) return false;
        memcpy(into, queue->entries + position % queue->depth * bytes, bytes);
    } while (!atomic_compare_exchange_weak(&queue->taken, &position, position + 1));
    struct srq *srq = qp->is.srq;
    if (srq && srq->limit && queue->posted - queue->taken < srq->limit && atomic_exchange(&srq->limit, 0))
        raise_event(srq->object.owner, IBV_EVENT_SRQ_LIMIT_REACHED, srq->object.number);
    return true;
}

/* For a pair in the error state, under its receive lock. A shared queue keeps its entries. */
void flush_receives(struct qp *qp) {
    struct receive receive;
    while (!qp->is.srq && take_receive(qp, &receive))
        complete(qp, &(struct cqe){.wc = {.wr_id = receive.id, .status = IBV_WC_WR_FLUSH_ERR}, .is_receive = true}, true);
    if (qp->is.srq && !qp->receive.is_drained)
        raise_event(qp->object.owner, IBV_EVENT_QP_LAST_WQE_REACHED, qp->object.number);
    qp->receive.is_drained = true;
}
