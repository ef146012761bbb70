"""Checks `python -m distfp8 plan`'s model against whole training steps on one GPU.

A tensor-parallel rank runs over the emulated link. One under FSDP2 has peers that send nothing, so only its memory
counts.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from typing import Any

import llama
import timing
import torch
from mirror import mirrored_group, silent_group
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import distfp8 as te
from distfp8.planner.job import GPUS, Cluster, Layout, Model
from distfp8.planner.memory import peak_memory
from distfp8.planner.step_time import step_time

MODELS = {
    "Llama 3 8B, 6 layers": Model(6, 4096, 14336, 32, 8, 128, 128256, False),
    "Llama 3.2 1B": Model(16, 2048, 8192, 32, 8, 64, 128256, True),
    "Qwen3 0.6B": Model(28, 1024, 3072, 16, 8, 128, 151936, True),
    "Llama 2 7B, 8 layers": Model(8, 4096, 11008, 32, 32, 128, 32000, False),
    "Llama 3 70B, 8 layers": Model(8, 8192, 28672, 64, 8, 128, 128256, False),
    "tiny": Model(2, 128, 256, 4, 2, 32, 512, True),
}
# dp, cp, tp, FSDP2, recompute, sequence, microbatch and microbatches
CASES = [
    ("Llama 3 8B, 6 layers", Layout(1, 1, 1, False, False, 8192, 1, 1)),
    ("Llama 3 8B, 6 layers", Layout(1, 1, 1, False, True, 32768, 1, 1)),
    ("Llama 3.2 1B", Layout(1, 1, 1, False, False, 2048, 8, 2)),
    ("Qwen3 0.6B", Layout(1, 1, 1, False, False, 4096, 4, 1)),
    ("Llama 2 7B, 8 layers", Layout(1, 1, 1, False, False, 4096, 8, 1)),
    ("Llama 2 7B, 8 layers", Layout(1, 1, 1, False, True, 1024, 2, 4)),
    ("Llama 3 70B, 8 layers", Layout(1, 1, 8, False, False, 8192, 2, 2)),
    ("Llama 3 8B, 6 layers", Layout(8, 1, 1, True, False, 8192, 1, 1)),
    ("Llama 3.2 1B", Layout(8, 1, 1, True, True, 8192, 1, 2)),
]
SMOKE = [("tiny", Layout(dp, 1, tp, dp > 1, tp > 1, 32, 2, 2)) for dp, tp in ((1, 1), (1, 2), (2, 1))]


class Decoder(nn.Module):
    def __init__(self, model: Model, layout: Layout, group: Any, device: str) -> None:
        super().__init__()
        split = {"tp_group": group, "sequence_parallel": True}
        options = {"kv_channels": model.head_dim, "params_dtype": torch.float32, "set_parallel_mode": True, **split}
        shape = llama.Shape(model.hidden, model.ffn, model.heads, model.kv_heads)
        self.embedding = te.VocabParallelEmbedding(model.vocabulary, model.hidden, device=device, **split)
        self.layers = nn.ModuleList(llama.transformer_layer(te, shape, device, **options) for _ in range(model.layers))
        self.norm, self.head = te.RMSNorm(model.hidden, device=device), self.embedding.output_layer(tied=model.tied)
        self.angles, self.group = llama.angles(model.head_dim, layout.sequence, device), group
        self.recomputes = layout.recomputes

    def forward(self, ids: Tensor) -> Any:
        x = self.embedding(ids)
        with te.autocast():
            for layer in self.layers:
                if self.recomputes:
                    x = te.checkpoint(layer, x, rotary_pos_emb=self.angles, use_reentrant=False)
                else:
                    x = layer(x, rotary_pos_emb=self.angles)
        options = {"dist_process_group": self.group, "reduce_loss": True, "overwrite_input": True}
        return te.parallel_cross_entropy(self.head(self.norm(x)), ids, **options)


def training(model: Model, layout: Layout, group: Any, device: str) -> Callable[[], None]:
    decoder = Decoder(model, layout, group, device)
    if layout.sharded:
        mesh = DeviceMesh.from_group(silent_group(layout.dp), device)
        for module in (*decoder.layers, decoder):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    # The norms' gradients would need a sum over real peers.
    optimizer = torch.optim.AdamW([each for each in decoder.parameters() if each.dim() > 1], 1e-5, fused=True)
    ids = torch.randint(model.vocabulary, (layout.sequence, layout.microbatch), device=device)

    def step() -> None:
        for _ in range(layout.microbatches):
            with torch.autocast(device, torch.bfloat16):
                loss = decoder(ids)
            loss.backward()
        optimizer.step()
        decoder.zero_grad()

    return step


def measured(model: Model, layout: Layout, device: str) -> tuple[float, float]:
    """Bytes and seconds."""
    on_gpu = device == "cuda"
    gc.collect()
    before = torch.cuda.memory_allocated()
    group = mirrored_group(layout.tp, llama.NVLINK, on_gpu) if layout.tp > 1 else None
    step = training(model, layout, group, device)
    step(), step()
    if not on_gpu:
        return 0, timing.host_clock(step, 1) / 1e3
    torch.cuda.reset_peak_memory_stats()
    seconds = timing.wall_clock(step, 2) / 2e3
    return torch.cuda.max_memory_allocated() - before, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.smoke:
        sys.exit("This benchmark needs a GPU. --smoke runs without one.")
    gpu = GPUS["h200" if device == "cuda" and "H200" in torch.cuda.get_device_name() else "h100"]
    header = ["model", "layout", "microbatches x sequences x tokens", "GiB", "modelled, over that", "ms"]
    timing.print_table("Whole steps with AdamW", [*header, "modelled, over that"], [])
    for name, layout in SMOKE if args.smoke else CASES:
        model, cluster = MODELS[name], Cluster(gpu, layout.dp * layout.tp, 8, 1e9 * llama.NVLINK, 50e9)
        nbytes, seconds = measured(model, layout, device)
        choices = {
            f"TP={layout.tp}": layout.tp > 1,
            f"FSDP2={layout.dp}": layout.sharded,
            "recompute": layout.recomputes,
        }
        row = [name, ", ".join(key for key, taken in choices.items() if taken)]
        row += [f"{layout.microbatches} x {layout.microbatch} x {layout.sequence}", f"{nbytes / 2**30:.1f}"]
        row += [f"{peak_memory(model, layout) / nbytes:.2f}" if nbytes else "-"]
        times = f"{1e3 * seconds:.0f}", f"{step_time(model, cluster, layout) / seconds:.2f}"
        timing.print_row([*row, *(("-", "-") if layout.sharded else times)])
    print("", timing.describe_machine(device), sep="\n")


if __name__ == "__main__":
    main()
