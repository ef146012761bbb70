"""What a layer's latest forward ran in, for `explain`."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import has_static_value

from distfp8._torch import even_in_a_checkpoint
from distfp8.functional.attention_call import AttentionCall
from distfp8.quantization.specs import Precision


class LastRun:
    """The compiler repeats these assignments after each call of a graph. It cannot do so for a symbolic size or a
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
        else:
            self.precision, self.transformed = precision, transformed
            self.dtype, self.tokens = x.dtype, x.shape[:-1].numel()

    def note_attention(self, call: AttentionCall) -> None:
        if is_dynamo_compiling():
            even_in_a_checkpoint(_assign_attention, self, call)
        else:
            self.attention, self.dtype, (batch, queries, self.keys) = call.config.precision, call.q.dtype, call.sizes
            self.tokens, self.offsets = batch * queries, (call.fixed.cu_queries, call.fixed.cu_keys)


def _assign(run: LastRun, precision: Precision | None, x: Tensor, transformed: bool) -> None:
    run.precision, run.dtype, run.transformed = precision, x.dtype, transformed
    if has_static_value(tokens := math.prod(x.shape[:-1])):
        run.tokens = int(tokens)


def _assign_attention(run: LastRun, call: AttentionCall) -> None:
    run.attention, run.dtype, (batch, queries, keys) = call.config.precision, call.q.dtype, call.sizes
    tokens, keys = batch * queries, call.fixed.lengths[1] or keys
    if has_static_value(tokens) and has_static_value(keys):
        run.tokens, run.keys, run.offsets = int(tokens), int(keys), (None, None)
