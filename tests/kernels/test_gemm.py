import ctypes
import random

import pytest
import torch

from distfp8.kernels.gemm import Gate, Product, gemm_into, gemm_library, has_kernel
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import Quantizer
from tests.helpers import error
from userbuffers.peer.layout import MAX_PARTS, MAX_RANKS, Health, Lane

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand(x, dtype):
    return quantize(x, Quantizer(dtype)).rowwise[:2]


def gemm(a, a_scale, b, b_scale, bias, dtype, fast, addend=None):
    return Product(QuantizedMatrix.of(b, b_scale), bias, dtype, fast).of(QuantizedMatrix.of(a, a_scale), None, addend)


def off_by(got, exact):
    """The error beyond what rounding must cost, so that a near tie in a tiny result may go either way."""
    assert got.shape == exact.shape
    excess = ((got - exact).abs() - (exact.to(got.dtype) - exact).abs()).norm()
    return 0.0 if excess == 0 else (excess / exact.norm()).item()


def test_random_shapes_match_the_exact_product_of_the_same_operands(device):
    rng = random.Random(0)
    for _ in range(40):
        m, n, k = (rng.choice(sizes) for sizes in ([0, 1, 17, 130], [1, 16, 50, 256], [0, 5, 64, 1000]))
        dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
        a, a_scale = operand(torch.randn(m, k, device=device), rng.choice([E4M3, E5M2]))
        b, b_scale = operand(torch.randn(n, k, device=device), E4M3)
        bias = torch.randn(n + 1, device=device).to(dtype)[rng.randrange(2) :][:n] if rng.random() < 0.5 else None
        want = (a.double() * a_scale) @ (b.double() * b_scale).t() + (0 if bias is None else bias.double())
        got = gemm(a, a_scale, b, b_scale, bias, dtype, False)
        assert got.dtype == dtype and off_by(got, want) < 2e-3, (m, n, k, dtype)


@pytest.mark.parametrize(("dtype", "low", "high"), [(E4M3, 0.03, 0.045), (E5M2, 0.05, 0.07)])
@pytest.mark.parametrize("fast", [False, True])
def test_error_against_unquantized_operands_is_fp8s(device, dtype, low, high, fast):
    a, b = torch.randn(2, 128, 512, device=device)
    got = gemm(*operand(a, dtype), *operand(b, E4M3), None, torch.bfloat16, fast)
    assert low < error(got, a.double() @ b.double().t()) < high


