"""The cross-entropy's kernels against their references."""

import random

import pytest
import torch

from distfp8.kernels.vocabulary import (
    Objective,
    Share,
    Summary,
    conclude,
    conclude_reference,
    logit_gradient,
    logit_gradient_reference,
    summarize,
    summarize_reference,
)

pytestmark = pytest.mark.gpu
IGNORED = -100


def draw_share(draw, dtype):
    """Rows at any alignment, with ties, masked words, overflow, padding and other ranks' targets."""
    tokens, columns = draw.choice([1, 9, 33]), draw.choice([1, 6, 8, 15, 2048, 2055, 8200, 50257])
    first, offset = draw.choice([0, columns]), draw.randrange(8)
    around = 3 * torch.randn(tokens, columns + draw.choice([8, 9]), device="cuda") + draw.choice([0, 30, -1000])
    logits = around.round(decimals=draw.choice([0, 4])).to(dtype)[:, offset : offset + columns]
    for row in logits[1::2]:
        start = draw.choice([0, draw.randrange(columns)])
        row[start : start + draw.choice([1, 3000, columns])] = draw.choice([-torch.inf] * 2 + [torch.inf, torch.nan])
    vocabulary = max(1, first + columns - draw.choice([0, 0, 5, columns, -columns]))
    target = torch.randint(vocabulary, (tokens, 2), device="cuda")[:, 0]
    target[2::3] = IGNORED
    return Share(logits.contiguous() if draw.random() < 0.5 else logits, target, first, vocabulary)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_summaries_match(dtype):
    for draw in map(random.Random, range(100)):
        share = draw_share(draw, dtype)
        got, want = Summary(*summarize(share)), summarize_reference(share)
        for name in ("top", "chosen", "best") if share.words else ("top", "chosen"):
            torch.testing.assert_close(getattr(got, name), getattr(want, name), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(got.mass, want.mass, rtol=1e-5, atol=0, equal_nan=True)
        torch.testing.assert_close(got.total, want.total, rtol=0, atol=2e-5 * share.words, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_match_and_stay_inside_their_buffer(dtype):
    for draw in map(random.Random, range(100)):
        share = draw_share(draw, dtype)
        summary, shape = summarize_reference(share), share.logits.shape
        softmax = torch.stack([summary.top.clamp(min=-2000), summary.mass + 1]).float()
        dy = torch.rand(shape[0], device="cuda") if draw.random() < 0.5 else softmax.new_ones(1).expand(shape[0])
        how = softmax, dy, draw.choice([0.0, 0.1, 1.0]), IGNORED
        want = logit_gradient_reference(share, *how, share.logits.new_empty(shape))
        buffer, offset = want.new_full((want.numel() + 16,), 7), draw.randrange(9)
        out = buffer[offset:][: want.numel()].view(shape)
        if draw.random() < 0.5:
            share = share._replace(logits=out.copy_(share.logits))
        logit_gradient(share, *how, out)
        torch.testing.assert_close(out, want, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=2e-7, equal_nan=True)
        assert (buffer[:offset] == 7).all() and (buffer[offset + want.numel() :] == 7).all()


@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("size", [1, 3, 8])
def test_conclusions_match(size, smoothing):
    logits, target = torch.randn(300, size * 4, device="cuda").round(), torch.randint(size * 3, (300,), device="cuda")
    for value in (-torch.inf, torch.inf, torch.nan):
        logits[torch.rand_like(logits) < 0.01] = value
    target[::5], objective = IGNORED, Objective(size * 3, smoothing, IGNORED)
    shares = [Share(each, target, 4 * rank, size * 3) for rank, each in enumerate(logits.split(4, 1))]
    summaries = torch.stack([summarize(share) for share in shares]).transpose(0, 1)
    results = conclude(logits, summaries, target, objective), conclude_reference(summaries, target, objective)
    for got, want in zip(*results):
        torch.testing.assert_close(got, want.to(got.dtype), rtol=1e-6, atol=1e-12, equal_nan=True)


def test_logits_beyond_two_billion_elements():
    logits = torch.zeros(17000, 128256, dtype=torch.bfloat16, device="cuda")
    logits[-2:].normal_()
    target = torch.randint(128256, (17000,), device="cuda")
    share, last = Share(logits, target, 0, 128256), Share(logits[-2:].clone(), target[-2:], 0, 128256)
    summary, dy = summarize(share), torch.ones(17000, device="cuda")
    assert torch.equal(summary[:, -2:], summarize(last))
    softmax = summary[[0, 2]].float()
    want = logit_gradient(last, softmax[:, -2:], dy[-2:], 0.1, IGNORED, last.logits)
    assert torch.equal(logit_gradient(share, softmax, dy, 0.1, IGNORED, logits)[-2:], want)
