/* Links no MPI. Opens each library on its command line, and then runs the `main` of the last. */

#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *library = NULL;
    for (int i = 1; i < argc; i++)
        if (!(library = dlopen(argv[i], RTLD_NOW | (i + 1 < argc ? RTLD_GLOBAL : RTLD_LOCAL)))) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
    argv[1] = NULL;
    return ((int (*)(int, char **))dlsym(library, "main"))(1, argv);
}
