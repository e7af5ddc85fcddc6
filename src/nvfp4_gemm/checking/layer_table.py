"""The cases of the MoE layer. Most are narrow, because that is where the reference's bound is tight."""

from dataclasses import replace

from nvfp4_gemm.checking.layer_case import Known, LayerCase
from nvfp4_gemm.moe import Activation

_LIMIT_10 = Activation("silu", limit=10)
_LIMIT_7 = Activation("silu", limit=7, alpha=1.702, up_offset=1)
_RELU2 = Activation("relu2")
_LIMIT_AFTER = Activation("silu", limit=4, limit_after=True)
_SITU = Activation("silu", gate_softcap=4, up_softcap=25)

# Both CTAs of a pair, a tail of K, both kinds of activation, the router's weight on either side, and no sort.
LAYER_PROOFS = (
    LayerCase(
        "layer: limits and biases",
        tokens=19,
        expert_width=144,
        activation=Activation("silu", limit=3, alpha=1.702, up_offset=1),
        has_biases=True,
    ),
    LayerCase("layer: no gate, weight on input", activation=_RELU2, has_gate=False, weight_on_input=True),
    LayerCase("layer: a few pairs", tokens=3, top_k=3, has_biases=True),
)
# A whole GPU keeps its tiles narrow for those. This one takes too long to simulate.
GPU_LAYER_PROOF = LayerCase("layer: wide tiles", tokens=270, experts=2, hidden_size=64, expert_width=4864)


def layer_cases() -> list[LayerCase]:
    """Return the cases that are small enough to simulate."""
    return [
        *(replace(case, is_quick=True) for case in LAYER_PROOFS),
        *_named(_functions() + _shapes() + _routings() + _known()),
    ]


def large_layer_cases() -> list[LayerCase]:
    """Return the cases that take a GPU."""
    ungated = LayerCase("", 1, 1, 2, 2688, 1856, _RELU2, has_gate=False, ids=((1,),), weight=1.0)
    cases = [
        replace(ungated, name="H of 2,688 and I of 1,856", known=Known(None, 10.5, 110.25)),
        LayerCase("8,192 tokens, top 8", 8192, 8, 128, hidden_size=32, expert_width=16),
        LayerCase("100 runs", 64, 8, 16, hidden_size=272, expert_width=96, runs=100),
        LayerCase("512 experts, top 22", 40, 22, 512, hidden_size=64, expert_width=32, scoring="sigmoid"),
        LayerCase("Qwen3-30B's widths", 70, 2, 3, hidden_size=2048, expert_width=768, runs=2),
    ]
    return [GPU_LAYER_PROOF, *_named(cases)]


def _named(cases: list[LayerCase]) -> list[LayerCase]:
    return [replace(case, name=f"layer: {case.name}") for case in cases]


def _functions() -> list[LayerCase]:
    return [
        *(
            LayerCase(
                f"{function}, {'gated' if has_gate else 'no gate'}",
                activation=Activation(function),
                has_gate=has_gate,
                has_biases=not has_gate,
            )
            for function in ("silu", "gelu", "gelu_tanh", "relu2")
            for has_gate in (True, False)
        ),
        LayerCase("a limit that most values pass", activation=Activation("gelu_tanh", limit=0.5)),
        *(
            LayerCase(
                f"{function}, limited after", activation=Activation(function, limit=0.5, limit_after=True)
            )
            for function in ("silu", "gelu", "gelu_tanh", "relu2")
        ),
        LayerCase("gelu, a limit and an offset", activation=Activation("gelu", limit=1, up_offset=1)),
        LayerCase(
            "both softcaps", 50, 2, 2, activation=Activation(gate_softcap=1, up_softcap=2), has_biases=True
        ),
        LayerCase("a softcap on the gate", activation=Activation(gate_softcap=0.5, alpha=1.702)),
        LayerCase("a softcap on up", activation=Activation(up_softcap=3, up_offset=1)),
        LayerCase("weight on input, with biases", weight_on_input=True, has_biases=True),
    ]


def _shapes() -> list[LayerCase]:
    return [
        *(
            LayerCase(f"H of {hidden} and I of {width}", 5, 2, 2, hidden, width, has_biases=True)
            for hidden, width in ((16, 16), (272, 32), (144, 96), (48, 352), (1040, 16), (16, 1040))
        ),
        LayerCase("no gate and I of 16", expert_width=16, has_gate=False),
        LayerCase("special rows", 19, activation=_LIMIT_7, has_biases=True, has_special_rows=True),
        LayerCase("no tokens", tokens=0),
        LayerCase("one token", tokens=1, ids=((2, 0),), runs=2),
        LayerCase("one token, top 22", 1, 22, 24, 32, 16, first_expert=2, id_type="int64"),
        LayerCase("over 256 rows to an expert", 270, 1, 2, 32, 16, ids=((1,),) * 267 + ((0,),) * 3),
        LayerCase("16-bit weights and 64-bit ids", id_type="int64", weight_type="bfloat16"),
        LayerCase("misaligned arrays", layout="misaligned", weight_type="float16"),
        LayerCase("transposed arrays", layout="transposed"),
    ]


def _routings() -> list[LayerCase]:
    return [
        LayerCase("ids of -1", 3, 2, 36, 32, 16, ids=((0, -1), (-1, -1), (35, 3)), has_biases=True),
        LayerCase("only ids of -1", 2, ids=((-1, -1),) * 2, has_biases=True),
        LayerCase("experts held elsewhere", 20, 3, first_expert=2, has_biases=True),
        *(
            LayerCase(f"routed by {scoring}", 5, 3, 5, 32, 16, scoring=scoring)
            for scoring in ("softmax", "sigmoid")
        ),
        LayerCase("routed with a bias and groups", 5, 3, 12, 32, 16, scoring="sigmoid", groups=4),
    ]


def _known() -> list[LayerCase]:
    one = LayerCase("", 1, 1, 1, 128, 128, ids=((0,),), weight=1.0, known=Known(1, 4, 2.92423))
    summed = replace(one, hidden_size=16, activation=_RELU2, has_gate=False, known=Known(None, 1, 1, True))
    return [
        replace(one, name="gate and up keep their global scales"),
        *(
            replace(one, name=f"gate and up pair up at I of {width}", hidden_size=hidden, expert_width=width)
            for hidden, width in ((128, 32), (128, 96), (352, 352))
        ),
        replace(one, name="one expert four times", top_k=4, ids=((0,) * 4,), weight=0.25),
        replace(one, name="half on the input", weight_on_input=True, weight=0.5, known=Known(4, 4, 3.52319)),
        replace(one, name="a limit of 10", activation=_LIMIT_10, known=Known(20, 20, 99.9955)),
        replace(one, name="a limit of 7 and an offset", activation=_LIMIT_7, known=Known(20, 20, 55.9996)),
        replace(one, name="a limit of 4 after SiLU", activation=_LIMIT_AFTER, known=Known(6, 6, 16)),
        replace(one, name="SiTU", activation=_SITU, known=Known(6, 6, 21.2631)),
        *(replace(summed, name=f"{width} ones add up", expert_width=width) for width in (464, 928)),
    ]
