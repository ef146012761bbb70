"""Attention's two operations, on one rank or split among several, from the split into heads to their merged output.

In FP8 the inputs are quantized once, before anything travels, and are saved only so. The ranks that split a sequence
pool their ranges first, so they share their scales and none need travel.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.context_parallel import shards
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem, own_segments
from distfp8.context_parallel.ulysses import Ulysses
from distfp8.functional.attention_call import ALONE, WHOLE, AttentionCall, AttentionConfig, FixedTensors
from distfp8.functional.rope import separated
from distfp8.kernels.attention import quantized
from distfp8.kernels.attention.backends import Choice
from distfp8.kernels.attention.merge import Partial, Unwritten, accumulator_dtype
from distfp8.kernels.attention.operands import cropped, dense
from distfp8.kernels.attention.primitive import choose_backend
from distfp8.kernels.attention.quantized import Tokens
from distfp8.kernels.attention.sinks import sink_gradients, with_sinks
from distfp8.kernels.attention.task import Quantized
from distfp8.kernels.library import pass_operation
from distfp8.kernels.rope import Angles, Parts, RopeTable, can_sum, join_heads, split_heads
from distfp8.quantization.specs import Attention
from distfp8.settings import notice
from userbuffers import plan

Maybe = Tensor | None


def agreed_problem(call: AttentionCall, direction: str) -> Problem:
    """Collective, for sequences that are split."""
    config, layer, groups = call.config, call.fixed.layer, call.config.groups

    def describe() -> tuple[Problem, str]:
        problem = call.problem(groups)
        # There may be no backend, which must show while nothing is in flight. FP8's has been checked.
        if direction == "forward" and config.precision != Attention.FP8 and not settings.UNFUSED_ATTN():
            attention_backend(_with_heads(call, []))
        return problem, _statement(call, problem, groups, direction)

    problem = groups.agreed(describe, None if layer is None else int(layer))
    if shards.waiting:
        shards.note_attention(problem.queries)
    return problem


def _statement(call: AttentionCall, problem: Problem, groups: Groups, direction: str) -> str:
    config = call.config
    mode = "a2a" if groups.a2a_group else "all_gather" if groups.at_once else "p2p"
    score_mod = config.score_mod and f" with {config.score_mod}"
    clauses = [
        f"its {mode}{('', ' forward-only FP8', ' FP8')[config.precision]} {direction}{score_mod}",
        " against ".join(dict.fromkeys((problem.queries.summary, problem.keys.summary))),
        f"heads {[config.heads, config.head_dim_qk]} and {[config.kv_heads, config.head_dim_v]} of {call.q.dtype}",
        f"window ({config.left}, {config.right}){' from the bottom right' * config.bottom_right}",
        f"softmax_scale={config.scale:.7g}",
        f"dropout={config.dropout:g}",
        *([f"{settings.ULYSSES_FLOAT8.name}=1"] if groups.a2a_group and settings.ULYSSES_FLOAT8() else []),
        f"batch {call.sizes[0]}",
    ]
    return "; ".join(clauses)


def runner_of(call: AttentionCall, problem: Problem | None) -> Ring | Ulysses | Unwritten:
    if call.q.is_meta:
        return Unwritten()
    if problem is not None:
        return call.config.groups.runner(problem, call.q.device)
    return Ring.alone(call.segments(), call.config.window)


def attention_backend(call: AttentionCall) -> Choice:
    """The backend of a call or, if it is split, of this rank's own tokens. Nothing is computed or sent."""
    config, groups = call.config, call.config.groups
    segments = call.segments() if config.order == WHOLE else own_segments(call.problem(groups), groups.rank)
    q, k, v = config.batch_first(call.q, call.k, call.v)
    return choose_backend(q, k, v, segments, config.window, call.softmax())


def _call_of(config: AttentionConfig, inputs: Sequence[Any]) -> tuple[AttentionCall, Maybe]:
    q, k, v, bias, sinks, seed, *fixed = inputs
    return AttentionCall(config, FixedTensors(*fixed), q, k, v, bias, sinks), seed


def _shapes(function: Callable[[Any, Any], Any], config: AttentionConfig, tensors: Any) -> Any:
    """A pass on meta tensors, which has nothing to send and nothing to read."""
    with plan.shapes_only():
        return function((config._replace(order=WHOLE, a2a_group=ALONE, ring=ALONE), None), tensors)


def _split(mixed: Tensor, parts: Parts, angles: list[Angles]) -> list[Tensor]:
    return split_heads(mixed, parts, angles) if angles or not parts.are_views() else parts.cut(mixed)


def _with_heads(call: AttentionCall, angles: list[Angles]) -> AttentionCall:
    q, k, v = separated(call.q, call.k, call.v, call.config.parts, angles, _split)
    return call._replace(q=q, k=k, v=v)


