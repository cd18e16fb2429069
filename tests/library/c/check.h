/* What the C test programs share. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition), exit(1)))

static inline char *pattern(size_t bytes) {
    char *made = malloc(bytes);
    for (size_t i = 0; i < bytes; i++) made[i] = (char)(i % 251 + i / 4096);
    return made;
}

static inline int is_stopped(const char *pid) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    FILE *stat = fopen(path, "r");
    CHECK(stat && fscanf(stat, "%*d (%*[^)]) %c", &state) == 1 && !fclose(stat));
    return state == 'T';
}

/* `pids` ends with NULL. */
static inline void stop_nodes(char **pids) {
    for (char **pid = pids; *pid; pid++) {
        kill(atoi(*pid), SIGSTOP);
        for (int waited_ms = 0; !is_stopped(*pid); waited_ms++) CHECK(waited_ms < 60000 && !usleep(1000));
    }
}

static inline void wake_nodes(char **pids) {
    for (char **pid = pids; *pid; pid++) kill(atoi(*pid), SIGCONT);
}