def scaled(rows, depth, dtype, block_rows, device, size=0.02):
    """A random operand, and its exact values. Block scales are an unaligned slice of a table, perhaps transposed."""
    data = (torch.randn(rows, depth, device=device) * 60).to(dtype)
    if not block_rows:
        scale = (torch.rand((), device=device) + 0.5) * size
        return QuantizedMatrix(data, scale), data.double() * scale
    steps, blocks = -(-depth // 128), -(-rows // block_rows)
    table = torch.full((steps, blocks + 3), torch.nan, device=device)
    scales = (table if rows % 3 else table.t().contiguous().t())[:, 1:-2]
    scales.uniform_(0.2 * size, 1.8 * size)
    each = scales.repeat_interleave(128, 0)[:depth].repeat_interleave(block_rows, 1)[:, :rows].t()
    return QuantizedMatrix.of(data, scales), data.double() * each


@pytest.mark.parametrize("blocks", [(0, 0), (1, 128), (1, 1), (128, 1), (0, 128), (1, 0)], ids=str)
@pytest.mark.parametrize("added", ["nothing", "residual", "itself"])
def test_our_gemm_matches_on_random_problems(device, blocks, added):
    """A margin makes a Hopper GPU take our kernel, and a large one gives each block many tiles."""
    rng, large = random.Random(f"{blocks}{added}"), 1 if device == "cpu" else 8
    for _ in range(4 * large if any(blocks) else 10 * large):
        m, n = rng.choice([1, 99, 256, 400 * large + 1]), rng.choice([13, 16, 128, 144, 130 * large, 384 * large])
        k, dtype = rng.choice([16, 128, 400, 400 * large]), rng.choice([torch.bfloat16, torch.float16, torch.float32])
        formats, size = rng.choice([(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]), rng.choice([0.02, 0.6])
        a, exact_a = scaled(m, k, formats[0], blocks[0], device, size)
        b, exact_b = scaled(n, k, formats[1], blocks[1], device, 4e-4 / size)
        bias = torch.randn(n, device=device).to(dtype) if rng.random() < 0.5 else None
        start = rng.choice([0, 0, 0, 1])
        guarded, residual = (torch.randn(2, (m + 1) * n + 8, device=device) * k**0.5).to(dtype)
        out, guard = guarded[start : start + m * n].view(m, n), guarded[start + m * n :].clone()
        addend = {"nothing": None, "residual": residual[: m * n].view(m, n), "itself": out}[added]
        want = exact_a @ exact_b.t() + (0 if bias is None else bias) + (0 if addend is None else addend)
        fast, margin = k <= 400 and rng.random() < 0.5, rng.choice([1, 120])
        gemm_into(out if addend is out else out.fill_(torch.nan), a, b, bias, fast, addend=addend, sm_margin=margin)
        case = (m, n, k, dtype, formats, size, bias is not None, start, fast, margin)
        # Other GPUs round block-scaled operands to BF16, and a product before its addend.
        assert off_by(out, want) < (2e-3 if device == "cpu" or has_kernel(out) else 6e-3), case
        assert torch.equal(guarded[start + m * n :], guard), case


@pytest.mark.parametrize("blocks", [(0, 0), (1, 128), (1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_the_route_without_our_kernel_matches(device, blocks, dtype, in_place):
    (a, exact_a), (b, exact_b) = (scaled(144, 272, E4M3, block, device) for block in blocks)
    addend, bias = (torch.randn(144, 144, device=device) * 20).to(dtype), torch.randn(144, device=device).to(dtype)
    want, out = exact_a @ exact_b.t() + bias + addend, addend if in_place else torch.empty_like(addend)
    gemm_library(out, a, b, bias, False, addend)
    assert off_by(out, want) < 6e-3  # up to three more roundings to BF16


def test_an_addend_is_summed_before_rounding(device):
    ones = torch.ones(16, 272, device=device)
    if device == "cuda" and not has_kernel(ones):
        pytest.skip("cuBLASLt rounds first")
    ones[:, 257:] = 0  # BF16 cannot hold 257
    a = ones.to(E4M3), ones.new_ones(())
    got = gemm(*a[:2], *a[:2], None, torch.bfloat16, False, ones.new_full((16, 16), -256, dtype=torch.bfloat16))
    assert got.eq(1).all(), got.unique()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_16_bit_operands_accumulate_in_fp32(device, dtype, tokens):
    a, b = (torch.randn(tokens, rows, device=device).to(dtype).t() for rows in (24, 40))
    total = torch.randn(24, 40, device=device)
    product = a.double() @ b.double().t()
    assert error(gemm(a, None, b, None, None, torch.float32, False), product) < 1e-5
    want = total + product
    assert error(gemm_into(total, QuantizedMatrix(a, None), QuantizedMatrix(b, None), addend=total), want) < 1e-5


@pytest.mark.parametrize("blocks", [(0, 0), (1, 128), (1, 1)], ids=str)
@pytest.mark.parametrize(("waits", "parts"), [(True, 1), (False, 1), (False, 2)])
def test_gates_take_block_scales_and_addends_in_uneven_chunks(device, blocks, waits, parts):
    chunks, rows, n, calls = 3, 200, 512, []
    words = torch.zeros((ctypes.sizeof(Lane) + ctypes.sizeof(Health)) // 8 + 1, dtype=torch.int64, device=device)
    if device == "cuda" and not has_kernel(words.float()):
        pytest.skip("gates need our kernel")
    words[Lane.arrived.offset // 8 :][:chunks] = MAX_PARTS << 16  # the first lease's stamp
    words[(ctypes.sizeof(Lane) + Health.host_copy.offset) // 8] = words[-1:].data_ptr()  # where a fault would be copied
    lease = (words.data_ptr(), words.data_ptr() + ctypes.sizeof(Lane), 0, 10**9)
    (a, exact_a), (b, exact_b) = (scaled(r, 528, E4M3, block, device) for r, block in zip((chunks * rows, n), blocks))
    addend = (torch.randn(parts, chunks * rows, n // parts, device=device) * 30).bfloat16()
    gate = Gate(lease, waits, rows, 1, lambda *call: calls.append(call), parts)
    out = gemm_into(torch.empty_like(addend), a, b, addend=addend, gate=gate, sm_margin=128)
    assert off_by(out, (exact_a @ exact_b.t()).unflatten(1, (parts, -1)).movedim(1, 0) + addend) < 2e-3
    if device == "cpu":
        assert calls == [(part, chunk) for chunk in (1, 2, 0)[waits:] for part in range(parts)]
    elif not waits:
        produced = words[Lane.produced.offset // 8 :][: parts * MAX_RANKS].view(parts, -1)[:, :chunks]
        assert produced.eq(rows * n // parts).all(), produced


@pytest.mark.gpu
def test_gemms_on_several_streams_and_in_graphs_each_take_all_their_tiles():
    """They run at once, so any two that shared a counter would leave tiles out."""
    ones = torch.ones(2048, 128, device="cuda")
    a, streams = QuantizedMatrix.of(ones.to(E4M3), ones.new_ones(())), [torch.cuda.Stream() for _ in range(3)]
    totals, graphs = ones.new_zeros(3, 2048, 2048), [torch.cuda.CUDAGraph() for _ in range(2)]

    def add(total):
        for _ in range(3):
            gemm_into(total, a, a, addend=total, sm_margin=100)

    add(totals[0].clone())
    for graph, total in zip(graphs, totals):
        with torch.cuda.graph(graph, stream=streams[2]):
            add(total)
    torch.cuda.synchronize()
    for stream, run in zip(streams, (graphs[0].replay, graphs[1].replay, lambda: add(totals[2]))):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            for _ in range(20):
                run()
    torch.cuda.synchronize()
    assert totals.eq(60 * 128).all(), totals.unique()


@pytest.mark.gpu
def test_our_gemm_accumulates_as_cublaslt_does():
    (a, exact_a), (b, exact_b) = (scaled(512, 16384, E4M3, 0, "cuda") for _ in range(2))
    errors, out, want = {}, torch.empty(512, 512, device="cuda"), exact_a @ exact_b.t()
    for fast in (False, True):
        gemm_library(out, a, b, None, fast)
        errors[fast, "library"] = error(out, want)
        errors[fast, "ours"] = error(gemm_into(out, a, b, None, fast, sm_margin=1), want)
    promoted, fast = (1.1 * errors[each, "library"] for each in (False, True))
    assert errors[False, "ours"] < promoted < errors[True, "ours"] < fast, errors


@pytest.mark.parametrize("blocks", [(0, 0), (1, 128), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("a_power", "b_power", "value"), [(-70, -70, 448), (64, 64, 2.0**-9), (118, -120, 448), (-120, 118, 448)]
)
def test_our_gemm_survives_scales_whose_product_does_not_fit(device, blocks, a_power, b_power, value):
    data = torch.full((16, 16), value, device=device).to(E4M3)
    shapes = {0: (), 1: (1, 16), 128: (1, 1)}
    a, b = (
        QuantizedMatrix.of(data, torch.full(shapes[block], 2.0**power, device=device))
        for block, power in zip(blocks, (a_power, b_power))
    )
    out = gemm_into(torch.empty(16, 16, device=device), a, b, sm_margin=1)
    assert out.eq(16 * value**2 * 2.0 ** (a_power + b_power)).all(), out.unique()


@pytest.mark.parametrize("blocks", [(1, 128), (1, 1)], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_scale_that_is_not_finite_spoils_its_row_alone(device, blocks, bad):
    (a, _), (b, _) = (scaled(64, 256, E4M3, block, device) for block in blocks)
    a.scale_inv[1, 5], a.scale_inv[1, 6] = bad, 1e-38 if blocks[1] > 1 else 8  # its neighbour takes the careful path
    finite = gemm(*a[:2], *b[:2], None, torch.float32, False).isfinite()
    assert not finite[5].any() and finite[:5].all() and finite[6:].all(), finite.sum(1)


@pytest.mark.parametrize("blocks", [(1, 128), (1, 1)], ids=str)
@pytest.mark.parametrize(
    ("a_power", "b_power"), [(0, 0), (8, 8), (-60, 8), (-61, 40), (-50, 100), (40, -60), (100, -120), (-120, 90)]
)
def test_scales_may_jump_from_step_to_step(device, blocks, a_power, b_power):
    """Some rows and columns jump at one step, in either half of a tile. Integers keep each step's product exact."""
    rows, steps = 400, 6
    data = torch.randint(1, 3, (2, rows, steps * 128), device=device).to(E4M3)
    a_scales, b_scales = (2 ** (-30 * torch.rand(steps, -(-rows // block), device=device)) for block in blocks)
    a_scales[2], b_scales[2] = 2.0**-60, 2.0**-30
    a_scales[2, [3, 200, 399]], b_scales[2, -(-200 // blocks[1]) - 1] = 2.0**a_power, 2.0**b_power
    exact_a, exact_b = (
        values.double() * scales.repeat_interleave(128, 0).repeat_interleave(block, 1)[:, :rows].t()
        for values, scales, block in zip(data, (a_scales, b_scales), blocks)
    )
    out = torch.empty(rows, rows, device=device)
    gemm_into(out, QuantizedMatrix.of(data[0], a_scales), QuantizedMatrix.of(data[1], b_scales), sm_margin=130)
    worst = (out / (exact_a @ exact_b.t()) - 1).abs().max().item()
    assert worst < (1e-5 if device == "cpu" or has_kernel(out) else 1e-2), worst


@pytest.mark.parametrize("blocks", [(0, 0), (1, 1)], ids=str)
def test_a_gemm_sees_all_that_the_one_before_it_wrote(device, blocks):
    """Ours may start while the kernel before it drains."""
    rows, depth = (16, 128) if device == "cpu" else (1024, 1024)
    ones = torch.ones(rows, depth, device=device)
    a = QuantizedMatrix.of(ones.to(E4M3), ones.new_ones((depth // 128, rows) if any(blocks) else ()))
    total = ones.new_zeros(rows, rows)
    if device == "cuda":
        torch.cuda._sleep(10**7)  # so that the launches queue up
    for _ in range(20):
        gemm_into(total, a, a, addend=total)
    assert total.eq(20 * depth).all(), total.unique()
