"""Whether the layers compute the right numbers on this device, by whichever backends they take."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.attention.dot_product import DotProductAttention
from distfp8.doctor.tables import FAILED, PASSED, Row, Table, failure
from distfp8.module.mlp import LayerNormMLP
from distfp8.quantization.stack import autocast
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe

_WIDTH = 256
_LIMITS = {False: 0.02, True: 0.15}  # in BF16 and in FP8: above what rounding gives, and far below a wrong result

Function = Callable[..., Tensor]


def relative_error(got: Tensor, want: Tensor) -> float:
    return ((got.double() - want.double()).norm() / want.double().norm()).nan_to_num(torch.inf).item()


def _worst_error(layer: Function, exact: Function, inputs: Sequence[Tensor], recipe: Recipe | None) -> float:
    """Of the output and the inputs' gradients."""
    ours, in_fp32 = ([each.to(dtype).requires_grad_() for each in inputs] for dtype in (torch.bfloat16, torch.float32))
    with autocast(recipe is not None, recipe=recipe):
        got = layer(*ours)
    want, dy = exact(*in_fp32), torch.randn_like(got)
    found = [got, *torch.autograd.grad(got, ours, dy)], [want, *torch.autograd.grad(want, in_fp32, dy.float())]
    return max(map(relative_error, *found))


def _mlp(device: torch.device, recipe: Recipe | None) -> float:
    layer = LayerNormMLP(
        _WIDTH,
        2 * _WIDTH,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        params_dtype=torch.bfloat16,
        device=device,
    )
    first, second = (layer.get_parameter(name).float() for name in ("fc1_weight", "fc2_weight"))

    def exact(x: Tensor) -> Tensor:
        gate, value = F.linear(F.rms_norm(x, [_WIDTH], eps=1e-5), first).chunk(2, -1)
        return F.linear(F.silu(gate) * value, second)

    return _worst_error(layer, exact, [torch.randn(384, _WIDTH, device=device).bfloat16().float()], recipe)


def _attention(device: torch.device, recipe: Recipe | None) -> float:
    def exact(*heads: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in heads)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    tokens, heads = (8192, 16) if device.type == "cuda" else (384, 2)  # on a GPU, less would stay in 16 bits
    inputs = torch.randn(3, 1, tokens, heads, 128, device=device).bfloat16().float().unbind()
    return _worst_error(DotProductAttention(heads, 128, qkv_format="bshd"), exact, inputs, recipe)


def _row(name: str, check: Callable[[Recipe | None], float], recipe: Recipe | None) -> Row:
    torch.manual_seed(0)
    try:
        error, limit = check(recipe), _LIMITS[recipe is not None]
    except Exception as raised:
        return name, "", failure(raised)
    return name, f"{error:.3f}", PASSED if error <= limit else f"{FAILED}: above {limit}"


def checks(device: torch.device) -> Table:
    mlp, attention = partial(_mlp, device), partial(_attention, device)
    rows = [
        _row("MLP, BF16", mlp, None),
        _row("MLP, delayed scaling", mlp, DelayedScaling()),
        _row("MLP, current scaling", mlp, Float8CurrentScaling()),
        _row("MLP, block scaling", mlp, Float8BlockScaling()),
        _row("attention, BF16", attention, None),
        _row("attention, FP8", attention, Float8CurrentScaling(fp8_dpa=True)),
    ]
    return Table("Forward and backward, against FP32", ("layer", "error", "check"), rows)
