/* A library that crashes as it is loaded, while the loader holds its lock. */

static int *volatile nowhere;

__attribute__((constructor)) static void set_up_plugin(void) { *nowhere = 1; }
