"""Tells onlookers what our blocks have run: torch's FlopCounterMode, and `explain`.

Our operations see padded operands, and some GEMMs pass no dispatcher at all. So while a dispatch mode watches, each
block also calls an operation that does nothing but carry its count.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils.flop_counter import register_flop_formula

from distfp8._torch import dispatch_disabled, dispatch_modes, even_in_a_checkpoint
from distfp8.export import traced_for_onnx
from distfp8.functional.attention_call import WHOLE, AttentionCall
from distfp8.functional.dense_config import DenseConfig
from distfp8.quantization.specs import Precision

_library = torch.library.Library("distfp8_flops", "DEF")


def _carrier(name: str) -> Callable[[int], None]:
    _library.define(f"{name}(SymInt flops) -> ()")
    _library.impl(name, lambda _flops: None, "CompositeExplicitAutograd")
    torch.library.register_fake(f"distfp8_flops::{name}", lambda _flops: None, lib=_library)
    packet = getattr(torch.ops.distfp8_flops, name)
    register_flop_formula(packet)(lambda flops, **_: flops)
    return packet.default


_linear, _attention = _carrier("linear"), _carrier("attention")


def watched() -> bool:
    return not is_dynamo_compiling() and dispatch_modes() > 0 and not is_compiling()


def count_dense_forward(config: DenseConfig, x: Tensor) -> None:
    if watched():
        tokens = math.prod(x.shape[:-1]) * config.linears[0].input_shares
        _linear(sum(2 * tokens * math.prod(each.shape) for each in config.linears))


def count_dense_backward(config: DenseConfig, dy: Tensor) -> None:
    if watched():
        tokens = math.prod(dy.shape[:-1]) * config.linears[-1].output_shares
        gemms = [each.needs.input + each.needs.weight for each in config.linears]
        gemms[0] += config.key.recomputes
        _linear(sum(2 * tokens * math.prod(each.shape) * count for each, count in zip(config.linears, gemms)))


def count_products(tokens: int, weights: int) -> None:
    if watched():
        _linear(2 * tokens * weights)


def packed_scores(queries: Tensor, keys: Tensor | None) -> int:
    """Of one head, from the documents' offsets. It waits for the device."""
    return int((queries.diff().long() * (queries if keys is None else keys).diff()).sum())


def attention_flops(call: AttentionCall) -> tuple[int, int]:
    """Forward and backward, as torch counts its own attention on this device: masked scores are included, and only
    the fused kernels of a GPU compute the scores a second time. Under context parallelism it is this rank's share."""
    config, (batch, queries, keys), offsets = call.config, call.sizes, call.fixed.cu_queries
    ranks = 1 if config.order == WHOLE else config.groups.size
    if offsets is None or offsets.is_meta or type(offsets) is not Tensor:
        scores = batch * queries * keys * ranks
    else:
        with dispatch_disabled():
            scores = packed_scores(offsets, call.fixed.cu_keys) * batch // ranks
    scoring, weighting = (2 * scores * config.heads * size for size in (config.head_dim_qk, config.head_dim_v))
    return scoring + weighting, (3 if call.q.is_cuda else 2) * scoring + 2 * weighting


def count_attention(call: AttentionCall, out: Tensor) -> None:
    """Now for the forward, and for each backward when it comes."""
    forward, backward = attention_flops(call)
    _attention(forward)
    if out.grad_fn is not None:
        out.grad_fn.register_prehook(lambda _grads: _attention(backward))


class LastRun:
    """What a layer's latest forward ran in.

    The compiler repeats these assignments after each call of a graph. It cannot do so for a symbolic size or a
    tensor from inside a checkpoint, so the sizes are those of the latest call in which they were constants."""

    dtype: torch.dtype | None = None  # None until it has run
    precision: Precision | None = None  # of linears; None outside FP8
    attention: int = 0  # an `Attention`
    tokens: int | None = None  # of the input, on this rank
    keys: int | None = None  # that each query meets, at most
    offsets: tuple[Tensor | None, Tensor | None] = (None, None)  # of packed queries and keys
    transformed: bool = False  # it ran as PyTorch's operations, under torch.func or forward-mode differentiation

    def note_linear(self, precision: Precision | None, x: Tensor, transformed: bool) -> None:
        if is_dynamo_compiling():
            even_in_a_checkpoint(_assign, self, precision, x, transformed)
        elif not (transformed and traced_for_onnx()):
            self.precision, self.transformed = precision, transformed
            self.dtype, self.tokens = x.dtype, x.shape[:-1].numel()

    def note_like(self, other: "LastRun") -> None:
        """For a linear that has run as part of another's block."""
        if is_dynamo_compiling():
            even_in_a_checkpoint(_assign_like, self, other)
        else:
            _assign_like(self, other)

    def note_attention(self, call: AttentionCall) -> None:
        if is_dynamo_compiling():
            even_in_a_checkpoint(_assign_attention, self, call)
        elif not traced_for_onnx():
            self.attention, self.dtype, (batch, queries, self.keys) = call.config.precision, call.q.dtype, call.sizes
            self.tokens, self.offsets = batch * queries, (call.fixed.cu_queries, call.fixed.cu_keys)


def _assign(run: LastRun, precision: Precision | None, x: Tensor, transformed: bool) -> None:
    run.precision, run.dtype, run.transformed = precision, x.dtype, transformed
    if has_static_value(tokens := math.prod(x.shape[:-1])):
        run.tokens = int(tokens)


def _assign_like(run: LastRun, other: LastRun) -> None:
    run.precision, run.dtype = other.precision, other.dtype
    run.transformed, run.tokens = other.transformed, other.tokens


def _assign_attention(run: LastRun, call: AttentionCall) -> None:
    run.attention, run.dtype, (batch, queries, keys) = call.config.precision, call.q.dtype, call.sizes
    tokens, keys = batch * queries, call.fixed.lengths[1] or keys
    if has_static_value(tokens) and has_static_value(keys):
        run.tokens, run.keys, run.offsets = int(tokens), int(keys), (None, None)
