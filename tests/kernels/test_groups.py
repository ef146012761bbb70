"""The kernels for groups of rows, each beside its reference."""

import math
import random

import pytest
import torch

from distfp8.kernels import grouped_gemm, routed, routes
from distfp8.kernels import grouped_quantize as casts
from distfp8.kernels.activation import NAMES, clamped_swiglu, is_gated
from distfp8.kernels.groups import Groups
from distfp8.kernels.matrix import E4M3, E5M2, QuantizedMatrix, dequantized
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import Quantizer, Wanted
from tests.experts.plain import spoil_free_memory
from tests.helpers import error, same_bits

BF16 = torch.bfloat16


def random_groups(draw, device, parts=1):
    sizes = [0, 0, 1, 16, 127, 128, 129, 256, 257, draw.randrange(700), draw.randrange(2000, 5000)]
    count = draw.choice([1, 2, 5, 9, 300])
    counts = [[draw.choice(sizes[: 5 if count > 9 else None]) for _ in range(parts)] for _ in range(count)]
    first = draw.randrange(parts)
    rows = sum(map(sum, counts)) + draw.choice([1, 200])
    return Groups.of(
        torch.tensor(counts, dtype=torch.int32, device=device), rows, range(first, draw.randint(first + 1, parts))
    )


def random_rows(groups, width, dtype=BF16):
    """With NaN outside the groups."""
    x = torch.randn(groups.rows, width, device=groups.counts.device) * torch.rand(
        groups.rows, 1, device=groups.counts.device
    ).add(0.1)
    return x.where(groups.zeroed_outside(torch.ones_like(x)) > 0, torch.nan).to(dtype)


def used(matrix, groups):
    """What a cast must write."""
    data, scale_inv, height = matrix
    if data.dim() == 3:
        tiles = groups.tile_spans()[-1].stop
        return data[:tiles], scale_inv[:tiles] if height else scale_inv
    rows = groups.places()
    return data.view(torch.uint8)[rows[rows >= 0]].view(data.dtype), scale_inv[
        :, rows[rows >= 0]
    ] if height else scale_inv


def values_of(matrix, groups):
    data, scale_inv = used(matrix, groups)
    return dequantized(data if data.dim() == 2 else data.transpose(0, 1).flatten(1), scale_inv)


@pytest.mark.parametrize("seed", range(8))
def test_top_k_takes_nans_first_and_the_earliest_of_equals(device, seed):
    draw = random.Random(seed)
    width = draw.choice([1, 8, 33, 128, 385])
    k, odd = draw.randint(1, min(width, 9)), [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0]
    rows = [
        [draw.choice(odd) if draw.random() < share else draw.gauss(0, 1) for _ in range(width)]
        for share in (0, 0.02, 0.5, 1) * 5
    ]
    x = torch.tensor([*rows, [-math.inf] * width])
    want = [
        sorted(range(width), key=lambda i: (0, 0) if math.isnan(row[i]) else (1, -row[i]))[:k] for row in x.tolist()
    ]
    assert routes.top_k(x.to(device), k).tolist() == want


