/* The collective steps. */

enum { BLOCKING, NONBLOCKING, PERSISTENT };

#define CALL(Name, name, ...)                                         \
    (form == BLOCKING      ? MPI_##Name(__VA_ARGS__, comm)            \
     : form == NONBLOCKING ? MPI_I##name(__VA_ARGS__, comm, request()) \
                           : (MPI_##Name##_init(__VA_ARGS__, comm, MPI_INFO_NULL, request()), start_last(), 0))

/* A block for each rank. Uneven ones lie in reverse order. */
typedef struct {
    Buffer *all;
    int *counts, *places;
} Blocks;

/* With `pairwise`, a count depends on both ranks, and is the same both ways. */
static int block_count(int owner, int most, int uneven, int pairwise) {
    return !uneven ? most : pairwise ? count_for(owner + me, owner * me, most) : count_for(owner, 0, most);
}

static Blocks blocks(int most, int uneven, int pairwise, int layout) {
    Buffer *shape = buffer(2 * members, DENSE);
    int *counts = shape->data, *places = counts + members, total = 0;
    EACH(i, members) {
        int owner = uneven ? members - 1 - i : i;
        places[owner] = total;
        total += (counts[owner] = block_count(owner, most, uneven, pairwise)) + uneven;
    }
    memcpy(shape->expected, counts, 2 * members * sizeof *counts);
    return (Blocks){buffer(total, layout), counts, places};
}

#define EVEN(side) side.all->data, most, side.all->type
#define UNEVEN(side) side.all->data, side.counts, side.places, side.all->type

static void broadcast(int slot, int form, int count, int layout) {
    begin(slot);
    int root = mix(0, 0, 0) % members;
    Buffer *data = buffer(count, (layout + me) % 2);
    me == root ? (void)fill(data, 0, count, root, 0) : expect(data, 0, count, root, 0);
    CALL(Bcast, bcast, data->data, count, data->type, root);
}

static void gather(int slot, int form, int most, int uneven, int to_all, int in_place, int sent_as, int received_as) {
    begin(slot);
    int root = mix(0, 0, 0) % members, gets = to_all || me == root;
    Blocks in = blocks(most, uneven, 0, received_as);
    int count = in.counts[me];
    Buffer *own = fill(buffer(count, sent_as), 0, count, me, 0);
    void *send = in_place && gets ? MPI_IN_PLACE : own->data;
    if (gets) EACH(from, members) expect(in.all, in.places[from], in.counts[from], from, 0);
    if (send == MPI_IN_PLACE) fill(in.all, in.places[me], count, me, 0);
    if (to_all) uneven ? CALL(Allgatherv, allgatherv, send, count, own->type, UNEVEN(in)) : CALL(Allgather, allgather, send, count, own->type, EVEN(in));
    else uneven ? CALL(Gatherv, gatherv, send, count, own->type, UNEVEN(in), root) : CALL(Gather, gather, send, count, own->type, EVEN(in), root);
}

static void scatter(int slot, int form, int most, int uneven, int in_place, int sent_as, int received_as) {
    begin(slot);
    int root = mix(0, 0, 0) % members;
    Blocks out = blocks(most, uneven, 0, sent_as);
    Buffer *own = buffer(out.counts[me], received_as);
    void *into = in_place && me == root ? MPI_IN_PLACE : own->data;
    if (me == root) EACH(to, members) fill(out.all, out.places[to], out.counts[to], root, to);
    if (into != MPI_IN_PLACE) expect(own, 0, out.counts[me], root, me);
    if (uneven) CALL(Scatterv, scatterv, UNEVEN(out), into, out.counts[me], own->type, root);
    else CALL(Scatter, scatter, EVEN(out), into, most, own->type, root);
}

static void all_to_all(int slot, int form, int most, int uneven, int in_place, int sent_as, int received_as) {
    begin(slot);
    Blocks in = blocks(most, uneven, 1, received_as), out = in_place ? in : blocks(most, uneven, 1, sent_as);
    EACH(to, members) fill(out.all, out.places[to], out.counts[to], me, to);
    EACH(from, members) expect(in.all, in.places[from], in.counts[from], from, me);
    void *send = in_place ? MPI_IN_PLACE : out.all->data;
    if (uneven) CALL(Alltoallv, alltoallv, send, out.counts, out.places, out.all->type, UNEVEN(in));
    else CALL(Alltoall, alltoall, send, most, out.all->type, EVEN(in));
}

enum { SUM, MAX, XOR, COMPOSE };
enum { REDUCE, ALLREDUCE, SCAN, EXSCAN, REDUCE_SCATTER };

static int reduced(int operation, int ranks, int index) {
    int result = value(0, 0, index);
    for (int from = 1; from < ranks; from++) {
        int next = value(from, 0, index);
        result = operation == SUM   ? result + next
                 : operation == MAX ? (next > result ? next : result)
                 : operation == XOR ? result ^ next
                                    : composed(result, next);
    }
    return result;
}

static void reduce(int slot, int form, int most, int kind, int operation, int in_place) {
    begin(slot);
    MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_BXOR, compose}[operation];
    int root = mix(0, 0, 0) % members, count = most, first = 0, total = most, *counts = NULL;
    if (kind == REDUCE_SCATTER) {
        counts = blocks(most / members + 1, 1, 0, DENSE).counts, count = counts[me], total = 0;
        EACH(other, members) first += other < me ? counts[other] : 0, total += counts[other];
    }
    int ranks = kind == SCAN ? me + 1 : kind == EXSCAN ? me : kind == REDUCE && me != root ? 0 : members;
    Buffer *own = fill(buffer(total, DENSE), 0, total, me, 0);
    /* In place, the standard leaves the rest of a reduce-scatter's buffer open. */
    Buffer *into = in_place && ranks > 0 && kind < EXSCAN ? own : buffer(count, DENSE);
    void *send = into == own ? MPI_IN_PLACE : own->data;
    if (ranks > 0) EACH(i, count) into->expected[i] = reduced(operation, ranks, first + i);
    /* So it does an exclusive scan's on rank 0. */
    if (kind == EXSCAN && me == 0) into->words = -1;
    if (kind == REDUCE) CALL(Reduce, reduce, send, into->data, count, MPI_INT, op, root);
    if (kind == ALLREDUCE) CALL(Allreduce, allreduce, send, into->data, count, MPI_INT, op);
    if (kind == SCAN) CALL(Scan, scan, send, into->data, count, MPI_INT, op);
    if (kind == EXSCAN) CALL(Exscan, exscan, send, into->data, count, MPI_INT, op);
    if (kind == REDUCE_SCATTER) CALL(Reduce_scatter, reduce_scatter, send, into->data, counts, MPI_INT, op);
}

static void barrier(int slot, int form) {
    begin(slot);
    form == BLOCKING ? MPI_Barrier(comm) : MPI_Ibarrier(comm, request());
}
