/* `two_jobs server WAIT` and `two_jobs client END` meet through the file `port`. The server then waits for a message
 * that the client never sends. `two_jobs parent` ignores SIGCHLD, and waits for a spawned job that fails. */

#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static MPI_Comm other;
static char port[MPI_MAX_PORT_NAME];

static void serve(const char *wait) {
    MPI_Request request;
    int is_done = 0;
    MPI_Open_port(MPI_INFO_NULL, port);
    if (symlink(port, "port") != 0) MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    if (!strcmp(wait, "survive")) {
        MPI_Comm_set_errhandler(other, MPI_ERRORS_RETURN);
        int first = MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, other, MPI_STATUS_IGNORE);
        printf("%d %d\n", first != MPI_SUCCESS, MPI_Send(NULL, 0, MPI_INT, 0, 0, other) != MPI_SUCCESS);
        return;
    }
    if (!strcmp(wait, "receive")) MPI_Recv(NULL, 0, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
    if (!strcmp(wait, "probe")) MPI_Probe(MPI_ANY_SOURCE, 0, other, MPI_STATUS_IGNORE);
    if (!strcmp(wait, "barrier")) MPI_Barrier(other);
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, other, &request);
    while (!strcmp(wait, "test") && !is_done) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), usleep(1000);
    /* Longer than any of the others takes to fail. */
    sleep(9);
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (!strcmp(argv[1], "server")) serve(argv[2]);
    if (!strcmp(argv[1], "client")) {
        while (readlink("port", port, sizeof port - 1) < 0) usleep(10000);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
        if (!strcmp(argv[2], "dies")) raise(SIGKILL);
        MPI_Send(NULL, 0, MPI_INT, 0, 1, other);
    }
    if (!strcmp(argv[1], "parent")) {
        signal(SIGCHLD, SIG_IGN);
        MPI_Comm_spawn(argv[0], (char *[]){"child", NULL}, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other, MPI_ERRCODES_IGNORE);
        MPI_Send(NULL, 0, MPI_INT, 0, 0, other);
        pause();
    }
    if (!strcmp(argv[1], "child")) {
        MPI_Comm_get_parent(&other);
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, other, MPI_STATUS_IGNORE);
        MPI_Abort(MPI_COMM_WORLD, 23);
    }
    return MPI_Finalize();
}
