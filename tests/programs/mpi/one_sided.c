/* Every kind of window under every kind of synchronisation. */
#include <stdint.h>

#include "check.h"

enum { CREATED, ALLOCATED, SHARED, DYNAMIC, FLAVORS };
enum { FENCE, POST_START, LOCK, LOCK_ALL, EPOCHS };

/* Sizes on both sides of what fits one frame, and of what the network moves in bulk. */
static const int COUNTS[] = {1, 1500, 40009};

static MPI_Win win;
static int flavor, *mine;
static MPI_Aint *starts;

static void open_window(int count) {
    MPI_Aint bytes = sizeof(int) * count, start = 0;
    if (flavor == ALLOCATED) MPI_Win_allocate(bytes, 4, MPI_INFO_NULL, WORLD, &mine, &win);
    else if (flavor == SHARED) MPI_Win_allocate_shared(bytes, 4, MPI_INFO_NULL, WORLD, &mine, &win);
    else mine = blank(count);
    if (flavor == CREATED) MPI_Win_create(mine, bytes, 4, MPI_INFO_NULL, WORLD, &win);
    if (flavor == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
        MPI_Win_attach(win, mine, bytes);
        MPI_Get_address(mine, &start);
    }
    EACH(i, count) mine[i] = 0;
    starts = malloc(sizeof start * size);
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, WORLD);
}

static void close_window(void) {
    MPI_Win_free(&win);
    CHECK(win == MPI_WIN_NULL);
    if (flavor == CREATED || flavor == DYNAMIC) free(mine);
    free(starts);
}

static MPI_Aint at(int target, int index) { return flavor == DYNAMIC ? starts[target] + 4 * index : index; }

static MPI_Group group_of(int member) {
    MPI_Group all, one;
    MPI_Win_get_group(win, &all);
    MPI_Group_incl(all, 1, &member, &one);
    MPI_Group_free(&all);
    return one;
}

/* An epoch in which each rank accesses the one to its right. */
static void begin(int epoch) {
    MPI_Group origin = group_of(left), target = group_of(right);
    if (epoch >= LOCK) MPI_Barrier(WORLD);
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (epoch == POST_START) MPI_Win_post(origin, 0, win), MPI_Win_start(target, 0, win);
    if (epoch == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, 0, win);
    if (epoch == LOCK_ALL) MPI_Win_lock_all(0, win);
    MPI_Group_free(&origin), MPI_Group_free(&target);
}

