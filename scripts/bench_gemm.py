"""Times the atomic GEMM, with its data already there, beside one cuBLASLt GEMM with the same accumulation."""

import statistics
import sys
from functools import partial

import timing
import torch
from bench_linear import LLAMA_8B, LLAMA_70B_ON_ONE_OF_8_RANKS, TOKENS
from emulation import mirrored_rank, random_operand, require_close

from distfp8.ops.gemm import Gate, gemm_into, gemm_kernel, has_kernel
from userbuffers.transports import BESIDE, ranks_after

RANKS = 8


def speeds(n: int, k: int, fast: bool) -> dict[str, float]:
    """In TFLOP/s. A gated GEMM leaves free the SMs that pushes by the copy engine need."""
    a, b, transport = random_operand(TOKENS, k), random_operand(n, k), mirrored_rank(RANKS)
    out = torch.empty(TOKENS, n, dtype=torch.bfloat16, device="cuda")
    round = transport.open((1,), torch.float32, BESIDE)
    round.share(a.data.new_ones(1, dtype=torch.float32))
    round.wait(ranks_after(transport))
    steps: dict[str, timing.Step] = {
        "cuBLASLt": partial(gemm_into, out, a, b, None, fast),
        "no gate": partial(gemm_kernel, out, a, b, None, fast),
    }
    for name, waits in (("waiting on flags", True), ("counting chunks", False)):
        gate = Gate(round.lease, waits, TOKENS // RANKS, 0, lambda *_: None)
        steps[name] = partial(gemm_kernel, out, a, b, None, fast, gate=gate, sm_margin=round.sm_margin())
    want = gemm_into(torch.empty_like(out), a, b, None, fast)
    for name, step in steps.items():
        out.fill_(torch.nan)
        step()
        require_close(name, out, want, 2e-3)
    operations = 2 * TOKENS * n * k
    times = timing.median_times(steps, timing.wall_clock, calls=max(4, int(1e13 / operations)), rounds=12)
    return {name: operations / time / 1e9 for name, time in times.items()}


def main() -> None:
    if not (torch.cuda.is_available() and has_kernel(torch.empty(1, device="cuda"))):
        sys.exit("This benchmark needs a Hopper GPU.")
    for fast in (True, False):
        results = {f"{n} x {k}": speeds(n, k, fast) for n, k in LLAMA_8B + LLAMA_70B_ON_ONE_OF_8_RANKS}
        peer, *ours = next(iter(results.values()))
        rows = [
            [shape, f"{r[peer]:.0f}", *(f"{r[name] / r[peer]:.3f}" for name in ours)] for shape, r in results.items()
        ]
        means = [statistics.geometric_mean(r[name] / r[peer] for r in results.values()) for name in ours]
        rows.append(["geometric mean", "", *(f"{mean:.3f}" for mean in means)])
        title = f"{'Fast' if fast else 'Promoted'} accumulation, {TOKENS} tokens: our speed over cuBLASLt's"
        timing.print_table(title, ["N x K", "cuBLASLt, TFLOP/s", *ours], rows)
    print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
