"""The 16-bit attention kernel against the PyTorch backend, with every kind of term."""

import itertools
import random

import pytest
import torch

from distfp8.kernels.attention import half_kernel, order, plain
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.operands import locate
from distfp8.kernels.attention.task import CAUSAL, UNMASKED, Band, BoundScoreMod, Packed, Softmax, Task, Window
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import assert_matches, dense, inputs, window_mask

pytestmark = pytest.mark.gpu
GPU = "cuda"
LENGTHS = [1, 37, 64, 128, 150, 336]


def side(draw, documents):
    """Its bounds, rows and places. Packed rows end in padding, and their indices in the bias may have gaps."""
    lengths = [draw.choice([0, *LENGTHS]) for _ in range(documents - 1)] + [draw.choice(LENGTHS)]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=GPU)
    tokens = sum(lengths) + (draw.choice([0, 70]) if documents > 1 else 0)
    document, place = locate(bounds, tokens)
    position, index = place + draw.choice([0, 5]), place + place // draw.choice([50, 200, 999])
    return bounds, tokens, torch.stack([document, position, index])


def broadcast(draw, *sizes):
    values = torch.randn([draw.choice([1, size, size, size]) for size in sizes], device=GPU)
    return values.mT.contiguous().mT if draw.random() < 0.3 else values


def draw_task(draw, dtype, channels):
    documents, groups = draw.choice([1, 1, 4]), draw.choice([1, 2])
    batch, heads = draw.choice([1, 2]) if documents == 1 else 1, groups * draw.choice([1, 3])
    (cu_queries, queries, down), (cu_keys, keys, across) = side(draw, documents), side(draw, documents)
    tensors = inputs(GPU, dtype, batch, queries, keys, heads, groups, *channels)
    packed = Packed(cu_queries, cu_keys, 0, 0, draw.random() < 0.5, False) if documents > 1 else None
    for tensor, bounds in zip(tensors, (cu_queries, cu_keys, cu_keys, cu_queries)):
        tensor[:, bounds[-1] :] = torch.nan
    score_mod = BoundScoreMod(None, draw.random() < 0.5, draw.choice([0, 1.5, 30]), None, documents > 1, (down, across))
    if draw.random() < 0.7:
        bias = broadcast(draw, batch * documents, heads, 415, draw.choice([415, 416, 416]))
        score_mod = score_mod._replace(
            bias=bias.masked_fill(bias < -2, -torch.inf).to(draw.choice([dtype, torch.float32]))
        )
    if draw.random() < 0.4:
        score_mod = score_mod._replace(slopes=broadcast(draw, batch * documents, heads).double().abs() / 16)
    mask = (broadcast(draw, batch, heads, queries, keys) > 0.5).expand(batch, heads, queries, keys)
    softmax = Softmax(channels[0] ** -0.5, mask=draw.choice([None, mask]), score_mod=score_mod)
    return tensors, Task(Band.of(draw.choice([CAUSAL, UNMASKED, Window(70, 3), Window(5, -1)])), packed, softmax)


def run(backend, q, k, v, grad, task, rounded=None):
    """The output and three gradients, then the log-sum-exp, the peaks and the bias's gradient.

    The backward may start from a `rounded` output, since a bias's gradient can be a sum that all but cancels.
    """
    score_mod, peaks = task.softmax.score_mod, torch.full((q.shape[2],), -torch.inf, device=GPU)
    sums = None if score_mod.bias is None else torch.zeros(score_mod.bias.shape, device=GPU)
    task = task._replace(softmax=task.softmax._replace(score_mod=score_mod._replace(peaks=peaks, bias_gradient=sums)))
    out, lse = backend.forward(q, k, v, task)
    result = Partial(out if rounded is None else rounded, lse)
    return out, *backend.backward(grad, q, k, v, result, task), lse, peaks, sums


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [(20, 8), (64, 64), (72, 128), (128, 128), (192, 128), (256, 256)], ids=str)
def test_random_tasks_match_the_pytorch_backend(dtype, channels):
    for number in range(16):
        tensors, task = draw_task(random.Random(f"{number} {dtype} {channels}"), dtype, channels)
        got = run(half_kernel, *tensors, task)
        want = run(plain, *(each.nan_to_num() for each in tensors), task, got[0])
        for ours, exact in zip(got[4:6], want[4:6]):
            torch.testing.assert_close(ours, exact, rtol=1e-3, atol=2e-3)
        assert_matches(got, [each.where(each.norm() > 1e-4, 0) for each in want[:4]], dtype, number)
        assert got[6] is None or (got[6] - want[6]).norm() < 2e-3 * max(want[6].norm(), 1), number


