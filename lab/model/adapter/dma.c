/* Checks keys, and moves bytes between processes without their help. */
#include "fabric.h"

enum { BOUNCE_BYTES = 256 << 10 };

/* False if the key does not give that access. The span keeps the region from being deregistered. */
bool add_piece(struct span *span, struct context *owner, const void *pd, struct ibv_sge piece, unsigned access) {
    span->pid = owner->pid;
    if (!piece.length) return true;
    struct mr *mr = find_object(owner->device, MR, piece.lkey);
    if (!mr) return false;
    mr->users++;
    span->regions[span->held++] = mr;
    if (mr->object.number != piece.lkey || mr->object.owner != owner || mr->pd != pd || access & ~mr->access) return false;
    uint64_t offset = piece.addr - mr->iova;
    if (piece.addr < mr->iova || offset > mr->length || piece.length > mr->length - offset) return false;
    span->pieces[span->count++] = (struct iovec){mr->memory + offset, piece.length};
    return true;
}

void let_go(struct span *span) {
    while (span->held) span->regions[--span->held]->users--;
}

struct span own_memory(void *start, size_t bytes) {
    struct span span;
    span.pid = own_pid, span.count = 1, span.held = 0;
    span.pieces[0] = (struct iovec){start, bytes};
    return span;
}

static void advance(struct span *span, size_t bytes) {
    for (struct iovec *piece = span->pieces; bytes; piece++) {
        size_t step = MIN(bytes, piece->iov_len);
        piece->iov_base = (char *)piece->iov_base + step;
        piece->iov_len -= step;
        bytes -= step;
    }
}

/* One of the two is this process's. */
static ssize_t copy_directly(const struct span *to, const struct span *from) {
    if (from->pid == own_pid) return process_vm_writev(to->pid, from->pieces, from->count, to->pieces, to->count, 0);
    return process_vm_readv(from->pid, to->pieces, to->count, from->pieces, from->count, 0);
}

static ssize_t copy_some(const struct span *to, const struct span *from) {
    if (from->pid == own_pid || to->pid == own_pid) return copy_directly(to, from);
    /* Only the timer thread is a third party. */
    static char bounce[BOUNCE_BYTES];
    struct span middle = own_memory(bounce, sizeof bounce);
    ssize_t got = copy_directly(&middle, from);
    middle.pieces[0].iov_len = got;
    return got <= 0 ? got : copy_directly(to, &middle);
}

/* Copies all of `from`, which has that many bytes, and advances both spans. False if a process has ended. */
bool copy(struct span *to, struct span *from, size_t bytes, struct port *port) {
    while (bytes) {
        ssize_t moved = copy_some(to, from);
        if (moved < 0 && errno == ESRCH) return false;
        if (moved < 0 && errno != EFAULT) die("cannot reach another process's memory: %m");
        if (moved <= 0) {
            /* An adapter would use the pages that it pinned, and report nothing. */
            COUNT(port, unmapped_accesses, 1);
            break;
        }
        advance(to, moved);
        advance(from, moved);
        bytes -= moved;
    }
    return true;
}
