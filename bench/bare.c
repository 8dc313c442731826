/* The cases with no MPI, for cases.c: the least that the machine needs to move their data.
 *
 * On shared memory all buffers are mapped by every rank, so a long message is one memcpy, of which each core does half
 * if the other has nothing to send. A short one goes through a ring. Over TCP it is one socket, polled without pause.
 * Nothing is matched, checked or kept for a replay. MPI only sets this up, and separates the batches. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

enum { SHORT_BYTES = 4 * KIB, RING_BYTES = MIB, PACKED_CHUNKS = 8 };

struct shared {
    _Alignas(128) _Atomic long arrived;
    _Alignas(4 * KIB) char ring[RING_BYTES];
    char out[POOL], in[POOL], packed[2][POOL / 8];
};

static struct shared *everyone;
static MPI_Win bare_memory;
static int peer_socket = -1, bare_file;

static void fail(const char *what, const char *detail);

static void connect_ranks(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    int own = socket(AF_INET, SOCK_STREAM, 0);
    if (rank == 0 && (bind(own, name, length) || listen(own, 1) || getsockname(own, name, &length))) fail("cannot listen:", strerror(errno));
    MPI_Bcast(&address, sizeof address, MPI_BYTE, 0, WORLD);
    peer_socket = rank == 0 ? accept(own, NULL, NULL) : connect(own, name, length) ? -1 : own;
    if (setsockopt(peer_socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int))) fail("cannot connect:", strerror(errno));
}

static void set_up_bare(int over_tcp) {
    MPI_Aint bytes;
    int unit;
    MPI_Win_allocate_shared(sizeof *everyone + 4 * KIB, 1, MPI_INFO_NULL, WORLD, &everyone, &bare_memory);
    MPI_Win_shared_query(bare_memory, 0, &bytes, &unit, &everyone);
    everyone = (struct shared *)(((size_t)everyone + 4 * KIB - 1) / (4 * KIB) * (4 * KIB));
    if (over_tcp) connect_ranks();
    else out = (double *)everyone[rank].out, in = (double *)everyone[rank].in;
}

/* A message is its number, negated so that no old data looks like it, and then its data. No case gets a lap ahead of
 * its reader. */
struct end {
    long number, place;
};

static _Atomic long *next_message(struct end *end, int owner, int bytes) {
    int length = (sizeof(long) + bytes + 63) / 64 * 64;
    if (end->place + length > RING_BYTES) end->place = 0;
    end->number++, end->place += length;
    return (_Atomic long *)(everyone[owner].ring + end->place - length);
}

static struct end writing, reading;

static void post(const void *data, int bytes) {
    _Atomic long *message = next_message(&writing, rank, bytes);
    memcpy((long *)message + 1, data, bytes);
    atomic_store_explicit(message, -writing.number, memory_order_release);
}

static void take(void *into, int bytes) {
    _Atomic long *message = next_message(&reading, !rank, bytes);
    while (atomic_load_explicit(message, memory_order_acquire) != -reading.number) {}
    memcpy(into, (long *)message + 1, bytes);
}

static void meet(void) {
    char nothing;
    post(&nothing, 0), take(&nothing, 0);
}

static char *their(const void *own) {
    long offset = (char *)own - (char *)everyone;
    post(&offset, sizeof offset), take(&offset, sizeof offset);
    return (char *)everyone + offset;
}

static void through_socket(const char *data, int unsent, char *into, int missing) {
    while (unsent > 0 || missing > 0) {
        int sent = unsent > 0 ? send(peer_socket, data, unsent, MSG_DONTWAIT) : 0;
        int got = missing > 0 ? recv(peer_socket, into, missing, MSG_DONTWAIT) : 0;
        if ((sent < 0 || got < 0) && errno != EAGAIN) fail("lost its socket:", strerror(errno));
        if (sent > 0) data += sent, unsent -= sent;
        if (got > 0) into += got, missing -= got;
    }
}

static void both_ways(const void *data, void *into, int bytes) {
    if (peer_socket >= 0) through_socket(data, bytes, into, bytes);
    else if (bytes <= SHORT_BYTES) post(data, bytes), take(into, bytes);
    else memcpy(into, their(data), bytes), meet();
}

static void one_way(int from, const void *data, void *into, int bytes) {
    int half = bytes / 128 * 64;
    if (peer_socket >= 0) through_socket(data, rank == from ? bytes : 0, into, rank == from ? 0 : bytes);
    else if (bytes <= SHORT_BYTES) rank == from ? post(data, bytes) : take(into, bytes);
    else if (rank == from) memcpy(their(data) + half, (char *)data + half, bytes - half), meet();
    else memcpy(into, their(into), half), meet();
}

