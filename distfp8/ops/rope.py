"""Rotary position embeddings: each pair of channels (a, b) turns to (a cos - b sin, b cos + a sin), in FP32."""

from typing import Any

import torch
from torch import Tensor


def _pairs(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = tensor.shape[-1] // 2
    return (tensor[..., 0::2], tensor[..., 1::2]) if interleaved else (tensor[..., :half], tensor[..., half:])


def rotate_reference(t: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    turning = t[..., :width].to(cos.dtype)
    a, b = _pairs(turning, interleaved)
    quarter_turn = torch.stack([-b, a], -1 if interleaved else -2).flatten(-2)
    turned = (turning * cos + quarter_turn * sin).to(t.dtype)
    return turned if width == t.shape[-1] else torch.cat([turned, t[..., width:]], -1)


class _Rotate(torch.autograd.Function):
    """(a, b) to (a cos + b * from_b, b cos + a * from_a), with one FP32 temporary and only the tables saved."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, cos: Tensor, from_b: Tensor, from_a: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, from_b, from_a)
        ctx.interleaved, width = interleaved, cos.shape[-1]
        out, turning = t.new_empty(t.shape), t[..., :width]
        (a, b), (out_a, out_b) = _pairs(turning, interleaved), _pairs(out[..., :width], interleaved)
        a_cos, b_cos = _pairs(turning * cos, interleaved)
        torch.addcmul(a_cos, b, from_b, out=out_a)
        torch.addcmul(b_cos, a, from_a, out=out_b)
        if width < t.shape[-1]:
            out[..., width:] = t[..., width:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, from_b, from_a = ctx.saved_tensors
        return _Rotate.apply(grad, cos, from_a, from_b, ctx.interleaved), None, None, None, None


def rotate(t: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading channels of `t` by `angles`, which broadcast to them. The other channels pass through."""
    angles = angles.to(torch.promote_types(t.dtype, torch.float32))
    cos, sin = angles.cos(), angles.sin()
    # The compiler fuses the reference into one pass, and only the reference has a gradient for the angles.
    if torch.compiler.is_compiling() or angles.requires_grad:
        return rotate_reference(t, cos, sin, interleaved)
    sin_a, sin_b = _pairs(sin, interleaved)
    return _Rotate.apply(t, cos, -sin_a, sin_b, interleaved)
