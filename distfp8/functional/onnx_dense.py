"""A dense block for ONNX: its reference, with each GEMM's operands rounded as the recipe rounds them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.export import refuse_export
from distfp8.functional.dense_config import DenseKey, Inputs, Tensors
from distfp8.functional.dense_reference import dense_reference
from distfp8.kernels.library import unwatched
from distfp8.kernels.matrix import BLOCK, blocks_in, current_scale, first_scale
from distfp8.kernels.quantizer import Quantizer
from distfp8.quantization.cast import begin
from distfp8.quantization.slots import INPUT, WEIGHT, table
from distfp8.quantization.specs import PRECISIONS


def _delayed_scale(handle: Tensor, role: int, device: torch.device) -> float | None:
    """That of a forward without gradients: None while it warms up, and 0 if no amax has gone into it."""
    stored, provisional, _ = begin(table.slots[int(handle)].linear, role, device, trains=False)
    scale = provisional if stored is None else stored
    return None if scale is None else float(scale)


def _scale(amax: Tensor, quantizer: Quantizer) -> Tensor:
    scale = current_scale(amax.clamp(min=quantizer.epsilon), quantizer.dtype, power_of_two=False)
    if not quantizer.power_of_two:
        return scale
    nearest = 2 ** scale.log2().round()  # ONNX cannot mask a float's bits
    return torch.where(nearest > scale, nearest / 2, nearest)


def _through_fp8(x: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    zero, node = torch.zeros((), device=x.device).to(dtype), torch.onnx.ops.symbolic
    data = node("QuantizeLinear", (x, scale_inv, zero), dtype=dtype, shape=x.shape)
    return node("DequantizeLinear", (data, scale_inv, zero), dtype=x.dtype, shape=x.shape)


def _in_blocks(x: Tensor, quantizer: Quantizer) -> Tensor:
    height, (rows, columns) = quantizer.block_height, x.shape
    whole = pad(x, (0, -columns % BLOCK, 0, 0 if height == 1 else -rows % height))
    blocks = whole.reshape(-1, height, blocks_in(columns), BLOCK)
    scale = _scale(blocks.abs().amax((1, 3), keepdim=True), quantizer)
    rounded = _through_fp8(blocks * scale, x.new_ones(()), quantizer.dtype) / scale
    return rounded.reshape(whole.shape)[:rows, :columns]


def _rounded(x: Tensor, quantizer: Quantizer, delayed: float | None) -> Tensor:
    values = x.float()
    if quantizer.block_height:
        return _in_blocks(values.reshape(-1, x.shape[-1]), quantizer).reshape(x.shape).to(x.dtype)
    if delayed:
        scale = values.new_full((), delayed)
    else:
        amax = values.abs().max()
        scale = _scale(amax, quantizer) if delayed is None else first_scale(amax, quantizer.dtype)
    return _through_fp8(values, scale.reciprocal(), quantizer.dtype).to(x.dtype)


def dense_for_onnx(key: DenseKey, handles: Tensors, flat: Any) -> Tensor:
    if any([each.parallel is not None for each in key.linears]):
        refuse_export("a tensor-parallel layer", "Load its checkpoint into a layer on one rank, and export that")
    if key.precision is None:
        return dense_reference(key, flat)
    precision, linears = PRECISIONS[key.precision], Inputs.take(key, iter(flat)).linears

    def rounded(linear: int, role: int, x: Tensor) -> Tensor:
        stored = linears[linear].scale_inv if role == WEIGHT else None
        if stored is not None and (stored.dim() == 2) == precision.blocks:
            return x
        keeps = precision.delayed and stored is None
        delayed = unwatched(_delayed_scale, handles[linear], role, x.device) if keeps else None
        return _rounded(x, precision.quantizers[role], delayed)

    return dense_reference(key, flat, cast=lambda i, x, weight: (rounded(i, INPUT, x), rounded(i, WEIGHT, weight)))
