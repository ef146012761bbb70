"""What a sharded checkpoint's folder may hold, and what loading does when it does not fit."""

import os
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distfp8 as te
from tests.helpers import error, same_bits
from tests.serialization.test_sharded import DELAYED, adam, save, scaling_of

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


def test_another_version_is_refused(tmp_path):
    state = te.sharded_state_dict(model_of(2))
    state["distfp8"]["version"] = 2
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="version 2 of the format"):
        te.load_sharded_checkpoint(tmp_path, model_of(2))


def test_the_compilers_wrapper_leaves_no_trace_in_the_names(tmp_path):
    saved, model = model_of(2), model_of(2)
    save(tmp_path, None, torch.compile(saved, backend="eager"))
    model[0] = torch.compile(model[0], backend="eager")
    te.load_sharded_checkpoint(tmp_path, model)
    assert same_bits(model[0].weight, saved[0].weight)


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


def test_the_entries_refuse_arithmetic():
    weight = te.sharded_state_dict(model_of(2))["model"]["0.weight"]
    for use in (weight.sum, lambda: torch.empty(2, 4).copy_(weight), lambda: weight.copy_(torch.empty(2, 4))):
        with pytest.raises(RuntimeError, match="saves alone"):
            use()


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


SAMPLE = Path(__file__).parents[1] / "data" / "sharded_checkpoint_v1"


def sample_model(group, device):
    embedding = te.VocabParallelEmbedding(5, 4, tp_group=group, device=device)
    options = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False, "set_parallel_mode": True}
    model = nn.Sequential(embedding, te.LayerNormMLP(4, 4, tp_group=group, device=device, **options))
    return model, adam(model)


def sample_steps(model, optimizer, device, recipe=None):
    """The output of the second."""
    for _ in range(2):
        with te.autocast(recipe is not None, recipe=recipe):
            y = model(torch.arange(5, device=device))
        y.backward(torch.arange(20.0, device=device).sin().view(5, 4))
        optimizer.step()
        optimizer.zero_grad()
    return y.detach().cpu()


def write_sample(group, device, folder):
    """Two ranks wrote the sample so. It holds what its twin went on to compute in FP32."""
    copies = []
    for _ in range(2):
        torch.manual_seed(0)
        copies.append(sample_model(group, device))
        sample_steps(*copies[-1], device, DELAYED)
    history = scaling_of(copies[1][0])["1.fc2_fp8_amax_history"]
    save(folder, group, *copies[1], history=history, output=sample_steps(*copies[0], device))


def read_sample(group, device):
    model, optimizer = sample_model(group, device)
    want = te.load_sharded_checkpoint(SAMPLE, model, optimizer, process_group=group)
    assert want["history"].any(1).all() and same_bits(scaling_of(model)["1.fc2_fp8_amax_history"], want["history"])
    assert error(sample_steps(model, optimizer, device), want["output"]) < 1e-4


@pytest.mark.parametrize("members", [1, 2, 4])
def test_the_stored_sample_continues(ranks, members):
    ranks.run(members, read_sample)
