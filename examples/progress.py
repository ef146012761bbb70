"""What a job prints and logs."""

import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import torch.distributed as dist
from tqdm import tqdm


def open_log(path: Path, data: list[Path]) -> TextIO:
    """Replaces an earlier log, but no other file."""
    if path.is_file():
        if any(map(path.samefile, data)):
            raise ValueError(f"--log {path} is the --data file. Give the log another name.")
        with path.open("rb") as existing:
            if existing.read(7) not in (b"", b'{"step"'):
                raise ValueError(f"--log {path} exists and is not a log. Remove it, or give another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w")


def tell(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def report(losses: Iterator[float], steps: int, tokens_per_step: int, log: TextIO | None) -> None:
    with tqdm(total=steps, unit="step", disable=dist.get_rank() > 0, mininterval=0.5) as bar:
        start, untimed = time.perf_counter(), 0
        for step, loss in enumerate(losses, 1):
            if not math.isfinite(loss):
                sys.exit(f"error: the loss is {loss} at step {step}.")
            if log:
                print(json.dumps({"step": step, "loss": loss}), file=log, flush=True)
            if step % 10 == 0 or step == steps:
                speed = (step - untimed) * tokens_per_step / (time.perf_counter() - start)
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
            if step == 10:  # the first steps load kernels and connect the ranks
                start, untimed = time.perf_counter(), step
            bar.update()
