/* Memory regions, and the limit on what a process pins. */
#include "library.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

struct user_mr {
    struct ibv_mr verbs;
    struct mr *shared;
    size_t pinned_bytes;
    /* Of a GPU's memory. */
    struct mapping mapping;
};

static _Atomic size_t pinned_bytes;
static bool hides_pages;

/* Today's kernel copies pinned pages at a fork. An old one needs them left out of the child. */
int ibv_fork_init(void) {
    hides_pages = ibv_is_fork_initialized() != IBV_FORK_UNNEEDED;
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    if (!attach_fabric() || !fabric->options.has_old_kernel) return IBV_FORK_UNNEEDED;
    return hides_pages ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

static bool may_pin_anything(void) {
    struct __user_cap_data_struct sets[2];
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    return syscall(SYS_capget, &header, sets) == 0 && sets[0].effective & 1 << CAP_IPC_LOCK;
}

/* As the kernel counts: whole pages, and again each time that they are registered. */
bool pin(size_t bytes) {
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if ((pinned_bytes += roundup(bytes, PAGE_BYTES)) <= limit.rlim_cur || !bytes || may_pin_anything()) return true;
    unpin(bytes);
    return false;
}

void unpin(size_t bytes) { pinned_bytes -= roundup(bytes, PAGE_BYTES); }

/* mlx5 sets up a key that it made earlier with a work request, not with a command. */
static int commands_for_key(const struct device *device) { return device->driver.kind != MLX5; }

static int check_access(unsigned access, size_t length) {
    unsigned remote_writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    unsigned known = remote_writes | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND |
                     IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    if (access & IBV_ACCESS_ON_DEMAND) return EOPNOTSUPP;
    return !length || access & ~known || (access & remote_writes && !(access & IBV_ACCESS_LOCAL_WRITE)) ? EINVAL : 0;
}

/* Pinning faults the pages in, and fails where the process itself could not touch them. */
static int pin_pages(struct user_mr *mr, char *start, size_t length, unsigned access) {
    size_t before = (uintptr_t)start % getpagesize(), bytes = before + length;
    if (bytes < length || (uintptr_t)start + length < length) return EINVAL;
    int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise(start - before, bytes, advice)) return EFAULT;
    if (!pin(bytes)) return ENOMEM;
    mr->pinned_bytes = bytes;
    if (hides_pages) madvise(start - before, bytes, MADV_DONTFORK);
    return 0;
}

static void free_mr(struct user_mr *mr) {
    unpin(mr->pinned_bytes);
    /* Unlike libibverbs, this does not count the regions that share a page. */
    char *first_page = (char *)mr->verbs.addr - (uintptr_t)mr->verbs.addr % getpagesize();
    if (hides_pages) madvise(first_page, mr->pinned_bytes, MADV_DOFORK);
    if (mr->mapping.bytes) munmap(mr->mapping.start, mr->mapping.bytes);
    free(mr);
}

/* Ends a registration, which has failed already if there is an error. */
static struct ibv_mr *add_region(struct user_mr *mr, int error, struct ibv_pd *pd, char *memory, uint64_t iova,
                                 unsigned access) {
    struct context *context = shared_context(pd->context);
    struct port *port = context->device->ports;
    error = error ?: run_commands(pd->context, commands_for_key(context->device));
    if (!error && !(mr->shared = new_object(context->device, MR, mr))) error = ENOMEM;
    if (error) {
        COUNT(port, refused_registrations, 1);
        free_mr(mr);
        return failure(error);
    }
    struct mr *shared = mr->shared;
    shared->pd = pd, shared->iova = iova, shared->length = mr->verbs.length;
    shared->memory = memory, shared->access = access;
    publish(&shared->object, context);
    mr->verbs.context = pd->context, mr->verbs.pd = pd;
    mr->verbs.handle = mr->verbs.lkey = mr->verbs.rkey = shared->object.number;
    hold_pd(pd, 1);
    COUNT(port, registrations, 1);
    COUNT(port, registered_bytes, shared->length);
    COUNT(port, relaxed_registrations, !!(access & IBV_ACCESS_RELAXED_ORDERING));
    COUNT(port, gpu_registrations, !!mr->mapping.bytes);
    return &mr->verbs;
}

static struct user_mr *new_mr(void *address, size_t length) {
    struct user_mr *mr = calloc(1, sizeof *mr);
    mr->verbs.addr = address, mr->verbs.length = length;
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    struct user_mr *mr = new_mr(address, length);
    char *memory = address;
    int error = ((uintptr_t)address ^ iova) % PAGE_BYTES ? EINVAL : check_access(access, length);
    error = error ?: pin_pages(mr, memory, length, access);
    if (error == EFAULT) error = map_peer_memory(shared_context(pd->context)->device, &memory, length, &mr->mapping);
    return add_region(mr, error, pd, memory, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access) {
    return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
    struct device *device = shared_context(pd->context)->device;
    struct user_mr *mr = new_mr((void *)offset, length);
    int error = map_dmabuf(device, fd, offset, length, &mr->mapping);
    error = error ?: (offset ^ iova) % PAGE_BYTES ? EINVAL : check_access(access, length);
    struct ibv_mr *region = add_region(mr, error, pd, (char *)mr->mapping.start + offset, iova, access);
    COUNT(device->ports, dmabuf_registrations, !!region);
    return region;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    struct user_mr *mr = (struct user_mr *)region;
    struct device *device = shared_context(region->context)->device;
    int error = run_destroy_command(region->context, commands_for_key(device));
    if (error) return error;
    free_object(&mr->shared->object, MR);
    COUNT(device->ports, deregistrations, 1);
    hold_pd(region->pd, -1);
    free_mr(mr);
    return 0;
}
