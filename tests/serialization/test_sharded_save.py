"""`save_sharded_checkpoint` leaves a whole checkpoint in the folder, however it ends."""

import contextlib
import os
import resource
import sys
import threading
from collections import Counter
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distfp8 as te
from distfp8.serialization import save as saving
from tests.helpers import same_bits
from tests.launching import python, together
from tests.serialization import killed_saves
from tests.serialization.killed_saves import job, step_in
from tests.serialization.test_sharded import DELAYED, adam, grid, save, scaling_of, train, whole, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

NOT_OURS = ("notes.txt", "__7_0.distcp", "distfp8-mine.distcp", ".metadata.tmp", "tokenizer.metadata")
both_ways = pytest.mark.parametrize("asynchronous", [False, True])


def save_step(folder, step, group=None, **options):
    return te.save_sharded_checkpoint(folder, *job(group, step), {"step": step}, process_group=group, **options)


def others_in(folder):
    """All but the lock, the metadata and the files that it names."""
    named = {place.relative_path for place in dcp.FileSystemReader(folder).read_metadata().storage_data.values()}
    return set(os.listdir(folder)) - named - {".metadata", "distfp8.lock"}


@pytest.mark.slow
@pytest.mark.sampled(3)
@both_ways
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("before", ["nothing", "ours", "dcp"])
def test_a_save_killed_at_each_step_leaves_a_whole_checkpoint(tmp_path, before, victim, asynchronous):
    status, output = python(killed_saves.__file__, tmp_path, before, asynchronous, victim)
    assert status == 0, output
    folders = sorted(int(name) for name in os.listdir(tmp_path) if name.isdigit())
    steps = [step_in(tmp_path / str(number)) for number in range(folders[-1] + 1)]
    old = None if before == "nothing" else 1
    assert len(steps) > 10 and set(steps) == {old, 2} and steps[0] == old and steps[-1] == 2
    for folder in (tmp_path / str(number) for number in folders):
        for name in NOT_OURS:
            (folder / name).write_text("mine")
        save_step(folder, 3)
        assert step_in(folder) == 3 and others_in(folder) == set(NOT_OURS)


def test_each_file_is_on_the_disk_before_anything_relies_on_it(tmp_path, monkeypatch):
    save_step(tmp_path, 1)
    events = []
    for name, function in (("fsync", os.fsync), ("replace", os.replace), ("unlink", os.unlink)):

        def noting(first, *rest, name=name, function=function):
            path = os.readlink(f"/proc/self/fd/{first}") if name == "fsync" else first
            events.append(f"{name} {os.path.splitext(path)[1] or 'folder'}")
            return function(first, *rest)

        monkeypatch.setattr(os, name, noting)
    save_step(tmp_path, 2)
    before, after = ["fsync .distcp", "fsync .metadata", "fsync folder"], ["fsync folder", "unlink .distcp"]
    assert events[1:] == [*before, "replace .metadata", *after]


@contextlib.contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def one_disk_fills(group, device, folder, victim, asynchronous):
    """The limit is far above the size of the ranks' own store, which is a file too."""
    model, limit = te.Linear(2048, 4096, parallel_mode="column", tp_group=group, device=device), 15 << 20
    options = {"process_group": group, "asynchronous": asynchronous}
    save_step(folder, 1, group)
    before = set(os.listdir(folder))
    with disk_of(limit) if group.rank() == victim else contextlib.nullcontext():
        with pytest.raises(OSError, match="too large"):
            te.save_sharded_checkpoint(folder, model, **options).result()
        with pytest.raises(OSError, match="too large"):  # at the call, for a script that never asks for a result
            te.save_sharded_checkpoint(folder, model, **options)
    assert group.rank() or set(os.listdir(folder)) == before
    save_step(folder / "later", 2, group)


@both_ways
@pytest.mark.parametrize("victim", [0, 1])
def test_a_full_disk_fails_every_rank_and_leaves_the_old_checkpoint(ranks, tmp_path, victim, asynchronous):
    ranks.run(2, one_disk_fills, tmp_path, victim, asynchronous)
    assert step_in(tmp_path) == 1 and step_in(tmp_path / "later") == 2


@contextlib.contextmanager
def writes_held_back():
    gate, write = threading.Event(), saving.write_part
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_part", lambda *arguments: gate.wait(120) and write(*arguments))
        try:
            yield
        finally:
            gate.set()


def saved_during_training(group, device, folder, how):
    model = wrapped(how, device, seed=0)
    optimizer, seen = adam(model), [0]
    train(model, optimizer, [0], device, DELAYED)
    save(folder / "now", None, model, optimizer)
    scales = {key: value.clone() for key, value in scaling_of(model).items()}
    with writes_held_back():
        pending = te.save_sharded_checkpoint(folder / "late", model, optimizer, {"seen": seen}, asynchronous=True)
        seen += [1]
        train(model, optimizer, [1], device, DELAYED)
        assert not pending.done()
    assert te.load_sharded_checkpoint(folder / "late", model, optimizer) == {"seen": [0]}  # which waits for it
    assert scales and all(same_bits(value, scales[key]) for key, value in scaling_of(model).items())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["fsdp", "hsdp", "ddp"])
def test_steps_taken_during_the_save_are_not_in_it_and_pytorch_reads_it(ranks, tmp_path, how):
    ranks.run(4, saved_during_training, tmp_path, how)
    got, want = whole(tmp_path / "late"), whole(tmp_path / "now")
    assert got.keys() == want.keys() and all(same_bits(got[key], want[key]) for key in want)


