/* Files, links and mounts. Whatever fails ends the command. */
#include "command.h"

#include <dirent.h>
#include <stdarg.h>
#include <sys/mount.h>
#include <sys/stat.h>

/* Never freed: the command only makes these while it starts, or for one fault. */
char *text(const char *format, ...) {
    va_list arguments;
    char *made;
    va_start(arguments, format);
    if (vasprintf(&made, format, arguments) < 0) die("out of memory");
    va_end(arguments);
    return made;
}

static void make_parent(const char *path) {
    char *parent = strndup(path, strrchr(path, '/') - path);
    make_folder(parent);
    free(parent);
}

void make_folder(const char *path) {
    if (mkdir(path, 0755) == 0 || errno == EEXIST) return;
    if (errno == ENOENT) make_parent(path);
    if (mkdir(path, 0755)) die("cannot make %s: %m", path);
}

/* A reader sees the old line or the new one. */
void put(const char *folder, const char *name, const char *format, ...) {
    char *path = text("%s/%s", folder, name), *draft = text(STATE "/draft.%d", own_pid);
    FILE *file = fopen(draft, "we");
    if (!file) die("cannot write %s: %m", path);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fclose(file);
    make_parent(path);
    if (rename(draft, path)) die("cannot write %s: %m", path);
    free(path), free(draft);
}

/* Leaves alone what is there already. */
void make_link(const char *target, const char *folder, const char *name) {
    char *path = text("%s/%s", folder, name);
    make_parent(path);
    if (symlink(target, path) && errno != EEXIST) die("cannot link %s: %m", path);
    free(path);
}

/* Whatever `into` lacks of `from` becomes a link. */
void link_entries(const char *from, const char *into) {
    DIR *folder = opendir(from);
    if (!folder) die("cannot list %s: %m", from);
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.') make_link(text("%s/%s", from, entry->d_name), into, entry->d_name);
    closedir(folder);
}

void bind_mount(const char *from, const char *onto) {
    if (mount(from, onto, NULL, MS_BIND | MS_REC, NULL)) die("cannot mount %s on %s: %m", from, onto);
}
