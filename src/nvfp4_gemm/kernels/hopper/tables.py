"""What the builds of `hopper` share in their tables of groups."""

from nvfp4_gemm.formats import blocked_size
from nvfp4_gemm.kernels.layout.operands import (
    half_activation_fields,
    packed_activation_fields,
    prepared_weight_fields,
)
from nvfp4_gemm.kernels.layout.staging import Stager, swizzled_rows_map
from nvfp4_gemm.planning.launch_plan import Packed, PlanBuilder
from nvfp4_gemm.planning.problem import ATOM_ROWS, Form, Group, Problem, Quantized
from nvfp4_gemm.planning.records import GROUP, Fields, group_fields, problem_fields
from nvfp4_gemm.runtime.device import DeviceFacts


def weight_fields(group: Group, stager: Stager, table: Packed, shared_fields: Fields) -> Fields:
    """Return a group's own fields. Raw weights add a tensor map to the table."""
    b = group.b
    if b.layout == "repacked":
        return prepared_weight_fields(b, shared_fields)
    data = stager.for_tma(f"b{group.label}.data", b.data)
    shared_fields["expert_strides.weight_scales"] = blocked_size(group.n, group.k)
    return {
        "weight_map": table.append_map(data.slot, swizzled_rows_map(data, ATOM_ROWS)),
        "weight_scales": stager.blocked_scales(f"b{group.label}.scales", b),
    }


def direct_table(problem: Problem, builder: PlanBuilder) -> tuple[Fields, Packed]:
    """Return the shared fields and the table of a build that reads activations without a tensor map."""
    stager, table = Stager(builder), Packed()
    fields = problem_fields(problem)
    records = []
    for group in problem.groups:
        record = group_fields(group)
        if group.k:
            record |= weight_fields(group, stager, table, fields)
            if isinstance(group.a, Quantized):
                record |= packed_activation_fields(f"a{group.label}", group.a, stager, fields)[0]
            else:
                record |= half_activation_fields(f"a{group.label}", group.a, stager, fields)
        records.append(record)
    stager.flush()
    append_groups(table, records, fields)
    return fields, table


def append_groups(table: Packed, records: list[Fields], shared_fields: Fields) -> None:
    """The groups follow all of the tensor maps."""
    shared_fields["map_count"] = len(table.maps)
    for record in records:
        table.append(GROUP.pack(record))


def prefetchable_bytes(problem: Problem) -> int:
    """Return the activations' size, or zero unless prefetch_activations.cuh can and should read them."""
    # With counts much is padding, settled activations were just written, and gathered ones have fewer rows.
    if problem.form == Form.COUNTS or problem.is_settled or problem.source_rows is not None:
        return 0
    activations = [group.a for group in problem.groups]
    parts = [part for a in activations for part in ((a.data, a.scales) if isinstance(a, Quantized) else (a,))]
    return sum(part.size * part.item_bytes for part in parts) if all(part.is_dense for part in parts) else 0


def count_prefetch_ctas(nbytes: int, ctas: int, facts: DeviceFacts) -> int:
    """Return how many of these CTAs prefetch. Many bytes would hold up the first weights."""
    return 1 << min(ctas, facts.sm_count).bit_length() - 1 if 0 < nbytes <= facts.l2_bytes // 8 else 0
