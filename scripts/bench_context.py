"""Times one rank's share of causal attention, forward plus backward, beside the whole sequence on one GPU.

Under torchrun it measures real GPUs. Under plain Python it emulates the ranks, one after another, on one GPU.
With --fp8 both sides run FP8 attention, with its casts and the pooling of its ranges.
"""

import argparse
import os
import sys
from functools import partial
from typing import Any

import timing
import torch
from emulation import AmongPeers, relative_error, require_close
from torch import Tensor

import distfp8
import userbuffers
from distfp8.context_parallel.groups import runner
from distfp8.context_parallel.placement import place
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem
from distfp8.context_parallel.ulysses import Ulysses
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.quantized import Share, quantize_gradient, quantize_inputs
from distfp8.kernels.attention.task import CAUSAL, Quantized, Softmax
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.transports import Messages, Pending, Transport
from userbuffers.workspace import Workspace

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
MODES = ("p2p", "all_gather", "a2a")
SOFTMAX = Softmax(CHANNELS**-0.5)
SENT = "forward's bytes over BF16's"  # K and V; under a2a also Q, the output and its log-sum-exp


def random_inputs(tokens: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    shapes = [(1, tokens, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def runner_of(mode: str, transport: Transport | None, tokens: int, device: torch.device) -> Ring | Ulysses:
    placement = place((tokens,), 1 if transport is None else transport.size)
    a2a_group, ring = (transport, None) if mode == "a2a" else (None, transport)
    return runner(Problem(placement, placement, CAUSAL, False), a2a_group, ring, mode == "all_gather")


def pooling(transport: Transport | None) -> Share:
    return (lambda ranges: None) if transport is None else transport.maximum_


def operands(inputs: list[Tensor], transport: Transport | None, fp8: bool) -> tuple[Tensor, Tensor, Tensor, Softmax]:
    """The forward's arguments."""
    q, k, v, _ = inputs
    if not fp8:
        return q, k, v, SOFTMAX
    q8, k8, v8, scales = quantize_inputs(q, k, v, (None, None), pooling(transport), SOFTMAX)
    return q8, k8, v8, SOFTMAX._replace(quantized=Quantized(scales, q.dtype))


def share(mode: str, transport: Transport | None, tokens: int, inputs: list[Tensor], fp8: bool) -> list[Tensor]:
    """The output and the gradients, as the layer's two operations compute them."""
    grad, dtype = inputs[3], inputs[3].dtype
    attention, (q, k, v, softmax) = runner_of(mode, transport, tokens, grad.device), operands(inputs, transport, fp8)
    out, lse = attention.forward(q, k, v, softmax)
    out, lse = out.to(dtype), lse.contiguous()
    if softmax.quantized is not None:
        grad, scales = quantize_gradient(grad, softmax.quantized.scales, KV_HEADS, None, pooling(transport), SOFTMAX)
        softmax = SOFTMAX._replace(quantized=Quantized(scales, dtype))
    return [out, *(each.to(dtype) for each in attention.backward(grad, q, k, v, Partial(out, lse), softmax))]


class Counting:
    """A transport that adds up the bytes that its exchanges send."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.sent = transport, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def exchange(self, sends: Messages, receives: Messages, *, batched: bool = True) -> Pending[None]:
        self.sent += sum(tensor.nbytes for _, tensor in sends)
        return self._transport.exchange(sends, receives, batched=batched)


def sent_over_bf16(mode: str, transport: Transport, tokens: int, inputs: list[Tensor]) -> str:
    """What this rank sends in an FP8 forward, without the small table of ranges that it pools."""
    wide, narrow = Counting(transport), Counting(transport)
    for counting, fp8 in ((wide, False), (narrow, True)):
        runner_of(mode, counting, tokens, inputs[0].device).forward(*operands(inputs, transport, fp8))
    return f"{narrow.sent / wide.sent:.3f}"


def peak_memory(mode: str, transport: Transport, tokens: int, fp8: bool) -> list[str]:
    """With the inputs and the transport's buffers."""
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), list[Tensor]()
    inputs = random_inputs(tokens // transport.size)
    time = timing.wall_clock(lambda: results.extend(share(mode, transport, tokens, inputs, fp8)), 1)
    peak = torch.cuda.max_memory_allocated() - before + userbuffers.workspace_bytes()
    require_finite(results)
    return [str(tokens), str(transport.size), f"{time / 1e3:.2f}", f"{peak / 2**30:.2f}"]


def require_finite(results: list[Tensor]) -> None:
    if not all(each.isfinite().all() for each in results):
        sys.exit("A result is not finite.")


def error_limits(
    tokens: int, whole: list[Tensor], layout: distfp8.SequenceLayout, fp8: bool
) -> list[tuple[Tensor, float]]:
    """This rank's part of one GPU's BF16 results, each with how far from it a split one may be."""
    want = [layout.shard(each, 1) for each in share("p2p", None, tokens, whole, fp8=False)]
    if not fp8:
        return [(exact, 0.015) for exact in want]
    # Two right FP8 answers differ by about their own error, so it is their errors that are compared.
    alone = share("p2p", None, tokens, whole, fp8=True)
    return [(exact, 1.15 * relative_error(layout.shard(each, 1), exact)) for each, exact in zip(alone, want)]


def precision(args: argparse.Namespace) -> str:
    return "FP8" if args.fp8 else "BF16"


def emulate(args: argparse.Namespace) -> None:
    """The peers' tensors are noise, so only the tests and a real launch can compare results."""
    local, whole = random_inputs(args.tokens // args.ranks), random_inputs(args.tokens)
    steps: dict[str, timing.Step] = {"one GPU": partial(share, "p2p", None, args.tokens, whole, args.fp8)}
    cases: dict[tuple[float, str], list[str]] = {}
    sent: dict[str, list[str]] = {}
    for rate in args.links:
        link = AmongPeers(args.ranks, rate, noise_bytes=args.ranks * local[0].nbytes)
        for mode in args.modes:
            sent[mode] = [sent_over_bf16(mode, link.as_rank(0), args.tokens, local)] if args.fp8 else []
            for rank in range(args.ranks) if mode == "p2p" else [0]:
                step = partial(share, mode, link.as_rank(rank), args.tokens, local, args.fp8)
                require_finite(step())
                steps[name := f"{rate} {mode} {rank}"] = step
                cases.setdefault((rate, mode), []).append(name)
    times = timing.median_times(steps, timing.wall_clock, calls=1, rounds=args.rounds)
    ideal, rows = times["one GPU"] / args.ranks, []
    for (rate, mode), names in cases.items():
        fastest, slowest = (pick(times[name] for name in names) for pick in (min, max))
        spread = f"{slowest / fastest - 1:.1%}" if len(names) > 1 else ""
        rows.append([f"{rate:g}", mode, f"{slowest:.1f}", f"{slowest / ideal:.3f}", spread, *sent[mode]])
    case = f"{args.tokens} tokens on {args.ranks} ranks in {precision(args)}"
    header = ["link, GB/s", "mode", "slowest rank, ms", "over its part of one GPU's", "spread of ranks"]
    timing.print_table(f"Emulated: {case}. One GPU takes {times['one GPU']:.0f} ms", header + [SENT] * args.fp8, rows)


def emulate_memory(args: argparse.Namespace) -> None:
    local, rows = args.tokens // args.ranks, []
    for size in (args.ranks // 2, args.ranks):
        link = AmongPeers(size, args.links[0], noise_bytes=size * local * HEADS * CHANNELS * 2)
        rows.append(peak_memory(args.modes[0], link.as_rank(0), size * local, args.fp8))
    title = f"Emulated: rank 0 of {args.modes[0]} in {precision(args)}"
    timing.print_table(title, ["tokens", "ranks", "seconds", "peak GiB"], rows)


def measure(args: argparse.Namespace, size: int) -> None:
    group = distfp8.init_distributed(cp=size).get_group("cp")
    chosen = Workspace.of(group).chosen(torch.device("cuda", torch.cuda.current_device()))
    tokens, where = args.tokens - args.tokens % size, "processes that share a GPU" if chosen.shares_gpu else "GPUs"
    title = f"Measured over {chosen.transport.name} on {size} {where}, in {precision(args)}"
    if args.memory:
        header, rows = (
            ["tokens", "ranks", "seconds", "peak GiB"],
            [peak_memory(args.modes[0], chosen.transport, tokens, args.fp8)],
        )
    else:
        torch.manual_seed(0)
        whole, layout = random_inputs(tokens), distfp8.SequenceLayout(tokens, group)
        local, want = [layout.shard(each, 1) for each in whole], error_limits(tokens, whole, layout, args.fp8)
        steps: dict[str, timing.Step] = {"one GPU": partial(share, "p2p", None, tokens, whole, args.fp8)}
        for mode in args.modes:
            steps[mode] = step = partial(share, mode, chosen.transport, tokens, local, args.fp8)
            for got, (exact, limit) in zip(step(), want):
                require_close(mode, got, exact, limit)
        times = timing.median_times(steps, timing.collective_clock, calls=1, rounds=args.rounds)
        header = ["mode", "ms", "over its part of one GPU's"]
        rows = [[mode, f"{times[mode]:.1f}", f"{size * times[mode] / times['one GPU']:.3f}"] for mode in args.modes]
        if args.fp8:
            header.append(SENT)
            rows = [
                [*row, sent_over_bf16(mode, chosen.transport, tokens, local)] for row, mode in zip(rows, args.modes)
            ]
    if group.rank() == 0:
        timing.print_table(title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072, help="of the whole sequence")
    parser.add_argument("--modes", choices=MODES, nargs="+", default=MODES)
    parser.add_argument("--fp8", action="store_true", help="FP8 attention, casts included, in place of BF16")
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
    elif args.fp8 and args.ranks > MAX_RANKS:
        sys.exit(f"--ranks {args.ranks} is more than the {MAX_RANKS} over which --fp8 can pool its ranges.")
    else:
        (emulate_memory if args.memory else emulate)(args)
    if os.environ.get("RANK", "0") == "0":
        print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
