/* The thread that goes on with a send queue when its wait is over. It sleeps whenever nothing is due. */
#include "command.h"

#include <linux/futex.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

/* A binary heap, earliest first. An entry that has gone stale only causes a look that finds nothing to do. */
static struct timer {
    uint64_t due;
    struct qp *qp;
} *heap;
static size_t count, room;

static void push(struct timer timer) {
    if (count == room) heap = reallocarray(heap, room = room * 2 + 64, sizeof *heap);
    size_t at = count++;
    for (; at && heap[(at - 1) / 2].due > timer.due; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = timer;
}

static struct qp *pop(void) {
    struct timer first = heap[0], last = heap[--count];
    size_t at = 0;
    for (size_t child; (child = at * 2 + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1].due < heap[child].due;
        if (heap[child].due >= last.due) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first.qp;
}

static void take_new_timers(void) {
    for (struct qp *qp = atomic_exchange(&fabric->new_timers, NULL), *next; qp; qp = next) {
        next = qp->next_timer;
        qp->has_new_timer = false;
        uint64_t due = qp->send.due;
        /* A pair that has failed has nothing to wait for, but perhaps a lock. */
        if (qp->is.state == IBV_QPS_ERR && qp->send.waiting) due = 0;
        if (due != UINT64_MAX) push((struct timer){due, qp});
    }
}

static void sleep_until_due(void) {
    uint64_t until = count ? heap[0].due : UINT64_MAX;
    uint32_t bell = fabric->timer_bell;
    fabric->timer_sleeps_until = until;
    struct timespec end = {until / SECOND, until % SECOND};
    if (!fabric->new_timers)
        syscall(SYS_futex, &fabric->timer_bell, FUTEX_WAIT_BITSET, bell, count ? &end : NULL, NULL, FUTEX_BITSET_MATCH_ANY);
    fabric->timer_sleeps_until = 0;
}

void *keep_time(void *unused) {
    /* Adapters do not wait for a CPU. Only root may ask for this. */
    setpriority(PRIO_PROCESS, gettid(), -20);
    prctl(PR_SET_TIMERSLACK, 10 * MICROSECOND);
    for (;;) {
        take_new_timers();
        if (!count || heap[0].due > now()) {
            sleep_until_due();
            continue;
        }
        struct qp *qp = pop();
        /* Its owner may be stopped with the lock. */
        if (!try_lock(&qp->send_lock)) {
            push((struct timer){now() + MILLISECOND / 2, qp});
            continue;
        }
        run_send_queue(qp);
        unlock(&qp->send_lock);
    }
    return unused;
}
