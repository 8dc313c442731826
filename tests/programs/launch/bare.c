/* `bare NAME=VALUE PROGRAM`: runs the program with that one variable. */

#include <unistd.h>

int main(int argc, char **argv) { return argc < 3 || execve(argv[2], argv + 2, (char *[]){argv[1], NULL}); }
