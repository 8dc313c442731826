/* `fabric CHECK` checks one thing of the model that Soft-RoCE cannot show, mostly between a host's first two
 * adapters. It prints nothing if that holds. Only the least that something must take is judged by the clock. */
#include "ends.h"

#include <signal.h>
#include <sys/wait.h>

static struct adapter *near, *far;
static struct end a, b;

static void fault(const char *words) { MUST(!setenv("WORDS", words, 1) && !system("model-fabric $WORDS")); }
static void fresh(void) { a = new_end(near), b = new_end(far); }
static void open_both(void) { near = open_adapter(0), far = open_adapter(1), fresh(); }
static int succeeds(struct end *end) { return next(end).status == IBV_WC_SUCCESS; }

static void stopped(void) {
    struct card {
        struct adapter adapter;
        struct end end;
        struct ibv_mr mr;
        uint32_t number;
    } *cards = mmap(NULL, 2 * sizeof *cards, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    near = open_adapter(0), a = new_end(near);
    a.attributes.timeout = 10;
    cards[0] = (struct card){*near, .number = a.qp->qp_num};
    pid_t child = fork();
    if (!child) {
        far = open_adapter(1), b = new_end(far);
        cards[1] = (struct card){*far, b, *b.mr, b.qp->qp_num};
        aim(&b, &cards[0].adapter, cards[0].number), make_ready(&b);
        MUST(!receive(&b, 0, piece(&b, 100, 8)));
        raise(SIGSTOP);
        MUST(succeeds(&b) && !strcmp(b.memory + 100, "there"));
        exit(0);
    }
    int status;
    MUST(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    b = cards[1].end, b.mr = &cards[1].mr;
    aim(&a, &cards[1].adapter, cards[1].number), make_ready(&a);
    strcpy(a.memory, "there");
    MUST(!transfer(&a, IBV_WR_SEND, 8, &b) && succeeds(&a) && !transfer(&a, IBV_WR_RDMA_WRITE, 8, &b) && succeeds(&a));
    strcpy(a.memory, "gone");
    MUST(!transfer(&a, IBV_WR_RDMA_READ, BYTES, &b) && succeeds(&a) && !strcmp(a.memory, "there"));
    MUST(!kill(child, SIGCONT) && waitpid(child, &status, 0) == child && status == 0);
    MUST(!transfer(&a, IBV_WR_RDMA_READ, 8, &b) && next(&a).status == IBV_WC_RETRY_EXC_ERR);
}

static void cuts(void) {
    open_both();
    a.attributes.retry_cnt = 2;
    join(&a, &b);
    fault("cut node0 1");
    double start = milliseconds();
    MUST(!transfer(&a, IBV_WR_RDMA_WRITE, 8, &b) && next(&a).status == IBV_WC_RETRY_EXC_ERR);
    MUST(milliseconds() - start > 3 * 67 && !is_readable(far->context->async_fd, 0));

    /* The send arrives and its acknowledgement does not. It must not arrive again. */
    fresh();
    a.attributes.timeout = 17;
    join(&a, &b);
    fault("cut node0 1 tx");
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && !receive(&b, 0, piece(&b, 0, 8)) && !transfer(&a, IBV_WR_SEND, 8, &b));
    MUST(succeeds(&b) && is_quiet(&a));
    fault("heal node0 1");
    MUST(succeeds(&a) && is_quiet(&b));
}

static void events(void) {
    struct ibv_port_attr port;
    int count;
    open_both();
    fault("down node0 mlx5_1:1");
    MUST(has_event(far, IBV_EVENT_PORT_ERR) && !ibv_query_port(far->context, 1, &port) && port.state == IBV_PORT_DOWN);
    MUST(!system("grep -qx '1: DOWN' /sys/class/infiniband/mlx5_1/ports/1/state"));
    fault("heal node0 all");
    MUST(has_event(far, IBV_EVENT_PORT_ACTIVE) && !is_readable(near->context->async_fd, 0));
    fault("remove node0 mlx5_1");
    MUST(has_event(far, IBV_EVENT_DEVICE_FATAL) && access("/sys/class/infiniband/mlx5_1", F_OK));
    MUST(ibv_get_device_list(&count) && count == 1);
    fault("heal node0 1");
    MUST(move(&b, IBV_QPS_INIT) == EIO);
    open_both(), join(&a, &b);
    MUST(!transfer(&a, IBV_WR_RDMA_READ, 8, &b) && succeeds(&a));
}

static void isolated(void) {
    near = open_adapter(1), far = open_adapter(2), fresh();
    MUST(near->lid == far->lid && a.qp->qp_num == b.qp->qp_num);
    /* The address of b is also that of a itself, where b's key means nothing. */
    join(&a, &b);
    MUST(!transfer(&a, IBV_WR_RDMA_READ, 8, &b) && next(&a).status == IBV_WC_REM_ACCESS_ERR && state_of(&b) == IBV_QPS_RTS);
}

static void room(void) {
    open_both(), join(&a, &b);
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, &b);
    for (uint32_t i = 1; i <= a.granted.max_send_wr; i++) {
        wr.send_flags = i == a.granted.max_send_wr ? IBV_SEND_SIGNALED : 0;
        MUST(!post(&a, wr));
    }
    MUST(post(&a, wr) == ENOMEM && succeeds(&a) && !post(&a, wr));
    for (uint32_t i = 0; i < b.granted.max_recv_wr; i++) MUST(!receive(&b, i, piece(&b, 0, 8)));
    MUST(!transfer(&a, IBV_WR_SEND, 8, &b) && receive(&b, 0, piece(&b, 0, 8)) == ENOMEM);
    MUST(succeeds(&b) && !receive(&b, 0, piece(&b, 0, 8)));
}

