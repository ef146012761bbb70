"""Times a GEMM with its collective: without overlap, chunked over cuBLASLt, and atomic.

Under torchrun it measures real GPUs. Under plain Python it emulates one rank of eight on one GPU.
"""

import argparse
import os
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timing
import torch
from bench_linear import LLAMA_70B_ON_ONE_OF_8_RANKS
from emulation import random_operand, require_close
from mirror import mirrored_rank
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import distfp8
from distfp8.kernels.gemm import Product, has_kernel
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.tensor_parallel.methods import ATOMIC, NONE, RING, OverlapMethod
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter
from userbuffers.transports import BESIDE, Transport, ranks_after
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.workspace import Workspace

METHODS = {"no overlap": NONE, "chunked": RING, "atomic": ATOMIC}


class Case(NamedTuple):
    gathers: bool  # FP8 rows; otherwise it scatters BF16 partial sums
    a: QuantizedMatrix  # every rank's rows
    product: Product
    transport: Transport

    @property
    def title(self) -> str:
        return f"{'gather' if self.gathers else 'scatter'} {' x '.join(map(str, self.product.b.data.shape))}"

    def run(self, method: str) -> Tensor:
        if self.gathers:
            shard = QuantizedMatrix(self.a.data[: len(self.a.data) // self.transport.size], self.a.scale_inv)
            return gather_then_multiply(shard, self.product, self.transport, OverlapMethod(method))
        return multiply_then_scatter(self.a, self.product, self.transport, OverlapMethod(method)).wait()

    def message(self) -> Tensor:
        rows = len(self.a.data) // self.transport.size
        return (
            self.a.data[:rows]
            if self.gathers
            else self.product.of(QuantizedMatrix(self.a.data[:rows], self.a.scale_inv))
        )

    def link_alone(self, message: Tensor) -> None:
        round, peers = self.transport.open(message.shape, message.dtype, BESIDE), ranks_after(self.transport)
        round.deliver([(peer, message) for peer in peers])
        round.wait(peers)
        round.close()


def cases(transport: Transport, tokens: int) -> list[Case]:
    """QKV and FC1 gather; the attention output and FC2 scatter."""
    return [
        Case(
            i % 2 == 0, random_operand(tokens, k), Product(random_operand(n, k), None, torch.bfloat16, True), transport
        )
        for i, (n, k) in enumerate(LLAMA_70B_ON_ONE_OF_8_RANKS)
    ]


def measure(case: Case, clock: timing.Clock, rounds: int) -> dict[str, float]:
    """In microseconds."""
    methods = dict(METHODS)
    if not (isinstance(case.transport, PeerTransport) and has_kernel(case.a.data)):
        del methods["atomic"]
    for name, method in methods.items():
        require_close(f"{case.title}, {name}", case.run(method), case.run(NONE), 5e-3)
    steps: dict[str, timing.Step] = {name: partial(case.run, method) for name, method in methods.items()}
    steps["GEMM alone"] = partial(case.product.of, case.a)
    steps["link alone"] = partial(case.link_alone, case.message())
    return {name: 1e3 * time for name, time in timing.median_times(steps, clock, calls=6, rounds=rounds).items()}


def report(title: str, results: dict[str, dict[str, float]], gigabytes_per_second: float, sent: dict[str, int]) -> None:
    """An emulated link counts with its nominal time, which is less than it measures."""
    names, rows = list(next(iter(results.values()))), []
    for case, times in results.items():
        link = sent[case] / gigabytes_per_second / 1e3 if gigabytes_per_second else times["link alone"]
        ratio = times.get("atomic", torch.nan) / max(times["GEMM alone"], link)
        rows.append([case, *(f"{times[name]:.0f}" for name in names), f"{link:.0f}", f"{ratio:.2f}"])
    means = [statistics.geometric_mean(times[name] for times in results.values()) for name in names]
    rows.append(["geometric mean", *(f"{mean:.0f}" for mean in means), "", ""])
    timing.print_table(f"{title}; in µs", ["N x K", *names, "link", "atomic / max(GEMM, link)"], rows)


def draw_timeline(shown: list[Case], title: str, picture: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colors = {"GEMM": "tab:blue", "link": "tab:orange", "sum": "tab:green"}
    figure = Figure(figsize=(10, 1.9 * len(shown) + 0.6), layout="constrained")
    for axes, case in zip(figure.subplots(len(shown), sharex=True), shown):
        for row, method in enumerate(METHODS.values()):
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                torch.cuda._sleep(20_000_000)
                case.run(method)
                torch.cuda.synchronize()
            sleep, *kernels = sorted(
                (e for e in trace.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.start
            )
            for kernel in kernels:
                marks = {"gemm": "GEMM", "nvjet": "GEMM", "push_kernel": "link", "sum_rows": "sum"}
                if kind := next((kind for mark, kind in marks.items() if mark in kernel.name), None):
                    start, lane = (
                        kernel.time_range.start - sleep.time_range.end,
                        row + 0.27 * (list(colors).index(kind) - 1),
                    )
                    axes.barh(
                        lane,
                        kernel.time_range.elapsed_us(),
                        0.25,
                        start,
                        color=colors[kind],
                        edgecolor="white",
                        alpha=0.8,
                    )
        axes.set(yticks=range(len(METHODS)), yticklabels=METHODS, ylim=(len(METHODS) - 0.5, -0.5), title=case.title)
    axes.set_xlabel(f"µs. {title}")
    figure.legend(handles=[Patch(color=color, label=kind) for kind, color in colors.items()], loc="outside right upper")
    figure.savefig(picture, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--links", type=float, nargs="+", default=[350, 175, 50], help="GB/s of the emulated links")
    parser.add_argument("--timeline", type=Path, help="draw the first link's kernels in this picture")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    links: dict[str, tuple[Transport, float]] = {}
    if (size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        group = distfp8.init_distributed(tp=size).get_group("tp")
        chosen = Workspace.of(group).chosen(torch.device("cuda", torch.cuda.current_device()))
        where = "processes that share a GPU, so these times mean nothing" if chosen.shares_gpu else "GPUs"
        links[f"Measured over {chosen.transport.name} on {size} {where}"] = chosen.transport, 0
    else:
        for rate in args.links:
            links[f"Emulated: one rank of 8, link of {rate:g} GB/s"] = mirrored_rank(8, rate), rate
    speaks = os.environ.get("RANK", "0") == "0"
    for title, (transport, rate) in links.items():
        problems = cases(transport, args.tokens - args.tokens % transport.size)
        clock = timing.gpu_clock if rate else timing.collective_clock
        results = {case.title: measure(case, clock, args.rounds) for case in problems}
        if speaks:
            report(title, results, rate, {c.title: (transport.size - 1) * c.message().nbytes for c in problems})
        if args.timeline and rate and rate == args.links[0]:
            draw_timeline(problems[2:], title, args.timeline)
    if speaks:
        print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
