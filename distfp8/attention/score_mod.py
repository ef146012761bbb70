"""Reads Transformer Engine's ways of describing biases and ALiBi."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.attention.inputs import Prepared
from distfp8.functional.attention_call import ALONE, WHOLE
from distfp8.functional.attention_scoring import Scoring
from distfp8.module.arguments import check_choice

SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def check_softcap(softcap: float | None) -> float:
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap={softcap} must be finite and above 0, or 0 for none.")
    return float(softcap or 0.0)


class Extent(NamedTuple):
    """What a bias must broadcast to."""

    entries: int  # of the batch, or packed sequences
    heads: int
    queries: int
    keys: int

    @staticmethod
    def of(prepared: Prepared, q: Tensor, k: Tensor, cp_size: int) -> "Extent":
        """`q` and `k` are the caller's."""
        call, dims = prepared.call, prepared.qkv_format
        if dims != "thd":
            tokens = dims.find("s")
            return Extent(q.shape[1 - tokens], q.shape[2], q.shape[tokens], k.shape[tokens] * cp_size)
        assert call.cu_queries is not None
        return Extent(call.cu_queries.shape[0] - 1, q.shape[1], call.config.longest_query, call.config.longest_key)


class Bias(NamedTuple):
    """The arguments that describe it."""

    kind: str
    tensor: Tensor | None
    slopes: Tensor | None

    def check(self) -> None:
        check_choice("core_attention_bias_type", self.kind, _BIAS_TYPES)
        if (self.tensor is not None) != self.kind.endswith("scale_bias"):
            raise ValueError(
                f"core_attention_bias_type={self.kind!r} does not fit the core_attention_bias that was "
                f"{'left out' if self.tensor is None else 'given'}. 'pre_scale_bias' and 'post_scale_bias' take one."
            )
        if self.slopes is not None and self.kind != "alibi":
            raise ValueError(f"alibi_slopes needs core_attention_bias_type='alibi', not {self.kind!r}.")

    def scoring(self, prepared: Prepared, extent: Extent, tp_rank: int, tp_size: int) -> Scoring:
        device, by_document = prepared.call.q.device, 1 if prepared.packed else 0
        if self.kind == "alibi" and self.slopes is None:
            return Scoring(slopes=_usual_slopes(extent.heads * tp_size, device).view(tp_size, 1, -1)[tp_rank])
        if self.kind == "alibi":
            return Scoring(slopes=_checked_slopes(self.slopes, extent, device), by_document=by_document)
        if self.tensor is None:
            return Scoring()
        _check_covered(prepared, extent)
        bias, early = _checked_bias(self.tensor, extent, device), 1 if self.kind == "pre_scale_bias" else 0
        down, across = _indices(prepared, extent)
        return Scoring(bias, query_indices=down, key_indices=across, early=early, by_document=by_document)


def _check_covered(prepared: Prepared, extent: Extent) -> None:
    call = prepared.call
    if call.config.order != WHOLE and (call.cu_queries is not None or call.config.team != ALONE):
        raise NotImplementedError(
            "Where sequences are split, distfp8 implements core_attention_bias only for cp_comm_type='p2p' and "
            "'all_gather', without a layout, packing or padding. core_attention_bias_type='alibi' works everywhere."
        )
    if prepared.qkv_format == "thd" and not (extent.queries and extent.keys):
        raise ValueError("With qkv_format='thd', core_attention_bias needs max_seqlen_q and max_seqlen_kv, its sizes.")


def _indices(prepared: Prepared, extent: Extent) -> list[Tensor | None]:
    """Where each packed query and key of a padded batch lay in its entry, which is where the bias has it."""
    indices: list[Tensor | None] = [None, None]
    for side, packing in enumerate(prepared.packings or ()):
        if prepared.qkv_format != "thd" and packing.order is None:
            indices[side] = torch.arange(extent[2 + side], device=packing.cu_seqlens.device)
        elif prepared.qkv_format != "thd" and packing.order is not None:
            by_token = prepared.qkv_format == "sbhd"
            indices[side] = packing.order // extent.entries if by_token else packing.order % extent[2 + side]
    return indices


def _usual_slopes(heads: int, device: torch.device) -> Tensor:
    """The geometric series of the ALiBi paper. Heads past a power of two fall between the first ones."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, dtype=torch.float64, device=device)
    return torch.exp2(torch.where(steps <= power, steps, steps - power - 0.5) * (-8 / power))


def _described(given: object) -> str:
    return f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else f"a {type(given).__name__}"


def _checked_slopes(slopes: object, extent: Extent, device: torch.device) -> Tensor:
    entries, heads = extent[:2]
    if not isinstance(slopes, Tensor) or tuple(slopes.shape) not in ((heads,), (1, heads), (entries, heads)):
        raise ValueError(
            f"alibi_slopes is {_described(slopes)}. Pass [{heads}] or [{entries}, {heads}], for this rank's heads."
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient. Detach it, or pass what it makes as a 'post_scale_bias'.")
    return slopes.to(device).reshape(-1, heads)


def _checked_bias(bias: object, extent: Extent, device: torch.device) -> Tensor:
    if (
        not isinstance(bias, Tensor)
        or not bias.is_floating_point()
        or bias.dim() > 4
        or any(size != 1 and size != full for size, full in zip(bias.shape[::-1], extent[::-1]))
    ):
        raise ValueError(
            f"core_attention_bias is {_described(bias)}. Pass a floating-point tensor that broadcasts to "
            f"{list(extent)}: the sequences, this rank's heads and queries, and all keys."
        )
    return bias.to(device)[(None,) * (4 - bias.dim())]
