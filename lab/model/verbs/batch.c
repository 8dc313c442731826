/* The ibv_wr_ calls, which perftest uses. They build a chain of work requests, and post it at the end. */
#include "library.h"

enum { MOST_INLINE_BYTES = 1024 };

struct item {
    struct ibv_send_wr wr;
    struct ibv_sge sges[MOST_SGES];
    char data[MOST_INLINE_BYTES];
};

struct batch {
    /* Held from the start to the end. */
    pthread_mutex_t lock;
    struct item *items;
    size_t count, room;
    int error;
};

static struct batch *batch_of(struct ibv_qp_ex *qp) { return ((struct user_qp *)qp)->batch; }
static struct item *last(struct ibv_qp_ex *qp) { return &batch_of(qp)->items[batch_of(qp)->count - 1]; }

static void start(struct ibv_qp_ex *qp) {
    pthread_mutex_lock(&batch_of(qp)->lock);
    batch_of(qp)->count = batch_of(qp)->error = 0;
}

static void abandon(struct ibv_qp_ex *qp) { pthread_mutex_unlock(&batch_of(qp)->lock); }

static int post(struct ibv_qp_ex *qp) {
    struct batch *batch = batch_of(qp);
    struct ibv_send_wr *first = NULL, *bad;
    /* Items move as the batch grows, so they get their pointers only now. */
    for (size_t i = batch->count; i--;) {
        struct item *item = &batch->items[i];
        if (item->wr.send_flags & IBV_SEND_INLINE) item->sges[0].addr = (uintptr_t)item->data;
        item->wr.next = first, item->wr.sg_list = item->sges;
        first = &item->wr;
    }
    int error = batch->error ?: post_send(&qp->qp_base, first, &bad);
    abandon(qp);
    return error;
}

static struct ibv_send_wr *add(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode, uint32_t key, uint64_t address) {
    struct batch *batch = batch_of(qp);
    if (batch->count++ == batch->room) batch->items = reallocarray(batch->items, ++batch->room, sizeof(struct item));
    struct ibv_send_wr *wr = &last(qp)->wr;
    *wr = (struct ibv_send_wr){.wr_id = qp->wr_id, .opcode = opcode, .send_flags = qp->wr_flags & ~IBV_SEND_INLINE};
    if (is_atomic(opcode)) wr->wr.atomic.rkey = key, wr->wr.atomic.remote_addr = address;
    else wr->wr.rdma.rkey = key, wr->wr.rdma.remote_addr = address;
    return wr;
}

static void add_send(struct ibv_qp_ex *qp) { add(qp, IBV_WR_SEND, 0, 0); }
static void add_send_imm(struct ibv_qp_ex *qp, __be32 value) { add(qp, IBV_WR_SEND_WITH_IMM, 0, 0)->imm_data = value; }
static void add_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address) { add(qp, IBV_WR_RDMA_READ, key, address); }
static void add_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address) { add(qp, IBV_WR_RDMA_WRITE, key, address); }

static void add_write_imm(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 value) {
    add(qp, IBV_WR_RDMA_WRITE_WITH_IMM, key, address)->imm_data = value;
}

static void add_fetch_add(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint64_t more) {
    add(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, key, address)->wr.atomic.compare_add = more;
}

static void add_compare_swap(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint64_t old, uint64_t new) {
    struct ibv_send_wr *wr = add(qp, IBV_WR_ATOMIC_CMP_AND_SWP, key, address);
    wr->wr.atomic.compare_add = old, wr->wr.atomic.swap = new;
}

static void set_destination(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t number, uint32_t key) {
    struct ibv_send_wr *wr = &last(qp)->wr;
    wr->wr.ud.ah = ah, wr->wr.ud.remote_qpn = number, wr->wr.ud.remote_qkey = key;
}

static void set_sges(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *sges) {
    memcpy(last(qp)->sges, sges, MIN(count, MOST_SGES) * sizeof *sges);
    last(qp)->wr.num_sge = count;
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length) {
    set_sges(qp, 1, &(struct ibv_sge){address, length, key});
}

static void set_inline_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *pieces) {
    struct item *item = last(qp);
    size_t length = 0;
    for (size_t i = 0; i < count; length += pieces[i++].length) {
        if (pieces[i].length > MOST_INLINE_BYTES - length) return (void)(batch_of(qp)->error = ENOMEM);
        memcpy(item->data + length, pieces[i].addr, pieces[i].length);
    }
    item->wr.send_flags |= IBV_SEND_INLINE;
    set_sge(qp, 0, 0, length);
}

static void set_inline(struct ibv_qp_ex *qp, void *data, size_t length) {
    set_inline_list(qp, 1, &(struct ibv_data_buf){data, length});
}

struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *asked) {
    uint32_t mask = asked->comp_mask & ~(asked->create_flags ? 0 : IBV_QP_INIT_ATTR_CREATE_FLAGS);
    bool has_batch = mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    if ((mask & ~IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != IBV_QP_INIT_ATTR_PD) return failure(EOPNOTSUPP);
    /* Of the modelled providers, only mlx5 has these calls. */
    if (has_batch && (shared_context(context)->device->driver.kind != MLX5 ||
                      asked->send_ops_flags >= IBV_QP_EX_WITH_LOCAL_INV))
        return failure(EOPNOTSUPP);
    struct user_qp *user = (struct user_qp *)ibv_create_qp(asked->pd, (struct ibv_qp_init_attr *)asked);
    if (!user || !has_batch) return (struct ibv_qp *)user;
    user->batch = calloc(1, sizeof *user->batch);
    user->verbs = (struct ibv_qp_ex){
        .qp_base = user->verbs.qp_base, .wr_start = start, .wr_complete = post, .wr_abort = abandon,
        .wr_send = add_send, .wr_send_imm = add_send_imm, .wr_rdma_read = add_read, .wr_rdma_write = add_write,
        .wr_rdma_write_imm = add_write_imm, .wr_atomic_fetch_add = add_fetch_add, .wr_atomic_cmp_swp = add_compare_swap,
        .wr_set_ud_addr = set_destination, .wr_set_sge = set_sge, .wr_set_sge_list = set_sges,
        .wr_set_inline_data = set_inline, .wr_set_inline_data_list = set_inline_list,
    };
    return &user->verbs.qp_base;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) {
    return ((struct user_qp *)qp)->batch ? (struct ibv_qp_ex *)qp : NULL;
}

void free_batch(struct batch *batch) {
    if (batch) free(batch->items);
    free(batch);
}
