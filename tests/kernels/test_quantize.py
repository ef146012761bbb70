import math
import random

import pytest
import torch

from distfp8.kernels import native
from distfp8.kernels.activation import NAMES, is_gated
from distfp8.kernels.matrix import QuantizedMatrix, dequantized
from distfp8.kernels.norm import normalize, normalize_reference
from distfp8.kernels.prologue import ACTIVATION, ACTIVATION_BACKWARD, DEQUANTIZE, NORM, PLAIN, Source, produce_reference
from distfp8.kernels.quantize import Recomputed, amax, amax_reference, quantize, quantize_reference, transpose
from distfp8.kernels.scales import Blocks, FromAmax, FromInverse, to_fp8
from tests.helpers import as_bytes, error, same_bits
from tests.kernels.matrices import DTYPES, describe, on_cpu, strided

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
HEIGHTS, WIDTHS = (0, 1, 7, 16, 127, 128, 129, 256, 300), (1, 7, 16, 48, 127, 128, 128, 129, 256, 384, 1031)
PRODUCERS = {"plain": PLAIN, "norm": NORM, "activation": ACTIVATION, "backward": ACTIVATION_BACKWARD, "fp8": DEQUANTIZE}
SCALINGS = ("stored", "inverse", "amax", "own amax", "strips", "squares")
CASES = {"cpu": 4, "cuda": 16}  # the CPU compares the reference with itself, which checks little but the checks


def random_source(rng, producer, device, shape=None):
    (rows, width), dtype = shape or (rng.choice(HEIGHTS), rng.choice(WIDTHS)), rng.choice(DTYPES)
    option, others = rng.randrange(2), ()
    if producer in (ACTIVATION, ACTIVATION_BACKWARD):
        option = rng.choice(list(NAMES.values()))
    gated = producer in (ACTIVATION, ACTIVATION_BACKWARD) and is_gated(option)
    spread = 10 ** rng.uniform(-3, 3) if producer in (PLAIN, DEQUANTIZE) else 2
    x = ((torch.randn(rows, width * (1 + gated)) + 0.25) * spread).to(dtype)
    if rows and rng.random() < 0.15:
        x[rng.randrange(rows), rng.randrange(width)] = rng.choice([torch.inf, -torch.inf, torch.nan])
    if producer == NORM:
        weight, bias = (
            torch.randn(width + 1).to(device, rng.choice([dtype, dtype, *DTYPES]))[start:][:width]
            for start in rng.choices([0, 0, 1], k=2)
        )
        bias = rng.choice([None, bias])
        known = normalize_reference(x, weight.cpu(), on_cpu(bias), 1e-5, False)[1].to(device)
        others = weight, bias, known if rng.random() < 0.4 else None
    elif producer == ACTIVATION_BACKWARD:
        others = (strided(rng, torch.randn(rows, width).to(dtype if rng.random() < 0.9 else DTYPES[0]), device),)
    elif producer == DEQUANTIZE:
        scaling = rng.choice([FromAmax(), Blocks(1), Blocks(128)])
        first = quantize_reference(Source(x), rng.choice(FORMATS), scaling, True, False)
        return Source(first.rows.to(device)[:, :width], producer, others=(first.scale_inv.to(device),))
    return Source(strided(rng, x, device), producer, option, 1e-5, others)


def random_scaling(rng, name, device):
    number = torch.tensor(10 ** rng.uniform(-1, 2), device=device)
    options = rng.choice([0.0, 0.0, 1.0]), rng.random() < 0.5
    return {
        "stored": number,
        "inverse": FromInverse(1 / number),
        "amax": FromAmax(number, *options),
        "own amax": FromAmax(None, *options),
        "strips": Blocks(1, *options),
        "squares": Blocks(128, *options),
    }[name]


def moved(scaling):
    return on_cpu(scaling) if isinstance(scaling, torch.Tensor) else type(scaling)(*map(on_cpu, scaling))


