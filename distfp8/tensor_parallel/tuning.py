"""Timing overlap methods on the hardware at hand, and remembering the winner on disk."""

import contextlib
import hashlib
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from distfp8 import settings
from userbuffers.workspace import Workspace

_ROUNDS, _CALLS = 3, 4
_FORMAT = 3  # raised when a method's speed changes enough to outdate stored times

Times = dict[str, int]  # microseconds, by method


def measure(runs: dict[str, Callable[[], object]], workspace: Workspace, device: torch.device) -> Times:
    """The methods take turns, and each counts as slow as its slowest rank."""

    def together() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        workspace.agree("a timing of overlap methods")
        return time.perf_counter()

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            run()
            start = together()
            for _ in range(_CALLS):
                run()
            samples[name].append((together() - start) / _CALLS)
    return {
        name: workspace.agree(name, number=round(1e6 * statistics.median(times)) + 1) for name, times in samples.items()
    }


def _path(key: str) -> Path:
    folder = settings.CACHE_DIR() or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distfp8")
    return Path(os.path.expanduser(folder), f"overlap-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json")


def _load(key: str, names: list[str]) -> Times:
    """Empty if the file is missing or damaged."""
    try:
        stored = json.loads(_path(key).read_text())
        times = {name: stored["microseconds"][name] for name in names}
        return times if all(type(value) is int and 0 < value < 2**60 for value in times.values()) else {}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def _store(key: str, times: Times) -> None:
    path = _path(key)
    draft = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"key": key, "microseconds": times}, indent=1))
        with contextlib.suppress(OSError):
            path.rmdir()  # a file cannot replace a folder, and one that holds anything is not ours to remove
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        settings.notice(f"cannot keep timings in {path.parent} ({error.strerror}). Set DISTFP8_CACHE_DIR.")


def timed(
    problem: str, runs: dict[str, Callable[[], object]], workspace: Workspace, device: torch.device
) -> tuple[Times, bool]:
    """Collective: the same times on every rank, and whether they were stored ones. The first rank keeps them."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = f"{_FORMAT}; {hardware}; torch {torch.__version__}; ranks {workspace.ranks}; {problem}; {list(runs)}"
    stored = _load(key, list(runs)) if workspace.rank == 0 else {}
    times = {name: workspace.agree(f"the stored time of {name}", number=stored.get(name, 0)) for name in runs}
    if all(times.values()):
        return times, True
    times = measure(runs, workspace, device)
    if workspace.rank == 0:
        _store(key, times)
    return times, False
