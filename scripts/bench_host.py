"""Times what the host spends on layers, forward plus backward, and what that leaves of their speed in wall time.

With --beside, another built checkout runs the same cases, and the two take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama
import timing
import torch
from llama import NVLINK

RECIPES = {"current": "Float8CurrentScaling", "delayed": "DelayedScaling", "block": "Float8BlockScaling"}
STACK = 4  # layers that share one autocast and one call of backward; more would fill the driver's queue
CLOCKS = {"host": timing.host_clock, "wall": timing.wall_clock, "gpu": timing.gpu_clock}


class Bench:
    """One checkout's side, in a process of its own."""

    def __init__(self, device: str) -> None:
        import distfp8

        self.te, self.device = distfp8, device
        self.step: Any = None
        self.groups: dict[tuple[int, float], Any] = {}

    def _recipe(self, name: str) -> Any:
        return getattr(self.te.recipe, RECIPES[name])()

    def _warm(self, step: Callable[[], None]) -> None:
        self.step = step
        for _ in range(4):
            step()
            if self.device == "cuda":
                torch.cuda.synchronize()

    def layers(self, model: str, tokens: int, recipe: str, tp: int, link: float, depth: int = 1) -> None:
        from mirror import mirrored_group

        self.step = None
        if tp > 1 and (tp, link) not in self.groups:
            self.groups[tp, link] = mirrored_group(tp, link, self.device == "cuda")
        sizes = llama.MODELS[model], tokens, self._recipe(recipe), self.device
        self._warm(llama.Training(self.te, *sizes, depth, self.groups.get((tp, link))))

    def linears(self, tokens: int, n: int, k: int, recipe: str | None, depth: int) -> None:
        """Without a recipe they are nn.Linear."""
        kind = torch.nn.Linear if recipe is None else self.te.Linear
        model = torch.nn.Sequential(*(kind(k, n, bias=False) for _ in range(depth))).to(self.device, torch.bfloat16)
        x, grad = (torch.randn(tokens, size, device=self.device, dtype=torch.bfloat16) for size in (k, n))
        leaves, chosen = [x.requires_grad_(), *model.parameters()], recipe and self._recipe(recipe)

        def step() -> None:
            with self.te.autocast(recipe=chosen) if chosen else contextlib.nullcontext():
                y = model(x)
            y.backward(grad)
            for leaf in leaves:
                leaf.grad = None

        self._warm(step)

    def setting(self, name: str, value: str) -> None:
        os.environ[name] = value

    def time(self, clock: str, calls: int) -> float:
        self.step()
        took = CLOCKS[clock if self.device == "cuda" else "host"](self.step, calls) / calls
        if self.device == "cuda":
            torch.cuda.synchronize()
        return took

    def peak(self) -> float:
        """MiB that a step adds."""
        if self.device != "cuda":
            return 0.0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        self.step()
        return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**20

    def over_counts(self, counts: list[int]) -> float:
        """Wall time of a step."""
        turns = iter(counts)
        clock = CLOCKS["wall" if self.device == "cuda" else "host"]
        return clock(lambda: (self.step.take(next(turns)), self.step()), len(counts)) / len(counts)


def serve(checkout: Path, device: str, pipe: Any) -> None:
    sys.path.insert(0, str(checkout))
    bench = Bench(device)
    with contextlib.suppress(EOFError):
        while True:
            name, *arguments = pipe.recv()
            pipe.send(getattr(bench, name)(*arguments))


class Sides:
    """This checkout, and then the other one."""

    def __init__(self, checkouts: list[Path], device: str) -> None:
        context, self._pipes = multiprocessing.get_context("spawn"), []
        for checkout in checkouts:
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(checkout.resolve(), device, theirs), daemon=True).start()
            self._pipes.append(ours)

    def __call__(self, *request: Any, order: int = 1) -> list[Any]:
        answers = []
        for pipe in self._pipes[::order]:
            pipe.send(request)
            answers.append(pipe.recv())
        return answers[::order]

    def median(self, clock: str, calls: int, rounds: int) -> list[float]:
        """A card slows as it warms, so the sides take turns at going first."""
        turns = [self("time", clock, calls, order=(-1) ** turn) for turn in range(rounds)]
        return [statistics.median(times) for times in zip(*turns)]


def shown(values: list[float], digits: int = 2) -> str:
    """With another checkout, also its figure and the ratio."""
    ours, *theirs = values
    return f"{ours:.{digits}f}" + "".join(f" ({each:.{digits}f}, {ours / each if each else 1:.2f})" for each in theirs)


