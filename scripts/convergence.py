"""Compares the loss of FP8 training with BF16's: `train` writes logs, and `plot` draws them."""

import argparse
import json
import os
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
COLORS = {"bf16": "k", "delayed": "C1", "current": "C0", "block": "C2", "current+attention": "C3"}
LINEARS, ATTENTION = ["bf16", "delayed", "current", "block"], ["bf16", "current", "current+attention"]
LAST_STEPS = 50
TOLERANCE = 0.01


def runs_of(recipes: list[str], seeds: int) -> list[tuple[str, int]]:
    return [(recipe, seed) for seed in range(seeds) for recipe in recipes]


def seeds_of(losses: dict[tuple[str, int], list[float]]) -> list[int]:
    return [seed for recipe, seed in losses if recipe == "bf16"]


def log_of(folder: Path, run: tuple[str, int]) -> Path:
    return folder / f"{run[0].replace('+', '-')}-seed{run[1]}.jsonl"


def train_one(args: argparse.Namespace, run: tuple[str, int]) -> bool:
    size, steps = ("tiny", 10) if args.smoke else ("100m-4k" if args.attention else "100m", args.steps)
    command = [sys.executable, str(ROOT / "examples" / "train.py"), "--size", size, "--steps", str(steps)]
    command += ["--recipe", run[0], "--seed", str(run[1]), "--data-seed", "0", "--log", str(log_of(args.logs, run))]
    command += ["--experts", str(args.experts)] * bool(args.experts)
    os.environ["DISTFP8_FORCE_FP8_ATTN"] = "1"  # these heads are too narrow for it to pay
    start = time.perf_counter()
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    ending = result.stdout[-3000:] if result.returncode else result.stdout.strip().splitlines()[-1]
    print(f"{run[0]}, seed {run[1]}, {time.perf_counter() - start:.0f} s: {ending}", flush=True)
    return result.returncode == 0


def read_losses(folder: Path, recipes: list[str], seeds: int) -> dict[tuple[str, int], list[float]]:
    """Of BF16, and of those other recipes that have been trained."""
    trained = [recipe for recipe in recipes if recipe == "bf16" or log_of(folder, (recipe, 0)).exists()]
    try:
        logs = {run: log_of(folder, run).read_text().splitlines() for run in runs_of(trained, seeds)}
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} does not exist. Run `convergence.py train` first.")
    if len({len(lines) for lines in logs.values()}) > 1 or not logs["bf16", 0]:
        sys.exit(f"The logs in {folder} are empty or differ in length. Run `convergence.py train` again.")
    return {run: [json.loads(line)["loss"] for line in lines] for run, lines in logs.items()}


def compare(losses: dict[tuple[str, int], list[float]]) -> bool:
    """Prints the final losses. True if FP8's means are within the tolerance of BF16's, or within its spread."""
    recipes, seeds = [recipe for recipe, seed in losses if seed == 0], seeds_of(losses)
    finals = {recipe: [statistics.mean(losses[recipe, seed][-LAST_STEPS:]) for seed in seeds] for recipe in recipes}
    baseline = statistics.mean(finals["bf16"])
    ratios = {recipe: statistics.mean(each) / baseline for recipe, each in finals.items()}
    errors = {recipe: statistics.stdev(each) / len(seeds) ** 0.5 / baseline for recipe, each in finals.items()}
    rows = [[each, *(f"{value:.4f}" for value in (*finals[each], ratios[each], errors[each]))] for each in recipes]
    steps = len(losses["bf16", 0])
    title = f"Mean loss of the last {min(LAST_STEPS, steps)} of {steps} steps"
    header = ["recipe", *(f"seed {seed}" for seed in seeds), "mean over BF16's", "standard error"]
    timing.print_table(title, header, rows)
    gap, spread = max(abs(ratio - 1) for ratio in ratios.values()), max(finals["bf16"]) / min(finals["bf16"]) - 1
    print(f"\nFP8 is within {gap:.2%} of BF16. BF16's seeds differ by {spread:.2%}.")
    return gap <= max(TOLERANCE, spread)


