"""Checks and unpacks what DotProductAttention is given, and puts its result in the same order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.attention.masks import FORMATS
from distfp8.functional.attention_call import AttentionCall
from distfp8.kernels.attention.padding import Packing
from distfp8.module.arguments import check_choice, check_sizes, divide, refuse_unimplemented

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Transformer Engine's other arguments of `forward`, each with the only value that is accepted.
_UNIMPLEMENTED = {
    "fp8_output": False,
    "thd_attention_policy_dispatch": "auto",
    **dict.fromkeys(("inference_params", "thd_attention_policies")),
    **dict.fromkeys(("score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors")),
}


class Prepared(NamedTuple):
    """A call, and how the caller's tokens were moved to make it."""

    call: AttentionCall
    qkv_format: str
    packed: bool = False  # into a batch of one
    packings: tuple[Packing, Packing] | None = None  # of the queries and of the keys; None packs entry after entry

    def restored(self, out: Tensor, shape: Sequence[int]) -> Tensor:
        """With the heads merged, in the `shape` of the caller's tokens."""
        out = out.flatten(-2)
        if self.packed and self.packings is None and self.qkv_format == "sbhd":
            return out.view(shape[1], shape[0], out.shape[-1]).transpose(0, 1).contiguous()
        return (out if self.packings is None else self.packings[0].unpack(out.squeeze(0))).view(*shape, out.shape[-1])


def refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNIMPLEMENTED:
            raise TypeError(f"DotProductAttention.forward() got an unexpected keyword argument {name!r}")
        refuse_unimplemented(**{name: (value, _UNIMPLEMENTED[name])})


def local_heads(heads: int, groups: int, tp_size: int) -> tuple[int, int]:
    check_sizes(num_attention_heads=heads, num_gqa_groups=groups)
    if heads % groups:
        raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}.")
    return divide("num_attention_heads", heads, tp_size), divide("num_gqa_groups", groups, tp_size)


def channels_of(kv_channels: int | Sequence[int]) -> tuple[int, int]:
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


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in _DTYPES[:3]:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_tensors(q: Tensor, k: Tensor, v: Tensor, qkv_format: str, sizes: tuple[int, int, int, int]) -> None:
    """`sizes` are the query heads, the KV heads, and the channels of K and of V."""
    check_choice("qkv_format", qkv_format, FORMATS)
    for name, tensor, heads, channels in (
        ("query_layer", q, sizes[0], sizes[2]),
        ("key_layer", k, sizes[1], sizes[2]),
        ("value_layer", v, sizes[1], sizes[3]),
    ):
        if tensor.dim() != len(qkv_format) or tensor.shape[-2:] != (heads, channels):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but this layer expects "
                f"[{', '.join(qkv_format[:-2])}, {heads}, {channels}] with qkv_format={qkv_format!r}."
            )
        if tensor.dtype != q.dtype or tensor.device != q.device or tensor.dtype not in _DTYPES:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}. Give query_layer ({q.dtype} on {q.device}), "
                "key_layer and value_layer one device and one floating-point dtype of 16 bits or more."
            )
    batch = qkv_format.find("b")
    if k.shape[:-2] != v.shape[:-2] or (batch >= 0 and q.shape[batch] != k.shape[batch]):
        raise ValueError(
            f"query_layer {list(q.shape)}, key_layer {list(k.shape)} and value_layer {list(v.shape)} must have one "
            f"batch size, and as many keys as values, with qkv_format={qkv_format!r}."
        )
