"""A launch plan is every launch of a call, with addresses left symbolic. A builder collects one."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.planning.buckets import TokenBound
from nvfp4_gemm.planning.limits import check_scratch
from nvfp4_gemm.planning.views import COUNTER_SLOT, NULL, NULL_SLOT, SCRATCH_SLOT, Address, round_up
from nvfp4_gemm.runtime.device import ALLOCATION_ALIGNMENT, TENSOR_MAP_BYTES, LaunchShape, TensorMapSpec

_WORD = 8


class Packed:
    """Bytes in which some 64-bit words are offsets from a slot's base, and some spans are tensor maps."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.slots: dict[int, int] = {}
        self.maps: dict[int, tuple[int, TensorMapSpec]] = {}
        self.token_counts: list[int] = []  # where 32-bit words stand for the call's tokens

    def __len__(self) -> int:
        return len(self.data)

    def append(self, other: "Packed") -> int:
        """Add another's contents, and return where they start."""
        start = len(self.data)
        self.data += other.data
        self.slots.update((start + position, slot) for position, slot in other.slots.items())
        self.maps.update((start + position, entry) for position, entry in other.maps.items())
        self.token_counts += [start + position for position in other.token_counts]
        return start

    def append_map(self, slot: int, spec: TensorMapSpec) -> int:
        """Add a tensor map whose `address` is an offset from the slot's base, and return its index."""
        self.maps[len(self.data)] = slot, spec
        self.data += bytes(TENSOR_MAP_BYTES)
        return len(self.maps) - 1

    def pad_to(self, nbytes: int) -> "Packed":
        self.data += bytes(nbytes - len(self.data))
        return self


class CStruct:
    """The layout of a struct in the kernels.

    Each field has a code of the `struct` module, perhaps with a count, or "P" for an `Address`.
    A nested member is named with a dot.
    """

    def __init__(self, name: str, alignment: int, fields: Mapping[str, str]) -> None:
        self.name = name
        self.offsets: dict[str, int] = {}
        self._codes = dict(fields)
        end = 0
        for field, code in fields.items():
            self.offsets[field] = round_up(end, struct.calcsize(code[-1]))
            end = self.offsets[field] + struct.calcsize(code)
        self.nbytes = round_up(end, alignment)

    def pack(self, values: Mapping[str, Any]) -> Packed:
        """Fields that are left out are zero."""
        packed = Packed().pad_to(self.nbytes)
        for field, value in values.items():
            code, position = self._codes[field], self.offsets[field]
            if code == "P":
                packed.slots[position] = value.slot
                struct.pack_into("<q", packed.data, position, value.offset)
            else:
                struct.pack_into(f"<{code}", packed.data, position, *(value if len(code) > 1 else (value,)))
                if type(value) is TokenBound:
                    assert code == "I"
                    packed.token_counts.append(position)
        return packed


class Launch(NamedTuple):
    variant: Variant
    shape: LaunchShape
    start: int  # of its parameters in the launch plan's image
    end: int


class Upload(NamedTuple):
    """Part of the image that is too large for parameters, and is written to the scratch once."""

    scratch_offset: int
    start: int
    end: int


class FirstUseCheck(NamedTuple):
    """What a kernel must get right before its first use where it is untested."""

    kernel: str
    is_layer: bool  # whether it is checked in whole MoE layers too
    options: tuple[tuple[str, object], ...]  # the keywords that choose the build


def precision_option(precision: str) -> tuple[tuple[str, object], ...]:
    return () if precision == "exact" else (("precision", precision),)


@dataclass(frozen=True, eq=False)
class LaunchPlan:
    """`image` holds all parameters. Binding adds a slot's base to some of its words, and encodes the maps."""

    image: bytes
    addresses: tuple[tuple[int, int], ...]  # index of a 64-bit word in the image, slot
    maps: tuple[tuple[int, int, TensorMapSpec], ...]  # position in the image, slot, arguments
    token_counts: tuple[int, ...]  # indices of 32-bit words in the image
    launches: tuple[Launch, ...]
    uploads: tuple[Upload, ...]
    zeroed: tuple[tuple[int, int], ...]  # offset and size of scratch that must start as zero
    scratch_bytes: int
    uses_counters: bool
    staged: tuple[str, ...]
    kernel: str  # the name of a GEMM's
    checks: tuple[FirstUseCheck, ...]


class PlanBuilder:
    def __init__(self) -> None:
        self.staged: list[str] = []
        self.counters = Address(COUNTER_SLOT, 0)  # a plan that clears its own may point this at them
        self._image = Packed()
        self._launches: list[Launch] = []
        self._uploads: list[Upload] = []
        self._zeroed: list[tuple[int, int]] = []
        self._scratch_bytes = 0

    def scratch(self, nbytes: int, zeroed: bool = False) -> Address:
        """Reserve memory. If `zeroed`, it is cleared when the plan is bound, but not between runs."""
        offset = round_up(self._scratch_bytes, ALLOCATION_ALIGNMENT)
        self._scratch_bytes = offset + nbytes
        check_scratch(self._scratch_bytes)
        if zeroed:
            self._zeroed.append((offset, nbytes))
        return Address(SCRATCH_SLOT, offset)

    def with_table(self, header: CStruct, values: Mapping[str, Any], table: Packed, capacity: int) -> Packed:
        """Return parameters: the header, then the table if it fits. If not, `table` holds its address."""
        address = NULL
        if len(table) > capacity:
            address = self.scratch(len(table))
            start = self._image.append(table)
            self._uploads.append(Upload(address.offset, start, start + len(table)))
        parameters = header.pack({**values, "table": address})
        if address == NULL:
            parameters.append(table)
        return parameters.pad_to(header.nbytes + capacity)

    def launch(self, parameters: Packed, kernels: Sequence[tuple[Variant, LaunchShape]]) -> None:
        """Add launches that all take the same parameters."""
        start = self._image.append(parameters)
        self._image.pad_to(round_up(len(self._image), _WORD))
        self._launches += [Launch(*kernel, start, start + len(parameters)) for kernel in kernels]

    def finish(self, kernel: str = "", checks: Sequence[FirstUseCheck] = ()) -> LaunchPlan:
        return LaunchPlan(
            bytes(self._image.data),
            tuple(
                (position // _WORD, slot) for position, slot in self._image.slots.items() if slot != NULL_SLOT
            ),
            tuple((position, *entry) for position, entry in self._image.maps.items()),
            tuple(position // 4 for position in self._image.token_counts),
            tuple(self._launches),
            tuple(self._uploads),
            tuple(self._zeroed),
            self._scratch_bytes,
            COUNTER_SLOT in self._image.slots.values(),
            tuple(self.staged),
            kernel,
            tuple(dict.fromkeys(checks)),
        )
