"""Launches of the kernels around a MoE layer's GEMMs, which are in kernels/moe/."""

from nvfp4_gemm.compiler.variant import Variant
from nvfp4_gemm.kernels.moe import variants as moe
from nvfp4_gemm.planning.launch_plan import CStruct, PlanBuilder
from nvfp4_gemm.planning.problem import SCALE_K, Quantized, Scalar
from nvfp4_gemm.planning.records import ROUTING, Fields, routing_fields, scalar_members, type_code
from nvfp4_gemm.planning.validation import LARGEST_SIZE
from nvfp4_gemm.planning.views import ALIGNMENT, NULL, Address, View, ceil_div, dense_view, round_up
from nvfp4_gemm.runtime.device import DeviceFacts, LaunchShape


def _rows(*names: str) -> dict[str, str]:
    return {f"{name}.{field}": code for name in names for field, code in (("address", "P"), ("stride", "q"))}


SORT = CStruct(
    "Sort",
    8,
    {
        **ROUTING,
        **dict.fromkeys(("cleared", "source_rows"), "P"),
        **dict.fromkeys(("cleared_vecs", "cta_experts", "launches_early"), "I"),
    },
)
PASS = CStruct(
    "Pass",
    8,
    {
        **ROUTING,
        **_rows("source", "destination"),
        **dict.fromkeys(("width", "type", "warp_slots", "looks_ahead"), "I"),
        **_rows("block_scales", "amax"),
        **scalar_members("global_scale"),
    },
)

# Atomics on one line of L2 are serialized, so each expert's amax has a line of its own.
AMAX_BYTES = 128

_HIDDEN_PASSES = (moe.FIND_HIDDEN_AMAX, moe.QUANTIZE_HIDDEN)
_HIDDEN_WARP_ROWS = 4
_WARP = 32
# Every CTA of the sort reads all ids, so another one pays only if it takes over about this many atomics.
_SORT_CTA_PAIRS = 1024
_FEWEST_SORT_THREADS = 256
# Looking ahead invalidates L1. Past this many warps for each SM, it is better to keep the offsets cached.
_LOOKING_AHEAD_WARPS = 64
# Below this many warps for each SM, a token's slots are spread over several warps to fill the GPU.
_SLOT_SHARING_WARPS = 8


