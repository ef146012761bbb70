import math
import random

import pytest
import torch

from distfp8.kernels import native
from distfp8.kernels.activation import NAMES, is_gated
from distfp8.kernels.matrix import dequantized, to_fp8
from distfp8.kernels.norm import normalize, normalize_reference
from distfp8.kernels.quantize import amax, amax_reference, quantize, quantize_reference, transpose
from distfp8.kernels.quantizer import (
    COLUMNWISE,
    Activate,
    ActivateBackward,
    Dequantize,
    Normalize,
    Quantizer,
    Wanted,
    prologue_reference,
    stacked,
)
from tests.helpers import as_bytes, error, same_bits
from tests.kernels.matrices import DTYPES, describe, on_cpu, strided

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
HEIGHTS, WIDTHS = (0, 1, 7, 16, 127, 128, 129, 256, 300), (1, 7, 16, 48, 127, 128, 128, 129, 256, 384, 1031)
PROLOGUES = ("plain", "norm", "activation", "backward", "fp8")
OWN, STRIPS, SQUARES = Quantizer(), Quantizer(FORMATS[0], 1, 0.0, True), Quantizer(FORMATS[0], 128, 0.0, True)
BOTH = Wanted(True, True)
SCALINGS = ("stored", "inverse", "amax", "own amax", "strips", "squares")
CASES = {"cpu": 4, "cuda": 16}  # the CPU compares the reference with itself, which checks little but the checks


def random_source(rng, kind, device, shape=None):
    """A matrix and its prologue."""
    (rows, width), dtype = shape or (rng.choice(HEIGHTS), rng.choice(WIDTHS)), rng.choice(DTYPES)
    option, prologue = rng.randrange(2), None
    if kind in ("activation", "backward"):
        prologue = Activate(option := rng.choice(list(NAMES.values())))
    gated = kind in ("activation", "backward") and is_gated(option)
    spread = 10 ** rng.uniform(-3, 3) if kind in ("plain", "fp8") else 2
    x = ((torch.randn(rows, width * (1 + gated)) + 0.25) * spread).to(dtype)
    if rows and rng.random() < 0.15:
        x[rng.randrange(rows), rng.randrange(width)] = rng.choice([torch.inf, -torch.inf, torch.nan])
    if kind == "norm":
        weight, bias = (
            torch.randn(width + 1).to(device, rng.choice([dtype, dtype, *DTYPES]))[start:][:width]
            for start in rng.choices([0, 0, 1], k=2)
        )
        bias = rng.choice([None, bias])
        known = normalize_reference(x, weight.cpu(), on_cpu(bias), 1e-5, False)[1].to(device)
        prologue = Normalize(weight, bias, 1e-5, bool(option), known if rng.random() < 0.4 else None)
    elif kind == "backward":
        grad = torch.randn(rows, width).to(dtype if rng.random() < 0.9 else DTYPES[0])
        prologue = ActivateBackward(option, strided(rng, grad, device))
    elif kind == "fp8":
        first = quantize_reference(x, rng.choice([OWN, STRIPS, SQUARES])._replace(dtype=rng.choice(FORMATS))).rowwise
        return first.data.to(device)[:, :width], Dequantize(first.scale_inv.to(device))
    return strided(rng, x, device), prologue


def random_quantizer(rng, name, device):
    number = torch.tensor(10 ** rng.uniform(-1, 2), device=device)
    options = rng.choice([0.0, 0.0, 1.0]), rng.random() < 0.5
    return {
        "stored": Quantizer(scale=number),
        "inverse": Quantizer(scale_inv=1 / number),
        "amax": Quantizer(FORMATS[0], 0, *options, amax=number),
        "own amax": Quantizer(FORMATS[0], 0, *options),
        "strips": Quantizer(FORMATS[0], 1, *options),
        "squares": Quantizer(FORMATS[0], 128, *options),
    }[name]


def moved(record):
    return record and type(record)(*map(on_cpu, record))


def tensors_of(cast):
    """By name."""
    found = {"sums": cast.sums, "statistics": cast.statistics}
    for name in ("rowwise", "columnwise", "activation"):
        found[name], found[f"{name} scales"], _ = getattr(cast, name) or (None, None, 0)
    return found


def slack_of(values):
    """How far a kernel's FP32 values may be from the reference's."""
    return 1e-5 * max(1.0, amax_reference(values.nan_to_num(0, 0, 0)).item())


