"""Attention, on one rank or split among several, as one operation forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from distfp8.blocks.attention_call import AttentionCall, AttentionConfig
from distfp8.blocks.attention_fp8 import Fp8Attention
from distfp8.blocks.attention_runner import agreed_problem, runner_of
from distfp8.ops.attention import (
    Partial,
    accumulator_dtype,
)
from distfp8.ops.library import operation
from distfp8.scaling.autocast import Attention, constant


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, config: list[int], *_: Any) -> tuple[Tensor, Tensor]:
    batch, tokens = (q.shape[1], q.shape[0]) if AttentionConfig(*config).sequence_first else q.shape[:2]
    return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(batch, q.shape[2], tokens, dtype=accumulator_dtype(q))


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
) -> tuple[Tensor, Tensor]:
    """`masks` are the optional tensors of an `AttentionCall`."""
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, *masks)
    softmax, (q, k, v) = call.softmax(seed), call.config.batch_first(q, k, v)
    out, lse = runner_of(call, agreed_problem(call, "forward")).forward(q, k, v, softmax)
    return call.results(q.dtype, out)[0], lse.contiguous()


def _backward_fake(grad: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[:3])


@operation(_backward_fake)
def attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, *masks)
    softmax, (grad, out, q, k, v) = call.softmax(seed), call.config.batch_first(grad, out, q, k, v)
    runner = runner_of(call, agreed_problem(call, "backward"))
    dq, dk, dv = call.results(q.dtype, *runner.backward(grad, q, k, v, Partial(out, lse), softmax))
    return dq, dk, dv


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
        out, lse = attention_forward(q, k, v, list(config), scale, dropout, seed, masks)
        ctx.save_for_backward(out, lse, q, k, v, seed, *masks)
        ctx.config, ctx.scale, ctx.dropout = config, scale, dropout
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, seed, *masks = ctx.saved_tensors
        gradients = attention_backward(grad, out, lse, q, k, v, list(ctx.config), ctx.scale, ctx.dropout, seed, masks)
        return *gradients, *[None] * 5


def attention(call: AttentionCall, precision: int) -> Tensor:
    """The output, shaped like q with v's channels."""
    # Drawn on the host, so that reading it stalls nothing, and from the generator that checkpointing restores.
    seed = torch.randint(1 << 62, (), device="cpu") if call.dropout else None
    q, k, v = call.q, call.k, call.v
    if k is q or v is q or v is k:  # the compiler refuses a Function that is given one tensor twice
        k, v = k.view_as(k), v.view_as(v)
    arguments = (q, k, v, call.config, constant(call.scale), constant(call.dropout), seed, list(call[6:]))
    if precision == Attention.WIDE:
        return _Attention.apply(*arguments)
    return Fp8Attention.apply(*arguments, precision == Attention.FP8)
