"""Attention, on one rank or split among several, as one operation forward and one backward.

In FP8 the inputs are quantized once, before anything travels, and only their bytes are saved. The ranks that split a
sequence pool their ranges first, so they share their scales and none need travel.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import first_order_only, refuse_transforms
from distfp8.functional import flops
from distfp8.functional.attention_call import AttentionCall, AttentionConfig
from distfp8.functional.attention_runner import agreed_problem, runner_of
from distfp8.kernels.attention import Partial, Quantized, accumulator_dtype
from distfp8.kernels.attention.factors import FACTOR_WIDTHS
from distfp8.kernels.attention.quantized import (
    OUTPUT,
    Side,
    from_bytes,
    quantize_gradient,
    quantize_inputs,
    to_bytes,
    width_of,
)
from distfp8.kernels.library import operation
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import constant
from distfp8.settings import DPA_OUTPUT_IN_F16, notice


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, config: list[int], *_: Any) -> list[Tensor]:
    described = AttentionConfig(*config)
    batch, tokens, heads, _channels = described.batch_first(q)[0].shape
    results = [q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(batch, heads, tokens, dtype=accumulator_dtype(q))]
    if described.precision == Attention.WIDE:
        return results
    shapes = [x.shape[:3] for x in described.batch_first(q, k, v, *[q] * described.output_as_bytes)]
    as_bytes = [q.new_empty(*shape, width_of(q.shape[3]), dtype=torch.int8) for shape in shapes]
    return [*results, q.new_empty(heads, sum(FACTOR_WIDTHS), dtype=torch.float32), *as_bytes]


@operation(_forward_fake)
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
) -> list[Tensor]:
    """The output and its log-sum-exp; in FP8 also the factors, and the bytes of q, k, v and perhaps the output, with
    the batch first. `masks` are the optional tensors of an `AttentionCall`."""
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, *masks)
    softmax, problem, dtype, channels = call.softmax(seed), agreed_problem(call, "forward"), q.dtype, v.shape[3]
    runner, (q, k, v), saved = runner_of(call, problem), call.config.batch_first(q, k, v), list[Tensor]()
    if call.config.precision != Attention.WIDE:
        real, share = call.real_tokens(problem), call.config.groups.maximum_
        q, k, v, factors = quantize_inputs(q, k, v, real, share, softmax, call.turns())
        saved = [factors, q, k, v]
        if call.masked:
            notice("FP8 attention does not cover arbitrary masks, so such calls multiply in their inputs' precision.")
            q, k, v = (from_bytes(role, x, factors, dtype, channels) for role, x in enumerate((q, k, v)))
        else:
            softmax = softmax._replace(quantized=Quantized(factors, dtype))
    out, lse = runner.forward(q, k, v, softmax)
    if call.config.output_as_bytes:
        saved += to_bytes([Side(OUTPUT, out)], saved[0])
    return [*call.results(dtype, channels, out), lse.contiguous(), *saved]


def _backward_fake(grad: Tensor, lse: Tensor, saved: list[Tensor], config: list[int], *_: Any) -> tuple[Tensor, ...]:
    described = AttentionConfig(*config)
    if described.precision == Attention.WIDE:
        return tuple(x.new_empty(x.shape) for x in saved[:3])
    return tuple(grad.new_empty(*x.shape[:3], grad.shape[3]) for x in described.batch_first(*saved[1:4]))


@operation(_backward_fake)
def attention_backward(
    grad: Tensor,
    lse: Tensor,
    saved: list[Tensor],
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    """`saved` is as `saved_for_backward` gives it."""
    described, dtype, channels = AttentionConfig(*config), grad.dtype, grad.shape[3]
    wide, (q, k, v, out) = described.precision == Attention.WIDE, saved[-4:]
    inputs = (q, k, v) if wide else described.batch_first(q, k, v)
    call = AttentionCall(inputs[0], inputs[1], inputs[2], described, scale, dropout, *masks)
    softmax, problem = call.softmax(seed), agreed_problem(call, "backward")
    grad, q, k, v = described.batch_first(grad, *inputs)
    if described.output_as_bytes:
        out = from_bytes(OUTPUT, out, saved[0], dtype, channels)
    else:
        out = described.batch_first(out)[0]
    if described.precision == Attention.FP8 and not call.masked:
        real = call.real_tokens(problem)[0]
        grad, factors = quantize_gradient(grad, saved[0], k.shape[2], real, described.groups.maximum_, softmax)
        softmax = softmax._replace(quantized=Quantized(factors, dtype))
    elif not wide:
        q, k, v = (from_bytes(role, x, saved[0], dtype, channels) for role, x in enumerate((q, k, v)))
    gradients = runner_of(call, problem).backward(grad, q, k, v, Partial(out, lse), softmax)
    dq, dk, dv = call.results(dtype, None if wide else channels, *gradients)
    return dq, dk, dv


def saved_for_backward(q: Tensor, k: Tensor, v: Tensor, results: list[Tensor]) -> list[Tensor]:
    """In FP8 the factors, and then in any case q, k, v and the output, as bytes where the forward gave them."""
    out, _lse, *quantized = results
    return [*quantized, out][:5] if quantized else [q, k, v, out]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        config: AttentionConfig,
        scale: float,
        dropout: float,
        seed: Tensor | None,
        masks: list[Tensor | None],
    ) -> Tensor:
        results = attention_forward(q, k, v, list(config), scale, dropout, seed, masks)
        ctx.save_for_backward(results[1], seed, *masks, *saved_for_backward(q, k, v, results))
        ctx.config, ctx.scale, ctx.dropout, ctx.masks = config, scale, dropout, len(masks)
        return results[0]

    @staticmethod
    @first_order_only("attention")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        lse, seed, *rest = ctx.saved_tensors
        masks, saved = rest[: ctx.masks], rest[ctx.masks :]
        return *attention_backward(grad, lse, saved, list(ctx.config), ctx.scale, ctx.dropout, seed, masks), *[None] * 5


@torch.compiler.assume_constant_result
def _saves_wide_output() -> bool:
    return DPA_OUTPUT_IN_F16()


def dropout_seed(call: AttentionCall) -> Tensor | None:
    """Drawn on the host, so that reading it stalls nothing, and from the generator that checkpointing restores."""
    return torch.randint(1 << 62, (), device="cpu") if call.dropout else None


def distinct(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v. The compiler refuses a Function that is given one tensor twice."""
    q, k, v = call.q, call.k, call.v
    return (q, k.view_as(k), v.view_as(v)) if k is q or v is q or v is k else (q, k, v)


def attention(call: AttentionCall, precision: int) -> Tensor:
    """The output, shaped like q with v's channels."""
    refuse_transforms("attention", call.q, call.k, call.v)
    (q, k, v), config, seed = distinct(call), call.config, dropout_seed(call)
    assert precision != Attention.WIDE or call.query_angles is None
    if precision != Attention.WIDE:
        config = AttentionConfig(*config[:-2], precision, 0 if _saves_wide_output() else 1)
    out = _Attention.apply(q, k, v, config, constant(call.scale), constant(call.dropout), seed, list(call[6:]))
    if flops.watched():
        flops.count_attention(call, out)
    return out
