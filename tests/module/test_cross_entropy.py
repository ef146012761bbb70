"""parallel_cross_entropy against PyTorch's loss on the whole logits."""

import gc
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import distfp8 as te
from distfp8.tensor_parallel.vocabulary import cross_entropy, cross_entropy_backward
from tests.helpers import error, opcheck, same_bits
from tests.launching import python


def share(whole, group, fill):
    """This rank's words."""
    if group is None:
        return whole.detach().clone()
    padded = F.pad(whole.detach(), (0, -whole.shape[-1] % group.size()), value=fill)
    return padded.chunk(group.size(), -1)[group.rank()].clone()


def compare(group, whole, target, smoothing=0.0, reduce=False, ignored=-100, **options):
    words, limit = whole.shape[-1], {torch.float64: 1e-12, torch.float32: 1e-5}.get(whole.dtype, 4e-3)
    exact = whole.double().requires_grad_()
    want = F.cross_entropy(
        exact.flatten(0, -2), target.flatten(), ignore_index=ignored, reduction="none", label_smoothing=smoothing
    ).view(target.shape)
    want = want.sum() / (target != ignored).sum().clamp(min=1) if reduce else want
    logits = share(whole, group, torch.nan).requires_grad_()
    got, best = te.parallel_cross_entropy(
        logits * 1, target, smoothing, reduce, group, ignored, vocab_size=words, return_argmax=True, **options
    )
    dy = torch.rand_like(want) + 1
    want.backward(dy), got.backward(dy.to(got.dtype))
    assert got.dtype == torch.promote_types(whole.dtype, torch.float32) and error(got, want) < min(limit, 1e-5)
    assert torch.equal(best, whole.argmax(-1))
    assert (logits.grad - share(exact.grad, group, 0)).norm() <= limit * exact.grad.norm()
    return got.detach().cpu()


def sweep(group, device):
    losses = []
    for draw in map(random.Random, range(40)):
        words, shape = draw.choice([2, 3, 5, 12, 97, 256]), draw.choice([(0,), (1,), (7, 3), (2, 3, 4)])
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
        whole = (torch.randn(*shape, words) + draw.choice([0, 30, -1000])).to(device, dtype)
        target, ignored = torch.randint(words, shape), draw.choice([-100, 1, 999])
        target[torch.rand(shape) < draw.choice([0, 0.3, 0.3, 1])] = ignored
        how = draw.choice([0.0, 0.1, 1.0]), draw.random() < 0.5, ignored
        losses.append(compare(group, whole, target.to(device), *how, overwrite_input=draw.random() < 0.5))
    return losses


def test_loss_gradient_and_argmax_match_pytorch(device):
    sweep(None, device)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("members", [(0, 2), 3, 4])
def test_any_group_matches_pytorch_with_the_same_bits_on_each_rank(ranks, transport, members):
    first, *others = ranks.run(members, sweep)
    assert all(same_bits(got, want) for other in others for got, want in zip(other, first))


@pytest.mark.parametrize("elements", [1, 40])
def test_chunks_need_not_divide_the_tokens(device, monkeypatch, elements):
    monkeypatch.setattr("distfp8.kernels.vocabulary.CHUNK_ELEMENTS", elements)
    for overwrite in (False, True):
        whole, target = torch.randn(11, 13, device=device), torch.randint(13, (11,), device=device)
        compare(None, whole, target, 0.2, overwrite_input=overwrite)


def extremes(group, device):
    whole, target = torch.randn(4, 8, device=device), torch.tensor([5, 6, 7, -100], device=device)
    whole[:, :4] = -torch.inf  # all the words of the first ranks
    compare(group, whole, target)
    whole[1, 0], whole[2, 5], whole[3, 1] = torch.nan, torch.inf, torch.nan
    logits = share(whole, group, 0).requires_grad_()
    loss, best = te.parallel_cross_entropy(logits, target, dist_process_group=group, return_argmax=True)
    loss.sum().backward()
    assert loss.isfinite().tolist() == logits.grad.isfinite().all(1).tolist() == [True, False, False, True]
    assert loss[3] == 0 and not logits.grad[3].any() and torch.equal(best, whole.argmax(1))


@pytest.mark.parametrize("members", [1, 4])
def test_masked_words_are_harmless_and_overflow_shows_unless_ignored(ranks, members):
    ranks.run(members, extremes)


def test_strided_logits_and_flat_targets(device):
    logits, target = torch.randn(9, 3, 5, device=device, requires_grad=True), torch.randint(9, (5, 3), device=device)
    before = logits.detach().clone()
    got = te.parallel_cross_entropy(logits.permute(2, 1, 0), target.flatten().int(), overwrite_input=True)
    want = F.cross_entropy(logits.permute(2, 0, 1), target, reduction="none")
    assert error(got, want) < 1e-6
    assert error(*(torch.autograd.grad(each.sum(), logits)[0] for each in (got, want))) < 1e-6
    assert same_bits(logits, before)


