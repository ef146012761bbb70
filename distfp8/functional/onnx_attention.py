"""Attention for ONNX: all scores at once, with every length a mask, so that no shape depends on a tensor's values."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.export import refuse_export
from distfp8.functional.attention_call import WHOLE, AttentionCall
from distfp8.functional.rope import separated
from distfp8.kernels.attention.merge import accumulator_dtype
from distfp8.kernels.attention.task import BoundScoreMod


class _Side(NamedTuple):
    """Of each query, or each key. The tensors broadcast to [batch, tokens]."""

    real: Tensor
    document: Tensor
    place: Tensor  # among its document's real tokens
    length: Tensor  # of its document

    @staticmethod
    def of(x: Tensor, cu_seqlens: Tensor | None, padding: Tensor | None) -> "_Side":
        real = x.new_ones(1, x.shape[1], dtype=torch.bool) if padding is None else ~padding
        row = real.long().cumsum(1) - 1
        if cu_seqlens is None:
            return _Side(real, torch.zeros_like(row), row, row[:, -1:] + 1)
        starts, ends = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
        document = (row[..., None] >= starts[1:]).sum(-1)
        return _Side(real & (row < ends[-1]), document, row - starts[document], (ends - starts)[document])


def _logits(call: AttentionCall, scores: Tensor, queries: _Side, keys: _Side, behind: Tensor) -> Tensor:
    """As `BoundScoreMod` has them. Packed documents each have their own entry of a bias, and of the slopes."""
    config, bias, slopes = call.config, call.bias, call.fixed.slopes
    packed, document = config.qkv_format == "thd", queries.document[0, :, None]
    if bias is not None and packed:
        index = document, queries.place[0, :, None], keys.place[0]
        by_head = bias.transpose(0, 1)
        entry, row, column = (each.clamp(0, size - 1) for each, size in zip(index, by_head.shape[1:]))
        bias = by_head[None, :, entry, row, column]
    logits = (scores + bias if bias is not None and config.pre_scale else scores) * config.scale
    if config.softcap:
        logits = config.softcap * (logits / config.softcap).tanh()
    if bias is not None and not config.pre_scale:
        logits = logits + bias
    if slopes is not None:
        slopes = slopes.t()[:, document.clamp(max=slopes.shape[0] - 1)] if packed else slopes[..., None, None]
        logits = logits - slopes.to(logits.dtype) * behind.abs()
    return logits


def attention_for_onnx(call: AttentionCall) -> Any:
    """As `run_attention`, but never in FP8."""
    config, fixed = call.config, call.fixed
    if config.order != WHOLE:
        refuse_export("attention with a layout or context parallelism", "Export it on one rank, with cu_seqlens_q")
    if config.dropout:
        refuse_export("dropout", "Call eval() first")
    q, k, v = config.batch_first(*separated(call.q, call.k, call.v, config.parts, fixed.angles))
    queries, keys = map(_Side.of, (q, k), fixed.bounds, (fixed.query_padding, fixed.key_padding))
    down = _Side(*[each[:, None, :, None] for each in queries])
    across = _Side(*[each[:, None, None] for each in keys])
    behind = down.place - across.place + (across.length - down.length if config.bottom_right else 0)
    seen = down.real & across.real & (down.document == across.document)
    for reach, distance in ((config.left, behind), (config.right, -behind)):
        seen = seen if reach < 0 else seen & (distance <= reach)
    seen = seen if fixed.mask is None else seen & ~fixed.mask
    # Padding may hold NaN, which a weight of 0 would pass on.
    v = v.masked_fill(~keys.real[..., None, None], 0)
    q, k, v = (x.transpose(1, 2).unflatten(1, (config.kv_heads, -1)) for x in (q, k, v))
    scores = (q @ k.mT).flatten(1, 2).to(accumulator_dtype(q))
    logits = _logits(call, scores, queries, keys, behind).masked_fill(~seen, -math.inf)
    peaks = logits.amax(-1, keepdim=True)
    weights = logits.softmax(-1)
    if call.sinks is not None:
        weights = weights * (logits.logsumexp(-1, keepdim=True) - call.sinks[:, None, None]).sigmoid()
    weights = weights.masked_fill(peaks <= BoundScoreMod(call.bias).least_logit(logits.dtype), 0).to(v.dtype)
    out = (weights.unflatten(1, (config.kv_heads, -1)) @ v).flatten(1, 2).transpose(1, 2)
    out = config.as_given(out)[0].flatten(-2)
    return (out, peaks.amax((0, 2, 3))) if config.return_max_logit else out