def _copies(call: AttentionCall) -> list[Maybe]:
    """Those of q, k and v that `_with_heads` has made anew. The backward can make a view again."""
    config, rotates = call.config, call.fixed.query_angles is not None
    if config.runs:
        return [call.q, call.k, call.v] if rotates or not config.parts.are_views() else [None] * 3
    return [call.q, call.k, None] if rotates else [None] * 3


def _rotates_as_it_quantizes(call: AttentionCall) -> bool:
    fit = [quantized.can_rotate(call.q.dtype, each.table.shape[3]) for each in call.fixed.angles]
    return (
        call.config.precision != Attention.HIGH_PRECISION and bool(fit) and all(fit) and call.config.parts.are_views()
    )


def _rope_tables(call: AttentionCall, q: Tensor, k: Tensor) -> list[RopeTable | None]:
    config = call.config
    angles = [Angles(table, rows if rows is None else config.batch_first(rows)[0]) for table, rows in call.fixed.angles]
    return [RopeTable.of(each, x, config.interleaved) for each, x in zip(angles, (q, k))]


def _tokens(call: AttentionCall, problem: Problem | None, keys: bool) -> Tokens:
    """Where the documents and the padding lie among the queries, or the keys."""
    bounds, count, device = call.fixed.bounds[keys], call.sizes[1 + keys], call.q.device
    if bounds is None:
        return Tokens()
    if problem is None:
        return Tokens(bounds.contiguous() if len(bounds) > 1 else None)
    placement, rank, real = problem.keys if keys else problem.queries, call.config.groups.rank, None
    if not placement.rows(rank).are_all(count):
        real = plan.produce(partial(call.q.new_empty, count, dtype=torch.bool), placement.real_rows, rank, device)
    return Tokens(placement.bounds(rank, device) if len(placement.lengths) > 1 else None, real)


def _sides(call: AttentionCall, problem: Problem | None) -> tuple[Tokens, Tokens]:
    return _tokens(call, problem, False), _tokens(call, problem, True)


def _dequantized(
    config: AttentionConfig, operands: list[Tensor], scales: Tensor, sides: tuple[Tokens, Tokens], dtype: torch.dtype
) -> list[Tensor]:
    sizes = config.head_dim_qk, config.head_dim_qk, config.head_dim_v
    return [
        quantized.dequantize_heads(role, x, scales, sides[role != quantized.QUERY], dtype, sizes[role])
        for role, x in enumerate(operands)
    ]


def _check_seed(seed: Maybe, q: Tensor) -> None:
    if seed is not None and q.is_cuda and not seed.is_cuda and plan.guarded(torch.cuda.is_current_stream_capturing):
        raise RuntimeError(
            "A CUDA graph of compiled attention would repeat one mask of attention_dropout at every replay. "
            "Set attention_dropout=0, or capture attention without compiling it."
        )


def _forward(key: tuple[AttentionConfig, Problem | None], inputs: Sequence[Any]) -> Any:
    config, problem = key
    call, seed = _call_of(config, inputs)
    dtype, late = call.q.dtype, _rotates_as_it_quantizes(call)
    call = _with_heads(call, [] if late else call.fixed.angles)
    peaks = None
    if config.return_max_logit:
        peaks = call.q.new_full((config.heads,), -math.inf, dtype=accumulator_dtype(call.q))
    _check_seed(seed, call.q)
    softmax, share = call.softmax(seed, peaks=peaks), config.groups.maximum_
    runner, sinks, (q, k, v) = runner_of(call, problem), call.sinks, config.batch_first(call.q, call.k, call.v)
    scales, kept_out, kept = None, None, _copies(call)
    if config.precision != Attention.HIGH_PRECISION:
        sides, rope = _sides(call, problem), _rope_tables(call, q, k) if late else [None]
        q, k, v, scales = quantized.quantize_inputs(q, k, v, sides, share, softmax, rope, sinks is not None)
        kept = [q, k, v]
        del call  # with any copies that it holds
        if softmax.mask is not None:
            notice("FP8 attention does not cover arbitrary masks, so such calls multiply in their inputs' precision.")
            q, k, v = _dequantized(config, [q, k, v], scales, sides, dtype)
        else:
            softmax = softmax._replace(quantized=Quantized(scales, dtype))
    result = runner.forward(q, k, v, softmax)
    out, lse = result if sinks is None else with_sinks(result, sinks)
    if peaks is not None:
        share(peaks)
    if scales is not None and config.quantizes_output:
        width = quantized.widths_of(config.head_dim_qk, config.head_dim_v)[1]
        operand = quantized.AttentionOperand(quantized.OUTPUT, out, width, sides[0])
        (kept_out,) = quantized.quantize_heads([operand], scales)
    (out,) = config.as_given(cropped(out, config.head_dim_v))
    return dense(out, dtype).flatten(-2), lse.contiguous(), peaks, scales, kept_out, *kept


def _saved_call(config: AttentionConfig, tensors: Sequence[Any]) -> tuple[AttentionCall, Maybe]:
    _grad, _out, _lse, scales, *inputs = tensors
    if scales is not None:
        inputs[:3] = config.as_given(*inputs[:3])
    return _call_of(config, inputs)


