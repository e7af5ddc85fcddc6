"""The device interface on a real GPU: the driver API, in CuPy's context and with CuPy's memory."""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from nvfp4_gemm.compiler import load_binary, prebuilt_folder
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.compiler.loading import untested_compiler
from nvfp4_gemm.compiler.nvrtc import why_nvrtc_cannot_target
from nvfp4_gemm.compiler.variant import TABLE_BYTES, Variant
from nvfp4_gemm.runtime.device import (
    OTHER_LIBRARY,
    TORCH,
    BoundLaunch,
    Buffer,
    Device,
    DeviceFacts,
    Kernel,
    LaunchShape,
    Stream,
)
from nvfp4_gemm.runtime.driver import (
    SUCCESS,
    NoGpuError,
    capture_relaxed,
    checked,
    driver_name,
    gpu_count,
    why_no_gpu,
)
from nvfp4_gemm.runtime.memory import Allocation, ScratchPool
from nvfp4_gemm.runtime.streams import Streams, is_capturing, torch_handle
from nvfp4_gemm.runtime.tensor_maps import encode_tensor_map

WRITE_BYTES = Variant("write_bytes", "write_bytes.cu", "write_bytes", defines=(("TABLE_BYTES", TABLE_BYTES),))

_MOST_STREAMS_REMEMBERED = 256
_PAGEABLE = cupy.cuda.runtime.memoryTypeUnregistered
_ALREADY_ACTIVE = nullcontext()
_Attribute = driver.CUdevice_attribute


def architecture_for(name: str, major: int, minor: int) -> str:
    """Return the architecture whose cubins run on a GPU of this compute capability."""
    gpu, capability = f"{name} has compute capability {major}.{minor}", 10 * major + minor
    if major < 8:
        raise ValueError(f"{gpu}, and the kernels need 8.0 or later. Use an Ampere GPU or a newer one.")
    for architecture, known in reversed(ARCHITECTURES.items()):
        serves_later_minors = known.target[-1].isdigit() and known.capability // 10 == major
        if known.capability == capability or (serves_later_minors and known.capability < capability):
            return architecture
    architecture = f"sm_{capability}"
    # A prebuilt folder may hold the cubins of a newer compiler.
    if prebuilt_folder() is None and (reason := why_nvrtc_cannot_target(architecture)):
        raise ValueError(f"{gpu}. {reason}")
    return architecture