def plot(losses: dict[tuple[str, int], list[float]], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    window = max(1, len(losses["bf16", 0]) // 25)
    smooth = {run: torch.tensor(values).unfold(0, window, 1).mean(1).numpy() for run, values in losses.items()}
    steps, seeds = range(window, len(losses["bf16", 0]) + 1), seeds_of(losses)
    means = {recipe: sum(smooth[recipe, seed] for seed in seeds) / len(seeds) for recipe, _ in losses}
    for recipe in means:
        color = COLORS[recipe]
        curves.plot(steps, means[recipe], color=color, linewidth=1.2, label=recipe)
        gaps.plot(steps, 100 * (means[recipe] / means["bf16"] - 1), color=color, linewidth=1.6)
        for seed in seeds:
            gaps.plot(steps, 100 * (smooth[recipe, seed] / means["bf16"] - 1), color=color, linewidth=0.6, alpha=0.4)
    gaps.axhspan(-100 * TOLERANCE, 100 * TOLERANCE, color="tab:green", alpha=0.1, linewidth=0)
    curves.set(xlabel="step", ylabel="nats per byte", title=f"Training loss, mean of {window} steps")
    gaps.set(xlabel="step", ylabel="%", title="Difference from BF16's mean; thin lines are seeds")
    curves.legend(frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["train", "plot"])
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "convergence", help="the folder of the logs")
    parser.add_argument(
        "--attention", action="store_true", help="compare FP8 attention at 4,096 tokens; logs go to LOGS/attention"
    )
    parser.add_argument(
        "--recipes", nargs="+", choices=COLORS, help="train only these, and reuse any logs of the others"
    )
    parser.add_argument("--experts", type=int, help="train a mixture of so many; logs go to LOGS/experts")
    parser.add_argument("--steps", type=int, default=500)
    # One run's loss moves by about 0.5% even with the same seed, and by more at 4,096 tokens.
    parser.add_argument("--seeds", type=int, default=3, help="how many sets of initial weights each recipe trains")
    parser.add_argument("--concurrent", action="store_true", help="train all at once, on one card")
    parser.add_argument(
        "--smoke", action="store_true", help="10 steps of the tiny model, on the CPU if there is no GPU"
    )
    parser.add_argument("--picture", type=Path, help="default: docs/convergence.png, or convergence-attention.png")
    args = parser.parse_args()
    recipes, picture = (ATTENTION, "convergence-attention.png") if args.attention else (LINEARS, "convergence.png")
    args.logs = args.logs / "attention" if args.attention else args.logs
    if args.experts:
        args.logs, picture = args.logs / "experts", "convergence-experts.png"
    if not set(args.recipes or ()) <= set(recipes):
        parser.error(
            f"--recipes must be among {', '.join(recipes)} {'with' if args.attention else 'without'} --attention."
        )
    if args.seeds < 2:
        parser.error(f"--seeds is {args.seeds}, but BF16's spread needs at least 2.")
    if args.action == "plot":
        compare(losses := read_losses(args.logs, recipes, args.seeds))
        plot(losses, args.picture or ROOT / "docs" / picture)
        return
    if not (args.smoke or torch.cuda.is_available()):
        sys.exit("Training the 100M model needs a GPU. --smoke trains a tiny one on the CPU.")
    runs = runs_of([recipe for recipe in recipes if recipe in (args.recipes or recipes)], args.seeds)
    with ThreadPoolExecutor(len(runs) if args.concurrent else 1) as pool:
        finished = list(pool.map(partial(train_one, args), runs))
    print(timing.describe_machine("cuda" if torch.cuda.is_available() else "cpu"))
    missing = {run[0] for run in runs_of(recipes, args.seeds) if not log_of(args.logs, run).exists()}
    if all(finished) and missing:
        print(f"The comparison still needs --recipes {' '.join(sorted(missing))}.")
        if "bf16" in missing or missing == set(recipes) - {"bf16"}:
            return
    sys.exit(0 if all(finished) and compare(read_losses(args.logs, recipes, args.seeds)) else 1)


if __name__ == "__main__":
    main()
