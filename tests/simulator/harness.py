"""Moving arrays to and from a simulator, and running small kernels on it."""

import struct
from textwrap import dedent

import numpy as np

from nvfp4_gemm.runtime.device import Buffer, LaunchShape
from nvfp4_gemm.simulator import SimulationError, Simulator

SEEDS = range(4)


def upload(device, array):
    data = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.ascontiguousarray(array)
    buffer = device.allocate(data.nbytes, None)
    device.write(buffer.address, data.reshape(-1).view(np.uint8), None)
    return buffer


def download(device, buffer, dtype):
    return device.read(buffer.address, buffer.nbytes, None).view(dtype)


def module(body, architecture):
    """Wrap statements in an entry point that takes two pointers, `source` and `out`.

    `%t` is the thread's index, `%warp` its warp's, `%rank` the CTA's in its cluster, and `%s` the address of
    dynamic shared memory. `%mine` is `out + 4 * %t`. `%first` holds in thread 0 and `%warp0` in its warp.
    """
    return f""".version 9.0
.target {architecture}
.address_size 64
.extern .shared .align 1024 .b8 storage[];
.visible .entry kernel(.param .u64 source, .param .u64 out)
{{
.reg .pred %p<8>, %first, %warp0;
.reg .b16 %h<8>;
.reg .b32 %r<64>, %t, %warp, %rank, %s;
.reg .b64 %d<16>, %source, %out, %mine;
ld.param.u64 %source, [source];
ld.param.u64 %out, [out];
mov.u32 %t, %tid.x;
shr.u32 %warp, %t, 5;
mov.u32 %rank, {"0" if architecture == "sm_80" else "%cluster_ctarank"};
mov.u32 %s, storage;
mad.wide.u32 %mine, %t, 4, %out;
setp.eq.u32 %first, %t, 0;
setp.eq.u32 %warp0, %warp, 0;
{dedent(body)}
ret;
}}
"""


def wait(address, parity=0, qualifiers=""):
    """Return a loop that waits for an mbarrier's phase."""
    return (
        f"{{ .reg .pred ended; again: mbarrier.try_wait.parity{qualifiers}.shared::cta.b64 "
        f"ended, [{address}], {parity}; @!ended bra again; }}"
    )


def run(body, source=None, *, device=None, threads=32, ctas=1, cluster=1, shared_bytes=4096, out_words=None):
    """Run `module(body)` and return `out`, which starts as zeros. `source` is an array or a buffer."""
    device = device or Simulator("sm_100a")
    if not isinstance(source, Buffer):
        source = upload(device, np.arange(1024, dtype=np.uint32) if source is None else source)
    out = upload(device, np.zeros(out_words or threads, np.uint32))
    kernel = device.load_ptx(module(body, device.facts.architecture), "kernel")
    shape = LaunchShape((ctas, 1, 1), threads, shared_bytes, cluster)
    device.launch(kernel, shape, struct.pack("<QQ", source.address, out.address), None)
    return download(device, out, np.uint32)


def mutated(text, old, new):
    assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times"
    return text.replace(old, new)


def failed_checks(action, architecture="sm_100a", **options):
    """Return the checks that `action(device)` fails over several seeds, with None for a pass."""
    checks = set()
    for seed in SEEDS:
        try:
            action(Simulator(architecture, seed=seed, **options))
            checks.add(None)
        except SimulationError as error:
            checks.add(error.check)
    return checks
