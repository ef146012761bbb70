"""Times one rank's share of causal attention, forward plus backward, beside the whole sequence on one GPU.

Under torchrun it measures real GPUs. Under plain Python it emulates the ranks, one after another, on one GPU.
"""

import argparse
import os
import sys
from functools import partial

import timing
import torch
from emulation import AmongPeers, require_close
from torch import Tensor

import distfp8
import userbuffers
from distfp8.context_parallel.groups import runner
from distfp8.context_parallel.placement import place
from distfp8.context_parallel.schedule import Problem
from distfp8.ops.attention import CAUSAL, Partial, Softmax
from userbuffers.transports import Transport
from userbuffers.workspace import Workspace

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
MODES = ("p2p", "all_gather", "a2a")


def random_inputs(tokens: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    shapes = [(1, tokens, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def share(mode: str, transport: Transport | None, tokens: int, inputs: list[Tensor]) -> list[Tensor]:
    """The output and the gradients, as the layer's two operations compute them."""
    (q, k, v, grad), softmax = inputs, Softmax(CHANNELS**-0.5)
    placement = place((tokens,), 1 if transport is None else transport.size)
    team, ring = (transport, None) if mode == "a2a" else (None, transport)
    attention = runner(Problem(placement, placement, CAUSAL, False), team, ring, mode == "all_gather", q.device)
    out, lse = attention.forward(q, k, v, softmax)
    out, lse = out.to(q.dtype), lse.contiguous()
    return [out, *(each.to(q.dtype) for each in attention.backward(grad, q, k, v, Partial(out, lse), softmax))]


def peak_memory(mode: str, transport: Transport, tokens: int) -> list[str]:
    """With the inputs and the transport's buffers."""
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), list[Tensor]()
    inputs = random_inputs(tokens // transport.size)
    time = timing.wall_clock(lambda: results.extend(share(mode, transport, tokens, inputs)), 1)
    peak = torch.cuda.max_memory_allocated() - before + userbuffers.workspace_bytes()
    require_finite(results)
    return [str(tokens), str(transport.size), f"{time / 1e3:.2f}", f"{peak / 2**30:.2f}"]


def require_finite(results: list[Tensor]) -> None:
    if not all(each.isfinite().all() for each in results):
        sys.exit("A result is not finite.")


def emulate(args: argparse.Namespace) -> None:
    """The peers' tensors are noise, so only the tests and a real launch can compare results."""
    local = random_inputs(args.tokens // args.ranks)
    steps: dict[str, timing.Step] = {"one GPU": partial(share, "p2p", None, args.tokens, random_inputs(args.tokens))}
    cases: dict[tuple[float, str], list[str]] = {}
    for rate in args.links:
        link = AmongPeers(args.ranks, rate, noise_bytes=args.ranks * local[0].nbytes)
        for mode in args.modes:
            for rank in range(args.ranks) if mode == "p2p" else [0]:
                require_finite(share(mode, link.as_rank(rank), args.tokens, local))
                steps[name := f"{rate} {mode} {rank}"] = partial(share, mode, link.as_rank(rank), args.tokens, local)
                cases.setdefault((rate, mode), []).append(name)
    times = timing.median_times(steps, timing.wall_clock, calls=1, rounds=args.rounds)
    ideal, rows = times["one GPU"] / args.ranks, []
    for (rate, mode), names in cases.items():
        fastest, slowest = (pick(times[name] for name in names) for pick in (min, max))
        spread = f"{slowest / fastest - 1:.1%}" if len(names) > 1 else ""
        rows.append([f"{rate:g}", mode, f"{slowest:.1f}", f"{slowest / ideal:.3f}", spread])
    title = f"Emulated: {args.tokens} tokens on {args.ranks} ranks. One GPU takes {times['one GPU']:.0f} ms"
    timing.print_table(
        title, ["link, GB/s", "mode", "slowest rank, ms", "over its part of one GPU's", "spread of ranks"], rows
    )


def emulate_memory(args: argparse.Namespace) -> None:
    local, rows = args.tokens // args.ranks, []
    for size in (args.ranks // 2, args.ranks):
        link = AmongPeers(size, args.links[0], noise_bytes=size * local * HEADS * CHANNELS * 2)
        rows.append(peak_memory(args.modes[0], link.as_rank(0), size * local))
    timing.print_table(f"Emulated: rank 0 of {args.modes[0]}", ["tokens", "ranks", "seconds", "peak GiB"], rows)


def measure(args: argparse.Namespace, size: int) -> None:
    group = distfp8.init_distributed(cp=size).get_group("cp")
    chosen = Workspace.of(group).chosen(torch.device("cuda", torch.cuda.current_device()))
    tokens, where = args.tokens - args.tokens % size, "processes that share a GPU" if chosen.shares_gpu else "GPUs"
    title = f"Measured over {chosen.transport.name} on {size} {where}"
    if args.memory:
        header, rows = (
            ["tokens", "ranks", "seconds", "peak GiB"],
            [peak_memory(args.modes[0], chosen.transport, tokens)],
        )
    else:
        torch.manual_seed(0)
        whole, layout = random_inputs(tokens), distfp8.SequenceLayout(tokens, group)
        local, want = [layout.shard(each, 1) for each in whole], share("p2p", None, tokens, whole)
        steps: dict[str, timing.Step] = {"one GPU": partial(share, "p2p", None, tokens, whole)}
        for mode in args.modes:
            for got, exact in zip(share(mode, chosen.transport, tokens, local), want):
                require_close(mode, got, layout.shard(exact, 1), 0.015)
            steps[mode] = partial(share, mode, chosen.transport, tokens, local)
        times = timing.median_times(steps, timing.collective_clock, calls=1, rounds=args.rounds)
        header = ["mode", "ms", "over its part of one GPU's"]
        rows = [[mode, f"{times[mode]:.1f}", f"{size * times[mode] / times['one GPU']:.3f}"] for mode in args.modes]
    if group.rank() == 0:
        timing.print_table(title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072, help="of the whole sequence")
    parser.add_argument("--modes", choices=MODES, nargs="+", default=MODES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=8, help="of an emulated group")
    parser.add_argument("--links", type=float, nargs="+", default=[350, 50], help="GB/s of the emulated links")
    parser.add_argument("--memory", action="store_true", help="run the first mode once, and give its peak memory")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    if (size := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        measure(args, size)
    elif args.ranks < 2 or args.tokens % args.ranks:
        sys.exit(f"--ranks {args.ranks} must be at least 2, and divide --tokens {args.tokens}.")
    else:
        (emulate_memory if args.memory else emulate)(args)
    if os.environ.get("RANK", "0") == "0":
        print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
