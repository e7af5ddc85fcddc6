"""Runs recipes: gathers a call's arrays, finds their device, and binds symbolic addresses to real ones."""

from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm.planning.recipe import Recipe
from nvfp4_gemm.planning.views import ALIGNMENT, FIRST_ARRAY_SLOT, SCRATCH_SLOT, View
from nvfp4_gemm.runtime.arrays import Array, numpy_dtype, row_major_strides
from nvfp4_gemm.runtime.cuda import cuda_device
from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES, Buffer, Device, Stream, TensorMapSpec

DeviceLike: TypeAlias = Device | int | cupy.cuda.Device | None


def find_device(requested: Any, place: int | Device | None = None, name: str = "") -> Device:
    """Return the device of a `device=` argument, given where the array called `name` lives."""
    if isinstance(requested, Device):
        device = requested
    elif requested is None:
        return place if isinstance(place, Device) else cuda_device(place)
    elif isinstance(requested, cupy.cuda.Device):
        device = cuda_device(requested.id)
    elif isinstance(requested, int | np.integer) and not isinstance(requested, bool):
        device = cuda_device(int(requested))
    else:
        raise TypeError(f"device={requested!r} is not a device. Pass a GPU's number, or a Simulator.")
    if place is not None and place != place_of(device):
        raise ValueError(
            f"{name} is on {_describe(place)}, but device is {_describe(place_of(device))}. "
            "Omit device, or pass host arrays, which are copied to it."
        )
    return device


def place_of(device: Device) -> int | Device:
    return device if device.gpu is None else device.gpu


def _describe(place: int | Device) -> str:
    return f"a {place.facts.name}" if isinstance(place, Device) else f"GPU {place}"


def new_array(
    device: Device, stream: Stream, shape: tuple[int, ...], dtype: str, pitch_multiple: int = 1
) -> Array:
    """Return uninitialized device memory. On a GPU, its `owner` is a CuPy array."""
    element = numpy_dtype(dtype)
    strides = row_major_strides(shape, element.itemsize, pitch_multiple)
    buffer = device.allocate(_dense_bytes(shape, strides, element.itemsize), stream)
    owner = buffer.owner if device.gpu is None else cupy.ndarray(shape, element, buffer.owner, strides)
    return Array(buffer.address, dtype, element.itemsize, shape, strides, place_of(device), owner)


