/* A program written for NVIDIA's cuFile and linked with it. It knows nothing of SluiceFS.
 *
 *   cufile_program FILE OTHER_FILE [NODE_PID...]
 *
 * FILE is on a mount. OTHER_FILE is not, and is used only if cufile_double.c stands behind us.
 * It prints cuFile's version, and then the bytes that it has read from FILE and written to it.
 * With no arguments it stops after the version.
 */
#define _GNU_SOURCE
#include <cufile.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "../c/check.h"

enum { BYTES = (3 << 20) + 77, PARTS = 4, PART = 500001 };

static char *expected, found[BYTES];
static size_t read_bytes;

static CUfileHandle_t handle_of(int fd) {
    CUfileDescr_t descriptor = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.fd = fd};
    CUfileHandle_t handle;
    CHECK(fd >= 0 && cuFileHandleRegister(&handle, &descriptor).err == CU_FILE_SUCCESS);
    return handle;
}

static void clear(CUdeviceptr gpu) {
    CHECK(!cuMemcpyHtoD(gpu, memset(found, 0xee, BYTES), BYTES) && !cuStreamSynchronize(NULL));
}

/* The GPU has `size` bytes of the file from `offset` at `at`, and nothing else has changed. */
static void verify(CUdeviceptr gpu, size_t at, size_t offset, size_t size) {
    CHECK(!cuMemcpyDtoH(found, gpu, BYTES) && !memcmp(found + at, expected + offset, size));
    for (size_t i = 0; i < BYTES; i++) CHECK((i >= at && i < at + size) || found[i] == (char)0xee);
    read_bytes += size;
    clear(gpu);
}

static CUfileIOParams_t part(CUfileHandle_t file, CUdeviceptr gpu, long number) {
    return (CUfileIOParams_t){
        .mode = CUFILE_BATCH, .fh = file, .opcode = CUFILE_READ, .cookie = (void *)number,
        .u.batch = {(void *)gpu, 3 + number * PART, 1 + number * PART, PART},
    };
}

static void mixed_batch(CUfileHandle_t file, CUdeviceptr gpu, int other) {
    CUfileBatchHandle_t batch;
    CUfileIOParams_t requests[PARTS + 1];
    CUfileIOEvents_t events[PARTS + 1];
    unsigned wanted = PARTS + (other >= 0), count = PARTS + 1, seen = 0;
    for (long i = 0; i < wanted; i++) requests[i] = part(i < PARTS ? file : handle_of(other), gpu, i);
    CHECK(!cuFileBatchIOSetUp(&batch, wanted).err && !cuFileBatchIOSubmit(batch, wanted, requests, 0).err);
    CHECK(cuFileBatchIOSubmit(batch, PARTS, requests, 0).err == CU_FILE_BATCH_FULL);
    CHECK(!cuFileBatchIOGetStatus(batch, wanted, &count, events, NULL).err && count == wanted);
    for (unsigned i = 0; i < count; i++) {
        long number = (long)events[i].cookie;
        CHECK(events[i].status == CUFILE_COMPLETE && events[i].ret == (size_t)(number < PARTS ? PART : other));
        seen |= 1u << number;
    }
    CHECK(seen == (1u << wanted) - 1);
    cuFileBatchIODestroy(batch);
    verify(gpu, 1, 3, PARTS * PART);
}

static void cancelled_batch(const char *path, CUdeviceptr gpu, char **nodes) {
    CUfileBatchHandle_t batch;
    CUfileIOEvents_t event;
    int fd = open(path, O_RDONLY);
    CUfileHandle_t file = handle_of(fd);
    CUfileIOParams_t request = part(file, gpu, 0);
    unsigned waiting = 1, ended = 1;
    CHECK(!cuFileBatchIOSetUp(&batch, 1).err);
    stop_nodes(nodes);
    int failed = cuFileBatchIOSubmit(batch, 1, &request, 0).err ||
                 cuFileBatchIOGetStatus(batch, 1, &waiting, &event, &(struct timespec){0, 100000000}).err ||
                 cuFileBatchIOCancel(batch).err;
    wake_nodes(nodes);
    CHECK(!failed && waiting == 0);
    CHECK(!cuFileBatchIOGetStatus(batch, 1, &ended, &event, NULL).err && ended == 1);
    CHECK(event.status == CUFILE_CANCELED);
    /* Once a later read has been answered, any late data would have come. */
    CHECK(cuFileRead(file, (void *)gpu, 5, 0, BYTES - 5) == 5);
    verify(gpu, BYTES - 5, 0, 5);
    cuFileBatchIODestroy(batch);
    cuFileHandleDeregister(file);
    close(fd);
}

