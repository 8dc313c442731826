/* What the far adapter does with a request, under the receive lock of the pair that it is for. */
#include "fabric.h"

#include <arpa/inet.h>

uint32_t packets_of(const struct qp *qp, const struct request *request) {
    return request->length ? howmany(request->length, mtu_bytes(qp->is.attributes.path_mtu)) : 1;
}

/* The pair, locked, if it would take a packet. Otherwise null, with the answer. */
static struct qp *reach(struct qp *from, struct port *far, uint32_t number, int *answer) {
    *answer = NO_ANSWER;
    /* Only the first partition key is set. */
    if (!carries(from->is.port, far) || from->is.attributes.pkey_index) return NULL;
    struct qp *qp = find_object(far->device, QP, number);
    if (!qp) return NULL;
    if (!try_lock(&qp->receive_lock)) return *answer = LOCKED, NULL;
    bool is_ready = qp->object.number == number && (qp->is.state == IBV_QPS_RTR || qp->is.state == IBV_QPS_RTS);
    if (is_ready && !qp->object.owner->is_dead && qp->is.type == from->is.type && qp->is.port == far &&
        !qp->is.attributes.pkey_index)
        return qp;
    unlock(&qp->receive_lock);
    return NULL;
}

static void fail(struct qp *qp) {
    qp->is.state = IBV_QPS_ERR;
    flush_receives(qp);
    set_timer(qp);
}

/* For an error that no completion tells the responder of. */
static int refuse(struct qp *qp, enum ibv_wc_status status) {
    enum ibv_event_type type = status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR;
    raise_event(qp->object.owner, type, qp->object.number);
    fail(qp);
    return status;
}

static void count_bytes(struct port *from, struct port *to, uint64_t bytes) {
    COUNT(from, bytes_sent, bytes);
    COUNT(to, bytes_received, bytes);
}

