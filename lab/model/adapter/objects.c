/* An adapter's tables of objects. Each adapter numbers its own, so two can have a queue pair of one number. */
#include "fabric.h"

/* A number is a slot and a generation, so a stale one comes round again only after this many uses of its slot. */
enum { GENERATIONS = 128, MOST_SLOTS = 1 << 20 };

static const size_t SIZES[KINDS] = {
    [CONTEXT] = sizeof(struct context), [QP] = sizeof(struct qp), [CQ] = sizeof(struct cq),
    [SRQ] = sizeof(struct srq), [MR] = sizeof(struct mr),
};

void init_tables(struct device *device) {
    init_lock(&device->lock);
    init_lock(&device->atomic_lock);
    for (int kind = 0; kind < KINDS; kind++) device->tables[kind].slots = allocate(MOST_SLOTS * sizeof(void *));
}

static uint32_t most_objects(const struct device *device, enum kind kind) {
    const struct ibv_device_attr *limits = &device->driver.limits;
    int most[KINDS] = {MOST_SLOTS, limits->max_qp, limits->max_cq, limits->max_srq, limits->max_mr};
    /* Slot 0 stays empty, and the number of a queue pair has 24 bits. */
    return MIN(most[kind], (kind == QP ? (1 << 24) / GENERATIONS : MOST_SLOTS) - 1);
}

static struct object *add_slot(struct device *device, enum kind kind) {
    struct table *table = &device->tables[kind];
    if (table->used == most_objects(device, kind)) return NULL;
    struct object *object = allocate_zeroed(SIZES[kind]);
    /* Keys differ between adapters, so that one which is given to the wrong adapter fails. */
    int generation = kind == MR ? (device->index * 13 + device->host->index) % GENERATIONS : 0;
    object->last_number = (table->used + 1) * GENERATIONS + generation;
    if (kind == QP) {
        init_lock(&((struct qp *)object)->send_lock);
        init_lock(&((struct qp *)object)->receive_lock);
    }
    table->slots[table->used + 1] = object;
    table->used++;
    return object;
}

/* Null if the table is full. Nobody finds the object until it is published. */
void *new_object(struct device *device, enum kind kind, void *user) {
    struct table *table = &device->tables[kind];
    lock(&device->lock);
    struct object *object = table->free;
    if (object) table->free = object->next_free;
    else object = add_slot(device, kind);
    unlock(&device->lock);
    if (object) object->user = user;
    return object;
}

void publish(struct object *object, struct context *owner) {
    uint32_t last = object->last_number;
    object->last_number = last - last % GENERATIONS + (last + 1) % GENERATIONS;
    object->owner = owner;
    object->number = object->last_number;
}

void *find_object(struct device *device, enum kind kind, uint32_t number) {
    struct table *table = &device->tables[kind];
    uint32_t slot = number / GENERATIONS;
    return slot && slot <= table->used && table->slots[slot]->number == number ? table->slots[slot] : NULL;
}

static void for_each_owned(struct context *owner, enum kind kind, void (*visit)(struct object *, enum kind)) {
    struct table *table = &owner->device->tables[kind];
    for (uint32_t slot = 1; slot <= table->used; slot++)
        if (table->slots[slot]->owner == owner) visit(table->slots[slot], kind);
}

static void wait_for_transfers(struct object *object, enum kind kind) {
    struct qp *qp = (struct qp *)object;
    (void)kind;
    lock(&qp->send_lock);
    lock(&qp->receive_lock);
    unlock(&qp->receive_lock);
    unlock(&qp->send_lock);
}

static void free_receives(struct receive_queue *queue) { release(queue->entries, queue->depth * receive_bytes(queue)); }

static void close_qp(struct qp *qp) {
    lock(&qp->send_lock);
    lock(&qp->receive_lock);
    qp->is.state = IBV_QPS_RESET;
    qp->send.waiting = 0;
    unlock(&qp->receive_lock);
    unlock(&qp->send_lock);
    release(qp->is.requests, (size_t)qp->is.attributes.cap.max_send_wr * qp->is.request_bytes);
    if (!qp->is.srq) {
        free_receives(qp->is.receives);
        release(qp->is.receives, sizeof *qp->is.receives);
    }
}

/* Once this returns, no transfer uses the object. */
void free_object(struct object *object, enum kind kind) {
    struct device *device = device_of(object);
    object->number = 0;
    if (kind == QP) close_qp((struct qp *)object);
    if (kind == SRQ) free_receives(&((struct srq *)object)->queue);
    if (kind == CQ) release(((struct cq *)object)->entries, (((struct cq *)object)->mask + 1) * sizeof(struct cqe));
    /* A process that was killed never lowers the count, so the wait is for the locks under which regions are used. */
    if (kind == MR && ((struct mr *)object)->users) for_each_owned(object->owner, QP, wait_for_transfers);
    lock(&device->lock);
    object->owner = NULL;
    object->next_free = device->tables[kind].free;
    device->tables[kind].free = object;
    unlock(&device->lock);
}

/* As the kernel does when a device is closed, or its process ends. */
void free_context(struct context *context) {
    for (enum kind kind = QP; kind < KINDS; kind++) for_each_owned(context, kind, free_object);
    free_object(&context->object, CONTEXT);
}
