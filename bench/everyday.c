/* The patterns that applications use, for cases.c. Each round writes what it sends, and reads and checks what it gets. */
#include <pthread.h>

#define WORLD MPI_COMM_WORLD
enum { FACES = 6, EDGE = 64, THREADS = 4, FILE_BLOCK = 512, MAX_RANKS = 256 };

/* What every double of this round holds. All ranks make the same rounds. */
static double stamp;
static MPI_Datatype shape;
static MPI_Win window;
static MPI_File file;
static MPI_Comm thread_comms[THREADS];
static int counts[MAX_RANKS], places[MAX_RANKS];

static void write_all(double *data, int bytes) {
    const double value = stamp;
    for (int i = 0; i < bytes / 8; i++) data[i] = value;
}

/* A read of each cache line, and of the last element. */
static void read_all(const double *data, int bytes, double expected) {
    int wrong = data[bytes / 8 - 1] != expected;
    for (int i = 0; i < bytes / 8; i += 8) wrong |= data[i] != expected;
    miscounted |= wrong;
}

static void produce(int bytes) { stamp++, write_all(out, bytes); }

static int consume(int bytes, double expected) { return read_all(in, bytes, expected), 1; }

static int neighbour(int side) { return (rank + (side % 2 ? 1 : size - 1)) % size; }

