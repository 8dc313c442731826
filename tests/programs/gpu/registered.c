/* `registered DRIVER [no-userfaultfd]`: two ranks exchange allocations of 1, 3 and 2 MiB, half by half, three times over.
 * Rank 0 prints how much was staged. Then they are freed, and each rank waits, outside MPI, until no adapter maps them. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpu.h"

enum { MIB = (1 << 20) / sizeof(int) };

/* As a container's default profile does. */
static void refuse_userfaultfd(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){LENGTH(filter), filter}), 0);
}

/* The library's own pinned buffers are shorter than any of ours. */
static int long_mappings(void) {
    int count = 0;
    char line[512], *start, *end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "test-gpu") && sscanf(line, "%p-%p", (void **)&start, (void **)&end) == 2 && end - start >= 1 << 20;
    fclose(maps);
    return count;
}

int main(int argc, char **argv) {
    /* Each has a guard after it, which brings it to a round size. */
    const int lengths[] = {MIB - 1, 3 * MIB - 1, 2 * MIB - 1};
    int *out[LENGTH(lengths)], *in[LENGTH(lengths)];
    if (argc > 2) refuse_userfaultfd();
    start_with_gpu(argv, MPI_THREAD_SINGLE);
    EACH(i, LENGTH(lengths)) out[i] = gpu_filled(lengths[i], rank, i), in[i] = gpu_blank(lengths[i]);
    EACH(round, 3) EACH(i, LENGTH(lengths)) {
        int half = lengths[i] / 2, rest = lengths[i] - half;
        MPI_Sendrecv(out[i] + half, rest, MPI_INT, right, 0, in[i] + half, rest, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(out[i], half, MPI_INT, right, 0, in[i], half, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
        ARRIVED(in[i], lengths[i], left, i);
    }
    if (rank == 0) printf("staged %ld\n", counts->staged_bytes);
    MPI_Barrier(WORLD);
    free_buffers();
    for (int tries = 0; long_mappings() > 0; tries++, usleep(50000)) CHECK(tries < 200);
    return finish();
}
