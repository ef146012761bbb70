"""Quantized attention in PyTorch's operations, rounding as the kernels do: their specification and the CPU path."""

import math

import torch
from torch import Tensor

from distfp8.kernels.attention import plain
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.quantized import tokens_of
from distfp8.kernels.attention.quantized_scales import BACKWARD_BITS, HeadScales
from distfp8.kernels.attention.quantized_tokens import from_integers
from distfp8.kernels.attention.task import Gradients, Task
from distfp8.kernels.matrix import E4M3, E5M2

CHORD_EXCESS = 0.0572  # in bits, on average; csrc/attention/heads.cuh explains it
FORWARD_BITS = 15.7  # that E4M3's bytes span


def _e4m3_power(logits: Tensor) -> Tensor:
    """Eighths of a bit, counted from a whole bit below the row's maximum, and read as E4M3."""
    base = (logits.amax(-1, keepdim=True) - FORWARD_BITS).ceil_().clamp_(min=-200)
    codes = logits.sub_(base).mul_(8).add_(0.5).clamp_(min=0).to(torch.uint8)
    return codes.view(E4M3).float().mul_(base.add_(7).exp2_().mul_(2**-CHORD_EXCESS))


def _fp32_power(logits: Tensor) -> Tensor:
    return logits.add_(127 - CHORD_EXCESS).clamp_(0, 160).mul_(2**23).int().view(torch.float32)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).float()


def _unpacked(q: Tensor, task: Task) -> tuple[HeadScales, Tensor, Task]:
    """The queries' scales, and queries that give the logits under a scale of 1."""
    assert task.softmax.quantized is not None
    scales = tokens_of(task)[0].scales(task.softmax.quantized.scales, q)
    return scales, q * (scales.score * math.log(2)), task._replace(softmax=task.softmax._replace(scale=1.0))


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    scales, queries, unit = _unpacked(from_integers(q), task)
    out, lse = plain.forward(queries, from_integers(k), v.view(E4M3).float(), unit, _e4m3_power)
    centre = torch.where(lse.transpose(1, 2)[..., None] == -math.inf, 0, scales.value_centre[..., : v.shape[3]])
    return Partial(out * (scales.output_step * (1 - task.softmax.dropout)) + centre, lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    q, k = from_integers(q), from_integers(k)
    (scales, queries, unit), keep, heads = _unpacked(q, task), 1 - task.softmax.dropout, k.shape[2]
    grad, gain = grad.view(E4M3).float(), scales.weight_gradient * keep
    out = torch.nn.functional.pad(result.out.float(), (0, v.shape[3] - result.out.shape[3]))
    scaled = Partial((out - scales.value_centre[..., : v.shape[3]]) * (scales.expectation / gain), result.lse)
    tiles = plain.score_gradients(
        grad * (gain * 2**BACKWARD_BITS), queries, k, v.view(E4M3).float(), scaled, unit, _fp32_power
    )
    assert task.softmax.quantized is not None
    of_keys = tokens_of(task)[1].scales(task.softmax.quantized.scales, k)
    planes = _rounded(q * scales.query_gain, E4M3), _rounded(k * of_keys.key_gain, E4M3), grad
    queries, keys, grads = (plain.grouped(x, heads) for x in planes)
    dq, dk, dv = torch.zeros_like(queries), torch.zeros_like(keys), keys.new_zeros(*keys.shape[:2], v.shape[3])
    for down, across, weights, d_scores in tiles:
        d_scores = _rounded(d_scores, E5M2)
        dq[:, down] += d_scores @ keys[:, across]
        dk[:, across] += d_scores.mT @ queries[:, down]
        dv[:, across] += _rounded(weights * (keep * 2**BACKWARD_BITS), E5M2).mT @ grads[:, down]
    return (
        plain.ungrouped(dq, q) * scales.query_result * scales.balance[..., : q.shape[3]],
        plain.ungrouped(dk, k) * of_keys.key_result / of_keys.balance[..., : k.shape[3]],
        plain.ungrouped(dv, v) * of_keys.value_result,
    )
