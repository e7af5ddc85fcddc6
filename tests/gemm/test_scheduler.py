"""The wide build's tile schedules, the device's and the host's, with the arithmetic left out."""

import dataclasses
import functools
import struct
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from operands import edge_case

import nvfp4_gemm as nv
from nvfp4_gemm import formats
from nvfp4_gemm.checking import small_simulator
from nvfp4_gemm.compiler.nvrtc import compile_to_ptx
from nvfp4_gemm.compiler.unit import read_unit
from nvfp4_gemm.execution.operands import new_array
from nvfp4_gemm.kernels.hopper import wide as hopper
from nvfp4_gemm.runtime.device import LaunchShape

STATIC, DYNAMIC, STREAM_K, FROM_HOST = range(4)
BLOCK_N, TILE_K = 256, 64


class Entry(NamedTuple):
    worker: int
    schedule: int
    group: int
    first_token: int
    tokens: int
    first_n: int
    first_k_tile: int
    end_k_tile: int


@functools.cache
def logger_ptx(gemm, best_schedule, on_device):
    variant = dataclasses.replace(
        gemm,
        entry="schedule",
        defines=(*gemm.defines, ("BEST_SCHEDULE", best_schedule), ("ON_DEVICE", int(on_device))),
    )
    source = (Path(__file__).parent / "kernels" / "schedule.cu").read_text()
    return compile_to_ptx(dataclasses.replace(read_unit(variant, "sm_90a"), source=source))


