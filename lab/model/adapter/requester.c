/* Works through a send queue in order: waits for the wire, retries, and completes. All under the send lock. */
#include "fabric.h"

#include <linux/futex.h>
#include <sys/syscall.h>

enum {
    /* Busy pairs take turns on a port, with this much each. */
    TURN_BYTES = 16 << 10,
    HEADER_BYTES = 64,
    ENDLESS_RNR_RETRIES = 7,
    /* A receiver that stays unready after so many tries is looked at less often, to spare the CPU. */
    PROMPT_RNR_RETRIES = 32,
    SLOW_RNR_NS = 2 * MILLISECOND,
    LOCKED_NS = 100 * MICROSECOND,
};

/* Has the timer thread look at the pair when it is due, or at once if it has failed. */
void set_timer(struct qp *qp) {
    if (!atomic_exchange(&qp->has_new_timer, true)) {
        qp->next_timer = fabric->new_timers;
        while (!atomic_compare_exchange_weak(&fabric->new_timers, &qp->next_timer, qp)) {}
    }
    if ((qp->is.state == IBV_QPS_ERR ? 0 : qp->send.due) < fabric->timer_sleeps_until) {
        fabric->timer_bell++;
        syscall(SYS_futex, &fabric->timer_bell, FUTEX_WAKE, 1, NULL, NULL, 0);
    }
}

static void wait_until(struct qp *qp, uint64_t time) {
    qp->send.due = time;
    set_timer(qp);
}

struct request *request_at(struct qp *qp, uint32_t place) {
    size_t index = (qp->send.first + place) % qp->is.attributes.cap.max_send_wr;
    return (struct request *)(qp->is.requests + index * qp->is.request_bytes);
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode) {
    switch (opcode) {
    case IBV_WR_RDMA_READ: return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
    default: return is_send(opcode) ? IBV_WC_SEND : IBV_WC_RDMA_WRITE;
    }
}

/* A request that fails completes even if it is not signalled. */
static void finish(struct qp *qp, enum ibv_wc_status status) {
    struct request *request = request_at(qp, 0);
    qp->send.psn = (qp->send.psn + packets_of(qp, request)) & PSN_MASK;
    qp->send.retries = qp->send.rnr_retries = 0;
    /* An empty queue starts over, so that most of its pages are never touched. */
    if (--qp->send.waiting) qp->send.first = (qp->send.first + 1) % qp->is.attributes.cap.max_send_wr;
    else qp->send.first = 0, qp->send.due = 0;
    if (status != IBV_WC_SUCCESS) qp->is.state = IBV_QPS_ERR;
    else if (!qp->is.signals_all && !(request->flags & IBV_SEND_SIGNALED)) return;
    struct cqe entry = {
        .wc = {.wr_id = request->id, .status = status, .opcode = completion_opcode(request->opcode)},
        .sends_done = qp->send.posted - qp->send.waiting,
        /* Programs seldom wait for the acknowledgement of a send, so that is not counted. */
        .hops = is_send(request->opcode) ? 0 : request->hops + 2,
    };
    if (fetches(request->opcode)) entry.wc.byte_len = request->length;
    complete(qp, &entry, false);
}

void flush_sends(struct qp *qp) {
    while (qp->send.waiting) finish(qp, IBV_WC_WR_FLUSH_ERR);
}

static uint64_t wire_ns(const struct port *port, uint64_t bytes) {
    return bytes * 8.0 / (fabric->options.gigabits * port->gigabits / fabric->fastest_gigabits);
}

/* Whether the request has had all its turns at both ports. If not, it waits for the next. */
static bool has_crossed(struct qp *qp, struct request *request) {
    struct port *near = qp->is.port, *far = qp->is.type == IBV_QPT_UD ? request->datagram_route.far : qp->is.route.far;
    uint64_t bytes = MIN(request->length + HEADER_BYTES - request->paced_bytes, TURN_BYTES);
    if (!fabric->options.gigabits || !bytes || !carries(near, far)) return true;
    struct port *from = fetches(request->opcode) ? far : near, *to = fetches(request->opcode) ? near : far;
    /* Not the present, or a timer thread that runs late would waste the wire. */
    uint64_t earliest = MAX(qp->send.due, request->posted_at);
    uint64_t sent = reserve(&from->sends_until, earliest, wire_ns(from, bytes));
    uint64_t received = reserve(&to->receives_until, earliest, wire_ns(to, bytes));
    request->paced_bytes += bytes;
    wait_until(qp, MAX(sent, received));
    return false;
}

