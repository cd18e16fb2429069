/* What the C test programs share. */
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition), exit(1)))

static inline char *pattern(size_t bytes) {
    char *made = malloc(bytes);
    for (size_t i = 0; i < bytes; i++) made[i] = (char)(i % 251 + i / 4096);
    return made;
}
