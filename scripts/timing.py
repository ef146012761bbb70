"""What the benchmarks share: interleaved timing, and Markdown tables."""

import importlib.metadata
import itertools
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

Step = Callable[[], object]
Clock = Callable[[Step, int], float]  # the milliseconds that so many calls take


def in_turns(call: Callable[[Any], object], inputs: Iterable[Any]) -> Step:
    """Each call takes the next input, so that none is found in L2."""
    turns = itertools.cycle(inputs)
    return lambda: call(next(turns))


def busy_clock(step: Step, calls: int) -> float:
    """Starts behind the call that `median_times` has just made, so neither an idle GPU nor the host counts."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def wall_clock(step: Step, calls: int) -> float:
    """From an idle GPU to the end of the last call, so a slow host counts."""
    torch.cuda.synchronize()
    return busy_clock(step, calls)


def gpu_clock(step: Step, calls: int) -> float:
    """The calls queue up behind a sleeping kernel, so the GPU never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles_per_call in (5_000_000, 20_000_000, 80_000_000):
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles_per_call * calls)
        start.record()
        for _ in range(calls):
            step()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            break
    else:
        print("A step waits for the GPU, so its figure includes host time.", file=sys.stderr)
    return start.elapsed_time(end)


def collective_clock(step: Step, calls: int) -> float:
    """As `gpu_clock`, for steps that every rank must take equally often. Gives the slowest rank's time."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(5_000_000 * calls)
    step()  # lines the ranks up
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    slowest = torch.tensor(start.elapsed_time(end), device="cuda")
    torch.distributed.all_reduce(slowest, torch.distributed.ReduceOp.MAX)
    return slowest.item()


def host_clock(step: Step, calls: int) -> float:
    """How long the host takes to issue the calls."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return 1e3 * (time.perf_counter() - start)


def median_times(steps: dict[str, Step], clock: Clock, calls: int, rounds: int) -> dict[str, float]:
    """Milliseconds per call. A card slows as it warms, so the steps take turns, and so does the first place."""
    names = list(steps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for turn in range(len(names)):
            name = names[(first + turn) % len(names)]
            steps[name]()  # refills the allocator's cache after the step before
            times[name].append(clock(steps[name], calls) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def describe_machine(device: str) -> str:
    parts = [torch.cuda.get_device_name() if device == "cuda" else "CPU", f"Python {platform.python_version()}"]
    parts.append(f"torch {torch.__version__}")
    if device == "cuda":
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    for package in ("transformer_engine", "torchao"):
        parts += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return ", ".join(parts)


def print_row(row: list[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    """`print_row` continues it."""
    print("", title, "", sep="\n")
    print_row(header)
    print("|---" * len(header) + "|", flush=True)
    for row in rows:
        print_row(row)
