"""Puts real addresses and a real token count into a launch plan's parameters."""

from collections.abc import Callable

import numpy as np

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.planning.buckets import TokenBound
from nvfp4_gemm.planning.launch_plan import LaunchPlan
from nvfp4_gemm.planning.views import SCRATCH_SLOT
from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES, Device, Stream, TensorMapSpec

_MOST_MAPS_KEPT = 256


class BoundPlan:
    """A plan's loaded kernels and their parameters, for one thread at a time.

    The driver copies the parameters at each launch, so they can be bound again at once. Only what has changed
    since the last binding is written.
    """

    def __init__(self, plan: LaunchPlan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._image = image = memoryview(bytearray(plan.image))
        self._words, self._counts = image.cast("q"), image.cast("I")
        self._launches = [
            (device.load(variant), shape, image[start:end]) for variant, shape, start, end in plan.launches
        ]
        self._addresses = [(index, slot, self._words[index]) for index, slot in plan.addresses]
        # By their slot, and by whether they hold the token count.
        self._maps: dict[tuple[int, bool], dict[int, TensorMapSpec]] = {}
        for position, slot, spec in plan.maps:
            self._maps.setdefault((slot, TokenBound in map(type, spec.dimensions)), {})[position] = spec
        # A model's layers share a plan, and its activations come back to the same few addresses.
        self._encoded: dict[tuple[int, int, int], bytes] = {}
        self._bases: list[int] = []
        self._tokens = -1
        self._launcher: tuple[Stream, Callable[[], None]] | None = None

    @property
    def variants(self) -> tuple[Variant, ...]:
        return tuple(launch.variant for launch in self._plan.launches)

    def bind(self, bases: list[int], tokens: int = 0) -> None:
        """`bases` has the address of each slot, and must not change afterwards."""
        old, has_new_count = self._bases or [-1] * len(bases), tokens != self._tokens
        if bases != old:
            words = self._words
            for index, slot, offset in self._addresses:
                if (base := bases[slot]) != old[slot]:
                    words[index] = base + offset
        if has_new_count:
            for index in self._plan.token_counts:
                self._counts[index] = tokens
        for (slot, has_tokens), maps in self._maps.items():
            if (base := bases[slot]) != old[slot] or (has_tokens and has_new_count):
                for position, spec in maps.items():
                    key = position, base, tokens if has_tokens else 0
                    encoded = self._encoded.get(key) or self._encode(spec, key)
                    self._image[position : position + TENSOR_MAP_BYTES] = encoded
        self._bases, self._tokens = bases, tokens

    def _encode(self, spec: TensorMapSpec, key: tuple[int, int, int]) -> bytes:
        _, base, tokens = key
        sizes = spec.dimensions
        if tokens:
            sizes = tuple([tokens if type(size) is TokenBound else size for size in sizes])
        placed = tuple.__new__(TensorMapSpec, (spec[0], base + spec[1], sizes, *spec[3:]))
        if len(self._encoded) >= _MOST_MAPS_KEPT:
            self._encoded.clear()
        return self._encoded.setdefault(key, self._device.encode_tensor_map(placed))

    def set_up_scratch(self, stream: Stream) -> None:
        """Write what the kernels expect to find in the scratch."""
        scratch = self._bases[SCRATCH_SLOT]
        for offset, start, end in self._plan.uploads:
            self._device.write(scratch + offset, np.frombuffer(self._image[start:end], np.uint8), stream)
        for offset, nbytes in self._plan.zeroed:
            self._device.zero(scratch + offset, nbytes, stream)

    def launch(self, stream: Stream) -> None:
        launcher = self._launcher
        if launcher is None or launcher[0] is not stream:
            launcher = self._launcher = stream, self._device.launcher(self._launches, stream)
        launcher[1]()