int main(int count, char **arguments) {
    CUcontext context;
    CUdeviceptr gpu;
    int other = -1, version = 0;
    CHECK(!cuFileGetVersion(&version).err && printf("%d\n", version));
    if (count < 3) return 0;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxPushCurrent(context));
    CHECK(!cuMemAlloc(&gpu, BYTES) && !cuFileDriverOpen().err && !cuFileBufRegister((void *)gpu, BYTES, 0).err);
    CHECK(dlsym(dlopen("libcufile.so.0", RTLD_NOW), "cuFileRead") == (void *)cuFileRead);
    expected = pattern(BYTES);

    int fd = open(arguments[1], O_RDWR | O_CREAT | O_TRUNC, 0644);
    CUfileHandle_t file = handle_of(fd);
    CHECK(pwrite(fd, "old", 3, 0) == 3 && pread(fd, found, 3, 0) == 3);
    CHECK(!cuMemcpyHtoD(gpu, expected, BYTES) && !cuStreamSynchronize(NULL));
    CHECK(cuFileWrite(file, (void *)gpu, BYTES, 0, 0) == BYTES);
    CHECK(pread(fd, found, BYTES, 0) == BYTES && !memcmp(found, expected, BYTES));
    CHECK(pwrite(fd, memcpy(expected + 9, "new", 3), 3, 9) == 3);

    clear(gpu);
    CHECK(cuFileRead(file, (void *)gpu, BYTES, 0, 0) == BYTES);
    verify(gpu, 0, 0, BYTES);
    CHECK(cuFileRead(file, (void *)gpu, 4096, BYTES - 1001, 7) == 1001);
    verify(gpu, 7, BYTES - 1001, 1001);
    size_t size = 70001;
    off_t offset = 11, at = 5;
    ssize_t done = 0;
    CHECK(!cuFileReadAsync(file, (void *)gpu, &size, &offset, &at, &done, NULL).err);
    CHECK(!cuStreamSynchronize(NULL) && done == 70001);
    verify(gpu, 5, 11, 70001);

    if (version == CU_FILE_NVFS_SETUP_ERROR) {
        other = open(arguments[2], O_RDONLY);
        CHECK(cuFileRead(handle_of(other), (void *)gpu, 1, 0, 0) == other);
    }
    mixed_batch(file, gpu, other);
    if (count > 3) cancelled_batch(arguments[1], gpu, arguments + 3);

    CHECK(cuFileRead(file, (void *)gpu, BYTES, 0, 1) == -CU_FILE_INVALID_VALUE);
    CHECK(cuFileRead(file, NULL, 1, 0, 0) == -CU_FILE_CUDA_POINTER_INVALID);
    CHECK(cuFileHandleRegister(NULL, NULL).err == CU_FILE_INVALID_VALUE);
    CHECK(cuFileWrite(handle_of(open(arguments[1], O_RDONLY)), (void *)gpu, 1, 0, 0) == -1 && errno == EBADF);
    CHECK(!cuFileBufDeregister((void *)gpu).err && !cuMemFree(gpu));
    CHECK(cuFileRead(file, (void *)gpu, 1, 0, 0) == -CU_FILE_CUDA_POINTER_INVALID);
    cuFileHandleDeregister(file);
    CHECK(cuFileRead(file, found, 1, 0, 0) == -CU_FILE_HANDLE_NOT_REGISTERED);
    CHECK(!cuFileDriverClose().err && !close(fd));
    printf("%zu %d\n", read_bytes, BYTES);
    return 0;
}
