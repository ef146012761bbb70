"""Tensor and context parallelism and FSDP2 together, against one rank that never stops."""

import functools
import pickle

import pytest
import torch

import distfp8 as te
from tests.distributed.whole_model import MAX_NORM, RECIPES, train
from tests.helpers import error
from tests.launching import together, torchrun

serial, mesh_of = functools.cache(train), functools.cache(te.init_distributed)


def joined(ranks, key):
    """The whole tensors. Ranks that hold the same part must agree, and no part may be missing."""
    whole = {name: torch.full(shape, torch.nan) for name, (shape, _) in ranks[0][key].items()}
    for name, (_, boxes) in (item for rank in ranks for item in rank[key].items()):
        for corner, box in boxes.items():
            place = whole[name][tuple(slice(at, at + size) for at, size in zip(corner, box.shape))]
            assert place.isnan().all() or torch.equal(place, box), name
            place.copy_(box)
    return whole


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def errors(got, want):
    return torch.tensor([error(got[name], want[name]) for name in want])


def check(results, sizes, recipe, device, tp):
    """`results` has each rank's steps."""
    ours = theirs = 0
    for ranks, exact, alone in zip(zip(*results), serial(sizes, "fp32", device), serial(sizes, recipe, device)):
        got, want, other = (joined(each, "gradients") for each in (ranks, [exact], [alone]))
        (norm,), loss = {rank["norm"] for rank in ranks}, sum(rank["loss"] for rank in ranks) / tp
        assert exact["norm"] > 2 * MAX_NORM and flat(got).norm().item() == pytest.approx(MAX_NORM, rel=1e-4)
        if recipe == "fp32":
            assert errors(got, want).max() < 1e-4
            assert error(flat(joined(ranks, "changes")), flat(joined([exact], "changes"))) < 1e-4
            assert (norm, loss) == pytest.approx((exact["norm"], exact["loss"]), rel=1e-5)
        else:
            assert (norm, loss) == pytest.approx((alone["norm"], alone["loss"]), rel=0.015)
        ours, theirs = ours + errors(got, want).mean(), theirs + errors(other, want).mean()
    assert recipe == "fp32" or 0.04 < ours < 1.15 * theirs


@pytest.mark.slow
def test_eight_ranks_match_one(tmp_path):
    """TP=2 x CP=2 x FSDP2=2."""
    status, output = together(torchrun("a", 8, "-m", "tests.distributed.whole_model", tmp_path))
    assert status == 0, output
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(8)]
    for recipe in RECIPES:
        check([each[recipe] for each in results], "uneven", recipe, "cpu", tp=2)


def on_four(group, device, tp, cp, sizes, recipe, folder):
    """As bytes, since each tensor would cross in a file of its own."""
    return pickle.dumps(train(sizes, recipe, device, mesh_of(tp, cp), folder))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("sizes, recipe", [("even", "current"), ("uneven", "fp32"), ("uneven", "delayed")])
@pytest.mark.parametrize("tp, cp", [(2, 1), (1, 2), (2, 2)], ids=["tp-fsdp", "cp-fsdp", "tp-cp"])
def test_four_ranks_match_one(ranks, process_group, device, tmp_path, tp, cp, sizes, recipe):
    results = ranks.run(4, on_four, tp, cp, sizes, recipe, tmp_path)
    check([pickle.loads(each) for each in results], sizes, recipe, device, tp)
