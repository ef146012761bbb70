"""Attention, on one rank or split among several, as one operation forward and one backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.blocks.attention_call import WHOLE, AttentionCall, AttentionConfig
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem, own_segments
from distfp8.context_parallel.ulysses import Ulysses
from distfp8.ops.attention import (
    Choice,
    Gradients,
    Packed,
    Partial,
    Segment,
    Softmax,
    Window,
    accumulator_dtype,
    attend,
    attend_backward,
    choose_backend,
)
from distfp8.ops.library import operation
from distfp8.scaling.autocast import constant


class _Whole(NamedTuple):
    segments: Segment | Packed
    window: Window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Partial:
        return attend(q, k, v, self.segments, self.window, softmax)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, softmax: Softmax) -> Gradients:
        return attend_backward(grad, q, k, v, result, self.segments, self.window, softmax)


def _batch_first(call: AttentionCall, *tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1) if call.config.sequence_first else tensor for tensor in tensors]


def _results(call: AttentionCall, *tensors: Tensor) -> list[Tensor]:
    """Contiguous in the caller's layout and dtype. What cuDNN returns is so already."""
    stored = _batch_first(call, *tensors)
    return [tensor.to(call.q.dtype, memory_format=torch.contiguous_format).contiguous() for tensor in stored]


def _runner(call: AttentionCall, direction: str) -> _Whole | Ring | Ulysses:
    config = call.config
    if config.order == WHOLE:
        return _Whole(call.segments(), config.window)
    groups, (q, v) = config.groups, _batch_first(call, call.q, call.v)

    def describe() -> tuple[Problem, str]:
        problem = call.problem(groups)
        if not settings.UNFUSED_ATTN():  # there may be no backend, which must show while nothing is in flight
            attention_backend(call)
        sides = " against ".join(dict.fromkeys((problem.queries.summary, problem.keys.summary)))
        shapes = f"batch {len(q)}, heads {list(q.shape[2:])} and {list(v.shape[2:])} of {q.dtype}"
        mode = "a2a" if groups.team else "all_gather" if groups.at_once else "p2p"
        return problem, f"{mode} attention's {direction} on {sides}, {shapes}, window {problem[2:]}"

    return groups.runner(groups.agreed(describe), q.device)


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
    softmax, (q, k, v) = call.softmax(seed), _batch_first(call, q, k, v)
    out, lse = _runner(call, "forward").forward(q, k, v, softmax)
    return _results(call, out)[0], lse.contiguous()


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
    softmax, (grad, out, q, k, v) = call.softmax(seed), _batch_first(call, grad, out, q, k, v)
    dq, dk, dv = _results(call, *_runner(call, "backward").backward(grad, q, k, v, Partial(out, lse), softmax))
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


def attention(call: AttentionCall) -> Tensor:
    """The output, shaped like q with v's channels."""
    # Drawn on the host, so that reading it stalls nothing, and from the generator that checkpointing restores.
    seed = torch.randint(1 << 62, (), device="cpu") if call.dropout else None
    q, k, v = call.q, call.k, call.v
    if k is q or v is q or v is k:  # the compiler refuses a Function that is given one tensor twice
        k, v = k.view_as(k), v.view_as(v)
    return _Attention.apply(q, k, v, call.config, constant(call.scale), constant(call.dropout), seed, list(call[6:]))


def attention_backend(call: AttentionCall) -> Choice:
    """The backend of a call or, if it is split, of this rank's own tokens. Nothing is computed or sent."""
    (q, k, v), config = _batch_first(call, call.q, call.k, call.v), call.config
    if config.order == WHOLE:
        return choose_backend(q, k, v, call.segments(), config.window, call.softmax(None))
    groups = config.groups
    return choose_backend(q, k, v, own_segments(call.problem(groups), groups.rank), config.window, call.softmax(None))
