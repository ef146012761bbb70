"""Attention, on one rank or round a ring, as one operation forward and one backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.ring import ring_attention, ring_attention_backward
from distfp8.ops.attention import (
    Choice,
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
from userbuffers.workspace import Workspace

NO_RING = -1


class AttentionConfig(NamedTuple):
    """The integers that describe a call. They cross an operation's boundary as one list."""

    sequence_first: int = False  # tensors are sbhd, not bshd
    left: int = -1
    right: int = -1
    bottom_right: int = False
    paired: int = False  # this and the next two are for packed sequences: see `Packed`
    longest_query: int = 0
    longest_key: int = 0
    dropout_stream: int = 0  # tells apart ranks that drew the same seed
    ring: int = NO_RING  # the handle of the context-parallel workspace


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    config: AttentionConfig
    scale: float
    dropout: float = 0.0
    hidden: Tensor | None = None
    cu_queries: Tensor | None = None
    cu_keys: Tensor | None = None  # None if they are `cu_queries`


def _batch_first(call: AttentionCall, *tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1) if call.config.sequence_first else tensor for tensor in tensors]


def _results(call: AttentionCall, *tensors: Tensor) -> list[Tensor]:
    """Contiguous in the caller's layout and dtype. What cuDNN returns is so already."""
    stored = _batch_first(call, *tensors)
    return [tensor.to(call.q.dtype, memory_format=torch.contiguous_format).contiguous() for tensor in stored]


def _describe(call: AttentionCall, seed: Tensor | None) -> tuple[Segment | Packed, Window, Softmax]:
    config, softmax = call.config, Softmax(call.scale, call.dropout, hidden=call.hidden)
    if seed is not None:
        if call.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph would repeat one mask of attention_dropout={call.dropout} at every replay. "
                "Set attention_dropout=0, or leave attention out of the graph."
            )
        softmax = softmax._replace(seed=int(seed)).forked(config.dropout_stream)
    window = Window(config.left, config.right)
    if call.cu_queries is None:
        queries, keys = (tensor.shape[0 if config.sequence_first else 1] for tensor in (call.q, call.k))
        return Segment(range(queries), range(keys), keys - queries if config.bottom_right else 0), window, softmax
    bounds = (call.cu_queries, call.cu_queries if call.cu_keys is None else call.cu_keys)
    packed = Packed(*bounds, config.longest_query, config.longest_key, bool(config.bottom_right), bool(config.paired))
    return packed, window, softmax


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
    hidden: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, hidden, cu_queries, cu_keys)
    segments, window, softmax = _describe(call, seed)
    q, k, v = _batch_first(call, q, k, v)
    if call.config.ring == NO_RING:
        out, lse = attend(q, k, v, segments, window, softmax)
    else:
        out, lse = ring_attention(q, k, v, window, softmax, Workspace.from_handle(call.config.ring))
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
    hidden: Tensor | None,
    cu_queries: Tensor | None,
    cu_keys: Tensor | None,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, hidden, cu_queries, cu_keys)
    segments, window, softmax = _describe(call, seed)
    grad, out, q, k, v = _batch_first(call, grad, out, q, k, v)
    if call.config.ring == NO_RING:
        dq, dk, dv = attend_backward(grad, q, k, v, Partial(out, lse), segments, window, softmax)
    else:
        workspace = Workspace.from_handle(call.config.ring)
        dq, dk, dv = ring_attention_backward(grad, q, k, v, Partial(out, lse), window, softmax, workspace)
        dv = dv.to(v.dtype, copy=True)  # it shares a buffer with dk, and results may not alias
    dq, dk, dv = _results(call, dq, dk, dv)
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
        hidden: Tensor | None,
        cu_queries: Tensor | None,
        cu_keys: Tensor | None,
        seed: Tensor | None,
    ) -> Tensor:
        out, lse = attention_forward(q, k, v, list(config), scale, dropout, hidden, cu_queries, cu_keys, seed)
        ctx.save_for_backward(out, lse, q, k, v, hidden, cu_queries, cu_keys, seed)
        ctx.config, ctx.scale, ctx.dropout = config, scale, dropout
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, *optional = ctx.saved_tensors
        gradients = attention_backward(grad, out, lse, q, k, v, list(ctx.config), ctx.scale, ctx.dropout, *optional)
        return *gradients, *[None] * 7


def attention(call: AttentionCall) -> Tensor:
    """The output, shaped like q with v's channels."""
    # Drawn on the host, so that reading it stalls nothing, and from the generator that checkpointing restores.
    seed = torch.randint(1 << 62, (), device="cpu") if call.dropout else None
    q, k, v = call.q, call.k, call.v
    if k is q or v is q or v is k:  # the compiler refuses a Function that is given one tensor twice
        k, v = k.view_as(k), v.view_as(v)
    return _Attention.apply(q, k, v, call.config, constant(call.scale), constant(call.dropout), *call[6:], seed)


def attention_backend(call: AttentionCall) -> Choice:
    """The backend of a call, or of its first step round a ring. Nothing is computed or sent."""
    q, k, v = _batch_first(call, call.q, call.k, call.v)
    return choose_backend(q, k, v, *_describe(call, None))
