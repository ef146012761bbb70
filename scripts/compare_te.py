"""Runs te_sweep.py on Transformer Engine and on distfp8, with only its imports changed, and compares the results.

Each configuration runs twice. In FP32 every output and gradient must be within 1e-4 of Transformer Engine's. In its
own precision, 16 bits or FP8, it must be within 0.015, or else no more than 1.15x as far from the FP32 result.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

SWEEP = Path(__file__).with_name("te_sweep.py")
IMPORTS = {
    "import distfp8 as te": "import transformer_engine.pytorch as te",
    "from distfp8 import recipe": "from transformer_engine.common import recipe",
}
# Otherwise Transformer Engine multiplies FP32 in TF32, and spends most of the sweep compiling pointwise operations.
ENVIRONMENT = {"NVIDIA_TF32_OVERRIDE": "0", "NVTE_TORCH_COMPILE": "0", "OMP_NUM_THREADS": "1"}
ENVIRONMENT |= {"DISTFP8_FORCE_FP8_ATTN": "1"}  # the cases are too small for it to pay
EXACT, CLOSE, RATIO = 1e-4, 0.015, 1.15
SMALL = 4096  # elements, below which a ratio of two errors is mostly chance

Tensors = dict[str, Tensor]


class Difference(NamedTuple):
    tensor: str
    precision: str
    error: float  # against Transformer Engine
    ratio: float | None = None  # of our error against FP32 to Transformer Engine's

    @property
    def matches(self) -> bool:
        return self.error <= EXACT if self.ratio is None else self.error <= CLOSE or self.ratio <= RATIO


def norms(tensors: Tensors) -> dict[str, float]:
    """What errors are relative to. A key bias's gradient is zero but for rounding, so it counts as a typical one."""
    sizes = {name: each.double().norm().item() for name, each in tensors.items()}
    largest = max(sizes.values())
    return {name: size if size > 1e-5 * largest else 1e-2 * largest for name, size in sizes.items()}


def distance(got: Tensor, want: Tensor) -> float:
    return (got.double() - want.double()).norm().item()


def pooled(tensors: Tensors) -> Tensors:
    small = [tensors[name].float().flatten() for name in sorted(tensors) if tensors[name].numel() < SMALL]
    large = {name: each for name, each in tensors.items() if each.numel() >= SMALL}
    return large | ({"the small tensors together": torch.cat(small)} if small else {})


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[Difference]:
    for name, size in norms(theirs["exact"]).items():
        yield Difference(name, "FP32", distance(ours["exact"][name], theirs["exact"][name]) / size)
    exact, got, want = pooled(theirs["exact"]), pooled(ours["rounded"]), pooled(theirs["rounded"])
    for name, size in norms(exact).items():
        ratio = distance(got[name], exact[name]) / (distance(want[name], exact[name]) + 1e-30)
        yield Difference(name, "FP8" if ours["fp8"] else "16 bits", distance(got[name], want[name]) / size, ratio)


def signature(results: dict[str, Any]) -> set[str]:
    return {f"{name} {list(y.shape)} {y.dtype}" for run in ("exact", "rounded") for name, y in results[run].items()}


def judge(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[str, list[str], list[Difference]]:
    """The verdict, its reasons, and all that was measured."""
    if "error" in theirs:
        return "Transformer Engine failed", [theirs["error"]], []
    if "error" in ours:
        return "distfp8 failed", [ours["error"]], []
    if odd := signature(ours) ^ signature(theirs):
        sides = [f"only {'ours' if each in signature(ours) else 'theirs'}: {each}" for each in sorted(odd)]
        return "differ", sides, []
    measured = list(differences(ours, theirs))
    reasons = [str(each) for each in measured if not each.matches]
    return "differ" if reasons else "match", reasons, measured


def fingerprint(tensors: Tensors) -> dict[str, list[float]]:
    """Four sums of each tensor under random signs. Two tensors' sums differ by about their distance."""
    signs = torch.randint(2, (4, max(map(torch.numel, tensors.values()))), generator=torch.Generator().manual_seed(0))
    sums = {name: (2.0 * signs[:, : y.numel()] - 1).double() @ y.double().flatten() for name, y in tensors.items()}
    return {name: [float(f"{value:.7g}") for value in each] for name, each in sums.items()}


def sweep(folder: Path, count: int, jobs: int, seconds: float) -> None:
    source = swapped = SWEEP.read_text()
    for ours, theirs in IMPORTS.items():
        assert source.count(ours) == 1
        swapped = swapped.replace(ours, theirs)
    processes, deadline = [], time.monotonic() + seconds
    for side, text in (("ours", source), ("theirs", swapped)):
        (folder / side).mkdir()
        (folder / f"{side}.py").write_text(text)
        for job in range(jobs):
            command = [sys.executable, f"{folder / side}.py", str(folder / side), *map(str, range(job, count, jobs))]
            processes.append(subprocess.Popen(command, env=os.environ | ENVIRONMENT))
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()


def load(path: Path) -> dict[str, Any]:
    return torch.load(path, weights_only=True) if path.exists() else {"error": "It crashed or ran out of time."}


def summarise(measured: list[Difference]) -> None:
    for precision in ("FP32", "16 bits", "FP8"):
        found = [each for each in measured if each.precision == precision]
        errors = torch.tensor([each.error for each in found] or [torch.nan])
        line = f"{precision}: {len(found)} tensors differ by {errors.median():.2g} (median) to {errors.max():.2g}"
        if far := [each.ratio for each in found if each.ratio is not None and each.error > CLOSE]:
            line += f"; the {len(far)} beyond {CLOSE} have {min(far):.2f}x to {max(far):.2f}x TE's error against FP32"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=144, help="of configurations")
    parser.add_argument("--jobs", type=int, default=5, help="processes for each library")
    parser.add_argument("--seconds", type=float, default=1800, help="until unfinished jobs are stopped")
    parser.add_argument("--record", type=Path, help="write fingerprints of TE's FP32 results, as JSON")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("Transformer Engine needs a GPU, and this machine has none.")
    verdicts: Counter[str] = Counter()
    measured, record = [], {}
    with tempfile.TemporaryDirectory() as name:
        sweep(Path(name), args.count, args.jobs, args.seconds)
        for seed in range(args.count):
            ours, theirs = (load(Path(name, side, f"{seed}.pt")) for side in ("ours", "theirs"))
            verdict, reasons, found = judge(ours, theirs)
            verdicts[verdict] += 1
            measured += found
            if reasons:
                print(f"{seed}: {verdict}: {ours.get('case')}", *reasons, sep="\n    ", flush=True)
            if args.record and "exact" in theirs:
                record[seed] = fingerprint(theirs["exact"])
    if args.record:
        args.record.write_text(json.dumps(record, separators=(",", ":")).replace("},", "},\n") + "\n")
    print(f"On one {torch.cuda.get_device_name()}:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    summarise(measured)
    sys.exit(not verdicts["match"] or bool(verdicts["differ"] or verdicts["distfp8 failed"]))


if __name__ == "__main__":
    main()
