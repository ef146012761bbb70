"""Times our GEMM beside cuBLASLt: per tensor, with block scales, with an addend, on the host, behind gates, and
while a kernel like NCCL's holds some SMs."""

import argparse
import statistics
import sys
from functools import partial

import timing
import torch
from bench_linear import LLAMA_8B, LLAMA_70B_ON_ONE_OF_8_RANKS, TOKENS
from emulation import random_operand, require_close
from mirror import mirrored_rank
from neighbour import Neighbour

from distfp8.kernels.gemm import Gate, Product, gemm_kernel, gemm_library, has_kernel, ours_is_as_fast
from distfp8.kernels.matrix import BLOCK, QuantizedMatrix, blocks_in, dequantized
from userbuffers.transports import BESIDE, ranks_after

RANKS = 8
SHAPES = LLAMA_8B + LLAMA_70B_ON_ONE_OF_8_RANKS
# M x N x K, on both sides of the rule that chooses a kernel.
SMALL = [(128, 256, 256), (16, 4096, 4096), (1024, 1024, 1024), (1024, 1024, 8192), (2048, 2048, 2048)]
SMALL += [(8192, 768, 768), (3072, 768, 8192), (2048, 4096, 4096), (2048, 6144, 4096), (8192, 3072, 768)]

Steps = dict[str, timing.Step]


def microseconds(steps: Steps, operations: int) -> dict[str, float]:
    times = timing.median_times(steps, timing.busy_clock, calls=max(3, int(6e12 / operations)), rounds=8)
    return {name: 1e3 * time for name, time in times.items()}


def problem(m: int, n: int, k: int) -> tuple[torch.Tensor, QuantizedMatrix, QuantizedMatrix]:
    return torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), random_operand(m, k), random_operand(n, k)


def check(steps: Steps, out: torch.Tensor, want: torch.Tensor) -> None:
    for name, step in steps.items():
        out.fill_(torch.nan)
        step()
        require_close(f"{name} at {tuple(out.shape)}", out, want, 2e-3)


def both_kernels(out: torch.Tensor, a: QuantizedMatrix, b: QuantizedMatrix, fast: bool) -> Steps:
    steps: Steps = {"cuBLASLt": partial(gemm_library, out, a, b, None, fast)}
    steps["ours"] = partial(gemm_kernel, out, a, b, None, fast)
    steps["cuBLASLt"]()
    check(steps, out, out.clone())
    return steps


def in_blocks(plane: QuantizedMatrix, height: int) -> tuple[QuantizedMatrix, torch.Tensor]:
    """With powers of two for block scales, and its values."""
    rows, depth = plane.data.shape
    scales = torch.randint(-8, -5, (blocks_in(depth), blocks_in(rows, height)), device="cuda").exp2()
    return QuantizedMatrix.of(plane.data, scales), dequantized(plane.data, scales).bfloat16()


def one_product(kind: str, m: int, n: int, k: int) -> dict[str, float]:
    """Only fprop accumulates fast, and only wgrad has blocks of 1 x 128 on both sides."""
    out, a, b = problem(m, n, k)
    steps = both_kernels(out, a, b, kind == "fprop")
    (a_blocks, a_values), (b_blocks, b_values) = in_blocks(a, 1), in_blocks(b, 1 if kind == "wgrad" else BLOCK)
    steps["blocks"] = partial(gemm_kernel, out, a_blocks, b_blocks)
    check({f"block-scaled {kind}": steps["blocks"]}, out, a_values @ b_values.t())
    if kind == "fprop":
        steps["promoted"] = partial(gemm_library, out, a, b)
    times = microseconds(steps, 2 * m * n * k)
    return {"promoted": times["cuBLASLt"], **times}


def linear_table(shapes: list[tuple[int, int]]) -> None:
    rows, ratios = [], dict[str, list[tuple[float, float]]]()

    def note(kind: str, times: dict[str, float]) -> tuple[float, float]:
        ratios.setdefault(kind, []).append((times["cuBLASLt"] / times["ours"], times["promoted"] / times["blocks"]))
        return ratios[kind][-1]

    for n, k in shapes:
        sizes = {"fprop": (TOKENS, n, k), "dgrad": (TOKENS, k, n), "wgrad": (n, k, TOKENS)}
        results = {kind: one_product(kind, *size) for kind, size in sizes.items()}
        for kind, times in results.items():
            rate = {name: f"{2e-6 * TOKENS * n * k / time:.0f}" for name, time in times.items()}
            plain, blocks = (f"{ratio:.3f}" for ratio in note(kind, times))
            chosen = "ours" if ours_is_as_fast(*sizes[kind]) else "cuBLASLt"
            rows.append([f"{n} x {k}", kind, rate["cuBLASLt"], rate["ours"], plain, chosen, rate["blocks"], blocks])
        note("all three", {name: sum(times[name] for times in results.values()) for name in results["fprop"]})
    for kind, pairs in ratios.items():
        plain, blocks = (f"{statistics.geometric_mean(column):.3f}" for column in zip(*pairs))
        rows.append(["geometric mean", kind, "", "", plain, "", "", blocks])
    header = ["N x K", "", "cuBLASLt", "ours", "over cuBLASLt", "chosen", "block-scaled", "over cuBLASLt's promoted"]
    timing.print_table(f"A Linear's GEMMs at {TOKENS} tokens, in TFLOP/s", header, rows)


