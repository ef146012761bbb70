"""--checkpoint, through the examples' own commands."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import checkpoint
import pytest
import text_data
import torch
import train
from torch.utils._pytree import tree_flatten

import distfp8 as te
from tests.examples.test_train import launch, seeded_model, started
from tests.helpers import same_bits

TEXT = Path(os.__file__)
STEPS = 10


def saved_step(folder):
    return max((int(checkpoint.NAME.fullmatch(path.name)[1]) for path in folder.glob("*.pt")), default=0)


def kill_after(step, folder, process):
    """SIGKILL for torchrun and its ranks, which are in sessions of their own."""
    deadline = time.monotonic() + 300
    while saved_step(folder) < step:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
    ranks = [
        int(pid) for path in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in path.read_text().split()
    ]
    assert ranks
    for pid in (process.pid, *ranks):
        os.kill(pid, signal.SIGKILL)
    process.communicate(timeout=60)  # the pipe closes when the last rank has gone


def assert_same_state(folder, other, ranks):
    for rank in range(ranks):
        saved = [checkpoint.read(where / f"step-{STEPS:08}.rank-{rank}.pt") for where in (folder, other)]
        assert any(key.endswith("fp8_amax_history") for key in saved[0]["parts"]["model"])
        (got, structure), (want, wanted_structure) = map(tree_flatten, saved)
        assert structure == wanted_structure
        assert all(same_bits(a, b) if torch.is_tensor(a) else a == b for a, b in zip(got, want))


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize(
    "script, ranks, layout, kills",
    [
        ("train.py", 4, "--tp 2 --batch 2", [2, 6]),
        ("long_context.py", 2, "--tokens 64", [6]),
        ("train.py", 2, "--experts 4 --ep 2 --batch 2", [4]),
    ],
    ids=["DP=2 x TP=2, in the warm-up and after it", "packed documents with DP=2", "experts with EP=2"],
)
def test_a_killed_job_continues_bit_for_bit(device, tmp_path, script, ranks, layout, kills):
    def command(folder, every):
        outputs = ["--checkpoint", folder, "--checkpoint-every", every, "--log", folder / "log"]
        return device, ranks, *layout.split(), "--recipe", "delayed", "--steps", STEPS, "--data", TEXT, *outputs

    whole, killed = tmp_path / "whole", tmp_path / "killed"
    status, output = launch(*command(whole, 100), script=script)
    assert status == 0 and "DP=2" in output, output
    for step in kills:
        with started(*command(killed, 2), script=script) as process:
            kill_after(step, killed, process)
    found = saved_step(killed)
    status, output = launch(*command(killed, 2), script=script)
    assert status == 0 and f"after step {found}." in output, output
    assert (killed / "log").read_text() == (whole / "log").read_text()
    assert [json.loads(line)["step"] for line in (killed / "log").read_text().splitlines()] == [*range(1, STEPS + 1)]
    assert_same_state(killed, whole, ranks)


@pytest.mark.slow
def test_a_finished_job_says_so_and_changes_nothing(tmp_path):
    arguments = ["--steps", 1, "--batch", 1, "--data", TEXT, "--checkpoint", tmp_path, "--log", tmp_path / "log"]
    assert launch("cpu", 1, *arguments)[0] == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, output = launch("cpu", 1, *arguments)
    assert status == 0 and "nothing left to train" in output, output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def short_job(group, device, arguments, text=b"some text", read_every=1, nan_at=None):
    """The example's loop over made-up losses. Returns the error, or each loss with the step saved when it came."""
    argv, intervals, saved = sys.argv, dict(train.READ_EVERY), None
    try:
        sys.argv, train.READ_EVERY[device] = ["train.py", *arguments.split()], read_every
        args = train.parse_arguments()
        mesh = te.init_distributed(tp=args.tp)
        saved, log = train.open_outputs(args, mesh, [], [text])
        done, seen = train.steps_done(saved), []
        shares = (
            torch.tensor(step / 4 if step != nan_at else torch.nan, device=device) for step in range(done + 1, 99)
        )

        def watched():
            for loss in train.train(seeded_model(device), shares, args, mesh, saved):
                seen.append((loss, train.steps_done(saved)))
                yield loss

        train.report(watched(), args.steps, 1, log, done)
        return seen
    except (ValueError, SystemExit) as error:
        return str(error)
    finally:
        if saved:
            saved.close()
        sys.argv = argv
        train.READ_EVERY.update(intervals)
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


def test_losses_that_are_read_ten_at_a_time_are_all_saved_unless_one_is_nan(ranks, tmp_path):
    arguments = f"--steps 23 --checkpoint {tmp_path} --checkpoint-every 7 --log {tmp_path / 'log'}"
    assert set(ranks.run(4, short_job, arguments, read_every=10, nan_at=14)) == {"error: the loss is nan at step 14."}
    for seen in ranks.run(4, short_job, arguments, read_every=10):
        assert seen == [(step, (step - 1) // 7 * 7) for step in range(8, 24)]
    assert checkpoint.read(tmp_path / "step-00000023.rank-3.pt")["losses"].tolist() == [*range(1, 24)]
    assert [json.loads(line)["loss"] for line in (tmp_path / "log").read_text().splitlines()] == [*range(1, 24)]


@pytest.mark.slow
def test_a_start_with_other_options_is_refused_and_keeps_the_log(ranks, tmp_path):
    arguments = f"--steps 2 --checkpoint {tmp_path} --log {tmp_path / 'log'}"
    ranks.run(4, short_job, arguments)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change in ("--steps 3", "--size 100m", "--recipe block", "--tp 2", "--seed 1", "--data-seed 1", "--batch 4"):
        (message,) = set(ranks.run(4, short_job, f"{arguments} {change}"))
        option, value = change.split()
        assert f"{option} was" in message and f"and is {value}" in message
    (message,) = set(ranks.run(4, short_job, arguments, text=b"same text"))
    assert "--data was" in message
    status, output = launch("cpu", 1, *arguments.split())
    assert status == 1 and "ranks was 4 and is 1" in output and "Traceback" not in output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert ranks.run(4, short_job, f"{arguments} --explain --checkpoint-every 5 --data moved.txt") == [[]] * 4


def test_a_mistake_in_the_outputs_stops_every_rank(ranks, tmp_path):
    assert all("cannot be written: Is a directory" in error for error in ranks.run(4, short_job, f"--log {tmp_path}"))
    assert all("Add --checkpoint DIR" in error for error in ranks.run(4, short_job, "--checkpoint-every 5"))


def test_the_fingerprint_of_the_data_is_stable_and_sees_order_and_boundaries():
    assert text_data.fingerprint([b"ab", b"c"]) == "115323e562c4a4fd", "checkpoints store it"
    assert len(set(map(text_data.fingerprint, ([b"ab", b"c"], [b"a", b"bc"], [b"c", b"ab"], [b"abc"])))) == 4
