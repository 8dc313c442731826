/* Tries edge cases of verbs between two queue pairs of the first device, and prints a line for each.
 * They are cases in which drivers agree, so Soft-RoCE and the model must both print probes.txt. */
#include "ends.h"

static struct adapter *adapter;
static struct end a, b;

static const char *verdict(int error) { return error ? "refused" : "accepted"; }
static const char *yes(int condition) { return condition ? "yes" : "no"; }
static const char *words(struct ibv_wc wc) { return (int)wc.status == NOTHING ? "nothing" : ibv_wc_status_str(wc.status); }
static const char *outcome(struct end *end) { return words(next(end)); }
static void fresh(void) { a = new_end(adapter), b = new_end(adapter); }
static void joined(void) { fresh(), join(&a, &b); }

static void say(const char *question, const char *answer) { printf("%s: %s\n", question, answer); }

static void states(void) {
    fresh();
    aim(&a, adapter, b.qp->qp_num);
    say("a receive in RESET", verdict(receive(&a, 0, piece(&a, 0, 8))));
    say("RESET to RTR", verdict(move(&a, IBV_QPS_RTR)));
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        int lacking = 0;
        for (int bit = 1; bit <= MASKS[state]; bit <<= 1)
            if (MASKS[state] & bit) lacking += !move_with(&a, state, MASKS[state] & ~bit);
        printf("to state %d: %d short masks accepted, ", state, lacking);
        printf("a foreign attribute %s, ", verdict(move_with(&a, state, MASKS[state] | IBV_QP_QKEY)));
        printf("an early send %s, ", verdict(transfer(&a, IBV_WR_SEND, 8, &b)));
        printf("the right mask %s\n", verdict(move(&a, state)));
    }
    say("RTS to INIT", verdict(move(&a, IBV_QPS_INIT)));
    say("RTS to ERR", verdict(move(&a, IBV_QPS_ERR)));
    say("ERR to RTS", verdict(move(&a, IBV_QPS_RTS)));
    say("ERR to RESET", verdict(move(&a, IBV_QPS_RESET)));
    b.attributes.port_num = 9;
    say("a port that is not there", verdict(move(&b, IBV_QPS_INIT)));
}

static void limits(void) {
    struct ibv_device_attr most;
    MUST(!ibv_query_device(adapter->context, &most));
    joined();
    say("too large a completion queue", verdict(!ibv_create_cq(adapter->context, most.max_cqe + 1, NULL, NULL, 0)));
    struct ibv_qp_init_attr deep = {.send_cq = a.cq, .recv_cq = a.cq, .cap = {most.max_qp_wr + 1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    say("too deep a send queue", verdict(!ibv_create_qp(adapter->pd, &deep)));
    uint32_t posted = 0;
    while (posted < 1000 && !receive(&a, posted, piece(&a, 0, 8))) posted++;
    /* Soft-RoCE takes more than it grants. */
    say("the receive queue fills, after at least what was granted", yes(posted >= a.granted.max_recv_wr && posted < 1000));
    for (posted = 0; posted < 1000 && !transfer(&a, IBV_WR_SEND, 8, &b);) posted++;
    say("the send queue fills, after at least what was asked for", yes(posted >= DEPTH && posted < 1000));
    MUST(!move(&a, IBV_QPS_ERR));
    joined();
    struct ibv_sge many[64];
    for (int i = 0; i < 64; i++) many[i] = piece(&a, i, 1);
    struct ibv_send_wr second = request(IBV_WR_RDMA_WRITE, many, &b), first = second, *bad;
    first.next = &second, second.num_sge = a.granted.max_send_sge + 1;
    say("a chain stops at too many pieces", yes(ibv_post_send(a.qp, &first, &bad) && bad == &second));
    say("what came before them", outcome(&a));
    say("destroying a completion queue in use", strerror(ibv_destroy_cq(a.cq)));
    say("destroying a channel in use", strerror(ibv_destroy_comp_channel(a.channel)));
    say("freeing a domain in use", strerror(ibv_dealloc_pd(adapter->pd)));
}

static const char *registration(void *start, int rights) {
    return ibv_reg_mr(adapter->pd, start, 4096, rights) ? "accepted" : strerror(errno);
}

static void registrations(void) {
    char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    say("remote writes without local ones", registration(a.memory, IBV_ACCESS_REMOTE_WRITE));
    say("relaxed ordering", registration(a.memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING));
    say("read-only memory, for reading", registration(page, IBV_ACCESS_REMOTE_READ));
    say("read-only memory, for writing", registration(page, IBV_ACCESS_LOCAL_WRITE));
    munmap(page, 4096);
    say("unmapped memory", registration(page, 0));
}

static void sends(void) {
    joined();
    memcpy(a.memory, "abcdefgh", 8);
    struct ibv_sge from[] = {piece(&a, 5, 3), piece(&a, 0, 4)}, into[] = {piece(&b, 10, 2), piece(&b, 0, 100)};
    struct ibv_recv_wr scattered = {.wr_id = 5, .sg_list = into, .num_sge = 2}, *bad;
    struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, from, &b);
    wr.num_sge = 2, wr.imm_data = 42;
    MUST(!ibv_post_recv(b.qp, &scattered, &bad) && !post(&a, wr));
    struct ibv_wc wc = next(&b);
    printf("gathered and scattered: %s, id %d, opcode %d, %u bytes, immediate %u, %s and %s\n", words(wc), (int)wc.wr_id,
           wc.opcode, wc.byte_len, wc.wc_flags & IBV_WC_WITH_IMM ? wc.imm_data : 0, b.memory + 10, b.memory);
    say("it names the receiving pair", yes(wc.qp_num == b.qp->qp_num));
    say("its sender", outcome(&a));
    wr = request(IBV_WR_SEND, NULL, &b);
    wr.num_sge = 0, wr.send_flags = 0;
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && !post(&a, wr));
    wc = next(&b);
    printf("an empty unsignalled send: %s, %u bytes, silent at the sender: %s\n", words(wc), wc.byte_len, yes(is_quiet(&a)));
    MUST(!transfer(&a, IBV_WR_SEND, 8, &b));
    say("a send waits for a receive", yes(is_quiet(&a)));
    MUST(!receive(&b, 0, piece(&b, 0, 8)));
    say("once there is one", outcome(&a));

    joined();
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && !transfer(&a, IBV_WR_SEND, 9, &b));
    say("too long a send fails at both ends", yes((int)next(&a).status > 0 && (int)next(&b).status > 0));
}

