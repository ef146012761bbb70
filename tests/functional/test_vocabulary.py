"""`embedding` and `cross_entropy` on a program's own tensors, against PyTorch's on the whole vocabulary."""

import pytest
import torch
import torch.nn.functional as F

from distfp8.functional import cross_entropy, embedding
from tests.helpers import error

WORDS = 11


def share(whole, dim, group):
    """With zeros for padding."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    rows = whole.detach().movedim(dim, 0)
    padded = torch.cat([rows, rows.new_zeros(-WORDS % ranks, *rows.shape[1:])])
    return padded.chunk(ranks)[rank].movedim(0, dim).contiguous()


def compiled_if(compiles, function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function


def looks_up(group, device, compiles):
    ids, dy = torch.arange(24, device=device).view(12, 2) % WORDS, torch.randn(12, 2, 5, device=device)
    whole = torch.randn(WORDS, 5, device=device, requires_grad=True)
    want = F.embedding(ids, whole, padding_idx=-2)
    want.backward(dy)
    run = compiled_if(compiles, embedding)
    for scatter in (False, True):
        weight = share(whole, 0, group).requires_grad_()
        got = run(ids, weight, group=group, vocab_size=WORDS, padding_idx=-2, sequence_parallel=scatter)
        own = slice(group.rank() * len(got), (group.rank() + 1) * len(got)) if scatter and group else slice(None)
        got.backward(dy[own])
        assert len(got) == (12 // group.size() if scatter and group else 12) and torch.equal(got, want[own])
        assert error(weight.grad, share(whole.grad, 0, group)) < 1e-6


def scores(group, device, compiles):
    whole, target = torch.randn(6, WORDS, device=device, requires_grad=True), torch.tensor([0, 10, 7, 3, 7, 5])
    want = F.cross_entropy(whole, target.to(device), ignore_index=7, label_smoothing=0.1)
    want.backward()
    logits, run = share(whole, 1, group).requires_grad_(), compiled_if(compiles, cross_entropy)
    options = {"label_smoothing": 0.1, "ignore_idx": 7, "reduce_loss": True, "return_argmax": True}
    got, best = run(logits, target.to(device), group=group, vocab_size=WORDS, **options)
    got.backward()
    assert error(got, want) < 1e-6 and error(logits.grad, share(whole.grad, 1, group)) < 1e-5
    assert torch.equal(best, whole.argmax(-1))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("check", [looks_up, scores])
def test_one_rank_needs_no_group(device, check, compiles):
    check(None, device, compiles)


@pytest.mark.parametrize("members, compiles", [(1, False), (3, False), ((0, 2), True)])
@pytest.mark.parametrize("check", [looks_up, scores])
def test_shares_give_the_whole_vocabularys_result(ranks, check, members, compiles):
    ranks.run(members, check, compiles)


def every_row_counts(group, device):
    weight, last = torch.full((3, 1), float(group.rank()), device=device), torch.tensor([5], device=device)
    assert embedding(last, weight, group=group).item() == 1
    assert error(cross_entropy(weight.t() * 0, last, group=group), torch.tensor([6.0]).log()) < 1e-6


def test_there_is_no_padding_by_default(ranks):
    ranks.run(2, every_row_counts)


@pytest.mark.parametrize(
    "mistake, message",
    [
        ({"group": 0}, "group=0 must be a process group"),
        ({"vocab_size": 5}, "vocab_size=5 is more than the 4 (rows|logits)"),
        ({"vocab_size": 2.5}, "vocab_size=2.5 must be an integer"),
        ({"vocab_size": 3}, "value 3 in (ids|target) is outside the vocabulary"),
    ],
)
def test_both_explain_a_wrong_group_or_vocabulary(mistake, message):
    ids, values = torch.arange(4), torch.zeros(4, 4)
    for function, tensors in ((embedding, (ids, values)), (cross_entropy, (values, ids))):
        with pytest.raises(ValueError, match=message):
            function(*tensors, **mistake)


def test_the_embedding_explains_a_wrong_weight_or_padding():
    with pytest.raises(ValueError, match=r"weight has shape \[4\]"):
        embedding(torch.arange(4), torch.zeros(4))
    with pytest.raises(ValueError, match="padding_idx=4 is not one of the 4 words"):
        embedding(torch.arange(4), torch.zeros(4, 2), padding_idx=4)
