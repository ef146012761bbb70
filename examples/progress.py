"""What a job prints and logs."""

import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import torch.distributed as dist
from tqdm import tqdm


def open_log(path: Path, data: list[Path], losses: Sequence[float] = ()) -> TextIO:
    """Replaces an earlier log, but no other file. The new one begins with `losses`."""
    if path.is_file():
        if any(map(path.samefile, data)):
            raise ValueError(f"--log {path} is the --data file. Give the log another name.")
        with path.open("rb") as existing:
            if existing.read(7) not in (b"", b'{"step"'):
                raise ValueError(f"--log {path} exists and is not a log. Remove it, or give another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    log = path.open("w")
    for step, loss in enumerate(losses, 1):
        record(log, step, loss)
    return log


def record(log: TextIO, step: int, loss: float) -> None:
    print(json.dumps({"step": step, "loss": loss}), file=log, flush=True)


def tell(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def report(losses: Iterator[float], steps: int, tokens_per_step: int, log: TextIO | None, done: int = 0) -> None:
    """`losses` are those of the steps after the first `done`."""
    with tqdm(total=steps, initial=done, unit="step", disable=dist.get_rank() > 0, mininterval=0.5) as bar:
        start, untimed = time.perf_counter(), done
        for step, loss in enumerate(losses, done + 1):
            if not math.isfinite(loss):
                sys.exit(f"error: the loss is {loss} at step {step}.")
            if log:
                record(log, step, loss)
            if step % 10 == 0 or step == steps:
                speed = (step - untimed) * tokens_per_step / (time.perf_counter() - start)
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            if step == done // 10 * 10 + 10:  # the first steps load kernels and connect the ranks
                start, untimed = time.perf_counter(), step
            bar.update()
