"""The QKV split with RoPE, and dropout, at Llama's sizes, for bench_kernels.py to time."""

import sys
from collections.abc import Callable, Sequence

import timing
import torch
from torch import Tensor

from distfp8 import RotaryPositionEmbedding
from distfp8.kernels.attention.quantized import Tokens, dequantize_heads, quantize_inputs
from distfp8.kernels.attention.task import Softmax
from distfp8.kernels.dropout import dropout, dropout_reference
from distfp8.kernels.rope import Angles, Parts, RopeTable, join_heads, join_reference, split_heads, split_reference

TOKENS, HEADS, CHANNELS, HIDDEN = 8192, (32, 8, 8), 128, 4096

Case = tuple[int, Callable[[], object]]
Call = Callable[[Tensor], Sequence[Tensor]]


def _inputs(*shape: int) -> Sequence[Tensor]:
    """Calls take turns over them, so that none is found in L2."""
    return torch.randn(4, *shape, device="cuda", dtype=torch.bfloat16).unbind()


def _checked(name: str, moved: int, inputs: Sequence[Tensor], call: Call, reference: Call) -> dict[str, Case]:
    for got, want in zip(call(inputs[0]), reference(inputs[0]), strict=True):
        if not (error := (got.float() - want.float()).norm() / want.float().norm()) < 1e-3:
            sys.exit(f"{name} is off its reference by {error:.2g}.")
    return {name: (moved, timing.in_turns(call, inputs))}


def _rope_cases(name: str, inputs: Sequence[Tensor], groups: int, table: Tensor | None) -> dict[str, Case]:
    parts, moved = Parts(groups, 0, False, HEADS), 2 * inputs[0].nbytes + (0 if table is None else table.nbytes)
    angles = [] if table is None else [Angles(table, None)]
    grads = {x: split_heads(x, parts, []) for x in inputs}
    return _checked(
        f"QKV split{name}",
        moved,
        inputs,
        lambda x: split_heads(x, parts, angles),
        lambda x: split_reference(x, parts, angles),
    ) | _checked(
        f"QKV join{name}",
        moved,
        inputs,
        lambda x: [join_heads(grads[x], parts, angles)],
        lambda x: [join_reference(grads[x], parts, angles)],
    )


def _quantizing_cases(inputs: Sequence[Tensor], table: Tensor) -> dict[str, Case]:
    """FP8 attention's operands. Each counts what its passes must move, and its time includes the small kernels."""
    parts, batches = Parts(1, 1, False, HEADS), [x.transpose(0, 1) for x in inputs]

    def quantized(heads: Sequence[Tensor], rope: RopeTable | None = None) -> Sequence[Tensor]:
        q, k, v = heads
        return quantize_inputs(q, k, v, (Tokens(), Tokens()), lambda _: None, Softmax(CHANNELS**-0.5), [rope])

    calls: dict[str, Call] = {
        "QKV quantize": lambda x: quantized(parts.cut(x)),
        "QKV split and RoPE, then quantize": lambda x: quantized(split_heads(x, parts, [Angles(table, None)])),
        "QKV quantize with RoPE": lambda x: quantized(parts.cut(x), RopeTable.of(Angles(table, None), x, False)),
    }
    for name, call in calls.items():
        *operands, scales = call(batches[0])
        exact = split_reference(batches[0].float(), parts, [Angles(table, None)] if "RoPE" in name else [])
        for role, want in enumerate(exact):
            miss = dequantize_heads(role, operands[role], scales, Tokens(), torch.float32, CHANNELS) - want
            # Quantized K has lost its centre.
            if not (error := (miss - miss.mean(1, keepdim=True)).norm() / want.norm()) < (0.015, 0.015, 0.03)[role]:
                sys.exit(f"{name} is off its reference by {error:.2g} in {'QKV'[role]}.")
    size = inputs[0].nbytes
    passes = 2 * size + size // 2  # a read to measure, and a read and a write of bytes to cast
    # The angles count once. The RoPE table, which is as large, is written and read within L2.
    moved = passes, passes + 2 * size + table.nbytes, passes + table.nbytes
    return {name: (nbytes, timing.in_turns(call, batches)) for (name, call), nbytes in zip(calls.items(), moved)}


def _dropout_cases() -> dict[str, Case]:
    inputs, seed = _inputs(2, TOKENS, HIDDEN), torch.tensor([7], device="cuda")
    size = inputs[0][0].nbytes
    return _checked(
        "dropout",
        2 * size,
        inputs,
        lambda x: [dropout(x[0], seed, 0, 0.1)],
        lambda x: [dropout_reference(x[0], seed, 0, 0.1)],
    ) | _checked(
        "dropout and residual",
        3 * size,
        inputs,
        lambda x: [dropout(x[0], seed, 0, 0.1, x[1])],
        lambda x: [dropout_reference(x[0], seed, 0, 0.1, x[1])],
    )


def cases() -> dict[str, tuple[int, Callable[[], object]]]:
    """By name, the bytes that a call reads and writes, and the call."""
    inputs = _inputs(TOKENS, 1, sum(HEADS), CHANNELS)
    table = RotaryPositionEmbedding(CHANNELS, rotary_base=500_000).cuda()(TOKENS)
    return {
        **_rope_cases(" and RoPE", inputs, 1, table),
        **_rope_cases(" and RoPE, by group", inputs, HEADS[1], table),
        **_rope_cases(", by group", inputs, HEADS[1], None),
        **_quantizing_cases(inputs, table),
        **_dropout_cases(),
    }
