/* The thread that frees a context's objects when it is closed or its process ends, as the kernel would.
 * Each context has a connection, over which it sends its address and nothing else. */
#include "command.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

struct connection {
    int fd;
    struct context *context;
};

int listen_for_contexts(void) {
    struct sockaddr_un address = {AF_UNIX, REAPER_SOCKET};
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, SOMAXCONN)) die("cannot listen: %m");
    return listener;
}

static void watch(int poller, int fd) {
    struct connection *connection = calloc(1, sizeof *connection);
    connection->fd = fd;
    if (epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {connection}})) die("cannot watch a context: %m");
}

void *reap_contexts(void *listener) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    int poller = epoll_create1(EPOLL_CLOEXEC);
    watch(poller, *(int *)listener);
    for (struct epoll_event event;;) {
        if (epoll_wait(poller, &event, 1, -1) != 1) continue;
        struct connection *connection = event.data.ptr;
        if (connection->fd == *(int *)listener) {
            watch(poller, accept4(connection->fd, NULL, NULL, SOCK_CLOEXEC));
        } else if (read(connection->fd, &connection->context, sizeof connection->context) <= 0) {
            if (connection->context) free_context(connection->context);
            close(connection->fd);
            free(connection);
        }
    }
}