static void answer(int from) { one_way(from, &(char){0}, &(char){0}, 1); }

static int bare_latency(int bytes) { return one_way(0, out, in, bytes), one_way(1, out, in, bytes), 2; }

static int bare_stream(int bytes) {
    int window = bytes < MIB ? 64 : 8;
    for (int i = 0; i < window; i++) one_way(0, (char *)out + i * bytes, (char *)in + i * bytes, bytes);
    return answer(1), window;
}

static int bare_match(int bytes) {
    answer(1);
    for (int tag = MATCHED - 1; tag >= 0; tag--) one_way(0, out + tag, in + tag, bytes);
    return MATCHED;
}

static int bare_fetch(int bytes) {
    if (rank == 0) atomic_fetch_add(&everyone[1].arrived, 1), atomic_thread_fence(memory_order_seq_cst);
    return 1;
}

/* With more ranks than cores. Each writes its part to one of two places in turn, so one barrier a round is enough. */
static int share_with_all(int bytes) {
    static long round;
    memcpy(everyone[rank].packed[++round % 2], out, bytes);
    atomic_fetch_add(&everyone[0].arrived, 1);
    while (atomic_load(&everyone[0].arrived) < round * size) sched_yield();
    return round % 2;
}

static int bare_alltoall(int bytes) {
    int turn = share_with_all(size * bytes);
    for (int from = 0; from < size; from++) memcpy((char *)in + from * bytes, everyone[from].packed[turn] + rank * bytes, bytes);
    return 1;
}

static void add(double *restrict sum, const double *restrict term, int bytes) {
    for (int i = 0; i < bytes / 8; i++) sum[i] += term[i];
}

static int bare_allreduce(int bytes) {
    int half = bytes / 2, own = rank * half / 8, other = !rank * half / 8;
    if (size > 2) {
        int turn = share_with_all(bytes);
        memset(in, 0, bytes);
        for (int from = 0; from < size; from++) add(in, (double *)everyone[from].packed[turn], bytes);
    } else if (bytes < 64 * KIB) {
        both_ways(out, in, bytes), add(in, out, bytes);
    } else {
        both_ways(out + other, in + own, half), add(in + own, out + own, half), both_ways(in + own, in + other, half);
    }
    return 1;
}

static int bare_sum(int bytes) { return produce(bytes), bare_allreduce(bytes), consume(bytes, size * stamp); }

static int bare_sendrecv(int bytes) { return produce(bytes), both_ways(out, in, bytes), consume(bytes, stamp); }

static int bare_halo(int bytes) { return bare_sendrecv(FACES * bytes); }

static int bare_probe(int bytes) { return produce(bytes), bare_latency(bytes) * consume(bytes, stamp); }

static int bare_ssend(int bytes) {
    produce(bytes);
    for (int from = 0; from < 2; from++) one_way(from, out, in, bytes), answer(!from);
    return 2 * consume(bytes, stamp);
}

static int bare_bcast(int bytes) {
    int root = (long)++stamp % size;
    if (rank == root) write_all(in, bytes);
    /* Both ranks go on to read all of it, so the root had better not take half of the other's lines. */
    if (peer_socket >= 0 || bytes <= SHORT_BYTES) one_way(root, in, in, bytes);
    else if (rank == root) their(in), meet();
    else memcpy(in, their(in), bytes), meet();
    return consume(bytes, stamp);
}

static int with_own_block(int bytes, int blocks) {
    produce(blocks * bytes);
    memcpy((char *)in + rank * bytes, (char *)out + rank % blocks * bytes, bytes);
    both_ways((char *)out + !rank % blocks * bytes, (char *)in + !rank * bytes, bytes);
    return consume(2 * bytes, stamp);
}

static int bare_allgatherv(int bytes) { return with_own_block(bytes, 1); }

static int bare_alltoallv(int bytes) { return with_own_block(bytes, 2); }

static int bare_overlap(int bytes) {
    produce(bytes);
    const char *source = peer_socket < 0 ? their(out) : NULL;
    if (!source) one_way(0, out, in, bytes);
    else if (rank == 1) memcpy(in, source, bytes);
    for (double end = now() + bytes * 1e-10; rank == 0 && now() < end;) {}
    if (source) answer(1);
    return rank == 0 || consume(bytes, stamp);
}

/* A window is over memory that its owner does not share, so the owner must take part. */
static int bare_get(int bytes) { return answer(0), one_way(1, in, out, bytes), 1; }

