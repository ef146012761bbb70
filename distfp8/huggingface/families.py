"""The decoder blocks that run fused, each as the names of its parts."""

import re
from typing import Any, NamedTuple

from torch import nn

from distfp8.kernels.activation import NAMES

_ACTIVATIONS = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu", "NewGELUActivation": "geglu"}


class Family(NamedTuple):
    """x += after[0](attention(input_layernorm(x))), then x += after[1](mlp(mlp_norm(x))). By default, a Llama's."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    mlp_norm: str = "post_attention_layernorm"
    after: tuple[str, ...] = ()  # two norms or dropouts, or none
    qk_norm: bool = False
    zero_centered: bool = False
    caps: bool = False  # attention's logits, by `attn_logit_softcapping`
    sinks: bool = False
    mixture: str | None = None  # the class of an `mlp` that is a mixture of experts, which keeps its own forward
    scored: bool = False  # that also returns its router's scores

    def activation_of(self, block: Any) -> int | None:
        if self.mixture:
            return None
        name = _ACTIVATIONS.get(type(getattr(block.mlp, self.activation)).__name__)
        return None if name is None else NAMES[name]


_GEMMA = Family(
    mlp_norm="pre_feedforward_layernorm",
    after=("post_attention_layernorm", "post_feedforward_layernorm"),
    zero_centered=True,
)
FAMILIES = {
    "Llama": Family(),
    "Mistral": Family(),
    "Qwen2": Family(),
    "Qwen3": Family(qk_norm=True),
    "Gemma2": _GEMMA._replace(caps=True),
    "Gemma3": _GEMMA._replace(qk_norm=True),
    "Phi3": Family(
        ("qkv_proj",), ("gate_up_proj",), "activation_fn", after=("resid_attn_dropout", "resid_mlp_dropout")
    ),
    "Mixtral": Family(mixture="SparseMoeBlock"),
    "Qwen2Moe": Family(mixture="SparseMoeBlock"),
    "Qwen3Moe": Family(qk_norm=True, mixture="SparseMoeBlock"),
    "GptOss": Family(sinks=True, mixture="MLP", scored=True),
}


def family_of(block: nn.Module) -> Family | None:
    """None unless the block and its parts are transformers' own classes, with their own forwards."""
    name = type(block).__name__.removesuffix("DecoderLayer")
    if (family := FAMILIES.get(name)) is None:
        return None
    if family.mixture and type(getattr(block, "mlp", None)).__name__ != name + family.mixture:
        family = family._replace(mixture=None)  # a dense block among the others
    norms = ["input_layernorm", family.mlp_norm, *(each for each in family.after if each.endswith("norm"))]
    norms += ["self_attn.q_norm", "self_attn.k_norm"] * family.qk_norm
    kinds = {"": "DecoderLayer", "self_attn": "Attention", "mlp": family.mixture or "MLP"}
    kinds, package = kinds | dict.fromkeys(norms, "RMSNorm"), re.sub(r"\B(?=[A-Z])", "_", name).lower()
    source, parts = f"transformers.models.{package}.modeling_{package}", dict(block.named_modules())
    found = [(type(parts.get(path)).__module__, type(parts.get(path)).__name__) for path in kinds]
    if found != [(source, name + kind) for kind in kinds.values()]:
        return None
    replaced = any("forward" in vars(each) for each in parts.values())
    return None if replaced or (not family.mixture and family.activation_of(block) is None) else family