def slack_of(values):
    """How far a kernel's FP32 values may be from the reference's."""
    return 1e-5 * max(1.0, amax_reference(Source(values.nan_to_num(0, 0, 0))).item())


def check_plane(data, scale_inv, values, scaling, case):
    """Scales and rounding are monotonic, so each lies between those of the values a slack below and a slack above."""
    data, slack, width = data.cpu(), slack_of(values), values.shape[1]
    scale_inv = scaling.scale_inv if isinstance(scaling, FromInverse) else scale_inv.cpu()
    if not isinstance(scaling, FromInverse):
        nudged = Source((values.abs() - slack).clamp(min=1e-45)), Source(values.abs() + slack)
        low, high = (quantize_reference(each, data.dtype, scaling, True, False).scale_inv for each in nudged)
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


def check_cast(rng, source, scaling, rows, columns, sums=False, recomputed=None, formats=FORMATS, records=(None, 0.5)):
    fp8, record = rng.choice(formats), rng.choice(records)
    record = record and torch.tensor(record, device=source.x.device)
    case = f"{describe(source.x, *source.others)}, {source.option=} {fp8} {scaling} {rows=} {columns=} {recomputed}"
    got = quantize(source, fp8, scaling, rows, columns, record, sums, recomputed)
    largest = amax(source)
    source, scaling = source._replace(x=source.x.cpu(), others=[*map(on_cpu, source.others)]), moved(scaling)
    recomputed = recomputed and recomputed._replace(scaling=moved(recomputed.scaling))
    want = quantize_reference(source, fp8, scaling, rows, columns, None, sums, recomputed)
    for name, g, w in zip(got._fields, got, want):
        assert g is w or (g.shape, g.dtype, g.is_contiguous()) == (w.shape, w.dtype, True), f"{case}: {name}"

    values, exact = produce_reference(source)[0].float(), source.producer in (PLAIN, DEQUANTIZE)
    slack = 0 if exact else slack_of(values)
    check_close(largest, amax_reference(source), slack, f"amax of {case}")
    if record is not None:
        check_close(record, amax_reference(source).clamp(min=0.5), slack, f"record of {case}")
    if sums:
        check_sums(got.sums, values, slack, case)
    if want.statistics is not None:
        check_close(got.statistics, want.statistics, slack_of(want.statistics), f"statistics of {case}")
    if exact:
        for name, g, w in zip(got._fields[:4], got, want):
            assert g is w or same_bits(g, w), f"{case}: {(as_bytes(g) != as_bytes(w)).sum()} bytes of {name}"
        return
    if rows:
        check_plane(got.rows, got.scale_inv, values, scaling, f"rows of {case}")
    if columns:
        scale_inv = got.column_scales if isinstance(scaling, Blocks) else got.scale_inv
        check_plane(got.columns, scale_inv, values.t(), scaling, f"columns of {case}")
    if recomputed:
        activation = produce_reference(Source(source.x, ACTIVATION, source.option))[0].t()
        check_plane(got.activation, got.activation_scales, activation, recomputed.scaling, f"activation of {case}")


@pytest.mark.gpu
def test_the_kernels_are_built_and_chosen():
    assert native.runs_kernels(torch.ones(1, device="cuda"))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_random_casts_match_the_reference(device, producer, scaling):
    rng = random.Random(producer + scaling)
    for _ in range(CASES[device]):
        source, recomputed = random_source(rng, PRODUCERS[producer], device), None
        if producer == "backward" and rng.random() < 0.7:
            blocked = (scaling in SCALINGS[-2:]) == (rng.random() < 0.85)
            again = random_scaling(rng, rng.choice(SCALINGS[-2:]) if blocked else "inverse", device)
            recomputed = Recomputed(rng.choice(FORMATS), again)
        wanted = rng.choice([(True, True), (True, False), (False, True)])
        check_cast(rng, source, random_scaling(rng, scaling, device), *wanted, rng.random() < 0.3, recomputed)