static int bare_accumulate(int bytes) {
    if (rank == 0) write_all(out, bytes);
    one_way(0, out, out, bytes);
    if (rank == 1) add(in, out, bytes);
    return answer(1), 1;
}

/* Moves pieces `first..end` between `spots` in `data` and their places in `packed`. */
static inline void move_pieces(int packs, double *data, char *packed, int first, int end, int length) {
    for (int i = first; i < end; i++) {
        char *spot = (char *)(data + spots[i]), *place = packed + i * length;
        memcpy(packs ? place : spot, packs ? spot : place, length == 28 ? 24 : length);
        if (length == 28) memcpy(packs ? place + 24 : spot + 48, packs ? spot + 48 : place + 24, 4);
    }
}

/* In chunks, so that one rank can unpack while the other packs. */
static void move_shape(int packs, int bytes) {
    static int turns[2];
    int length = bytes / spot_count, is_remote = peer_socket >= 0;
    char *packed = is_remote ? everyone[rank].packed[packs] : everyone[packs ? rank : !rank].packed[turns[packs]++ % 2], nothing;
    double *data = packs ? out : in;
    for (int chunk = 0; chunk < PACKED_CHUNKS; chunk++) {
        int first = spot_count * chunk / PACKED_CHUNKS, end = spot_count * (chunk + 1) / PACKED_CHUNKS;
        if (!packs && !is_remote) take(&nothing, 0);
        if (length == 8) move_pieces(packs, data, packed, first, end, 8);
        else if (length == 16) move_pieces(packs, data, packed, first, end, 16);
        else if (length == 28) move_pieces(packs, data, packed, first, end, 28);
        else move_pieces(packs, data, packed, first, end, length);
        if (packs && !is_remote) post(&nothing, 0);
    }
}

static int bare_shaped(int bytes) {
    produce_spots();
    move_shape(1, bytes);
    if (peer_socket >= 0) both_ways(everyone[rank].packed[1], everyone[rank].packed[0], bytes);
    move_shape(0, bytes);
    return consume_spots();
}

static int vector_spot(int index) { return 4 * index; }

static void open_vector(int bytes) { MPI_Type_dup(strided, &shape), commit_shape(bytes / 8, vector_spot); }

static int bare_vector(int bytes) { return move_shape(rank == 0, bytes), move_shape(rank == 1, bytes), 2; }

static void open_bare_file(int bytes) {
    char name[4096];
    snprintf(name, sizeof name, "%s.data", page_name);
    bare_file = open(name, O_CREAT | O_RDWR, 0600);
    produce(bytes);
    miscounted |= pwrite(bare_file, out, bytes, rank * bytes) != bytes;
    MPI_Barrier(WORLD);
    unlink(name);
}

static void close_bare_file(void) { close(bare_file); }

static int bare_write(int bytes) { return produce(bytes), miscounted |= pwrite(bare_file, out, bytes, rank * bytes) != bytes, 1; }

static int bare_read(int bytes) {
    in[0] = 0;
    miscounted |= pread(bare_file, in, bytes, rank * bytes) != bytes;
    return consume(bytes, stamp);
}

static const struct pattern BARE[] = {
    {"latency", bare_latency},
    {"stream", bare_stream},
    {"vector", bare_vector, open_vector, close_shape},
    {"match", bare_match},
    {"allreduce", bare_allreduce},
    {"alltoall", bare_alltoall},
    {"fetch", bare_fetch},
    {"halo", bare_halo},
    {"persistent-halo", bare_halo},
    {"sendrecv", bare_sendrecv},
    {"probe", bare_probe},
    {"ssend", bare_ssend},
    {"face", bare_shaped, open_face, close_shape},
    {"structs", bare_shaped, open_structs, close_shape},
    {"scattered", bare_shaped, open_scattered, close_shape},
    {"bcast", bare_bcast},
    {"allgatherv", bare_allgatherv},
    {"alltoallv", bare_alltoallv},
    {"allreduce-in-place", bare_sum},
    {"iallreduce", bare_sum},
    {"split", bare_sendrecv},
    {"overlap", bare_overlap},
    {"put-fence", bare_sendrecv},
    {"get-flush", bare_get},
    {"accumulate", bare_accumulate},
    {"write", bare_write, open_bare_file, close_bare_file},
    {"write-slabs", bare_write, open_bare_file, close_bare_file},
    {"write-blocks", bare_write, open_bare_file, close_bare_file},
    {"read-slabs", bare_read, open_bare_file, close_bare_file},
    {"read-blocks", bare_read, open_bare_file, close_bare_file},
};