def one_rank_stalls(group, device, folder):
    save_step(folder, 1, group)
    with writes_held_back() if group.rank() else contextlib.nullcontext():
        os.environ["UB_TIMEOUT"] = "0.2"
        pending = save_step(folder, 2, group, asynchronous=True)
        if group.rank() == 0:
            pending.exception()
        dist.barrier(group)
    with pytest.raises((TimeoutError, ValueError), match=r"ranks \[1\] did not finish|is not the folder"):
        pending.result()
    save_step(folder / "later", 3, group)


def test_the_wait_for_a_rank_in_the_background_has_a_deadline(ranks, tmp_path):
    ranks.run(2, one_rank_stalls, tmp_path)
    assert step_in(tmp_path) == 1


def test_asynchronous_saves_land_in_order(tmp_path):
    pending = [save_step(tmp_path, step, asynchronous=True) for step in range(1, 5)]
    assert step_in(tmp_path) == 4 and all(each.done() for each in pending) and not others_in(tmp_path)


@pytest.mark.slow
def test_a_script_that_ends_during_a_save_finishes_it(tmp_path):
    script = f"""
import sys, time, distfp8 as te, torch.distributed as dist
from distfp8.serialization import save
from tests.serialization.killed_saves import job
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(sys.argv[1]), world_size=2)
write, save.write_part = save.write_part, lambda *arguments: time.sleep(1) or write(*arguments)
te.save_sharded_checkpoint("{tmp_path}/saved", *job(dist.group.WORLD, 5), {{"step": 5}}, asynchronous=True)
dist.destroy_process_group()
"""
    status, output = together([[sys.executable, "-c", script, rank] for rank in range(2)], GLOO_SOCKET_IFNAME="lo")
    assert status == 0 and step_in(tmp_path / "saved") == 5, output


def save_replicas(group, device, folder):
    te.save_sharded_checkpoint(folder, torch.nn.Sequential(*(te.Linear(256, 256, device=device) for _ in range(8))))


def test_replicas_are_written_once_and_share_the_work(ranks, tmp_path):
    ranks.run(4, save_replicas, tmp_path)
    sizes = [path.stat().st_size / (256 * 256 * 4) for path in tmp_path.glob("*.distcp")]
    assert len(sizes) == 4 and all(2 < size < 2.2 for size in sizes)


def test_extra_entries_come_back_as_they_were(tmp_path):
    model, optimizer = job(None, 1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    extra = {"data": {1: [2, (3,)], "seen": {}}, "counts": Counter("aab"), "none": None}
    te.save_sharded_checkpoint(tmp_path, model, extra=extra | {"schedule": schedule, "random": torch.get_rng_state()})
    got = te.load_sharded_checkpoint(tmp_path, model)
    assert same_bits(got.pop("random"), torch.get_rng_state())
    assert got == extra | {"schedule": schedule.state_dict()}


def test_numpys_numbers_in_an_optimizer_load(tmp_path):
    model, optimizer = job(None, 1)
    optimizer.param_groups[0]["lr"] = pytest.importorskip("numpy").cos(0)
    te.save_sharded_checkpoint(tmp_path, model, optimizer, {"step": 1})
    assert step_in(tmp_path) == 1


@pytest.mark.parametrize(
    ("extra", "message"),
    [({"ratio": Fraction(1, 2)}, "ratio holds more.*would not load"), ({"model": 1}, "the key 'model'"), (7, "a dict")],
)
def test_what_would_not_load_is_refused_before_it_replaces_anything(tmp_path, extra, message):
    save_step(tmp_path, 1)
    with pytest.raises(ValueError, match=message):
        te.save_sharded_checkpoint(tmp_path, *job(None, 2), extra)
    assert step_in(tmp_path) == 1


def misplaced(group, device, folder):
    model = te.Linear(4, 4, parallel_mode="column", tp_group=group, device=device)
    with pytest.raises(ValueError, match="one that all ranks share"):
        te.save_sharded_checkpoint(folder / str(group.rank()), model, process_group=group)
    with pytest.raises(ValueError, match=r"only a part of model\.weight"):
        te.save_sharded_checkpoint(folder, model, process_group=grid(device, 2).get_group(0))


def test_ranks_that_lack_a_shard_or_the_folder_save_nothing(ranks, tmp_path):
    ranks.run(4, misplaced, tmp_path)
    assert not list(tmp_path.rglob("*.distcp")) and not list(tmp_path.rglob("*metadata"))


def test_another_programs_checkpoint_is_not_replaced(tmp_path):
    dcp.save({"x": torch.ones(2)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="not from a checkpoint of distfp8's"):
        save_step(tmp_path, 1)
    with pytest.raises(ValueError, match="is a file"):
        save_step(tmp_path / ".metadata", 1)
    assert whole(tmp_path)["x"].tolist() == [1, 1]


def test_a_damaged_checkpoint_can_be_replaced(tmp_path):
    save_step(tmp_path, 1)
    (tmp_path / ".metadata").write_bytes((tmp_path / ".metadata").read_bytes()[:-100])
    save_step(tmp_path, 2)
    assert step_in(tmp_path) == 2 and not others_in(tmp_path)


def try_to_save(group, device, folder):
    with pytest.raises(ValueError, match="Another job is saving"):
        save_step(folder, 2, group)


def test_two_jobs_do_not_save_to_one_folder_at_once(ranks, tmp_path):
    with writes_held_back():
        save_step(tmp_path, 1, asynchronous=True)
        ranks.run(2, try_to_save, tmp_path)
    assert step_in(tmp_path) == 1