class ScheduleLogger(nv.Simulator):
    """Runs kernels/schedule.cu in place of the GEMM."""

    def __init__(self, facts, best_schedule=STREAM_K, on_device=True):
        super().__init__("sm_90a")
        self.facts, self._options = facts, (best_schedule, on_device)

    def load(self, variant):
        return self.load_ptx(logger_ptx(variant, *self._options), "schedule")

    def launch(self, kernel, shape, parameters, stream=None):
        entry_bytes = 4 * len(Entry._fields)
        log = self.allocate(4 + entry_bytes * 2**16)
        self.zero(log.address, 4, None)
        grid = LaunchShape(shape.grid, shape.threads)
        super().launch(kernel, grid, parameters + struct.pack("<Q56x", log.address))
        count = int(self.read(log.address, 4).view(np.uint32)[0])
        words = self.read(log.address + 4, entry_bytes * count).view(np.uint32)
        self.entries = [Entry(*row) for row in words.reshape(count, len(Entry._fields)).tolist()]

    def empty(self, *shape, dtype="float16"):
        return new_array(self, shape, dtype, pitch_multiple=16)

    def weights(self, *shape):
        *leading, n, k = shape
        data = self.empty(*leading, n, k // 2, dtype="uint8")
        scales = self.empty(*leading, formats.blocked_size(n, k), dtype="uint8")
        return nv.NVFP4Tensor(data, scales, scale_layout="blocked")

    def plan_listed(self, shapes):
        a, b = [self.empty(m, k) for m, _, k in shapes], [self.weights(n, k) for _, n, k in shapes]
        return nv.plan_grouped_gemm(a, b, out=[self.empty(m, n) for m, n, _ in shapes], kernel="hopper")


def assert_covered_once(entries, shapes, first_tokens):
    pieces = defaultdict(list)
    for entry in entries:
        assert 0 < entry.tokens <= hopper.MAX_BLOCK_M
        pieces[entry.group, entry.first_n, entry.first_token, entry.tokens].append(entry)

    token_ranges = defaultdict(list)
    for (group, first_n, first_token, tokens), parts in pieces.items():
        token_ranges[group, first_n].append((first_token, first_token + tokens))
        parts.sort(key=lambda part: part.first_k_tile)
        assert_joined(
            [(part.first_k_tile, part.end_k_tile) for part in parts], 0, -(-shapes[group][2] // TILE_K)
        )
        if len(parts) > 1:
            head, tail = parts
            assert head.first_k_tile < head.end_k_tile < tail.end_k_tile
            assert tail.worker == head.worker + 1
            assert head == next(entry for entry in entries if entry.worker == head.worker)
            assert tail == next(entry for entry in entries[::-1] if entry.worker == tail.worker)

    n_blocks = {(group, row) for group, (m, n, _) in enumerate(shapes) if m for row in range(0, n, BLOCK_N)}
    assert token_ranges.keys() == n_blocks
    for (group, _), ranges in token_ranges.items():
        assert_joined(sorted(ranges), first_tokens[group], first_tokens[group] + shapes[group][0])


def assert_joined(ranges, start, end):
    starts, ends = zip(*ranges, strict=True)
    assert (*starts, end) == (start, *ends)


def random_facts(random):
    sm_count, l2_bytes = int(random.choice([2, 4, 6, 10, 14])), int(random.choice([2**14, 2**30]))
    return dataclasses.replace(small_simulator("sm_90a").facts, sm_count=sm_count, l2_bytes=l2_bytes)


def up_to(random, most, count=None):
    """Small values are as likely as large ones."""
    return np.exp(random.uniform(0, np.log(most), count)).astype(int).tolist()


@pytest.mark.parametrize("seed", range(24))
def test_listed_groups_are_covered_once(seed):
    random = np.random.default_rng(seed)
    device = ScheduleLogger(random_facts(random), min(seed % 6, STREAM_K))
    groups = up_to(random, 12)
    shapes = [(up_to(random, 700), up_to(random, 1500), 16 * up_to(random, 400) - 16) for _ in range(groups)]
    plan = device.plan_listed(shapes)
    for _ in range(2):
        plan.run()
        assert_covered_once(device.entries, shapes, [0] * groups)


@pytest.mark.parametrize("seed", range(16))
def test_the_hosts_schedule_covers_listed_groups_once(seed):
    random = np.random.default_rng(seed)
    facts = dataclasses.replace(random_facts(random), l2_bytes=2**30)
    device = ScheduleLogger(facts, on_device=False)
    shapes = [
        (up_to(random, 700), up_to(random, 1500), 16 * up_to(random, 400) - 16) for _ in range(1 + seed % 6)
    ]
    device.plan_listed(shapes).run()
    assert {entry.schedule for entry in device.entries} == {FROM_HOST}
    assert_covered_once(device.entries, shapes, [0] * len(shapes))


@pytest.mark.parametrize("tokens", [(48, 80, 128, 176, 256), (512, 96), (192, 320)])
def test_the_host_and_the_device_have_the_same_costs(tokens):
    """They differ only in the order along N, and in what they charge for a group's shorter last tile."""
    shapes = [(m, 1280, 4096) for m in tokens]
    facts = dataclasses.replace(small_simulator("sm_90a").facts, sm_count=14, l2_bytes=2**30)
    work = []
    for on_device in True, False:
        device = ScheduleLogger(facts, on_device=on_device)
        device.plan_listed(shapes).run()
        work.append(sorted(entry._replace(schedule=0, first_n=0) for entry in device.entries))
    assert work[0] == work[1]
    assert any(entry.first_k_tile for entry in work[0])


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [DYNAMIC, STREAM_K])
def test_a_walk_through_runs_of_several_windows(schedule):
    counts = np.arange(900) % 3 * (np.arange(900) % 200 < 90)
    device = ScheduleLogger(small_simulator("sm_90a").facts, schedule)
    offsets = np.cumsum([0, *counts])
    a, out = device.empty(int(offsets[-1]), 16), device.empty(int(offsets[-1]), 8)
    nv.expert_gemm(a, device.weights(900, 8, 16), offsets, out=out, kernel="hopper")
    assert {entry.schedule for entry in device.entries} == {schedule}
    assert_covered_once(device.entries, [(m, 8, 16) for m in counts], offsets)


@pytest.mark.parametrize("seed", range(12))
def test_experts_are_covered_once(seed):
    random = np.random.default_rng(seed)
    device = ScheduleLogger(random_facts(random))
    experts = (3, 40, 385, 1100)[seed % 4]
    n, k = up_to(random, 700), 16 * up_to(random, 400)
    counts = np.where(random.random(experts) < 12 / experts, up_to(random, 600, experts), 0)
    b = device.weights(experts, n, k)
    if seed % 3:
        first_tokens = np.cumsum([5, *counts])
        tokens = (int(first_tokens[-1]) + 3,)
        nv.expert_gemm(
            device.empty(*tokens, k), b, first_tokens, out=device.empty(*tokens, n), kernel="hopper"
        )
    else:
        first_tokens, tokens = [0] * experts, (experts, 600)
        nv.masked_gemm(device.empty(*tokens, k), b, counts, out=device.empty(*tokens, n), kernel="hopper")
    assert_covered_once(device.entries, [(m, n, k) for m in counts], first_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("make_device", [small_simulator, nv.Simulator], ids=["small", "H100"])
class TestTheTableReachesWhatItNames:
    def entries(self, name, make_device):
        device = ScheduleLogger(make_device("sm_90a").facts)
        shapes = edge_case(name, device).shapes
        device.plan_listed(shapes).run()
        assert_covered_once(device.entries, shapes, [0] * len(shapes))
        return device.entries

    def test_in_turn(self, make_device):
        assert {entry.schedule for entry in self.entries("tiles in turn", make_device)} == {STATIC}

    def test_on_demand(self, make_device):
        assert {entry.schedule for entry in self.entries("tiles on demand", make_device)} == {DYNAMIC}

    def test_by_cost(self, make_device):
        assert any(entry.first_k_tile for entry in self.entries("tiles by cost", make_device))

    def test_every_token_width(self, make_device):
        widths = {entry.tokens for entry in self.entries("every token width", make_device)}
        assert widths == set(range(8, 257, 8))