def check_matrix(matrix, values, quantizer, case):
    """Scales and rounding are monotonic, so each lies between those of the values a slack below and a slack above."""
    data, scale_inv, slack, width = matrix.data.cpu(), matrix.scale_inv.cpu(), slack_of(values), values.shape[1]
    nudged = (values.abs() - slack).clamp(min=1e-45), values.abs() + slack
    low, high = (quantize_reference(each, quantizer).rowwise.scale_inv for each in nudged)
    wrong = ~((low <= scale_inv) & (scale_inv <= high) | (scale_inv == 1) & (low == 2.0**-126))
    assert not wrong.any(), f"{case}: {wrong.sum()} scales, {scale_inv[wrong][:4]} for {high[wrong][:4]}"
    scale = dequantized(torch.ones(data.shape), scale_inv)[:, :width].reciprocal()
    got, low, high = data.float(), *(to_fp8(values + shift, scale, data.dtype).float() for shift in (-slack, slack))
    inside = got[:, :width]
    wrong = ~((low <= inside) & (inside <= high) | inside.isnan() & low.isnan())
    assert not wrong.any(), f"{case}: {wrong.sum()} values, from {wrong.nonzero()[0]}, {inside[wrong][:4]}"
    assert not as_bytes(data[:, width:]).any(), f"{case}: the padding is not zero"


def check_close(got, want, slack, case):
    torch.testing.assert_close(got.cpu(), want, rtol=0, atol=slack, equal_nan=True, msg=lambda text: f"{case}: {text}")


def check_sums(got, values, slack, case):
    """Against FP64. A term that passes through n FP32 additions is off by at most n 2^-24 of its magnitude. The kernel
    adds 8 rows in a thread, 16 threads in a tile, every 32nd tile in a warp, and then 32 warps."""
    tiles, values = math.ceil(len(values) / 128), values.double()
    additions = 7 + 15 + math.ceil(tiles / 32) + min(tiles, 32)
    allowed = additions * 2.0**-24 * values.nan_to_num(0, 0, 0).abs().sum(0) + slack * len(values) ** 0.5
    miss = (got.cpu().double().nan_to_num(1e9, 1e9, 1e9) - values.sum(0).nan_to_num(1e9, 1e9, 1e9)).abs()
    assert (miss <= allowed).all(), f"sums of {case}: off by {miss[miss > allowed]}, beyond {allowed[miss > allowed]}"


def check_cast(rng, x, prologue, quantizer, wanted, formats=FORMATS, records=(None, 0.5)):
    quantizer, record = quantizer._replace(dtype=rng.choice(formats)), rng.choice(records)
    record = record and torch.tensor(record, device=x.device)
    case = f"{describe(x, *filter(torch.is_tensor, prologue or ()))}, {type(prologue)} {quantizer} {wanted}"
    got, largest = quantize(x, quantizer._replace(record=record), prologue, wanted), amax(x, prologue)
    x, prologue, quantizer = x.cpu(), moved(prologue), moved(quantizer)
    wanted = wanted._replace(activation=moved(wanted.activation))
    want = quantize_reference(x, quantizer, prologue, wanted)
    pairs = {name: (g, w) for (name, g), w in zip(tensors_of(got).items(), tensors_of(want).values())}
    for name, (g, w) in pairs.items():
        assert g is w or (g.shape, g.dtype, g.is_contiguous()) == (w.shape, w.dtype, True), f"{case}: {name}"

    values, exact = prologue_reference(x, prologue)[0].float(), prologue is None or type(prologue) is Dequantize
    slack = 0 if exact else slack_of(values)
    check_close(largest, amax_reference(x, prologue), slack, f"amax of {case}")
    if record is not None:
        check_close(record, amax_reference(x, prologue).clamp(min=0.5), slack, f"record of {case}")
    if wanted.sums:
        check_sums(got.sums, values, slack, case)
    if want.statistics is not None:
        check_close(got.statistics, want.statistics, slack_of(want.statistics), f"statistics of {case}")
    if exact:
        for name, (g, w) in pairs.items():
            assert name == "sums" or g is w or same_bits(g, w), (
                f"{case}: {(as_bytes(g) != as_bytes(w)).sum()} of {name}"
            )
        return
    if wanted.rowwise:
        check_matrix(got.rowwise, values, quantizer, f"rows of {case}")
    if wanted.columnwise:
        check_matrix(got.columnwise, values.t(), quantizer, f"columns of {case}")
    if wanted.activation:
        activation = prologue_reference(x, Activate(prologue.activation))[0].t()
        check_matrix(got.activation, activation, wanted.activation, f"activation of {case}")