def test_only_overwritten_logits_refuse_a_second_backward(device):
    leaf, target = torch.randn(3, 5, device=device, requires_grad=True), torch.randint(5, (3,), device=device)
    loss = te.parallel_cross_entropy(leaf + 0, target, reduce_loss=True)
    assert same_bits(*(torch.autograd.grad(loss, leaf, retain_graph=True)[0] for _ in range(2)))
    loss = te.parallel_cross_entropy(leaf + 0, target, reduce_loss=True, overwrite_input=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_shares_of_microbatches_add_up_to_the_mean(device):
    logits, target = torch.randn(20, 5, device=device), torch.randint(5, (20,), device=device)
    target[:6] = -100
    parts = list(zip(logits.split([4, 9, 7]), target.split([4, 9, 7])))
    for count in (te.global_token_count(each for _, each in parts), 14, torch.tensor([14])):
        got = sum(te.parallel_cross_entropy(*part, token_count=count) for part in parts)
        assert error(got, F.cross_entropy(logits, target)) < 1e-6
    assert te.parallel_cross_entropy(*parts[0], token_count=te.global_token_count(parts[0][1])) == 0


def peak_bytes(step, device):
    if device == "cuda":
        gc.collect()  # or earlier tests' garbage could go during the step
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def peaks(device, tokens, words):
    """Bytes beyond the BF16 logits themselves, over a forward and a backward."""
    logits = torch.zeros(tokens, words, dtype=torch.bfloat16, device=device, requires_grad=True)
    target = torch.randint(words, (tokens,), device=device)
    losses = {
        "pytorch": lambda: F.cross_entropy(logits.float(), target),
        "ours": lambda: te.parallel_cross_entropy(logits, target, 0.1, True),
        "overwriting": lambda: te.parallel_cross_entropy(logits, target, 0.1, True, overwrite_input=True),
    }
    return {name: peak_bytes(lambda f=f: torch.autograd.grad(f(), logits), device) for name, f in losses.items()}


def test_the_fp32_logits_are_never_held(device, monkeypatch):
    monkeypatch.setattr("distfp8.kernels.vocabulary.CHUNK_ELEMENTS", 1 << 16)
    found, in_fp32 = peaks(device, 512, 8192), 4 * 512 * 8192
    assert found["pytorch"] >= 2 * in_fp32 and 0.5 * in_fp32 <= found["ours"] < 0.55 * in_fp32, found
    assert found["overwriting"] < 0.05 * in_fp32, found


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        ({"target": torch.tensor([[0, 5, 1], [0, 0, 0]])}, ValueError, "value 5 in target is outside the vocabulary"),
        ({"target": torch.full((2, 3), -1)}, ValueError, "value -1 in target .* is not ignore_idx=-100"),
        ({"vocab_size": 3}, ValueError, "value 3 in target is outside the vocabulary, 0 to 2"),
        ({"vocab_size": 6}, ValueError, "vocab_size=6 is more than the 5 logits"),
        ({"target": torch.zeros(3, 2).long()}, ValueError, r"target has shape \[3, 2\]"),
        ({"target": torch.zeros(2, 3)}, TypeError, "target is torch.float32"),
        ({"inp": torch.zeros(2, 3, 5).long()}, TypeError, "inp is torch.int64"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing=1.5"),
        ({"token_count": -1}, ValueError, "token_count=-1"),
        ({"token_count": torch.ones(2)}, ValueError, r"token_count has shape \[2\]"),
        ({"dist_process_group": "tp"}, ValueError, "dist_process_group='tp'"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        te.parallel_cross_entropy(**{"inp": torch.zeros(2, 3, 5), "target": torch.full((2, 3), 3)} | arguments)


@pytest.mark.gpu
def test_a_gpu_stops_at_a_target_outside_the_vocabulary():
    """In a process of its own, which the failed assertion ends."""
    call = "distfp8.parallel_cross_entropy(torch.zeros(1, 5).cuda(), torch.tensor([5]).cuda()).item()"
    status, output = python("-c", f"import distfp8, torch; {call}", device="cuda")
    assert status != 0 and "device-side assert" in output, output


def disagreeing(group, device):
    logits, target, rank = torch.zeros(3, 4, device=device), torch.zeros(3, device=device).long(), group.rank()
    with pytest.raises(ValueError, match="label_smoothing"):
        te.parallel_cross_entropy(logits, target, 0.1 * rank, dist_process_group=group)
    with pytest.raises(ValueError, match="equal shares of words"):
        te.parallel_cross_entropy(logits[:, rank:], target, dist_process_group=group)
    if device == "cpu":
        with pytest.raises(ValueError, match="target differs between tensor-parallel ranks"):
            te.parallel_cross_entropy(logits, target + rank, dist_process_group=group)


def test_ranks_that_disagree_all_raise(ranks):
    ranks.run(2, disagreeing)


@pytest.mark.parametrize("argmax", [False, True])
def test_the_operations_are_registered_rightly(device, argmax):
    logits, target = torch.randn(6, 8, device=device).bfloat16(), torch.randint(7, (6,), device=device)
    opcheck(cross_entropy, (logits, target, 0, 7, 0.1, 2, None, argmax))
    loss, softmax, _ = cross_entropy(logits, target, 0, 7, 0.1, 2, None, argmax)
    opcheck(cross_entropy_backward, (logits, target, softmax, loss, 0, 7, 0.1, 2))
