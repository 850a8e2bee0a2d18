"""The driver functions that the package calls, on host memory and kernels built with shim.h."""

import ctypes
import functools
import itertools
import types

import numpy as np
from cuda.bindings import driver as cu

from tests.emulator.modules import Modules

Result = cu.CUresult
OK = Result.CUDA_SUCCESS
GUARD = 256
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 4,
    "CLUSTER_LAUNCH": 0,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_THREADS_PER_BLOCK": 1024,
    "SHARED_SIZE_BYTES": 0,
}
DO_NOTHING = (
    "cuInit cuCtxSetCurrent cuStreamQuery cuStreamSynchronize "
    "cuMemPoolSetAttribute cuFuncSetAttribute cuGraphDestroy cuGraphExecDestroy"
)


class Captured(list):
    def __init__(self, id):
        self.id = id


class Driver(Modules):
    """Each method named cu* returns what follows the status, or a CUresult to fail with."""

    def __init__(self, folder):
        super().__init__(folder)
        self.handles = itertools.count(0x1000, 0x10)
        self.memory = {}
        self.capturing = {}  # by stream: the list of work captured so far
        self.last_nodes = {}  # by capturing stream
        self.parents = {}  # by graph node
        self.recorded_in = {}  # by event
        self.destroyed = set()

    def install(self, monkeypatch):
        for name in [name for name in dir(self) if name.startswith("cu")] + DO_NOTHING.split():
            monkeypatch.setattr(cu, name, self._with_status(name, getattr(self, name, lambda *_: ())))
        super().install(monkeypatch)

    @staticmethod
    def _with_status(name, method):
        def function(*args):
            result = method(*args)
            if isinstance(result, Result):
                return (result,)
            return (OK, *result) if isinstance(result, tuple) else (OK, result)

        function.__name__ = name
        return function

    def _enqueue(self, stream, work):
        if int(stream) not in self.capturing:
            return work()
        node = next(self.handles)
        self.capturing[int(stream)].append(work)
        self.parents[node], self.last_nodes[int(stream)] = self.last_nodes[int(stream)], [node]
        return OK

    def cuGetErrorString(self, status):
        return b"from the emulator"

    def cuDeviceGetCount(self):
        return 1

    def cuDeviceGet(self, ordinal):
        return ordinal

    def cuDeviceGetName(self, length, device):
        return b"Emulated GPU\0"

    def cuDeviceGetAttribute(self, attribute, _):
        return ATTRIBUTES[attribute.name.partition("_ATTRIBUTE_")[2]]

    cuFuncGetAttribute = cuDeviceGetAttribute

    def cuCtxGetCurrent(self, *_):
        return 1

    cuDevicePrimaryCtxRetain = cuCtxGetCurrent

    def cuCtxGetDevice(self):
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def cuEventCreate(self, *_):
        return next(self.handles)

    cuStreamCreateWithPriority = cuMemPoolCreate = cuEventCreate

    def cuEventRecord(self, event, stream):
        assert not {event, int(stream)} & self.destroyed
        self.recorded_in[event] = self.capturing.get(int(stream)), self.last_nodes.get(int(stream))
        return OK

    def cuStreamWaitEvent(self, stream, event, flags):
        assert not {event, int(stream)} & self.destroyed
        graph, nodes = self.recorded_in[event]
        if graph is not None:
            already = self.last_nodes[int(stream)] if int(stream) in self.capturing else []
            self.capturing[int(stream)], self.last_nodes[int(stream)] = graph, list(dict.fromkeys(already + nodes))
        return OK

    def cuEventQuery(self, event):
        return OK if self.recorded_in[event][0] is None else Result.CUDA_ERROR_CAPTURED_EVENT

    def cuStreamDestroy(self, handle):
        self.destroyed.add(int(handle))
        return OK

    cuEventDestroy = cuStreamDestroy

    def cuMemHostAlloc(self, nbytes, *_):
        block = np.full(nbytes + 3 * GUARD, 0xCD, np.uint8)
        start = GUARD + -block.ctypes.data % GUARD
        self.memory[block.ctypes.data + start] = block[start - GUARD : start + nbytes + GUARD]
        return block.ctypes.data + start

    cuMemAllocFromPoolAsync = cuMemHostAlloc

    def cuMemFreeHost(self, ptr, *_):
        self.memory.pop(ptr)[:] = 0xDD
        return OK

    cuMemFreeAsync = cuMemFreeHost

    def cuPointerGetAttribute(self, attribute, ptr):
        return 0

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        return self._enqueue(stream, lambda: ctypes.memmove(target, source, nbytes) and OK)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def _memset(self, ptr, value, count, stream, width):
        pattern = value.to_bytes(width, "little") * count
        return self.cuMemcpyDtoDAsync(ptr, pattern, len(pattern), stream)

    cuMemsetD8Async = functools.partialmethod(_memset, width=1)
    cuMemsetD16Async = functools.partialmethod(_memset, width=2)
    cuMemsetD32Async = functools.partialmethod(_memset, width=4)

    def cuTensorMapEncodeTiled(self, dtype, rank, ptr, shape, strides, box, steps, interleave, swizzle, *_):
        """A TensorMap of sm90.h, within the limits that the driver documents."""
        shape, strides, box = ([int(number) for number in numbers] for numbers in (shape, strides, box))
        assert (dtype.name[-6:], rank, box[0], swizzle.name[-4:]) == ("UINT16", 4, 64, "128B"), "not emulated"
        if not (
            all(0 <= number < 2**40 and number % 16 == 0 for number in (ptr % 16, *strides))
            and all(0 < length <= 2**32 for length in shape)
            and all(0 < length <= 256 for length in box)
        ):
            return Result.CUDA_ERROR_INVALID_VALUE
        words = (ctypes.c_int64 * 16)(ptr, *shape, 2, *strides, *box)
        return types.SimpleNamespace(getPtr=lambda: ctypes.addressof(words))

    def cuLaunchKernelEx(self, config, function, table, extra):
        run, parameters = function
        sizes = [parameter.size if parameter.passing == "value" else 8 for parameter in parameters]
        addresses = (ctypes.c_void_p * len(sizes)).from_address(table) if sizes else ()
        values = [ctypes.create_string_buffer(ctypes.string_at(*pair)) for pair in zip(addresses, sizes, strict=True)]
        geometry = [getattr(config, f"{of}Dim{axis}") for of in ("grid", "block") for axis in "XYZ"]

        def work():
            copies = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            problem = run((ctypes.c_uint * 7)(*geometry, config.sharedMemBytes), copies)
            assert not problem, problem.decode()
            for block in list(self.memory.values()):
                assert (block[:GUARD] == 0xCD).all() and (block[-GUARD:] == 0xCD).all(), "a write went out of bounds"
            return OK

        return self._enqueue(config.hStream, work)

    def cuStreamBeginCapture(self, stream, mode):
        self.capturing[int(stream)], self.last_nodes[int(stream)] = Captured(next(self.handles)), []
        return OK

    def cuStreamIsCapturing(self, stream):
        assert int(stream) not in self.destroyed
        return int(stream) in self.capturing

    def cuStreamGetCaptureInfo(self, stream):
        graph = self.capturing.get(int(stream))
        return graph is not None, getattr(graph, "id", 0), graph, self.last_nodes.get(int(stream))

    def cuGraphNodeGetDependencies(self, node, count):
        return self.parents[node], [cu.CUgraphEdgeData() for _ in self.parents[node]], len(self.parents[node])

    def cuStreamEndCapture(self, stream):
        graph = self.capturing[int(stream)]
        self.capturing = {other: work for other, work in self.capturing.items() if work is not graph}
        return graph

    def cuGraphInstantiate(self, graph, flags):
        return graph

    def cuGraphLaunch(self, graph, stream):
        for work in graph:
            self._enqueue(stream, work)
        return OK