@pytest.mark.gpu
def test_the_kernels_are_built_and_chosen():
    assert native.runs_kernels(torch.ones(1, device="cuda"))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", PROLOGUES)
def test_random_casts_match_the_reference(device, kind, scaling):
    rng = random.Random(kind + scaling)
    for _ in range(CASES[device]):
        source, again = random_source(rng, kind, device), None
        if kind == "backward" and rng.random() < 0.7:
            blocked = (scaling in SCALINGS[-2:]) == (rng.random() < 0.85)
            again = random_quantizer(rng, rng.choice(SCALINGS[-2:]) if blocked else "inverse", device)
            again = again._replace(dtype=rng.choice(FORMATS))
        sides, quantizer = (
            rng.choice([(True, True), (True, False), (False, True)]),
            random_quantizer(rng, scaling, device),
        )
        check_cast(rng, *source, quantizer, Wanted(*sides, rng.random() < 0.3, again))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_stacked_parts_give_the_bits_of_their_concatenation(device, scaling):
    rng = random.Random(scaling)
    for _ in range(CASES[device]):
        heights = [*rng.choices([0, 128, 384], k=rng.randint(1, 3)), rng.choice(HEIGHTS)]
        width, dtype, start = rng.choice(WIDTHS), rng.choice(DTYPES), rng.choice([0, 0, 1])
        parts = tuple(
            torch.randn(n * width + 1, device=device).to(dtype)[start:][: n * width].view(n, width) for n in heights
        )
        (x, rest), quantizer = stacked(parts), random_quantizer(rng, scaling, device)
        wanted = rng.choice([BOTH, Wanted(), COLUMNWISE])
        got, want = (tensors_of(quantize(a, quantizer, b, wanted)) for a, b in ((x, rest), (torch.cat(parts), None)))
        assert rest is not None and all(g is w or same_bits(g, w) for g, w in zip(got.values(), want.values())), heights
        assert amax(x, rest) == amax(torch.cat(parts))


@pytest.mark.parametrize("scaling", ["stored", "own amax", "strips"])
@pytest.mark.parametrize("shape", [(5, 4096), (3, 5000), (3, 16384), (2, 16400), (9000, 24)], ids=str)
def test_norms_of_wide_rows_and_of_many(device, shape, scaling):
    rng = random.Random(f"{shape}{scaling}")
    x, norm = random_source(rng, "norm", device, shape)
    check_cast(rng, x, norm._replace(statistics=None), random_quantizer(rng, scaling, device), Wanted())


@pytest.mark.parametrize("scaling", ["inverse", "own amax", "strips"])
@pytest.mark.parametrize("kind", ["plain", "norm"])
def test_e4m3_columns_alone_match_the_reference(device, kind, scaling):
    rng = random.Random(kind + scaling)
    for _ in range(CASES[device]):
        source = random_source(rng, kind, device)
        check_cast(rng, *source, random_quantizer(rng, scaling, device), COLUMNWISE, FORMATS[:1], [None])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [100, 4096])
def test_overlapping_launches_wait_for_their_inputs(rows):
    """Each kernel reads what the one before it wrote, and writes over what earlier ones read."""
    start, gain = torch.randn(rows, 512, device="cuda").bfloat16(), torch.rand(512, device="cuda").bfloat16() + 0.5

    def chain(pause):
        x, results = start, []
        for quantizer in [OWN, STRIPS] * 4:
            x = pause(normalize(x, gain, None, 1e-5, False))[0]
            for prologue in (Normalize(gain, None, 1e-5, False), None):
                cast = pause(quantize(x, quantizer, prologue, Wanted(True, prologue is None)))
                results += [pause(amax(cast.rowwise.data, Dequantize(cast.rowwise.scale_inv)))]
        return [*results, x, cast.rowwise.data, cast.columnwise.data]

    want = chain(lambda result: torch.cuda.synchronize() or result)
    torch.cuda._sleep(50_000_000)  # lets the whole chain queue up
    wrong = [i for i, pair in enumerate(zip(chain(lambda result: result), want)) if not same_bits(*pair)]
    assert not wrong, f"results {wrong} of {len(want)} differ"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", PROLOGUES)
def test_more_tiles_than_blocks(monkeypatch, kind):
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "1000")
    rng = random.Random(kind)
    check_cast(rng, *random_source(rng, kind, "cuda", (1100 * 128, 16)), OWN, Wanted(True, True, True))