static void end(int epoch) {
    if (epoch == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (epoch == POST_START) MPI_Win_complete(win), MPI_Win_wait(win);
    if (epoch == LOCK) MPI_Win_unlock(right, win);
    if (epoch == LOCK_ALL) MPI_Win_unlock_all(win);
    if (epoch >= LOCK) MPI_Barrier(WORLD);
}

static void data_arrives_by_the_end_of_its_epoch(int epoch, int count) {
    int *out = filled(count, rank, right), *in = blank(count);
    open_window(count);
    begin(epoch);
    MPI_Put(out, count, MPI_INT, right, at(right, 0), count, MPI_INT, win);
    MPI_Put(out, count, MPI_INT, MPI_PROC_NULL, 0, count, MPI_INT, win);
    end(epoch);
    HOLDS(mine, count, left, rank);
    begin(epoch);
    MPI_Accumulate(out, count, MPI_INT, right, at(right, 0), count, MPI_INT, MPI_SUM, win);
    MPI_Get_accumulate(out, count, MPI_INT, in, count, MPI_INT, right, at(right, 0), count, MPI_INT, MPI_REPLACE, win);
    end(epoch);
    EACH(i, count) EQUAL(in[i], 2 * out[i]);
    begin(epoch);
    MPI_Get(in, count, MPI_INT, right, at(right, 0), count, MPI_INT, win);
    end(epoch);
    HOLDS(in, count, rank, right);
    close_window();
    free(out), free(in);
}

/* Every second int at the origin; at the target every third, backwards, by a type with a long description. */
static void datatypes_apply_on_both_sides(int count) {
    int *out = filled(2 * count, rank, right), *in = blank(2 * count), *places = blank(count);
    MPI_Datatype here, there;
    MPI_Request requests[4];
    EACH(i, count) places[i] = -3 * i;
    MPI_Type_vector(count, 1, 2, MPI_INT, &here);
    MPI_Type_create_indexed_block(count, 1, places, MPI_INT, &there);
    committed(&here), committed(&there);
    open_window(3 * count);
    MPI_Aint last = at(right, 3 * count - 1);
    begin(LOCK_ALL);
    MPI_Rput(out, 1, here, right, last, 1, there, win, requests);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Win_flush(right, win);
    MPI_Raccumulate(out, 1, here, right, last, 1, there, MPI_SUM, win, requests);
    MPI_Rget_accumulate(out, 1, here, in, 1, here, right, last, 1, there, MPI_SUM, win, requests + 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    EACH(i, 2 * count) EQUAL(in[i], i % 2 ? -1 : 2 * out[i]);
    MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, in, count, MPI_INT, right, last, 1, there, MPI_NO_OP, win);
    MPI_Win_flush_local(right, win);
    EACH(i, count) EQUAL(in[i], 3 * out[2 * i]);
    MPI_Rget(in + 1, 1, here, right, last, 1, there, win, requests);
    MPI_Type_free(&here), MPI_Type_free(&there);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
    EACH(i, count) EQUAL(in[2 * i + 1], 3 * out[2 * i]);
    end(LOCK_ALL);
    EACH(i, 3 * count) EQUAL(mine[3 * count - 1 - i], i % 3 ? 0 : 3 * pattern(left, rank, 2 * (i / 3)));
    close_window();
    free(out), free(in), free(places);
}

/* Three counters on rank 0: by fetch-and-add, by compare-and-swap, and by get and put under the lock. */
static void no_update_is_lost(void) {
    enum { ROUNDS = 40 };
    int one = 1, seen, tickets = 0;
    open_window(3);
    MPI_Win_lock_all(0, win);
    EACH(round, ROUNDS) {
        MPI_Fetch_and_op(&one, &seen, MPI_INT, 0, at(0, 0), MPI_SUM, win);
        MPI_Win_flush(0, win);
        tickets += seen;
        for (int expected = -1, next; expected != seen;) {
            expected = seen, next = seen + 1;
            MPI_Compare_and_swap(&next, &expected, &seen, MPI_INT, 0, at(0, 1), win);
            MPI_Win_flush_all(win);
        }
    }
    MPI_Win_unlock_all(win);
    EACH(round, ROUNDS) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        MPI_Get(&seen, 1, MPI_INT, 0, at(0, 2), 1, MPI_INT, win);
        MPI_Win_flush_local_all(win);
        seen++;
        MPI_Put(&seen, 1, MPI_INT, 0, at(0, 2), 1, MPI_INT, win);
        MPI_Win_unlock(0, win);
    }
    MPI_Allreduce(MPI_IN_PLACE, &tickets, 1, MPI_INT, MPI_SUM, WORLD);
    EQUAL(tickets, ROUNDS * size * (ROUNDS * size - 1) / 2);
    if (rank == 0) EACH(i, 3) EQUAL(mine[i], ROUNDS * size);
    close_window();
}

