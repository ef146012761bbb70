"""Our Hopper kernels for quantized attention. `quantized` describes their operands."""

import functools

from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention import operands, order
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import visibility_and_dropout, with_dense_channels
from distfp8.kernels.attention.quantized import KEY, QUERY, VALUE, Tokens, table_for_kernels, tokens_of
from distfp8.kernels.attention.task import Gradients, Task
from distfp8.kernels.matrix import aligned

FORWARD, QUERIES, KEYS = range(3)  # as `Pass` in csrc/attention/api.h

_TILE = 128
_SUMMARIES = 3  # of a query, as in csrc/attention/heads.cuh


def _empty_transposed(x: Tensor) -> Tensor:
    batch, tokens, heads, head_dim = x.shape
    return x.new_empty((batch, heads, head_dim, aligned(tokens)))


def _scales(task: Task) -> tuple[int, ...]:
    assert task.softmax.quantized is not None
    return table_for_kernels(task.softmax.quantized.scales)


def transposed(role: int, x: Tensor, integers: Tensor, tokens: Tokens, task: Task) -> tuple[Tensor, Tensor]:
    """E4M3 [batch, heads, channels, tokens], for the products that sum over tokens. With it come the marks of those
    tiles in which the same tokens' Q or K, `integers`, has a step of its own."""
    out, (batch, count, heads, _) = _empty_transposed(x), x.shape
    marks = x.new_empty((batch, heads, -(-count // _TILE)))
    inputs = native.heads(x), native.heads(integers), tokens.for_kernels(), _scales(task)
    native.kernels.transpose_heads(role, *inputs, out.data_ptr(), marks.data_ptr(), native.stream(x))
    return out, marks


@functools.cache
def _scratch_bytes(device: int) -> int:
    return native.kernels.attention_scratch_bytes(device)


def _result(like: Tensor, task: Task, channels: int = 0) -> Tensor:
    return like.new_empty((*like.shape[:3], channels or like.shape[3]), dtype=task.softmax.dtype_of(like))


def _run(
    kind: int,
    own: list[Tensor],
    early: list[Tensor],
    late: list[Tensor],
    marks: Tensor,
    results: list[Tensor],
    statistics: Tensor,
    task: Task,
    adds: bool = False,
) -> None:
    scratch = own[0].new_empty(_TILE if kind == FORWARD else _scratch_bytes(own[0].get_device()))
    tensors = (
        *([native.heads(x) for x in side] for side in (own, early)),
        [x.data_ptr() for x in late],
        [native.heads(x) for x in results],
        marks.data_ptr(),
        _scales(task),
        statistics.data_ptr(),
        statistics.stride(-2) if statistics.shape[-2] > 1 else statistics.stride(0),
        scratch.data_ptr(),
        adds,
    )
    work = order.by_keys(own[0], task, 1) if kind == KEYS else order.by_queries(own[0], early[0], task)
    native.kernels.attend(kind, tensors, *visibility_and_dropout(task), work, native.stream(own[0]))


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, into: Partial | None = None) -> Partial:
    """`into` is a span of the rows of a contiguous FP32 result, with which this one is merged."""
    if task.packed and not task.packed.exact:
        operands.check_bounds(task.packed, q.shape[1], k.shape[1])
    out, lse = into or (_result(q, task, v.shape[3]), empty_lse(q))
    values, marks = transposed(VALUE, v, k, Tokens(), task)
    _run(FORWARD, [q], [k], [values], marks, [out], lse, task, into is not None)
    return Partial(out, lse)


def _query_side(grad: Tensor, q: Tensor, result: Partial, tokens: Tokens, task: Task) -> list[Tensor]:
    """The queries' summaries, q transposed, its marks, and grad transposed."""
    out, lse = with_dense_channels(result.out), result.lse.contiguous()
    summaries = lse.new_empty((*lse.shape[:2], _SUMMARIES, aligned(q.shape[1]) + _TILE))  # a tile starts anywhere
    inputs = native.heads(grad), native.heads(out), lse.data_ptr(), tokens.for_kernels(), _scales(task)
    made = [summaries, *transposed(QUERY, q, q, tokens, task), _empty_transposed(grad)]
    outputs = made[3].data_ptr(), summaries.data_ptr(), summaries.shape[-1]
    native.kernels.summarize_queries(*inputs, *outputs, native.stream(q))
    return made


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task, into: Tensor | None = None
) -> Gradients:
    """dq is added to `into`, which is FP32."""
    of_queries, of_keys = tokens_of(task)
    make = functools.partial(_query_side, grad, q, result, of_queries, task)
    (summaries, queries, query_marks, grads), _ = task.softmax.remembered([grad, q, *result], make)
    dq, dk, dv = _result(q, task) if into is None else into, _result(k, task), _result(v, task)
    keys, key_marks = transposed(KEY, k, k, of_keys, task)
    _run(QUERIES, [q, grad], [k, v], [keys], key_marks, [dq], summaries, task, into is not None)
    del keys
    _run(KEYS, [k, v], [q, grad], [queries, grads], query_marks, [dk, dv], summaries, task)
    return dq, dk, dv
