/* Completion queues, as their owner sees them. */
#include "library.h"

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    struct context *owner = shared_context(context);
    size_t pinned_bytes;
    int error = size_cq(&owner->device->driver, &entries, &pinned_bytes) ?: run_commands(context, 1);
    if (error || vector < 0 || vector >= context->num_comp_vectors) return failure(error ?: EINVAL);
    if (!pin(pinned_bytes)) return failure(ENOMEM);
    struct user_cq *user = calloc(1, sizeof *user);
    struct cq *cq = user->shared = new_object(owner->device, CQ, user);
    if (!cq) return unpin(pinned_bytes), free(user), failure(ENOMEM);
    cq->capacity = entries, cq->mask = power_of_two(entries) - 1, cq->channel_fd = channel ? channel->fd : -1;
    cq->entries = allocate_zeroed((cq->mask + 1) * sizeof(struct cqe));
    owner->device->ports->counts.completion_vector = vector;
    cq->is_overrun = false;
    cq->arming = UNARMED;
    cq->head = cq->tail = 0;
    publish(&cq->object, owner);
    user->verbs = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context, .cqe = entries};
    user->pinned_bytes = pinned_bytes;
    if (channel) __atomic_fetch_add(&channel->refcnt, 1, __ATOMIC_SEQ_CST);
    return &user->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    struct user_cq *user = (struct user_cq *)cq;
    int error = run_destroy_command(cq->context, 1) ?: status(user->users ? EBUSY : 0);
    if (error) return error;
    free_object(&user->shared->object, CQ);
    wait_for_acks(&cq->mutex, &cq->cond, &cq->comp_events_completed, &user->events_got);
    wait_for_acks(&cq->mutex, &cq->cond, &cq->async_events_completed, &user->async_events_got);
    if (cq->channel) __atomic_fetch_sub(&cq->channel->refcnt, 1, __ATOMIC_SEQ_CST);
    unpin(user->pinned_bytes);
    free(user);
    return 0;
}

static struct cqe *entry_at(struct cq *cq, uint64_t position) {
    struct cqe *entry = &cq->entries[position & cq->mask];
    return entry->turn == position + 1 ? entry : NULL;
}

/* A queue has room again only once a completion has been polled, which also covers the unsignalled sends before it. */
static void retire(const struct cqe *entry) {
    if (entry->is_receive) entry->qp->is.receives->retired++;
    else entry->qp->send.retired = entry->sends_done;
}

int poll_cq(struct ibv_cq *verbs, int room, struct ibv_wc *into) {
    struct user_cq *user = (struct user_cq *)verbs;
    struct cq *cq = user->shared;
    if (!entry_at(cq, cq->head)) return 0;
    struct device *device = device_of(&cq->object);
    int count = 0;
    pthread_mutex_lock(&user->lock);
    uint64_t position = cq->head;
    for (struct cqe *entry; count < room && (entry = entry_at(cq, position)); position++) {
        if (entry->is_discarded) continue;
        if (device->driver.kind != HFI1) retire(entry);
        if (entry->hops > device->host->hops) atomic_store_explicit(&device->host->hops, entry->hops, memory_order_relaxed);
        into[count++] = entry->wc;
    }
    cq->head = position;
    pthread_mutex_unlock(&user->lock);
    return count;
}

/* Completions that are there already raise no event. */
int req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    struct cq *cq = ((struct user_cq *)verbs)->shared;
    if (solicited_only) atomic_compare_exchange_strong(&cq->arming, &(enum arming){UNARMED}, FOR_SOLICITED);
    else cq->arming = FOR_ANY;
    return 0;
}

static void discard_from(struct user_cq *user, struct qp *qp) {
    struct cq *cq = user->shared;
    pthread_mutex_lock(&user->lock);
    for (uint64_t position = cq->head; position < cq->tail; position++) {
        struct cqe *entry = entry_at(cq, position);
        if (!entry || entry->qp != qp || entry->is_discarded) continue;
        retire(entry);
        entry->is_discarded = true;
    }
    pthread_mutex_unlock(&user->lock);
}

/* The providers do so when a pair is reset or destroyed, even with receives from a shared queue. */
void discard_completions(struct ibv_qp *qp) {
    if (shared_context(qp->context)->device->driver.kind == HFI1) return;
    discard_from((struct user_cq *)qp->send_cq, shared_qp(qp));
    discard_from((struct user_cq *)qp->recv_cq, shared_qp(qp));
}
