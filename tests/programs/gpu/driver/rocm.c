/* Stands in for libamdhip64.so of the release that ROCM names. */
#include "device.h"

enum { INVALID_DEVICE = 101 };

struct attributes {
    int type, device;
    void *device_pointer, *host_pointer;
    int is_managed;
    unsigned flags;
};

static __thread int current, last_error;

/* As from release 7 on, a call that succeeds leaves the last error alone. */
static int noted(int code) { return code ? last_error = code : code; }

/* With TEST_GPU_FOREIGN set, device memory looks like another runtime's: all of it is one endless allocation. */
static int is_foreign(struct allocation found) { return found.kind == PLAIN && getenv("TEST_GPU_FOREIGN"); }

int hipGetLastError(void) {
    int code = last_error;
    last_error = SUCCESS;
    return code;
}

const char *hipGetErrorName(int code) { return name_of(code); }
int hipRuntimeGetVersion(int *version) { return *version = ROCM * 10000000, SUCCESS; }
int hipGetDeviceCount(int *count) { return *count = DEVICES, SUCCESS; }
int hipGetDevice(int *device) { return *device = current, SUCCESS; }
int hipSetDevice(int device) { return device >= 0 && device < DEVICES ? current = device, SUCCESS : noted(INVALID_DEVICE); }
int hipDeviceGetPCIBusId(char *text, int length, int device) { return pci_address(text, length, device); }
int hipDeviceSynchronize(void) { return SUCCESS; }
int hipDeviceReset(void) { return reset(PINNED); }

/* Before release 6, unknown memory was an error, and the types started at the host's. */
int hipPointerGetAttributes(struct attributes *attributes, char *address) {
    struct allocation found = find(address);
    if (ROCM < 6 && !found.kind) return noted(INVALID_VALUE);
    int type = !found.kind ? 0 : found.kind == PINNED ? 1 : found.kind == MANAGED ? 3 : 2;
    if (ROCM < 6) type = type == 2;
    *attributes = (struct attributes){type, found.kind ? found.device : -2, address, NULL, found.kind == MANAGED};
    return SUCCESS;
}

int hipPointerGetAttribute(void *value, int attribute, char *address) {
    struct allocation found = find(address);
    return attribute == 7 && found.kind ? *(unsigned *)value = is_foreign(found) ? -1 : found.id, SUCCESS : noted(INVALID_VALUE);
}

int hipMalloc(char **start, size_t bytes) { return allocate(PLAIN, current, start, bytes); }
int hipMallocAsync(char **start, size_t bytes, void *stream) { return allocate(POOLED, current, start, bytes); }
int hipMallocManaged(char **start, size_t bytes, unsigned flags) { return allocate(MANAGED, current, start, bytes); }
int hipHostMalloc(char **start, size_t bytes, unsigned flags) { return allocate(PINNED, current, start, bytes); }
int hipFree(char *start) { return noted(release(start)); }
int hipHostFree(char *start) { return noted(release(start)); }

int hipMemGetAddressRange(char **start, size_t *bytes, char *address) {
    if (is_foreign(find(address))) return *start = (char *)0x100, *bytes = -1, SUCCESS;
    return noted(address_range(start, bytes, address));
}

int hipStreamCreateWithFlags(struct stream **stream, unsigned flags) { return create_stream(stream, current); }
int hipStreamSynchronize(struct stream *stream) { return drain(stream); }
int hipMemcpy(char *to, char *from, size_t bytes, int kind) { return copy_now((struct copy){to, from, 0, 0, bytes, 1}); }

int hipMemcpy2DAsync(char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width, size_t height, int kind,
                     struct stream *stream) {
    require(kind == 4, "a copy names a direction");
    return noted(enqueue(stream, current, (struct copy){to, from, to_pitch, from_pitch, width, height}));
}

int hipMemcpyAsync(char *to, char *from, size_t bytes, int kind, struct stream *stream) {
    return hipMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

int hipIpcGetMemHandle(struct handle *handle, char *start) {
    require(find(start).kind, "the endless allocation was taken for a real one");
    return noted(export_memory(handle, start));
}

int hipIpcCloseMemHandle(char *start) { return noted(release(start)); }

int hipIpcOpenMemHandle(char **start, struct handle handle, unsigned flags) {
    return noted(flags == (ROCM < 6 ? 0 : 1) ? import_memory(start, handle, current) : INVALID_VALUE);
}

#if ROCM >= 6
int hsa_amd_portable_export_dmabuf(char *start, size_t bytes, int *file, size_t *offset) {
    return export_pages(start, bytes, file, offset);
}
#endif
