"""`--compare`: every contender on every shape, beside the floor that the GPU's measured limits set."""

import functools
import struct
from collections.abc import Callable, Sequence

import cupy

from nvfp4_gemm.benchmark import timing
from nvfp4_gemm.benchmark.contenders import (
    PEERS,
    Contender,
    Entry,
    Request,
    compiling,
    is_installed,
    load_peer,
    our_entries,
)
from nvfp4_gemm.benchmark.problems import (
    SAMPLED_ROWS,
    SAMPLED_TOKENS,
    Expected,
    Shape,
    activation_pattern,
    release_memory,
    weight_pattern,
)
from nvfp4_gemm.benchmark.results import Progress, Timing, reason_for
from nvfp4_gemm.benchmark.timing import LEAST_ROTATED_BYTES, ROTATED_CACHES, Replay, Work
from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.dispatch import KERNELS, runnable_kernels
from nvfp4_gemm.runtime.device import Device, LaunchShape, Stream

ROUNDS = 5

READ_MEMORY = Variant("read_memory", "read_memory.cu", "read_memory", defines=(("THREADS", 512),))
READ_BYTES = 2**31
MATRIX_SIZE = 8192

_CTAS_PER_SM = 4


def run(request: Request, device: Device, progress: Progress) -> None:
    facts, rounds = device.facts, request.rounds or ROUNDS
    progress.report.method |= _describe_method(rounds)
    with compiling(request.settings, device):
        peers = []
        if request.with_peers and request.has_precision("exact"):
            peers += [load_peer(name, request.shapes, facts, progress) for name in PEERS]
        if request.with_peers and request.has_precision("fp8"):
            peers.append(load_peer("humming", request.shapes, facts, progress, "_fp8"))
    measure_ceilings(device, request.with_peers, progress)
    for shape in request.shapes:
        progress.say(f"{shape.name}: setting up and checking")
        sets = timing.rotated_sets(shape.input_bytes(), facts)
        entries = our_entries(shape, sets, request.settings)
        entries += [entry for peer in peers if peer for entry in peer.entries(shape, sets, facts)]
        time_entries(shape, entries, rounds, progress)
        entries.clear()  # they hold the weights
        release_memory()


def _describe_method(rounds: int) -> dict[str, str]:
    return {
        "time": (
            f"Calls run back to back in a CUDA graph of at least {timing.GRAPH_MICROSECONDS} us, with every "
            f"launch counted. A burst is a rest of {timing.REST_SECONDS * 1000:g} ms, one replay and "
            f"{timing.TIMED_REPLAYS} more between CUDA events. Contenders take turns for {rounds} bursts "
            "each, and the median is reported."
        ),
        "data": (
            "Uniform E2M1 codes and scales from 0.25 to 1.875; 16-bit operands hold the same values, decoded "
            "beforehand. Calls rotate over copies of all arrays, whose inputs exceed "
            f"{LEAST_ROTATED_BYTES // 10**6} MB and {ROTATED_CACHES} times L2. Weights are laid out "
            "beforehand. NVFP4 activations have blocked scales in the grouped form, and row scales in the "
            "expert form."
        ),
        "check": (
            "Before it is timed, an output must be written everywhere, and match float64 on up to "
            f"{SAMPLED_TOKENS} x {SAMPLED_ROWS} elements of every group."
        ),
        "floor": "The larger of NVFP4 operand and output bytes over the bandwidth, and FLOPs over the rate.",
    }


def time_entries(shape: Shape, entries: Sequence[Entry], rounds: int, progress: Progress) -> None:
    for entry, (contender, times) in sample_entries(shape, entries, rounds, progress).items():
        details = contender.moved_bytes, contender.kernel, contender.staged
        progress.report.timings.append(Timing(shape.name, entry.name, entry.is_ours, tuple(times), *details))


