/* raw_exec PROGRAM...: runs the program in a child, with no environment and past the C library's exec functions, as a
   wrapper written in Go does. */
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char *nothing[] = {NULL};
    int status;
    if (fork() == 0)
        return syscall(SYS_execve, argv[1], argv + 1, nothing);
    return wait(&status) < 0 || status != 0;
}
