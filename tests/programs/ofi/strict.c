/* A libfabric.so.1 that shows the real one's tcp provider as cxi or as efa, and ends the process when a rule of that
 * provider's manual is broken. STRICT_PROVIDER says which, and STRICT_LIBRARY is the real library. The interfaces data0
 * and data1 are its adapters.
 *
 *   both  Manual progress, no wait object, opaque addresses, one thread in a domain at a time, contexts that belong to
 *         the provider, completions out of order, and calls that must be tried again.
 *   cxi   A region is bound to an endpoint and enabled, is read by offset, has a key of 4 bytes and keeps its endpoint
 *         from closing. A domain needs the job's SLINGSHOT_VNIS.
 *   efa   Every local buffer needs a region, which is read by address and has a key of 8 bytes. An address vector serves
 *         one endpoint, nothing can be injected, and the fabric that is listed first has no long messages. An endpoint
 *         needs an event queue, where errors turn up that must be read. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((typeof(name) *)dlsym(library(), #name))
#define DEMAND(rule) ((rule) ? (void)0 : (fprintf(stderr, "strict: %s: %s\n", __func__, #rule), abort()))

/* Stands for any object of the real provider's. */
struct proxy {
    union {
        struct fid fid;
        struct fid_fabric fabric;
        struct fid_domain domain;
        struct fid_av av;
        struct fid_cq cq;
        struct fid_eq eq;
        struct fid_ep ep;
        struct fid_mr mr;
    };
    void *real;
    struct proxy *parent, *bound_to, *events;
    /* The objects that were made from it or are bound to it. */
    int users;
    atomic_int is_entered;
    bool is_enabled;
    unsigned calls, errors;
    struct fi_info *info;
    const char *start;
    size_t length;
    uint64_t access, key;
};

static bool is_cxi(void) { return strcmp(getenv("STRICT_PROVIDER"), "cxi") == 0; }

static void *library(void) {
    static void *handle;
    if (!handle) handle = dlopen(getenv("STRICT_LIBRARY"), RTLD_NOW | RTLD_DEEPBIND);
    DEMAND(handle);
    return handle;
}

static int demanded_modes(void) {
    return FI_MR_ALLOCATED | FI_MR_PROV_KEY | (is_cxi() ? FI_MR_ENDPOINT : FI_MR_LOCAL | FI_MR_VIRT_ADDR);
}

static struct proxy *domain_of(struct proxy *object) {
    return object->fid.fclass == FI_CLASS_DOMAIN || !object->parent ? object : domain_of(object->parent);
}

static void leave(struct proxy **domain) { (*domain)->is_entered = 0; }

#define ENTER(object)                                                                       \
    struct proxy *self = (struct proxy *)(object);                                          \
    __attribute__((cleanup(leave))) struct proxy *entered = domain_of(self);                \
    DEMAND(!atomic_exchange(&entered->is_entered, 1))

static int close_object(struct fid *fid) {
    struct proxy *object = (struct proxy *)fid;
    {
        ENTER(fid);
        DEMAND(self->users == 0);
        DEMAND(fi_close(self->real) == 0);
        if (self->parent) self->parent->users--;
        if (self->bound_to) self->bound_to->users--;
        if (self->events) self->events->users--;
    }
    free(object);
    return 0;
}

static int bind_object(struct fid *fid, struct fid *to, uint64_t flags) {
    ENTER(fid);
    struct proxy *other = (struct proxy *)to;
    DEMAND(!self->is_enabled);
    if (to->fclass == FI_CLASS_EQ) return self->events = other, other->users++, 0;
    DEMAND(is_cxi() || to->fclass != FI_CLASS_AV || other->users == 0);
    if (to->fclass != FI_CLASS_CQ) self->bound_to = other, other->users++;
    if (fid->fclass != FI_CLASS_MR) return fi_ep_bind(self->real, other->real, flags);
    DEMAND(is_cxi() && to->fclass == FI_CLASS_EP && other->is_enabled);
    return 0;
}

static int control(struct fid *fid, int command, void *argument) {
    ENTER(fid);
    DEMAND(command == FI_ENABLE && self->bound_to);
    DEMAND(is_cxi() || self->events);
    self->is_enabled = true;
    if (fid->fclass != FI_CLASS_MR) return fi_enable(self->real);
    self->mr.key = self->key;
    return 0;
}

static struct proxy *wrap(struct proxy *parent, size_t class, void *real) {
    static struct fi_ops ops = {sizeof ops, close_object, bind_object, control};
    struct proxy *object = calloc(1, sizeof *object);
    object->fid = (struct fid){class, NULL, &ops};
    object->real = real, object->parent = parent;
    if (parent) parent->users++;
    return object;
}

