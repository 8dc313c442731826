/* Stands for a library that looks for its job only through PMIx, and calls itself NAME. With no server, it runs alone. */

#include <stddef.h>
#include <stdio.h>

int PMIx_Init(void *process, void *info, size_t count);

int main(void) {
    char process[512];
    PMIx_Init(process, NULL, 0);
    return puts(NAME " Version: alone") < 0;
}
