"""What a sharded checkpoint's folder may hold, and what loading does when it does not fit."""

import os
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distfp8 as te
from tests.helpers import same_bits
from tests.integrations.test_sharded import adam, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def model_of(*sizes):
    return nn.Sequential(*(te.Linear(4, size, device="cpu") for size in sizes))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("where", ["metadata", "value"])
def test_no_code_in_the_files_runs(tmp_path, where):
    folder, mark = tmp_path / "saved", tmp_path / "ran"
    save(folder, None, model_of(2), extra=MakesFolder(mark) if where == "value" else 0)
    if where == "metadata":
        (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(mark)))
    with pytest.raises(ValueError, match=r"not run|None of its code was run"):
        te.load_sharded_checkpoint(folder, model_of(2))
    assert not mark.exists()


def test_only_files_in_the_folder_are_read(tmp_path):
    save(tmp_path, None, model_of(2))
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    for place in metadata.storage_data.values():
        place.relative_path = f"../{tmp_path.name}/{place.relative_path}"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ValueError, match="not in the folder"):
        te.load_sharded_checkpoint(tmp_path, model_of(2))


def test_an_unfinished_or_cut_save_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no save to that folder has finished"):
        te.load_sharded_checkpoint(tmp_path, model_of(2))
    save(tmp_path, None, model_of(2))
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        te.load_sharded_checkpoint(tmp_path, model_of(2))


@pytest.mark.parametrize(
    "sizes, message",
    [((2, 3, 4), "lacks model.2.bias"), ((2,), "has model.1.bias.*no rank takes"), ((2, 5), r"has shape \[3\]")],
)
def test_another_model_is_refused_and_left_as_it_was(tmp_path, sizes, message):
    save(tmp_path, None, model_of(2, 3))
    model = model_of(*sizes)
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        te.load_sharded_checkpoint(tmp_path, model)
    assert same_bits(model[0].weight, before)


def test_without_strict_the_rest_loads_with_a_warning(tmp_path):
    saved, model = model_of(2), model_of(2, 3)
    save(tmp_path, None, saved)
    with pytest.warns(UserWarning, match="lacks model.1.bias, model.1.weight, optimizer"):
        te.load_sharded_checkpoint(tmp_path, model, adam(model), strict=False)
    assert same_bits(model[0].weight, saved[0].weight)


def test_another_optimizer_is_refused(tmp_path):
    model = model_of(2)
    save(tmp_path, None, model, adam(model))
    with pytest.raises(ValueError, match="trained by AdamW, but this optimizer is SGD"):
        te.load_sharded_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))


def test_added_entries_come_back(tmp_path):
    extras = {"step": 7, "data": {"files": ["a", "b"], "epoch": 1}, "schedule": ({"milestones": Counter([3, 5])},)}
    want = torch.get_rng_state()
    save(tmp_path, None, model := model_of(2), random=want, **extras)
    got = te.load_sharded_checkpoint(tmp_path, model)
    assert same_bits(got.pop("random"), want) and got == extras


def test_pytorchs_own_load_says_what_to_call(tmp_path):
    model = model_of(2)
    save(tmp_path, None, model)
    with pytest.raises(dcp.CheckpointException, match="load_sharded_checkpoint"):
        dcp.load(te.sharded_state_dict(model), checkpoint_id=tmp_path)


def one_rank_has_no_folder(group, device, folder):
    model = te.Linear(4, 4, parallel_mode="column", tp_group=group, device=device)
    save(folder, group, model)
    with pytest.raises((ValueError, FileNotFoundError), match="no save to that folder has finished"):
        te.load_sharded_checkpoint(folder / "other" if group.rank() else folder, model, process_group=group)


def test_all_ranks_raise_if_one_cannot_load(ranks, tmp_path):
    ranks.run(2, one_rank_has_no_folder, tmp_path)


def saved_alone(group, device, folder):
    model = te.Linear(4, 4, parallel_mode="column", tp_group=group, device=device)
    if group.rank() == 0:
        dcp.save(te.sharded_state_dict(model), checkpoint_id=folder, no_dist=True)


def test_a_save_by_only_some_ranks_is_refused(ranks, tmp_path):
    ranks.run(2, saved_alone, tmp_path)
    with pytest.raises(ValueError, match=r"only a part of model\.weight"):
        te.load_sharded_checkpoint(tmp_path, te.Linear(4, 4, device="cpu"))
