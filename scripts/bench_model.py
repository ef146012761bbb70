"""Times whole training steps of a random transformers model in BF16 with AdamW, on one GPU, beside Liger and torchao.

python scripts/bench_model.py llama-8b --layers 8
python scripts/bench_model.py qwen3-1.7b --batch 4 --tokens 2048 --documents 5
python scripts/bench_model.py llama-8b --lora 16

Each contender has a process of its own, since Liger patches transformers and peak memory must be one model's. A card
slows as it warms, so they run in order and then in reverse. A peer that is not installed is left out.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import timing
import torch
import transformers
from torch import nn

import distfp8 as te

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
MODELS = {  # the family, its layers, those sizes, and whether the head is tied
    "llama-8b": ("llama", 32, (4096, 14336, 32, 8, 128, 128256), False),
    "llama-1b": ("llama", 16, (2048, 8192, 32, 8, 64, 128256), True),
    "qwen3-1.7b": ("qwen3", 28, (2048, 6144, 16, 8, 128, 151936), True),
    "gemma3-1b": ("gemma3_text", 26, (1152, 6912, 4, 1, 256, 262144), True),
    "phi3-mini": ("phi3", 32, (3072, 8192, 32, 32, 96, 32064), False),
    "tiny": ("llama", 2, (64, 128, 4, 2, 16, 256), True),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def liger(model: Any, **kernels: bool) -> None:
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    patches._apply_liger_kernel_to_instance(model, **kernels)


def torchao(model: Any) -> None:
    def in_fp8(_: nn.Module, name: str) -> bool:
        return ".layers." in name and "lora_" not in name

    importlib.import_module("torchao.float8").convert_to_float8_training(model, module_filter_fn=in_fp8)
    for layer in model.get_decoder().layers:
        layer.compile()


def torchao_with_ligers_loss(model: Any) -> None:
    liger(model, rope=False, rms_norm=False, swiglu=False, geglu=False)
    torchao(model)


class Contender(NamedTuple):
    change: Callable[[Any], object]
    needs: tuple[str, ...] = ()


CONTENDERS = {
    "BF16": Contender(lambda model: None),
    "Liger": Contender(liger, ("liger_kernel",)),
    "torchao, compiled": Contender(torchao, ("torchao",)),
    "torchao, compiled, Liger's loss": Contender(torchao_with_ligers_loss, ("torchao", "liger_kernel")),
    "prepare": Contender(te.prepare),
    "prepare, FP8 attention and head": Contender(
        lambda model: te.prepare(model, None, te.recipe.Float8CurrentScaling(fp8_dpa=True), fp8_head=True)
    ),
}


class Result(NamedTuple):
    milliseconds: float
    gib: float
    loss: float  # the first step's


def load() -> None:
    """The imports take longer than the steps, so all processes make them at once."""
    importlib.import_module("transformers.models.llama.modeling_llama")


def measure(name: str, args: argparse.Namespace) -> Result:
    kind, layers, sizes, tied = MODELS[args.model]
    settings = {"num_hidden_layers": args.layers or layers, "tie_word_embeddings": tied, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes)), **settings)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (args.batch, args.tokens))
        positions = torch.cat([torch.arange(len(each)) for each in tokens[0].tensor_split(args.documents)])
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(positions == 0, -100), "use_cache": False}
    batch |= {"position_ids": positions.expand_as(tokens)} if args.documents > 1 else {}
    CONTENDERS[name].change(model)
    if args.lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)

    def step() -> float:
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first, *_ = step(), step()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    milliseconds = timing.median_times({name: step}, timing.host_clock, 2, args.rounds)[name]
    return Result(milliseconds, torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else torch.nan, first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=8192, help="in each row")
    parser.add_argument("--documents", type=int, default=1, help="packed in each row")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER")
    args = parser.parse_args()
    names = [name for name in args.only if all(map(importlib.util.find_spec, CONTENDERS[name].needs))]
    found: dict[str, list[Result]] = {name: [] for name in names}
    turns = [(name, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for name in names + names[::-1]]
    wait([process.submit(load) for _, process in turns])
    for name, process in turns:
        with process:
            found[name].append(process.submit(measure, name, args).result())
    results = {name: Result(*map(statistics.fmean, zip(*each))) for name, each in found.items()}
    peers = [each for name, each in results.items() if not name.startswith("prepare")] or list(results.values())
    fastest, leanest, rows = min(each.milliseconds for each in peers), min(each.gib for each in peers), []
    for name, (milliseconds, gib, loss) in results.items():
        assert abs(loss / peers[0].loss - 1) < 0.01, f"{name} has a loss of {loss}, and not {peers[0].loss}"
        rows.append(
            [name, f"{milliseconds:.1f}", f"{fastest / milliseconds:.2f}", f"{gib:.1f}", f"{gib / leanest:.2f}"]
        )
    header = ["", "step, ms", "speed over the fastest peer", "peak, GiB", "over the leanest peer"]
    timing.print_table(
        f"{args.model}, {args.batch} x {args.tokens} tokens. {timing.describe_machine(DEVICE)}", header, rows
    )


if __name__ == "__main__":
    main()
