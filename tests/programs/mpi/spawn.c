/* Jobs that start and meet each other. A spawned copy gets its part as its first argument. */
#include <unistd.h>

#include "check.h"

enum { LONG = 100000 };
static char *self;

/* Everyone gets a long message from the rank before it, whichever job that is in. */
static void mingle(MPI_Comm inter, int high) {
    MPI_Comm merged;
    int me, count;
    MPI_Intercomm_merge(inter, high, &merged);
    MPI_Comm_rank(merged, &me);
    MPI_Comm_size(merged, &count);
    int *data = filled(LONG, me, 0), before = (me + count - 1) % count;
    MPI_Sendrecv_replace(data, LONG, MPI_INT, (me + 1) % count, 0, before, 0, merged, MPI_STATUS_IGNORE);
    HOLDS(data, LONG, before, 0);
    MPI_Comm_free(&merged);
}

static MPI_Comm spawn(char *part, int ranks) {
    MPI_Comm children;
    int codes[2] = {-1, -1};
    MPI_Comm_spawn(self, (char *[]){part, "two words", NULL}, ranks, MPI_INFO_NULL, size - 1, WORLD, &children, codes);
    EACH(i, ranks) EQUAL(codes[i], MPI_SUCCESS);
    return children;
}

static int play(char **argv, MPI_Comm parent) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;
    if (!strcmp(argv[1], "mingle")) {
        CHECK(!strcmp(argv[2], "two words"));
        mingle(parent, 1);
        MPI_Comm_disconnect(&parent);
        MPI_Comm_get_parent(&parent);
        CHECK(parent == MPI_COMM_NULL);
    } else if (!strcmp(argv[1], "serve")) {
        MPI_Open_port(MPI_INFO_NULL, port);
        if (rank == 0) MPI_Publish_name("a service/with ../ in it", MPI_INFO_NULL, port);
        MPI_Barrier(parent);
        MPI_Comm_accept(rank ? NULL : port, MPI_INFO_NULL, 0, WORLD, &other);
        mingle(other, 0);
    } else if (!strcmp(argv[1], "call")) {
        MPI_Lookup_name("a service/with ../ in it", MPI_INFO_NULL, port);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &other);
        mingle(other, 1);
    } else if (!strcmp(argv[1], "leave")) {
        int *number, flag;
        MPI_Comm_get_attr(WORLD, MPI_APPNUM, &number, &flag);
        MPI_Buffer_attach(malloc(8 * LONG), 8 * LONG);
        MPI_Bsend(filled(LONG, *number, atoi(getenv("GIVEN"))), LONG, MPI_INT, 0, 0, parent);
    } else if (!strcmp(argv[1], "vanish")) {
        MPI_Barrier(parent);
        MPI_Comm_disconnect(&parent);
        usleep(500000);
        exit(42);
    } else {
        MPI_Barrier(parent);
        usleep(300000);
        exit(42);
    }
    return MPI_Finalize();
}

static void a_job_that_ends_without_disconnecting_still_delivers(void) {
    MPI_Comm children;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "env", "GIVEN=5");
    char *words[] = {"leave", NULL};
    MPI_Comm_spawn_multiple(2, (char *[]){self, self}, (char **[]){words, words}, (int[]){1, 1}, (MPI_Info[]){info, info},
                            0, WORLD, &children, MPI_ERRCODES_IGNORE);
    if (rank > 0) return;
    usleep(100000);
    int *data = blank(LONG);
    EACH(from, 2) {
        MPI_Recv(data, LONG, MPI_INT, from, 0, children, MPI_STATUS_IGNORE);
        HOLDS(data, LONG, from, 5);
    }
}

static void mistakes_are_errors_at_every_rank(void) {
    char port[MPI_MAX_PORT_NAME];
    MPI_Comm other;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "timeout", "0.1");
    FAILS(MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, WORLD, &other, MPI_ERRCODES_IGNORE), MPI_ERR_SPAWN);
    FAILS(MPI_Comm_connect("nowhere", MPI_INFO_NULL, 0, WORLD, &other), MPI_ERR_PORT);
    MPI_Open_port(MPI_INFO_NULL, port);
    FAILS(MPI_Comm_connect(port, info, 0, WORLD, &other), MPI_ERR_PORT);
    MPI_Close_port(port);
    FAILS(MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &other), MPI_ERR_PORT);
    FAILS(MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &other), MPI_ERR_PORT);
    FAILS(MPI_Lookup_name("unheard of", MPI_INFO_NULL, port), MPI_ERR_NAME);
    FAILS(MPI_Unpublish_name("unheard of", MPI_INFO_NULL, port), MPI_ERR_SERVICE);
}

static int go_on_while_a_child_fails(const char *how) {
    MPI_Comm child = spawn(strcmp(how, "disconnected") ? "fail" : "vanish", 1);
    MPI_Barrier(child);
    if (!strcmp(how, "waiting")) MPI_Recv(NULL, 0, MPI_INT, 0, 0, child, MPI_STATUS_IGNORE);
    if (!strcmp(how, "disconnected")) MPI_Comm_disconnect(&child);
    return finish();
}

int main(int argc, char **argv) {
    start();
    self = argv[0];
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) return play(argv, other);
    if (argc > 1) return go_on_while_a_child_fails(argv[1]);
    other = spawn("mingle", 2);
    mingle(other, 0);
    MPI_Comm_disconnect(&other);
    MPI_Barrier(spawn("serve", 2));
    spawn("call", 1);
    RUN(a_job_that_ends_without_disconnecting_still_delivers());
    return_errors();
    RUN(mistakes_are_errors_at_every_rank());
    return finish();
}
