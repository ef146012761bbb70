"""Small random mixtures of experts."""

import copy

from tests.huggingface.prepared import plain

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "head_dim": ...}
MIXTURES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_moe": ROUTED | {"num_experts": 8, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "deepseek_v3": ROUTED | LATENT | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


def mixture(kind, device="cpu", **changes):
    """With transformers' loop over the experts. Its routers choose clearly, and its experts' biases are not zeros."""
    model = plain(kind, device, **MIXTURES[kind] | changes)
    model.set_experts_implementation("eager")
    for name, each in model.named_parameters():
        if name.endswith("proj_bias"):
            each.data.normal_(0, 0.2)
    return model


def mixtures(kind, device="cpu", **changes):
    return (model := mixture(kind, device, **changes)), copy.deepcopy(model)


def experts_in(model):
    return [each for name, each in model.named_modules() if name.endswith(".experts")]
