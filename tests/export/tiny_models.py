"""Random models of each family, as transformers makes them."""

import torch
import transformers

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DENSE = SIZES | {"num_hidden_layers": 2}
TOP_2 = {"num_experts_per_tok": 2}
LOCAL = DENSE | TOP_2 | {"num_local_experts": 4}
GROUPED = TOP_2 | {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 16, "head_dim": 16}
FAMILIES = {
    "llama": DENSE | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": DENSE | TOP_2 | {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": LOCAL,
    "deepseek_v3": DENSE | GROUPED | LATENT | {"first_k_dense_replace": 1},
    "gpt_oss": LOCAL | {"head_dim": 16, "intermediate_size": 64},
    "nemotron_h": SIZES
    | GROUPED
    | MAMBA
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "moe_shared_expert_intermediate_size": 48},
    "granitemoe": LOCAL,
    "llama4_text": LOCAL | {"head_dim": 16, "intermediate_size_mlp": 32},
}


def tiny_model(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    return model