class Passes:
    """Adds the launches for dense `[tokens, top_k]` ids, and keeps the scratch that they share."""

    def __init__(self, ids: View, experts: range, facts: DeviceFacts, builder: PlanBuilder) -> None:
        self._tokens, self._top_k = ids.shape
        self._experts = len(experts)
        self._facts = facts
        self._builder = builder
        # A short sort would be over before the next kernel is launched, so it lets that start at once.
        # A longer one does so only once x is final, and the next kernel may then read x while the sort runs.
        self._sort_launches_early = ids.size <= moe.SORT.constant("THREADS")
        self.offsets = dense_view(builder.scratch(4 * (self._experts + 1)), "int32", 4, (self._experts + 1,))
        self._routing = routing_fields(ids, experts)
        self._routing |= {
            "routing.offsets": self.offsets.address,
            "routing.ranks": builder.scratch(4 * ids.size),
        }

    def sort(self, cleared: Address, cleared_bytes: int, source_rows: View | None) -> None:
        """`source_rows` receives each row's token."""
        pairs = self._tokens * self._top_k
        wanted_ctas = min(ceil_div(pairs, _SORT_CTA_PAIRS), self._facts.sm_count)
        cta_experts = min(ceil_div(self._experts, wanted_ctas), _WARP)
        threads = min(max(round_up(pairs, _WARP), _FEWEST_SORT_THREADS), moe.SORT.constant("THREADS"))
        fields = {
            "cleared": cleared,
            "source_rows": NULL if source_rows is None else source_rows.address,
            "cleared_vecs": cleared_bytes // ALIGNMENT,
            "cta_experts": cta_experts,
            "launches_early": self._sort_launches_early,
        }
        shape = self._shape(ceil_div(self._experts, cta_experts), threads)
        self._builder.launch(SORT.pack(self._routing | fields), [(moe.SORT, shape)])

    def gather(self, tokens: View, rows: View, weights: View | None) -> None:
        self._add(moe.GATHER, tokens, weights, _row_fields("destination", rows))

    def find_amax(self, tokens: View, amax: View, weights: View | None) -> None:
        self._add(moe.FIND_AMAX, tokens, weights, _row_fields("amax", amax))

    def find_hidden_amax(self, rows: View, amax: View) -> None:
        self._add(moe.FIND_HIDDEN_AMAX, rows, None, _row_fields("amax", amax))

    def quantize(
        self,
        source: View,
        destination: Quantized | View,
        scales: View,
        amax: View | None,
        weights: View | None,
        is_hidden: bool,
    ) -> None:
        """Write packed codes, or float16 values. With `amax`, it computes `scales` from that."""
        fields: Fields = {
            "global_scale.address": scales.address,
            "global_scale.expert_stride": scales.strides[0],
        }
        if amax is not None:
            fields |= _row_fields("amax", amax)
        if isinstance(destination, Quantized):
            fields |= _row_fields("block_scales", destination.scales)
            destination = destination.data
        variant = moe.QUANTIZE_HIDDEN if is_hidden else moe.QUANTIZE
        self._add(variant, source, weights, fields | _row_fields("destination", destination))

    def sum(self, rows: View, out: View, weights: View | None) -> None:
        self._add(moe.SUM, rows, weights, _row_fields("destination", out))

    def _add(self, variant: Variant, source: View, weights: View | None, fields: Fields) -> None:
        width = source.shape[1]
        warps, warp_slots = self._share_out(variant, ceil_div(width, variant.constant("SPAN_K")))
        if warps > LARGEST_SIZE:
            raise ValueError(
                f"{self._tokens} tokens with {self._top_k} experts each make over 2^31 pieces of "
                f"{variant.constant('SPAN_K')} values. Split the tokens over several calls."
            )
        fields = self._routing | fields | _row_fields("source", source)
        fields |= {"width": width, "type": type_code(source.dtype), "warp_slots": warp_slots}
        fields["looks_ahead"] = self._looks_ahead(variant, warps)
        if weights is not None:
            fields |= {"routing.weights": weights.address, "routing.weight_type": type_code(weights.dtype)}
        threads = variant.constant("THREADS")
        shape = self._shape(ceil_div(warps, threads // _WARP), threads)
        self._builder.launch(PASS.pack(fields), [(variant, shape)])

    def _looks_ahead(self, variant: Variant, warps: int) -> bool:
        has_few_warps = warps <= _LOOKING_AHEAD_WARPS * self._facts.sm_count
        if variant is moe.SUM or variant in _HIDDEN_PASSES:  # These follow a GEMM.
            return has_few_warps and self._top_k > 0
        return not self._sort_launches_early and (has_few_warps or variant is moe.FIND_AMAX)

    def _share_out(self, variant: Variant, row_spans: int) -> tuple[int, int]:
        """Return the number of warps, and how many of a token's slots each one takes."""
        if variant in _HIDDEN_PASSES:
            return row_spans * ceil_div(self._tokens * self._top_k, _HIDDEN_WARP_ROWS), 0
        spans = self._tokens * row_spans
        if variant is moe.SUM:
            return spans, max(self._top_k, 1)
        token_warps = ceil_div(_SLOT_SHARING_WARPS * self._facts.sm_count, spans)
        warp_slots = min(ceil_div(self._top_k, token_warps), _WARP)
        return spans * ceil_div(self._top_k, warp_slots), warp_slots

    def _shape(self, ctas: int, threads: int) -> LaunchShape:
        return LaunchShape((ctas, 1, 1), threads, pdl=self._facts.has_pdl)


def packed_rows(address: Address, shape: tuple[int, ...], global_scales: Scalar) -> Quantized:
    """Lay out NVFP4 `[rows, K]`: codes with aligned rows, and then the scales."""
    rows, k = shape
    data = dense_view(address, "uint8", 1, (rows, k // 2), ALIGNMENT)
    scales = dense_view(address.plus(rows * data.strides[0]), "uint8", 1, (rows, k // SCALE_K))
    return Quantized(shape, "rows", data, scales, global_scales)


def packed_bytes(rows: int, k: int) -> int:
    return rows * (round_up(k // 2, ALIGNMENT) + k // SCALE_K)


def _row_fields(name: str, rows: View) -> Fields:
    return {f"{name}.address": rows.address, f"{name}.stride": rows.strides[0]}
