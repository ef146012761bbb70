"""What FP8 attention costs a pretrained Llama-family model: each layer's output error, and perplexity.

Needs transformers. Without a GPU it runs the kernels' PyTorch reference.
"""

import argparse
import pydoc_data.topics
import statistics
from typing import Any

import timing
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import distfp8 as te


class Attention:
    """Always computes both, and passes one on."""

    def __init__(self) -> None:
        self.in_fp8, self.errors = False, list[float]()

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any
    ) -> tuple[Tensor, None]:
        layer = te.DotProductAttention(
            q.shape[1], q.shape[3], num_gqa_groups=k.shape[1], qkv_format="bshd", softmax_scale=scaling
        )
        inputs = [tensor.transpose(1, 2) for tensor in (q, k, v)]
        exact = layer(*inputs)
        with te.autocast(recipe=te.recipe.Float8CurrentScaling(fp8_dpa=True)):
            rounded = layer(*inputs)
        self.errors.append(((rounded - exact).norm() / exact.norm()).item())
        return rounded if self.in_fp8 else exact, None


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each sequence, cut from Python's manual")
    parser.add_argument("--sequences", type=int, default=4)
    args, attention, device = parser.parse_args(), Attention(), "cuda" if torch.cuda.is_available() else "cpu"
    AttentionInterface.register("distfp8", attention)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="distfp8", dtype=torch.float32)
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids.to(device)
    model.to(device)

    def perplexity() -> float:
        losses = [model(each, labels=each).loss for each in tokens.split(args.tokens, 1)[: args.sequences]]
        return torch.stack(losses).mean().exp().item()

    exact, errors = perplexity(), list(attention.errors)
    attention.in_fp8 = True
    rounded = perplexity()
    header = ["mean output error", "largest", "perplexity in FP32", "with FP8 attention", "change"]
    row = [
        f"{statistics.mean(errors):.3f}",
        f"{max(errors):.3f}",
        f"{exact:.3f}",
        f"{rounded:.3f}",
        f"{rounded / exact - 1:+.2%}",
    ]
    timing.print_table(f"{args.model}, {args.sequences} x {args.tokens} tokens", header, [row])
    print("", timing.describe_machine(device), sep="\n")


if __name__ == "__main__":
    main()
