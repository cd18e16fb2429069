/* The SluiceFS client library. Generated from its Rust source; do not edit.
 *
 * A call that fails returns -1 and sets errno, and sluicefs_last_error() then names the cause.
 * Calls may come from any thread, and handles stay usable in a forked child. A null or closed
 * handle gives EBADF. Once a call has returned, or a batch has reported a request, nothing touches
 * its buffer. */

#ifndef SLUICEFS_H
#define SLUICEFS_H

#include <fcntl.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

/**
 * A request's opcode: as sluicefs_read().
 */
#define SLUICEFS_READ 0

/**
 * A request's opcode: as sluicefs_write().
 */
#define SLUICEFS_WRITE 1

/**
 * Requests that run in the background, in any order. A forked child finds it empty.
 */
typedef struct sluicefs_batch sluicefs_batch;

/**
 * An open file. It has no position.
 */
typedef struct sluicefs_file sluicefs_file;

/**
 * A connection to a filesystem.
 */
typedef struct sluicefs_fs sluicefs_fs;

/**
 * One read or write, with the arguments of sluicefs_read().
 */
typedef struct sluicefs_request {
  /**
   * SLUICEFS_READ or SLUICEFS_WRITE.
   */
  int opcode;
  /**
   * The file.
   */
  struct sluicefs_file *file;
  /**
   * The buffer.
   */
  void *base;
  /**
   * The bytes to move.
   */
  size_t size;
  /**
   * Where in the file.
   */
  int64_t offset;
  /**
   * Where in the buffer.
   */
  int64_t buffer_offset;
  /**
   * The caller's own.
   */
  void *cookie;
} sluicefs_request;

/**
 * A request that has ended.
 */
typedef struct sluicefs_event {
  /**
   * The request's.
   */
  void *cookie;
  /**
   * The bytes moved, or an errno, negated.
   */
  ssize_t result;
} sluicefs_event;

/**
 * What a path or an open file is.
 */
typedef struct sluicefs_attributes {
  /**
   * As `st_ino` on a mount.
   */
  uint64_t inode;
  /**
   * In bytes.
   */
  uint64_t size;
  /**
   * Since the Unix epoch.
   */
  int64_t mtime_ns;
  /**
   * As `st_mode`.
   */
  uint32_t mode;
  /**
   * Its names.
   */
  uint32_t links;
  /**
   * Its owner.
   */
  uint32_t uid;
  /**
   * Its group.
   */
  uint32_t gid;
} sluicefs_attributes;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "0.1.0".
 */
const char *sluicefs_version(void);

/**
 * Reads one of this process's counters, such as "gpu_direct_bytes".
 */
int sluicefs_counter(const char *name, uint64_t *value);

/**
 * Makes a batch for up to `depth` requests, from 1 to 65536, that have not yet been reported.
 */
int sluicefs_batch_create(unsigned int depth, struct sluicefs_batch **batch);

/**
 * Starts all the requests, or none: EAGAIN if they exceed the depth, or the error of one that is bad.
 */
int sluicefs_batch_submit(struct sluicefs_batch *batch,
                          unsigned int count,
                          const struct sluicefs_request *requests);

/**
 * Fills up to `most` events and returns their count, once there are `least`, nothing else is
 * running, or `timeout` has passed. NULL is no timeout. A timeout cancels nothing.
 */
ssize_t sluicefs_batch_wait(struct sluicefs_batch *batch,
                            unsigned int least,
                            unsigned int most,
                            struct sluicefs_event *events,
                            const struct timespec *timeout);

/**
 * Ends every running request, with -ECANCELED unless it finishes first. On return nothing touches
 * their buffers, and sluicefs_batch_wait() has their events.
 */
int sluicefs_batch_cancel(struct sluicefs_batch *batch);

/**
 * Cancels the batch, and closes the handle.
 */
int sluicefs_batch_destroy(struct sluicefs_batch *batch);

/**
 * Why this thread's latest failure happened, and what to do. The text lasts until its next one.
 */
const char *sluicefs_last_error(void);

/**
 * As open(2), with O_RDONLY, O_WRONLY or O_RDWR, and O_CREAT, O_EXCL and O_TRUNC. O_CLOEXEC,
 * O_DIRECT and O_NOATIME always hold, and any other flag gives EINVAL.
 */
int sluicefs_open(struct sluicefs_fs *fs,
                  const char *path,
                  int flags,
                  mode_t mode,
                  struct sluicefs_file **file);

/**
 * Syncs a file that is open for writing, and closes the handle whatever the result.
 */
int sluicefs_close(struct sluicefs_file *file);

/**
 * Returns once the writes so far are durable, and visible to every client.
 */
int sluicefs_sync(struct sluicefs_file *file);

/**
 * As fstat(2).
 */
int sluicefs_fstat(struct sluicefs_file *file, struct sluicefs_attributes *attributes);

/**
 * As ftruncate(2).
 */
int sluicefs_truncate(struct sluicefs_file *file, int64_t size);

/**
 * Registers writable host or GPU memory with the RDMA devices once, not for each read. Calls that
 * name `base` are then held to `length`. Registering is optional. Deregister before freeing.
 */
int sluicefs_buffer_register(void *base, size_t length);

/**
 * Ends a registration, once the requests that are using it have ended.
 */
int sluicefs_buffer_deregister(void *base);

/**
 * Reads into host or GPU memory at `base + buffer_offset`, with any alignment. Returns the count,
 * which is short only at the end of the file. It waits for no CUDA stream.
 */
ssize_t sluicefs_read(struct sluicefs_file *file,
                      void *base,
                      size_t size,
                      int64_t offset,
                      int64_t buffer_offset);

/**
 * Writes all `size` bytes from host or GPU memory. sluicefs_sync() or sluicefs_close() says
 * whether they were saved.
 */
ssize_t sluicefs_write(struct sluicefs_file *file,
                       const void *base,
                       size_t size,
                       int64_t offset,
                       int64_t buffer_offset);

/**
 * Connects to the filesystem of that name. `config` is the path of a client.toml, or NULL for the
 * one in SLUICEFS_CONFIG. It gives ETIMEDOUT within 8 s if the cluster does not answer.
 */
int sluicefs_connect(const char *name, const char *config, struct sluicefs_fs **fs);

/**
 * Closes the handle. The connection ends once its files have been closed too.
 */
int sluicefs_disconnect(struct sluicefs_fs *fs);

/**
 * As stat(2). Paths start at the filesystem's root, or lead into a mount of it.
 */
int sluicefs_stat(struct sluicefs_fs *fs, const char *path, struct sluicefs_attributes *attributes);

/**
 * Calls `visit` for each name in a directory, until that returns anything but 0.
 */
int sluicefs_list(struct sluicefs_fs *fs,
                  const char *path,
                  int (*visit)(void *cookie,
                               const char *name,
                               const struct sluicefs_attributes *attributes),
                  void *cookie);

/**
 * As mkdir(2).
 */
int sluicefs_mkdir(struct sluicefs_fs *fs, const char *path, mode_t mode);

/**
 * As rmdir(2).
 */
int sluicefs_rmdir(struct sluicefs_fs *fs, const char *path);

/**
 * As unlink(2).
 */
int sluicefs_unlink(struct sluicefs_fs *fs, const char *path);

/**
 * As rename(2). It first commits what this connection has written there, and fails if any was lost.
 */
int sluicefs_rename(struct sluicefs_fs *fs, const char *from, const char *to);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SLUICEFS_H */
