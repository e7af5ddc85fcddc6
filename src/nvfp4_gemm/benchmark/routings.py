"""`--routings`: group sizes that are hard to schedule, or that the host cannot see, beside Humming."""

from typing import NamedTuple

import numpy as np

from nvfp4_gemm.benchmark import stacked
from nvfp4_gemm.benchmark.comparison import measure_ceilings
from nvfp4_gemm.benchmark.contenders import Request, compiling, load_peer, stacked_gemm
from nvfp4_gemm.benchmark.problems import Shape, release_memory
from nvfp4_gemm.benchmark.results import Progress, RoutingTiming
from nvfp4_gemm.runtime.device import Device

_METHOD = (
    "With a capacity, both libraries use their masked form. Each sees the size of the buffers, and neither "
    "is told on the host how many rows are live. Ours must leave the dead rows after the last group alone. "
    "The floor is the larger of the live NVFP4 operand and output bytes over the bandwidth, and FLOPs over "
    "the rate."
)


class Routing(NamedTuple):
    experts: int
    n: int
    k: int
    rows: int  # of each busy expert
    busy: int | None = None  # how many experts are, if not all
    others: int = 0  # the rows of each other expert
    is_random: bool = False  # each row picks one of the busy experts, so `rows` is a mean
    buffer: int = 0  # its rows, if they are more than the live ones
    capacity: int = 0

    def describe(self) -> str:
        parts = (
            "random, mean " * self.is_random + str(self.rows or "none"),
            self.busy and f" in {self.busy} of them",
            self.others and f", else {self.others}",
            self.buffer and f", in a buffer of {self.buffer}",
            self.capacity and f", masked, of {self.capacity}",
        )
        return "".join(part for part in parts if part)

    def shape(self) -> Shape:
        busy = self.busy or self.experts
        sizes = [self.rows] * busy
        if self.is_random:
            sizes = np.random.default_rng(0).multinomial(sum(sizes), [1 / busy] * busy).tolist()
        sizes += [self.others] * (self.experts - busy)
        name = f"E {self.experts}, N {self.n}, K {self.k}, rows {self.describe()}"
        return Shape(
            name, tuple(sizes), self.n, self.k, self.buffer and self.buffer - sum(sizes), self.capacity
        )


KINDS = {
    "A full tile, and one row more": (
        Routing(64, 2816, 704, 16),
        Routing(64, 2816, 704, 17),
        Routing(128, 1536, 2048, 33),
        Routing(32, 4096, 1024, 65),
    ),
    "Random sizes": (
        Routing(64, 2816, 704, 20, is_random=True),
        Routing(128, 2048, 768, 12, is_random=True),
        Routing(64, 4096, 1408, 48, is_random=True),
    ),
    "Short K": (
        Routing(256, 7168, 256, 17),
        Routing(128, 4096, 384, 40),
        Routing(512, 2048, 128, 8),
    ),
    "Hot experts": (
        Routing(256, 7168, 256, 768, busy=8),
        Routing(32, 4096, 7168, 256, busy=1),
        Routing(128, 1536, 2048, 512, busy=2, others=2),
        Routing(64, 2816, 704, 200, busy=4),
    ),
    "Dead rows": (
        Routing(32, 4096, 7168, 4, buffer=32768),
        Routing(128, 1536, 2048, 2, buffer=16384),
        Routing(64, 2816, 704, 40, buffer=16384),
    ),
    "No live rows": (
        Routing(32, 4096, 7168, 0, buffer=32768),
        Routing(128, 1536, 2048, 0, buffer=16384),
    ),
    "A large capacity": (
        Routing(256, 7168, 256, 4, capacity=128),
        Routing(32, 4096, 7168, 8, capacity=1024),
        Routing(128, 1536, 2048, 24, is_random=True, capacity=256),
    ),
    "Small N": (
        Routing(256, 512, 7168, 256, is_random=True),
        Routing(128, 256, 4096, 128, is_random=True),
        Routing(128, 384, 2048, 512, is_random=True),
    ),
    "Few tiles, long K": (
        Routing(8, 256, 14336, 1, busy=2),
        Routing(16, 512, 8192, 4, busy=1),
        Routing(8, 1024, 7168, 16, busy=2),
    ),
    "Many experts": (
        Routing(1024, 512, 1024, 2),
        Routing(1025, 512, 1024, 2),
        Routing(8192, 512, 1024, 2),
        Routing(2048, 256, 512, 1),
        Routing(4096, 512, 1024, 4, busy=256),
    ),
}


def run(request: Request, device: Device, progress: Progress) -> None:
    report, rounds = progress.report, request.rounds or stacked.ROUNDS
    report.method["routings"] = f"{stacked.describe_method(rounds)} {_METHOD}"
    shapes = {routing: routing.shape() for routings in KINDS.values() for routing in routings}
    with compiling(request.settings, device):
        peer = (
            load_peer("humming", [*shapes.values()], device.facts, progress) if request.with_peers else None
        )
    measure_ceilings(device, request.with_peers, progress)
    gemms = [stacked_gemm(setting) for setting in request.settings] + ([peer.stacked_gemm()] if peer else [])
    for kind, routings in KINDS.items():
        progress.say(f"routings: {kind}")
        for routing in routings:
            shape = shapes[routing]
            case = kind, routing.describe(), routing.experts, routing.n, routing.k
            times = stacked.StackedBench(gemms, device.facts).time(shape, rounds, progress)
            report.routings.append(RoutingTiming(*case, report.ceilings.floor_us(shape.hit), *times))
            release_memory()
            if peer:
                peer.release_memory()