def layer_cases(smoke: bool) -> Iterator[tuple[str, str, int, float]]:
    for recipe in RECIPES:
        yield from [("tiny", recipe, 1, 0.0), ("tiny", recipe, 2, 0.0)] if smoke else [("8B", recipe, 1, 0.0)]
        yield from [] if smoke else [("8B", recipe, 8, NVLINK), ("8B", recipe, 8, 0.0)]
    yield from [] if smoke else [("70B", "current", 8, NVLINK), ("8B", "current", 2, NVLINK)]


def layer_table(sides: Sides, smoke: bool) -> None:
    tokens = 64 if smoke else 8192
    header = ["layer", "recipe", "link", "host, ms", "wall, ms", "GPU, ms", "peak, MiB", f"host, each of {STACK}"]
    timing.print_table(f"A Llama layer at {tokens} tokens; one rank of it under sequence parallelism", header, [])
    for model, recipe, tp, link in layer_cases(smoke):
        sides("setting", "DISTFP8_AUTOTUNE", "1" if link else "0")  # the fixed rule takes the copy engine
        sides("layers", model, tokens, recipe, tp, link)
        times = [shown(sides.median("host", 3, 15))]
        times += [shown(sides.median(clock, 4, 6)) if link or tp == 1 else "-" for clock in ("wall", "gpu")]
        how = "-" if tp == 1 else f"emulated, {link:g} GB/s" if link else "the copy engine's calls"
        row = [f"{model}, TP={tp}", recipe, how, *times, shown(sides("peak"), 0)]
        sides("layers", model, tokens, recipe, tp, link, STACK)
        timing.print_row([*row, shown([each / STACK for each in sides.median("host", 1, 7)])])


def linear_table(sides: Sides, smoke: bool) -> None:
    sizes = [
        (16, 4096, 4096),
        (256, 4096, 4096),
        (2048, 4096, 4096),
        (16, 1024, 1024),
        (512, 768, 3072),
        (16, 14336, 4096),
    ]
    cases = [("host", 32, (128, 256, 256))] + [("wall", 1, size) for size in ([(16, 32, 64)] if smoke else sizes)]
    header = ["tokens x N x K", "time", "nn.Linear in BF16, µs", *(f"{recipe}, over that" for recipe in RECIPES)]
    timing.print_table("Linear, with the autocast's entry", header, [])
    for clock, depth, size in cases:
        times: dict[str | None, list[list[float]]] = {recipe: [] for recipe in (None, *RECIPES)}
        for recipe in [*times] * (1 if smoke else 3):
            sides("linears", *size, recipe, depth)
            times[recipe].append(sides.median(clock, max(2, 20 // depth), 5))
        plain, *ours = ([statistics.median(side) for side in zip(*each)] for each in times.values())
        ratios = [shown([time / base for time, base in zip(each, plain)]) for each in ours]
        what = f"{clock}, in a stack of {depth}" if depth > 1 else clock
        timing.print_row([" x ".join(map(str, size)), what, f"{1e3 * plain[0] / depth:.0f}", *ratios])


def counts_table(sides: Sides, smoke: bool) -> None:
    cases = [("1B", 512, 1, 16), ("1B", 4096, 1, 16), ("8B", 2048, 8, 16), ("8B", 8192, 8, 16), ("8B", 8192, 1, 1)]
    header = ["layers", "tokens, at most", "new counts, ms", "the same again, ms", "ratio"]
    timing.print_table("Another token count at every step, wall time", header, [])
    sides("setting", "DISTFP8_AUTOTUNE", "0")
    for model, most, tp, depth in [("tiny", 512, 1, 2)] if smoke else cases:
        sides("layers", model, most, "current", tp, NVLINK * (tp > 1), depth)
        counts = random.Random(0).sample(range(most // 2, most, 8), 203 if depth == 1 else 15)
        sides("over_counts", counts[:3])
        new, seen = sides("over_counts", counts[3:]), sides("over_counts", counts[3:])
        ratios = [first / second for first, second in zip(new, seen)]
        timing.print_row([f"{depth} of {model}, TP={tp}", str(most), shown(new), shown(seen), shown(ratios)])


def main() -> None:
    tables = {"layers": layer_table, "linears": linear_table, "counts": counts_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="adds (its figure, ours over that)")
    parser.add_argument("--part", choices=tables, nargs="+", default=list(tables))
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.smoke:
        sys.exit("This benchmark needs a GPU. --smoke runs without one.")
    sides = Sides([Path(__file__).parents[1], *filter(None, [args.beside])], device)
    for part in args.part:
        tables[part](sides, args.smoke)
    print("", timing.describe_machine(device), sep="\n")


if __name__ == "__main__":
    main()
