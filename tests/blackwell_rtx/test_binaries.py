"""What ptxas makes of the `blackwell_rtx` kernel."""

import re

import pytest
from blackwell.test_binaries import needs_nvdisasm, tool

from nvfp4_gemm import compiler
from nvfp4_gemm.kernels.blackwell_rtx.variants import BLACKWELL_RTX


@pytest.mark.slow
@needs_nvdisasm
@pytest.mark.parametrize("architecture", ["sm_120", "sm_121"])
@pytest.mark.parametrize("variant", BLACKWELL_RTX.values(), ids=lambda variant: variant.name)
def test_the_machine_code_has_the_fp4_mma_and_no_spills(variant, architecture):
    binary = compiler.load_binary(variant, architecture)
    resources = binary.resources
    assert (resources.spill_store_bytes, resources.spill_load_bytes, resources.stack_frame_bytes) == (0, 0, 0)
    assert resources.faults == ()
    assert variant.shared_bytes + resources.static_shared_bytes <= 101_376
    # ptxas may hoist a load through the read-only cache above the PDL wait, which the simulator would miss.
    assert "ld.global.nc" not in binary.ptx

    code = tool.disassemble(binary.cubin)
    assert set(re.findall(r"\b\w*MMA\.\S+", code)) == {"OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"}
    for instruction in ("UTMALDG.3D", "UBLKCP", "USETMAXREG", "LDSM", "STSM"):
        assert instruction in code
    assert not re.search(r"\b(LDL|STL|CALL\.ABS)\b", code)
