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
from userbuffers import plan
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.workspace import Workspace

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
MODES = ("p2p", "all_gather", "a2a")
FP8 = distfp8.recipe.Float8CurrentScaling(fp8_dpa=True)
SENT = "forward's bytes over BF16's"  # K and V; under a2a also Q, the output and its log-sum-exp


def random_inputs(tokens: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    shapes = [(1, tokens, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def attention_over(group: Any, mode: str = "p2p") -> distfp8.DotProductAttention:
    split = {} if group is None else {"cp_group": group, "cp_comm_type": mode}
    return distfp8.DotProductAttention(HEADS, CHANNELS, num_gqa_groups=KV_HEADS, qkv_format="bshd", **split)


def share(attention: distfp8.DotProductAttention, inputs: list[Tensor], fp8: bool) -> list[Tensor]:
    """The output and the gradients."""
    leaves = [each.detach().requires_grad_() for each in inputs[:3]]
    with distfp8.autocast(fp8, recipe=FP8):
        out = attention(*leaves).view_as(inputs[3])
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]


def sent_over_bf16(group: Any, mode: str, inputs: list[Tensor]) -> str:
    """What this rank sends in an FP8 forward, without the small table of ranges that it pools."""
    transport: Any = Workspace.of(group).transport(inputs[0].device)
    attention, exchange, sent = attention_over(group, mode), transport.exchange, [0, 0]

    def counting(fp8: bool, sends: list[tuple[int, Tensor]], *rest: Any) -> Any:
        sent[fp8] += sum(tensor.nbytes for _, tensor in sends)
        return exchange(sends, *rest)

    for fp8 in (False, True):
        share(attention, inputs, fp8)  # a pass that grows the workspace runs its Python twice
        plan.forget_all()
        transport.exchange = partial(counting, fp8)
        with distfp8.autocast(fp8, recipe=FP8):
            attention(*inputs[:3])
        del transport.exchange
    return f"{sent[True] / sent[False]:.3f}"


def peak_memory(group: Any, mode: str, tokens: int, fp8: bool) -> list[str]:
    """With the inputs and the transport's buffers."""
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), list[Tensor]()
    inputs = random_inputs(tokens // group.size())
    time = timing.wall_clock(lambda: results.extend(share(attention_over(group, mode), inputs, fp8)), 1)
    peak = torch.cuda.max_memory_allocated() - before + userbuffers.workspace_bytes()
    require_finite(results)
    return [str(tokens), str(group.size()), f"{time / 1e3:.2f}", f"{peak / 2**30:.2f}"]


def require_finite(results: list[Tensor]) -> None:
    if not all(each.isfinite().all() for each in results):
        sys.exit("A result is not finite.")


def error_limits(whole: list[Tensor], layout: distfp8.SequenceLayout, fp8: bool) -> list[tuple[Tensor, float]]:
    """This rank's part of one GPU's BF16 results, each with how far from it a split one may be."""
    want = [layout.shard(each, 1) for each in share(attention_over(None), whole, fp8=False)]
    if not fp8:
        return [(exact, 0.015) for exact in want]
    # Two right FP8 answers differ by about their own error, so it is their errors that are compared.
    alone = share(attention_over(None), whole, fp8=True)
    return [(exact, 1.15 * relative_error(layout.shard(each, 1), exact)) for each, exact in zip(alone, want)]


def precision(args: argparse.Namespace) -> str:
    return "FP8" if args.fp8 else "BF16"


def emulate(args: argparse.Namespace) -> None:
    """The peers' tensors are noise, so only the tests and a real launch can compare results."""
    local, whole = random_inputs(args.tokens // args.ranks), random_inputs(args.tokens)
    steps: dict[str, timing.Step] = {"one GPU": partial(share, attention_over(None), whole, args.fp8)}
    cases: dict[tuple[float, str], list[str]] = {}
    sent: dict[str, list[str]] = {}
    for rate in args.links:
        link = AmongPeers(args.ranks, rate, noise_bytes=args.ranks * local[0].nbytes)
        for mode in args.modes:
            sent[mode] = [sent_over_bf16(link.as_rank(0), mode, local)] if args.fp8 else []
            for rank in range(args.ranks) if mode == "p2p" else [0]:
                step = partial(share, attention_over(link.as_rank(rank), mode), local, args.fp8)
                require_finite(step())
                steps[name := f"{rate} {mode} {rank}"] = step
                cases.setdefault((rate, mode), []).append(name)
    timing.median_times(
        steps, timing.host_clock, calls=1, rounds=1
    )  # each lane has its final size, and each pass its plan
    times = timing.median_times(steps, timing.wall_clock, calls=max(1, 131072 // args.tokens), rounds=args.rounds)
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
        rows.append(peak_memory(link.as_rank(0), args.modes[0], size * local, args.fp8))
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
            [peak_memory(group, args.modes[0], tokens, args.fp8)],
        )
    else:
        torch.manual_seed(0)
        whole, layout = random_inputs(tokens), distfp8.SequenceLayout(tokens, group)
        local, want = [layout.shard(each, 1) for each in whole], error_limits(whole, layout, args.fp8)
        steps: dict[str, timing.Step] = {"one GPU": partial(share, attention_over(None), whole, args.fp8)}
        for mode in args.modes:
            steps[mode] = step = partial(share, attention_over(group, mode), local, args.fp8)
            for got, (exact, limit) in zip(step(), want):
                require_close(mode, got, exact, limit)
        times = timing.median_times(steps, timing.collective_clock, calls=1, rounds=args.rounds)
        header = ["mode", "ms", "over its part of one GPU's"]
        rows = [[mode, f"{times[mode]:.1f}", f"{size * times[mode] / times['one GPU']:.3f}"] for mode in args.modes]
        if args.fp8:
            header.append(SENT)
            rows = [[*row, sent_over_bf16(group, mode, local)] for row, mode in zip(rows, args.modes)]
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
    elif args.ranks > MAX_RANKS:
        sys.exit(f"--ranks {args.ranks} is more than the {MAX_RANKS} that can be emulated.")
    else:
        (emulate_memory if args.memory else emulate)(args)
    if os.environ.get("RANK", "0") == "0":
        print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