static void shared(void) {
    open_both();
    struct ibv_srq *srq = ibv_create_srq(far->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}});
    b = make_end(far, IBV_QPT_RC, 64, srq), join(&a, &b);
    for (int i = 0; i < 3; i++) MUST(!receive(&b, i, piece(&b, 0, 8)));
    MUST(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
    MUST(!transfer(&a, IBV_WR_SEND, 8, &b) && succeeds(&a) && has_event(far, IBV_EVENT_SRQ_LIMIT_REACHED));
    MUST(!move(&b, IBV_QPS_ERR) && has_event(far, IBV_EVENT_QP_LAST_WQE_REACHED));
    /* The other receives are not flushed, and the completion that was not polled goes with its pair. */
    MUST(!ibv_destroy_qp(b.qp) && is_quiet(&b));
}

static void atomics(void) {
    open_both(), join(&a, &b);
    uint64_t *old = (uint64_t *)a.memory, *word = (uint64_t *)b.memory;
    struct ibv_sge sge = piece(&a, 0, 8);
    struct ibv_send_wr wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, &sge, &b);
    wr.wr.atomic.rkey = b.mr->rkey, wr.wr.atomic.compare_add = *word = 5, wr.wr.atomic.swap = 99;
    MUST(!post(&a, wr) && succeeds(&a) && *old == 5 && *word == 10);
    wr.opcode = IBV_WR_ATOMIC_CMP_AND_SWP;
    MUST(!post(&a, wr) && succeeds(&a) && *old == 10 && *word == 10);
    wr.wr.atomic.compare_add = 10;
    MUST(!post(&a, wr) && succeeds(&a) && *word == 99);
}

/* With --memlock 1024. */
static void memlock(void) {
    near = open_adapter(0), a = new_end(near);
    struct ibv_qp_init_attr wanted = {.send_cq = a.cq, .recv_cq = a.cq, .cap = {64, 0, 1, 0, 188}, .qp_type = IBV_QPT_RC};
    int pairs = 0;
    while (pairs < 100 && ibv_create_qp(near->pd, &wanted)) pairs++;
    /* 64 KiB of memory, 128 of completions and 8 of the first pair leave room for 25 send queues of 32. */
    MUST(errno == ENOMEM && pairs == 25 && !ibv_reg_mr(near->pd, a.memory, BYTES, 0) && errno == ENOMEM);
    MUST(!ibv_dereg_mr(a.mr) && ibv_reg_mr(near->pd, a.memory, BYTES, 0));
}

