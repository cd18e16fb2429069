/* Reads a file, and prints how many of its bytes the kernel put straight into the buffer. It stands
 * between the library and the two calls that read a socket.
 *
 *   no_copy PATH BYTES
 */
#define _GNU_SOURCE
#include <sluicefs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "check.h"

static char *buffer;
static size_t bytes;
static _Atomic size_t direct_bytes;

static ssize_t note(ssize_t count, char *start, size_t room) {
    if (count > 0 && start >= buffer && start < buffer + bytes)
        direct_bytes += (size_t)count < room ? (size_t)count : room;
    return count;
}

ssize_t recv(int fd, void *start, size_t room, int flags) {
    return note(syscall(SYS_recvfrom, fd, start, room, flags, NULL, NULL), start, room);
}

ssize_t readv(int fd, const struct iovec *parts, int count) {
    return note(syscall(SYS_readv, fd, parts, count), parts->iov_base, parts->iov_len);
}

int main(int count, char **arguments) {
    sluicefs_fs *fs;
    sluicefs_file *file;
    CHECK(count == 3 && (buffer = malloc(bytes = atol(arguments[2]))));
    CHECK(!sluicefs_connect("default", NULL, &fs) && !sluicefs_open(fs, arguments[1], O_RDONLY, 0, &file));
    CHECK(sluicefs_read(file, buffer, bytes, 0, 0) == (ssize_t)bytes);
    printf("%zu\n", direct_bytes);
    return sluicefs_close(file) || sluicefs_disconnect(fs);
}
