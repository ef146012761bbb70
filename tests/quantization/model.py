"""FP8 scaling's formulas in plain PyTorch, and the small steps that the tests share."""

import functools
import math

import torch

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8CurrentScaling, Format
from tests.helpers import same_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling(amax_history_len=4)}
# The tensor cores add in a short accumulator. A wrong scale changes every rounding, which costs 0.02 or more.
GEMM_ERROR = {"cpu": 1e-5, "cuda": 2e-3}

mesh_of = functools.cache(te.init_distributed)  # each new group costs NCCL seconds, and GPU memory for good


def rounded(x, scale, dtype):
    limit = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-limit, limit).to(dtype).double() / scale.double()


def current_scale(x, dtype, power_of_two=False, epsilon=0.0):
    scale = torch.tensor(torch.finfo(dtype).max) / x.abs().max().float().clamp(min=epsilon)
    return torch.tensor(2.0 ** math.floor(math.log2(scale))) if power_of_two else scale


def first_scale(x, dtype):
    fits = {E4M3: 2**-1, E5M2: 2**-5}[dtype] <= x.abs().max() <= torch.finfo(dtype).max
    return torch.tensor(1.0) if fits else current_scale(x, dtype)


def formats(recipe):
    return E4M3, E4M3, E5M2 if recipe.fp8_format is Format.HYBRID else E4M3


def products(tensors, scales, recipe):
    """y, dx and dw from x, w and dy."""
    x, w, dy = map(rounded, tensors, scales, formats(recipe))
    return x @ w.t(), dy @ w, dy.t() @ x


class History:
    """One tensor under delayed scaling, kept as Transformer Engine keeps it: row 0 is now, and the newest is last."""

    def __init__(self, recipe, dtype):
        self.recipe, self.dtype, self.steps = recipe, dtype, 0
        self.rows, self.scale = torch.zeros(recipe.amax_history_len, 1), torch.tensor(1.0)

    def step(self, x):
        """The scale for x, after which its amax is folded in."""
        recipe, limit = self.recipe, torch.finfo(self.dtype).max
        used = self.scale if self.steps else first_scale(x, self.dtype)
        used = current_scale(x, self.dtype) if self.steps < recipe.warmup_steps else used
        self.rows[0] = x.abs().max()
        named = {"max": lambda rows: rows.max(), "most_recent": lambda rows: rows[0]}
        amax = named.get(recipe.amax_compute_algo, recipe.amax_compute_algo)(self.rows).reshape(())
        if recipe.scaling_factor_compute_algo is None:
            self.scale = torch.tensor(limit / 2**recipe.margin) / amax
        else:
            self.scale = recipe.scaling_factor_compute_algo(amax, self.scale, limit, recipe)
        self.rows, self.steps = self.rows.roll(-1, 0), self.steps + 1
        return used


def randn(*shape, device, seed, gain=1.0):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * gain).to(device)


def gradients(module):
    """Takes them off the module."""
    taken = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
    module.zero_grad()
    return taken


def step(module, x, recipe, dy=None, group=None, call=None):
    """The output, the input's gradient, then the parameters'."""
    x = x.detach().requires_grad_()
    with te.autocast(recipe is not None, recipe=recipe, amax_reduction_group=group):
        y = (module if call is None else call)(x)
    y.backward(y.detach() if dy is None else dy)
    return [y.detach(), x.grad, *gradients(module)]


def all_same(got, want):
    if isinstance(got, dict):
        return got.keys() == want.keys() and all(same_bits(got[key], want[key]) for key in got)
    return len(got) == len(want) and all(map(same_bits, got, want))


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def parallel_pair(group, device, width=48):
    """A column layer, then a row layer, under sequence parallelism."""
    common = {"tp_group": group, "sequence_parallel": True, "device": device}
    return torch.nn.Sequential(
        te.Linear(16, width, parallel_mode="column", **common), te.Linear(width, 16, parallel_mode="row", **common)
    )
