/* Stands in for libcuda.so.1. A context is a pointer to the number of its device. */
#include "device.h"

enum { NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, MOST_NESTED = 8 };

struct side {
    size_t x, y;
    int memory_type;
    char *host, *device;
    void *array;
    size_t pitch;
};

struct memcpy_2d {
    struct side from, to;
    size_t width, height;
};

static int contexts[DEVICES] = {0, 1};
static _Atomic int is_initialized;
static __thread int *stack[MOST_NESTED], depth;

#define IN_CONTEXT(call) (depth ? (call) : INVALID_CONTEXT)
#define CURRENT (*stack[depth - 1])

int cuInit(unsigned flags) {
    is_initialized = 1;
    return SUCCESS;
}

int cuGetErrorName(int code, const char **name) { return *name = name_of(code), SUCCESS; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetPCIBusId(char *text, int length, int device) { return pci_address(text, length, device); }
int cuDevicePrimaryCtxRetain(int **context, int device) { return *context = &contexts[device], SUCCESS; }
int cuDevicePrimaryCtxReset(int device) { return reset(UNKNOWN); }
int cuCtxGetCurrent(int **context) { return *context = depth ? stack[depth - 1] : NULL, SUCCESS; }
int cuCtxPopCurrent_v2(int **context) { return IN_CONTEXT((*context = stack[--depth], SUCCESS)); }
int cuCtxSynchronize(void) { return IN_CONTEXT(SUCCESS); }

int cuCtxPushCurrent_v2(int *context) {
    if (!context) return INVALID_VALUE;
    require(depth < MOST_NESTED, "contexts are pushed and not popped");
    return stack[depth++] = context, SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, char *address) {
    if (!is_initialized) return NOT_INITIALIZED;
    struct allocation found = find(address);
    for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
        case 1: *(int **)values[i] = found.kind && found.kind != POOLED ? &contexts[found.device] : NULL; break;
        case 2: *(unsigned *)values[i] = !found.kind ? 0 : found.kind == PINNED ? 1 : 2; break;
        case 6: *(unsigned *)values[i] = 0; break;
        case 7: *(unsigned long long *)values[i] = found.id; break;
        case 8: *(unsigned *)values[i] = found.kind == MANAGED; break;
        case 9: *(int *)values[i] = found.kind ? found.device : -2; break;
        default: return INVALID_VALUE;
        }
    return SUCCESS;
}

int cuPointerSetAttribute(const void *value, int attribute, char *address) {
    if (attribute != 6 || find(address).kind != PLAIN) return INVALID_VALUE;
    require(depth, "an attribute is set with no context");
    return SUCCESS;
}

int cuMemAlloc_v2(char **start, size_t bytes) { return IN_CONTEXT(allocate(PLAIN, CURRENT, start, bytes)); }
int cuMemAllocAsync(char **start, size_t bytes, void *stream) { return IN_CONTEXT(allocate(POOLED, CURRENT, start, bytes)); }
int cuMemAllocManaged(char **start, size_t bytes, unsigned flags) { return IN_CONTEXT(allocate(MANAGED, CURRENT, start, bytes)); }
int cuMemHostAlloc(char **start, size_t bytes, unsigned flags) { return IN_CONTEXT(allocate(PINNED, CURRENT, start, bytes)); }
int cuMemFree_v2(char *start) { return IN_CONTEXT(release(start)); }
int cuMemFreeHost(char *start) { return IN_CONTEXT(release(start)); }
int cuMemGetAddressRange_v2(char **start, size_t *bytes, char *address) { return IN_CONTEXT(address_range(start, bytes, address)); }

int cuStreamCreate(struct stream **stream, unsigned flags) { return IN_CONTEXT(create_stream(stream, CURRENT)); }
int cuStreamSynchronize(struct stream *stream) { return IN_CONTEXT(drain(stream)); }
int cuMemcpy(char *to, char *from, size_t bytes) { return IN_CONTEXT(copy_now((struct copy){to, from, 0, 0, bytes, 1})); }

int cuMemcpyAsync(char *to, char *from, size_t bytes, struct stream *stream) {
    return IN_CONTEXT(enqueue(stream, CURRENT, (struct copy){to, from, bytes, bytes, bytes, 1}));
}

int cuMemcpy2DAsync_v2(const struct memcpy_2d *rows, struct stream *stream) {
    struct side to = rows->to, from = rows->from;
    require(to.memory_type == 4 && from.memory_type == 4 && !(to.x | to.y | from.x | from.y), "rows are not plain addresses");
    struct copy copy = {to.device, from.device, to.pitch, from.pitch, rows->width, rows->height};
    return IN_CONTEXT(enqueue(stream, CURRENT, copy));
}

int cuIpcGetMemHandle(struct handle *handle, char *start) { return IN_CONTEXT(export_memory(handle, start)); }
int cuIpcCloseMemHandle(char *start) { return IN_CONTEXT(release(start)); }

int cuIpcOpenMemHandle_v2(char **start, struct handle handle, unsigned flags) {
    return flags == 1 ? IN_CONTEXT(import_memory(start, handle, CURRENT)) : INVALID_VALUE;
}

/* The real driver's file starts at the address, which ours can only for the first of an allocation. */
int cuMemGetHandleForAddressRange(int *file, char *start, size_t bytes, int type, unsigned long long flags) {
    size_t offset;
    if (type != 1 || flags || start != find(start).start) return INVALID_VALUE;
    return IN_CONTEXT(export_pages(start, bytes, file, &offset));
}
