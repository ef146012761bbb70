import pytest
import torch

from distfp8.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from distfp8.kernels.rope import rotate_reference
from tests.helpers import error, same_bits


def turned(t, positions, width, interleaved=False):
    """Each pair of channels as a complex number, times a phase. `positions` broadcasts to t's leading sizes."""
    t = t.cpu().double()
    first = torch.arange(0, width, 2) if interleaved else torch.arange(width // 2)
    second = first + (1 if interleaved else width // 2)
    angles = positions[..., None, None] * 10000.0 ** (-torch.arange(0, width, 2).double() / width)
    product = torch.complex(t[..., first], t[..., second]) * torch.exp(1j * angles)
    return t.index_copy(-1, first, product.real).index_copy(-1, second, product.imag)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-3)])
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("percent", [1.0, 0.5])
def test_rotation_and_its_gradient_are_rounded_once(device, dtype, limit, tensor_format, interleaved, percent):
    freqs = RotaryPositionEmbedding(16, percent, interleaved=interleaved).to(device)(400)
    t = torch.randn(300, 2, 6, 16).to(device, dtype)[:, :, 1:4].requires_grad_()
    grad = torch.randn(t.shape).to(t)
    flip = (lambda x: x.transpose(0, 1)) if tensor_format == "bshd" else (lambda x: x)
    for starts in (None, torch.tensor([100, 3])):
        positions = torch.arange(300)[:, None] + (0 if starts is None else starts)
        out = flip(apply_rotary_pos_emb(flip(t), freqs, tensor_format, starts, interleaved))
        assert out.dtype == dtype and error(out, turned(t, positions, int(16 * percent), interleaved)) < limit
        (dt,) = torch.autograd.grad(out, t, grad)
        assert error(dt, turned(grad, -positions, int(16 * percent), interleaved)) < limit


@pytest.mark.parametrize("interleaved", [False, True])
def test_any_table_of_angles_matches_the_reference(device, interleaved):
    t = torch.randn(3, 2, 7, dtype=torch.float64, device=device, requires_grad=True)
    freqs = torch.randn(3, 1, 1, 4, dtype=torch.float64, device=device)

    def rotate(t, freqs):
        return apply_rotary_pos_emb(t, freqs, "thd", None, interleaved, cu_seqlens=torch.tensor([0, 3]))

    assert error(rotate(t, freqs), rotate_reference(t, freqs[:, 0].cos(), freqs[:, 0].sin(), interleaved)) < 1e-12
    assert torch.autograd.gradcheck(rotate, (t, freqs)) and torch.autograd.gradgradcheck(rotate, (t, freqs))
    assert torch.autograd.gradcheck(rotate, (t, freqs.requires_grad_()))


def held(tokens, rank, size):
    chunks = torch.arange(tokens).view(2 * size, -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (0, 3), (1, 3), (2, 3)])
def test_each_context_parallel_rank_takes_its_own_positions(device, rank, size):
    freqs, ring = RotaryPositionEmbedding(8).to(device)(40), {"cp_size": size, "cp_rank": rank}
    t = torch.randn(24 // size, 2, 3, 8, device=device)
    assert error(apply_rotary_pos_emb(t, freqs, **ring), turned(t, held(24, rank, size)[:, None], 8)) < 1e-4

    lengths, starts = [12, 0, 30], torch.tensor([5, 0, 2])
    positions = torch.cat([held(length, rank, size) + start for length, start in zip(lengths, starts)])
    t, bounds = torch.randn(len(positions) + 50, 3, 8, device=device), torch.tensor([0, 12, 12, 42], device=device)
    got = apply_rotary_pos_emb(t, freqs, "thd", starts, cu_seqlens=bounds, **ring)
    assert error(got[:-50], turned(t[:-50], positions, 8)) < 1e-4 and torch.equal(got[-50:], t[-50:])


def test_angles_stay_exact_through_casts_autocast_and_meta(device):
    want = RotaryPositionEmbedding(64).to(device)(5000)
    with torch.device("meta"):
        late = torch.nn.Sequential(RotaryPositionEmbedding(64))
    for module in (late.half().to_empty(device=device)[0], RotaryPositionEmbedding(64).to(device).bfloat16()):
        with torch.autocast(device, torch.bfloat16):
            assert same_bits(module(5000), want)
        assert same_bits(module.to_empty(device=device)(5000), want)


def test_a_table_from_inference_mode_serves_training():
    with torch.inference_mode():
        freqs = RotaryPositionEmbedding(8).cpu()(5)
    t = torch.randn(5, 1, 2, 8, requires_grad=True)
    out = apply_rotary_pos_emb(t, freqs)
    assert error(torch.autograd.grad(out, t, out)[0], t) < 1e-6


def test_saved_frequencies_load():
    module = RotaryPositionEmbedding(64)
    exact, want = module.inv_freq.clone(), module(100)
    module.load_state_dict({"inv_freq": exact / 2})
    assert same_bits(module.bfloat16()(100), want / 2)
    module.load_state_dict({"inv_freq": exact.bfloat16()}, assign=True)
    assert same_bits(module(100), want)


def test_offset_and_interpolation_move_the_positions():
    plain, stretched = RotaryPositionEmbedding(8), RotaryPositionEmbedding(8, 1.0, 2, 10)
    assert same_bits(plain(5, offset=3), plain(8)[3:])
    assert same_bits(stretched(20), plain(20) / 2) and same_bits(stretched(40), plain(40) / 4)
    assert apply_rotary_pos_emb(torch.ones(0, 2, 3, 8), plain(0)).shape == (0, 2, 3, 8)


def test_compiles_to_one_graph(device):
    torch.compiler.reset()
    module, bounds = RotaryPositionEmbedding(8).to(device), torch.tensor([0, 4, 12], device=device)

    def both(t):
        dense = apply_rotary_pos_emb(t, module(12), cp_size=2, cp_rank=1)
        return dense[:, 0] + apply_rotary_pos_emb(t[:, 1], module(12), "thd", cu_seqlens=bounds, cp_size=2)

    t = torch.randn(6, 2, 3, 8, device=device, requires_grad=True)
    got, want = torch.compile(both, fullgraph=True, backend="aot_eager")(t), both(t)
    assert error(got, want) < 1e-6
    assert error(*(torch.autograd.grad(out, t, t[:, 0])[0] for out in (got, want))) < 1e-6


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((11, 1, 1, 8), {}, "freqs has 10 positions"),
        ((6, 1, 1, 8), {"cp_size": 2}, "12 tokens"),
        ((3, 1, 1, 8), {"cp_size": 2}, "multiple of 4"),
        ((4, 1, 1, 8), {"cp_rank": 1}, "cp_rank=1"),
        ((4, 1, 1, 6), {}, "at most 6"),
        ((4, 1, 8), {"tensor_format": "thd"}, "cu_seqlens is None"),
        ((4, 1, 1, 8), {"start_positions": torch.tensor([1, 2])}, "start_positions"),
    ],
)
def test_bad_arguments_are_named(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        apply_rotary_pos_emb(torch.ones(shape), RotaryPositionEmbedding(8)(10), **arguments)
