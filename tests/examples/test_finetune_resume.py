"""finetune.py's --checkpoint.

The sample holds a small model, two texts, and for each of SAMPLES what version 0.1.0 wrote under COMMON: its checkpoint
after step 8, and its log of all 12 steps.
"""

import json
import os
import sys
import tarfile
from pathlib import Path
from unittest import mock

import checkpoint
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

import finetune  # noqa: E402

from tests.examples.recording import whole  # noqa: E402
from tests.helpers import same_bits  # noqa: E402

SAMPLE = Path(__file__).parents[1] / "data" / "finetune_checkpoints_v1.tar.xz"
COMMON = "--model model --data a.txt b.txt --steps 12 --tokens 40 --learning-rate 5e-3 --recipe delayed"
SAMPLES = {"full": (4, "--cp 2"), "lora": (4, "--cp 2 --lora 2"), "alone": (1, "--lora 2")}
JOINED = {"q_proj": ("q_proj", "k_proj", "v_proj"), "gate_proj": ("gate_proj", "up_proj")}

pytestmark = [pytest.mark.slow, pytest.mark.distributed]


class Stopped(Exception):
    pass


def job(group, device, folder, arguments, stop=None):
    """Returns the error, or else the whole state as it was restored. It ends after saving step `stop`."""
    restore, save, restored, opened = checkpoint.Checkpoint.restore, checkpoint.Checkpoint.save, {}, []

    def restore_and_keep(self, parts):
        opened.append(self)
        restore(self, parts)
        restored.update({name: tree_map_only(torch.Tensor, whole, part.state_dict()) for name, part in parts.items()})

    def save_and_stop(self, parts, losses):
        save(self, parts, losses)
        if len(losses) == stop:
            raise Stopped

    before = os.getcwd()
    os.chdir(folder)
    try:
        with (
            mock.patch.object(sys, "argv", ["finetune.py", *f"{COMMON} --log got.jsonl {arguments}".split()]),
            mock.patch.multiple(checkpoint.Checkpoint, restore=restore_and_keep, save=save_and_stop),
            mock.patch.object(dist, "destroy_process_group"),
            mock.patch.dict(os.environ),
        ):
            finetune.main()
    except Stopped:
        pass
    except SystemExit as error:
        return str(error)
    finally:
        os.chdir(before)
        for each in opened:
            each.close()
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True
    return tree_map_only(torch.Tensor, torch.Tensor.tolist, restored)


@pytest.fixture
def run(pools, tmp_path):
    """On CPU ranks, as the sample was saved."""
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(tmp_path, filter="data")

    def run(count, *arguments):
        if count > 1:
            return pools["cpu"].run(count, job, tmp_path, *arguments)
        if torch.cuda.is_available():
            pytest.skip("a job in this process would take the GPU")
        try:
            return [job(None, "cpu", tmp_path, *arguments)]
        finally:
            dist.destroy_process_group()

    yield run
    pools["cpu"].stop_if_worn()


def losses(path):
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()]


def assert_restored(got, saved):
    want = tree_map_only(torch.Tensor, torch.Tensor.tolist, saved)
    assert got["schedule"] == want["schedule"] and got["optimizer"] == want["optimizer"]
    assert got["model"].keys() == want["model"].keys()
    for key in saved["model"]:
        name = next((name for names in JOINED.values() for name in names if name in key and "fp8_" in key), None)
        if name is None:
            assert got["model"][key] == want["model"][key], key
        elif name in JOINED:
            values = torch.stack([saved["model"][key.replace(name, each)] for each in JOINED[name]])
            assert got["model"][key] == (values.amin(0) if key.endswith("scale") else values.amax(0)).tolist(), key


@pytest.mark.parametrize("name", SAMPLES)
def test_a_checkpoint_of_the_first_release_resumes_whole(run, tmp_path, name):
    count, options = SAMPLES[name]
    saved = [checkpoint.read(tmp_path / name / f"step-00000008.rank-{rank}.pt") for rank in range(count)]
    for got, want in zip(run(count, f"{options} --checkpoint {name}"), saved):
        assert_restored(got, want["parts"])
    got, want = losses(tmp_path / "got.jsonl"), losses(tmp_path / f"{name}.jsonl")
    assert got[:8] == want[:8] and got == pytest.approx(want, rel=1e-3)


def test_adapters_that_several_ranks_saved_load_by_their_folder_alone(run, tmp_path, monkeypatch):
    states = run(4, "--cp 2 --lora 2 --checkpoint lora --save adapters")
    assert not any(isinstance(state, str) for state in states), states
    monkeypatch.chdir(tmp_path)
    adapted = peft.AutoPeftModel.from_pretrained("adapters")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_another_tp_is_refused_and_so_is_one_that_does_not_divide_the_heads(run):
    assert all("--tp was 1 and is 2" in error for error in run(4, "--cp 2 --tp 2 --checkpoint full"))
    assert all("do not divide among 4 tensor-parallel ranks" in error for error in run(4, "--tp 4"))


@pytest.mark.parametrize(
    "count, options",
    [
        (4, "--tp 2 --cp 2 --mode all_gather"),
        (4, "--tp 2 --lora 1 --recompute"),
        (1, "--lora 2 --eval b.txt"),
        (1, "--lora 2 --checkpoint-every 1"),
    ],
)
def test_a_job_resumes_bit_for_bit(run, tmp_path, count, options):
    run(count, f"{options} --checkpoint whole")
    run(count, f"{options} --checkpoint stopped", 4)
    assert len(losses(tmp_path / "got.jsonl")) == 4
    run(count, f"{options} --checkpoint stopped")
    for rank in range(count):
        paths = (tmp_path / folder / f"step-00000012.rank-{rank}.pt" for folder in ("stopped", "whole"))
        for got, want in zip(*map(tree_leaves, map(checkpoint.read, paths)), strict=True):
            assert same_bits(got, want) if torch.is_tensor(got) else got == want
