"""Every mode against dense attention on one rank."""

import os
import random

import pytest
import torch

import distfp8 as te
from distfp8.context_parallel import ulysses
from distfp8.context_parallel.groups import Groups, runner
from distfp8.context_parallel.placement import place
from distfp8.context_parallel.schedule import Problem
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.task import CAUSAL, Softmax
from tests.context_parallel.cases import MODES, assert_close, build, documents_mask, errors, group_for, mask_arguments
from tests.context_parallel.test_schedule import token_ids
from tests.helpers import GROUPS, without_plans
from tests.kernels.attention_reference import dense, inputs, through, window_mask
from tests.tensor_parallel.threads import run_threads

HEADS = [(4, 2), (30, 6), (30, 30), (9, 3), (8, 1), (1, 1), (6, 2)]


def random_cases(group, device, modes, count, batched):
    os.environ["NVTE_BATCH_MHA_P2P_COMM"] = batched
    rng = random.Random(f"{group.size()} {batched}")
    for number in range(count):
        mode, ulysses.LEAST_STAGE_ROWS = modes[number % len(modes)], rng.choice([1, 1 << 17])
        lengths = [rng.choice([0, 1, 2, 7, 48, rng.randrange(130)]) for _ in range(rng.choice([1, 1, 3, 7]))]
        (heads, groups), channels = rng.choice(HEADS), rng.choice([(16, 16), (24, 16), (12, 20)])
        window = rng.choice([(-1, 0), (-1, 0), (-1, -1), (0, 0), (9, 0), (40, 0), (5, 11), (3, -1)])
        qkv_format = rng.choice(["thd", "sbhd", "bshd"])
        dtype = rng.choice(
            [torch.bfloat16, torch.float16, torch.bfloat16 if device == "cuda" else torch.float32, torch.float32]
        )
        options = {"order": rng.choice(["balanced", "contiguous"]), "multiple_of": rng.choice([1, 1, 4])}
        layout, tokens = te.SequenceLayout(lengths, group_for(group, mode), **options), sum(lengths)
        batch = 1 if qkv_format == "thd" else rng.choice([1, 2])
        tensors = inputs(device, dtype, batch, tokens, tokens, heads, groups, *channels)
        layer = build(group_for(group, mode), mode, heads, groups, channels, **mask_arguments(*window))
        got = through(layer, *(layout.shard(t, 1, fill=torch.nan) for t in tensors), qkv_format, layout=layout)
        want = dense(*tensors, documents_mask(lengths, *window))[:4]
        case = (number, mode, lengths, heads, groups, channels, window, qkv_format, dtype, options)
        assert_close(got, [layout.shard(t, 1) for t in want], want, dtype, case)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("members", GROUPS)
@pytest.mark.parametrize(("over", "batched"), [("process_group", "0"), ("process_group", "1"), ("auto", "auto")])
def test_random_cases_match_one_rank(ranks, device, members, over, batched):
    ranks.settings["USERBUFFERS_TRANSPORT"] = over
    modes = [*MODES, "a2a+p2p"] if len(members) == 4 else MODES
    ranks.run(members, random_cases, modes, len(modes) * (12 if device == "cpu" else 2), batched)


def long_rows(group, device, mode):
    """The first rows of a causal mask are large, and would hide the rest."""
    layout = te.SequenceLayout(1203, group_for(group, mode))
    tensors = inputs(device, torch.bfloat16, 1, 1203, 1203, 6, 2, 64)
    layer = build(group_for(group, mode), mode, 6, 2, 64)
    got = [layout.unshard(t, 1) for t in through(layer, *(layout.shard(t, 1) for t in tensors), layout=layout)]
    if group.rank() == 0:
        want = dense(*tensors, window_mask(1203, 1203, -1, 0))
        assert errors(got, want).max() < 0.015 > errors(*([t[:, -100:] for t in side] for side in (got, want))).max()


def huge_logits(group, device, mode):
    """Rank 0 holds the start, so that all its later steps are wholly masked."""
    layout = te.SequenceLayout([90, 6], group_for(group, mode), order="contiguous")
    for dtype in (torch.float32, torch.bfloat16):
        q, k, v, grad = inputs(device, dtype, 1, 96, 96)
        tensors = (60 * q, 60 * k, v, grad)
        want = dense(*tensors, documents_mask([90, 6], -1, 0))
        got = through(build(group_for(group, mode), mode), *(layout.shard(t, 1) for t in tensors), layout=layout)
        assert want[4].max() > 1e4 and all(t.isfinite().all() for t in got)
        assert errors([layout.unshard(got[0], 1)], want) < 0.015


@pytest.mark.parametrize("mode", [*MODES, "a2a+p2p"])
@pytest.mark.parametrize("check", [long_rows, huge_logits])
def test_long_rows_match_and_huge_logits_stay_finite(ranks, mode, check):
    ranks.run(4, check, mode)


def eight_ranks_over_one(device, mode, window=CAUSAL):
    """Each result's error on 8 ranks, over its error on 1."""
    tensors, softmax = inputs(device, torch.bfloat16, 1, 1024, 1024, 8, 2, 64), Softmax(0.125)
    want = dense(*tensors, window_mask(1024, 1024, *window))

    def part(transport):
        placement = place((1024,), 1 if transport is None else 8)
        ids = token_ids(placement, 0 if transport is None else transport.rank)
        q, k, v, grad = (t[:, ids] for t in tensors)
        levels = (transport, None) if mode == "a2a" else (None, transport)
        attention = runner(Problem(placement, placement, window, False), *levels, mode == "all_gather")
        out, lse = attention.forward(q, k, v, softmax)
        results = (out, *attention.backward(grad, q, k, v, Partial(out.to(q.dtype), lse), softmax))
        return torch.stack([(got.to(q.dtype).cpu() - exact[:, ids]).norm() for got, exact in zip(results, want)])

    return torch.stack(run_threads(8, device, part)).norm(dim=0) / part(None)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", MODES)