def sample_entries(
    shape: Shape, entries: Sequence[Entry], rounds: int, progress: Progress
) -> dict[Entry, tuple[Contender, list[float]]]:
    """Return the microseconds per call of each entry whose result is right."""
    expected = Expected.from_patterns(shape)
    ready = {}
    for entry in entries:
        with progress.attempt(entry.name, shape.name, is_ours=entry.is_ours):
            contender = entry.set_up()
            for call in contender.calls:
                call()
            (contender.expected or expected).check_stacked(
                contender.read_result(), contender.sums_in_bfloat16
            )
            ready[entry] = contender, timing.replay_of(contender.calls, contender.capture)

    progress.say(f"{shape.name}: timing")
    samples: dict[Entry, list[float]] = {entry: [] for entry in ready}
    # Taking turns gives everyone the same share of any drift in clocks and temperature.
    for _ in range(rounds):
        for entry in list(samples):
            earlier = samples.pop(entry)  # one that fails drops out
            with progress.attempt(entry.name, shape.name, is_ours=entry.is_ours):
                samples[entry] = earlier + ready[entry][1].burst()
    return {entry: (ready[entry][0], times) for entry, times in samples.items()}


def reading_threads(device: Device) -> int:
    return _CTAS_PER_SM * device.facts.sm_count * READ_MEMORY.constant("THREADS")


def read_memory(device: Device, source: int, nbytes: int, checksums: int, stream: Stream) -> None:
    """Queue one pass over a buffer. `checksums` takes a 32-bit word for each of `reading_threads`."""
    threads = READ_MEMORY.constant("THREADS")
    shape = LaunchShape((reading_threads(device) // threads, 1, 1), threads)
    device.launch(
        device.load(READ_MEMORY), shape, struct.pack("<3Q", source, nbytes // 16, checksums), stream
    )


def measure_bandwidth(device: Device, progress: Progress) -> None:
    with progress.attempt("the bandwidth measurement", is_ours=True):
        progress.report.ceilings.terabytes_per_second = _terabytes_per_second(device)


def measure_ceilings(device: Device, with_peers: bool, progress: Progress) -> None:
    """All sections' floors come from the first measurement."""
    report, may_use_torch = progress.report, with_peers and is_installed("torch")
    if "ceilings" in report.method:
        return
    report.method["ceilings"] = (
        f"The bandwidth is that of a {READ_BYTES >> 30} GiB read, and the float16 rate is cuBLAS's at "
        f"{MATRIX_SIZE} cubed on the benchmark's values."
    )
    progress.say("measuring read bandwidth and the float16 tensor-core rate")
    measure_bandwidth(device, progress)
    if any(KERNELS[name].is_native("nvfp4") for name in runnable_kernels(device.facts)):
        report.notes.append("This GPU multiplies FP4 directly, so its float16 rate is no part of the floor.")
        return
    routes = {"CuPy": _product_with_cupy} | ({"torch": _product_with_torch} if may_use_torch else {})
    reasons = []
    for name, route in routes.items():
        try:
            report.ceilings.teraflops = _teraflops(route)
            return
        except Exception as error:  # a missing library shows as many kinds of error
            reasons.append(f"{name}: {reason_for(error)}")
    report.notes.append(f"The float16 rate needs cuBLAS, which was not reached ({'; '.join(reasons)}).")


def _terabytes_per_second(device: Device) -> float:
    source = weight_pattern().decoded("float16", READ_BYTES // 2)
    checksums = cupy.empty(reading_threads(device), "uint32")
    stream = cupy.cuda.get_current_stream()
    read = functools.partial(read_memory, device, source.data.ptr, source.nbytes, checksums.data.ptr, stream)
    # This and the product below take so long that the host stays ahead of them without a graph.
    return source.nbytes / timing.median_us(Replay(read)) / 1e6


def _teraflops(product: Callable[[cupy.ndarray, cupy.ndarray, cupy.ndarray], Work]) -> float:
    # The rate depends on the values, through the power that they draw.
    a = activation_pattern().decoded("float16", MATRIX_SIZE, MATRIX_SIZE)
    b = weight_pattern().decoded("float16", MATRIX_SIZE, MATRIX_SIZE)
    return 2 * MATRIX_SIZE**3 / timing.median_us(Replay(product(a, b, cupy.empty_like(a)))) / 1e6


def _product_with_cupy(a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray) -> Work:
    return functools.partial(cupy.dot, a, b.T, out=out)


def _product_with_torch(a: cupy.ndarray, b: cupy.ndarray, out: cupy.ndarray) -> Work:
    from nvfp4_gemm.benchmark.peer_torch import dense_product

    return dense_product(a, b, out)
