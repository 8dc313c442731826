/* How each driver sizes its queues, after rdma-core's providers and the kernel's rdmavt. */
#include "library.h"

enum { SGE_BYTES = 16, BLOCK_BYTES = 64, INLINE_HEADER_BYTES = 4 };

int size_cq(const struct driver *driver, int *entries, size_t *pinned_bytes) {
    if (*entries < 1 || *entries > driver->limits.max_cqe) return EINVAL;
    if (driver->kind == MLX4 || driver->kind == MLX5) *entries = power_of_two(*entries + 1) - 1;
    *pinned_bytes = driver->kind == HFI1 ? 0 : (*entries + 1ul) * BLOCK_BYTES;
    return 0;
}

int size_srq(const struct driver *driver, struct ibv_srq_attr *asked, size_t *pinned_bytes) {
    const struct ibv_device_attr *limits = &driver->limits;
    if (!limits->max_srq) return EOPNOTSUPP;
    if (!asked->max_wr || asked->max_wr > (uint32_t)limits->max_srq_wr || asked->max_sge > (uint32_t)limits->max_srq_sge)
        return EINVAL;
    *pinned_bytes = 0;
    if (driver->kind == HFI1) return 0;
    asked->max_wr = power_of_two(asked->max_wr + 1) - 1;
    *pinned_bytes = (asked->max_wr + 1ul) * power_of_two(MAX((asked->max_sge + 1) * SGE_BYTES, 32));
    return 0;
}

/* Each of these gives the bytes of the send queue, or -1. */
static long size_mlx5(struct ibv_qp_cap *cap, bool is_datagram) {
    /* A reliable pair leaves room to bind a memory window. */
    uint64_t overhead = is_datagram ? 64 : 192, most_bytes = 1024, most_blocks = 32768;
    uint64_t inlined = cap->max_inline_data ? roundup(INLINE_HEADER_BYTES + (uint64_t)cap->max_inline_data, 16) : 0;
    uint64_t entry = roundup(overhead + MAX(inlined, cap->max_send_sge * SGE_BYTES), BLOCK_BYTES);
    if (!cap->max_send_wr) return 0;
    uint64_t bytes = power_of_two(cap->max_send_wr * entry);
    if (entry > most_bytes || bytes > most_blocks * BLOCK_BYTES) return -1;
    cap->max_inline_data = MAX(entry - overhead, INLINE_HEADER_BYTES) - INLINE_HEADER_BYTES;
    cap->max_send_wr = bytes / entry;
    return bytes;
}

static long size_mlx4(struct ibv_qp_cap *cap, bool is_datagram) {
    if (cap->max_inline_data > 1024) return -1;
    uint32_t overhead = is_datagram ? 64 : 32;
    /* Inline data has a header in each block that it touches. */
    uint32_t headers = howmany(cap->max_inline_data + overhead % BLOCK_BYTES, BLOCK_BYTES - INLINE_HEADER_BYTES);
    uint32_t inlined = roundup(cap->max_inline_data + headers * INLINE_HEADER_BYTES, SGE_BYTES);
    uint32_t entry = power_of_two(MAX(overhead + MAX(inlined, cap->max_send_sge * SGE_BYTES), BLOCK_BYTES));
    if (entry > 1024) return -1;
    /* The adapter fetches 2 KiB ahead. */
    uint32_t spare = 2048 / entry + 1, entries = power_of_two(cap->max_send_wr + spare), room = entry - overhead;
    cap->max_send_wr = entries - spare;
    cap->max_send_sge = MIN(room / SGE_BYTES, MOST_SGES);
    cap->max_inline_data = room - INLINE_HEADER_BYTES * howmany(room, BLOCK_BYTES);
    return (long)entries * entry;
}

static long size_irdma(struct ibv_qp_cap *cap) {
    uint32_t sges = cap->max_send_sge, inlined = cap->max_inline_data, quantum_bytes = 32, reserved = 258;
    if (inlined > 101) return -1;
    int shift = sges <= 1 && inlined <= 8 ? 0 : sges < 4 && inlined <= 39 ? 1 : sges < 8 ? 2 : 3;
    uint32_t quanta = power_of_two((cap->max_send_wr << shift) + reserved);
    cap->max_send_wr = (quanta - reserved) >> shift;
    return (long)quanta * quantum_bytes;
}

int size_qp(const struct driver *driver, struct ibv_qp_init_attr *asked, size_t *pinned_bytes) {
    struct ibv_qp_cap cap = asked->cap;
    bool is_datagram = asked->qp_type == IBV_QPT_UD;
    if (asked->srq) cap.max_recv_wr = cap.max_recv_sge = 0;
    if (MAX(cap.max_send_wr, cap.max_recv_wr) > (uint32_t)driver->limits.max_qp_wr ||
        MAX(cap.max_send_sge, cap.max_recv_sge) > (uint32_t)driver->limits.max_sge)
        return EINVAL;
    long bytes = 0;
    switch (driver->kind) {
    case MLX4: bytes = size_mlx4(&cap, is_datagram); break;
    case MLX5: bytes = size_mlx5(&cap, is_datagram); break;
    case IRDMA: bytes = size_irdma(&cap); break;
    /* Against ibv_create_qp(3), it accepts any request for inline data, and grants none. */
    case HFI1: cap.max_inline_data = 0; break;
    }
    if (bytes < 0) return EINVAL;
    if (driver->kind != HFI1 && cap.max_recv_wr) {
        if (driver->kind != IRDMA) {
            cap.max_recv_wr = power_of_two(cap.max_recv_wr);
            cap.max_recv_sge = power_of_two(cap.max_recv_sge);
        }
        bytes += power_of_two(cap.max_recv_wr * MAX(cap.max_recv_sge, 1) * SGE_BYTES);
    }
    asked->cap = cap;
    *pinned_bytes = bytes;
    return 0;
}