def test_error_at_eight_ranks_is_within_a_fifth_of_that_at_one(device, mode):
    assert eight_ranks_over_one(device, mode).max() < 1.2


def sent_forward(group, device, mode, layout, heads, channels, **arguments):
    """The bytes that this rank sends, and its output."""
    transport, sent = Groups.of(group, mode).workspaces[0].transport(torch.empty(0, device=device).device), []
    exchange = transport.exchange

    def counted(sends, *args, **kwargs):
        sent.extend(tensor.nbytes for _, tensor in sends)
        return exchange(sends, *args, **kwargs)

    torch.manual_seed(0)
    tensors = inputs(device, torch.bfloat16, 1, *layout.lengths * 2, *heads, channels)[:3]
    transport.exchange = counted
    try:
        layer = build(group, mode, *heads, channels, qkv_format="bshd", **arguments)
        with without_plans():
            layer(*(layout.shard(t, 1) for t in tensors), layout=layout)
    finally:
        del transport.exchange
    return sum(sent)


def window_bytes(group, device):
    layout = te.SequenceLayout(4096, group, order="contiguous")
    return [sent_forward(group, device, "p2p", layout, (2, 2), 16, **mask_arguments(*w)) for w in [(256, 0), (-1, -1)]]


def test_a_window_moves_one_neighbours_edge(ranks):
    windowed, unmasked = zip(*ranks.run(4, window_bytes))
    token = 2 * 2 * 16 * 2
    assert windowed == (256 * token,) * 3 + (0,) and unmasked == (3 * 1024 * token,) * 4
    assert sum(windowed) < 0.1 * sum(unmasked)


def wire_bytes(group, device):
    layout, counts = te.SequenceLayout(101, group, multiple_of=16), []
    for fp8 in "01":
        os.environ["DISTFP8_ULYSSES_FLOAT8"] = fp8
        counts.append(sent_forward(group, device, "a2a", layout, (30, 30), 128))
    return counts


def test_the_all_to_all_sends_no_padding_and_fp8_shrinks_it(ranks):
    plain, fp8 = map(sum, zip(*ranks.run(4, wire_bytes)))
    stay = sum(tokens * heads for tokens, heads in zip(place((101,), 4).tokens, (8, 7, 8, 7)))
    assert plain == (101 * 30 - stay) * (4 * 128 * 2 + 4) and fp8 <= 0.65 * plain


def fp8_wire(group, device, mode):
    os.environ["DISTFP8_ULYSSES_FLOAT8"] = "1"
    layout = te.SequenceLayout([150, 1, 52], group_for(group, mode))
    q, k, v, grad = inputs(device, torch.bfloat16, 2, 203, 203, 9, 3, 64)
    v[:, 150] *= 1e6  # under one scale for all tokens, this would flush the others
    layer = build(group_for(group, mode), mode, 9, 3, 64)
    got = through(layer, *(layout.shard(t, 1) for t in (q, k, v, grad)), layout=layout)
    want = dense(q, k, v, grad, documents_mask(layout.lengths, -1, 0))
    found = errors([layout.unshard(t, 1)[:, :150] for t in got], [t[:, :150] for t in want])
    assert found.min() > 0.008 and found.max() < 0.06, found


@pytest.mark.parametrize("mode", ["a2a", "a2a+p2p"])
def test_the_fp8_wire_adds_fp8s_error_and_no_more(ranks, mode):
    ranks.run(4, fp8_wire, mode)


def dropped(group, device, mode, lengths):
    """With the identity for V, the output is the weights after dropout."""
    ulysses.LEAST_STAGE_ROWS = 1
    layout = te.SequenceLayout(lengths, group_for(group, mode))
    layer = build(group_for(group, mode), mode, 8, 2, 128, attn_mask_type="no_mask", attention_dropout=0.5)
    q, k, v, grad = tensors = inputs(device, torch.bfloat16, 2, 128, 128, 8, 2, 128)
    results = []
    for values in (torch.eye(128).to(v)[None, :, None].expand_as(v), v):
        torch.manual_seed(1)
        local = through(layer, *(layout.shard(t, 1) for t in (q, k, values, grad)), layout=layout)
        results.append([layout.unshard(t, 1).cpu() for t in local])
    kept, visible = (results[0][0] != 0).transpose(1, 2), documents_mask(lengths)
    assert errors(results[1], dense(*tensors, visible, kept=2 * kept)).max() < 0.015
    centred = (kept.float() - 0.5) * visible
    # Ranks, steps or stages that shared a mask would show as a peak at some shift.
    alike = torch.fft.irfftn(torch.fft.rfftn(centred).abs().square()).flatten()
    assert centred.mean().abs() < 0.005 and alike[1:].max() < 0.03 * alike[0], (
        centred.mean(),
        (alike / alike[0]).topk(5),
    )


@pytest.mark.parametrize("mode", [*MODES, "a2a+p2p"])
@pytest.mark.parametrize("lengths", [[128], [80, 48]], ids=str)
def test_dropout_is_independent_everywhere_and_repeats_in_backward(ranks, mode, lengths):
    ranks.run(4, dropped, mode, lengths)
