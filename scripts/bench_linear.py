"""Times Linear, forward plus backward, beside BF16, Transformer Engine and torchao."""

from statistics import geometric_mean
from types import ModuleType

import timing
import torch
from contenders import BASELINE, CONTENDERS, RECIPES, Field, Problem, argument_parser
from torch import nn

TOKENS = 8192
# (N, K) of the four linears in a layer.
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_70B_ON_ONE_OF_8_RANKS = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]


def linears(field: Field, tokens: int, n: int, k: int, depth: int = 1) -> Problem:
    def build(te: ModuleType) -> nn.Module:
        options = {"bias": False, "params_dtype": torch.bfloat16, "device": field.device}
        return nn.Sequential(*(te.Linear(k, n, **options) for _ in range(depth)))

    plain = nn.Sequential(*(field.linear(k, n) for _ in range(depth)))
    # One GEMM with an E5M2 gradient is off by about 0.06, and the errors of a stack add in quadrature.
    return Problem(plain, build, field.random(tokens, k), field.random(tokens, n), limit=0.09 * depth**0.5)


def gpu_time(field: Field, tokens: int, shapes: list[tuple[int, int]]) -> None:
    names, by_shape = [contender.name for contender in field.contenders], {}
    timing.print_table(f"Linear at {tokens} tokens, forward plus backward: GPU time in ms", ["N x K", *names], [])
    for n, k in shapes:
        runs = field.prepare(linears(field, tokens, n, k), shape := f"{n} x {k}")
        times = by_shape[shape] = field.time(runs, timing.gpu_clock, calls=8)
        timing.print_row([shape, *(f"{times[name]:.3f}" if name in times else "failed" for name in names)])
    rows = []
    for recipe in RECIPES:
        ours, theirs = f"distfp8 {recipe}", f"TE {recipe}"
        if all(ours in times and theirs in times for times in by_shape.values()):
            gains = {shape: times[theirs] / times[ours] for shape, times in by_shape.items()}
            worst = min(gains, key=gains.__getitem__)
            rows.append([recipe, f"{geometric_mean(gains.values()):.3f}", f"{gains[worst]:.3f} at {worst}"])
    if rows:
        timing.print_table("distfp8's speed over TE's", ["recipe", "geometric mean", "worst shape"], rows)


def host_time(field: Field, depth: int) -> None:
    runs = field.prepare(linears(field, 128, 256, 256, depth), "tiny linears", compiled=False)
    times, rows = field.time(runs, timing.host_clock, calls=5), []
    for name, time in times.items():
        peer = name.replace("distfp8", "TE")
        over_peer = f"{time / times[peer]:.2f}" if peer != name and peer in times else "-"
        rows.append([name, f"{1e3 * time / depth:.0f}", f"{time / times[BASELINE.name]:.2f}", over_peer])
    title = f"Host time per Linear in a stack of {depth} tiny ones, forward plus backward"
    timing.print_table(title, ["", "microseconds", "over nn.Linear's", "over TE's"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--part", choices=["gpu", "host"], help="measure only this time")
    args = parser.parse_args()
    field = Field(args, CONTENDERS)
    tokens, shapes = (128, [(96, 64), (64, 128)]) if args.smoke else (TOKENS, LLAMA_8B + LLAMA_70B_ON_ONE_OF_8_RANKS)
    if args.part != "host":
        gpu_time(field, tokens, shapes)
    if args.part != "gpu":
        host_time(field, depth=32)
    field.finish()


if __name__ == "__main__":
    main()
