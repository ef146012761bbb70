"""What FP8 attention costs a pretrained Llama-family model: each layer's errors, and perplexity.

Needs transformers. Without a GPU it runs the kernels' PyTorch reference.
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path
from typing import Any

import timing
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import distfp8 as te

RESULTS = ("output", "dq", "dk", "dv")
RECIPE = te.recipe.Float8CurrentScaling(fp8_dpa=True)


def attend(inputs: list[Tensor], scale: float, in_fp8: bool) -> Tensor:
    (_, _, heads, head_dim), groups = inputs[0].shape, inputs[1].shape[2]
    layer = te.DotProductAttention(heads, head_dim, num_gqa_groups=groups, qkv_format="bshd", softmax_scale=scale)
    with te.autocast(in_fp8, recipe=RECIPE):
        return layer(*inputs)


@torch.enable_grad()
def errors_of(inputs: list[Tensor], scale: float, grad: Tensor) -> list[float]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = (attend(leaves, scale, in_fp8) for in_fp8 in (True, False))
    rounded, exact = ([out, *torch.autograd.grad(out, leaves, grad)] for out in outputs)
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(rounded, exact)]


class Attention:
    """A backward through it measures FP8's errors on the model's own Q, K, V and gradients."""

    def __init__(self) -> None:
        self.in_fp8, self.errors = False, list[list[float]]()

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        inputs = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        out = attend(inputs, scaling, self.in_fp8)
        if out.requires_grad:
            out.register_hook(lambda grad: self.errors.append(errors_of(inputs, scaling, grad)))
        return out, None


def plot(errors: Tensor, title: str, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(errors.numpy(), marker=".", label=RESULTS)
    axes.set(xlabel="layer", ylabel="relative error", ylim=(0, None), title=title)
    axes.legend(frameon=False, ncols=len(RESULTS), loc="lower right")
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each sequence, cut from Python's manual")
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--chart", type=Path, help="where to draw the errors by layer; needs matplotlib")
    os.environ["DISTFP8_FORCE_FP8_ATTN"] = "1"
    args, attention, device = parser.parse_args(), Attention(), "cuda" if torch.cuda.is_available() else "cpu"
    AttentionInterface.register("distfp8", attention)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="distfp8", dtype=torch.float32)
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids.to(device)
    model.to(device).requires_grad_(False).enable_input_require_grads()
    sequences, losses = tokens.split(args.tokens, 1)[: args.sequences], []
    for each in sequences:
        (loss := model(each, labels=each).loss).backward()
        losses.append(loss.detach())
    attention.in_fp8 = True
    with torch.no_grad():
        rounded = torch.stack([model(each, labels=each).loss for each in sequences]).mean().exp().item()
    exact, title = torch.stack(losses).mean().exp().item(), f"{args.model}, {len(sequences)} x {args.tokens} tokens"
    errors = torch.tensor(attention.errors).unflatten(0, (len(sequences), -1)).mean(0).flip(0)
    rows = [*enumerate(errors), ("mean", errors.mean(0)), ("largest", errors.amax(0))]
    cells = [[str(name), *(f"{each:.4f}" for each in row.tolist())] for name, row in rows]
    timing.print_table(title, ["layer", *RESULTS], cells)
    print(f"\nPerplexity is {exact:.3f} in FP32, and {rounded:.3f} with FP8 attention: {rounded / exact - 1:+.2%}.")
    print("", timing.describe_machine(device), sep="\n")
    if args.chart:
        plot(errors, f"FP8 attention on {title}", args.chart)


if __name__ == "__main__":
    main()
