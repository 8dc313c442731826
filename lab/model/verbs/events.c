/* Completion channels and asynchronous events. Each is a pipe, which other processes write to through /proc. */
#include "library.h"

#include <fcntl.h>

/* Keeps an object from being destroyed between the look-up for an event and the count of it. */
static pthread_mutex_t event_lock = PTHREAD_MUTEX_INITIALIZER;

/* One descriptor for both ends, so that it never reads as hung up. */
int open_event_pipe(void) {
    int ends[2];
    char path[32];
    if (pipe2(ends, O_CLOEXEC)) return -1;
    close(ends[1]);
    snprintf(path, sizeof path, "/proc/self/fd/%d", ends[0]);
    int both = open(path, O_RDWR | O_CLOEXEC);
    close(ends[0]);
    return both;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int fd = run_commands(context, 0) ? -1 : open_event_pipe();
    if (fd < 0) return NULL;
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, fd, 0};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt) return status(EBUSY);
    close(channel->fd);
    free(channel);
    return 0;
}

/* Null if it has been destroyed since the event, which is then dropped. */
static void *find_own(struct ibv_context *context, enum kind kind, uint32_t number) {
    struct context *shared = shared_context(context);
    struct object *object = find_object(shared->device, kind, number);
    return object && object->owner == shared ? object->user : NULL;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    for (struct event event; read(channel->fd, &event, sizeof event) == sizeof event;) {
        pthread_mutex_lock(&event_lock);
        struct user_cq *found = find_own(channel->context, CQ, event.number);
        if (found) found->events_got++;
        pthread_mutex_unlock(&event_lock);
        if (found) return *cq = &found->verbs, *cq_context = found->verbs.cq_context, 0;
    }
    return -1;
}

/* KINDS for an event of a port or of the device. */
static enum kind subject_of(enum ibv_event_type type) {
    switch (type) {
    case IBV_EVENT_CQ_ERR: return CQ;
    case IBV_EVENT_SRQ_LIMIT_REACHED: return SRQ;
    case IBV_EVENT_PORT_ACTIVE: case IBV_EVENT_PORT_ERR: case IBV_EVENT_DEVICE_FATAL: return KINDS;
    default: return QP;
    }
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *into) {
    for (struct event event; read(context->async_fd, &event, sizeof event) == sizeof event;) {
        enum kind kind = subject_of(into->event_type = event.type);
        if (kind == KINDS) return into->element.port_num = event.number, 0;
        pthread_mutex_lock(&event_lock);
        void *found = find_own(context, kind, event.number);
        if (found && kind == CQ) into->element.cq = found, ((struct user_cq *)found)->async_events_got++;
        if (found && kind == SRQ) into->element.srq = found, ((struct user_srq *)found)->events_got++;
        if (found && kind == QP) into->element.qp = found, ((struct user_qp *)found)->events_got++;
        pthread_mutex_unlock(&event_lock);
        if (found) return 0;
    }
    return -1;
}

static void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *changed, uint32_t *acked, unsigned count) {
    pthread_mutex_lock(mutex);
    *acked += count;
    pthread_cond_signal(changed);
    pthread_mutex_unlock(mutex);
}

/* As in rdma-core, an event that is never acknowledged makes its object's destruction hang. */
void wait_for_acks(pthread_mutex_t *mutex, pthread_cond_t *changed, const uint32_t *acked, _Atomic uint32_t *got) {
    pthread_mutex_lock(&event_lock);
    pthread_mutex_unlock(&event_lock);
    pthread_mutex_lock(mutex);
    while (*acked != *got) pthread_cond_wait(changed, mutex);
    pthread_mutex_unlock(mutex);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    struct ibv_cq *cq = event->element.cq;
    struct ibv_srq *srq = event->element.srq;
    struct ibv_qp *qp = event->element.qp;
    switch (subject_of(event->event_type)) {
    case CQ: acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed, 1); break;
    case SRQ: acknowledge(&srq->mutex, &srq->cond, &srq->events_completed, 1); break;
    case QP: acknowledge(&qp->mutex, &qp->cond, &qp->events_completed, 1); break;
    default: break;
    }
}
