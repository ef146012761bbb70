"""What FP8 and context parallelism do to a pretrained Llama-family model. The text is Python's manual.

python scripts/pretrained_accuracy.py perplexity
torchrun --nproc-per-node 2 scripts/pretrained_accuracy.py gradients

Needs the huggingface extra. Without a GPU it runs the kernels' PyTorch reference. A missed limit fails the script.
"""

import argparse
import hashlib
import math
import pydoc_data.topics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import timing
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import distfp8 as te
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling, Recipe

RECIPES = {"current scaling": Float8CurrentScaling(), "block scaling": Float8BlockScaling()}
PERPLEXITY_LIMIT = 0.04
FP32_LIMIT = 1e-4
FP8_LIMIT = 1.15  # two right answers in FP8 differ widely, so each is compared with FP32's
DOCUMENTS = (301, 7, 204)  # the tokens of each, for the gradients

Row = tuple[list[str], bool]  # the cells, and whether the limit holds


def in_decoder(module: nn.Module, name: str) -> bool:
    return name != "lm_head"


def manual(model: str) -> Tensor:
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    return AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False).input_ids[0]


def load(name: str, device: str, dtype: torch.dtype, recipe: Recipe | None = None, ours: bool = True) -> Any:
    attention = te.register_attention() if ours else "sdpa"
    model: Any = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype=dtype)
    model.to(device)
    return model if recipe is None else te.convert(model, recipe, filter=in_decoder)


@torch.no_grad()
def perplexities(name: str, sequences: Tensor, device: str) -> Iterator[Row]:
    def losses(model: Any) -> Tensor:
        return torch.stack([model(each, labels=each, use_cache=False).loss for each in sequences.to(device).split(1)])

    def row(label: str, model: Any) -> Row:
        got = losses(model).double()
        change, spread = math.expm1((got - exact).mean()), (got - exact).std() / math.sqrt(len(got))
        print(f"{label}: {change:+.2%}", file=sys.stderr, flush=True)
        return [label, f"{got.mean().exp():.3f}", f"{change:+.2%}", f"{spread:.2%}"], change <= PERPLEXITY_LIMIT

    exact = losses(load(name, device, torch.bfloat16, ours=False)).double()
    yield ["BF16, transformers alone", f"{exact.mean().exp():.3f}", "", ""], True
    for label, recipe in RECIPES.items():
        yield row(label, load(name, device, torch.bfloat16, recipe))
    with tempfile.TemporaryDirectory() as folder:
        te.export_fp8_weights(load(name, device, torch.bfloat16, Float8CurrentScaling()), folder)
        yield row("exported, and loaded by transformers", load(folder, device, torch.bfloat16, ours=False))


def gradient_errors(name: str, batches: Tensor) -> Iterator[Row]:
    """Rank 0 yields their root mean square over the batches. FP32 is transformers alone, a document at a time."""
    mesh, rank = te.init_distributed(cp=te.init_distributed().size()), dist.get_rank()
    load_here = partial(load, name, mesh.device_type, torch.float32)
    models = {label: load_here(recipe).train() for label, recipe in {"FP32": None, **RECIPES}.items()}
    plain, positions = load_here(ours=False).train(), torch.cat([*map(torch.arange, DOCUMENTS)])[None]

    def taken(model: Any) -> Tensor:
        flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        model.zero_grad()
        return flat

    def gradients(model: Any, tokens: Tensor, split: bool) -> Tensor:
        batch = {"input_ids": tokens[None], "position_ids": positions}
        model(**te.shard_batch(model, batch, mesh if split else None)).loss.backward()
        if split:
            te.sync_gradients(model, mesh)
        return taken(model)

    def exact_gradients(tokens: Tensor) -> Tensor:
        for ids in tokens[None].to(mesh.device_type).split(list(DOCUMENTS), 1):
            plain(ids, labels=ids, num_items_in_batch=sum(DOCUMENTS) - len(DOCUMENTS)).loss.backward()
        return taken(plain)

    errors: dict[str, list[list[float]]] = {label: [] for label in models}
    for tokens in batches:
        exact = None if rank else exact_gradients(tokens)
        for label, model in models.items():
            split = gradients(model, tokens, True)
            if exact is not None:
                whole = gradients(model, tokens, False)
                errors[label].append([error(whole, exact), error(split, exact), error(split, whole)])
                print(label, *(f"{each:.3g}" for each in errors[label][-1]), file=sys.stderr, flush=True)
    dist.destroy_process_group()
    if rank:
        return
    for label in models:
        alone, together, apart = torch.tensor(errors[label]).square().mean(0).sqrt().tolist()
        holds = together <= FP8_LIMIT * alone if label in RECIPES else max(together, apart) <= FP32_LIMIT
        yield [label, f"{alone:.3g}", f"{together:.3g}", f"{apart:.3g}"], holds


def error(got: Tensor, want: Tensor) -> float:
    return math.sqrt((got - want).square().sum() / want.square().sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["perplexity", "gradients"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each sequence, for the perplexity")
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--batches", type=int, default=8, help="for the gradients; one batch's error is mostly chance")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    tokens = manual(args.model)
    if args.measure == "perplexity":
        if min(args.sequences, args.tokens) < 2 or args.sequences * args.tokens > len(tokens):
            parser.error(f"--sequences and --tokens must be at least 2, and fit in the text's {len(tokens)} tokens")
        sequences = tokens[: args.sequences * args.tokens].view(args.sequences, -1)
        digest = hashlib.sha256(repr(sequences.tolist()).encode()).hexdigest()[:8]
        title, header = (
            f"{args.sequences} x {args.tokens} tokens ({digest})",
            ["perplexity", "change", "standard error"],
        )
        rows = list(perplexities(args.model, sequences, device))
    else:
        if not 0 < args.batches <= len(tokens) // sum(DOCUMENTS):
            parser.error(f"--batches must be from 1 to {len(tokens) // sum(DOCUMENTS)}")
        title = f"gradients' error over {args.batches} batches, each with documents of {DOCUMENTS} tokens"
        header = ["one rank against FP32", "all ranks against FP32", "all ranks against one"]
        rows = list(gradient_errors(args.model, tokens[: args.batches * sum(DOCUMENTS)].view(args.batches, -1)))
    if rows:
        cells = [[*row, "yes" if holds else "NO"] for row, holds in rows]
        timing.print_table(f"{args.model}, {title}", ["", *header, "within the limit"], cells)
        print("", timing.describe_machine(device), sep="\n")
    sys.exit(not all(holds for _, holds in rows))


if __name__ == "__main__":
    main()