@pytest.mark.parametrize("scaling", ["stored", "own amax", "strips"])
@pytest.mark.parametrize("shape", [(5, 4096), (3, 5000), (3, 16384), (2, 16400), (9000, 24)], ids=str)
def test_norms_of_wide_rows_and_of_many(device, shape, scaling):
    rng = random.Random(f"{shape}{scaling}")
    source = random_source(rng, NORM, device, shape)
    source = source._replace(others=(*source.others[:2], None))
    check_cast(rng, source, random_scaling(rng, scaling, device), True, False)


@pytest.mark.parametrize("scaling", ["inverse", "own amax", "strips"])
@pytest.mark.parametrize("producer", ["plain", "norm"])
def test_e4m3_columns_alone_match_the_reference(device, producer, scaling):
    rng = random.Random(producer + scaling)
    for _ in range(CASES[device]):
        source = random_source(rng, PRODUCERS[producer], device)
        check_cast(rng, source, random_scaling(rng, scaling, device), False, True, formats=FORMATS[:1], records=[None])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [100, 4096])
def test_overlapping_launches_wait_for_their_inputs(rows):
    """Each kernel reads what the one before it wrote, and writes over what earlier ones read."""
    start, gain = torch.randn(rows, 512, device="cuda").bfloat16(), torch.rand(512, device="cuda").bfloat16() + 0.5

    def chain(pause):
        x, results = start, []
        for scaling in [FromAmax(), Blocks(1)] * 4:
            x = pause(normalize(x, gain, None, 1e-5, False))[0]
            normed = Source(x, NORM, 0, 1e-5, (gain, None, None))
            for source in (normed, Source(x)):
                cast = pause(quantize(source, FORMATS[0], scaling, True, source is not normed))
                results += [pause(amax(Source(cast.rows, DEQUANTIZE, others=(cast.scale_inv,))))]
        return [*results, x, cast.rows, cast.columns]

    want = chain(lambda result: torch.cuda.synchronize() or result)
    torch.cuda._sleep(50_000_000)  # lets the whole chain queue up
    wrong = [i for i, pair in enumerate(zip(chain(lambda result: result), want)) if not same_bits(*pair)]
    assert not wrong, f"results {wrong} of {len(want)} differ"


@pytest.mark.gpu
@pytest.mark.parametrize("producer", PRODUCERS)
def test_more_tiles_than_blocks(monkeypatch, producer):
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "1000")
    rng = random.Random(producer)
    source = random_source(rng, PRODUCERS[producer], "cuda", (1100 * 128, 16))
    check_cast(rng, source, FromAmax(), True, True, True)


@pytest.mark.parametrize("producer", ["plain", "norm", "activation"])
def test_a_second_cast_from_the_inverse_gives_the_same_bits(device, producer):
    rng = random.Random(producer)
    for _ in range(2 * CASES[device]):
        source = random_source(rng, PRODUCERS[producer], device, (130, 256))
        first = quantize(source, FORMATS[0], FromAmax(), True, False)
        want, inverse = transpose(QuantizedMatrix(first.rows, first.scale_inv), 256).data, FromInverse(first.scale_inv)
        if first.statistics is not None:
            source = source._replace(others=(*source.others[:2], first.statistics))
        results = [quantize(source, FORMATS[0], inverse, False, True).columns]
        if producer == "activation":
            backward = source._replace(producer=ACTIVATION_BACKWARD, others=(torch.ones_like(source.x[:, :256]),))
            recomputed = Recomputed(FORMATS[0], inverse)
            results.append(quantize(backward, FORMATS[1], FromAmax(), True, True, recomputed=recomputed).activation)
        for got in results:
            assert same_bits(got, want), f"{describe(source.x)}: {(as_bytes(got) != as_bytes(want)).sum()} bytes"


