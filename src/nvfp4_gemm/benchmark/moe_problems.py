"""The layers that `--moe` times: their weights, their routing, and the check of their results."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nvfp4_gemm import reference
from nvfp4_gemm.benchmark.problems import Pattern, WrongResultError, activation_pattern, spread
from nvfp4_gemm.checking.models import Model
from nvfp4_gemm.runtime.arrays import numpy_dtype
from nvfp4_gemm.tensor import NVFP4Tensor

CHECKED_EXPERTS = 2
CHECKED_TOKENS = 16
# At these sizes the reference's worst-case bound is wide, so each token's error is limited as a whole too.
# In FP8, short sums make a few of h's values round the other way.
TOKEN_TOLERANCES = {"exact": 0.02, "fp8": 0.04}

_MOST_SCALING_TOKENS = 512
_PATTERN_RMS = 2.85
_GIVEN_SCALES = {"input_scale": 12 / 2688, "hidden_scale": 32 / 2688}


class Mode(NamedTuple):
    activations: str
    computes_scales: bool
    precision: str = "exact"

    @property
    def name(self) -> str:
        if self.activations != "nvfp4":
            return f"{'FP8' if self.precision == 'fp8' else 'W4A16'}, {self.activations}"
        return f"W4A4, {'computed' if self.computes_scales else 'given'} scales"

    @property
    def dtype(self) -> str:
        return "float16" if self.activations == "nvfp4" else self.activations

    @property
    def keywords(self) -> dict[str, Any]:
        if self.activations != "nvfp4":
            return {"precision": self.precision}
        return {"quantize_activations": True} | ({} if self.computes_scales else _GIVEN_SCALES)


class Projection(NamedTuple):
    pattern: Pattern
    rows: int
    k: int
    global_scale: float

    def on_gpu(self, experts: int) -> NVFP4Tensor:
        packed = self.pattern.packed(experts, self.rows, self.k)
        return NVFP4Tensor(*packed, self.global_scale, scale_layout="rows")

    def on_host(self, experts: NDArray[np.intp]) -> NVFP4Tensor:
        rows = experts[:, None] * self.rows + np.arange(self.rows)
        return NVFP4Tensor(*self.pattern.packed_rows(rows, self.k), self.global_scale, scale_layout="rows")


@functools.cache
def projections(model: Model) -> tuple[Projection, Projection, Projection]:
    """Gate, up and down. Their global scales bring each one's results to about 1."""
    hidden, width = model.hidden_size, model.expert_width
    first_scale = 1 / (_PATTERN_RMS**2 * hidden**0.5)
    return (
        Projection(Pattern(seed=3), width, hidden, first_scale),
        Projection(Pattern(seed=4), width, hidden, 1.5 * first_scale),
        Projection(Pattern(seed=5), hidden, width, 1 / (_PATTERN_RMS * width**0.5)),
    )


def random_routing(model: Model, tokens: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    random = np.random.default_rng(tokens)
    ids = random.random((tokens, model.experts)).argsort(axis=1)[:, : model.top_k]
    return ids.astype(np.int32), random.dirichlet([4] * model.top_k, tokens).astype(np.float32)


def checked_routing(
    mode: Mode, ids: NDArray[np.int32], weights: NDArray[np.float32]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Zero all but a few experts' weights, because the reference takes seconds for each expert.

    For computed scales it must take all of those experts' tokens, so later tokens do without them.
    """
    is_checked = np.isin(ids, ids[0, :CHECKED_EXPERTS])
    is_dropped = is_checked & mode.computes_scales
    is_dropped[:_MOST_SCALING_TOKENS] = False
    return np.where(is_dropped, np.int32(-1), ids), np.where(is_checked & ~is_dropped, weights, np.float32(0))


class ExpectedLayer:
    """The reference's result for some tokens of a `checked_routing`."""

    def __init__(
        self, model: Model, mode: Mode, ids: NDArray[np.int32], weights: NDArray[np.float32]
    ) -> None:
        self.routing, self._tolerance = (ids, weights), TOKEN_TOLERANCES[mode.precision]
        self._is_weighted = weights.any(axis=1)
        tokens = np.flatnonzero(self._is_weighted)
        if not mode.computes_scales:  # which depend on all of an expert's tokens
            tokens = tokens[spread(len(tokens), CHECKED_TOKENS)]
        experts = np.unique(ids[weights != 0])
        self._tokens = tokens
        self._truth, self._bound = reference.moe(
            activation_pattern().rows(tokens, model.hidden_size).astype(numpy_dtype(mode.dtype)),
            np.where(weights != 0, np.searchsorted(experts, ids), -1)[tokens],
            weights[tokens],
            *(projection.on_host(experts.astype(np.intp)) for projection in projections(model)),
            **mode.keywords,
        )

    def check(self, result: NDArray[Any], is_ours: bool) -> None:
        """A peer also rounds gate and up, which the bound does not allow for. So only its norm is limited."""
        if not np.isfinite(result).all() or result[~self._is_weighted].any():
            raise WrongResultError("A result is not finite, or is not 0 where all of a token's weights are.")
        found, truth = result[self._tokens], self._truth
        errors = np.linalg.norm(found.astype(np.float64) - truth, axis=1) / np.linalg.norm(truth, axis=1)
        outside = np.count_nonzero(~reference.within_bound(found, truth, self._bound))
        if (outside and is_ours) or errors.max() > self._tolerance:
            raise WrongResultError(
                f"{outside} of {truth.size} sampled elements are outside the reference's bound, and token "
                f"{self._tokens[errors.argmax()]} is off by {errors.max():.1%}."
            )
