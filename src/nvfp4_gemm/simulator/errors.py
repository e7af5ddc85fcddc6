"""The simulator's checks, by name, and the error that they raise."""

# After one of these there is no sensible way to go on.
FATAL_CHECKS = {
    "unsupported": "an instruction, modifier, operand or mode that the simulator does not model",
    "launch": "a launch that the driver would refuse",
    "tensor-map": "a tensor map that the driver would refuse, or bytes that are not a tensor map",
    "deadlock": "no thread can make progress",
    "trap": "the kernel executed `trap`",
    "out-of-bounds": "an access outside an allocation, shared memory, local memory or the cluster",
    "misaligned": "an address or size that is not the required multiple",
    "divergence": "lanes or warps that must act together do not",
    "invalid-operand": "a descriptor field, count or mask outside its legal values",
    "mbarrier": "an mbarrier that is uninitialized, overwritten, over-arrived or in the wrong CTA",
    "tensor-memory": "tensor memory that is not allocated, or a broken allocation rule",
}

# Hardware often forgives these, so other people's kernels can be run with them waived.
WAIVABLE_CHECKS = {
    "shared-race": "conflicting accesses to shared memory with nothing to order them",
    "global-race": "an access to global memory that is not ordered after another warp's write",
    "tensor-race": "conflicting accesses to tensor memory with nothing to order them",
    "proxy-fence": "an asynchronous access after an ordinary one, with no `fence.proxy.async` between",
    "tensormap-fence": "a tensor map in global memory that the CTA has not acquired",
    "tcgen05-fence-before": "tensor memory handed over with no `tcgen05.fence::before_thread_sync`",
    "tcgen05-fence-after": "tensor memory taken over with no `tcgen05.fence::after_thread_sync`",
    "mma-then-copy": "`tcgen05.cp` overwrites columns that the same thread's earlier MMA may still use",
    "tensor-memory-base": "an address that assumes that allocations start at column 0",
    "tensor-memory-lane": "a warp names tensor-memory lanes outside its own quarter",
    "tensor-memory-leak": "a CTA exits without freeing its tensor memory",
    "mbarrier-init-fence": "an mbarrier is used remotely or asynchronously with no fence after its init",
    "mbarrier-parity": "a parity other than 0 or 1",
    "mbarrier-phase": "an arrival in a new phase before any wait has seen the last one end",
    "cluster-address": "an address in another CTA that did not come from `mapa`",
    "swizzle-alignment": "a swizzled tile that does not start where its pattern repeats",
    "peer-not-started": "an access to a CTA that is not known to have started",
    "early-exit": "a CTA exits while a peer or an asynchronous operation may still use its memory",
    "grid-dependency": "an early launch touches an earlier one's data before `griddepcontrol.wait`",
    "wgmma-fence": "`wgmma` uses registers written since the last `wgmma.fence`",
    "wgmma-registers": "registers are touched while a `wgmma` may still use them",
}


class SimulationError(RuntimeError):
    """A kernel broke a rule of the GPU. The location is `None` where it does not apply."""

    def __init__(self, check: str, problem: str) -> None:
        super().__init__(check, problem)
        self.check = check
        self.problem = problem
        self.line: int | None = None
        self.text: str | None = None
        self.cta: tuple[int, int, int] | None = None
        self.warp: int | None = None

    def __str__(self) -> str:
        lines = [f"[{self.check}] {self.problem}"]
        if self.line is not None:
            lines.append(f"  at PTX line {self.line}: {self.text}")
        if self.cta is not None:
            lines.append(f"  in CTA {self.cta}, warp {self.warp}")
        return "\n".join(lines)


def unsupported(what: str) -> SimulationError:
    return SimulationError("unsupported", f"the simulator does not model {what}")
