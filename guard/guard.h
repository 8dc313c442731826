/* What the guard's parts share. None of it is exported. */

#pragma once
#pragma GCC visibility push(hidden)

/* environment.c. These go round getenv and its kin, which a shell replaces with its own. */
int starts_with(const char *text, const char *prefix);
/* The place of `name`'s entry in `environment`, or null. */
char **entry_in(char *const *environment, const char *name);
/* Its value there, or null. */
char *value_in(char *const *environment, const char *name);
char *variable(const char *name);
void remove_variable(const char *name);
/* Removes from a list of paths those that start with `prefix`. Says whether there were any. */
int remove_paths(const char *name, const char *prefix);
int swap_is_off(char *const *environment);

/* foreign.c */
int is_under_other_launcher(void);
void let_open_mpi_start(void);
/* For a process in which an MPI other than Open MPI will stay. Returns if it may. */
void judge_other_mpi(int is_mixed_with_ours);

/* follow.c */
#define CARRIED_VARIABLE "GUARD_CARRIED_BY_HAWSER"
void start_following(const char *guard);

/* guard.c */
extern int is_left_alone;

#pragma GCC visibility pop
