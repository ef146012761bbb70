"""Times whole training steps of a random transformers model in BF16 with AdamW, on one GPU, beside Liger and torchao.

python scripts/bench_model.py llama-8b qwen3-1.7b llama-8b-lora
python scripts/bench_model.py phi3-mini --layers 4 --batch 2 --documents 5

Each contender has a process of its own, since Liger patches transformers and peak memory must be one model's. A card
slows as it warms, so they run in order and then in reverse. A peer that is not installed is left out.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import timing
import torch
import transformers
from torch import nn

import distfp8 as te

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


class Job(NamedTuple):
    family: str
    sizes: tuple[int, ...]
    tied: bool
    layers: int
    batch: int = 4
    tokens: int = 2048  # in each row
    documents: int = 1  # packed in each row
    lora: int = 0  # the adapters' rank
    options: tuple[tuple[str, Any], ...] = ()  # of the config


_LLAMA_8B = Job("llama", (4096, 14336, 32, 8, 128, 128256), False, 8, 1, 8192)
JOBS = {
    "llama-8b": _LLAMA_8B,
    "llama-8b-packed": _LLAMA_8B._replace(documents=5),
    "llama-8b-lora": _LLAMA_8B._replace(layers=16, lora=16),
    "llama-1b": Job("llama", (2048, 8192, 32, 8, 64, 128256), True, 16),
    "qwen3-1.7b": Job("qwen3", (2048, 6144, 16, 8, 128, 151936), True, 28),
    "gemma3-1b": Job("gemma3_text", (1152, 6912, 4, 1, 256, 262144), True, 26),
    "phi3-mini": Job("phi3", (3072, 8192, 32, 32, 96, 32064), False, 12),
    "qwen3-30b": Job(
        "qwen3_moe", (2048, 6144, 32, 4, 128, 151936), False, 6, options=(("moe_intermediate_size", 768),)
    ),
    "gpt-oss-20b": Job("gpt_oss", (2880, 2880, 64, 8, 64, 201088), False, 4, options=(("num_local_experts", 32),)),
    "tiny": Job("llama", (64, 128, 4, 2, 16, 256), True, 2, 2, 64),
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
        layer.compile(dynamic=False)


def torchao_with_ligers_loss(model: Any) -> None:
    liger(model, rope=False, rms_norm=False, swiglu=False, geglu=False)
    torchao(model)


def all_in_fp8(model: Any) -> None:
    te.prepare(model, None, te.recipe.Float8CurrentScaling(fp8_dpa=True), fp8_head=True)


class Contender(NamedTuple):
    change: Callable[[Any], object]
    needs: tuple[str, ...] = ()
    optimizer: Callable[..., Any] = partial(torch.optim.AdamW, fused=True)


CONTENDERS = {
    "BF16": Contender(lambda model: None),
    "Liger": Contender(liger, ("liger_kernel",)),
    "torchao, compiled": Contender(torchao, ("torchao",)),
    "torchao, compiled, Liger's loss": Contender(torchao_with_ligers_loss, ("torchao", "liger_kernel")),
    "prepare": Contender(te.prepare),
    "prepare, FP8 attention and head": Contender(all_in_fp8),
    # Its moments have the dtype of torch's.
    "prepare, FP8 attention and head, FusedAdam": Contender(
        all_in_fp8, (), partial(te.optimizers.FusedAdam, exp_avg_dtype=torch.bfloat16, exp_avg_sq_dtype=torch.bfloat16)
    ),
}


class Result(NamedTuple):
    milliseconds: float
    gib: float
    loss: float  # the first step's


def _measure(contender: Contender, job: Job, rounds: int) -> Result:
    settings = {"num_hidden_layers": job.layers, "tie_word_embeddings": job.tied, "pad_token_id": 0}
    settings |= dict(job.options)
    config = transformers.AutoConfig.for_model(job.family, **dict(zip(_SIZES, job.sizes)), **settings)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (job.batch, job.tokens))
        positions = torch.cat([torch.arange(len(each)) for each in tokens[0].tensor_split(job.documents)])
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(positions == 0, -100), "use_cache": False}
    batch |= {"position_ids": positions.expand_as(tokens)} if job.documents > 1 else {}
    contender.change(model)
    if job.lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=job.lora, target_modules="all-linear"))
    optimizer = contender.optimizer(
        [each for each in model.parameters() if each.requires_grad], 1e-5, weight_decay=0.01
    )

    def step() -> float:
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first, *_ = step(), step()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    milliseconds = timing.median_times({"": step}, timing.host_clock, 2, rounds)[""]
    return Result(milliseconds, torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else torch.nan, first)


def measure(name: str, job: Job, rounds: int) -> Result | None:
    """None if it does not fit. The next contender gets the memory."""
    try:
        result = _measure(CONTENDERS[name], job, rounds)
    except torch.OutOfMemoryError:
        result = None
    gc.collect()
    torch.cuda.empty_cache()
    return result


def print_results(title: str, found: dict[str, list[Any]]) -> None:
    results = {name: Result(*map(statistics.fmean, zip(*each))) for name, each in found.items() if all(each)}
    peers = [each for name, each in results.items() if not name.startswith("prepare")] or list(results.values())
    header = ["", "step, ms", "speed over the fastest peer", "peak, GiB", "over the leanest peer"]
    timing.print_table(title, header, [[name, "out of memory", "", "", ""] for name in found if name not in results])
    for name, (milliseconds, gib, loss) in results.items():
        assert abs(loss / peers[0].loss - 1) < 0.01, f"{name} has a loss of {loss}, and not {peers[0].loss}"
        fastest, leanest, _ = map(min, zip(*peers))
        figures = f"{milliseconds:.1f}", f"{fastest / milliseconds:.2f}", f"{gib:.1f}", f"{gib / leanest:.2f}"
        timing.print_row([name, *figures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    for field in Job._fields[3:-1]:
        parser.add_argument(f"--{field}", type=int, help="in place of the job's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER")
    args = parser.parse_args()
    changes: Any = {field: value for field in Job._fields[3:-1] if (value := getattr(args, field)) is not None}
    names = [name for name in args.only if all(map(importlib.util.find_spec, CONTENDERS[name].needs))]
    processes = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in names}
    for title in args.jobs:
        job, found = JOBS[title]._replace(**changes), {name: list[Result | None]() for name in names}
        for process in processes.values():
            process.submit(torch.compiler.reset)  # or later jobs would meet its limit of recompiles
        # Importing and compiling take longer than the steps, so all do that at once, on one layer and few words.
        small = job._replace(layers=1, sizes=(*job.sizes[:-1], 1024))
        for warming in [process.submit(measure, name, small, 1) for name, process in processes.items()]:
            warming.result()
        for name in names + names[::-1]:
            found[name].append(processes[name].submit(measure, name, job, args.rounds).result())
        print_results(f"{title}: {job.layers} layers, {job.batch} x {job.tokens} tokens", found)
    print("", timing.describe_machine(DEVICE), sep="\n")


if __name__ == "__main__":
    main()