/* Whether the call must be tried again. If not, the context is now the provider's. */
static bool is_refused(struct proxy *ep, const void *buffer, size_t length, struct proxy *region, uint64_t access, void *context) {
    DEMAND(ep->is_enabled && context);
    DEMAND(region || is_cxi());
    DEMAND(!region || (region->access & access && (const char *)buffer >= region->start &&
                       (const char *)buffer + length <= region->start + region->length));
    DEMAND(!region || !is_cxi() || region->bound_to == ep);
    if (++ep->calls % 13 == 0) return true;
    if (ep->events && ep->calls % 100 == 0) DEMAND(++ep->events->errors < 200);
    memset(context, 0xee, sizeof(struct fi_context2));
    return false;
}

static ssize_t receive(struct fid_ep *ep, void *buffer, size_t length, void *region, fi_addr_t from, void *context) {
    ENTER(ep);
    if (is_refused(self, buffer, length, region, FI_RECV, context)) return -FI_EAGAIN;
    return fi_recv(self->real, buffer, length, NULL, from, context);
}

static ssize_t send_message(struct fid_ep *ep, const void *buffer, size_t length, void *region, fi_addr_t to, void *context) {
    ENTER(ep);
    if (is_refused(self, buffer, length, region, FI_SEND, context)) return -FI_EAGAIN;
    return fi_send(self->real, buffer, length, NULL, to, context);
}

static ssize_t inject(struct fid_ep *ep, const void *buffer, size_t length, fi_addr_t to) {
    ENTER(ep);
    DEMAND(is_cxi() && length <= 64);
    return fi_inject(self->real, buffer, length, to);
}

/* The real provider reads by offset. So on efa, the upper half of a key is the lower half of its region's address. */
static ssize_t read_memory(struct fid_ep *ep, void *buffer, size_t length, void *region, fi_addr_t from, uint64_t address,
                           uint64_t key, void *context) {
    ENTER(ep);
    DEMAND(key != FI_KEY_NOTAVAIL && (address >> 32 == 0) == is_cxi());
    if (is_refused(self, buffer, length, region, FI_READ, context)) return -FI_EAGAIN;
    return fi_read(self->real, buffer, length, NULL, from, (uint32_t)(address - (key >> 32)), (uint32_t)key, context);
}

/* An address is the real one, backwards. */
enum { NAME_BYTES = 16 };

static void reverse(char *into, const char *name) {
    for (int i = 0; i < NAME_BYTES; i++) into[i] = name[NAME_BYTES - 1 - i];
}

static int get_name(fid_t ep, void *into, size_t *length) {
    ENTER(ep);
    char name[NAME_BYTES];
    DEMAND(self->is_enabled && *length >= NAME_BYTES);
    *length = NAME_BYTES;
    DEMAND(fi_getname(self->real, name, length) == 0);
    reverse(into, name);
    return 0;
}

static int insert(struct fid_av *av, const void *given, size_t count, fi_addr_t *address, uint64_t flags, void *context) {
    ENTER(av);
    char name[NAME_BYTES];
    DEMAND(count == 1);
    reverse(name, given);
    return fi_av_insert(self->real, name, 1, address, flags, context);
}

static ssize_t read_completions(struct fid_cq *cq, void *buffer, size_t count) {
    ENTER(cq);
    struct fi_cq_msg_entry *entries = buffer;
    ssize_t found = fi_cq_read(self->real, buffer, count);
    for (ssize_t low = 0, high = found - 1; low < high; low++, high--) {
        struct fi_cq_msg_entry first = entries[low];
        entries[low] = entries[high], entries[high] = first;
    }
    return found;
}

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
    ENTER(cq);
    return fi_cq_readerr(self->real, entry, flags);
}

static int open_av(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **av, void *context) {
    static struct fi_ops_av ops = {sizeof ops, insert};
    ENTER(domain);
    DEMAND(fi_av_open(self->real, attributes, av, context) == 0);
    *av = &wrap(self, FI_CLASS_AV, *av)->av;
    (*av)->ops = &ops;
    return 0;
}

static int open_cq(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq, void *context) {
    static struct fi_ops_cq ops = {sizeof ops, .read = read_completions, .readerr = read_error};
    ENTER(domain);
    DEMAND(attributes->wait_obj == FI_WAIT_NONE && attributes->format == FI_CQ_FORMAT_MSG);
    DEMAND(fi_cq_open(self->real, attributes, cq, context) == 0);
    *cq = &wrap(self, FI_CLASS_CQ, *cq)->cq;
    (*cq)->ops = &ops;
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context) {
    static struct fi_ops_cm names = {sizeof names, .getname = get_name};
    static struct fi_ops_msg messages = {sizeof messages, .recv = receive, .send = send_message, .inject = inject};
    static struct fi_ops_rma reads = {sizeof reads, .read = read_memory};
    ENTER(domain);
    int status = fi_endpoint(self->real, self->info, ep, context);
    if (status) return status;
    *ep = &wrap(self, FI_CLASS_EP, *ep)->ep;
    (*ep)->cm = &names, (*ep)->msg = &messages, (*ep)->rma = &reads;
    return 0;
}

