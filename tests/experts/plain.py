"""Experts as a plain loop, and the routings that break other implementations."""

import torch
import torch.nn.functional as F

from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error

RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling(), "block": Float8BlockScaling()}
FP8_NOISE = 0.13  # of three roundings in a row, two of them to E5M2
LIMIT = 3.0  # of clamped SwiGLU. The slope jumps there, so few values may lie within a rounding of it
ROUTINGS = ["even", "empty", "hot", "stray"]


def _clamped(gate, up):
    gate, up = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


GATED = {"swiglu": lambda g, u: F.silu(g) * u, "geglu": lambda g, u: F.gelu(g, approximate="tanh") * u}
GATED["clamped_swiglu"] = _clamped
PLAIN = {"srelu": lambda x: x.relu().square(), "silu": F.silu}


def plainly(x, index, weights, w1, w2, b1=None, b2=None, activation="swiglu", interleaved=False, transposed=False):
    """In FP64 on a CPU, and in FP32 on a GPU."""
    dtype = torch.float32 if x.is_cuda and x.dtype != torch.float64 else torch.float64
    shape, x = x.shape, x.flatten(0, -2).to(dtype)
    index, weights = index.flatten(0, -2), weights.flatten(0, -2).to(dtype)
    out, (w1, w2) = torch.zeros_like(x), (w1.mT, w2.mT) if transposed else (w1, w2)
    for expert, (up, down) in enumerate(zip(w1.unbind(), w2.unbind())):
        tokens, routes = (index == expert).nonzero(as_tuple=True)
        h = F.linear(x[tokens], up.to(dtype), None if b1 is None else b1[expert].to(dtype))
        halves = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1)
        a = PLAIN[activation](h) if activation in PLAIN else GATED[activation](*halves)
        y = F.linear(a, down.to(dtype), None if b2 is None else b2[expert].to(dtype))
        out = out.index_add(0, tokens, y * weights[tokens, routes, None])
    return out.view(shape)


def parameters_of(layer):
    names = ["fc1_weight", "fc2_weight"] + ["fc1_bias", "fc2_bias"] * layer.use_bias
    return [getattr(layer, name) for name in names]


def routes(kind, tokens, experts, top_k, device):
    """`stray` repeats experts, and names some that do not exist. Weights reach 2.5, as DeepSeek-V3's do."""
    logits = torch.randn(tokens, experts)
    if kind == "empty":
        logits[:, 1::2] -= 100
    logits[:, experts // 2] += 100 * (kind == "hot")
    index = logits.topk(top_k).indices
    if kind == "stray":
        index = torch.randint(-2, experts + 2, (tokens, top_k))
        index[::7, 0] += 2**32
    return index.to(device), (2.5 * torch.rand(tokens, top_k)).to(device).requires_grad_()


def results(out, dy, *leaves):
    return out.detach(), *torch.autograd.grad(out, leaves, dy.to(out.dtype), materialize_grads=True)


def assert_close(got, want, limit):
    errors = [error(*pair) for pair in zip(got, want, strict=True)]
    assert all(each <= limit for each in errors), errors


def spoil_free_memory(device):
    """Whatever is allocated next holds NaN."""
    if device == "cuda":
        torch.cuda.empty_cache()
        sizes = [1 << 19] * 64 + [1 << 28]
        [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
