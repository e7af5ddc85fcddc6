"""Memory, proxy and tensor-map fences."""

from typing import TYPE_CHECKING

from nvfp4_gemm.runtime.device import TENSOR_MAP_BYTES
from nvfp4_gemm.simulator.errors import unsupported
from nvfp4_gemm.simulator.machine.knowledge import SCOPES, Scope, unite
from nvfp4_gemm.simulator.machine.lanes import Value, agreeing
from nvfp4_gemm.simulator.ptx.emitter import Emitter
from nvfp4_gemm.simulator.ptx.registry import instruction

if TYPE_CHECKING:
    from nvfp4_gemm.simulator.machine.warp import Warp


@instruction("fence")
def _fence(e: Emitter) -> None:
    order, scope = e.take("sc", "acq_rel", "acquire", "release"), SCOPES[e.need(*SCOPES)]
    e.perform(lambda warp, lanes: warp.fence(scope, acquires=order != "release", releases=order != "acquire"))


@instruction("membar")
def _memory_barrier(e: Emitter) -> None:
    scope = Scope.CTA if e.need("cta", "gl", "sys") == "cta" else Scope.GPU
    e.perform(lambda warp, lanes: warp.fence(scope, acquires=True, releases=True))


def _fence_proxies(warp: "Warp", lanes: int, covers_shared: bool, covers_global: bool) -> None:
    known = warp.known
    warp.close_event()
    if covers_shared:
        known.shared_proxy |= known.visible
    if covers_global:
        known.global_proxy |= known.visible
        fenced = {(cluster, True): events for (cluster, proxy), events in known.foreign.items() if not proxy}
        known.foreign = unite(known.foreign, fenced)


@instruction("fence.proxy.async")
def _proxy_fence(e: Emitter) -> None:
    space = e.take("global", "shared::cta", "shared::cluster")
    e.perform(_fence_proxies, space != "global", space in (None, "global"))


def _fence_initializations(warp: "Warp", lanes: int) -> None:
    warp.close_event()
    for barrier in warp.cta.mbarriers.values():
        if barrier.init.warp is warp and lanes >> barrier.init_lane & 1:
            barrier.init_fence |= warp.access().event


@instruction("fence.mbarrier_init")
def _mbarrier_init_fence(e: Emitter) -> None:
    e.need_all("release", "cluster")
    e.perform(_fence_initializations)


def _acquire_tensor_maps(warp: "Warp", lanes: int, addresses: Value) -> None:
    acquired = warp.cta.acquired_tensor_maps
    warp.close_event()
    for _, (address,) in agreeing(lanes, addresses):
        warp.launch.memory.find(address, TENSOR_MAP_BYTES)
        acquired[address] = acquired.get(address, 0) | warp.access().event


@instruction("fence.proxy.tensormap::generic.acquire")
def _tensor_map_fence(e: Emitter) -> None:
    e.need(*SCOPES)
    address, size = e.arguments(2)
    if e.literal(size) != TENSOR_MAP_BYTES:
        raise unsupported(f"a tensor-map fence of {size} bytes")
    e.perform(_acquire_tensor_maps, e.address(address, 64))
