"""What a call of attention may be given, and its checks: token formats, lengths, masks and score modifications."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.export import traced_for_onnx
from distfp8.functional.inputs import check_choice, described

FORMATS = ("sbhd", "bshd", "thd")

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Extent = tuple[int, int, int, int]  # of scores: the entries or packed sequences, the heads, the queries and the keys


def token_dim(tensor_format: str) -> int:
    return 1 if tensor_format == "bshd" else 0


def whole_positions(place: Tensor, chunk: Tensor | int, cp_size: int, cp_rank: int) -> Tensor:
    """From places in chunks `cp_rank` and `2 * cp_size - 1 - cp_rank`, laid end to end, to the whole sequence."""
    if cp_size == 1:
        return place
    return place + chunk * torch.where(place < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)


def batch_and_tokens(tensor: Tensor, qkv_format: str) -> tuple[int, int]:
    if qkv_format == "thd":
        return 1, tensor.shape[0]
    return tensor.shape[qkv_format.find("b")], tensor.shape[qkv_format.find("s")]


def fits(mask: Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(mask.shape[::-1], shape[::-1])
    return mask.dim() <= len(shape) and all([size == 1 or size == full for size, full in sizes])


def check_boolean(name: str, mask: object, shape: Sequence[int], meaning: str) -> Tensor:
    if isinstance(mask, Tensor) and mask.dtype == torch.bool and fits(mask, shape):
        return mask
    raise ValueError(f"{name} is {described(mask)}. Pass a bool tensor that broadcasts to {list(shape)}, {meaning}.")


def check_offsets(name: str, offsets: Any, device: torch.device | None, entries: int | None = None) -> Tensor:
    """Cumulative lengths, as int32 on `device` if one is given."""
    integers = isinstance(offsets, Tensor) and offsets.dtype in (torch.int32, torch.int64) and offsets.dim() == 1
    if integers and (offsets.shape[0] >= 2 if entries is None else offsets.shape[0] == entries):
        ready = device is None or (offsets.dtype == torch.int32 and offsets.device == device)
        return offsets if ready else offsets.to(device, torch.int32)
    given = described(offsets) if isinstance(offsets, Tensor) else repr(offsets)
    other = ", or the tokens' SequenceLayout as layout" if offsets is None else ""
    raise ValueError(f"{name} is {given}. Pass an int32 tensor of {entries or 'batch + 1'} offsets, from 0{other}.")


class Lengths(NamedTuple):
    """The arguments that give the lengths of the queries, or of the keys."""

    side: str  # "q" or "kv"
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None

    def in_one_row(self, batch: int) -> bool:
        """Whether these are of documents that a batch of one holds end to end, as thd does."""
        return batch == 1 and isinstance(self.cu_seqlens, Tensor) and self.cu_seqlens.numel() > 2

    def of_side(self, side: str) -> "Lengths":
        return Lengths(side, self.cu_seqlens, self.cu_seqlens_padded, self.max_seqlen)

    def longest(self, otherwise: int) -> int:
        longest = otherwise if self.max_seqlen is None else int(self.max_seqlen)
        if longest < 0:
            raise ValueError(f"max_seqlen_{self.side}={longest} must be the longest sequence's length, or None.")
        return longest


def entry_lengths(given: Lengths, batch: int, tokens: int, device: torch.device | None) -> Tensor:
    """Of a padded batch whose entries have room for so many tokens."""
    name = f"cu_seqlens_{given.side}"
    if isinstance(given.cu_seqlens, Tensor) and batch > 1 and given.cu_seqlens.numel() > batch + 1:
        raise ValueError(
            f"{name} describes {given.cu_seqlens.numel() - 1} sequences, but the batch has {batch} entries. For packed "
            "documents use qkv_format='thd', or a SequenceLayout as layout if every entry has the same ones."
        )
    # A graph for ONNX would take the two sizes for one, and checks none. Its only assertion is an index out of bounds.
    offsets = check_offsets(name, given.cu_seqlens, device, None if traced_for_onnx() else batch + 1)
    if given.cu_seqlens_padded is not None and given.cu_seqlens_padded is not given.cu_seqlens:
        stored = check_offsets(f"{name}_padded", given.cu_seqlens_padded, offsets.device, batch + 1)
        message = f"distfp8: {name}_padded must be where a batch's entries start. Use qkv_format='thd' for others."
        assert_async((stored.diff() == tokens).all() | (stored == offsets).all(), message)
    lengths = offsets.diff()
    if traced_for_onnx():
        count = (lengths * 0 + 1).sum()
        lengths = lengths[torch.arange(batch, device=lengths.device) + (count != batch) * count]
    return lengths


class Mask(NamedTuple):
    """Which keys each query sees. By default it sees all."""

    causal: bool = False
    window: tuple[int, int] = (-1, -1)  # position p sees from p - left to p + right, both included. -1 is no limit
    bottom_right: bool = False  # the last query and the last key share a position; otherwise the first ones do
    cu_seqlens_q: Tensor | None = None  # for "thd", the offsets of its sequences, from 0. Later tokens are padding
    cu_seqlens_kv: Tensor | None = None  # if the keys' differ
    max_seqlen_q: int | None = None  # without it, FlashAttention makes the host wait to find the longest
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
