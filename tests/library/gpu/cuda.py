"""GPU arrays made with the driver's own calls, whether that is NVIDIA's or the double."""

import ctypes as c

MIB = 1 << 20
driver = c.CDLL("libcuda.so.1")
IS_DOUBLE = hasattr(driver, "double_flushes")


def call(name, *arguments):
    wide = (c.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    result = getattr(driver, name)(*wide)
    assert result == 0, f"{name} gave {result}"


def result_of(name, *arguments):
    result = c.c_uint64()
    call(name, c.byref(result), *arguments)
    return result.value


call("cuInit", 0)
call("cuCtxPushCurrent_v2", result_of("cuDevicePrimaryCtxRetain", 0))


class Array:
    """Bytes on the GPU, offered by the CUDA array interface."""

    def __init__(self, size, address=None, **interface):
        self.size = size
        self.address = address or result_of("cuMemAlloc_v2", size)
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (self.address, False),
            **interface,
        }

    def part(self, start, size, **interface):
        return Array(size, self.address + start, **interface)

    def set(self, data):
        call("cuMemcpyHtoD_v2", self.address, data, len(data))
        call("cuStreamSynchronize", 0)
        return self

    def get(self):
        data = c.create_string_buffer(self.size)
        call("cuMemcpyDtoH_v2", data, self.address, self.size)
        return data.raw

    def free(self):
        call("cuMemFree_v2", self.address)


class Expandable(Array):
    """One range with several pieces of physical memory behind it, like PyTorch's segments."""

    PIECE = 2 * MIB

    def __init__(self, pieces):
        size = pieces * self.PIECE
        super().__init__(size, result_of("cuMemAddressReserve", size, 0, 0, 0))
        for piece in range(pieces):
            self.map(piece)

    def map(self, piece):
        # Pinned, on device 0, and open to GPUDirect RDMA.
        properties = (c.c_uint32 * 8)(1, 0, 1, 0, 0, 0, 1 << 8, 0)
        handle = result_of("cuMemCreate", self.PIECE, properties, 0)
        at = self.address + piece * self.PIECE
        call("cuMemMap", at, self.PIECE, 0, handle, 0)
        call("cuMemSetAccess", at, self.PIECE, (c.c_uint32 * 3)(1, 0, 3), 1)
        call("cuMemRelease", handle)

    def unmap(self, piece):
        call("cuMemUnmap", self.address + piece * self.PIECE, self.PIECE)


class Exported:
    """An array that is offered only by DLPack, as before version 1."""

    def __init__(self, array):
        self.shape = c.c_int64(array.size)
        # Data, device (CUDA, 0), one dimension of uint8, its shape, and no strides or offset.
        words = (array.address, 2, 1 | 1 << 32 | 8 << 40 | 1 << 48, c.addressof(self.shape))
        self.tensor = (c.c_uint64 * 8)(*words)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == 1
        make = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
        return make(("PyCapsule_New", c.pythonapi))(self.tensor, b"dltensor", None)