def _bias_sums(call: AttentionCall, bias: Tensor, grad: Tensor) -> Tensor:
    """Clearing and rounding a whole bias in FP32 costs a third of the backward, and gains nothing on two terms."""
    short = call.fixed.cu_queries is None and math.prod(call.sizes) * call.config.heads <= 2 * bias.numel()
    short = short and call.config.order == WHOLE and bias.dtype == grad.dtype
    return grad.new_zeros(bias.shape, dtype=bias.dtype if short else accumulator_dtype(grad))


def _backward(key: tuple[AttentionConfig, Problem | None], tensors: Sequence[Any]) -> Any:
    (config, problem), (grad, out, lse, scales) = key, tensors[:4]
    call, seed = _saved_call(config, tensors)
    call = _with_heads(call, []) if scales is None else call
    dtype, bias, sinks = grad.dtype, call.bias, call.sinks
    dbias = None if bias is None or not config.learns_bias else _bias_sums(call, bias, grad)
    joins_sums = problem is None and config.runs > 0 and can_sum(dtype, config.head_dim_qk, call.fixed.angles)
    softmax = call.softmax(seed, bias_gradient=dbias)._replace(joins_sums=joins_sums)
    grad, q, k, v = config.batch_first(grad.unflatten(-1, (config.heads, -1)), call.q, call.k, call.v)
    if config.quantizes_output:
        tokens = _tokens(call, problem, False)
        out = quantized.dequantize_heads(quantized.OUTPUT, out, scales, tokens, dtype, config.head_dim_v)
    else:
        (out,) = config.batch_first(out.unflatten(-1, (config.heads, -1)))
    dsinks = sink_gradients(grad, Partial(out, lse), sinks) if sinks is not None and config.learns_sinks else None
    if config.precision == Attention.FP8 and softmax.mask is None:
        tokens, share = _tokens(call, problem, False), config.groups.maximum_
        grad, scales = quantized.quantize_gradient(grad, v, scales, tokens, share, softmax)
        softmax = softmax._replace(quantized=Quantized(scales, dtype))
    elif scales is not None:
        q, k, v = _dequantized(config, [q, k, v], scales, _sides(call, problem), dtype)
    gradients = runner_of(call, problem).backward(grad, q, k, v, Partial(out, lse), softmax)
    del grad, q, k, v, out  # any copies, before the join allocates
    return *_joined(call, gradients, dtype), None if bias is None or dbias is None else dbias.to(bias.dtype), dsinks


def _joined(call: AttentionCall, gradients: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Maybe]:
    """The transpose of the prologue."""
    config, angles, parts = call.config, call.fixed.angles, call.config.parts
    dq, dk, dv = config.as_given(*map(cropped, gradients, (config.head_dim_qk, config.head_dim_qk, config.head_dim_v)))
    if config.runs:
        return join_heads([dq, dk, dv], parts, angles, dtype).flatten(-2), None, None
    if angles:
        dq, dk = (join_heads([x], parts.alone(x), [own], dtype) for x, own in ((dq, angles[0]), (dk, angles[-1])))
    return [dense(x, dtype) for x in (dq, dk, dv)]


def _run(function: Callable[[Any, Any], Any], config: AttentionConfig, problem: Problem | None, tensors: Any) -> Any:
    """A split of several documents seldom comes again, and a plan would keep its tables on the GPU."""
    if config.planned and (problem is None or len(problem.keys.lengths) == 1):
        return plan.run(function, (config, problem), tensors)
    return function((config, problem), tensors)


@pass_operation(partial(_shapes, _forward), results=8)
def attention_forward(config: AttentionConfig, _handles: Any, inputs: Any) -> Any:
    """From q, k, v, the bias, the sinks, dropout's seed and the `FixedTensors`.

    It gives the output, its log-sum-exp and each head's largest logit. Then, for the backward, FP8's scales, and what
    stands for the output, q, k and v if those themselves do not. Quantized tensors have the batch first.
    """
    problem = None if config.order == WHOLE else agreed_problem(_call_of(config, inputs)[0], "forward")
    return _run(_forward, config, problem, inputs)


@pass_operation(partial(_shapes, _backward), results=5)
def attention_backward(config: AttentionConfig, _handles: Any, tensors: Any) -> Any:
    """From the output's gradient and what is `saved_for_backward`, to those of q, k, v, the bias and the sinks."""
    problem = None if config.order == WHOLE else agreed_problem(_saved_call(config, tensors)[0], "backward")
    return _run(_backward, config, problem, tensors)


def saved_for_backward(inputs: Sequence[Maybe], results: Sequence[Maybe]) -> list[Maybe]:
    (out, lse, _peaks, scales, kept_out, kept_q, kept_k, kept_v), (q, k, v, *rest) = results, inputs
    operands = (q, k, v) if kept_q is None else (kept_q, kept_k, v if kept_v is None else kept_v)
    return [out if kept_out is None else kept_out, lse, scales, *operands, *rest]
