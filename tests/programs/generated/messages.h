/* The point-to-point steps. A step's number is its tag. */

enum { STANDARD, SYNCHRONOUS, BUFFERED, RESTARTABLE };
enum { NAMED, ANY_TAG, PERSISTENTLY, PROBED, CLAIMED };

static void send_in_mode(int mode, Buffer *own, int count, int to) {
    if (mode == STANDARD) MPI_Isend(own->data, count, own->type, to, step, comm, request());
    if (mode == SYNCHRONOUS) MPI_Issend(own->data, count, own->type, to, step, comm, request());
    if (mode == BUFFERED) MPI_Bsend(own->data, count, own->type, to, step, comm);
    if (mode == RESTARTABLE) MPI_Send_init(own->data, count, own->type, to, step, comm, request()), start_last();
}

/* Each rank sends `fan` messages. Those between two ranks must keep their order, which differs by `number`. */
static void scatter_messages(int slot, int most, int fan, int mode, int way, int sent_as, int received_as) {
    begin(slot);
    int *taken = calloc(members, sizeof *taken);
#define SHIFT(number) (int)(mix(0, 0, (number) / 2) % members)
    EACH(number, fan) {
        int count = count_for(me, number, most);
        send_in_mode(mode, fill(buffer(count, sent_as), 0, count, me, number), count, around(me + SHIFT(number)));
    }
    EACH(turn, fan) {
        MPI_Status status;
        MPI_Message message;
        int number = turn, from = around(me - SHIFT(turn));
        if (way == PROBED) MPI_Probe(MPI_ANY_SOURCE, step, comm, &status);
        if (way == CLAIMED) MPI_Mprobe(MPI_ANY_SOURCE, step, comm, &message, &status);
        if (way >= PROBED) {
            from = status.MPI_SOURCE;
            for (number = taken[from]; number < fan && around(from + SHIFT(number)) != me;) number++;
            CHECK(number < fan);
            taken[from] = number + 1;
            EQUAL(count_of(&status, MPI_INT), count_for(from, number, most));
        }
        Buffer *into = buffer(most, received_as);
        expect(into, 0, count_for(from, number, most), from, number);
        if (way <= ANY_TAG) MPI_Irecv(into->data, most, into->type, from, way ? MPI_ANY_TAG : step, comm, request());
        if (way == PERSISTENTLY) MPI_Recv_init(into->data, most, into->type, from, step, comm, request()), start_last();
        if (way == PROBED) MPI_Recv(into->data, most, into->type, from, step, comm, MPI_STATUS_IGNORE);
        if (way == CLAIMED) MPI_Imrecv(into->data, most, into->type, &message, request());
    }
    free(taken);
}

enum { SENDRECV, REPLACE, IN_TURN };

static void shift(int slot, int count, int way, int sent_as, int received_as) {
    begin(slot);
    int distance = way == IN_TURN && members > 1 ? 1 : mix(0, 0, 0) % members;
    int to = around(me + distance), from = around(me - distance);
    Buffer *own = fill(buffer(count, sent_as), 0, count, me, 0), *into = way == REPLACE ? own : buffer(count, received_as);
    expect(into, 0, count, from, 0);
    if (way == REPLACE) MPI_Sendrecv_replace(own->data, count, own->type, to, step, from, step, comm, MPI_STATUS_IGNORE);
    else if (way == SENDRECV || members == 1)
        MPI_Sendrecv(own->data, count, own->type, to, step, into->data, count, into->type, from, step, comm, MPI_STATUS_IGNORE);
    else EACH(turn, 2) {
        if (turn == me % 2) MPI_Send(own->data, count, own->type, to, step, comm);
        else MPI_Recv(into->data, count, into->type, from, step, comm, MPI_STATUS_IGNORE);
    }
}

static void partitioned(int slot, int unit, int sent, int received) {
    begin(slot);
    int count = unit * sent * received, distance = mix(0, 0, 0) % members, first = mix(me, 0, 1) % sent;
    Buffer *own = fill(buffer(count, DENSE), 0, count, me, 0), *into = buffer(count, DENSE);
    expect(into, 0, count, around(me - distance), 0);
    MPI_Precv_init(into->data, received, count / received, MPI_INT, around(me - distance), step, comm, MPI_INFO_NULL, request());
    start_last();
    MPI_Psend_init(own->data, sent, count / sent, MPI_INT, around(me + distance), step, comm, MPI_INFO_NULL, request());
    start_last();
    EACH(i, sent) MPI_Pready((first + i) % sent, requests[request_count - 1]);
}
