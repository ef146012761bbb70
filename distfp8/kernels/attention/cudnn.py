"""cuDNN's attention, through aten. It takes [batch, heads, tokens, head_dim] views of any layout."""

from functools import partial

import torch
from torch import Tensor

from distfp8._torch import cudnn_backward, cudnn_forward
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import aligned, cropped, empty_like, strides_like, width_of
from distfp8.kernels.attention.task import Gradients, Task
from userbuffers import plan


def _operands(width: int, *tensors: Tensor) -> list[Tensor]:
    return [aligned(tensor, width).transpose(1, 2) for tensor in tensors]


def _laid_out_like(query: Tensor, tensor: Tensor) -> Tensor:
    """Dense, in the order of `query`'s strides, as the forward's output is.

    aten caches its backward plans by the strides of q, k and v alone. An output or a gradient in another
    layout than last time would be read with the old strides.
    """
    alike = [
        size == 1 or ours == theirs
        for size, ours, theirs in zip(query.shape, tensor.stride(), strides_like(query, query.shape))
    ]
    return tensor if all(alike) else empty_like(query).copy_(tensor)


def _forward(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = cudnn_forward(query, key, value, None, True, 0.0, causal, False, scale=scale)
    return out, lse.reshape(query.shape[:3])


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    query, key, value = _operands(width_of(q, v), q, k, v)
    arguments = query, key, value, task.band.high is not None, task.softmax.scale
    out, lse = plan.produce(lambda: (empty_like(query), empty_lse(q)), _forward, *arguments)
    return Partial(cropped(out.transpose(1, 2), v.shape[3]), lse)


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    d_out, query, key, value, out = _operands(width_of(q, v), grad, q, k, v, result.out)
    # cuDNN's plan fixes the strides of `lse`, and wants its address aligned to 16 bytes.
    lse = result.lse.contiguous()
    lse = (lse.clone() if lse.data_ptr() % 16 else lse).view(*lse.shape, 1)
    tensors = _laid_out_like(query, d_out), query, key, value, _laid_out_like(query, out), lse
    philox = q.new_empty((), dtype=torch.int64)  # its seed and offset, which are not read without dropout
    options = None, None, None, q.shape[1], k.shape[1], 0.0, task.band.high is not None  # no bias, packing or dropout
    run = partial(cudnn_backward, scale=task.softmax.scale)
    gradients = plan.produce(
        lambda: list(map(empty_like, (query, key, value))), run, *tensors, philox, philox, *options
    )
    dq, dk, dv = (cropped(each.transpose(1, 2), x.shape[3]) for each, x in zip(gradients, (q, k, v)))
    return dq, dk, dv
