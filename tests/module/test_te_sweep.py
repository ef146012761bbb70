"""Replays the configurations of scripts/compare_te.py, against fingerprints of Transformer Engine's FP32 results."""

import json
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
RECORD = json.loads((ROOT / "tests/data/te/sweep.json").read_text())
SWEEP, COMPARE = (runpy.run_path(str(ROOT / "scripts" / name)) for name in ("te_sweep.py", "compare_te.py"))
if SWEEP["DEVICE"] == "cpu":
    # A key bias's gradient can cancel to 1e-4 of the others. Its rounding in FP32 is then as large as the limit, and
    # differs between CPUs.
    SWEEP["DTYPES"]["fp32"] = torch.float64


@pytest.mark.sampled(24)
@pytest.mark.parametrize("seed", RECORD)
def test_outputs_and_gradients_match_transformer_engines(seed):
    got, want = SWEEP["run"](SWEEP["case_of"](int(seed)), exact=True), RECORD[seed]
    assert got.keys() == want.keys()
    sums = COMPARE["fingerprint"](got)
    for name, size in COMPARE["norms"](got).items():
        apart = (torch.tensor(sums[name]) - torch.tensor(want[name])).square().mean().sqrt()
        assert apart <= COMPARE["EXACT"] * size, name