typedef int receiver(void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
typedef int sender(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static void receive_faces(receiver *receive, int bytes) {
    for (int i = 0; i < FACES; i++) receive((char *)in + i * bytes, bytes, MPI_BYTE, neighbour(i + 1), i, WORLD, &requests[i]);
}

static void send_faces(sender *send, int bytes) {
    for (int i = 0; i < FACES; i++) send((char *)out + i * bytes, bytes, MPI_BYTE, neighbour(i), i, WORLD, &requests[FACES + i]);
}

static int halo(int bytes) {
    produce(FACES * bytes);
    receive_faces(MPI_Irecv, bytes), send_faces(MPI_Isend, bytes);
    MPI_Waitall(2 * FACES, requests, statuses);
    return consume(FACES * bytes, stamp);
}

static void open_persistent(int bytes) { receive_faces(MPI_Recv_init, bytes), send_faces(MPI_Send_init, bytes); }

static int persistent(int bytes) {
    produce(FACES * bytes);
    MPI_Startall(2 * FACES, requests);
    MPI_Waitall(2 * FACES, requests, statuses);
    return consume(FACES * bytes, stamp);
}

static void close_persistent(void) {
    for (int i = 0; i < 2 * FACES; i++) MPI_Request_free(&requests[i]);
}

static void shift(int count, MPI_Datatype type) {
    MPI_Sendrecv(out, count, type, neighbour(1), 0, in, count, type, neighbour(0), 0, WORLD, MPI_STATUS_IGNORE);
}

static int sendrecv(int bytes) { return produce(bytes), shift(bytes, MPI_BYTE), consume(bytes, stamp); }

static int probe(int bytes) {
    MPI_Status status;
    int count;
    produce(bytes);
    if (rank == 0) MPI_Send(out, bytes, MPI_BYTE, 1, 3, WORLD);
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    MPI_Recv(in, count, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, bytes, MPI_BYTE, 0, 4, WORLD);
    return 2 * consume(bytes, stamp);
}

static int ssend(int bytes) {
    produce(bytes);
    if (rank == 0) MPI_Ssend(out, bytes, MPI_BYTE, 1, 0, WORLD);
    MPI_Recv(in, bytes, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Ssend(out, bytes, MPI_BYTE, 0, 0, WORLD);
    return 2 * consume(bytes, stamp);
}

/* The datatypes go both ways at once. `spots` has the first double of each of their pieces. */
static int *spots, spot_count;

static void commit_shape(int pieces, int (*spot)(int piece)) {
    spots = malloc((spot_count = pieces) * sizeof *spots);
    for (int i = 0; i < pieces; i++) spots[i] = spot(i);
    MPI_Type_commit(&shape);
}

static int row_start(int row) { return row * EDGE; }

static void open_face(int bytes) {
    int layers = bytes / (8 * EDGE * EDGE);
    MPI_Type_create_subarray(3, (int[]){EDGE, EDGE, EDGE}, (int[]){EDGE, EDGE, layers}, (int[]){0, 0, 0}, MPI_ORDER_C, MPI_DOUBLE, &shape);
    commit_shape(EDGE * EDGE, row_start);
}

/* A particle has a position, a force that is not sent, a number and a flag that is not sent: 28 of 56 bytes. */
static int particle_start(int particle) { return particle * 7; }

static void open_structs(int bytes) {
    MPI_Datatype fields, particle;
    MPI_Type_create_struct(2, (int[]){3, 1}, (MPI_Aint[]){0, 48}, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &fields);
    MPI_Type_create_resized(fields, 0, 56, &particle);
    MPI_Type_contiguous(bytes / 28, particle, &shape);
    MPI_Type_free(&fields), MPI_Type_free(&particle);
    commit_shape(bytes / 28, particle_start);
}

static int irregular_spot(int index) { return 8 * index + (int)(index * 2654435761u >> 16) % 7; }

static void open_scattered(int bytes) {
    int *displacements = calloc(bytes / 8, sizeof *displacements);
    for (int i = 0; i < bytes / 8; i++) displacements[i] = irregular_spot(i);
    MPI_Type_create_indexed_block(bytes / 8, 1, displacements, MPI_DOUBLE, &shape);
    free(displacements);
    commit_shape(bytes / 8, irregular_spot);
}

static void produce_spots(void) {
    const double value = ++stamp;
    for (int i = 0; i < spot_count; i++) out[spots[i]] = value;
}

static int consume_spots(void) {
    const double value = stamp;
    int wrong = 0;
    for (int i = 0; i < spot_count; i++) wrong |= in[spots[i]] != value;
    return miscounted |= wrong, 1;
}

static int shaped(int bytes) { return produce_spots(), shift(1, shape), consume_spots(); }

static void close_shape(void) { MPI_Type_free(&shape), free(spots); }

static int bcast(int bytes) {
    int root = (long)++stamp % size;
    if (rank == root) write_all(in, bytes);
    MPI_Bcast(in, bytes, MPI_BYTE, root, WORLD);
    return consume(bytes, stamp);
}

static void open_counts(int bytes) {
    for (int i = 0; i < size && i < MAX_RANKS; i++) counts[i] = bytes, places[i] = i * bytes;
}

static int allgatherv(int bytes) {
    produce(bytes);
    MPI_Allgatherv(out, bytes, MPI_BYTE, in, counts, places, MPI_BYTE, WORLD);
    return consume(size * bytes, stamp);
}

static int alltoallv(int bytes) {
    produce(size * bytes);
    MPI_Alltoallv(out, counts, places, MPI_BYTE, in, counts, places, MPI_BYTE, WORLD);
    return consume(size * bytes, stamp);
}

static int in_place(int bytes) {
    stamp++, write_all(in, bytes);
    MPI_Allreduce(MPI_IN_PLACE, in, bytes / 8, MPI_DOUBLE, MPI_SUM, WORLD);
    return consume(bytes, size * stamp);
}

static int iallreduce(int bytes) {
    produce(bytes);
    MPI_Iallreduce(out, in, bytes / 8, MPI_DOUBLE, MPI_SUM, WORLD, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    return consume(bytes, size * stamp);
}

static int split(int bytes) {
    MPI_Comm part;
    int place;
    MPI_Comm_split(WORLD, 0, -rank, &part);
    MPI_Comm_rank(part, &place);
    MPI_Comm_free(&part);
    miscounted |= place != size - 1 - rank;
    return 1;
}

/* Rank 0 sends, and then computes for about as long as a copy takes. The receiver waits. */
static int overlap(int bytes) {
    produce(bytes);
    if (rank == 0) MPI_Isend(out, bytes, MPI_BYTE, 1, 0, WORLD, requests);
    else MPI_Irecv(in, bytes, MPI_BYTE, 0, 0, WORLD, requests);
    for (double end = now() + bytes * 1e-10; rank == 0 && now() < end;) {}
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    return rank == 0 || consume(bytes, stamp);
}

/* The window is over the program's own memory, in two halves, so that one is read while the other is written. */
static void open_window_over_in(int bytes) {
    write_all(in, 2 * bytes);
    MPI_Win_create(in, 2 * bytes, 1, MPI_INFO_NULL, WORLD, &window);
}

static void open_fenced(int bytes) { open_window_over_in(bytes), MPI_Win_fence(0, window); }

static int put_fence(int bytes) {
    produce(bytes);
    int half = (long)stamp % 2 * bytes;
    MPI_Put(out, bytes, MPI_BYTE, neighbour(1), half, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    return read_all(in + half / 8, bytes, stamp), 1;
}

static void close_fenced(void) { MPI_Win_free(&window); }

static double accumulated;

static void open_locked(int bytes) { open_window_over_in(bytes), MPI_Win_lock_all(0, window), accumulated = stamp; }

static int get_flush(int bytes) {
    if (rank != 0) return 1;
    out[0] = 0;
    MPI_Get(out, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    return read_all(out, bytes, stamp), 1;
}

static int accumulate(int bytes) {
    accumulated += stamp;
    if (rank != 0) return 1;
    write_all(out, bytes);
    MPI_Accumulate(out, bytes / 8, MPI_DOUBLE, 1, 0, bytes / 8, MPI_DOUBLE, MPI_SUM, window);
    MPI_Win_flush(1, window);
    return 1;
}

static void close_locked(void) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    if (rank == 1) read_all(in, 8, accumulated);
}

/* Each thread streams windows of messages on a communicator of its own. */
enum { THREAD_WINDOWS = 32, THREAD_WINDOW = 64 };
static int thread_bytes;

static void *stream_in_thread(void *number) {
    const int thread = (long)number, doubles = thread_bytes / 8;
    MPI_Comm comm = thread_comms[thread];
    MPI_Request *own = requests + thread * THREAD_WINDOW;
    double *data = (rank == 0 ? out : in) + thread * THREAD_WINDOW * doubles;
    for (int round = 0; round < THREAD_WINDOWS; round++) {
        if (rank == 0) write_all(data, THREAD_WINDOW * thread_bytes);
        for (int i = 0; i < THREAD_WINDOW; i++)
            if (rank == 0) MPI_Isend(data + i * doubles, doubles, MPI_DOUBLE, 1, 0, comm, &own[i]);
            else MPI_Irecv(data + i * doubles, doubles, MPI_DOUBLE, 0, 0, comm, &own[i]);
        MPI_Waitall(THREAD_WINDOW, own, statuses + thread * THREAD_WINDOW);
        if (rank == 1) read_all(data, THREAD_WINDOW * thread_bytes, stamp), MPI_Send(NULL, 0, MPI_BYTE, 0, 1, comm);
        else MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, comm, MPI_STATUS_IGNORE);
    }
    return NULL;
}

static void open_threads(int bytes) {
    thread_bytes = bytes;
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &thread_comms[i]);
}

static int threads(int bytes) {
    pthread_t started[THREADS];
    stamp++;
    for (long i = 0; i < THREADS; i++) miscounted |= pthread_create(&started[i], NULL, stream_in_thread, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(started[i], NULL);
    return THREADS * THREAD_WINDOWS * THREAD_WINDOW;
}

static void close_threads(void) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&thread_comms[i]);
}

/* A ping-pong, while another thread of each rank is blocked in a receive on a communicator of its own. */
static pthread_t listener;

static void *listen_in_thread(void *unused) {
    MPI_Recv(NULL, 0, MPI_BYTE, !rank, 0, thread_comms[0], MPI_STATUS_IGNORE);
    return NULL;
}

static void open_listener(int bytes) { open_threads(bytes), miscounted |= pthread_create(&listener, NULL, listen_in_thread, NULL); }

static int beside_listener(int bytes) { return produce(bytes), latency(bytes) * consume(bytes, stamp); }

static void close_listener(void) {
    MPI_Send(NULL, 0, MPI_BYTE, !rank, 0, thread_comms[0]);
    pthread_join(listener, NULL), close_threads();
}

/* Two threads of rank 0 take a core each and send to their own rank, while rank 1 sleeps. On two cores, no other
 * threads can run at the same time. */
enum { PARALLEL_THREADS = 2, PARALLEL_MESSAGES = 20000 };

static void take_cpu(int cpu);

static void *send_to_self(void *number) {
    const int thread = (long)number, doubles = thread_bytes / 8;
    double *from = out + thread * (MIB / 8 + doubles), *into = in + (from - out);
    take_cpu(thread);
    for (int i = 0; i < PARALLEL_MESSAGES; i++) {
        write_all(from, thread_bytes);
        MPI_Sendrecv(from, doubles, MPI_DOUBLE, 0, 0, into, doubles, MPI_DOUBLE, 0, 0, thread_comms[thread], MPI_STATUS_IGNORE);
    }
    return read_all(into, thread_bytes, stamp), NULL;
}

static int parallel(int bytes) {
    pthread_t started[PARALLEL_THREADS];
    stamp++;
    for (long i = 0; rank == 0 && i < PARALLEL_THREADS; i++) miscounted |= pthread_create(&started[i], NULL, send_to_self, (void *)i);
    for (int i = 0; rank == 0 && i < PARALLEL_THREADS; i++) pthread_join(started[i], NULL);
    MPI_Ibcast(&stamp, 1, MPI_DOUBLE, 0, WORLD, requests);
    for (int is_over = 0; MPI_Test(requests, &is_over, MPI_STATUS_IGNORE), !is_over;) usleep(200);
    return PARALLEL_THREADS * PARALLEL_MESSAGES;
}

/* Files lie beside PAGE, in the page cache. Each rank has `bytes` of one, in a slab or dealt out in blocks. */
static int file_bytes;

static void open_view(int bytes, int block) {
    char name[4096];
    snprintf(name, sizeof name, "%s.data", page_name);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_Type_vector(bytes / block, block, size * block, MPI_BYTE, &shape);
    MPI_Type_commit(&shape);
    MPI_File_set_view(file, rank * block, MPI_BYTE, shape, "native", MPI_INFO_NULL);
    produce(file_bytes = bytes);
    MPI_File_write_at_all(file, 0, out, bytes, MPI_BYTE, MPI_STATUS_IGNORE);
}

static void open_slabs(int bytes) { open_view(bytes, bytes); }

static void open_blocks(int bytes) { open_view(bytes, FILE_BLOCK); }

static int write_alone(int bytes) { return produce(bytes), MPI_File_write_at(file, 0, out, bytes, MPI_BYTE, MPI_STATUS_IGNORE), 1; }

static int write_together(int bytes) { return produce(bytes), MPI_File_write_at_all(file, 0, out, bytes, MPI_BYTE, MPI_STATUS_IGNORE), 1; }

static int read_together(int bytes) {
    in[0] = 0;
    MPI_File_read_at_all(file, 0, in, bytes, MPI_BYTE, MPI_STATUS_IGNORE);
    return consume(bytes, stamp);
}

static void close_file(void) {
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    read_together(file_bytes);
    MPI_File_close(&file);
    MPI_Type_free(&shape);
}

static const struct pattern EVERYDAY[] = {
    {"halo", halo},
    {"persistent-halo", persistent, open_persistent, close_persistent},
    {"sendrecv", sendrecv},
    {"probe", probe},
    {"ssend", ssend},
    {"face", shaped, open_face, close_shape},
    {"structs", shaped, open_structs, close_shape},
    {"scattered", shaped, open_scattered, close_shape},
    {"bcast", bcast},
    {"allgatherv", allgatherv, open_counts},
    {"alltoallv", alltoallv, open_counts},
    {"allreduce-in-place", in_place},
    {"iallreduce", iallreduce},
    {"split", split},
    {"overlap", overlap},
    {"put-fence", put_fence, open_fenced, close_fenced},
    {"get-flush", get_flush, open_locked, close_locked},
    {"accumulate", accumulate, open_locked, close_locked},
    {"threads", threads, open_threads, close_threads},
    {"listener", beside_listener, open_listener, close_listener},
    {"parallel", parallel, open_threads, close_threads},
    {"write", write_alone, open_slabs, close_file},
    {"write-slabs", write_together, open_slabs, close_file},
    {"write-blocks", write_together, open_blocks, close_file},
    {"read-slabs", read_together, open_slabs, close_file},
    {"read-blocks", read_together, open_blocks, close_file},
};