def _dense_bytes(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> int:
    return shape[0] * strides[0] if shape else item_bytes


class HostArray(NamedTuple):
    array: Array
    copy: View  # the layout of its copy on the device
    is_output: bool


class Arrays:
    """The arrays of one call. Each takes a slot, by which planning refers to it."""

    def __init__(self) -> None:
        self.bases = [0] * FIRST_ARRAY_SLOT
        self.on_host: list[HostArray] = []
        self.place: int | Device | None = None
        self.has_torch = False
        self._on_device: list[Array] = []
        self._first_name = ""

    def add(self, array: Array, name: str, is_output: bool = False, pitch_multiple: int = 1) -> View:
        """A host array gets the layout of its device copy, with rows padded to `pitch_multiple`."""
        if is_output and not array.is_writable:
            raise ValueError(f"{name} is read-only. Pass a writable array, or omit it for a new one.")
        slot = len(self.bases)
        if array.place is None:
            strides = row_major_strides(array.shape, array.item_bytes, pitch_multiple)
            view = View(slot, 0, array.dtype, array.item_bytes, array.shape, strides)
            self.on_host.append(HostArray(array, view, is_output))
            self.bases.append(array.address)
            return view
        if array.place != self.place:
            if self.place is not None:
                raise ValueError(
                    f"{name} is on {_describe(array.place)} and {self._first_name} is on {_describe(self.place)}; "
                    "one call runs on one device. Copy them to the same one."
                )
            self.place, self._first_name = array.place, name
        self._on_device.append(array)
        self.has_torch |= array.is_torch
        offset = array.address % ALIGNMENT
        self.bases.append(array.address - offset)
        # Twice as fast as View(...), and a call has dozens.
        return tuple.__new__(View, (slot, offset, array.dtype, array.item_bytes, array.shape, array.strides))

    def device(self, requested: DeviceLike) -> Device:
        return find_device(requested, self.place, self._first_name)

    def refresh(self) -> None:
        for array, _, _ in self.on_host:
            if array.refresh is not None:
                array.refresh()

    def await_producers(self, device: Device, stream: Stream) -> None:
        for array in self._on_device:
            if array.await_producer is not None:
                array.await_producer(device, stream)


class BoundRecipe:
    """A recipe with real addresses. It holds its arrays, its scratch and device copies of host arrays.

    With `borrows`, that memory is valid only for work queued on `stream` before `give_back`.
    """

    def __init__(self, recipe: Recipe, arrays: Arrays, device: Device, stream: Stream, borrows: bool) -> None:
        self._device = device
        self._arrays = arrays
        self._buffers: list[Buffer] = []
        self._copies: list[tuple[NDArray[Any], View, int, bool]] = []
        kernels = [device.load(launch.variant) for launch in recipe.launches]
        allocate = device.borrow if borrows else device.allocate

        bases = arrays.bases.copy()
        if recipe.scratch_bytes:
            self._buffers.append(allocate(recipe.scratch_bytes, stream))
            bases[SCRATCH_SLOT] = self._buffers[-1].address
        for array, view, is_output in arrays.on_host:
            if view.size:
                self._buffers.append(
                    allocate(_dense_bytes(view.shape, view.strides, view.item_bytes), stream)
                )
                bases[view.slot] = self._buffers[-1].address
                self._copies.append((array.on_host(), view, bases[view.slot], is_output))
        self._has_host_outputs = any(is_output for *_, is_output in self._copies)

        image = bytearray((recipe.words + np.array(bases, np.int64).take(recipe.word_slots)).data)
        for position, slot, spec in recipe.maps:
            placed = tuple.__new__(TensorMapSpec, (spec[0], bases[slot] + spec[1], *spec[2:]))
            image[position : position + TENSOR_MAP_BYTES] = device.encode_tensor_map(placed)
        for offset, start, end in recipe.uploads:
            device.write(bases[SCRATCH_SLOT] + offset, np.frombuffer(image[start:end], np.uint8), stream)
        for offset, nbytes in recipe.zeroed:
            device.zero(bases[SCRATCH_SLOT] + offset, nbytes, stream)
        self._launches = [
            (kernel, launch.shape, bytes(image[launch.start : launch.end]))
            for kernel, launch in zip(kernels, recipe.launches, strict=True)
        ]

    def run(self, stream: Stream) -> None:
        device = self._device
        if self._has_host_outputs:
            refuse_capture(device, stream, "a call whose results go to the host", "Pass device arrays.")
        self._arrays.refresh()
        # Outputs are copied in too, because a call may leave some of their rows alone.
        for host, view, address, _ in self._copies:
            device.write(address, _laid_out(host, view), stream)
        for kernel, shape, parameters in self._launches:
            device.launch(kernel, shape, parameters, stream)
        for host, _, address, is_output in self._copies:
            if is_output:
                host[...] = device.read(address, host.nbytes, stream).view(host.dtype).reshape(host.shape)

    def give_back(self, stream: Stream) -> None:
        for buffer in self._buffers:
            self._device.give_back(buffer, stream)


def _laid_out(host: NDArray[Any], view: View) -> NDArray[np.uint8]:
    if view.is_dense:
        return np.ascontiguousarray(host).reshape(-1).view(np.uint8)
    memory = np.zeros(_dense_bytes(view.shape, view.strides, view.item_bytes), np.uint8)
    np.ndarray(view.shape, host.dtype, memory, 0, view.strides)[...] = host
    return memory


def run_once(recipe: Recipe, arrays: Arrays, device: Device, stream: Stream) -> None:
    """Queue a recipe with scratch that lasts only as long as its launches. The device must be activated."""
    arrays.await_producers(device, stream)
    bound = BoundRecipe(recipe, arrays, device, stream, borrows=True)
    try:
        bound.run(stream)
    finally:
        bound.give_back(stream)


def refuse_capture(device: Device, stream: Stream, what: str, remedy: str) -> None:
    if device.is_capturing(stream):
        raise ValueError(f"stream is being captured into a graph, which cannot hold {what}. {remedy}")
