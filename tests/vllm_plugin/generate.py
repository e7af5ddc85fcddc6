"""Generates with `vllm.LLM`, and stores the tokens and their log-probabilities.

python -m vllm_plugin.generate CHECKPOINT MODE PROMPTS RESULTS
"""

import collections
import json
import sys
from pathlib import Path

import torch
from vllm_plugin import stand_ins

NEW_TOKENS = 8
MODES = {
    "eager": {"mode": 0, "cudagraph_mode": "NONE"},
    "graphs": {"mode": 0, "cudagraph_mode": "FULL"},
    "compiled": {},
}
# Everything but our layers runs on torch or Triton.
WITHOUT_COMPILED_KERNELS = {"custom_ops": ["none"], "pass_config": {"fuse_act_quant": False}}
NATIVE_OPS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")


def main(checkpoint, mode, prompts, results):
    stand_ins.install()
    import vllm
    from vllm.compilation.counter import compilation_counter
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # This would compile the kernels of every sampling option, and we use none.
    GPUModelRunner._dummy_sampler_run = lambda runner, hidden_states: None
    # Given the class, vLLM does not import it in a new process, which would lack the stand-ins.
    vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    llm = vllm.LLM(
        checkpoint,
        skip_tokenizer_init=True,
        enforce_eager=mode == "eager",
        compilation_config=MODES[mode] | WITHOUT_COMPILED_KERNELS | {"cudagraph_capture_sizes": [4, 32]},
        kernel_config={
            "ir_op_priority": {name: ["native"] for name in NATIVE_OPS},
            "enable_jit_warmup": False,
            "enable_cutedsl_warmup": False,
        },
        attention_backend="TRITON_ATTN",
        max_model_len=64,
        max_num_seqs=4,
        max_num_batched_tokens=64,
        max_logprobs=-1,
        kv_cache_memory_bytes=1 << 22,
        gpu_memory_utilization=0.02,
    )

    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=-1, detokenize=False)
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in json.loads(prompts)], sampling)
    outputs = [request.outputs[0] for request in requests]
    (modules,) = llm.apply_model(lambda model: [type(module) for module in model.modules()])
    found = {
        "tokens": [list(output.token_ids) for output in outputs],
        "log_probabilities": [
            [[step[token].logprob for token in range(len(step))] for step in output.logprobs]
            for output in outputs
        ],
        "our_modules": collections.Counter(
            kind.__name__ for kind in modules if "nvfp4_gemm" in kind.__module__
        ),
        "compilations": compilation_counter.num_backend_compilations,
        "replays": len(replays),
    }
    Path(results).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
