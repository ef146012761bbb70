"""The variables are read on import, so each case is a process."""

import json
import os
import sys

import pytest

import distfp8 as te
from distfp8 import debug
from tests.launching import together, torchrun

PROGRAM = """
import json, os, sys, torch, distfp8 as te
mesh = te.init_distributed(tp=int(os.environ.get("WORLD_SIZE", 1)))
parallel = {"tp_group": mesh.get_group("tp"), "set_parallel_mode": True, "sequence_parallel": True}
model = torch.nn.Sequential(*(te.TransformerLayer(32, 32, 2, layer_number=n, **parallel) for n in (1, 2)))
x = torch.randn(4, 1, 32, device=mesh.device_type)
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    for _ in range(2):
        with te.autocast():
            y = model(x)
        y.sum().backward()
if "compile" in sys.argv:
    with te.autocast():
        y = torch.compile(te.LayerNormMLP(32, 32), backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
print("ranges", json.dumps(sorted({event.name for event in profile.events() if event.name.startswith("distfp8.")})))
"""


def output_of(commands, tmp_path, monkeypatch, device, **variables):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    status, output = together(commands, device)
    assert status == 0, output
    lines = output.splitlines()
    ranges = json.loads(next(line for line in lines if "ranges [" in line).partition("ranges ")[2])
    return [line[line.index("distfp8 [") :] for line in lines if "distfp8 [" in line], ranges


@pytest.mark.slow
def test_ranges_and_the_first_layers_choices_also_with_the_compiler(tmp_path, monkeypatch, device):
    commands = [[sys.executable, "program.py", "compile"]]
    log, ranges = output_of(commands, tmp_path, monkeypatch, device, NVTE_DEBUG="1", NVTE_NVTX_ENABLED="1")
    names = (
        "TransformerLayer",
        "MultiheadAttention",
        "LayerNormMLP",
        "linear backward",
        "dense_forward",
        "dense_backward",
    )
    assert {f"distfp8.{name}" for name in names} <= set(ranges)
    assert len(log) == len(set(log)) == 5 and all(line.startswith("distfp8 [rank 0, layer 1, ") for line in log)
    assert sum("in FP8: casts by" in line for line in log) == 4 and sum("attention by" in line for line in log) == 1
    assert not any("(" in line for line in log)


@pytest.mark.slow
def test_one_rank_logs_one_layer_with_reasons(tmp_path, monkeypatch, device):
    variables = {"NVTE_DEBUG": "1", "NVTE_DEBUG_LEVEL": "2", "NVTE_PRINT_RANK": "1", "NVTE_PRINT_LAYER_NUMBER": "2"}
    log, ranges = output_of(torchrun("a", 2, "program.py"), tmp_path, monkeypatch, device, **variables)
    assert not ranges and all(line.startswith("distfp8 [rank 1, layer 2, ") for line in log)
    for words in (
        "fc1_fprop, all-gather + GEMM",
        "fc1_dgrad, GEMM + reduce-scatter",
        "attention by PyTorch (16-bit kernel",
    ):
        assert any(words in line and line.endswith(")") for line in log), (words, log)


def test_nothing_is_wrapped_when_they_are_off():
    assert not {"NVTE_DEBUG", "NVTE_NVTX_ENABLED"} & os.environ.keys()
    assert debug.ranged("name")(len) is debug.layer_call(len) is len
    assert not hasattr(te.Linear.forward, "__wrapped__")
