"""Checks and unpacks what DotProductAttention is given: its sizes, keywords and mask type."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distfp8.context_parallel.layout import SequenceLayout
from distfp8.functional.attention_arguments import check_window
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.module.arguments import divide, refuse_unimplemented

AttentionMask = Tensor | Sequence[Tensor] | None

_MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
_SPELLINGS = {
    "causal,padding": "padding_causal",
    "padding,causal": "padding_causal",
    "causal_padding": "padding_causal",
}

# Transformer Engine's other arguments of `forward`, each with the only value that is accepted.
_UNIMPLEMENTED = {
    "fp8_output": False,
    "thd_attention_policy_dispatch": "auto",
    **dict.fromkeys(("inference_params", "thd_attention_policies")),
    **dict.fromkeys(("score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors")),
}
_WITHOUT_EFFECT = ("checkpoint_core_attention", "fast_zero_fill", "pad_between_seqs", "num_splits")


class MaskType(NamedTuple):
    name: str
    padding: bool
    left: int
    right: int
    bottom_right: bool

    @staticmethod
    def of(attn_mask_type: str, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> "MaskType":
        """A causal type limits the window's right side to 0, and one that names the bottom right keeps it."""
        name = _SPELLINGS.get(attn_mask_type, attn_mask_type)
        check_choice("attn_mask_type", name, _MASK_TYPES)
        left, right = (-1, -1) if window_size is None else check_window("window_size", window_size)
        if "causal" in name:
            return MaskType(name, "padding" in name, left, 0, "bottom_right" in name or bool(bottom_right_diagonal))
        right = -1 if left == -1 and right == 0 else right
        return MaskType(name, "padding" in name, left, right, bottom_right_diagonal is None or bottom_right_diagonal)

    def padded(self) -> "MaskType":
        return MaskType(self.name, True, self.left, self.right, self.bottom_right)


class Keywords(NamedTuple):
    """Those of `forward`. Where the layer has one too, None stands for the layer's."""

    qkv_format: str | None = None
    attn_mask_type: str | None = None
    window_size: Sequence[int] | None = None
    bottom_right_diagonal: bool | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    layout: SequenceLayout | None = None
    core_attention_bias_type: str = "no_bias"
    core_attention_bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    softcap: float | None = None
    bf16_backward: bool = False


_KEYWORDS = Keywords._fields


def read_keywords(given: dict[str, Any]) -> Keywords:
    for name, value in given.items():
        if name in _UNIMPLEMENTED:
            refuse_unimplemented(**{name: (value, _UNIMPLEMENTED[name])})
        elif name not in _KEYWORDS and name not in _WITHOUT_EFFECT:
            raise TypeError(f"DotProductAttention.forward() got an unexpected keyword argument {name!r}")
    return Keywords(**{name: value for name, value in given.items() if name in _KEYWORDS})


def local_heads(heads: int, groups: int, tp_size: int) -> tuple[int, int]:
    check_sizes(num_attention_heads=heads, num_gqa_groups=groups)
    if heads % groups:
        raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}.")
    return divide("num_attention_heads", heads, tp_size), divide("num_gqa_groups", groups, tp_size)


def head_dims_of(kv_channels: int | Sequence[int]) -> tuple[int, int]:
    sizes = list(kv_channels) if isinstance(kv_channels, Sequence) else [kv_channels] * 2
    if len(sizes) != 2:
        raise ValueError(f"kv_channels={kv_channels!r} must be one size, or the pair of K's and V's.")
    for size in sizes:
        check_sizes(kv_channels=size)
    return sizes[0], sizes[1]


def unpacked(apart: list[Tensor | None], qkv: Tensor | None, kv: Tensor | None, dim: int) -> list[Tensor]:
    """q, k and v, where some are stacked along `dim`."""
    name, stacked, count = ("qkv_layer", qkv, 3) if kv is None else ("kv_layer", kv, 2)
    given = [tensor for tensor in apart[: 3 - count] if tensor is not None]
    twice = any([tensor is not None for tensor in apart[3 - count :]]) or (qkv is not None and kv is not None)
    if stacked is None or twice or len(given) + count != 3:
        raise ValueError("Pass query_layer, key_layer and value_layer; or query_layer and kv_layer; or qkv_layer.")
    check_choice("qkv_interleave_dim", dim, (-3, -2))
    if stacked.dim() < 4 or stacked.shape[dim] != count:
        raise ValueError(f"{name} has shape {list(stacked.shape)}, but needs {count} at qkv_interleave_dim={dim}.")
    return [*given, *stacked.unbind(dim)]
