"""Times Linear, forward plus backward, beside BF16, Transformer Engine and torchao."""

from types import ModuleType

import timing
import torch
from contenders import CONTENDERS, Field, Problem, argument_parser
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
    names, rows = [contender.name for contender in field.contenders], []
    for n, k in shapes:
        runs = field.prepare(linears(field, tokens, n, k), f"{n} x {k}")
        times = field.time(runs, timing.gpu_clock, calls=8)
        rows.append([f"{n} x {k}", *(f"{times[name]:.3f}" if name in times else "failed" for name in names)])
    timing.print_table(f"Linear at {tokens} tokens, forward plus backward: GPU time in ms", ["N x K", *names], rows)


def host_time(field: Field, depth: int) -> None:
    runs = field.prepare(linears(field, 128, 256, 256, depth), "tiny linears", compiled=False)
    times = field.time(runs, timing.host_clock, calls=5)
    title = f"Host time per Linear in a stack of {depth} tiny ones, forward plus backward, in microseconds"
    timing.print_table(title, list(times), [[f"{1e3 * time / depth:.0f}" for time in times.values()]])


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    field = Field(args, CONTENDERS)
    if args.smoke:
        gpu_time(field, 128, [(96, 64), (64, 128)])
    else:
        gpu_time(field, TOKENS, LLAMA_8B + LLAMA_70B_ON_ONE_OF_8_RANKS)
    host_time(field, depth=32)
    field.finish()


if __name__ == "__main__":
    main()