static void an_access_out_of_range_touches_nothing(int count) {
    int *out = filled(count + 1, rank, right), *in = blank(count + 1);
    open_window(count);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    begin(LOCK);
/* Only the owner of a dynamic window can tell, so there the next synchronisation may be the one to fail. */
#define REFUSED(call) FAILS((call) ?: MPI_Win_flush(right, win), MPI_ERR_RMA_RANGE)
    REFUSED(MPI_Put(out, count + 1, MPI_INT, right, at(right, 0), count + 1, MPI_INT, win));
    REFUSED(MPI_Get(in, count, MPI_INT, right, at(right, 1), count, MPI_INT, win));
    REFUSED(MPI_Accumulate(out, count, MPI_INT, right, at(right, 1), count, MPI_INT, MPI_SUM, win));
    REFUSED(MPI_Get_accumulate(out, count, MPI_INT, in, count, MPI_INT, right, at(right, 1), count, MPI_INT, MPI_SUM, win));
    REFUSED(MPI_Fetch_and_op(out, in, MPI_INT, right, INTPTR_MAX - 1, MPI_SUM, win));
    end(LOCK);
    EACH(i, count) CHECK(mine[i] == 0 && in[i] == -1);
    close_window();
    free(out), free(in);
}

static void shared_parts_lie_side_by_side_or_apart(void) {
    int *first, *theirs, unit;
    MPI_Aint bytes;
    MPI_Win_allocate_shared(4 * rank, 4, MPI_INFO_NULL, WORLD, &mine, &win);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    EACH(i, rank) mine[i] = pattern(rank, 0, i);
    MPI_Win_sync(win), MPI_Barrier(WORLD), MPI_Win_sync(win);
    MPI_Win_shared_query(win, MPI_PROC_NULL, &bytes, &unit, &first);
    EQUAL(bytes, size > 1 ? 4 : 0);
    MPI_Win_shared_query(win, right, &bytes, &unit, &theirs);
    CHECK(bytes == 4 * right && unit == 4 && theirs == first + right * (right - 1) / 2);
    HOLDS(theirs, right, right, 0);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);

    MPI_Info info;
    MPI_Info_create(&info), MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Win_allocate_shared(rank % 2 ? 0 : 4, 4, info, WORLD, &mine, &win);
    MPI_Win_shared_query(win, right, &bytes, &unit, &theirs);
    CHECK((theirs == NULL) == right % 2 && (uintptr_t)theirs % 4096 == 0);
    MPI_Info_free(&info), MPI_Win_free(&win);
}

