import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distfp8.context_parallel.ring import Ring
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.primitive import choose_backend
from distfp8.kernels.attention.segments import Blocks, Segments
from distfp8.kernels.attention.task import CAUSAL, UNMASKED, Segment, Softmax, Window
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import TOLERANCE, assert_matches, dense, force, inputs, window_mask

BACKENDS = [
    ("PyTorch", "cpu", torch.float32),
    ("PyTorch", "cpu", torch.bfloat16),
    pytest.param("PyTorch", "cuda", torch.float32, marks=pytest.mark.gpu),
    pytest.param("FlashAttention", "cuda", torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param("FlashAttention", "cuda", torch.float16, marks=pytest.mark.gpu),
    pytest.param("cuDNN", "cuda", torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param("16-bit kernel", "cuda", torch.bfloat16, marks=pytest.mark.gpu),
    pytest.param("16-bit kernel", "cuda", torch.float16, marks=pytest.mark.gpu),
]
each_backend = pytest.mark.parametrize(("backend", "where", "dtype"), BACKENDS)


def whole(q, k, offset=0):
    return Segment(range(q.shape[1]), range(k.shape[1]), offset)


def run(q, k, v, grad, window, offset=0, **softmax):
    alone, softmax = Ring.alone(whole(q, k, offset), window), Softmax(q.shape[-1] ** -0.5, **softmax)
    out, lse = alone.forward(q, k, v, softmax)
    return out, *alone.backward(grad, q, k, v, Partial(out.to(q.dtype), lse), softmax), lse


def assert_same_lse(got, want, dtype):
    empty = want == -torch.inf
    assert torch.equal(got.cpu() == -torch.inf, empty)
    assert error(got.cpu()[~empty], want[~empty]) < TOLERANCE[dtype]


@each_backend
def test_random_shapes_and_windows_match_dense_attention(monkeypatch, backend, where, dtype):
    force(monkeypatch, backend)
    draw = random.Random(0).choice
    for _ in range(10 if backend == "cuDNN" else 40):
        lengths = [2, 37, 64, 131, 600] if backend == "cuDNN" else [0, 1, 2, 37, 64, 131, 600]
        queries, keys, groups = draw(lengths), draw(lengths), draw([1, 2])
        window, offset = draw([CAUSAL, UNMASKED]), 0
        if backend != "cuDNN":
            window = draw([window, Window(draw([-1, 0, 5, 70]), draw([-1, 0, 3, 70]))])
            offset = draw([0, keys - queries, 9, -9])
        shape = (draw([1, 2]), queries, keys, groups * draw([1, 3]), groups, draw([5, 16, 64]), draw([None, 12]))
        tensors = inputs(where, dtype, *shape)
        got, want = run(*tensors, window, offset), dense(*tensors, window_mask(queries, keys, *window, offset))
        assert_matches(got, want, dtype, (shape, window, offset))
        assert_same_lse(got[4], want[4], dtype)


@each_backend
def test_any_strides_give_the_same_result(monkeypatch, backend, where, dtype):
    force(monkeypatch, backend)
    q, k, v, grad = inputs(where, dtype, 2, 70, 70, channels=32)
    want = dense(q, k, v, grad, window_mask(70, 70, *CAUSAL))
    layouts = [
        lambda t: t,
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.mT.contiguous().mT,
        lambda t: torch.cat([t, t], 2)[:, :, t.shape[2] :],
        lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    ]
    for layout in layouts:
        assert_matches(run(layout(q), layout(k), layout(v), layout(grad), CAUSAL), want, dtype)
        assert_matches(run(q, k, v, layout(grad), CAUSAL), want, dtype)


@each_backend
@pytest.mark.parametrize("recurring", [False, True])
def test_segments_merge_into_whole_attention(monkeypatch, backend, where, dtype, recurring):
    force(monkeypatch, backend)
    recurring |= backend == "cuDNN"  # which has no packed calls
    q, k, v, grad = inputs(where, dtype, 2, 90, 90)
    blocks = [range(50, 90), range(13), range(13, 50)]
    segments = np.array([(0, 0, 90, keys.start, len(keys), -keys.start, 0) for keys in blocks], np.int32)
    (several,), softmax = Segments.each(Blocks.visible(*segments.T, window=CAUSAL), recurring, [None]), Softmax(0.25)
    merged = Ring.alone(several, CAUSAL).forward(q, k, v, softmax)
    sums = Ring.alone(several, CAUSAL).backward(grad, q, k, v, Partial(merged.out.to(dtype), merged.lse), softmax)
    want = dense(q, k, v, grad, window_mask(90, 90, *CAUSAL))
    assert merged.out.dtype == torch.float32
    assert_matches((merged.out, *sums), want, dtype)
    assert_same_lse(merged.lse, want[4], dtype)


@each_backend
def test_backward_uses_the_dropout_mask_of_the_forward(monkeypatch, backend, where, dtype):
    force(monkeypatch, backend)
    if backend == "cuDNN":  # which must pass dropout on
        monkeypatch.setenv("NVTE_FLASH_ATTN", "1")
    q, k, v, grad = inputs(where, dtype, 2, 128, 128, channels=128)
    identity = torch.eye(128).to(v)[None, :, None].expand_as(v)  # makes the output the weights themselves
    masks = [run(q, k, identity, grad, UNMASKED, dropout=0.25, seed=seed)[0].cpu() != 0 for seed in (1 << 60, 8)]
    assert abs(masks[0].float().mean() - 0.75) < 0.01
    assert abs((masks[0] & masks[1]).float().mean() - 0.75**2) < 0.01
    assert all(abs((masks[0] & masks[0].roll(n, 1)).float().mean() - 0.75**2) < 0.01 for n in (1, 2, 8))
    want = dense(q, k, v, grad, window_mask(128, 128), kept=masks[0].transpose(1, 2) / 0.75)
    generators = torch.cuda if where == "cuda" else torch
    before = generators.get_rng_state()
    assert_matches(run(q, k, v, grad, UNMASKED, dropout=0.25, seed=1 << 60), want, dtype)
    assert torch.equal(generators.get_rng_state(), before)


class LargestTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = self.products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        self.products += function is torch.ops.aten.bmm.default
        return result


def test_plain_memory_is_linear_and_hidden_tiles_are_skipped(device):
    tensors, seen = inputs(device, torch.float32, 1, 4096, 4096, 1, 1, 8), {}
    for window in (UNMASKED, CAUSAL, Window(100, 0)):
        with LargestTensor() as seen[window]:
            run(*tensors, window)
    assert seen[UNMASKED].largest <= 4096 * 128
    assert seen[CAUSAL].products < 0.65 * seen[UNMASKED].products
    assert seen[Window(100, 0)].products <= 0.25 * seen[UNMASKED].products


def test_huge_logits_stay_finite_and_nan_stays_visible(device):
    q, k, v, grad = inputs(device, torch.float32, 1, 600, 600)
    assert all(tensor.isfinite().all() for tensor in run(q * 100, k * 100, v, grad, CAUSAL))
    q[0, 7, 0, 0] = torch.nan
    out, dq, *_ = run(q, k, v, grad, CAUSAL)
    assert out[0, 7, 0].isnan().all() and dq[0, 7, 0].isnan().all() and out[0, 8:].isfinite().all()


def test_deterministic_mode_repeats_bit_for_bit(monkeypatch, device):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    tokens = 2048 if device == "cuda" else 200
    tensors = inputs(device, torch.bfloat16, 2, tokens, tokens, channels=64)
    first = run(*tensors, CAUSAL)
    for _ in range(3):
        assert all(map(same_bits, run(*tensors, CAUSAL), first))
    assert not torch.are_deterministic_algorithms_enabled()


def test_no_backend_is_an_error_that_says_why_each_lost(monkeypatch, device):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    with pytest.raises(ValueError, match=r"cuDNN needs .*FlashAttention .*NVTE_FLASH_ATTN=0.*NVTE_UNFUSED_ATTN=0"):
        run(*inputs(device, torch.float32, 1, 8, 8), CAUSAL)


@pytest.mark.gpu
def test_the_fastest_backend_that_fits_is_chosen(monkeypatch):
    def choice(dtype=torch.bfloat16, window=CAUSAL, channels=128):
        q, k, v, _ = inputs("cuda", dtype, 1, 64, 64, channels=channels)
        return choose_backend(q, k, v, whole(q, k), window, Softmax(1.0))

    assert choice() == choice(window=Window(5, 0)) == choice(channels=192) == ("16-bit kernel", {})
    assert choice(torch.float32).name == choice(channels=264).name == "PyTorch"
    force(monkeypatch, "cuDNN")
    monkeypatch.setenv("NVTE_FLASH_ATTN", "1")
    assert choice().name == choice(window=Window(64, 0)).name == "cuDNN"
    assert choice(window=Window(5, 0)).name == choice(channels=192).name == "FlashAttention"
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert choice().name == "FlashAttention" and choice().passed_over["cuDNN"] == "has no deterministic backward"
