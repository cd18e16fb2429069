/* A stand-in for NVIDIA's cuFile, to show which calls the drop-in passes on. A read writes nothing
 * and returns the descriptor's number. Like the real one, it calls its own exports. */
#include <cufile.h>
#include <stdint.h>

static const CUfileError_t SUCCESS = {0};
static CUfileIOEvents_t ended[16];
static unsigned ended_count;

CUfileError_t cuFileDriverOpen(void) { return (CUfileError_t){.err = CU_FILE_NVFS_SETUP_ERROR}; }

CUfileError_t cuFileGetVersion(int *version) { return *version = cuFileDriverOpen().err, SUCCESS; }

CUfileError_t cuFileHandleRegister(CUfileHandle_t *handle, CUfileDescr_t *descriptor) {
    return *handle = (void *)(intptr_t)descriptor->handle.fd, SUCCESS;
}

ssize_t cuFileRead(CUfileHandle_t handle, void *base, size_t size, off_t offset, off_t buffer_offset) {
    return (void)base, (void)size, (void)offset, (void)buffer_offset, (intptr_t)handle;
}

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *batch, unsigned depth) {
    return (void)depth, *batch = ended, SUCCESS;
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t batch, unsigned count, CUfileIOParams_t *requests, unsigned flags) {
    if (batch != ended || flags) abort();
    for (CUfileIOParams_t *request = requests; request < requests + count; request++)
        ended[ended_count++] = (CUfileIOEvents_t){request->cookie, CUFILE_COMPLETE, (intptr_t)request->fh};
    return SUCCESS;
}

CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t batch, unsigned least, unsigned *count, CUfileIOEvents_t *events, struct timespec *timeout) {
    if (batch != ended || (least > ended_count && !timeout)) abort();
    if (*count > ended_count) *count = ended_count;
    for (unsigned i = 0; i < *count; i++) events[i] = ended[--ended_count];
    return SUCCESS;
}