static void one_sided(void) {
    joined();
    memset(b.memory, 'r', 5000);
    MUST(!transfer(&a, IBV_WR_RDMA_READ, 5000, &b));
    struct ibv_wc wc = next(&a);
    printf("a read: %s, opcode %d, %u bytes, %zu arrived\n", words(wc), wc.opcode, wc.byte_len, strlen(a.memory));
    strcpy(a.memory, "written");
    MUST(!receive(&b, 0, piece(&b, 100, 1)) && !transfer(&a, IBV_WR_RDMA_WRITE_WITH_IMM, 8, &b));
    wc = next(&b);
    printf("a write with an immediate: %s, opcode %d, %u bytes, %s\n", words(wc), wc.opcode, wc.byte_len, b.memory);
    say("its sender", outcome(&a));
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, NULL, &b);
    wr.num_sge = wr.wr.rdma.rkey = 0;
    MUST(!post(&a, wr));
    say("an empty write with no key", outcome(&a));
    struct ibv_mr *moved = ibv_reg_mr_iova(adapter->pd, b.memory + 4096, 4096, 1 << 20, ALL_RIGHTS);
    struct ibv_sge sge = piece(&a, 0, 8);
    wr = request(IBV_WR_RDMA_WRITE, &sge, &b);
    wr.wr.rdma.rkey = moved->rkey, wr.wr.rdma.remote_addr = (1 << 20) + 16;
    MUST(!post(&a, wr) && next(&a).status == IBV_WC_SUCCESS);
    say("a region at another address", b.memory + 4096 + 16);
}

/* Joins fresh ends first, of which b has a region in that domain with those rights. */
static void trespass(const char *what, enum ibv_wr_opcode opcode, struct ibv_pd *pd, int rights, int offset, int is_stale) {
    joined();
    MUST(b.mr = ibv_reg_mr(pd, b.memory, 4096, rights));
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(opcode, &sge, &b);
    wr.wr.rdma.remote_addr += offset, wr.send_flags = 0;
    MUST((!is_stale || !ibv_dereg_mr(b.mr)) && !post(&a, wr));
    printf("%s, unsignalled: %s", what, outcome(&a));
    MUST(!post(&a, wr));
    printf(", then %s", outcome(&a));
    printf(", in state %d\n", state_of(&a));
}

static void keys(void) {
    struct ibv_pd *pd = adapter->pd;
    trespass("a write past the end", IBV_WR_RDMA_WRITE, pd, ALL_RIGHTS, 4089, 0);
    trespass("a read before the start", IBV_WR_RDMA_READ, pd, ALL_RIGHTS, -1, 0);
    trespass("a write without the right", IBV_WR_RDMA_WRITE, pd, IBV_ACCESS_REMOTE_READ, 0, 0);
    trespass("a read without the right", IBV_WR_RDMA_READ, pd, IBV_ACCESS_LOCAL_WRITE, 0, 0);
    trespass("a key of another domain", IBV_WR_RDMA_READ, ibv_alloc_pd(adapter->context), ALL_RIGHTS, 0, 0);
    trespass("a key that was deregistered", IBV_WR_RDMA_READ, pd, ALL_RIGHTS, 0, 1);
    joined();
    struct ibv_sge sge = piece(&a, BYTES - 4, 8);
    say("a local piece past the end is refused, or fails",
        yes(post(&a, request(IBV_WR_RDMA_WRITE, &sge, &b)) || next(&a).status == IBV_WC_LOC_PROT_ERR));
    fresh();
    b.attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    join(&a, &b);
    MUST(!transfer(&a, IBV_WR_RDMA_READ, 8, &b));
    say("a read from a pair that allows none", outcome(&a));
}

