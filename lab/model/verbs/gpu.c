/* The memory of the tests' GPU drivers. An allocation there is a file that is mapped twice: out of the CPU's reach
 * for the program, and within it for the driver. A region maps it once more, and so outlives its being freed. */
#include "library.h"

#include <sys/mman.h>
#include <sys/stat.h>

struct area {
    char *start, *end, rights[5];
    unsigned long inode;
};

/* The first mapping of a GPU's memory that holds `address`, or without one, that is of `inode` and can be written. */
static bool find_area(const char *address, unsigned long inode, struct area *area) {
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[512];
    bool is_found = false;
    while (maps && !is_found && fgets(line, sizeof line, maps)) {
        if (!strstr(line, "/memfd:test-gpu")) continue;
        sscanf(line, "%p-%p %4s %*x %*s %lu", (void **)&area->start, (void **)&area->end, area->rights, &area->inode);
        is_found = address ? address >= area->start && address < area->end : area->inode == inode && area->rights[1] == 'w';
    }
    if (maps) fclose(maps);
    return is_found;
}

static bool is_refused(size_t allocation_bytes) {
    size_t page = getpagesize();
    return howmany(allocation_bytes, page) == howmany(fabric->options.refused_gpu_bytes, page);
}

/* As nvidia-peermem does. It replaces `address` by one that the CPU can use. */
int map_peer_memory(const struct device *device, char **address, size_t length, struct mapping *mapping) {
    struct area outside, inside;
    bool is_mellanox = device->driver.kind == MLX4 || device->driver.kind == MLX5;
    if (!fabric->options.has_peer_memory || !is_mellanox || !*address || !find_area(*address, 0, &outside)) return EFAULT;
    size_t bytes = outside.end - outside.start;
    if (length > (size_t)(outside.end - *address) || is_refused(bytes) || !find_area(NULL, outside.inode, &inside))
        return EFAULT;
    char *start = mremap(inside.start, 0, bytes, MREMAP_MAYMOVE);
    if (start == MAP_FAILED) return ENOMEM;
    *mapping = (struct mapping){start, bytes};
    *address = start + (*address - outside.start);
    return 0;
}

/* Any file that can be mapped passes for a dma-buf. */
int map_dmabuf(const struct device *device, int fd, uint64_t offset, size_t length, struct mapping *mapping) {
    struct stat file;
    if (!fabric->options.has_dmabuf || (device->driver.kind != MLX5 && device->driver.kind != IRDMA)) return EOPNOTSUPP;
    if (fstat(fd, &file)) return EBADF;
    size_t bytes = roundup(file.st_size, getpagesize());
    if (!S_ISREG(file.st_mode) || !bytes || offset > bytes || length > bytes - offset) return EINVAL;
    if (is_refused(bytes)) return ENOMEM;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) return EINVAL;
    *mapping = (struct mapping){start, bytes};
    return 0;
}
