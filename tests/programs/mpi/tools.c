/* The tool interface: a setting written before MPI_Init decides which counter moves. */
#include "check.h"

#define WORKS(call) EQUAL(call, MPI_SUCCESS)

static MPI_T_cvar_handle transports;

static void strings_report_the_room_that_they_need(void) {
    int index, length = 0, cvars, listed;
    char name[8];
    WORKS(MPI_T_cvar_get_index("HAWSER_TRANSPORTS", &index));
    WORKS(MPI_T_cvar_get_info(index, name, &length, NULL, NULL, NULL, NULL, NULL, NULL, NULL));
    EQUAL(length, sizeof "HAWSER_TRANSPORTS");
    length = sizeof name;
    WORKS(MPI_T_cvar_get_info(index, name, &length, NULL, NULL, NULL, NULL, NULL, NULL, NULL));
    CHECK(!strcmp(name, "HAWSER_"));
    WORKS(MPI_T_cvar_handle_alloc(index, NULL, &transports, &length));
    WORKS(MPI_T_cvar_get_num(&cvars));
    WORKS(MPI_T_category_get_info(0, NULL, NULL, NULL, NULL, &listed, NULL, NULL));
    EQUAL(listed, cvars);
    EQUAL(MPI_T_cvar_get_index("MPIR_CVAR_ANYTHING", &index), MPI_T_ERR_INVALID_NAME);
    EQUAL(MPI_T_cvar_handle_alloc(cvars, NULL, &transports, &length), MPI_T_ERR_INVALID_INDEX);
}

static MPI_T_pvar_handle watch(MPI_T_pvar_session session, const char *name, int class) {
    MPI_T_pvar_handle handle;
    int index, count;
    WORKS(MPI_T_pvar_get_index(name, class, &index));
    WORKS(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count));
    return handle;
}

static void counters_count_while_started(void) {
    enum { COUNT = 1000 };
    MPI_T_pvar_session session;
    unsigned long long value, after[3];
    int *data = blank(COUNT);
    WORKS(MPI_T_pvar_session_create(&session));
    MPI_T_pvar_handle tcp = watch(session, "tcp_bytes_sent", MPI_T_PVAR_CLASS_COUNTER),
                      shm = watch(session, "shm_bytes_sent", MPI_T_PVAR_CLASS_COUNTER),
                      pending = watch(session, "pending_requests", MPI_T_PVAR_CLASS_LEVEL);
    EACH(round, 3) {
        if (round == 1) WORKS(MPI_T_pvar_start(session, MPI_T_PVAR_ALL_HANDLES));
        MPI_Sendrecv_replace(data, COUNT, MPI_INT, right, 0, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        WORKS(MPI_T_pvar_stop(session, tcp));
        WORKS(MPI_T_pvar_read(session, tcp, &after[round]));
    }
    /* Crossed dials can replay the first round's message, so only a lower bound holds. */
    CHECK(after[0] == 0 && after[1] >= 4 * COUNT && after[2] == after[1]);
    WORKS(MPI_T_pvar_readreset(session, tcp, &value));
    EQUAL(value, after[2]);
    WORKS(MPI_T_pvar_read(session, tcp, &value));
    EQUAL(value, 0);
    WORKS(MPI_T_pvar_read(session, shm, &value));
    EQUAL(value, 0);
    MPI_Request request;
    MPI_Irecv(data, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
    WORKS(MPI_T_pvar_read(session, pending, &value));
    EQUAL(value, 1);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(MPI_T_pvar_start(session, pending), MPI_T_ERR_PVAR_NO_STARTSTOP);
    WORKS(MPI_T_pvar_session_free(&session));
    EQUAL(MPI_T_pvar_read(session, tcp, &value), MPI_T_ERR_INVALID_SESSION);
}

int main(void) {
    int number;
    char value[1024];
    EQUAL(MPI_T_cvar_get_num(&number), MPI_T_ERR_NOT_INITIALIZED);
    WORKS(MPI_T_init_thread(MPI_THREAD_SINGLE, &number));
    strings_report_the_room_that_they_need();
    EQUAL(MPI_T_cvar_write(transports, "pigeon"), MPI_T_ERR_INVALID);
    WORKS(MPI_T_cvar_write(transports, "tcp"));
    start();
    EQUAL(MPI_T_cvar_write(transports, "shm"), MPI_T_ERR_CVAR_SET_NOT_NOW);
    WORKS(MPI_T_cvar_read(transports, value));
    CHECK(!strcmp(value, "tcp"));
    RUN(counters_count_while_started());
    WORKS(MPI_T_finalize());
    return finish();
}
