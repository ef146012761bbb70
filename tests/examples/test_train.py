import functools
import io
import json
import os
import sys
from typing import NamedTuple

import pytest
import text_data
import torch
import train
from torch.distributed.device_mesh import DeviceMesh
from torch.profiler import ProfilerActivity, profile

import distfp8 as te
from tests.examples import recording
from tests.helpers import error
from tests.installing import needs_mpi
from tests.launching import ROOT, TORCHRUN, mpirun, running, together, torchrun
from tests.quantization.model import all_same

TINY = train.SIZES["tiny"]
STEPS = 30


def started(device, ranks, *arguments, transport="auto", script="train.py"):
    """The real command: under torchrun, or for one rank under plain Python."""
    python = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", "--"] if ranks > 1 else [sys.executable]
    return running([*python, ROOT / "examples" / script, *arguments], device, USERBUFFERS_TRANSPORT=transport)


def launch(*arguments, **options):
    with started(*arguments, **options) as process:
        output, _ = process.communicate(timeout=300)
    return process.returncode, output


class Run(NamedTuple):
    losses: list[float]
    records: list[recording.Record]
    output: str


def recorded(folder, script, *arguments):
    """What to give Python, so that the example leaves in `folder` what `finished` reads."""
    return [recording.__file__, folder, ROOT / "examples" / script, *arguments, "--log", folder / "log.jsonl"]


def finished(folder, ranks, status, output):
    assert status == 0, output
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return Run([line["loss"] for line in lines], recording.records(folder, ranks), output)


def run_recorded(folder, device, ranks, *arguments, script="train.py", **options):
    recorder, *arguments = recorded(folder, script, *arguments)
    return finished(folder, ranks, *launch(device, ranks, *arguments, script=recorder, **options))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def run(device, recipe, dp=1, cp=1, tp=1, transport="auto"):
        arguments = ["--tp", tp, "--cp", cp, "--recipe", recipe, "--steps", STEPS, "--explain"]
        run = run_recorded(tmp_path_factory.mktemp("train"), device, dp * cp * tp, *arguments, transport=transport)
        assert f"{device}: DP={dp} x CP={cp} x TP={tp}" in run.output and "tokens/s" in run.output
        assert ("method: atomic" in run.output) == (tp > 1 and transport == "auto"), run.output
        assert len(run.losses) == STEPS
        return run

    return run


def assert_follows_one_rank(parallel, serial, exact, tp=1):
    recording.assert_follows(parallel.records, serial.records[0], exact.records[0], tp)
    assert parallel.losses == pytest.approx(serial.losses, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe, dp, cp, tp, over",
    [
        ("current", 1, 2, 2, "auto"),
        ("current", 1, 2, 2, "process_group"),
        ("delayed", 1, 2, 2, "auto"),
        ("current", 3, 1, 1, "auto"),
    ],
)
def test_the_loss_falls_and_follows_one_rank(trained, device, recipe, dp, cp, tp, over):
    parallel = trained(device, recipe, dp, cp, tp, over)
    assert parallel.losses[-1] <= 0.8 * parallel.losses[0]
    assert_follows_one_rank(parallel, trained(device, recipe), trained(device, "bf16"), tp)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "hosts"),
    [(torchrun, "ab"), pytest.param(mpirun, "a", marks=needs_mpi)],
    ids=["two torchrun nodes", "mpirun"],
)
def test_other_launches_give_the_losses_of_one_node(trained, device, launcher, hosts, tmp_path):
    arguments = recorded(tmp_path, "train.py", "--tp", 2, "--cp", 2, "--steps", STEPS, "--explain")
    if device == "cuda" and len(hosts) > 1:
        pytest.skip("two nodes on one machine would both take its first GPUs")
    got = finished(tmp_path, 4, *together(launcher(hosts, 4 // len(hosts), *arguments), device))
    assert "    transport: process_group" not in got.output
    assert ("p2p transport: process_group" in got.output) == (hosts == "ab")
    if device == "cuda":  # where attention does not repeat its bits
        assert_follows_one_rank(got, trained(device, "current"), trained(device, "bf16"), tp=2)
    else:
        want = trained(device, "current", 1, 2, 2, "auto")
        assert got.losses == want.losses
        assert all(all_same(ours.last_weights, theirs.last_weights) for ours, theirs in zip(got.records, want.records))


def first_windows(device):
    return next(text_data.batches(text_data.standard_library(), TINY.batch, TINY.length, 0, device))


def mesh_of(device, shape):
    """Collective over all the workers. Those that the shape leaves out get None."""
    ranks = torch.arange(torch.Size(shape).numel()).view(shape)
    mesh = DeviceMesh(device, ranks, mesh_dim_names=("dp", "cp", "tp"))
    return None if mesh.get_coordinate() is None else mesh


def seeded_model(device, mesh=None):
    torch.manual_seed(0)
    return train.Llama(TINY, device, mesh)


def shard_of(name, full, mesh):
    return recording.shard_of(name, full, mesh["tp"].size(), mesh.get_local_rank("tp"))


def gradient_errors(group, device, shape):
    if (mesh := mesh_of(device, shape)) is None:
        return {}
    windows, serial, parallel = first_windows(device), seeded_model(device), seeded_model(device, mesh)
    with torch.autocast(device, torch.bfloat16):
        logits = serial(windows[:-1])
    torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), windows[1:].flatten()).backward()
    train.compute_gradients(parallel, windows, "bf16", mesh)
    errors = {}
    for name, full in serial.named_parameters():
        assert torch.equal(parallel.get_parameter(name), shard_of(name, full, mesh)), name
        errors[name] = error(parallel.get_parameter(name).grad, shard_of(name, full.grad, mesh))
    return errors


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "shape", [(1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 4), (1, 1, 3), (1, 3, 1), (3, 1, 1)], ids=str
)
def test_the_weights_and_first_gradients_in_bf16_are_those_of_one_rank(ranks, shape):
    results = ranks.run(4, gradient_errors, shape)
    assert len(results[0]) == 3 + 6 * TINY.layers
    for errors in results:
        assert {name: value for name, value in errors.items() if not value <= 0.02} == {}


