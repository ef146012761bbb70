"""Attention under an FP8 recipe. The inputs are quantized once, before anything travels, and only bytes are saved.

The ranks that split a sequence pool their ranges first, so they share their scales and none need travel.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.blocks.attention_call import AttentionCall, AttentionConfig
from distfp8.blocks.attention_runner import agreed_problem, runner_of
from distfp8.ops.attention import Partial, Quantized
from distfp8.ops.attention.quantized import Scales, dequantize, quantize_gradient, quantize_inputs, width_of
from distfp8.ops.library import operation


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, config: list[int], *_: Any) -> tuple[Tensor, ...]:
    shapes = [x.shape[:3] for x in AttentionConfig(*config).batch_first(q, k, v)]
    (batch, tokens, heads), key_heads = shapes[0], k.shape[2]
    return (
        q.new_empty(q.shape),
        q.new_empty(batch, heads, tokens, dtype=torch.float32),
        *(q.new_empty(*shape, width_of(q.shape[3]), dtype=torch.int8) for shape in shapes),
        q.new_empty(key_heads, heads // key_heads + 3, dtype=torch.float32),
    )


@operation(_forward_fake)
def fp8_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, its log-sum-exp, the inputs' bytes with the batch first, and their scales."""
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, *masks)
    softmax, problem = call.softmax(seed), agreed_problem(call, "FP8 forward")
    runner, (q, k, v) = runner_of(call, problem), call.config.batch_first(q, k, v)
    q8, k8, v8, scales = quantize_inputs(q, k, v, call.real_tokens(problem), call.config.groups.maximum_)
    quantized = Quantized(Scales.of(scales).forward(scale, dropout), q.dtype)
    out, lse = runner.forward(q8, k8, v8, softmax._replace(quantized=quantized))
    return call.results(q.dtype, out[..., : v.shape[3]])[0], lse.contiguous(), q8, k8, v8, scales


def _backward_fake(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scales: Tensor, config: list[int], *_: Any
) -> tuple[Tensor, ...]:
    return tuple(out.new_empty(*x.shape[:3], out.shape[3]) for x in AttentionConfig(*config).batch_first(q, k, v))


@operation(_backward_fake)
def fp8_attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Tensor,
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
    in_fp8: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Otherwise it runs in the output's dtype, on the values that the bytes stand for."""
    described = AttentionConfig(*config)
    stored_q, stored_k, stored_v = described.batch_first(q, k, v)
    call = AttentionCall(stored_q, stored_k, stored_v, described, scale, dropout, *masks)
    softmax, problem = call.softmax(seed), agreed_problem(call, "FP8 backward" if in_fp8 else "backward")
    runner, (grad, out), steps = runner_of(call, problem), call.config.batch_first(grad, out), Scales.of(scales)
    if in_fp8:
        grad, *sizes = quantize_gradient(grad, k.shape[2], call.real_tokens(problem)[0], call.config.groups.maximum_)
        softmax = softmax._replace(quantized=Quantized(steps.backward(scale, dropout, *sizes), out.dtype))
    else:
        q, k, v = dequantize(q, k, v, steps, out.dtype, out.shape[3])
    gradients = runner.backward(grad, q, k, v, Partial(out, lse), softmax)
    dq, dk, dv = call.results(out.dtype, *(each[..., : out.shape[3]] for each in gradients))
    return dq, dk, dv


class Fp8Attention(torch.autograd.Function):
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
        fp8_backward: bool,
    ) -> Tensor:
        results = fp8_attention_forward(q, k, v, list(config), scale, dropout, seed, masks)
        ctx.save_for_backward(*results, seed, *masks)
        ctx.config, ctx.scale, ctx.dropout, ctx.fp8_backward = config, scale, dropout, fp8_backward
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, scales, seed, *masks = ctx.saved_tensors
        options = (list(ctx.config), ctx.scale, ctx.dropout, seed, masks, ctx.fp8_backward)
        return *fp8_attention_backward(grad, out, lse, q, k, v, scales, *options), *[None] * 6
