import resource
import shutil
import subprocess
import sys
from pathlib import Path

import checkpoint
import pytest
import torch
import torch.distributed as dist
from checkpoint import Checkpoint, JobError

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.ranks import WORLD

SAMPLE = Path(__file__).parents[1] / "data" / "example_checkpoint_v1"
OPTIONS = {"--recipe": "delayed", "--window": None, "--seed": 0}
RECIPE = DelayedScaling(warmup_steps=3, amax_history_len=4)


def toy_job(group, device, folder, steps, options=OPTIONS, size_limit=None, width=16):
    """Resumes, trains up to `steps` and saves. Returns the step that it found and all the losses, or the error."""
    torch.manual_seed(dist.get_rank())
    model = te.Linear(16, width, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    limits, saved = resource.getrlimit(resource.RLIMIT_FSIZE), None
    try:
        saved = Checkpoint(Path(str(folder).format(rank=dist.get_rank())), options)
        saved.restore(parts)
        found, losses = len(saved.losses), list(saved.losses)
        while len(losses) < steps:
            with te.autocast(recipe=RECIPE):
                loss = (model(torch.randn(16, 16, device=device)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        if size_limit and dist.get_rank() == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        if steps > found:
            saved.save(parts, losses)
        return found, losses
    except JobError as error:
        return str(error)
    finally:
        if saved:
            saved.close()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def job(ranks, folder):
    return lambda steps, folder=folder, **options: ranks.run(WORLD, toy_job, folder, steps, **options)


def name(step, rank, suffix=""):
    return f"step-{step:08}.rank-{rank}.pt{suffix}"


def names(step):
    return {"checkpoint.lock", *(name(step, rank) for rank in range(WORLD))}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_resumed(results, step, uninterrupted):
    assert results == [(step, losses) for _, losses in uninterrupted]


def refusal(job, folder, /, **options):
    """The error, which every rank must have, of a job that must leave the folder as it was."""
    before = files(folder)
    (message,) = set(job(9, **options))
    assert files(folder) == before
    return message


@pytest.mark.parametrize("where", ["shared", "of-rank-{rank}"])
@pytest.mark.parametrize("step", [1, 3, 5], ids=["in warm-up", "at its end", "after it"])
def test_a_job_resumes_bit_for_bit(job, tmp_path, step, where):
    job(step, tmp_path / "new" / where)
    assert_resumed(job(8, tmp_path / "new" / where), step, job(8))


def test_a_save_replaces_the_last_and_leaves_other_files(job, folder):
    foreign = {"notes.txt": b"a", "model.pt": b"b", name(1, 0, ".copy"): b"c", "step-1.rank-0.pt": b"d"}
    folder.mkdir()
    for other, content in foreign.items():
        (folder / other).write_bytes(content)
    assert job(1)[0][0] == 0 and job(2)[0][0] == 1
    assert set(files(folder)) == names(2) | set(foreign) and foreign.items() <= files(folder).items()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("earlier", [0, 2], ids=["the first save", "a later save"])
@pytest.mark.parametrize(
    "states, survives",
    [
        ("absent half absent half", False),
        ("written written half written", False),
        ("written written written written", False),
        ("written renamed written written", True),
        ("done written done renamed", True),
    ],
)
def test_a_save_may_be_interrupted_anywhere(job, folder, tmp_path, earlier, states, survives):
    job(earlier)
    job(4, tmp_path / "next")
    for rank, state in enumerate(states.split()):
        content = (tmp_path / "next" / name(4, rank)).read_bytes()
        path = folder / name(4, rank, "" if state in ("renamed", "done") else ".partial")
        if state != "absent":
            path.write_bytes(content[: len(content) // 2] if state == "half" else content)
        if state == "done":
            (folder / name(earlier, rank)).unlink(missing_ok=True)
    assert_resumed(job(6), 4 if survives else earlier, job(6, tmp_path / "whole"))
    assert set(files(folder)) == names(6)


@pytest.mark.parametrize("lost", [[0], [3], [0, 1, 2]], ids=str)
def test_a_lost_file_is_named_even_after_the_first_save(job, folder, lost):
    job(2)
    for rank in lost:
        (folder / name(2, rank)).unlink()
    assert f"{folder / name(2, lost[0])} is missing" in refusal(job, folder)


def test_a_machine_that_lost_its_folder_does_not_start_again(job, tmp_path):
    job(2, tmp_path / "{rank}")
    shutil.rmtree(tmp_path / "1")
    assert f"{name(2, 1)} is missing" in refusal(job, tmp_path / "0", folder=tmp_path / "{rank}")


@pytest.mark.parametrize("keep", [0, 10, 5000, -1])
def test_a_file_that_was_cut_short_is_named(job, folder, keep):
    job(2)
    path = folder / name(2, 1)
    path.write_bytes(path.read_bytes()[:keep])
    assert f"{path} is damaged" in refusal(job, folder)


def test_a_flipped_bit_in_any_byte_is_noticed(tmp_path):
    checkpoint.write(path := tmp_path / "file.pt", {"version": 1, "weight": torch.ones(8)})
    assert checkpoint.read(path)["weight"].tolist() == [1] * 8
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        with path.open("r+b") as file:
            file.write(whole[:index] + bytes([byte ^ 1 << index % 8]))
        with pytest.raises(ValueError, match="is damaged"):
            checkpoint.read(path)


def test_another_ranks_file_is_refused(job, folder):
    job(2)
    shutil.copy(folder / name(2, 0), folder / name(2, 3))
    assert f"{name(2, 3)} holds step 2 of rank 0" in refusal(job, folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code_from_the_file(job, folder, tmp_path):
    job(2)
    path, witness = folder / name(2, 1), tmp_path / "ran"
    checkpoint.write(path, checkpoint.read(path) | {"extra": Touches(witness)})
    assert f"{path} holds more than tensors" in refusal(job, folder) and not witness.exists()
    torch.load(path, weights_only=False)
    assert witness.exists(), "a plain load does run it"


def test_a_later_format_is_refused(job, folder):
    job(2)
    checkpoint.write(folder / name(2, 0), {"version": 2})
    assert "has format version 2, not 1" in refusal(job, folder)


def test_other_options_and_another_model_are_refused(job, folder):
    job(2)
    message = refusal(job, folder, options={"--recipe": "block", "--window": 5, "--seed": 0})
    assert "--recipe was delayed and is block; --window was None and is 5." in message
    assert "does not fit this job" in refusal(job, folder, width=32)


@pytest.mark.parametrize("size_limit", [100, 6000])
def test_a_failed_write_leaves_the_earlier_checkpoint(job, folder, tmp_path, size_limit):
    job(2)
    message = refusal(job, folder, size_limit=size_limit)
    assert f"{name(9, 2, '.partial')} cannot be written: File too large. The checkpoint of step 2 is whole." in message
    assert_resumed(job(4), 2, job(4, tmp_path / "whole"))


def test_a_file_in_place_of_the_folder_is_refused(job, folder, tmp_path):
    folder.write_text("notes")
    assert f"{folder} is a file" in refusal(job, tmp_path)
    assert "cannot hold checkpoints: Not a directory" in refusal(job, tmp_path, folder=folder / "below")


def test_a_folder_is_refused_while_a_rank_of_another_job_lives(job, folder):
    job(2)
    holder = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'a'), fcntl.LOCK_EX, 1, 3); input('.')"
    command = [sys.executable, "-c", holder, folder / "checkpoint.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        assert "is in use by another job" in refusal(job, folder)
        process.kill()
    assert job(3)[0][0] == 2


@pytest.mark.distributed
def test_the_sample_of_version_1_resumes(pools, folder, tmp_path):
    """It is `toy_job` after two steps on CPU ranks. Another PyTorch may round differently."""
    shutil.copytree(SAMPLE, folder)
    resumed, fresh = (pools["cpu"].run(WORLD, toy_job, where, 6) for where in (folder, tmp_path / "fresh"))
    for (found, losses), (_, want) in zip(resumed, fresh):
        assert found == 2 and losses == pytest.approx(want, rel=1e-3)