static void one_datatype_reaches_several_attached_regions(void) {
    int memory[5] = {0}, lengths[] = {1, 1}, out[] = {7, 8};
    MPI_Aint own[2], theirs[2];
    MPI_Datatype both;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    EACH(i, 2) MPI_Win_attach(win, memory + 3 * i, 8), MPI_Get_address(memory + 3 * i, own + i);
    FAILS(MPI_Win_attach(win, memory + 1, 8), MPI_ERR_RMA_ATTACH);
    MPI_Sendrecv(own, 2, MPI_AINT, left, 0, theirs, 2, MPI_AINT, right, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_create_hindexed(2, lengths, theirs, MPI_INT, &both);
    MPI_Win_fence(0, win);
    MPI_Put(out, 2, MPI_INT, right, 4, 1, committed(&both), win);
    EQUAL(MPI_Win_fence(0, win), MPI_SUCCESS);
    CHECK(memory[0] == 0 && memory[1] == 7 && memory[2] == 0 && memory[4] == 8);
    MPI_Win_detach(win, memory + 3);
    FAILS(MPI_Win_detach(win, memory + 3), MPI_ERR_BASE);
    MPI_Win_fence(0, win);
    int put = MPI_Put(out, 2, MPI_INT, right, 0, 1, both, win), fence = MPI_Win_fence(0, win);
    FAILS(put ?: fence, MPI_ERR_RMA_RANGE);
    CHECK(memory[0] == 0 && memory[3] == 0);
    MPI_Type_free(&both), MPI_Win_free(&win);
}

static void the_deepest_datatype_reaches_its_target(void) {
    MPI_Datatype type, outer;
    int out[] = {5, 6};
    MPI_Type_vector(2, 1, 2, MPI_INT, &type);
    EACH(depth, 1999) MPI_Type_contiguous(1, type, &outer), MPI_Type_free(&type), type = outer;
    flavor = CREATED, open_window(3);
    begin(LOCK);
    MPI_Put(out, 2, MPI_INT, right, 0, 1, committed(&type), win);
    end(LOCK);
    CHECK(mine[0] == 5 && mine[1] == 0 && mine[2] == 6);
    MPI_Type_free(&type), close_window();
}

static MPI_Win heard_on;
static int heard_class, deletions;

static void hear(MPI_Win *window, int *code, ...) { heard_on = *window, heard_class = class_of(*code); }

static int note_deletion(MPI_Win window, int key, void *value, void *state) {
    (void)window, (void)key, (void)state;
    return *(int *)value += 1, MPI_SUCCESS;
}

static void mistakes_have_their_classes(void) {
    MPI_Errhandler handler;
    double real = 0;
    int value = 0, flag;
    return_errors();
    FAILS(MPI_Win_allocate(rank == size - 1 ? -1 : 8, 1, MPI_INFO_NULL, WORLD, &mine, &win), MPI_ERR_SIZE);
    FAILS(MPI_Win_create(&value, 4, 0, MPI_INFO_NULL, WORLD, &win), MPI_ERR_DISP);
    FAILS(MPI_Win_allocate(INTPTR_MAX, 1, MPI_INFO_NULL, WORLD, &mine, &win), MPI_ERR_NO_MEM);
    FAILS(MPI_Win_fence(0, MPI_WIN_NULL), MPI_ERR_WIN);
    flavor = CREATED, open_window(2);
    MPI_Win_get_errhandler(win, &handler);
    CHECK(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Win_create_errhandler(hear, &handler);
    MPI_Win_set_errhandler(win, handler);
    MPI_Errhandler_free(&handler);
    FAILS(MPI_Put(&value, 1, MPI_INT, right, 0, 1, MPI_INT, win), MPI_ERR_RMA_SYNC);
    CHECK(heard_on == win && heard_class == MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_unlock(right, win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_unlock_all(win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_flush(right, win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_complete(win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_test(win, &flag), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_lock(-7, right, 0, win), MPI_ERR_LOCKTYPE);
    FAILS(MPI_Win_lock(MPI_LOCK_SHARED, size, 0, win), MPI_ERR_RANK);
    FAILS(MPI_Win_fence(1 << 30, win), MPI_ERR_ASSERT);
    FAILS(MPI_Win_attach(win, &value, 4), MPI_ERR_RMA_FLAVOR);
    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, win);
    FAILS(MPI_Win_lock(MPI_LOCK_SHARED, right, 0, win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_lock_all(0, win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Win_free(&win), MPI_ERR_RMA_SYNC);
    FAILS(MPI_Get(&value, 1, MPI_INT, right, -1, 1, MPI_INT, win), MPI_ERR_DISP);
    FAILS(MPI_Get(&value, 1, MPI_INT, right, 0, 2, MPI_INT, win), MPI_ERR_TRUNCATE);
    FAILS(MPI_Accumulate(&value, 1, MPI_INT, right, 0, 1, MPI_INT, MPI_NO_OP, win), MPI_ERR_OP);
    FAILS(MPI_Accumulate(&real, 1, MPI_DOUBLE, right, 0, 1, MPI_DOUBLE, MPI_BOR, win), MPI_ERR_OP);
    FAILS(MPI_Accumulate(&real, 1, MPI_DOUBLE, right, 0, 2, MPI_INT, MPI_SUM, win), MPI_ERR_TYPE);
    FAILS(MPI_Compare_and_swap(&real, &real, &real, MPI_DOUBLE, right, 0, win), MPI_ERR_TYPE);
    MPI_Datatype empty;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    EQUAL(MPI_Accumulate(NULL, 1, committed(&empty), right, 0, 0, MPI_DOUBLE, MPI_SUM, win), MPI_SUCCESS);
    MPI_Type_free(&empty);
    MPI_Win_unlock(right, win);
    close_window();
}

static void a_window_describes_itself(void) {
    char text[MPI_MAX_OBJECT_NAME];
    int key, flag, length, *number;
    MPI_Aint *bytes;
    MPI_Info info;
    flavor = ALLOCATED, open_window(rank + 1);
    MPI_Win_get_attr(win, MPI_WIN_BASE, &number, &flag), CHECK(flag && number == mine);
    MPI_Win_get_attr(win, MPI_WIN_SIZE, &bytes, &flag), EQUAL(*bytes, 4 * rank + 4);
    MPI_Win_get_attr(win, MPI_WIN_DISP_UNIT, &number, &flag), EQUAL(*number, 4);
    MPI_Win_get_attr(win, MPI_WIN_CREATE_FLAVOR, &number, &flag), EQUAL(*number, MPI_WIN_FLAVOR_ALLOCATE);
    MPI_Win_get_attr(win, MPI_WIN_MODEL, &number, &flag), EQUAL(*number, MPI_WIN_UNIFIED);
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, note_deletion, &key, NULL);
    MPI_Win_set_attr(win, key, &deletions);
    MPI_Win_free_keyval(&key);
    MPI_Win_get_name(MPI_WIN_NULL, text, &length), CHECK(strcmp(text, "MPI_WIN_NULL") == 0);
    MPI_Win_set_name(win, "halo"), MPI_Win_get_name(win, text, &length);
    CHECK(strcmp(text, "halo") == 0 && MPI_Win_f2c(MPI_Win_c2f(win)) == win);
    MPI_Info_create(&info), MPI_Info_set(info, "accumulate_ordering", "none");
    MPI_Win_set_info(win, info), MPI_Info_free(&info);
    MPI_Win_get_info(win, &info), MPI_Info_get(info, "accumulate_ordering", 20, text, &flag), MPI_Info_free(&info);
    CHECK(flag && strcmp(text, "none") == 0);
    close_window();
    EQUAL(deletions, 1);
}

/* It is fetched in slices. The operand ends within one of them. */
static void a_long_fetch_returns_all_and_adds_only_its_operand(void) {
    enum { COUNT = 700001, ADDED = 300007 };
    int *operand = filled(ADDED, 0, 0), *old = blank(COUNT);
    MPI_Request request;
    open_window(COUNT);
    EACH(i, COUNT) mine[i] = i;
    begin(LOCK_ALL);
    MPI_Rget_accumulate(operand, ADDED, MPI_INT, old, COUNT, MPI_INT, right, at(right, 0), COUNT, MPI_INT, MPI_SUM, win,
                        &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EACH(i, COUNT) EQUAL(old[i], i);
    MPI_Get_accumulate(NULL, 0, MPI_INT, old, COUNT, MPI_INT, right, at(right, 0), COUNT, MPI_INT, MPI_NO_OP, win);
    end(LOCK_ALL);
    EACH(i, COUNT) EQUAL(old[i], i + (i < ADDED ? operand[i] : 0));
    close_window(), free(operand), free(old);
}

int main(void) {
    start();
    for (flavor = 0; flavor < FLAVORS; flavor++) {
        EACH(i, LENGTH(COUNTS)) {
            EACH(epoch, EPOCHS) data_arrives_by_the_end_of_its_epoch(epoch, COUNTS[i]);
            datatypes_apply_on_both_sides(COUNTS[i]);
            an_access_out_of_range_touches_nothing(COUNTS[i]);
        }
        no_update_is_lost();
        a_long_fetch_returns_all_and_adds_only_its_operand();
    }
    shared_parts_lie_side_by_side_or_apart();
    one_datatype_reaches_several_attached_regions();
    the_deepest_datatype_reaches_its_target();
    a_window_describes_itself();
    mistakes_have_their_classes();
    return finish();
}
