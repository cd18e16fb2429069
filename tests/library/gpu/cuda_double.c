/* A strict stand-in for NVIDIA's driver library, with one GPU. It aborts on any misuse.
 *
 * - The CPU can't touch device memory: its addresses are mapped with no access, and only this file
 *   has a second mapping of the same pages.
 * - Streams run late, on another thread, and copy only to and from pinned memory.
 * - Freed addresses are used again at once, with other pages behind them.
 * - Soft-RoCE takes no dma-buf, so it must pin by address, as nvidia-peermem lets a NIC. For that
 *   alone a block is opened from its export until the thread leaves the context.
 * - A NIC's writes are unordered, and flushes are counted.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, BLOCKS = 256, PINS = 16, SKEW = 512, STREAM_DELAY_US = 500 };
static const size_t SPACING = (size_t)1 << 30;

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s: not %s\n", __func__, #condition), abort()))
#define LOCKED __attribute__((cleanup(unlock), unused)) int locked = pthread_mutex_lock(&lock)

/* One piece of physical memory. `range` is the allocation or the reservation around it. */
struct block {
    char *start, *hidden, *range;
    size_t bytes, range_bytes;
    unsigned long long id;
    int fd, is_mapped_by_hand, orders_copies;
};

struct work {
    struct work *next;
    char *to;
    const char *from; /* NULL sets zeros */
    size_t bytes;
    CUstreamCallback callback;
    void *argument;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct block blocks[BLOCKS];
static struct { char *start; size_t bytes; } pins[PINS], reservation;
static struct work *queue, **queue_end = &queue;
static char *arena;
static unsigned long long last_id;
static unsigned context_flags;
static pid_t owner;
static int the_context, the_stream, flushes;
static __thread int depth, is_stream_thread;
static __thread struct block *opened;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }

static struct block *find(CUdeviceptr address) {
    for (struct block *block = blocks; block < blocks + BLOCKS; block++) {
        char *at = (char *)address;
        if (block->id && at >= block->start && at < block->start + block->bytes &&
            at >= block->range && at < block->range + block->range_bytes)
            return block;
    }
    return NULL;
}

static int is_pinned(const char *start, size_t bytes) {
    for (int i = 0; i < PINS; i++)
        if (start >= pins[i].start && start + bytes <= pins[i].start + pins[i].bytes) return 1;
    return 0;
}

/* Copies between the host and as many blocks as the device's range has. */
static void move(char *to, const char *from, size_t bytes) {
    while (bytes) {
        struct block *source = find((CUdeviceptr)from), *block = source ?: find((CUdeviceptr)to);
        REQUIRE(block);
        const char *at = source ? from : to;
        size_t offset = at - block->start, part = block->bytes - offset;
        if (part > bytes) part = bytes;
        REQUIRE(at + part <= block->range + block->range_bytes);
        if (source) memcpy(to, block->hidden + offset, part);
        else if (from) memcpy(block->hidden + offset, from, part);
        else memset(block->hidden + offset, 0, part);
        to += part, from += from ? part : 0, bytes -= part;
    }
}

static void *run_stream(void *unused) {
    is_stream_thread = 1;
    for (pthread_mutex_lock(&lock);; pthread_cond_broadcast(&changed)) {
        while (!queue) pthread_cond_wait(&changed, &lock);
        struct work *work = queue;
        pthread_mutex_unlock(&lock);
        if (work->callback) work->callback((CUstream)&the_stream, CUDA_SUCCESS, work->argument);
        else usleep(STREAM_DELAY_US);
        pthread_mutex_lock(&lock);
        move(work->to, work->from, work->bytes);
        if (!(queue = work->next)) queue_end = &queue;
        free(work);
    }
    return unused;
}

static void need_context(void) { REQUIRE(owner == getpid() && depth > 0 && !is_stream_thread); }

