"""FP8 attention under every mode."""

import random

import pytest
import torch

import distfp8 as te
from distfp8.context_parallel import ulysses
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.attention.test_fp8_attention import assert_fp8s_error
from tests.context_parallel.cases import MODES, build, documents_mask, errors, group_for, mask_arguments
from tests.context_parallel.test_modes import HEADS, sent_forward
from tests.kernels.attention_reference import dense, inputs, through

RECIPES = [Float8CurrentScaling(fp8_dpa=True), DelayedScaling(fp8_dpa=True)]


def random_cases(group, device, mode):
    rng, group = random.Random(mode), group_for(group, mode)
    for number in range(6 if device == "cpu" else 2):
        ulysses.LEAST_STAGE_ROWS = rng.choice([1, 1 << 17])
        lengths = [90, *(rng.choice([0, 1, 7, rng.randrange(130)]) for _ in range(rng.choice([0, 2, 6])))]
        (heads, groups), channels = rng.choice(HEADS), rng.choice([24, 64, 128, 256])
        window, tokens = rng.choice([(-1, 0), (-1, -1), (40, 0), (5, 11)]), sum(lengths)
        layout = te.SequenceLayout(lengths, group, order=rng.choice(["balanced", "contiguous"]), multiple_of=4)
        tensors = inputs(device, torch.bfloat16, 2, tokens, tokens, heads, groups, channels)
        split, alone = (
            build(*where, heads, groups, channels, **mask_arguments(*window)) for where in [(group, mode), (None, None)]
        )
        with te.autocast(recipe=RECIPES[number % 2]):
            got = through(split, *(layout.shard(t, 1, fill=torch.nan) for t in tensors), "sbhd", layout=layout)
            serial = through(alone, *tensors, layout=te.SequenceLayout(lengths))
        assert all(t.isfinite().all() for t in got)
        want = dense(*tensors, documents_mask(lengths, *window))
        ours, theirs = errors([layout.unshard(t, 1) for t in got], want), errors(serial, want)
        assert (ours > 0.02).all() and (ours < 1.15 * theirs).all() and ours.max() < 0.112, (number, ours, theirs)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "mode"), [(3, mode) for mode in MODES] + [(4, "a2a+p2p")])
def test_random_cases_are_as_exact_as_on_one_rank(ranks, transport, size, mode):
    ranks.run(size, random_cases, mode)


def uneven_documents(group, device, mode):
    """The first document has offsets, the second is far smaller, and the last has a key of 1000."""
    torch.manual_seed(0)
    group, lengths = group_for(group, mode), [150, 140, 30]
    layout, tensors = te.SequenceLayout(lengths, group), inputs(device, torch.bfloat16, 1, 320, 320, channels=64)
    tensors[1][:, :150] += 5 * tensors[1][:, :1]
    want = dense(*tensors, documents_mask(lengths, -1, 0))
    for tensor in tensors:
        tensor[:, 150:290] *= 1e-6
    tensors[1][:, 300] *= 1000
    layer = build(group, mode, 4, 2, 64, **mask_arguments(-1, 0))
    with te.autocast(recipe=RECIPES[0]):
        got = [layout.unshard(t, 1) for t in through(layer, *(layout.shard(t, 1) for t in tensors), layout=layout)]
    assert all(t.isfinite().all() for t in got)
    assert_fp8s_error(*([t[:, :150] for t in side] for side in (got, want)))


@pytest.mark.parametrize(("size", "mode"), [(2, mode) for mode in MODES] + [(4, "a2a+p2p")])
def test_documents_and_tokens_bring_their_own_scales_to_other_ranks(ranks, size, mode):
    ranks.run(size, uneven_documents, mode)


def key_bytes(group, device):
    layout, counts = te.SequenceLayout(512, group), []
    for recipe in (Float8CurrentScaling(), RECIPES[0]):
        with te.autocast(recipe=recipe):
            counts.append(sent_forward(group, device, "p2p", layout, (4, 2), 128))
    return counts


def test_keys_and_values_travel_in_half_the_bytes(ranks):
    assert all(2 * fp8 == wide > 0 for wide, fp8 in ranks.run(2, key_bytes))