static int register_memory(struct fid *domain, const struct fi_mr_attr *asked, uint64_t flags, struct fid_mr **mr) {
    ENTER(domain);
    DEMAND(asked->iov_count == 1 && asked->offset == 0 && asked->iface == FI_HMEM_SYSTEM);
    const struct iovec *memory = asked->mr_iov;
    uint64_t key = ++self->key;
    DEMAND(fi_mr_reg(self->real, memory->iov_base, memory->iov_len, asked->access, 0, key, flags, mr, NULL) == 0);
    struct proxy *region = wrap(self, FI_CLASS_MR, *mr);
    region->start = memory->iov_base, region->length = memory->iov_len, region->access = asked->access, region->key = key;
    region->mr.mem_desc = region;
    region->mr.key = is_cxi() ? FI_KEY_NOTAVAIL : (uint64_t)region->start << 32 | key;
    *mr = &region->mr;
    return 0;
}

/* The real provider's description of that adapter. */
static struct fi_info *real_info(int adapter) {
    struct fi_info *hints = REAL(fi_dupinfo)(NULL), *found = NULL;
    hints->caps = FI_MSG | FI_RMA, hints->addr_format = FI_SOCKADDR_IN, hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("tcp");
    DEMAND(REAL(fi_getinfo)(FI_VERSION(1, 17), NULL, NULL, 0, hints, &found) == 0);
    REAL(fi_freeinfo)(hints);
    while (strcmp(found->domain_attr->name, adapter ? "data1" : "data0") != 0) found = found->next;
    return found;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
    static struct fi_ops_domain ops = {sizeof ops, open_av, open_cq, open_endpoint};
    static struct fi_ops_mr regions = {sizeof regions, .regattr = register_memory};
    ENTER(fabric);
    DEMAND(!is_cxi() || getenv("SLINGSHOT_VNIS"));
    struct fi_info *real = real_info(info->domain_attr->name[3] - '0');
    DEMAND(fi_domain(self->real, real, domain, context) == 0);
    struct proxy *object = wrap(self, FI_CLASS_DOMAIN, *domain);
    object->info = real, object->domain.ops = &ops, object->domain.mr = &regions;
    *domain = &object->domain;
    return 0;
}

static ssize_t read_event_error(struct fid_eq *eq, struct fi_eq_err_entry *entry, uint64_t flags) {
    ENTER(eq);
    if (self->errors == 0) return -FI_EAGAIN;
    self->errors--;
    *entry = (struct fi_eq_err_entry){.err = FI_EIO};
    return sizeof *entry;
}

static int open_eq(struct fid_fabric *fabric, struct fi_eq_attr *attributes, struct fid_eq **eq, void *context) {
    static struct fi_ops_eq ops = {sizeof ops, .readerr = read_event_error};
    ENTER(fabric);
    DEMAND(attributes->wait_obj == FI_WAIT_NONE && fi_eq_open(self->real, attributes, eq, context) == 0);
    *eq = &wrap(self, FI_CLASS_EQ, *eq)->eq;
    (*eq)->ops = &ops;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context) {
    static struct fi_ops_fabric ops = {sizeof ops, open_domain, .eq_open = open_eq};
    DEMAND(strcmp(attributes->name, "efa-direct") != 0);
    DEMAND(REAL(fi_fabric)(real_info(0)->fabric_attr, fabric, context) == 0);
    *fabric = &wrap(NULL, FI_CLASS_FABRIC, *fabric)->fabric;
    (*fabric)->ops = &ops;
    return 0;
}

static struct fi_info *describe(int adapter, const char *fabric, struct fi_info *next) {
    struct fi_info *info = REAL(fi_dupinfo)(real_info(adapter));
    info->next = next, info->mode = FI_CONTEXT2, info->addr_format = is_cxi() ? FI_ADDR_CXI : FI_ADDR_EFA;
    info->fabric_attr->prov_name = strdup(getenv("STRICT_PROVIDER")), info->fabric_attr->name = strdup(fabric);
    DEMAND(asprintf(&info->domain_attr->name, is_cxi() ? "cxi%d" : "efa%d-rdm", adapter) > 0);
    info->domain_attr->mr_mode = demanded_modes(), info->domain_attr->mr_key_size = is_cxi() ? 4 : 8;
    info->tx_attr->inject_size = is_cxi() ? 64 : 0;
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **info) {
    const struct fi_domain_attr *domain = hints->domain_attr;
    DEMAND(domain->threading == FI_THREAD_DOMAIN);
    if (hints->caps & FI_HMEM || !(hints->mode & FI_CONTEXT2) || hints->ep_attr->type != FI_EP_RDM ||
        domain->data_progress == FI_PROGRESS_AUTO || (domain->mr_mode & demanded_modes()) != demanded_modes())
        return -FI_ENODATA;
    const char *name = getenv("STRICT_PROVIDER");
    *info = describe(0, name, describe(1, name, NULL));
    if (!is_cxi()) *info = describe(0, "efa-direct", *info);
    return 0;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }

void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }

const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