static CUresult enqueue(CUstream stream, struct work work) {
    need_context();
    REQUIRE(stream == (CUstream)&the_stream);
    LOCKED;
    *queue_end = memcpy(malloc(sizeof work), &work, sizeof work);
    queue_end = &(*queue_end)->next;
    pthread_cond_broadcast(&changed);
    return CUDA_SUCCESS;
}

static struct block *add_block(char *start, size_t bytes, int fd) {
    struct block *block = blocks;
    while (block->id) block++, REQUIRE(block < blocks + BLOCKS);
    start = start ?: arena + (block - blocks) * SPACING;
    REQUIRE(mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, fd, 0) == start);
    char *hidden = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    *block = (struct block){.start = start, .hidden = hidden, .bytes = bytes, .id = ++last_id, .fd = fd};
    return block;
}

static void remove_block(struct block *block) {
    REQUIRE(block);
    mmap(block->start, block->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    munmap(block->hidden, block->bytes);
    close(block->fd);
    block->id = 0;
}

static char *reserve(size_t bytes) {
    return mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int physical(size_t bytes) {
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    REQUIRE(ftruncate(fd, bytes) == 0);
    return fd;
}

int double_flushes(void) { return flushes; }

CUresult cuDriverGetVersion(int *version) { return *version = 12010, CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    LOCKED;
    if (!owner) {
        pthread_t thread;
        owner = getpid();
        arena = reserve(BLOCKS * SPACING);
        REQUIRE(arena != MAP_FAILED && pthread_create(&thread, NULL, run_stream, NULL) == 0);
    }
    return owner == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGetCount(int *count) { return REQUIRE(owner), *count = 1, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return REQUIRE(owner && ordinal == 0), *device = 0, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    return REQUIRE(device == 0), snprintf(name, room, "Test Double"), CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
    return REQUIRE(device == 0), snprintf(id, room, "0000:AF:00.0"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    REQUIRE(device == 0);
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: *value = !getenv("DOUBLE_LACKS_RDMA"); break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        break;
    default: REQUIRE(!"a known attribute");
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return REQUIRE(owner && device == 0), *context = (CUcontext)&the_context, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return REQUIRE(context == (CUcontext)&the_context && !is_stream_thread), depth++, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    need_context();
    if (opened) mprotect(opened->start, opened->bytes, PROT_NONE);
    opened = NULL, depth--, *context = (CUcontext)&the_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return *context = depth ? (CUcontext)&the_context : NULL, CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags) { return need_context(), *flags = context_flags, CUDA_SUCCESS; }
CUresult cuCtxSetFlags(unsigned flags) { return need_context(), context_flags = flags, CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    need_context();
    return REQUIRE(flags == CU_STREAM_NON_BLOCKING), *stream = (CUstream)&the_stream, CUDA_SUCCESS;
}

/* All streams are one here. */
CUresult cuStreamSynchronize(CUstream stream) {
    need_context();
    REQUIRE(stream == (CUstream)&the_stream || stream <= CU_STREAM_PER_THREAD);
    LOCKED;
    while (queue) pthread_cond_wait(&changed, &lock);
    return CUDA_SUCCESS;
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *argument, unsigned flags) {
    return REQUIRE(flags == 0), enqueue(stream, (struct work){.callback = callback, .argument = argument});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    REQUIRE(is_pinned(from, bytes));
    return enqueue(stream, (struct work){.to = (char *)to, .from = from, .bytes = bytes});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    REQUIRE(is_pinned(to, bytes));
    return enqueue(stream, (struct work){.to = to, .from = (char *)from, .bytes = bytes});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    return REQUIRE(value == 0), enqueue(stream, (struct work){.to = (char *)to, .bytes = bytes});
}

/* Neither waits for the stream, so a read that returned before its copies had ended is found out. */
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    LOCKED;
    return need_context(), move((char *)to, from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    LOCKED;
    return need_context(), move(to, (char *)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
    need_context();
    LOCKED;
    int i = 0;
    while (pins[i].start) i++, REQUIRE(i < PINS);
    REQUIRE(flags == 0);
    *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pins[i].start = *start, pins[i].bytes = bytes;
    return CUDA_SUCCESS;
}

/* As with the driver's small allocations, it does not start on a page. */
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    need_context();
    LOCKED;
    size_t whole = (SKEW + bytes + PAGE - 1) / PAGE * PAGE;
    REQUIRE(bytes && whole < SPACING);
    struct block *block = add_block(NULL, whole, physical(whole));
    block->range = block->start + SKEW, block->range_bytes = bytes;
    return *address = (CUdeviceptr)block->range, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    LOCKED;
    return need_context(), remove_block(find(address)), CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t align, CUdeviceptr hint, unsigned long long flags) {
    REQUIRE(!align && !hint && !flags);
    reservation.start = reserve(bytes), reservation.bytes = bytes;
    return *address = (CUdeviceptr)reservation.start, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *how, unsigned long long flags) {
    REQUIRE(how->location.type == CU_MEM_LOCATION_TYPE_DEVICE && !flags);
    return *handle = physical(bytes), CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return close(handle), CUDA_SUCCESS; }

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    LOCKED;
    REQUIRE(!offset && !flags && !find(address));
    struct block *block = add_block((char *)address, bytes, fcntl(handle, F_DUPFD_CLOEXEC, 0));
    block->range = reservation.start, block->range_bytes = reservation.bytes;
    return block->is_mapped_by_hand = 1, CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    LOCKED;
    return REQUIRE(find(address + bytes - 1) && access && count == 1), CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    LOCKED;
    return REQUIRE(find(address)->bytes == bytes), remove_block(find(address)), CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *asked, void **values, CUdeviceptr address) {
    if (owner != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    REQUIRE(!is_stream_thread);
    LOCKED;
    struct block nothing = {0}, *block = find(address) ?: &nothing;
    unsigned host = is_pinned((char *)address, 1) ? CU_MEMORYTYPE_HOST : 0;
    for (unsigned i = 0; i < count; i++) {
        unsigned long long *wide = values[i];
        switch (asked[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)wide = block->id ? CU_MEMORYTYPE_DEVICE : host; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)wide = block->id ? 0 : CU_DEVICE_INVALID; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)wide = 0; break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *wide = block->id; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *wide = (CUdeviceptr)block->range; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *wide = block->range_bytes; break;
        default: REQUIRE(!"a known attribute");
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    LOCKED;
    struct block *block = find(address);
    unsigned long long *wide = value;
    if (!block) return CUDA_ERROR_INVALID_VALUE;
    switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: *wide = block->id; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *wide = (CUdeviceptr)block->start; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *wide = block->bytes; break;
    default: return CUDA_ERROR_INVALID_VALUE; /* NVIDIA's cuFile asks for others */
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address) {
    need_context();
    LOCKED;
    struct block *block = find(address);
    REQUIRE(block && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    if (block->is_mapped_by_hand) return CUDA_ERROR_NOT_SUPPORTED;
    return block->orders_copies = *(const unsigned *)value, CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr address, size_t bytes, CUmemRangeHandleType kind, unsigned long long flags) {
    need_context();
    LOCKED;
    struct block *block = find(address + SKEW);
    REQUIRE(kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags && !opened);
    REQUIRE(block && (char *)address == block->start && bytes == block->bytes);
    REQUIRE(block->orders_copies || context_flags & CU_CTX_SYNC_MEMOPS);
    opened = block;
    mprotect(block->start, bytes, PROT_READ | PROT_WRITE);
    return *(int *)fd = fcntl(block->fd, F_DUPFD_CLOEXEC, 0), CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
    need_context();
    REQUIRE(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX);
    REQUIRE(scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    LOCKED;
    return flushes++, CUDA_SUCCESS;
}
