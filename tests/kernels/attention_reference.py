"""Dense float64 attention, and a comparison against it. Tensors are [batch, tokens, heads, channels]."""

import torch

from distfp8.functional.attention_passes import attention_backward, attention_forward, saved_for_backward
from distfp8.kernels.attention.backends import BACKENDS
from tests.helpers import error, opcheck

TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.015, torch.bfloat16: 0.015}


def force(monkeypatch, backend):
    if backend == "cuDNN":  # which shares its switch with our kernel
        ours = BACKENDS["16-bit kernel"]._replace(objections=lambda *_: iter(["is not under test"]))
        monkeypatch.setitem(BACKENDS, "16-bit kernel", ours)
    for variable in ("NVTE_FUSED_ATTN", "NVTE_FLASH_ATTN", "NVTE_UNFUSED_ATTN"):
        monkeypatch.setenv(variable, str(int(variable == BACKENDS[backend].switch.name)))


def inputs(device, dtype, batch, queries, keys, heads=4, groups=2, channels=16, value_channels=None):
    """q, k, v and the output's gradient."""
    wide = value_channels or channels
    shapes = [(queries, heads, channels), (keys, groups, channels), (keys, groups, wide), (queries, heads, wide)]
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def window_mask(queries, keys, left=-1, right=-1, offset=0):
    """True where the query, at position row + offset, sees the key."""
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + offset)
    return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def dense(q, k, v, grad, visible, scale=None, kept=1.0):
    """Output, dq, dk, dv and log-sum-exp. `visible` and `kept` broadcast to [batch, heads, queries, keys]."""
    q, k, v = leaves = [tensor.detach().cpu().double().requires_grad_() for tensor in (q, k, v)]
    k, v = (tensor.repeat_interleave(q.shape[2] // tensor.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(~visible, -1e300).softmax(-1) * visible * kept
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    gradients = torch.autograd.grad(out, leaves, grad.cpu().double())
    return out.detach(), *gradients, scores.detach().masked_fill(~visible, -torch.inf).logsumexp(-1)


def through(layer, q, k, v, grad, qkv_format="bshd", **arguments):
    """A layer's output, dq, dk and dv, with the tensors stored in `qkv_format` on the way."""
    store, restore = {
        "bshd": (lambda t: t, lambda t: t),
        "sbhd": (lambda t: t.transpose(0, 1).contiguous(), lambda t: t.transpose(0, 1)),
        "thd": (lambda t: t[0], lambda t: t[None]),
    }[qkv_format]
    leaves = [store(tensor).detach().requires_grad_() for tensor in (q, k, v)]
    out = layer(*leaves, qkv_format=qkv_format, **arguments)
    assert out.dtype == q.dtype
    gradients = torch.autograd.grad(out, leaves, store(grad).flatten(-2))
    return [restore(tensor) for tensor in (out.detach().unflatten(-1, grad.shape[-2:]), *gradients)]


def assert_matches(got, want, dtype, case=""):
    for name, ours, exact in zip(("out", "dq", "dk", "dv"), got, want):
        if exact.norm() < 1e-9:  # as dq is where each query sees one key: no norm to measure against
            assert ours.shape == exact.shape and (ours.abs() < TOLERANCE[dtype]).all(), f"{name} {case}"
        else:
            assert error(ours, exact) < TOLERANCE[dtype], f"{name} {case}"


def opcheck_attention(grad, call, seed=None, **changes):
    """`changes` are to the call's config."""
    config, inputs = call.config._replace(**changes), [call.q, call.k, call.v, call.bias, call.sinks, seed, *call.fixed]
    opcheck(attention_forward, (config.digest, inputs, []))
    saved = saved_for_backward(inputs, attention_forward(config, (), tuple(inputs)))
    opcheck(attention_backward, (config.digest, [grad.flatten(-2), *saved], []))