static struct cqe arrival(const struct qp *from, const struct request *request, const struct receive *receive) {
    struct cqe entry = {
        .wc = {.wr_id = receive->id, .byte_len = request->length, .src_qp = from->object.last_number,
               .opcode = is_send(request->opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
               .slid = from->is.port->attributes.lid},
        .is_receive = true,
        .hops = request->hops + 1,
    };
    if (request->opcode != IBV_WR_SEND) entry.wc.wc_flags = IBV_WC_WITH_IMM, entry.wc.imm_data = request->immediate;
    return entry;
}

/* Fills a receive with the header, if there is one, and the data. Then it completes it. */
static int scatter(struct qp *qp, const struct receive *receive, struct cqe *entry, struct ibv_grh *header,
                   const struct request *request, struct span *data) {
    struct span into;
    uint64_t room = 0;
    int answer = IBV_WC_SUCCESS;
    into.count = into.held = 0;
    for (int i = 0; i < receive->sge_count && room < entry->wc.byte_len; i++) {
        struct ibv_sge piece = receive->sges[i];
        room += piece.length = MIN(piece.length, entry->wc.byte_len - room);
        if (!add_piece(&into, qp->object.owner, qp->is.receives->pd, piece, IBV_ACCESS_LOCAL_WRITE))
            entry->wc.status = IBV_WC_LOC_PROT_ERR, answer = IBV_WC_REM_OP_ERR;
    }
    if (room < entry->wc.byte_len) entry->wc.status = IBV_WC_LOC_LEN_ERR, answer = IBV_WC_REM_INV_REQ_ERR;
    if (answer == IBV_WC_SUCCESS) {
        if (header) {
            struct span first = own_memory(header, GRH_BYTES);
            copy(&into, &first, GRH_BYTES, qp->is.port);
        }
        /* The sender or the receiver has just ended. A shared queue's entry must not go missing for that. */
        if (!copy(&into, data, request->length, qp->is.port)) entry->wc.status = IBV_WC_WR_FLUSH_ERR, answer = NO_ANSWER;
    }
    let_go(&into);
    complete(qp, entry, request->flags & IBV_SEND_SOLICITED);
    if (answer != IBV_WC_SUCCESS) fail(qp);
    return answer;
}

static bool apply_atomic(struct qp *qp, const struct request *request, const struct span *target) {
    pthread_mutex_t *mutex = &device_of(&qp->object)->atomic_lock;
    uint64_t *old = &qp->receive.last_atomic, new;
    struct span got = own_memory(old, 8), put = own_memory(&new, 8), source = *target, sink = *target;
    lock(mutex);
    bool is_alive = copy(&got, &source, 8, qp->is.port);
    bool adds = request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    new = adds ? *old + request->compare_add : request->swap;
    if (is_alive && (adds || *old == request->compare_add)) is_alive = copy(&sink, &put, 8, qp->is.port);
    unlock(mutex);
    return is_alive;
}

static int access_memory(struct qp *qp, struct qp *from, const struct request *request, struct span *local,
                         bool is_heard) {
    bool reads = request->opcode == IBV_WR_RDMA_READ, atomic = is_atomic(request->opcode);
    unsigned access = reads ? IBV_ACCESS_REMOTE_READ : atomic ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_WRITE;
    if (!(qp->is.attributes.qp_access_flags & access) || (atomic && request->remote_address % 8) ||
        (fetches(request->opcode) && !qp->is.attributes.max_dest_rd_atomic))
        return refuse(qp, IBV_WC_REM_INV_REQ_ERR);
    struct span target;
    target.count = target.held = 0;
    struct ibv_sge piece = {request->remote_address, request->length, request->remote_key};
    struct receive receive;
    bool takes_receive = request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM, is_alive = true;
    int answer = IBV_WC_SUCCESS;
    if (!add_piece(&target, qp->object.owner, qp->is.pd, piece, access)) answer = refuse(qp, IBV_WC_REM_ACCESS_ERR);
    else if (takes_receive && !take_receive(qp, &receive)) answer = NOT_READY;
    else if (atomic) is_alive = apply_atomic(qp, request, &target);
    else if (!reads) is_alive = copy(&target, local, request->length, qp->is.port);
    else if (is_heard) is_alive = copy(local, &target, request->length, qp->is.port);
    let_go(&target);
    if (answer == IBV_WC_SUCCESS && takes_receive) {
        struct cqe entry = arrival(from, request, &receive);
        complete(qp, &entry, request->flags & IBV_SEND_SOLICITED);
    }
    return is_alive ? answer : NO_ANSWER;
}

static int execute(struct qp *qp, struct qp *from, const struct request *request, struct span *local, bool is_heard) {
    enum ibv_mtu ours = qp->is.attributes.path_mtu, theirs = from->is.attributes.path_mtu;
    if (ours != theirs && request->length > mtu_bytes(MIN(ours, theirs))) return refuse(qp, IBV_WC_REM_INV_REQ_ERR);
    if (!is_send(request->opcode)) return access_memory(qp, from, request, local, is_heard);
    struct receive receive;
    if (!take_receive(qp, &receive)) return NOT_READY;
    struct cqe entry = arrival(from, request, &receive);
    return scatter(qp, &receive, &entry, NULL, request, local);
}

/* A request can take effect although its answer is lost. When it comes again, only a read is repeated. */
static int answer_in_order(struct qp *qp, struct qp *from, const struct request *request, struct span *local) {
    bool is_heard = carries(qp->is.port, from->is.port) && qp->is.attributes.dest_qp_num == from->object.last_number;
    uint32_t ahead = (from->send.psn - qp->receive.psn) & PSN_MASK;
    int answer = IBV_WC_SUCCESS;
    if (qp->is.state == IBV_QPS_RTR && !qp->receive.is_established) {
        qp->receive.is_established = true;
        raise_event(qp->object.owner, IBV_EVENT_COMM_EST, qp->object.number);
    }
    if (ahead && ahead <= PSN_MASK / 2) answer = OUT_OF_SEQUENCE;
    else if (!ahead || request->opcode == IBV_WR_RDMA_READ) answer = execute(qp, from, request, local, is_heard);
    if (answer == IBV_WC_SUCCESS) {
        if (!ahead) qp->receive.psn = (qp->receive.psn + packets_of(from, request)) & PSN_MASK;
        if (!fetches(request->opcode)) count_bytes(from->is.port, qp->is.port, request->length);
        else if (is_heard) count_bytes(qp->is.port, from->is.port, request->length);
        if (is_atomic(request->opcode) && is_heard) {
            struct span old = own_memory(&qp->receive.last_atomic, 8);
            copy(local, &old, 8, from->is.port);
        }
    }
    return is_heard ? answer : NO_ANSWER;
}

int respond(struct qp *from, const struct request *request, struct span *local, uint8_t *rnr_timer) {
    int answer;
    struct qp *qp = reach(from, from->is.route.far, from->is.attributes.dest_qp_num, &answer);
    if (!qp) return answer;
    /* A packet names the port that it is from, but not the pair. */
    if (qp->is.route.far == from->is.port) answer = answer_in_order(qp, from, request, local);
    *rnr_timer = qp->is.attributes.min_rnr_timer;
    unlock(&qp->receive_lock);
    return answer;
}

static struct ibv_grh global_header(const struct route *route, uint64_t length) {
    struct ibv_grh header = {htonl(6u << 28 | route->traffic_class << 20), htons(length), 0x1b, 64, route->source.gid,
                             route->destination};
    if (route->source.gid_type != IBV_GID_TYPE_ROCE_V2 || !IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&route->destination))
        return header;
    /* RoCE v2 over IPv4 leaves its own header in the second half. */
    uint8_t bytes[GRH_BYTES] = {[20] = 0x45, route->traffic_class, [28] = 64, IPPROTO_UDP};
    memcpy(bytes + 32, route->source.gid.raw + 12, 4);
    memcpy(bytes + 36, route->destination.raw + 12, 4);
    return memcpy(&header, bytes, sizeof header), header;
}

/* The sender never learns what became of a datagram. */
int deliver_datagram(struct qp *from, const struct request *request, struct span *local) {
    const struct route *route = &request->datagram_route;
    int answer;
    struct qp *qp = reach(from, route->far, request->remote_qp, &answer);
    if (answer == LOCKED) return LOCKED;
    /* A key with its top bit set stands for the sender's own. */
    uint32_t key = request->remote_key >> 31 ? from->is.attributes.qkey : request->remote_key;
    struct receive receive;
    if (qp && key == qp->is.attributes.qkey && take_receive(qp, &receive)) {
        struct ibv_grh header = global_header(route, request->length);
        struct cqe entry = arrival(from, request, &receive);
        entry.wc.byte_len += GRH_BYTES;
        entry.wc.wc_flags |= route->is_global ? IBV_WC_GRH : 0;
        entry.wc.sl = route->service_level;
        scatter(qp, &receive, &entry, &header, request, local);
        count_bytes(from->is.port, qp->is.port, request->length);
    } else {
        COUNT(from->is.port, datagrams_dropped, 1);
    }
    if (qp) unlock(&qp->receive_lock);
    return IBV_WC_SUCCESS;
}