class CudaDevice(Device):
    """One GPU. There is one of these for each, from `cuda_device`, and it holds all state about it."""

    gpu: int

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        handle = checked(driver.cuDeviceGet(gpu), f"open GPU {gpu}")

        def attribute(name: str) -> int:
            code = getattr(_Attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(driver.cuDeviceGetAttribute(code, handle), f"read {name} of GPU {gpu}"))

        name = checked(driver.cuDeviceGetName(256, handle), f"name GPU {gpu}").split(b"\0")[0].decode()
        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.facts = DeviceFacts(
            name=name,
            architecture=architecture_for(name, *capability),
            sm_count=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
        )
        self._description = f"{name} with {driver_name()}"
        # The primary context is the one that CuPy, torch and JAX use.
        self._context = checked(driver.cuDevicePrimaryCtxRetain(handle), f"create a context on GPU {gpu}")
        self._streams = Streams(gpu, self._context)
        with self.activated():
            self._scratch_pool = ScratchPool(gpu)
        self._kernels: dict[Variant, Kernel] = {}
        self._counters: dict[int, Buffer] = {}
        self._graph_scratch: weakref.WeakValueDictionary[tuple[int, int], Allocation] = (
            weakref.WeakValueDictionary()
        )
        self._loading = threading.Lock()

    @property
    def untested(self) -> str | None:  # type: ignore[override]
        """It is not fixed when the GPU is opened, because `use_prebuilt` may come later."""
        compiler = untested_compiler(self.facts.architecture)
        return compiler and f"{self._description} and {compiler}"

    def activated(self) -> AbstractContextManager[object]:
        is_current = checked(driver.cuCtxGetCurrent(), "find the current context") == self._context
        return _ALREADY_ACTIVE if is_current else self._pushed()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self._context), f"switch to GPU {self.gpu}")
        try:
            yield
        finally:
            checked(driver.cuCtxPopCurrent(), f"switch back from GPU {self.gpu}")

    def queue(
        self, requested: object, libraries: int = 0, owners: Sequence[object] = ()
    ) -> AbstractContextManager[Stream]:
        if requested is None and (stream := self.sole_stream(libraries)) is not None:
            return nullcontext(stream)
        return self._queue_in_order(requested, libraries, owners)

    def sole_stream(self, libraries: int) -> Stream:
        stream, handle = cupy.cuda.get_current_stream(self.gpu), torch_handle(self.gpu)
        is_alone = handle is None or handle == stream.ptr or not (handle or libraries & TORCH)
        if is_alone and not libraries & OTHER_LIBRARY and driver.cuCtxGetCurrent()[1] == self._context:
            return stream
        return None

    @contextmanager
    def _queue_in_order(
        self, requested: object, libraries: int, owners: Sequence[object]
    ) -> Iterator[Stream]:
        streams = self._streams
        with self.activated():
            stream = streams.resolve(requested, libraries)
            if is_capturing(stream):
                yield stream
                return
            partner = streams.partner(stream, libraries) if requested is None else None
            if partner is not None:
                streams.order(partner, stream)
            try:
                yield stream
            finally:
                if partner is not None:
                    streams.order(stream, partner)
                if owners:
                    streams.protect(owners, libraries, stream, partner is not None)

    def stream(self, requested: object) -> Stream:
        return self._streams.resolve(requested, libraries=0)

    is_capturing = staticmethod(is_capturing)

    def order(self, earlier: Stream, later: Stream) -> None:
        self._streams.order(earlier, later)

    def synchronize(self, stream: Stream) -> None:
        checked(driver.cuStreamSynchronize(stream.ptr), "finish the stream's work")

    def allocate(self, nbytes: int, stream: Stream) -> Buffer:
        # The pool reuses a block for later work on the stream that was current when it was allocated.
        if stream is cupy.cuda.get_current_stream(self.gpu):
            memory = cupy.cuda.alloc(nbytes)
        else:
            with stream:
                memory = cupy.cuda.alloc(nbytes)
        return tuple.__new__(Buffer, (memory.ptr, nbytes, memory))  # twice as fast as Buffer()

    def borrow(self, nbytes: int, stream: Stream, recurs: bool = False) -> Buffer:
        return tuple.__new__(Buffer, (self._scratch_pool.borrow(nbytes, stream.ptr, recurs), nbytes, None))

    def borrow_counters(self, stream: Stream) -> Buffer:
        if is_capturing(stream):
            return self.new_counters(self.borrow, stream)
        # Each stream keeps its own, which spares a call the clearing. Unlike a handle, an id is never reused.
        stream_id = int(checked(driver.cuStreamGetId(stream.ptr), "identify the stream"))
        counters = self._counters.get(stream_id)
        if counters is None:
            if len(self._counters) >= _MOST_STREAMS_REMEMBERED:
                self._counters = {}
            counters = self._counters[stream_id] = self.new_counters(self.allocate, stream)
        return counters

    def allocate_lasting(self, nbytes: int) -> Buffer:
        return Allocation(nbytes, self.gpu, self._context).buffer()

    def graph_scratch(self, nbytes: int, stream: Stream) -> Buffer:
        result = driver.cuStreamGetCaptureInfo(stream.ptr)
        checked(result, "identify the capture")
        key = int(result[2]), stream.ptr  # the driver never reuses a capture's id
        memory = self._graph_scratch.get(key)
        if memory is None or memory.nbytes < nbytes:
            memory = self._graph_scratch[key] = Allocation(nbytes, self.gpu, self._context)
        return memory.buffer()

    def give_back(self, buffer: Buffer, stream: Stream) -> None:
        if buffer.owner is None:
            self._scratch_pool.give_back(buffer.address, stream.ptr)

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        checked(driver.cuMemcpyDtoDAsync(destination, source, nbytes, stream.ptr), f"copy {nbytes} bytes")

    def zero(self, address: int, nbytes: int, stream: Stream) -> None:
        checked(driver.cuMemsetD8Async(address, 0, nbytes, stream.ptr), f"clear {nbytes} bytes")

    def write(self, address: int, data: NDArray[np.uint8], stream: Stream) -> None:
        if not self.is_capturing(stream):
            # The driver reads pinned memory only when the stream gets there, and pageable memory at once.
            if cupy.cuda.runtime.pointerGetAttributes(data.ctypes.data).type != _PAGEABLE:
                data = data.copy()
            result = driver.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream.ptr)
            checked(result, f"copy {data.nbytes} bytes to the GPU")
            return
        contents = data.tobytes()
        for start in range(0, len(contents), TABLE_BYTES):
            piece = contents[start : start + TABLE_BYTES]
            parameters = struct.pack(f"<QQ{TABLE_BYTES}s", address + start, len(piece), piece)
            self.launch(self.load(WRITE_BYTES), LaunchShape((1, 1, 1), 256), parameters, stream)

    def read(self, address: int, nbytes: int, stream: Stream) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            result = driver.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream.ptr)
            checked(result, f"copy {nbytes} bytes from the GPU")
        self.synchronize(stream)
        return data

    encode_tensor_map = staticmethod(encode_tensor_map)

    def load(self, variant: Variant) -> Kernel:
        kernel = self._kernels.get(variant)
        if kernel is None:
            with self._loading:
                if variant not in self._kernels:
                    self._kernels[variant] = self._load(variant)
            kernel = self._kernels[variant]
        return kernel

    def _load(self, variant: Variant) -> Kernel:
        cubin = load_binary(variant, self.facts.architecture).cubin
        action = f"load {variant.name} on {self.facts.name}"
        with capture_relaxed():
            module = checked(driver.cuModuleLoadData(cubin), action)
            kernel = checked(driver.cuModuleGetFunction(module, variant.entry.encode()), action)
            attributes = driver.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(kernel, limit, variant.shared_bytes), action)
            # Kernels that split an SM's memory differently cannot overlap on it.
            carveout = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            if variant.runs_beside_gemm:
                checked(driver.cuFuncSetAttribute(kernel, carveout, 100), action)
        return kernel

    def launch(self, kernel: Kernel, shape: LaunchShape, parameters: bytes, stream: Stream) -> None:
        self.launcher([(kernel, shape, memoryview(bytearray(parameters)))], stream)()

    def launcher(self, launches: Sequence[BoundLaunch], stream: Stream) -> Callable[[], None]:
        prepared = []
        for kernel, shape, parameters in launches:
            pointers = ctypes.pointer(ctypes.c_char.from_buffer(parameters))  # every kernel takes one struct
            prepared.append((_launch_config(shape, stream.ptr), kernel, ctypes.addressof(pointers), pointers))

        def launch_all() -> None:
            for config, kernel, address, _ in prepared:
                if (result := driver.cuLaunchKernelEx(config, kernel, address, 0))[0] != SUCCESS:
                    checked(result, "launch a kernel")

        return launch_all


@functools.lru_cache(maxsize=1024)
def _launch_config(shape: LaunchShape, stream_handle: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes = shape.shared_bytes
    config.hStream = stream_handle
    attributes = []
    if shape.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = cluster.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = shape.cluster, 1, 1
        attributes.append(cluster)
    if shape.pdl:
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        attributes.append(early)
    if attributes:
        config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


_devices: dict[int, CudaDevice] = {}


def cuda_device(gpu: int | None = None) -> CudaDevice:
    """Return a GPU by its ordinal. The default is CuPy's current one."""
    if reason := why_no_gpu():
        raise NoGpuError(reason)
    if gpu is None:
        gpu = cupy.cuda.runtime.getDevice()
    if gpu not in _devices:
        if not 0 <= gpu < gpu_count():
            raise ValueError(f"device={gpu} does not exist; there are {gpu_count()} GPUs, numbered from 0.")
        _devices.setdefault(gpu, CudaDevice(gpu))
    return _devices[gpu]