@pytest.mark.parametrize("channels", [(40, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("term", [None, "cap", "slopes"])
def test_the_kernels_for_one_term_match_in_any_order_of_work(monkeypatch, channels, term):
    """A small GPU takes a key head's query heads together, and in several sections."""
    for number in range(12):
        draw, dtype = random.Random(f"{number} {term} {channels}"), (torch.bfloat16, torch.float16)[number % 2]
        monkeypatch.setattr(order, "_SMS", draw.choice([1, 132]))
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", draw.choice("01"))
        (q, k, v, grad), task = draw_task(draw, dtype, channels)
        places, slopes = task.softmax.score_mod.places, torch.rand(1, q.shape[2], device=GPU) / 16
        terms = {"cap": BoundScoreMod(cap=1.5), "slopes": BoundScoreMod(slopes=slopes, places=places)}
        task = task._replace(softmax=Softmax(task.softmax.scale, score_mod=terms.get(term)))
        result, finite = half_kernel.forward(q, k, v, task), [each.nan_to_num() for each in (q, k, v)]
        out, lse = plain.forward(*finite, task)
        want = out, *plain.backward(grad.nan_to_num(), *finite, Partial(result.out, lse), task)
        got = result.out, *half_kernel.backward(grad, q, k, v, result, task)
        torch.testing.assert_close(result.lse, lse, rtol=1e-3, atol=2e-3)
        assert_matches(got, [each.where(each.norm() > 1e-4, 0) for each in want], dtype, number)


@pytest.mark.parametrize("channels", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_a_second_call_adds_to_the_first_in_place(channels):
    q, k, v, grad = inputs(GPU, torch.bfloat16, 2, 700, 900, 4, 2, *channels)
    task = Task(Band.of(UNMASKED), None, Softmax(channels[0] ** -0.5))
    first = task._replace(softmax=task.softmax.among_steps()[0])
    early, late = (k[:, :500], v[:, :500]), (k[:, 500:], v[:, 500:])
    total = half_kernel.forward(q, *early, first)
    half_kernel.forward(q, *late, task, total)
    result = Partial(total.out.bfloat16(), total.lse)
    dq, *shares = half_kernel.backward(grad, q, *early, result, first)
    _, *others = half_kernel.backward(grad, q, *late, result, task, dq)
    want = plain.forward(q, k, v, task)
    got = total.out, dq, *(torch.cat(pair, 1) for pair in zip(shares, others))
    assert total.out.dtype == dq.dtype == torch.float32
    assert_matches(got, (want.out, *plain.backward(grad, q, k, v, want, task)), torch.bfloat16)


@pytest.mark.parametrize("channels", [64, 128, 256])
def test_both_passes_drop_the_same_weights(channels):
    q, k, v, grad = inputs(GPU, torch.bfloat16, 2, 300, channels, 4, 2, channels)
    task = Task(Band.of(UNMASKED), None, Softmax(channels**-0.5, dropout=0.25, drawn=torch.tensor(5 << 50)))
    identity = torch.eye(channels).to(v)[None, :, None].expand_as(v)  # makes the output the weights themselves
    kept = (half_kernel.forward(q, k, identity, task).out != 0).transpose(1, 2).cpu() / 0.75
    result = half_kernel.forward(q, k, v, task)
    want = dense(q, k, v, grad, window_mask(300, channels), kept=kept)
    assert abs(kept.mean() - 1) < 0.01
    assert_matches((result.out, *half_kernel.backward(grad, q, k, v, result, task)), want, torch.bfloat16)


@pytest.mark.parametrize("channels", [64, 128, 256])
def test_fp16_keeps_small_gradients_of_many_scores(channels):
    q, k, v, grad = inputs(GPU, torch.float16, 1, 2048, 2048, 2, 2, channels)
    task = Task(Band.of(UNMASKED), None, Softmax(channels**-0.5))
    result = half_kernel.forward(q, k, v, task)
    small, usual = (half_kernel.backward(grad / divisor, q, k, v, result, task) for divisor in (256, 1))
    assert all(error(256 * each, exact) < 0.003 for each, exact in zip(small, usual))


def test_a_document_is_safe_from_nan_in_its_neighbours():
    tensors = inputs(GPU, torch.bfloat16, 1, 500, 500, 4, 2, 128)
    bounds = torch.tensor([0, 70, 330, 500], dtype=torch.int32, device=GPU)
    task = Task(Band.of(UNMASKED), Packed(bounds, bounds, 0, 0, False, True), Softmax(128**-0.5))
    want = dense(*(each[:, 70:330] for each in tensors), window_mask(260, 260))
    for each in tensors:
        each[:, :70] = each[:, 330:] = torch.nan
    q, k, v, grad = tensors
    result = half_kernel.forward(q, k, v, task)
    got = result.out, *half_kernel.backward(grad, q, k, v, result, task)
    assert_matches([each[:, 70:330] for each in got], want, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("channels", [64, 128, 256])
@pytest.mark.parametrize("first", [0, 1, 8])
def test_a_long_bias_and_mask_match_at_any_alignment(dtype, channels, first):
    tensors = inputs(GPU, torch.bfloat16, 2, 700, 1008, 4, 2, channels)
    bias = torch.randn(1, 4, 700, 1024, device=GPU, dtype=dtype)[..., first : first + 1008]
    mask = (torch.rand(2, 4, 700, 1024, device=GPU) < 0.5)[..., 2 * first : 2 * first + 1008]
    places = tuple(torch.arange(tokens, device=GPU).expand(3, -1) for tokens in (700, 1008))
    task = Task(
        Band.of(UNMASKED), None, Softmax(channels**-0.5, mask=mask, score_mod=BoundScoreMod(bias, places=places))
    )
    got = run(half_kernel, *tensors, task)
    want = run(plain, *tensors, task, got[0])
    assert_matches(got, want, torch.bfloat16)
    assert (got[6] - want[6]).norm() < 2e-3 * want[6].norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [64, 128, 256])
@pytest.mark.parametrize(("keys", "first"), [(512, 0), (300, 0), (301, 0), (300, 1)])
def test_a_biass_gradient_adds_up_in_16_bits_at_any_alignment(dtype, channels, keys, first):
    q, k, v, grad = inputs(GPU, dtype, 2, 200, keys, 4, 2, channels)
    bias, results = torch.randn(1, 4, 200, keys + first, device=GPU, dtype=dtype), []
    places = torch.arange(200, device=GPU).expand(3, -1), torch.arange(first, first + keys, device=GPU).expand(3, -1)
    for sums in (torch.zeros_like(bias), torch.zeros_like(bias, dtype=torch.float32)):
        score_mod = BoundScoreMod(bias, places=places, bias_gradient=sums)
        task = Task(Band.of(Window(-1, 150)), None, Softmax(channels**-0.5, score_mod=score_mod))
        half_kernel.backward(grad, q, k, v, half_kernel.forward(q, k, v, task), task)
        results.append(sums)
    assert error(*results) < torch.finfo(dtype).eps and not results[0][..., :first].any()


def test_deterministic_reruns_have_the_same_bits_and_nan_stays_visible(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    q, k, v, grad = inputs(GPU, torch.bfloat16, 2, 1100, 1100, 8, 2, 128)
    places = torch.arange(1100, device=GPU).expand(3, -1)
    score_mod = BoundScoreMod(cap=20.0, slopes=torch.rand(1, 8, device=GPU) / 16, places=(places, places))
    task = Task(Band.of(CAUSAL), None, Softmax(0.1, score_mod=score_mod))
    first = run(half_kernel, q, k, v, grad, task)
    assert_matches(first, run(plain, q, k, v, grad, task), torch.bfloat16)
    for _ in range(3):
        assert all(map(same_bits, run(half_kernel, q, k, v, grad, task)[:6], first))
    q[0, 7, 0, 0] = torch.nan
    out, dq, _, _, _, peaks, _ = run(half_kernel, q, k, v, grad, task)
    assert out[0, 7, 0].isnan().all() and dq[0, 7, 0].isnan().all() and out[0, 8:].isfinite().all()
    assert peaks.isnan().tolist() == [True] + [False] * 7