@pytest.mark.parametrize("scaling", [FromAmax(), Blocks(128)], ids=["whole", "squares"])
def test_transposed_rows_are_the_columns(device, scaling):
    rng = random.Random(0)
    for _ in range(CASES[device]):
        source = random_source(rng, PLAIN, device, (rng.choice(HEIGHTS[2:]), rng.choice(WIDTHS)))
        cast = quantize(source, FORMATS[0], scaling, True, True)
        got = transpose(QuantizedMatrix(cast.rows, cast.scale_inv), source.x.shape[1])
        assert same_bits(got.data, cast.columns), describe(source.x)


@pytest.mark.parametrize("fp8", FORMATS)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_blocks_get_usable_scales_at_any_magnitude(device, fp8, power_of_two):
    edges = torch.tensor([0, 1e-45, 1e-38, 1e-35, 1, 1.75, 448, 57344, 1e38, 3.4e38])
    x = torch.cat([edges, edges.nextafter(edges * 2), edges.nextafter(edges / 2)])[:, None]
    got, want = (
        quantize(Source(x.to(where)), fp8, Blocks(1, 0.0, power_of_two), True, False) for where in (device, "cpu")
    )
    assert same_bits(got.scale_inv, want.scale_inv), (got.scale_inv, want.scale_inv)
    assert same_bits(got.rows, want.rows) and got.rows.float().isfinite().all()
    assert got.scale_inv.min() >= 2.0**-126 and got.scale_inv.max() <= 2.0**126


@pytest.mark.gpu
@pytest.mark.parametrize("producer", ["plain", "norm"])
def test_two_passes_replay_in_a_graph(producer):
    source = random_source(random.Random(1), PRODUCERS[producer], "cuda", (300, 384))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = quantize(source, FORMATS[0], FromAmax(), True, True, sums=True)
    for spread in (100, 0.01):
        source.x.normal_(0, spread)
        graph.replay()
        want = quantize(source, FORMATS[0], FromAmax(), True, True, sums=True)
        assert all(g is w or same_bits(g, w) for g, w in zip(got, want)), spread


@pytest.mark.parametrize(("fp8", "low", "high"), [(FORMATS[0], 0.02, 0.03), (FORMATS[1], 0.045, 0.06)])
@pytest.mark.parametrize("magnitude", [1e-36, 1.0, 1e37])
def test_rounding_error_is_the_formats_at_any_magnitude(device, fp8, low, high, magnitude):
    x = torch.randn(50, 70, device=device) * magnitude
    rows, columns, scale_inv = quantize(Source(x), fp8, FromAmax(amax(Source(x))), True, True)[:3]
    assert (rows.shape, columns.shape) == ((50, 80), (70, 64))
    assert not rows.float()[:, 70:].any() and not columns.float()[:, 50:].any()
    assert low < error(rows.double()[:, :70] * scale_inv.double(), x) < high
    assert torch.equal(rows.float()[:, :70], columns.float()[:, :50].t())


@pytest.mark.parametrize("fp8", FORMATS)
def test_finite_values_saturate_and_the_others_become_nan(device, fp8):
    x = torch.tensor([[3e38, -1e6, torch.inf, -torch.inf, torch.nan, 0]], device=device)
    got = quantize(Source(x), fp8, torch.tensor(1e3, device=device), True, False)[0].float()[0]
    assert got[:2].tolist() == [torch.finfo(fp8).max, -torch.finfo(fp8).max]
    assert got[2:5].isnan().all() and got[5] == 0


@pytest.mark.gpu
def test_offsets_past_two_billion_elements():
    x = torch.zeros(66000, 32768, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 2
    rows, columns, _ = quantize(Source(x), FORMATS[0], FromAmax(amax(Source(x))), True, True)[:3]
    assert rows[-1].float()[-1] == 448 and columns[-1].float()[-1] == 448