def traced_step(group, device, recipe, transport):
    os.environ["USERBUFFERS_TRANSPORT"] = transport
    mesh = te.init_distributed(tp=2, cp=2)
    model, windows = seeded_model(device, mesh), first_windows(device)
    for _ in range(6):  # past the warm-up of delayed scaling
        train.compute_gradients(model, windows, recipe, mesh)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        train.compute_gradients(model, windows, recipe, mesh).item()
    on_gpu = torch.autograd.DeviceType.CUDA
    kernels = [event.name for event in trace.events() if event.device_type == on_gpu and not event.is_user_annotation]
    # One overload that calls another is still one operation.
    outermost = [event for event in trace.events() if getattr(event.cpu_parent, "name", None) != event.name]
    te.explain(model, report := io.StringIO())
    return kernels, [event.name for event in outermost if event.device_type != on_gpu], report.getvalue()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_a_step_on_four_ranks_runs_our_kernels_nccl_and_fp8_gemms(pools, recipe):
    for kernels, operations, _ in pools["cuda"].run(4, traced_step, recipe, "process_group"):
        assert any("distfp8" in name for name in kernels), kernels
        assert any("nccl" in name.lower() for name in kernels), kernels
        ours = sum("gemm_kernel" in name and "distfp8" in name for name in kernels)
        assert ours + operations.count("aten::_scaled_mm") == 3 * 4 * TINY.layers, "three for each of four linears"
        assert operations.count("aten::mm") == 3, "only the head multiplies in 16 bits"


@pytest.mark.gpu
def test_a_step_on_four_ranks_uses_the_atomic_gemm_by_default(pools):
    for kernels, _, report in pools["cuda"].run(4, traced_step, "current", "auto"):
        assert any("distfp8::matmul::gemm_kernel" in name for name in kernels), kernels
        assert report.count("method: atomic") == 6 * TINY.layers, "four forwards and two dgrads"


@pytest.fixture
def story(tmp_path):
    path = tmp_path / "story.txt"
    path.write_bytes("Once upon a café\r\n".encode("utf-16"))
    return path


@pytest.mark.slow
def test_a_short_file_trains_and_an_earlier_log_is_replaced(story, device):
    log = story.with_name("log.jsonl")
    log.write_text('{"step": 1, "loss": 1.0}\n' * 5)
    status, output = launch(device, 1, "--data", story, "--log", log, "--steps", 3, "--recipe", "bf16")
    assert status == 0 and "18 bytes" in output, output
    assert len(log.read_text().splitlines()) == 3


@pytest.mark.slow
def test_a_missing_file_is_one_line_of_error(tmp_path):
    status, output = launch("cpu", 1, "--data", tmp_path / "absent.txt")
    assert status == 1 and "absent.txt does not exist" in output and "Traceback" not in output


def test_the_log_never_overwrites_another_file(story):
    before, link = story.read_bytes(), story.with_name("link.jsonl")
    link.symlink_to(story)
    for log in (story, link):
        with pytest.raises(ValueError, match="is the --data file"):
            train.open_log(log, [story])
    with pytest.raises(ValueError, match="is not a log"):
        train.open_log(story, [])
    assert story.read_bytes() == before


@pytest.mark.parametrize(
    "arguments, dp, message",
    [
        ("--tp 3 --size 100m", 1, "--tp 3 does not divide the 8 KV heads. Use one of 1, 2, 4, 8"),
        ("--cp 5", 1, "does not divide the 96 tokens"),
        ("--batch 2", 3, "Use 3 or more"),
        ("--ep 2", 2, "Add --experts"),
        ("--experts 3 --ep 2", 2, "a multiple of --ep 2"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(monkeypatch, arguments, dp, message):
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments.split()])
    with pytest.raises(ValueError, match=message):
        train.check_layout(train.parse_arguments(), dp)