static void retries(void) {
    fresh();
    a.attributes.rnr_retry = 2;
    join(&a, &b);
    MUST(!transfer(&a, IBV_WR_SEND, 8, &b));
    say("a send with no receive", outcome(&a));
    fresh();
    a.attributes.timeout = 12, a.attributes.retry_cnt = 2;
    join(&a, &b);
    MUST(!ibv_destroy_qp(b.qp) && !transfer(&a, IBV_WR_RDMA_WRITE, 8, &b));
    say("a write to a pair that is gone", outcome(&a));
    fresh();
    a.attributes.timeout = 12, a.attributes.sq_psn = 100;
    join(&a, &b);
    a.memory[0] = 1;
    MUST(!transfer(&a, IBV_WR_RDMA_WRITE, 8, &b));
    /* The specification has it fail once its retries are used up. On Soft-RoCE it never completes. */
    say("a packet number that is ahead gets through", yes(next_within(&a, 10 * QUIET_MS).status == IBV_WC_SUCCESS || b.memory[0]));
    MUST(!move(&a, IBV_QPS_ERR));
}

static void flushes(void) {
    joined();
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, &b);
    for (wr.send_flags = 0; wr.wr_id < 3; wr.wr_id++) MUST(!post(&a, wr));
    MUST(!move(&a, IBV_QPS_ERR));
    for (int i = 0; i < 3; i++) {
        struct ibv_wc wc = next(&a);
        printf("unsignalled send %d: %s\n", (int)wc.wr_id, words(wc));
    }
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && !move(&b, IBV_QPS_ERR));
    say("a receive", outcome(&b));
}

static int is_notified(int limit_ms) {
    struct ibv_cq *cq;
    if (!is_readable(b.channel->fd, limit_ms)) return 0;
    MUST(!ibv_get_cq_event(b.channel, &cq, &(void *){0}) && cq == b.cq);
    return ibv_ack_cq_events(cq, 1), 1;
}

static void deliver(int flags) {
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, &b);
    wr.send_flags |= flags;
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && !post(&a, wr));
    MUST(next(&a).status == IBV_WC_SUCCESS && next(&b).status == IBV_WC_SUCCESS);
}

static void notifications(void) {
    joined();
    ibv_req_notify_cq(b.cq, 0), deliver(0);
    say("an armed queue notifies", yes(is_notified(PATIENCE_MS)));
    deliver(0);
    say("and again, unarmed", yes(is_notified(QUIET_MS)));
    ibv_req_notify_cq(b.cq, 1), deliver(0);
    say("armed for solicited sends, of another", yes(is_notified(QUIET_MS)));
    deliver(IBV_SEND_SOLICITED);
    say("and of one", yes(is_notified(PATIENCE_MS)));
}

static void overrun(void) {
    a = new_end(adapter), b = make_end(adapter, IBV_QPT_RC, 1, NULL);
    join(&a, &b);
    for (int i = 0; i < DEPTH; i++) MUST(!receive(&b, 0, piece(&b, 0, 8)));
    for (int i = 0; i <= b.cq->cqe; i++) MUST(!transfer(&a, IBV_WR_SEND, 8, &b));
    say("an overrun raises an event", yes(has_event(adapter, IBV_EVENT_CQ_ERR)));
}

static void datagrams(void) {
    a = make_end(adapter, IBV_QPT_UD, 64, NULL), b = make_end(adapter, IBV_QPT_UD, 64, NULL);
    for (struct end *end = &a; end; end = end == &a ? &b : NULL)
        MUST(!move_with(end, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) &&
             !move_with(end, IBV_QPS_RTR, 0) && !move_with(end, IBV_QPS_RTS, IBV_QP_SQ_PSN));
    struct ibv_ah_attr address = address_of(adapter, adapter);
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_SEND, &sge, &b);
    wr.wr.ud.ah = ibv_create_ah(adapter->pd, &address), wr.wr.ud.remote_qpn = b.qp->qp_num, wr.wr.ud.remote_qkey = 78;
    strcpy(a.memory, "payload");
    MUST(!receive(&b, 0, piece(&b, 0, 100)) && !post(&a, wr));
    say("a datagram with the wrong key", outcome(&a));
    say("it is dropped", yes(is_quiet(&b)));
    wr.wr.ud.remote_qkey = b.attributes.qkey;
    MUST(!post(&a, wr));
    struct ibv_wc wc = next(&b);
    printf("with the right one: %s, %u bytes, %s, names its sender: %s\n", words(wc), wc.byte_len, b.memory + 40,
           yes(wc.src_qp == a.qp->qp_num));
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    adapter = open_adapter(0);
    states(), limits(), registrations(), sends(), one_sided(), keys(), retries(), flushes(), notifications();
    overrun(), datagrams();
}
