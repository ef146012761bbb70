import pytest
import torch
import torch.nn.functional as F

from distfp8.functional import head
from distfp8.functional.dense import LinearCall, dense
from distfp8.quantization.specs import DEFAULT_RECIPE, precision_of
from distfp8.quantization.stack import Mode
from tests.helpers import error

WORDS = 201


@pytest.mark.parametrize("trained", ["xwb", "w", "xb"])
@pytest.mark.parametrize("chunks", [1, 3, 12])
@pytest.mark.parametrize(
    ("dtype", "recipe", "limit"),
    [(torch.float32, None, 1e-5), (torch.bfloat16, None, 0.01), (torch.bfloat16, DEFAULT_RECIPE, 0.12)],
)
def test_the_chunks_gradients_add_up(monkeypatch, device, dtype, recipe, limit, chunks, trained):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 192 // chunks * WORDS)
    monkeypatch.setattr(head, "_ROUNDED_SUMS", 2)  # so that three chunks become two, and twelve add up in FP32
    mode, target = Mode(recipe and precision_of(recipe), False), torch.randint(WORDS, (192,), device=device)
    values = torch.randn(192, 32), torch.randn(WORDS, 32) / 6, torch.randn(WORDS)
    ours = [each.to(device, dtype).requires_grad_(name in trained) for name, each in zip("xwb", values)]
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in ours]

    def score(chunk, x, weight, bias):
        logits = dense("head", x, (LinearCall((weight,), None, (bias,)),), mode, bypasses=chunk.bypasses)
        return F.cross_entropy(logits.float(), chunk.target, reduction="none")

    (head.chunked_losses(score, target, *ours, sums=True) / 7).backward()
    (F.cross_entropy(F.linear(*exact), target, reduction="sum") / 7).backward()
    for got, want in zip(ours, exact):
        assert got.grad is None if want.grad is None else error(got.grad, want.grad) < limit
