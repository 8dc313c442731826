/* The one-sided step. A rank's part has a counter, then `count` ints that one rank puts and another gets, and as many
 * that two ranks add to. */

enum { FENCE, POST, LOCK_ALL, LOCK_EACH };

static MPI_Group pair_at(int first, int second) {
    MPI_Group all, pair;
    int ranks[2] = {around(me + first), around(me + second)};
    MPI_Comm_group(comm, &all);
    MPI_Group_incl(all, ranks[0] == ranks[1] ? 1 : 2, ranks, &pair);
    MPI_Group_free(&all);
    return pair;
}

static void open_epoch(MPI_Win window, int way, int near, int far) {
    MPI_Barrier(comm);
    if (way == FENCE) MPI_Win_fence(0, window);
    if (way == LOCK_ALL) MPI_Win_lock_all(0, window);
    if (way == POST) {
        MPI_Group origins = pair_at(-near, -far), targets = pair_at(near, far);
        MPI_Win_post(origins, 0, window), MPI_Win_start(targets, 0, window);
        MPI_Group_free(&origins), MPI_Group_free(&targets);
    }
}

static void close_epoch(MPI_Win window, int way) {
    if (way == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (way == LOCK_ALL) MPI_Win_unlock_all(window);
    if (way == POST) MPI_Win_complete(window), MPI_Win_wait(window);
}

#define ON(target, access)                                                   \
    do {                                                                     \
        if (way == LOCK_EACH) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window); \
        access;                                                              \
        if (way == LOCK_EACH) MPI_Win_unlock(target, window);                \
    } while (0)

/* Passive ranks need not agree on their kind of lock. */
static void one_sided(int slot, int count, int way, int allocated, int origin_as, int target_as) {
    begin(slot);
    if (way >= LOCK_ALL) way = LOCK_ALL + mix(me, 0, 2) % 2;
    int near = mix(0, 0, 0) % members, far = mix(0, 0, 1) % members, targets[2] = {around(me + near), around(me + far)};
    int sums = 1 + 2 * count, words = sums + count, one = 1, tickets[2], *base = blank(words), *own_memory = base;
    MPI_Datatype shape = target_as ? spaced : MPI_INT;
    MPI_Win window;
    if (allocated) MPI_Win_allocate(words * sizeof *base, sizeof *base, MPI_INFO_NULL, comm, &base, &window);
    else MPI_Win_create(base, words * sizeof *base, sizeof *base, MPI_INFO_NULL, comm, &window);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, me, 0, window);
    memset(base, 0, words * sizeof *base);
    MPI_Win_unlock(me, window);

    Buffer *own = fill(buffer(count, origin_as), 0, count, me, 0);
    open_epoch(window, way, near, far);
    ON(targets[0], MPI_Put(own->data, count, own->type, targets[0], 1, count, shape, window));
    EACH(i, 2) ON(targets[i], MPI_Accumulate(own->data, count, own->type, targets[i], sums, count, MPI_INT, MPI_SUM, window);
                  MPI_Fetch_and_op(&one, tickets + i, MPI_INT, targets[i], 0, MPI_SUM, window));
    close_epoch(window, way);
    EACH(i, 2) CHECK(tickets[i] == 0 || tickets[i] == 1);

    Buffer *put = buffer(count, origin_as), *added = buffer(count, DENSE), *counter = buffer(1, DENSE);
    int target = targets[1];
    expect(put, 0, count, around(target - near), 0);
    EACH(i, count) added->expected[i] = value(around(target - near), 0, i) + value(me, 0, i);
    counter->expected[0] = 2;
    open_epoch(window, way, near, far);
    ON(target, MPI_Get(put->data, count, put->type, target, 1, count, shape, window);
       MPI_Get(added->data, count, MPI_INT, target, sums, count, MPI_INT, window);
       MPI_Get(counter->data, 1, MPI_INT, target, 0, 1, MPI_INT, window));
    close_epoch(window, way);
    MPI_Win_free(&window);
    free(own_memory);
}
