"""Times what a new batch of packed documents costs one context-parallel rank's host. It starts no other rank.

That is its SequenceLayout, one shard, the plan of the mode, and the tables that the plan's calls send to the device.
Without a GPU the tables go to the meta device, where the host does the same work but for the copies.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator

import timing
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import distfp8
from distfp8.context_parallel.placement import pool
from distfp8.context_parallel.schedule import Problem, Schedule, schedule
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.segments import Segments
from distfp8.kernels.attention.task import Window

A2A_SIZE = 4  # of a2a+p2p
MODES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def plan(layout: distfp8.SequenceLayout, mode: str, window: Window) -> tuple[Schedule, list[Rows]]:
    placement, rank, traded = layout._placement, layout._rank, list[Rows]()
    if a2a_size := {"a2a": layout._size, "a2a+p2p": A2A_SIZE}.get(mode):
        (placement, _, traded), rank = pool(placement, rank, a2a_size), rank // a2a_size
    return schedule(Problem(placement, placement, window, False), rank, mode == "all_gather"), traded


def send_tables(planned: Schedule, traded: list[Rows], device: torch.device) -> None:
    assert isinstance(planned.own, Segments)
    calls = [call for segments in (planned.own, *(step.segments for step in planned.steps)) for call in segments.calls]
    moved = [rows for step in planned.steps for _, rows in (*step.sends, *step.receives)]
    for rows in (*traded, *moved, *(rows for call in calls for rows in call[:2])):
        if rows._index is not None:
            rows._index[0].on(device)
    for call in calls:
        if call.bounds is not None:
            call.bounds.offsets.table(1).on(device)


def milliseconds(args: argparse.Namespace, mode: str, window: Window, device: torch.device) -> Iterator[float]:
    for _ in range(args.batches):
        lengths = [random.randint(1, 2 * args.tokens) for _ in range(args.documents)]
        ids = torch.zeros(sum(lengths), dtype=torch.int64)
        start = time.thread_time()
        layout = distfp8.SequenceLayout(lengths, dist.group.WORLD, order=args.order)
        assert len(layout.shard(ids)) == layout.local_length and layout._placement.summary
        send_tables(*plan(layout, mode, window), device)
        yield 1000 * (time.thread_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=1000, help="of a document, on average")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], help=f"multiples of {A2A_SIZE}")
    parser.add_argument("--order", choices=["balanced", "contiguous"], default="balanced")
    parser.add_argument("--batches", type=int, default=9)
    args, rows = parser.parse_args(), []
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
    masks = {"causal": Window(-1, 0), "none": Window(-1, -1), "causal, window of 128": Window(127, 0)}
    random.seed(0)
    torch.set_num_threads(1)
    for ranks in args.ranks:
        dist.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
        for name, window in masks.items():
            times = [statistics.median(milliseconds(args, mode, window, device)) for mode in MODES]
            rows.append([str(ranks), name, *(f"{each:.1f}" for each in times)])
        dist.destroy_process_group()
    title = f"Host ms to plan {args.documents} documents of about {args.tokens} tokens, with tables on {device.type}"
    timing.print_table(title, ["ranks", "mask", *MODES], rows)


if __name__ == "__main__":
    main()
