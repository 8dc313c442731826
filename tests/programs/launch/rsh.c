/* rsh NAMESPACE ADDRESS COMMAND...: runs the command in that network namespace, with its standard input and
   output carried over TCP to the address there. Like ssh, it hangs when that network is cut, and the command
   outlives it. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int near;

static int must(int result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(255);
    }
    return result;
}

static int tcp_socket(void) {
    int fd = must(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    must(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "setsockopt");
    return fd;
}

static void copy(int from, int to) {
    char bytes[1 << 16];
    for (ssize_t count; (count = read(from, bytes, sizeof bytes)) > 0;)
        for (ssize_t done = 0; done < count;)
            done += must(write(to, bytes + done, count - done), "write");
}

static void *forward_input(void *unused) {
    copy(0, near);
    shutdown(near, SHUT_WR);
    return unused;
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(argv[2])};
    near = tcp_socket();
    must(setns(must(open(argv[1], O_RDONLY | O_CLOEXEC), argv[1]), CLONE_NEWNET), "setns");
    int listener = tcp_socket();
    /* A low port, so that a firewall can tell it from the launcher's. */
    int port = 22;
    do
        address.sin_port = htons(port++);
    while (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 && errno == EADDRINUSE);
    must(listen(listener, 1), "listen");
    must(connect(near, (struct sockaddr *)&address, sizeof address), "connect");
    int far = must(accept4(listener, NULL, NULL, SOCK_CLOEXEC), "accept");
    close(listener);

    if (must(fork(), "fork") == 0) {
        setsid();
        dup2(far, 0);
        dup2(far, 1);
        must(execvp(argv[3], argv + 3), argv[3]);
    }
    close(far);
    pthread_t thread;
    pthread_create(&thread, NULL, forward_input, NULL);
    copy(near, 1);
    int status;
    must(wait(&status), "wait");
    return WIFEXITED(status) ? WEXITSTATUS(status) : 255;
}
