"""Fill cubin/ with every kernel for every architecture, and ptx/ with the Blackwell kernels' PTX.

The tracked files hold only what the compiler produced, so an edit that changes no code leaves them current.
"""

import argparse
import difflib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from nvfp4_gemm.compiler import CompileError, PrebuiltError, Resources, compile_variant
from nvfp4_gemm.compiler.architectures import ARCHITECTURES
from nvfp4_gemm.compiler.building import build_architecture, compiler_name
from nvfp4_gemm.compiler.manifest import write_manifest
from nvfp4_gemm.compiler.nvrtc import compile_to_ptx
from nvfp4_gemm.compiler.prebuilt import existing_records
from nvfp4_gemm.compiler.unit import KERNELS_FOLDER, read_unit
from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.builds import VARIANTS

REPOSITORY = Path(__file__).resolve().parent.parent
TABLE = "cubin/registers.txt"
PTX_PREFIX = "blackwell"
PTX_LEFT_OUT = ("_listed_2", "_listed_4")  # they are the build for eight groups with a shorter table


def regenerate(root: Path, variants: Sequence[Variant], kernels: Path = KERNELS_FOLDER) -> None:
    """Rebuild both folders under `root`, and drop what no variant stands behind any more."""
    cubin = root / "cubin"
    architectures = sorted({architecture for variant in variants for architecture in variant.architectures})
    built = {name: build_architecture(variants, name, cubin, kernels=kernels) for name in architectures}
    records = existing_records(cubin)
    write_manifest(cubin, {name: records[name] for name in architectures})
    used = {v.name: {arch: built[arch][v.name].resources for arch in v.architectures} for v in variants}
    (root / TABLE).write_bytes(table(used).encode())

    wanted = _ptx_files(root, variants)
    (root / "ptx").mkdir(exist_ok=True)
    for path in set((root / "ptx").glob("*.ptx")) - wanted.keys():
        path.unlink()
    for path, variant in wanted.items():
        path.write_bytes(built[variant.architectures[0]][variant.name].ptx.encode())


def table(used: Mapping[str, Mapping[str, Resources]]) -> str:
    """Give each variant a line. The columns are fixed, so that a change to one variant touches no other."""

    def cell(resources: Resources | None) -> str:
        return "-" if resources is None else f"{resources.registers}/{resources.spill_store_bytes}"

    rows = [["registers/spilled bytes", *ARCHITECTURES]]
    rows += [[name, *(cell(used[name].get(arch)) for arch in ARCHITECTURES)] for name in sorted(used)]
    return "".join(f"{name:<32}{''.join(f'{each:>9}' for each in cells)}\n" for name, *cells in rows)


def stale_table(root: Path, variants: Sequence[Variant], kernels: Path = KERNELS_FOLDER) -> list[str]:
    """Say how `regenerate` would change the table. This compiles everything, which takes minutes."""
    used = {
        v.name: {arch: compile_variant(v, arch, kernels=kernels).resources for arch in v.architectures}
        for v in variants
    }
    tracked = (root / TABLE).read_text(encoding="utf-8-sig").splitlines()
    return list(
        difflib.unified_diff(tracked, table(used).splitlines(), TABLE, compiler_name(), n=0, lineterm="")
    )


def stale_ptx(root: Path, variants: Sequence[Variant], kernels: Path = KERNELS_FOLDER) -> list[str]:
    """Say what `regenerate` would change in ptx/."""
    wanted = _ptx_files(root, variants)
    leftovers = sorted(set((root / "ptx").glob("*.ptx")) - wanted.keys())
    problems = [f"ptx/{path.name} belongs to no variant" for path in leftovers]
    for path, variant in wanted.items():
        if not path.exists():
            problems.append(f"ptx/{path.name} is missing")
            continue
        current = compile_to_ptx(read_unit(variant, variant.architectures[0], kernels))
        if path.read_text(encoding="utf-8-sig", errors="replace") != current:
            problems.append(f"ptx/{path.name} is not what {compiler_name()} makes of the sources")
    return problems


def _ptx_files(root: Path, variants: Sequence[Variant]) -> dict[Path, Variant]:
    return {
        root / "ptx" / f"{variant.name}.ptx": variant
        for variant in variants
        if variant.name.startswith(PTX_PREFIX) and not variant.name.endswith(PTX_LEFT_OUT)
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if either is stale")
    args = parser.parse_args(argv)
    try:
        if not args.check:
            regenerate(REPOSITORY, VARIANTS)
            return 0
        problems = stale_ptx(REPOSITORY, VARIANTS) + stale_table(REPOSITORY, VARIANTS)
    except (CompileError, PrebuiltError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if problems:
        print(*problems, "Run `make cubins` and commit the result.", sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