@pytest.mark.parametrize("seed", range(20))
def test_a_sort_is_stable_whatever_the_indices(device, seed):
    draw = random.Random(seed)
    slots, parts = draw.choice([(1, (1,)), (4, (1, 3, 4)), (8, (2, 5, 7, 8))])
    groups, span, first = draw.choice([1, 8, 128, 1500]), draw.choice([1, 1, 5]), draw.choice([0, 7])
    keys = routes.Keys(groups, first, span, seed % 3 == 0, draw.randrange(slots), parts)
    tokens, top_k = slots * draw.choice([0, 1, 37, 300, 9000 if device == "cuda" else 80]), draw.randint(1, 9)
    index = torch.randint(-1, first + groups * span + 2, (tokens, top_k), dtype=[torch.int32, torch.int64][seed % 2])
    wanted = {}
    for token, choices in enumerate(index.tolist()):
        chosen = [(each - first) // span for each in choices]
        part = sum((token // (tokens // slots) - keys.first_slot) % slots >= end for end in parts)
        for j, group in enumerate(chosen):
            if 0 <= group < groups and not (keys.distinct and group in chosen[:j]):
                wanted.setdefault(group * len(parts) + part, []).append(token * top_k + j)
    runs = [wanted.get(key, []) for key in range(groups * len(parts))]
    pitch = max(map(len, runs)) + 1 if seed % 4 == 0 else 0
    order = [route for run in runs for route in run + [-1] * (pitch - len(run))]
    order = torch.tensor(order + [-1] * 3 * (not pitch), dtype=torch.int64)
    index, weights = index.to(device), torch.rand(index.shape, device=device)
    counted = routes.count(index, keys)
    route_rows, row_tokens, row_weights = (
        each.cpu() for each in routes.place(index, keys, counted, weights, len(order), pitch)
    )
    assert counted.counts.flatten().tolist() == list(map(len, runs))
    assert torch.equal(row_tokens.long(), order.div(top_k, rounding_mode="floor"))
    assert torch.equal(row_weights, torch.cat([weights.flatten().cpu(), torch.zeros(1)])[order])
    assert torch.equal(route_rows.flatten()[order[order >= 0]].long(), (order >= 0).nonzero()[:, 0])
    assert (route_rows >= 0).sum() == (order >= 0).sum()


@pytest.mark.parametrize("seed", range(12))
def test_tokens_go_to_their_rows_and_add_them_up(device, seed):
    draw = random.Random(seed)
    width, dtype = draw.choice([1, 6, 64, 100, 2880]), draw.choice([BF16, torch.float16, torch.float32])
    x = torch.randn(50, width, device=device).to(dtype)
    index = torch.randint(-1, 50, (70, draw.randint(1, 9)), dtype=torch.int32, device=device)
    want = torch.cat([x, torch.zeros_like(x[:1])])[index.long()]
    assert same_bits(routes.take_rows(QuantizedMatrix(x), index.flatten()).data, want.flatten(0, 1))
    weights = torch.rand(index.shape, device=device) if seed % 2 else None
    addend = torch.randn(70, width, device=device).to(dtype) if seed % 3 else None
    total = (want.double() * (1 if weights is None else weights[..., None])).sum(1) + (0 if addend is None else addend)
    assert error(routes.sum_routes(x, index, weights, addend), total) < max(torch.finfo(dtype).eps / 2, 2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(18))
def test_casts_of_groups_have_the_references_bits(seed):
    draw = random.Random(seed)
    groups, width = random_groups(draw, "cuda", 1 + seed % 3), draw.choice([24, 128, 200, 384])
    x, quantizer = (
        random_rows(groups, width, draw.choice([BF16, torch.float32])),
        Quantizer(draw.choice([E4M3, E5M2]), seed % 2, 0, True),
    )
    spoil_free_memory("cuda")
    got = casts.quantize_groups(x, groups, quantizer, Wanted(True, True, True))
    want = casts.quantize_groups_reference(x, groups, quantizer, Wanted(True, True, True))
    for ours, theirs in zip(got[:2], want[:2]):
        assert all(map(same_bits, used(ours, groups), used(theirs, groups)))
    assert error(got.sums, want.sums) < 1e-5 and error(casts.sums_of_groups(x, groups), want.sums) < 1e-5
    source = quantize(torch.randn(40, width, device="cuda"), quantizer).rowwise
    index, height = torch.randint(40, (groups.rows,), dtype=torch.int32, device="cuda"), draw.choice([1, 128])
    got = casts.take_columns(source, width, index, groups, height)
    want = casts.take_columns_reference(source, width, index, groups, quantizer._replace(block_height=height))
    assert all(map(same_bits, used(got, groups), used(want, groups)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_each_layer_is_cast_as_it_would_be_alone(seed):
    draw = random.Random(seed)
    count, rows, columns = draw.choice([1, 3, 130]), draw.choice([8, 136, 384]), draw.choice([20, 128, 520])
    layers = (
        torch.randn(count, rows, columns, device="cuda") * torch.logspace(-9, 3, count, device="cuda")[:, None, None]
    ).to(BF16)
    quantizer, wanted = Quantizer(E4M3, [0, 1, 128][seed % 3]), Wanted(True, True)
    got = casts.quantize_layers(layers if seed % 2 else [each.clone() for each in layers], quantizer, wanted)
    want = casts.quantize_layers_reference(layers, quantizer, wanted)
    again = casts.quantize_layers(layers, quantizer.again(got.rowwise.scale_inv), Wanted(False, True))
    for ours, theirs in zip((*got[:2], again.columnwise), (*want[:2], want.columnwise)):
        assert all(map(same_bits, ours[:2], theirs[:2]))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_routed_activations_match_their_reference(seed):
    draw = random.Random(seed)
    index = draw.choice([NAMES["swiglu"], NAMES["geglu"], NAMES["srelu"], NAMES["glu"], clamped_swiglu(1.0, 1.7, 1.0)])
    groups, width, dtype = (
        random_groups(draw, "cuda", 2),
        draw.choice([20, 48, 128, 384]),
        draw.choice([BF16, torch.float32]),
    )
    x, weights = random_rows(groups, width * (1 + is_gated(index)), dtype), random_rows(groups, 1, torch.float32)[:, 0]
    grad = random_rows(groups, width, dtype) if seed % 4 else None
    given = routed.Routed(x, index, is_gated(index) and seed % 3 == 0, weights, groups, grad)
    spoil_free_memory("cuda")
    want = routed.routed_reference(given)
    for ours, theirs in zip(routed.written(given), want):
        assert theirs is None or error(groups.zeroed_outside(ours), theirs) < (0.004 if dtype == BF16 else 1e-3)
    quantizer = Quantizer(E4M3, seed % 2, 0, True)
    again = Quantizer(E4M3, 128, 0, True) if seed % 2 else Quantizer(scale_inv=torch.tensor(0.25, device="cuda"))
    wanted = Wanted() if grad is None else Wanted(True, True, True, again)
    got, dots = routed.quantize_routed(given, quantizer, wanted, lambda quantizer, _: quantizer)
    cast = routed.quantize_routed_reference(given, quantizer, wanted)[0]
    for ours, theirs in zip((*got[:2], got.activation), (*cast[:2], cast.activation)):
        # What is written first is rounded twice, so a few of its values go the other way.
        assert theirs is None or error(values_of(ours, groups), values_of(theirs, groups)) < 0.025
    assert grad is None or error(groups.zeroed_outside(dots), want.dots) < 0.004
    assert grad is None or error(got.sums, cast.sums) < 0.004


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(36))
def test_products_by_rows_match_and_leave_other_rows_alone(seed):
    draw = random.Random(seed)
    groups, (n, k) = random_groups(draw, "cuda", 1 + seed % 2), (draw.choice([8, 128, 136, 256, 776]) for _ in "nk")
    a_height, b_height = [(0, 0), (0, 0), (1, 128), (0, 0), (1, 1)][seed % 5]
    a = casts.quantize_groups(
        random_rows(groups, k), groups, Quantizer(draw.choice([E4M3, E5M2]), a_height), Wanted()
    ).only()
    layers = torch.randn(groups.size, n, k, device="cuda") * torch.rand(groups.size, 1, 1, device="cuda").add(0.2)
    b, dtype = (
        casts.quantize_layers(layers, Quantizer(E4M3, b_height), Wanted()).only(),
        draw.choice([BF16, BF16, torch.float32]),
    )
    bias = torch.randn(groups.size, n, device="cuda").to(dtype) if seed % 3 == 0 else None
    got, want = torch.full((2, groups.rows + 32, n), 7, dtype=dtype, device="cuda")
    grouped_gemm.gemm_by_rows(a, b, groups, dtype, bias, seed % 4 < 2, got[16:-16])
    grouped_gemm.by_rows_reference(want[16:-16], a, b, bias, groups)
    assert error(got, want) < 0.003 and (got[(want == 7).all(1)] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(30))
def test_products_by_depth_match(seed):
    draw = random.Random(seed)
    groups, widths = random_groups(draw, "cuda"), [draw.choice([8, 128, 136, 256, 520]) for _ in "mn"]
    formats, height = draw.choice([(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]), int(seed % 3 == 0)
    spoil_free_memory("cuda")
    sources = [
        quantize(torch.randn(groups.rows, w, device="cuda"), Quantizer(f, height, 0, True)).only()
        for w, f in zip(widths, formats)
    ]
    a, b = (casts.take_columns(*each, None, groups, draw.choice([1, 128])) for each in zip(sources, widths))
    got = torch.randn(groups.size, *widths, device="cuda").to(draw.choice([BF16, torch.float32]))
    want = got.clone()
    grouped_gemm.gemm_by_depth(a, b, groups, got.dtype, False, got, got if seed % 2 else None)
    grouped_gemm.by_depth_reference(want, a, b, want if seed % 2 else None, groups)
    assert all(error(*pair) < 0.003 for pair in zip(got.cpu(), want.cpu()))
