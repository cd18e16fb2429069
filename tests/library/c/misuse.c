/* Bad arguments, a cancellation and a fork, through the C library.
 *
 *   misuse FOLDER NODE_PID...
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sluicefs.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define FAILS(call, code, words) \
    CHECK((call) == -1 && errno == (code) && strstr(sluicefs_last_error(), (words)))

enum { BYTES = 5 << 20, PAGE = 4096 };

static sluicefs_fs *fs;
static sluicefs_file *file;
static char path[300], *expected, found[BYTES];

static void bad_handles(void) {
    sluicefs_file *closed;
    FAILS(sluicefs_connect(NULL, NULL, &fs), EFAULT, "null");
    FAILS(sluicefs_connect("default", "/no/such", &fs), ENOENT, "/no/such");
    FAILS(sluicefs_open(NULL, path, O_RDONLY, 0, &closed), EBADF, "closed");
    FAILS(sluicefs_open(fs, path, O_RDONLY, 0, NULL), EFAULT, "null");
    FAILS(sluicefs_open(fs, path, O_WRONLY | O_APPEND, 0, &closed), EINVAL, "flags");
    FAILS(sluicefs_open(fs, path, O_RDWR | O_CREAT | O_EXCL, 0, &closed), EEXIST, "");
    CHECK(!sluicefs_open(fs, path, O_RDONLY, 0, &closed));
    FAILS(sluicefs_write(closed, "x", 1, 0, 0), EBADF, "not open for");
    CHECK(!sluicefs_close(closed));
    FAILS(sluicefs_close(closed), EBADF, "closed");
    FAILS(sluicefs_read(closed, found, 1, 0, 0), EBADF, "closed");
    FAILS(sluicefs_sync((sluicefs_file *)fs), EBADF, "closed");
    FAILS(sluicefs_counter("none", &(uint64_t){0}), EINVAL, "no counter");
}

static void bad_buffers(void) {
    char *pages = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!munmap(pages + PAGE, PAGE) && !mprotect(pages + 2 * PAGE, PAGE, PROT_READ));
    FAILS(sluicefs_read(file, NULL, 1, 0, 9), EFAULT, "null");
    FAILS(sluicefs_read(file, pages, PAGE + 1, 0, 0), EFAULT, "has 4096 bytes");
    FAILS(sluicefs_read(file, pages + 2 * PAGE, 1, 0, 0), EFAULT, "read-only");
    FAILS(sluicefs_write(file, pages + PAGE, 1, 0, 0), EFAULT, "freed");
    FAILS(sluicefs_read(file, pages, 1, -1, 0), EINVAL, "negative");
    FAILS(sluicefs_read(file, pages, SIZE_MAX, 0, 1), EINVAL, "larger");
    FAILS(sluicefs_write(file, pages, 1, INT64_MAX, 0), EFBIG, "");
    CHECK(sluicefs_read(file, NULL, 0, 0, 0) == 0 && !sluicefs_buffer_register(pages, 100));
    FAILS(sluicefs_buffer_register(pages, 100), EEXIST, "already");
    FAILS(sluicefs_read(file, pages, 100, 0, 1), EINVAL, "has 100 bytes");
    CHECK(!munmap(pages, PAGE));
    FAILS(sluicefs_read(file, pages, 100, 0, 0), EFAULT, "freed");
    CHECK(!sluicefs_buffer_deregister(pages));
    FAILS(sluicefs_buffer_deregister(pages), ENOENT, "not registered");
}

static void cancelled_batch(char **nodes) {
    sluicefs_batch *batch;
    sluicefs_event event;
    sluicefs_request requests[] = {{SLUICEFS_READ, file, found, BYTES, 0, 0, &event}, {.opcode = 7}};
    FAILS(sluicefs_batch_create(0, &batch), EINVAL, "depth");
    CHECK(!sluicefs_batch_create(2, &batch));
    FAILS(sluicefs_batch_submit(batch, 2, requests), EINVAL, "opcode");
    CHECK(sluicefs_batch_wait(batch, 1, 1, &event, NULL) == 0);

    CHECK(sluicefs_read(file, found, BYTES, 0, 0) == BYTES && !sluicefs_read(file, found, 1, BYTES, 0));
    stop_nodes(nodes);
    int failed = sluicefs_batch_submit(batch, 1, requests) ||
                 sluicefs_batch_wait(batch, 1, 1, &event, &(struct timespec){0, 100000000}) ||
                 sluicefs_batch_cancel(batch);
    memset(found, 0, BYTES);
    wake_nodes(nodes);
    CHECK(!failed && sluicefs_batch_wait(batch, 1, 1, &event, NULL) == 1);
    CHECK(event.cookie == &event && event.result == -ECANCELED && !sluicefs_batch_destroy(batch));
    CHECK(sluicefs_read(file, expected, BYTES, 0, 0) == BYTES);
    for (size_t i = 0; i < BYTES; i++) CHECK(!found[i]);
}

static int count_name(void *count, const char *name, const sluicefs_attributes *attributes) {
    return *(int *)count += !strcmp(name, "f") && attributes->size == BYTES, 0;
}

int main(int count, char **arguments) {
    CHECK(count > 2 && !sluicefs_connect("default", NULL, &fs));
    snprintf(path, sizeof path, "%s/f", arguments[1]);
    CHECK(!sluicefs_open(fs, path, O_RDWR | O_CREAT, 0600, &file));
    CHECK(sluicefs_write(file, expected = pattern(BYTES), BYTES, 0, 0) == BYTES && !sluicefs_sync(file));
    bad_handles();
    bad_buffers();
    cancelled_batch(arguments + 2);

    int status, names = 0;
    if (!fork()) _exit(sluicefs_read(file, found, BYTES, 0, 0) != BYTES || memcmp(found, expected, BYTES));
    CHECK(wait(&status) > 0 && status == 0);

    sluicefs_attributes attributes;
    CHECK(!sluicefs_list(fs, arguments[1], count_name, &names) && names == 1);
    CHECK(!sluicefs_disconnect(fs) && !sluicefs_truncate(file, 3) && !sluicefs_fstat(file, &attributes));
    CHECK(attributes.size == 3 && attributes.mode == 0100600 && !sluicefs_close(file));
    free(expected);
    return 0;
}
