/* A manager that prints where its workers run: by $HOST, or else by the host's name. Each argument is a step.
 * N spawns so many workers, and keeps them. N@HOST names their host. In +N a worker is spawned, which spawns N.
 * A lone - sends all workers home. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NAME = 256, MOST = 16 };
static MPI_Comm kept[MOST];
static int jobs;

static void send_home(void) {
    while (jobs > 0) {
        MPI_Barrier(kept[--jobs]);
        MPI_Comm_disconnect(&kept[jobs]);
    }
}

/* Adds the workers' reports to `line`. */
static void hire(char *self, char *step, char *line) {
    static char reports[MOST][NAME];
    int nests = step[0] == '+', count = nests ? 1 : atoi(step);
    char *host = strchr(step, '@');
    MPI_Info info;
    MPI_Info_create(&info);
    if (host) MPI_Info_set(info, "host", host + 1);
    if (getenv("HANDLER")) MPI_Info_set(info, "mpi_initial_errhandler", getenv("HANDLER"));
    MPI_Comm_spawn(self, (char *[]){nests ? step + 1 : NULL, NULL}, count, info, 0, MPI_COMM_SELF, &kept[jobs],
                   MPI_ERRCODES_IGNORE);
    MPI_Info_free(&info);
    MPI_Gather(NULL, 0, MPI_CHAR, reports, NAME, MPI_CHAR, MPI_ROOT, kept[jobs++]);
    for (int i = 0; i < count; i++) strcat(strcat(line, *line ? " " : ""), reports[i]);
}

int main(int argc, char **argv) {
    MPI_Comm parent;
    int rank, size;
    char line[NAME * MOST] = "";
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (parent != MPI_COMM_NULL) {
        const char *shown = getenv("SHOWN") ? getenv(getenv("SHOWN")) : getenv("HOST");
        if (shown) strcpy(line, shown);
        else gethostname(line, NAME);
        if (argc > 1) hire(argv[0], argv[1], line);
        MPI_Gather(line, NAME, MPI_CHAR, NULL, 0, MPI_CHAR, 0, parent);
        MPI_Barrier(parent);
        MPI_Comm_disconnect(&parent);
    } else {
        /* The ranks take turns at being the manager. */
        for (int i = 1; i < argc; i++) {
            if (!strcmp(argv[i], "-")) send_home();
            else if ((i - 1) % size == rank) hire(argv[0], argv[i], line);
            if (*line) puts(line), fflush(stdout);
            *line = 0;
            MPI_Barrier(MPI_COMM_WORLD);
        }
    }
    send_home();
    return MPI_Finalize();
}
