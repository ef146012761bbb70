"""cuDNN's attention, through aten. It takes [batch, heads, tokens, channels] views of any layout."""

import torch
from torch import Tensor

from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.operands import aligned, common_width, cropped
from distfp8.kernels.attention.task import Gradients, Task

_aten = torch.ops.aten


def _operands(width: int, *tensors: Tensor) -> list[Tensor]:
    return [aligned(tensor, width).transpose(1, 2) for tensor in tensors]


def _laid_out_like(query: Tensor, tensor: Tensor) -> Tensor:
    """Dense, in the order of `query`'s strides, as the forward's output is.

    aten caches its backward plans by the strides of q, k and v alone. An output or a gradient in another
    layout than last time would be read with the old strides.
    """
    order = sorted(range(4), key=query.stride().__getitem__, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else torch.empty_like(query).copy_(tensor)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Partial:
    softmax, causal = task.softmax, task.band.high is not None
    query, key, value = _operands(common_width(q, v), q, k, v)
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention.default(
        query, key, value, None, True, 0.0, causal, False, scale=softmax.scale
    )
    return Partial(cropped(out.transpose(1, 2), v), lse.reshape(query.shape[:3]))


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task) -> Gradients:
    softmax, causal = task.softmax, task.band.high is not None
    d_out, query, key, value, out = _operands(common_width(q, v), grad, q, k, v, result.out)
    # Fresh tensors: the plan fixes the strides of `lse`, and wants every address aligned to 16 bytes.
    lse = result.lse.unsqueeze(-1).clone(memory_format=torch.contiguous_format)
    seed, offset = q.new_empty(2, dtype=torch.int64)  # not read without dropout
    dq, dk, dv = _aten._scaled_dot_product_cudnn_attention_backward.default(
        _laid_out_like(query, d_out),
        query,
        key,
        value,
        _laid_out_like(query, out),
        lse,
        philox_seed=seed,
        philox_offset=offset,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[1],
        max_k=k.shape[1],
        dropout_p=0.0,
        is_causal=causal,
        scale=softmax.scale,
    )
    return cropped(dq.transpose(1, 2), q), cropped(dk.transpose(1, 2), k), cropped(dv.transpose(1, 2), v)
