"""Compares the loss of FP8 training with BF16's: `train` writes logs, and `plot` draws them."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import timing
import torch

ROOT = Path(__file__).resolve().parents[1]
# The first is the baseline. The second shows how far BF16 moves with other initial weights, on the same batches.
RUNS = [("bf16", 0), ("bf16", 1), ("delayed", 0), ("current", 0)]
LAST_STEPS = 50
TOLERANCE = 0.01


def log_of(folder: Path, run: tuple[str, int]) -> Path:
    return folder / f"{run[0]}-seed{run[1]}.jsonl"


def train_one(args: argparse.Namespace, run: tuple[str, int]) -> bool:
    size, steps = ("tiny", 10) if args.smoke else ("100m", args.steps)
    command = [sys.executable, str(ROOT / "examples" / "train.py"), "--size", size, "--steps", str(steps)]
    command += ["--recipe", run[0], "--seed", str(run[1]), "--data-seed", "0", "--log", str(log_of(args.logs, run))]
    start = time.perf_counter()
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    ending = result.stdout[-3000:] if result.returncode else result.stdout.strip().splitlines()[-1]
    print(f"{run[0]}, seed {run[1]}, {time.perf_counter() - start:.0f} s: {ending}", flush=True)
    return result.returncode == 0


def read_losses(folder: Path) -> dict[tuple[str, int], list[float]]:
    try:
        logs = {run: log_of(folder, run).read_text().splitlines() for run in RUNS}
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} does not exist. Run `convergence.py train` first.")
    if len({len(lines) for lines in logs.values()}) > 1 or not logs[RUNS[0]]:
        sys.exit(f"The logs in {folder} are empty or differ in length. Run `convergence.py train` again.")
    return {run: [json.loads(line)["loss"] for line in lines] for run, lines in logs.items()}


def compare(losses: dict[tuple[str, int], list[float]]) -> bool:
    """Prints the final losses. True if FP8's are within the tolerance of BF16's, or within its spread."""
    finals = [statistics.mean(losses[run][-LAST_STEPS:]) for run in RUNS]
    ratios = [final / finals[0] for final in finals]
    rows = [[run[0], str(run[1]), f"{final:.4f}", f"{ratio:.4f}"] for run, final, ratio in zip(RUNS, finals, ratios)]
    steps = len(losses[RUNS[0]])
    title = f"Mean loss of the last {min(LAST_STEPS, steps)} of {steps} steps"
    timing.print_table(title, ["recipe", "seed", "loss", "ratio to BF16, seed 0"], rows)
    gap, spread = max(abs(ratio - 1) for ratio in ratios[2:]), abs(ratios[1] - 1)
    print(f"\nFP8 is within {gap:.2%} of BF16. BF16's two seeds differ by {spread:.2%}.")
    return gap <= max(TOLERANCE, spread)


def plot(losses: dict[tuple[str, int], list[float]], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    window = max(1, len(losses[RUNS[0]]) // 25)
    smooth = {run: torch.tensor(values).unfold(0, window, 1).mean(1).numpy() for run, values in losses.items()}
    steps = range(window, len(losses[RUNS[0]]) + 1)
    for run, color in zip(RUNS, ("black", "darkgray", "tab:orange", "tab:blue")):
        curves.plot(steps, smooth[run], color=color, linewidth=1.2, label=f"{run[0]}, seed {run[1]}")
        gaps.plot(steps, 100 * (smooth[run] / smooth[RUNS[0]] - 1), color=color, linewidth=1.2)
    gaps.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="tab:green", alpha=0.1, linewidth=0)
    curves.set(xlabel="step", ylabel="nats per byte", title=f"Training loss, mean of {window} steps")
    gaps.set(xlabel="step", ylabel="%", title="Difference from bf16, seed 0")
    curves.legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "plot"])
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "convergence", help="the folder of the logs")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--concurrent", action="store_true", help="train all four at once, on one card")
    parser.add_argument(
        "--smoke", action="store_true", help="10 steps of the tiny model, on the CPU if there is no GPU"
    )
    parser.add_argument("--picture", type=Path, default=ROOT / "docs" / "convergence.png")
    args = parser.parse_args()
    if args.action == "plot":
        compare(losses := read_losses(args.logs))
        plot(losses, args.picture)
        return
    if not (args.smoke or torch.cuda.is_available()):
        sys.exit("Training the 100M model needs a GPU. --smoke trains a tiny one on the CPU.")
    with ThreadPoolExecutor(len(RUNS) if args.concurrent else 1) as pool:
        finished = list(pool.map(partial(train_one, args), RUNS))
    print(timing.describe_machine("cuda" if torch.cuda.is_available() else "cpu"))
    sys.exit(0 if all(finished) and compare(read_losses(args.logs)) else 1)


if __name__ == "__main__":
    main()
