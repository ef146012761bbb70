"""Times FP8 attention, casts included, beside our BF16 and Transformer Engine's BF16 and FP8."""

import argparse
import importlib
import itertools
import sys
from typing import Any, NamedTuple

import timing
import torch
from torch import Tensor

HEADS, KV_HEADS, CHANNELS = 32, 8, 128
BF16, OURS, THEIR_BF16, THEIRS = "distfp8 BF16", "distfp8 FP8", "TE BF16", "TE FP8"
LIBRARIES = {  # the layers' module, the recipes' module, and whether attention is in FP8
    BF16: ("distfp8", "distfp8.recipe", False),
    OURS: ("distfp8", "distfp8.recipe", True),
    THEIR_BF16: ("transformer_engine.pytorch", "transformer_engine.common.recipe", False),
    THEIRS: ("transformer_engine.pytorch", "transformer_engine.common.recipe", True),
}


class Case(NamedTuple):
    title: str
    tokens: int
    causal: bool = True
    document: int = 0
    window: int = 0

    @property
    def scores(self) -> float:
        reach = self.window or self.document or self.tokens
        return self.tokens * reach - (0 if not self.causal else reach * (self.window or self.tokens) / 2)


CASES = [
    Case("causal 8k", 8192),
    Case("causal 32k", 32768),
    Case("unmasked 16k", 16384, causal=False),
    Case("32k in documents of 4k", 32768, document=4096),
    Case("32k with a window of 4k", 32768, window=4096),
]


class Run:
    def __init__(self, name: str, case: Case, tensors: list[Tensor]) -> None:
        layers, recipes, fp8 = LIBRARIES[name]
        self.te, self.recipe = (
            importlib.import_module(layers),
            importlib.import_module(recipes).DelayedScaling(fp8_dpa=fp8),
        )
        mask = "causal" if case.causal else "no_mask"
        self.layer = self.te.DotProductAttention(
            HEADS, CHANNELS, num_gqa_groups=KV_HEADS, qkv_format="bshd", attn_mask_type=mask
        )
        self.arguments: dict[str, Any] = {"window_size": (case.window - 1, 0)} if case.window else {}
        if case.document:
            offsets = torch.arange(0, case.tokens + 1, case.document, device="cuda", dtype=torch.int32)
            self.arguments = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
            for side in ("q", "kv"):
                self.arguments |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": case.document}
            tensors = [tensor[0] for tensor in tensors]
        self.inputs, self.grad = [tensor.detach().requires_grad_() for tensor in tensors[:3]], tensors[3].flatten(-2)

    def forward(self) -> Tensor:
        with self.te.autocast(enabled=True, recipe=self.recipe):
            return self.layer(*self.inputs, **self.arguments)

    def both(self) -> list[Tensor]:
        out = self.forward()
        return [out.detach(), *torch.autograd.grad(out, self.inputs, self.grad)]


def measure(case: Case, names: list[str], rounds: int) -> list[list[str]]:
    shapes = [(1, case.tokens, heads, CHANNELS) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    runs = {name: Run(name, case, tensors) for name in names if name != THEIRS or not (case.document or case.window)}
    want, errors = runs[BF16].both(), {}
    for name, run in runs.items():
        got = [run.both() for _ in range(3)][-1]  # delayed scales settle
        errors[name] = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(got, want)]
    if not all(error <= 0.112 for error in errors[OURS]):
        sys.exit(f"On {case.title}, the output and the gradients are off by {errors[OURS]}.")
    steps: dict[str, timing.Step] = {
        f"{name} {part}": getattr(runs[name], part) for name, part in itertools.product(runs, ("forward", "both"))
    }
    times, rows = timing.median_times(steps, timing.wall_clock, max(2, int(4e8 / case.scores)), rounds), []
    for name in runs:
        forward, both = times[f"{name} forward"], times[f"{name} both"]
        rate = 3.5 * 4 * case.scores * HEADS * CHANNELS / both / 1e9
        shown = "" if name == BF16 else f"{errors[name][0]:.3f}, {max(errors[name][1:]):.3f}"
        rows.append([case.title, name, f"{forward:.2f}", f"{both:.2f}", f"{rate:.0f}", shown])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args, names = parser.parse_args(), list(LIBRARIES)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    try:
        importlib.import_module(LIBRARIES[THEIRS][0])
    except Exception as error:
        print(f"Transformer Engine does not import: {error}", file=sys.stderr)
        names = [BF16, OURS]
    header = ["", "", "forward, ms", "with backward", "TFLOP/s", "error of the output, and of the gradients"]
    rows = [row for case in CASES for row in measure(case, names, args.rounds)]
    timing.print_table(f"{HEADS} query and {KV_HEADS} KV heads of {CHANNELS}; only visible scores count", header, rows)
    print("", timing.describe_machine("cuda"), sep="\n")


if __name__ == "__main__":
    main()
