/* Repeats the other checks with buffers in GPU memory, on the hosts that have a GPU. */

#include <dlfcn.h>
#include <mpi-ext.h>
#include <stdio.h>

#include "selftest.h"

enum { HIP_MEMCPY_DEFAULT = 4 };

static void *driver;
static int is_cuda;

static void *function(const char *name) {
    void *found = dlsym(driver, name);
    if (!found) fail("the GPU driver has no function %s", name);
    return found;
}

static void require(const char *name, int code) {
    if (code != 0) fail("the GPU driver's %s failed with error %d", name, code);
}

#define TRY(name, parameters, ...) ((int(*) parameters)function(name))(__VA_ARGS__)
#define CALL(name, parameters, ...) require(name, TRY(name, parameters, __VA_ARGS__))
#define EITHER(cuda, rocm) (is_cuda ? cuda : rocm)

static void *allocate(size_t bytes) {
    void *start;
    CALL(EITHER("cuMemAlloc_v2", "hipMalloc"), (void **, size_t), &start, bytes);
    return start;
}

static void release(void *start) { CALL(EITHER("cuMemFree_v2", "hipFree"), (void *), start); }

static void copy(void *to, const void *from, size_t bytes) {
    if (bytes == 0) return;
    if (is_cuda) CALL("cuMemcpy", (void *, const void *, size_t), to, from, bytes);
    else CALL("hipMemcpy", (void *, const void *, size_t, int), to, from, bytes, HIP_MEMCPY_DEFAULT);
    CALL(EITHER("cuCtxSynchronize", "hipDeviceSynchronize"), (void), );
}

static const struct memory gpu_memory = {allocate, release, copy};

/* How many devices the first driver has that has any. A driver without one is common on login nodes. */
static int load_driver(void) {
    const char *names[] = {"libcuda.so.1", "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
    for (size_t index = 0; index < COUNT(names); index++) {
        int devices = 0;
        is_cuda = index == 0;
        if (!(driver = dlopen(names[index], RTLD_NOW))) continue;
        if (is_cuda && TRY("cuInit", (unsigned), 0) != 0) continue;
        if (TRY(EITHER("cuDeviceGetCount", "hipGetDeviceCount"), (int *), &devices) == 0 && devices > 0) return devices;
    }
    return 0;
}

static void use_device(int ordinal) {
    int device;
    void *context;
    if (is_cuda) {
        CALL("cuDeviceGet", (int *, int), &device, ordinal);
        CALL("cuDevicePrimaryCtxRetain", (void **, int), &context, device);
        CALL("cuCtxPushCurrent_v2", (void *), context);
    } else {
        CALL("hipSetDevice", (int), ordinal);
    }
    memory = &gpu_memory;
}

void check_gpus(void) {
    if (!MPIX_Query_cuda_support()) return skip("HAWSER_GPU=0 turns GPU buffers off");
    step("loading the GPU driver");
    int devices = load_driver(), own[2] = {devices > 0 && is_cuda, devices > 0 && !is_cuda}, all[2];
    MPI_Allreduce(own, all, 2, MPI_INT, MPI_SUM, WORLD);
    if (all[0] + all[1] == 0) return skip("no CUDA or ROCm driver with a GPU was found");
    remark("%d of %d ranks used %s memory", all[0] + all[1], size, !all[1] ? "CUDA" : !all[0] ? "ROCm" : "CUDA or ROCm");
    /* The host's ranks are spread over its devices, so that each end of the host is tried. */
    if (devices > 0) use_device(rank % ranks_per_host * devices / ranks_per_host);
    check_messages();
    check_collectives();
    check_one_sided();
    if (all[0] + all[1] == size) time_messages();
}
