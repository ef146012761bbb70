"""`dcp.async_save` writes the state as it was at the call, while training goes on."""

import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions

import distfp8 as te
from tests.helpers import same_bits
from tests.serialization.test_sharded import DELAYED, adam, save, scaling_of, train, whole, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

STAGERS = {
    "default": lambda: DefaultStager(StagingOptions(False, False, False, False)),
    "shared": lambda: DefaultStager(StagingOptions(False, True, False, False)),
    "blocking": BlockingAsyncStager,
}


class LateWriter(dcp.FileSystemWriter):
    """It writes nothing until training has changed every tensor."""

    def __init__(self, folder):
        super().__init__(folder)
        self.trained = threading.Event()

    def write_data(self, plan, planner):
        assert self.trained.wait(120)
        return super().write_data(plan, planner)


def saved_twice(group, device, folder, how, stager):
    model, background = wrapped(how, device, seed=0), dist.new_group(backend="gloo")
    optimizer = adam(model)
    train(model, optimizer, [0], device, DELAYED)
    for step in (1, 2):
        save(folder / f"now-{step}", None, model, optimizer)
        scales, writer = {k: v.clone() for k, v in scaling_of(model).items()}, LateWriter(folder / f"late-{step}")
        state = te.sharded_state_dict(model, optimizer) | {"step": step}
        saving = dcp.async_save(state, storage_writer=writer, async_stager=STAGERS[stager](), process_group=background)
        train(model, optimizer, [step], device, DELAYED)
        writer.trained.set()
        saving.result()
    assert te.load_sharded_checkpoint(folder / "late-2", model, optimizer) == {"step": 2}
    assert scales and all(same_bits(value, scales[key]) for key, value in scaling_of(model).items())
    dist.destroy_process_group(background)


def assert_same(got, want):
    got, want = whole(got), whole(want)
    assert got.keys() == want.keys() and all(same_bits(got[key], want[key]) for key in want)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("stager", STAGERS)
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_steps_taken_during_the_save_are_not_in_it(ranks, tmp_path, how, stager):
    ranks.run(4, saved_twice, tmp_path, how, stager)
    for step in (1, 2):
        assert_same(tmp_path / f"late-{step}", tmp_path / f"now-{step}")
    first, second = whole(tmp_path / "now-1"), whole(tmp_path / "now-2")
    assert not any(torch.equal(first[key], second[key]) for key in first if key.endswith(("step", "fc1_weight")))


def test_a_stager_refuses_the_entries_of_another_layout():
    first, second = (te.sharded_state_dict(te.Linear(4, size, device="cpu"))["model"]["weight"] for size in (1, 2))
    with pytest.raises(ValueError, match="new stager"):
        torch.zeros_like(second).copy_(first)


def test_the_entries_can_be_sent_to_a_writing_process(tmp_path):
    model = te.LayerNormMLP(4, 8, activation="swiglu", device="cpu")
    save(tmp_path / "now", None, model)
    sent = ForkingPickler.dumps(STAGERS["shared"]().stage(te.sharded_state_dict(model)))
    dcp.save(ForkingPickler.loads(sent), checkpoint_id=tmp_path / "late")
    assert_same(tmp_path / "late", tmp_path / "now")
