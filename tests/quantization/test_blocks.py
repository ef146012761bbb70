"""Float8BlockScaling, against its formulas in plain PyTorch."""

import functools
import itertools
import random

import pytest
import torch
from torch.nn.functional import pad

import distfp8 as te
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling, Format
from tests.helpers import error
from tests.quantization.model import GEMM_ERROR, formats, randn, step
from tests.tensor_parallel.test_matches_serial import FLAGS, check


def rounded(x, dim, dtype, power_of_two):
    height, limit = 1 if dim == 1 else 128, torch.finfo(dtype).max
    whole = pad(x.cpu(), (0, -x.shape[1] % 128, 0, -len(x) % height))
    blocks = whole.reshape(-1, height, whole.shape[1] // 128, 128)
    scale = torch.tensor(limit) / blocks.abs().amax((1, 3), keepdim=True)
    scale = torch.ldexp(torch.ones_like(scale), scale.frexp().exponent - 1) if power_of_two else scale
    values = (blocks * scale).clamp(-limit, limit).to(dtype).double() / scale
    return values.reshape(whole.shape)[: len(x), : x.shape[1]]


@pytest.mark.parametrize("dims", list(itertools.product((1, 2), repeat=3)), ids=str)
def test_each_product_is_of_tensors_rounded_along_what_it_contracts(device, dims):
    rng = random.Random(sum(dims))
    for exact_scales, fp8_format in itertools.product((False, True), (Format.E4M3, Format.HYBRID)):
        tokens, features, outputs = (rng.choice([1, 100, 128, 300]) for _ in range(3))
        recipe = Float8BlockScaling(exact_scales, fp8_format, *dims)
        layer = te.Linear(features, outputs, bias=False, device=device)
        x, dy = (randn(tokens, size, device=device, seed=size) for size in (features, outputs))
        tensors = list(zip((x, layer.weight.detach(), dy), dims, formats(recipe)))
        rows = [rounded(t, dim, dtype, not exact_scales) for t, dim, dtype in tensors]
        columns = [rounded(t.t(), dim, dtype, not exact_scales) for t, dim, dtype in tensors]
        want = rows[0] @ rows[1].t(), rows[2] @ columns[1].t(), columns[2] @ columns[0].t()
        errors = [error(*pair) for pair in zip(step(layer, x, recipe, dy), want)]
        assert max(errors) < GEMM_ERROR[torch.device(device).type], (errors, tokens, features, outputs, recipe)


def test_an_outlier_costs_only_its_own_block(device):
    layer, x = te.Linear(256, 64, bias=False, device=device), randn(8, 256, device=device, seed=1)
    x[0, 0] = 1e7
    exact = step(layer, x, None)[0][1:]
    blocks, whole = (step(layer, x, recipe)[0][1:] for recipe in (Float8BlockScaling(), Float8CurrentScaling()))
    assert 0.02 < error(blocks, exact) < 0.045 and error(whole, exact) > 0.5


def test_bad_dims_name_themselves():
    with pytest.raises(ValueError, match="w_block_scaling_dim=3"):
        Float8BlockScaling(w_block_scaling_dim=3)


def several_blocks_a_rank(group, device, recipe):
    size = group.size()
    for mode, overlap in itertools.product(["column", "row"], [False, True]):
        parallel = {"parallel_mode": mode, "sequence_parallel": True} | dict.fromkeys(FLAGS, overlap)
        x, dy = torch.randn(75 * size, 2, 140 * size), torch.randn(75 * size, 2, 260 * size)
        x *= 2 ** torch.randint(-2, 3, (75 * size, 2, 1))  # so that a scale in the wrong place shows
        build = functools.partial(te.Linear, 140 * size, 260 * size)
        check(group, device, build, parallel, x, dy, (0, 2) if mode == "column" else (2, 0), (torch.bfloat16, recipe))


@pytest.mark.parametrize(("size", "recipe"), [(2, "tall blocks"), (3, "block")])
def test_blocks_travel_with_their_scales(ranks, transport, size, recipe):
    ranks.run(size, several_blocks_a_rank, recipe)
