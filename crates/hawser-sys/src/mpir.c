/* The symbols of the MPIR process acquisition interface, version 1.1. They are in C because a debugger
 * finds them by these names and types, and reads and writes them behind the compiler's back. */

typedef struct {
    const char *host_name;
    const char *executable_name;
    int pid;
} MPIR_PROCDESC;

enum { MPIR_DEBUG_SPAWNED = 1 };

MPIR_PROCDESC *MPIR_proctable;
int MPIR_proctable_size;
volatile int MPIR_being_debugged;
volatile int MPIR_debug_state;
/* These two speak by being there: the starter is no rank, and a debugger need not attach to every rank. */
volatile int MPIR_i_am_starter;
volatile int MPIR_partial_attach_ok;

__attribute__((noinline)) void MPIR_Breakpoint(void) { __asm__ volatile("" ::: "memory"); }

void hawser_mpir_publish(MPIR_PROCDESC *table, int size) {
    /* The linker would drop them if nothing used them. */
    MPIR_i_am_starter = MPIR_partial_attach_ok = 1;
    MPIR_proctable = table;
    MPIR_proctable_size = size;
    MPIR_debug_state = MPIR_DEBUG_SPAWNED;
    if (MPIR_being_debugged)
        MPIR_Breakpoint();
}