/* With --gigabits 0.01 --firmware-us 2000. */
static void slow(void) {
    double start = milliseconds();
    open_both(), join(&a, &b);
    MUST(milliseconds() - start > 6 * 2);
    struct end c = new_end(near), d = new_end(far);
    join(&c, &d);
    start = milliseconds();
    MUST(!transfer(&a, IBV_WR_RDMA_WRITE, BYTES, &b) && !transfer(&c, IBV_WR_RDMA_WRITE, BYTES, &d));
    MUST(succeeds(&a) && succeeds(&c) && milliseconds() - start > 2 * BYTES * 8 / 1e4);
}

static void no_inline(void) {
    open_both(), join(&a, &b);
    struct ibv_sge sge = {(uintptr_t) "keyless", 8, 0};
    struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, &sge, &b);
    wr.send_flags |= IBV_SEND_INLINE;
    MUST(a.granted.max_inline_data == 0 && post(&a, wr) == EINVAL);
}

static void no_srq(void) {
    MUST(!ibv_create_srq(open_adapter(0)->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}}) && errno == EOPNOTSUPP);
}

/* Memory as the tests' GPU drivers make it. */
static char *allocate_on_gpu(size_t bytes, int *file, char **inside) {
    MUST(!ftruncate(*file = memfd_create("test-gpu", 0), bytes));
    *inside = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *file, 0);
    return mmap(NULL, bytes, PROT_NONE, MAP_SHARED, *file, 0);
}

/* With --refuse-gpu 8192. */
static void gpu(void) {
    int file;
    char *inside;
    open_both(), join(&a, &b);
    b.memory = allocate_on_gpu(BYTES, &file, &inside) + 5000;
    for (int way = 0; way < 2; way++) {
        MUST(b.mr = way ? ibv_reg_dmabuf_mr(far->pd, 5000, 8, (uintptr_t)b.memory, file, ALL_RIGHTS)
                        : ibv_reg_mr(far->pd, b.memory, 8, ALL_RIGHTS));
        a.memory[0] = 1 + way;
        MUST(!transfer(&a, IBV_WR_RDMA_WRITE, 8, &b) && succeeds(&a) && inside[5000] == 1 + way);
    }
    char *refused = allocate_on_gpu(8192, &file, &inside);
    MUST(!ibv_reg_mr(far->pd, refused, 8, 0) && !ibv_reg_dmabuf_mr(far->pd, 0, 8, 0, file, 0));
}

/* The test reads the counters. */
static void counted(void) {
    open_both(), join(&a, &b);
    struct ibv_sge sge = piece(&a, 0, 100);
    struct ibv_send_wr read = request(IBV_WR_RDMA_READ, &sge, &b), write = request(IBV_WR_RDMA_WRITE, &sge, &b);
    write.next = &read, write.send_flags = 0;
    MUST(!post(&a, write) && succeeds(&a) && !transfer(&a, IBV_WR_SEND, 7, &b));
    MUST(!receive(&b, 0, piece(&b, 0, 8)) && succeeds(&b));
}

int main(int argc, char **argv) {
#define CHECK(name) if (argc == 2 && !strcmp(argv[1], #name)) return name(), 0
    CHECK(stopped); CHECK(cuts); CHECK(events); CHECK(isolated); CHECK(room); CHECK(shared); CHECK(atomics);
    CHECK(memlock); CHECK(slow); CHECK(no_inline); CHECK(no_srq); CHECK(gpu); CHECK(counted);
    return fputs("no such check\n", stderr), 2;
}
