"""What a call of attention may be given, and its checks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.functional.inputs import check_choice, described
from distfp8.functional.token_formats import FORMATS, fits

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Extent = tuple[int, int, int, int]  # of scores: the entries or packed sequences, the heads, the queries and the keys


class Mask(NamedTuple):
    """Which keys each query sees. By default it sees all."""

    causal: bool = False
    window: tuple[int, int] = (-1, -1)  # position p sees from p - left to p + right, both included. -1 is no limit
    bottom_right: bool = False  # the last query and the last key share a position; otherwise the first ones do
    cu_seqlens_q: Tensor | None = None  # for "thd", the offsets of its sequences, from 0. Later tokens are padding
    cu_seqlens_kv: Tensor | None = None  # if the keys' differ
    max_seqlen_q: int | None = None  # without it, the host waits for a GPU to find the longest
    max_seqlen_kv: int | None = None
    matrix: Tensor | None = None  # bool, True where hidden. It broadcasts to [batch, heads, queries, keys]


class ScoreMod(NamedTuple):
    """A logit is `cap(scale * q·k) + bias - slope * distance`, where `cap(x) = softcap * tanh(x / softcap)`."""

    bias: Tensor | None = None  # broadcasts to [batch or sequences, heads, queries, keys], and gets a gradient
    softcap: float = 0.0  # 0 is none
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, which has no value. It gets a gradient
    alibi_slopes: Tensor | None = None  # [heads] or [batch or sequences, heads]
    pre_scale: bool = False  # the bias is added to q·k instead
    return_max_logit: bool = False


def summary(score_mod: ScoreMod) -> str:
    """Empty for the plain softmax."""
    terms = {
        f"a {'pre' if score_mod.pre_scale else 'post'}-scale bias": score_mod.bias is not None,
        "ALiBi": score_mod.alibi_slopes is not None,
        f"softcap={score_mod.softcap:g}": score_mod.softcap,
        "a softmax offset": score_mod.sinks is not None,
        "return_max_logit": score_mod.return_max_logit,
    }
    return " and ".join([name for name, present in terms.items() if present])


def autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in DTYPES[:3]:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_tensors(names: Sequence[str], tensors: Sequence[Tensor], qkv_format: str, sizes: Sequence[int]) -> None:
    """Of q, k and v. `sizes` are the query heads, the KV heads, `head_dim_qk` and `head_dim_v`."""
    (q, k, v), (heads, kv_heads, head_dim_qk, head_dim_v) = tensors, sizes
    check_choice("qkv_format", qkv_format, FORMATS)
    for name, tensor, last in zip(
        names, tensors, ((heads, head_dim_qk), (kv_heads, head_dim_qk), (kv_heads, head_dim_v))
    ):
        if tensor.dim() != len(qkv_format) or tensor.shape[-2:] != last:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but attention expects "
                f"[{', '.join(qkv_format[:-2])}, {last[0]}, {last[1]}] with qkv_format={qkv_format!r}."
            )
        if tensor.dtype != q.dtype or tensor.device != q.device or tensor.dtype not in DTYPES:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}. Give {names[0]} ({q.dtype} on {q.device}), "
                f"{names[1]} and {names[2]} one device and one floating-point dtype of 16 bits or more."
            )
    batch = qkv_format.find("b")
    if k.shape[:-2] != v.shape[:-2] or (batch >= 0 and q.shape[batch] != k.shape[batch]):
        raise ValueError(
            f"{names[0]} {list(q.shape)}, {names[1]} {list(k.shape)} and {names[2]} {list(v.shape)} must have one "
            f"batch size, and as many keys as values, with qkv_format={qkv_format!r}."
        )


def check_window(name: str, window: object) -> tuple[int, int]:
    if isinstance(window, tuple | list) and len(window) == 2 and all([isinstance(x, int) and x >= -1 for x in window]):
        return window[0], window[1]
    raise ValueError(f"{name}={window!r} must be (left, right), each at least 0, or -1 for no limit.")


def check_softcap(softcap: float | None) -> float:
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap={softcap} must be finite and above 0, or 0 for none.")
    return float(softcap or 0.0)


def check_slopes(slopes: object, extent: Extent, device: torch.device) -> Tensor:
    entries, heads = extent[:2]
    if not isinstance(slopes, Tensor) or tuple(slopes.shape) not in ((heads,), (1, heads), (entries, heads)):
        raise ValueError(
            f"alibi_slopes is {described(slopes)}. Pass [{heads}] or [{entries}, {heads}], for this rank's heads."
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient. Detach it, or pass what it makes as a post-scale bias.")
    return slopes.to(device).reshape(-1, heads)


def check_bias(name: str, bias: object, extent: Extent, qkv_format: str, device: torch.device) -> Tensor:
    if qkv_format == "thd" and not (extent[2] and extent[3]):
        raise ValueError(f"With qkv_format='thd', {name} needs max_seqlen_q and max_seqlen_kv, its sizes.")
    if not isinstance(bias, Tensor) or not bias.is_floating_point() or not fits(bias, extent):
        raise ValueError(
            f"{name} is {described(bias)}. Pass a floating-point tensor that broadcasts to "
            f"{list(extent)}: the sequences, this rank's heads and queries, and all keys."
        )
    return bias.to(device)[(None,) * (4 - bias.dim())]