@pytest.mark.parametrize("kind", ["plain", "norm", "activation"])
def test_a_second_cast_from_the_inverse_gives_the_same_bits(device, kind):
    rng = random.Random(kind)
    for _ in range(2 * CASES[device]):
        x, prologue = random_source(rng, kind, device, (130, 256))
        first = quantize(x, OWN, prologue)
        want, again = transpose(first.rowwise, 256).data, OWN.again(first.rowwise.scale_inv)
        if first.statistics is not None:
            prologue = prologue._replace(statistics=first.statistics)
        results = [quantize(x, again, prologue, COLUMNWISE).columnwise.data]
        if kind == "activation":
            backward = ActivateBackward(prologue.activation, torch.ones_like(x[:, :256]))
            results.append(
                quantize(x, Quantizer(FORMATS[1]), backward, Wanted(True, True, False, again)).activation.data
            )
        for got in results:
            assert same_bits(got, want), f"{describe(x)}: {(as_bytes(got) != as_bytes(want)).sum()} bytes"


@pytest.mark.parametrize("quantizer", [OWN, SQUARES], ids=["whole", "squares"])
def test_transposed_rows_are_the_columns(device, quantizer):
    rng = random.Random(0)
    for _ in range(CASES[device]):
        x, _ = random_source(rng, "plain", device, (rng.choice(HEIGHTS[2:]), rng.choice(WIDTHS)))
        cast = quantize(x, quantizer, None, BOTH)
        assert same_bits(transpose(cast.rowwise, x.shape[1]).data, cast.columnwise.data), describe(x)


@pytest.mark.parametrize("fp8", FORMATS)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_blocks_get_usable_scales_at_any_magnitude(device, fp8, power_of_two):
    edges = torch.tensor([0, 1e-45, 1e-38, 1e-35, 1, 1.75, 448, 57344, 1e38, 3.4e38])
    x = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])[:, None]
    got, want = (quantize(x.to(where), Quantizer(fp8, 1, 0.0, power_of_two)).rowwise for where in (device, "cpu"))
    assert same_bits(got.scale_inv, want.scale_inv), (got.scale_inv, want.scale_inv)
    assert same_bits(got.data, want.data) and got.data.float().isfinite().all()
    assert got.scale_inv.min() >= 2.0**-126 and got.scale_inv.max() <= 2.0**126


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "norm"])
def test_two_passes_replay_in_a_graph(kind):
    x, prologue = random_source(random.Random(1), kind, "cuda", (300, 384))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = tensors_of(quantize(x, OWN, prologue, Wanted(True, True, True)))
    for spread in (100, 0.01):
        x.normal_(0, spread)
        graph.replay()
        want = tensors_of(quantize(x, OWN, prologue, Wanted(True, True, True)))
        assert all(g is w or same_bits(g, w) for g, w in zip(got.values(), want.values())), spread


@pytest.mark.parametrize(("fp8", "low", "high"), [(FORMATS[0], 0.02, 0.03), (FORMATS[1], 0.045, 0.06)])
@pytest.mark.parametrize("magnitude", [1e-36, 1.0, 1e37])
def test_rounding_error_is_the_formats_at_any_magnitude(device, fp8, low, high, magnitude):
    x = torch.randn(50, 70, device=device) * magnitude
    (rows, scale_inv, _), (columns, _, _) = quantize(x, Quantizer(fp8, amax=amax(x)), None, BOTH)[:2]
    assert (rows.shape, columns.shape) == ((50, 80), (70, 64))
    assert not rows.float()[:, 70:].any() and not columns.float()[:, 50:].any()
    assert low < error(rows.double()[:, :70] * scale_inv.double(), x) < high
    assert torch.equal(rows.float()[:, :70], columns.float()[:, :50].t())


@pytest.mark.parametrize("fp8", FORMATS)
def test_finite_values_saturate_and_the_others_become_nan(device, fp8):
    x = torch.tensor([[3e38, -1e6, torch.inf, -torch.inf, torch.nan, 0]], device=device)
    got = quantize(x, Quantizer(fp8, scale=torch.tensor(1e3, device=device))).rowwise.data.float()[0]
    assert got[:2].tolist() == [torch.finfo(fp8).max, -torch.finfo(fp8).max]
    assert got[2:5].isnan().all() and got[5] == 0


@pytest.mark.gpu
def test_offsets_past_two_billion_elements():
    x = torch.zeros(66000, 32768, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 2
    cast = quantize(x, Quantizer(amax=amax(x)), None, BOTH)
    assert cast.rowwise.data[-1].float()[-1] == 448 and cast.columnwise.data[-1].float()[-1] == 448