def addend_table() -> None:
    rows = []
    for k, dtype in ((4096, torch.bfloat16), (14336, torch.bfloat16), (TOKENS, torch.float32)):
        (out, a, b), residual = problem(TOKENS, 4096, k), dtype != torch.float32
        out, want = out.to(dtype), out.float()
        addend = (torch.randn_like(want) * k**0.5).to(dtype)
        steps: Steps = {"without": partial(gemm_kernel, out, a, b, None, residual)}
        steps["with"] = partial(gemm_kernel, out, a, b, None, residual, addend if residual else out)
        gemm_library(want, a, b, None, residual)
        out.copy_(addend)
        steps["with"]()
        require_close(f"an addend at K = {k}", out, (want + addend).to(dtype), 2e-3)
        times = microseconds(steps, 2 * out.numel() * k)
        what = "a BF16 residual, fast" if residual else "FP32 in place, promoted"
        rows.append([what, str(k), *(f"{time:.1f}" for time in (*times.values(), times["with"] - times["without"]))])
    timing.print_table(f"An addend of {TOKENS} x 4096, in µs", ["", "K", "without", "with", "cost"], rows)


def small_table() -> None:
    rows = []
    for size in SMALL:
        times = timing.median_times(both_kernels(*problem(*size), False), timing.gpu_clock, calls=5, rounds=3)
        chosen = "ours" if ours_is_as_fast(*size) else "cuBLASLt"
        rows.append([" x ".join(map(str, size)), *(f"{1e3 * time:.1f}" for time in times.values()), chosen])
    timing.print_table("Small promoted products: GPU time in µs", ["M x N x K", "cuBLASLt", "ours", "chosen"], rows)


def host_table() -> None:
    out, a, b = problem(*SMALL[0])
    steps = both_kernels(out, a, b, False)
    steps["the whole operation"] = partial(Product(b, None, out.dtype, False).of, a)
    times = timing.median_times(steps, timing.host_clock, calls=200, rounds=5)
    timing.print_table("Host time of a call, in µs", list(times), [[f"{1e3 * time:.1f}" for time in times.values()]])


def neighbour_table() -> None:
    neighbour, held, rows = Neighbour(), (0, 8, 16, 32, 64), []

    def clock(sms: int, step: timing.Step, calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with neighbour.holding(sms):
            torch.cuda._sleep(2_000_000)
            step(), start.record()
            for _ in range(calls):
                step()
            end.record()
        if neighbour.gave_up():
            raise SystemExit(f"A GEMM stalled beside a kernel on {sms} SMs.")
        return start.elapsed_time(end)

    for n, k, fast in ((7168, 8192, True), (7168, 8192, False), (4096, 4096, True), (8192, 1024, True)):
        steps = both_kernels(*problem(TOKENS, n, k), fast)
        alone, *beside = (timing.median_times(steps, partial(clock, sms), 4, 5) for sms in held)
        slowdowns = [
            " / ".join(f"{times[name] / alone[name]:.2f}" for name in ("ours", "cuBLASLt")) for times in beside
        ]
        rows.append([f"{n} x {k}", "fast" if fast else "promoted", *slowdowns])
    title = f"Beside a kernel that holds some SMs, at {TOKENS} tokens: our time over that alone / cuBLASLt's"
    timing.print_table(title, ["N x K", "sums", *(f"{sms} SMs" for sms in held[1:])], rows)


def gated_times(n: int, k: int, fast: bool) -> dict[str, float]:
    """With the data already there."""
    out, a, b = problem(TOKENS, n, k)
    transport = mirrored_rank(RANKS)
    round = transport.open((1,), torch.float32, BESIDE)
    round.share(a.data.new_ones(1, dtype=torch.float32))
    round.wait(ranks_after(transport))
    steps = both_kernels(out, a, b, fast)
    for name, waits in (("waiting on flags", True), ("counting chunks", False)):
        gate = Gate(round.lease, waits, TOKENS // RANKS, 0, lambda *_: None)
        steps[name] = partial(gemm_kernel, out, a, b, None, fast, gate=gate)
    check(steps, out, out.clone())
    return microseconds(steps, 2 * TOKENS * n * k)


def gate_table(shapes: list[tuple[int, int]], fast: bool) -> None:
    results = {(n, k): gated_times(n, k, fast) for n, k in shapes}
    peer, *ours = next(iter(results.values()))
    rows = [
        [f"{n} x {k}", f"{2e-6 * TOKENS * n * k / r[peer]:.0f}", *(f"{r[peer] / r[name]:.3f}" for name in ours)]
        for (n, k), r in results.items()
    ]
    means = [statistics.geometric_mean(r[peer] / r[name] for r in results.values()) for name in ours]
    rows.append(["geometric mean", "", *(f"{mean:.3f}" for mean in means)])
    title = f"{'Fast' if fast else 'Promoted'} accumulation, {TOKENS} tokens: our speed over cuBLASLt's"
    timing.print_table(title, ["N x K", "cuBLASLt, TFLOP/s", *ours], rows)


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    if min(n, k) < 1 or n % 16 or k % 16:
        raise argparse.ArgumentTypeError(f"{text} must be positive multiples of 16")
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK", help="of the Linears")
    names = ["linear", "addend", "small", "host", "neighbour", "gates"]
    parser.add_argument("--tables", nargs="+", choices=names, default=names[:-1], help="all but gates by default")
    args = parser.parse_args()
    if not (torch.cuda.is_available() and has_kernel(torch.empty(1, device="cuda"))):
        sys.exit("This benchmark needs a Hopper GPU.")
    for name in args.tables:
        if name == "linear":
            linear_table(args.shapes)
        elif name == "gates":
            gate_table(args.shapes, fast=True)
            gate_table(args.shapes, fast=False)
        else:
            {"addend": addend_table, "small": small_table, "host": host_table, "neighbour": neighbour_table}[name]()
    print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
