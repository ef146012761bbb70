"""Q's and K's norms and their rotation as one node, beside the same in FP64 by plain PyTorch."""

import random

import pytest
import torch

from distfp8.functional.norm import Norm
from distfp8.functional.qk_norm import can_fuse, normed_heads
from distfp8.kernels.rope import Angles
from tests.helpers import error, same_bits
from tests.kernels.test_rope import ROUNDING, strided


def plain(mixed, weights, chosen, heads, eps, zero_centered):
    *parts, v = mixed.split(heads, -2)
    for i, weight in enumerate(weights):
        x = torch.nn.functional.rms_norm(parts[i], weight.shape, weight + zero_centered, eps)
        first, second = x.chunk(2, -1)
        parts[i] = x * chosen.cos() + torch.cat([-second, first], -1) * chosen.sin()
    return *parts, v


def random_case(rng, dtype, device):
    tokens, batch, channels = rng.choice([1, 5, 37, 300]), rng.choice([1, 3]), rng.choice([16, 32, 64, 128, 256])
    leading, token_dim = rng.choice([((tokens,), 0), ((tokens, batch), 0), ((batch, tokens), 1)])
    groups, aligned = rng.choice([1, 2, 5]), rng.random() < 0.8
    heads = [groups * rng.choice([1, 3, 4]), groups, groups]
    mixed, *grads = (strided(rng, (*leading, n, channels), dtype, device, aligned) for n in (sum(heads), *heads))
    kind = rng.choice([dtype, torch.float32])
    weights = [torch.randn(channels).to(device, kind).requires_grad_() for _ in "qk"]
    table = strided(rng, (300, 1, 1, channels), torch.float32, device, False).mul_(rng.choice([1, 1e4]))
    angles = Angles(table, rng.choice([None, torch.randint(300, leading, device=device)]))
    return mixed.requires_grad_(), weights, angles, heads, token_dim, grads


@pytest.mark.parametrize("dtype", ROUNDING)
def test_random_cases_match_plain_pytorch(device, dtype):
    rng = random.Random(str(dtype))
    for _ in range(25):
        mixed, weights, angles, heads, token_dim, grads = random_case(rng, dtype, device)
        settings = rng.choice([1e-6, 0.1]), rng.random() < 0.5
        norms = [Norm(each, None, *settings) for each in weights]
        assert can_fuse(mixed, norms, angles)

        def results(out, inputs, grads=grads):
            return *out, *torch.autograd.grad(out, inputs, [each.to(out[0].dtype) for each in grads])

        got, again = (results(normed_heads(mixed, heads, token_dim, norms, angles), [mixed, *weights]) for _ in "12")
        exact = [each.detach().double().requires_grad_() for each in (mixed, *weights)]
        chosen = angles.for_tokens(mixed, token_dim).double()
        for ours, want in zip(got, results(plain(exact[0], exact[1:], chosen, heads, *settings), exact), strict=True):
            assert error(ours, want) < ROUNDING[dtype]
        assert all(map(same_bits, got, again))


def test_second_derivatives_match_plain_pytorch(device):
    mixed, weights, angles, heads, token_dim, _ = random_case(random.Random(1), torch.float32, device)

    def second(out):
        first = torch.autograd.grad(sum(each.sin().sum() for each in out), [mixed, *weights], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [mixed, *weights])

    got = second(normed_heads(mixed, heads, token_dim, [Norm(each) for each in weights], angles))
    for ours, want in zip(got, second(plain(mixed, weights, angles.for_tokens(mixed, token_dim), heads, 1e-5, False))):
        assert error(ours, want) < 1e-4


def test_no_tokens_give_zero_gradients(device):
    mixed, weight = torch.ones(2, 0, 3, 16, device=device), torch.ones(16, device=device, requires_grad=True)
    angles = Angles(torch.ones(4, 1, 1, 16, device=device), None)
    sum(normed_heads(mixed, (1, 1, 1), 1, [Norm(weight)] * 2, angles)).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("channels, width, biased", [(96, 96, False), (64, 32, False), (64, 64, True)])
def test_other_sizes_and_layer_norms_stay_apart(channels, width, biased):
    norm = Norm(torch.ones(channels), torch.ones(channels) if biased else None)
    assert not can_fuse(torch.ones(1, 2, 3, channels), [norm] * 2, Angles(torch.ones(2, 1, 1, width), None))
