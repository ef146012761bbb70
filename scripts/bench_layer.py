"""Times one Llama layer, forward plus backward, beside BF16, Transformer Engine and torchao.

With --tp it times one rank of that layer over an emulated link instead, with overlap and without.
"""

import gc
import json
from functools import partial
from pathlib import Path
from typing import Any

import llama
import timing
import torch
import torch.nn.functional as F
from contenders import (
    BASELINE,
    CONTENDERS,
    RECIPES,
    WITH_FP8_ATTENTION,
    Contender,
    Field,
    Problem,
    Run,
    argument_parser,
)
from llama import MODELS, NVLINK, Shape
from mirror import mirrored_group
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import distfp8

SHORT = 8192  # longer sequences take fewer calls, and no long run
PARAMETER_NAMES = {
    "attention_norm.weight": "self_attention.layernorm_qkv.layer_norm_weight",
    "qkv.weight": "self_attention.layernorm_qkv.weight",
    "proj.weight": "self_attention.proj.weight",
    "mlp_norm.weight": "layernorm_mlp.layer_norm_weight",
    "fc1.weight": "layernorm_mlp.fc1_weight",
    "fc2.weight": "layernorm_mlp.fc2_weight",
}


class PlainLayer(nn.Module):
    def __init__(self, field: Field, shape: Shape) -> None:
        super().__init__()
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.head_size = shape.hidden // shape.heads
        self.attention_norm = nn.RMSNorm(shape.hidden, 1e-5, device=field.device, dtype=torch.bfloat16)
        self.qkv = field.linear(shape.hidden, sum(self.head_counts) * self.head_size)
        self.proj = field.linear(shape.hidden, shape.hidden)
        self.mlp_norm = nn.RMSNorm(shape.hidden, 1e-5, device=field.device, dtype=torch.bfloat16)
        self.fc1 = field.linear(shape.hidden, 2 * shape.ffn)
        self.fc2 = field.linear(shape.ffn, shape.hidden)

    def forward(self, x: Tensor, rotary_pos_emb: Tensor) -> Tensor:
        """x is one sequence, [tokens, 1, hidden]. It runs batch first, as PyTorch's attention prefers."""
        x, angles = x.flatten(0, 1)[None], rotary_pos_emb[:, 0]
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size)).split(self.head_counts, dim=2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        gate, up = self.fc1(self.mlp_norm(x)).chunk(2, dim=-1)
        return (x + self.fc2(F.silu(gate) * up)).view(-1, 1, x.shape[-1])


def rotate(t: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = t.chunk(2, dim=-1)
    return t * cos + torch.cat([-second, first], dim=-1) * sin


def layer(field: Field, shape: Shape, tokens: int) -> Problem:
    plain, build = PlainLayer(field, shape), partial(llama.transformer_layer, shape=shape, device=field.device)
    x, grad = (field.random(tokens, 1, shape.hidden) for _ in range(2))
    # The baseline gets the fastest attention that PyTorch has.
    attention = partial(sdpa_kernel, [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)
    arguments = {"rotary_pos_emb": llama.angles(plain.head_size, tokens, field.device)}
    return Problem(
        plain, build, x, grad, limit=0.2, names=PARAMETER_NAMES, arguments=arguments, plain_context=attention
    )


def held_after_forward(run: Run) -> float | None:
    """MiB, with the output."""
    if not run.x.is_cuda:
        return None
    before = torch.cuda.memory_allocated()
    y = run.forward()
    held = torch.cuda.memory_allocated() - before
    y.backward(run.problem.grad)
    run.clear()
    return held / 2**20


def growth(run: Run, steps: int) -> int:
    """Bytes that so many steps leave behind while the garbage collector is off."""
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        for _ in range(steps):
            run()
        return torch.cuda.memory_allocated() - before
    finally:
        gc.enable()


def print_profile(name: str, run: Run, steps: int = 2) -> None:
    on_gpu = run.x.is_cuda
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        for _ in range(steps):
            run()
        if on_gpu:
            torch.cuda.synchronize()
    kernels = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / steps / 1e3, event.count, event.key)
        for event in trace.key_averages()
        if event.device_type.name == run.x.device.type.upper()
    ]
    rows = [
        [f"{time:.3f}", f"{count / steps:g}", key.removeprefix("void ").replace("at::native::", "")[:130]]
        for time, count, key in sorted(kernels, reverse=True)
    ]
    total = sum(time for time, _, _ in kernels)
    timing.print_table(f"{name}: {total:.2f} ms in kernels per step", ["ms", "calls", "kernel"], rows)


def print_gains(tokens: int, times: dict[str, float]) -> None:
    pairs = [(f"distfp8 {recipe}", f"TE {recipe}") for recipe in RECIPES]
    best = min((name for name in times if name.startswith("TE")), key=times.__getitem__, default="")
    pairs += [(each.name, best) for each in WITH_FP8_ATTENTION if each.library == "distfp8"]
    rows = [[ours, peer, f"{times[peer] / times[ours]:.3f}"] for ours, peer in pairs if {ours, peer} <= set(times)]
    if rows:
        title = (
            f"distfp8's speed at {tokens} tokens over TE's under the same recipe; with FP8 attention, over TE's best"
        )
        timing.print_table(title, ["", "peer", "speed-up"], rows)


def measure(field: Field, runs: dict[str, Run], tokens: int) -> dict[str, dict[str, Any]]:
    calls, rounds = (8, 5) if tokens <= SHORT else (max(1, 32768 // tokens), 3)
    times, figures = field.time(runs, timing.wall_clock, calls, rounds), {}
    header = ["", "ms", "speed-up", "MiB held after forward", "largest error against BF16"]
    timing.print_table(f"One layer at {tokens} tokens, forward plus backward, wall time", header, [])
    for name, run in runs.items():
        time, held = times[name], held_after_forward(run)
        figures[name] = {"ms": round(time, 3), "held_mib": held and round(held), "right": run.right}
        shown = (f"{time:.2f}", f"{times[BASELINE.name] / time:.2f}", "-" if held is None else f"{held:.0f}")
        timing.print_row([name, *shown, f"{run.error:.3f}" + ("" if run.right else " (wrong)")])
    print_gains(tokens, times)
    return figures


def parallel_table(shape: Shape, tokens: int, tp: int, link: float) -> None:
    on_gpu = torch.cuda.is_available()
    group, device = mirrored_group(tp, link, on_gpu), "cuda" if on_gpu else "cpu"
    header = ["recipe", "host, ms", "GPU, ms", "wall, ms", "wall over GPU", "no overlap: wall, ms", "over that"]
    header += ["no link: GPU, ms", "over that"]
    timing.print_table(f"One of {tp} ranks of {shape} at {tokens} tokens, emulated at {link:g} GB/s", header, [])
    # A layer on its own with this rank's weights, which has all the tokens in its norms and casts too.
    share = Shape(shape.hidden, shape.ffn // tp, shape.heads // tp, max(1, shape.kv_heads // tp))
    for name, recipe in RECIPES.items():
        step = partial(llama.Training, distfp8, tokens=tokens, recipe=getattr(distfp8.recipe, recipe)(), device=device)
        steps: dict[str, timing.Step] = {
            "overlap": step(shape, group=group),
            "none": step(shape, group=group, ub_tp_comm_overlap=False),
            "no link": step(share, kv_channels=shape.hidden // shape.heads),
        }
        timing.median_times(steps, timing.host_clock, 2, 2)
        clocks = (timing.host_clock, timing.gpu_clock, timing.wall_clock) if on_gpu else (timing.host_clock,) * 3
        host, gpu, wall = (timing.median_times(steps, clock, calls, 5) for clock, calls in zip(clocks, (3, 4, 8)))
        figures = [host["overlap"], gpu["overlap"], wall["overlap"], wall["overlap"] / gpu["overlap"], wall["none"]]
        figures += [wall["overlap"] / wall["none"], gpu["no link"], gpu["overlap"] / gpu["no link"]]
        timing.print_row([name, *(f"{each:.2f}" for each in figures)])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[8192], help="such as 8192 32768; compiled peers run only the first"
    )
    parser.add_argument("--long-run", type=int, default=100, metavar="STEPS", help="to see memory grow; 0 skips it")
    parser.add_argument("--profile", action="store_true", help="list every kernel of distfp8's, with its time")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, for chart.py")
    parser.add_argument("--model", choices=MODELS, default="8B", help="of Llama 3")
    parser.add_argument(
        "--sizes", type=int, nargs=4, metavar=("HIDDEN", "FFN", "HEADS", "KV_HEADS"), help="or any other"
    )
    parser.add_argument("--tp", type=int, default=1, help="tensor- and sequence-parallel ranks")
    parser.add_argument("--link", type=float, default=NVLINK, metavar="GB/S", help="the emulated link's rate")
    args = parser.parse_args()
    shape = Shape(*args.sizes) if args.sizes else MODELS["tiny" if args.smoke else args.model]
    lengths = [128, 256] if args.smoke else args.tokens
    if args.tp > 1:
        if not (args.smoke or torch.cuda.is_available()):
            parser.error("this benchmark needs a GPU. --smoke runs without one")
        for tokens in lengths:
            parallel_table(shape, tokens, args.tp, args.link)
        return print("", timing.describe_machine("cuda" if torch.cuda.is_available() else "cpu"), sep="\n")
    field = Field(args, [*CONTENDERS, *WITH_FP8_ATTENTION, Contender("BF16 compiled", compiled=True)])
    figures, profiled = {}, dict[str, Run]()
    for tokens in lengths:
        runs = field.prepare(layer(field, shape, tokens), f"{tokens} tokens", compiled=tokens == lengths[0])
        figures[tokens] = measure(field, runs, tokens)
        if args.json:
            saved = {"machine": timing.describe_machine(field.device), "tokens": figures}
            args.json.write_text(json.dumps(saved, indent=1) + "\n")
        runs = {name: run for name, run in runs.items() if name.startswith("distfp8")}
        if runs and args.long_run > 0 and tokens <= SHORT and field.device == "cuda":
            rows = ([name, str(growth(run, args.long_run))] for name, run in runs.items())
            timing.print_table(f"Growth over {args.long_run} steps, garbage collector off", ["", "bytes"], rows)
        profiled |= {f"{name} at {tokens} tokens": run for name, run in runs.items() if args.profile}
    # Last, since launches can stay slower once the profiler has attached.
    for name, run in profiled.items():
        print_profile(name, run)
    field.finish()


if __name__ == "__main__":
    main()