static int transmit(struct qp *qp, struct request *request, uint8_t *rnr_timer) {
    struct span local = own_memory(request->sges, request->length);
    int answer = IBV_WC_SUCCESS;
    if (!(request->flags & IBV_SEND_INLINE)) {
        unsigned access = fetches(request->opcode) ? IBV_ACCESS_LOCAL_WRITE : 0;
        local.count = 0;
        for (int i = 0; i < request->sge_count; i++)
            if (!add_piece(&local, qp->object.owner, qp->is.pd, request->sges[i], access)) answer = IBV_WC_LOC_PROT_ERR;
    }
    bool is_datagram = qp->is.type == IBV_QPT_UD;
    const struct ibv_port_attr *port = &qp->is.port->attributes;
    if (request->length > (is_datagram ? mtu_bytes(port->active_mtu) : port->max_msg_sz)) answer = IBV_WC_LOC_LEN_ERR;
    if (is_atomic(request->opcode) && request->length != 8) answer = IBV_WC_LOC_LEN_ERR;
    if (answer == IBV_WC_SUCCESS)
        answer = is_datagram ? deliver_datagram(qp, request, &local) : respond(qp, request, &local, rnr_timer);
    let_go(&local);
    return answer;
}

/* The codes go 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 ms and so on, and 0 is the longest. */
static uint64_t rnr_ns(uint8_t code) {
    if (code == 0) code = 32;
    return 10ull * MICROSECOND * (code == 1 ? 1 : (2ull + code % 2) << (code / 2 - 1));
}

static void retry_when_ready(struct qp *qp, uint8_t rnr_timer) {
    uint8_t most = qp->is.attributes.rnr_retry;
    uint64_t naks = qp->send.rnr_retries < PROMPT_RNR_RETRIES ? 1 : MAX(SLOW_RNR_NS / rnr_ns(rnr_timer), 1);
    COUNT(qp->is.port, rnr_naks, naks);
    qp->send.retries = 0;
    if (qp->send.rnr_retries++ == most && most != ENDLESS_RNR_RETRIES) finish(qp, IBV_WC_RNR_RETRY_EXC_ERR);
    else wait_until(qp, now() + naks * rnr_ns(rnr_timer));
}

static void retry_after_timeout(struct qp *qp) {
    uint8_t timeout = qp->is.attributes.timeout;
    COUNT(qp->is.port, timeouts, 1);
    qp->send.retries++;
    wait_until(qp, timeout ? now() + (4096ull << timeout) : UINT64_MAX);
}

void run_send_queue(struct qp *qp) {
    if (qp->is.state < IBV_QPS_RTS || qp->object.owner->is_dead) return;
    while (qp->is.state == IBV_QPS_RTS && qp->send.waiting) {
        if (qp->send.due && now() < qp->send.due) return;
        if (qp->send.retries > qp->is.attributes.retry_cnt) {
            finish(qp, IBV_WC_RETRY_EXC_ERR);
            break;
        }
        struct request *request = request_at(qp, 0);
        if (!has_crossed(qp, request)) return;
        uint8_t rnr_timer = 0;
        int answer = transmit(qp, request, &rnr_timer);
        switch (answer) {
        case LOCKED: wait_until(qp, now() + LOCKED_NS); break;
        case NOT_READY: retry_when_ready(qp, rnr_timer); break;
        case NO_ANSWER: retry_after_timeout(qp); break;
        case OUT_OF_SEQUENCE: qp->send.retries++; break;
        default: finish(qp, answer);
        }
    }
    if (qp->is.state != IBV_QPS_ERR) return;
    flush_sends(qp);
    if (!try_lock(&qp->receive_lock)) return wait_until(qp, now() + LOCKED_NS);
    flush_receives(qp);
    unlock(&qp->receive_lock);
}
