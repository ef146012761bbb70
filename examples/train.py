"""Trains a byte-level Llama-style model in FP8, with tensor, context, expert and data parallelism.

python examples/train.py
torchrun --nproc-per-node 4 examples/train.py --tp 2 --cp 2 --checkpoint runs/first
torchrun --nproc-per-node 4 examples/train.py --experts 8 --ep 4
"""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import text_data
import torch
import torch.distributed as dist
import torch.nn.functional as F
from checkpoint import Checkpoint, JobError, Stateful, Upgrade, together
from progress import open_log, report, tell
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
import userbuffers
from distfp8 import settings
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Recipe


class Size(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    length: int
    batch: int
    learning_rate: float


SIZES = {
    "tiny": Size(2, 128, 384, heads=24, kv_heads=12, head_size=16, length=96, batch=8, learning_rate=1e-3),
    "100m": Size(8, 1024, 3072, heads=16, kv_heads=8, head_size=64, length=512, batch=16, learning_rate=3e-4),
    "100m-4k": Size(8, 1024, 3072, heads=16, kv_heads=8, head_size=64, length=4096, batch=2, learning_rate=3e-4),
    "1b": Size(6, 4096, 11264, heads=32, kv_heads=8, head_size=128, length=4096, batch=4, learning_rate=2e-4),
}
RECIPES: dict[str, Recipe | None] = {
    "bf16": None,
    "delayed": DelayedScaling(),
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
    "current+attention": Float8CurrentScaling(fp8_dpa=True),
}
VOCABULARY = 256
TOP_K = 2  # experts for each token, which together are as wide as the dense MLP
ROUTING = {"score_function": "sigmoid", "expert_bias_rate": 1e-3}  # a bias balances them, and adds nothing to the loss
READ_EVERY = {"cpu": 1, "cuda": 10}  # steps; reading a loss makes the host wait for the GPU
MAY_CHANGE = ("log", "explain", "checkpoint", "checkpoint_every", "data")  # on resuming; the data's content may not


class Llama(nn.Module):
    """Takes this rank's tokens [sequence, batch]. The embedding and the head are replicated, and not FP8."""

    def __init__(self, size: Size, device: str, mesh: DeviceMesh | None = None, experts: int | None = None) -> None:
        super().__init__()
        mixture: dict[str, Any] = {}
        if experts:
            mixture = {"num_experts": experts, "top_k": TOP_K, "moe_options": ROUTING}
            mixture["ep_group"] = mesh.get_group("ep") if mesh else None
        self.embedding = nn.Embedding(VOCABULARY, size.hidden, device=device)
        self.head = nn.Linear(size.hidden, VOCABULARY, bias=False, device=device)
        self.norm = te.RMSNorm(size.hidden, device=device)
        initialize = partial(nn.init.normal_, std=0.02)
        initialize(self.embedding.weight)
        initialize(self.head.weight)
        self.layers = nn.ModuleList()
        for _ in range(size.layers):
            layer = te.TransformerLayer(
                size.hidden,
                size.ffn // TOP_K if experts else size.ffn,
                size.heads,
                num_gqa_groups=size.kv_heads,
                kv_channels=size.head_size,
                normalization="RMSNorm",
                activation="swiglu",
                bias=False,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                fuse_qkv_params=True,
                init_method=initialize,
                output_layer_init_method=partial(nn.init.normal_, std=0.02 / math.sqrt(2 * size.layers)),
                tp_group=mesh.get_group("tp") if mesh else None,
                set_parallel_mode=True,
                sequence_parallel=True,
                device=device,
                **mixture,
            )
            layer.set_context_parallel_group(mesh.get_group("cp") if mesh else None)
            self.layers.append(layer)
        self.angles = te.RotaryPositionEmbedding(size.head_size)(size.length).to(device)

    def forward(self, tokens: Tensor, **attention: object) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles, **attention)
        return self.head(self.norm(x))


def shard(tokens: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's part of [sequence, batch]. An early and a late chunk give each cp rank equal causal work."""
    (dp, cp, tp), (dp_rank, cp_rank, tp_rank) = mesh.shape, map(mesh.get_local_rank, ("dp", "cp", "tp"))
    chunks = tokens.tensor_split(dp, dim=1)[dp_rank].chunk(2 * cp)
    return torch.cat([chunks[cp_rank], chunks[-1 - cp_rank]]).chunk(tp)[tp_rank]


@contextmanager
def precision(recipe: str, mesh: DeviceMesh) -> Iterator[None]:
    with torch.autocast(mesh.device_type, torch.bfloat16), te.autocast(recipe != "bf16", recipe=RECIPES[recipe]):
        yield


def backward(model: nn.Module, loss: Tensor, mesh: DeviceMesh) -> Tensor:
    loss.backward()
    te.sync_gradients(model, mesh)
    return loss.detach()


def compute_gradients(model: Llama, windows: Tensor, recipe: str, mesh: DeviceMesh) -> Tensor:
    """Leaves the global batch's gradients in the model, and returns this rank's share of the mean loss."""
    inputs, targets = windows[:-1], windows[1:]
    with precision(recipe, mesh):
        logits = model(shard(inputs, mesh))
    loss = F.cross_entropy(logits.float().flatten(0, 1), shard(targets, mesh).flatten(), reduction="sum")
    return backward(model, loss / targets.numel(), mesh)


def schedule(step: int, steps: int) -> float:
    """A linear warm-up over the first tenth, then a cosine down to a tenth of the peak."""
    warmup = max(1, steps // 10)
    if step < warmup:
        return (step + 1) / warmup
    return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(1, steps - warmup))


def train(
    model: nn.Module,
    shares: Iterator[Tensor],
    args: argparse.Namespace,
    mesh: DeviceMesh,
    checkpoint: Checkpoint | None = None,
) -> Iterator[float]:
    """Yields the loss of each step after the checkpoint's. Taking the next of `shares` computes its gradients."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    peak = args.learning_rate if "learning_rate" in args else SIZES[args.size].learning_rate
    optimizer = torch.optim.AdamW(groups, peak, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(schedule, steps=args.steps))
    parts: dict[str, Stateful] = {"model": model, "optimizer": optimizer, "schedule": scheduler}
    losses, unread, balances = [], [], any(isinstance(module, te.Router) for module in model.modules())
    if checkpoint:
        save_every = args.checkpoint_every or min(math.ceil(args.steps / 10), 100)
        checkpoint.restore(parts)
        losses += checkpoint.losses
    for step in range(len(losses) + 1, args.steps + 1):
        unread.append(next(shares))
        te.clip_grad_norm_(model, 1.0, mesh)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if balances:
            te.update_expert_bias(model, mesh)
        saving = checkpoint is not None and (step % save_every == 0 or step == args.steps)
        if saving or step % READ_EVERY[mesh.device_type] == 0 or step == args.steps:
            read, unread = summed_over_ranks(unread), []
            losses += read
            yield from read  # before the save, so that a loss that ends the job is never saved
        if checkpoint and saving:
            checkpoint.save(parts, losses)


def summed_over_ranks(shares: list[Tensor]) -> list[float]:
    # The order of the sums can depend on how many are read at once. In float64 it does not show.
    return userbuffers.all_reduce(torch.stack(shares).double()).float().tolist()


def run(
    model: nn.Module,
    shares: Iterator[Tensor],
    tokens: int,
    args: argparse.Namespace,
    mesh: DeviceMesh,
    log: TextIO | None,
    checkpoint: Checkpoint | None = None,
) -> None:
    done = steps_done(checkpoint)
    if done == args.steps:
        tell(f"{args.checkpoint} holds all {done} steps, so there is nothing left to train.")
    elif done:
        tell(f"Resuming from {args.checkpoint} after step {done}.")
    try:
        report(train(model, shares, args, mesh, checkpoint), args.steps, tokens, log, done)
    except JobError as error:
        sys.exit(f"error: {error}")
    if args.explain and dist.get_rank() == 0:
        te.explain(model)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer above 0")
    return int(text)


def job_arguments(description: str, steps: int = 100) -> argparse.ArgumentParser:
    """Those that suit any model."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--tp", type=positive, default=1, help="tensor-parallel ranks")
    parser.add_argument("--cp", type=positive, default=1, help="context-parallel ranks; the rest are data parallel")
    parser.add_argument("--recipe", choices=RECIPES, default="current", help="default: current")
    parser.add_argument("--steps", type=positive, default=steps, help=f"default: {steps}")
    parser.add_argument("--seed", type=int, default=0, help="sets the weights and the order of the data")
    parser.add_argument("--log", "--log-file", type=Path, metavar="FILE", help="JSON lines with step and loss")
    parser.add_argument("--explain", action="store_true", help="end with each layer's kernels and overlap methods")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="saves there, and resumes from what it finds")
    parser.add_argument("--checkpoint-every", type=positive, metavar="N", help="default: steps / 10, at most 100")
    return parser


def add_ep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ep", type=positive, default=1, help="data- and context-parallel ranks that share the experts"
    )


def upgrade(saved: dict[str, Any]) -> None:
    """Earlier versions had no --ep."""
    saved["options"].setdefault("--ep", 1)


def common_arguments(description: str) -> argparse.ArgumentParser:
    parser = job_arguments(description)
    parser.add_argument("--size", choices=SIZES, type=str.lower, default="tiny", help="default: tiny")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = common_arguments(__doc__)
    parser.add_argument("--experts", type=positive, help=f"in place of each MLP; a token takes {TOP_K} of them")
    add_ep(parser)
    parser.add_argument("--batch", type=positive, help="sequences per step over all ranks; default: set by --size")
    parser.add_argument("--data-seed", type=int, help="sets the order of the data alone; default: --seed")
    parser.add_argument("--data", type=Path, metavar="FILE", help="text or JSONL; default: Python's standard library")
    args = parser.parse_args()
    args.batch = args.batch or SIZES[args.size].batch
    args.data_seed = args.seed if args.data_seed is None else args.data_seed
    return args


def check_heads(args: argparse.Namespace) -> None:
    size = SIZES[args.size]
    if size.kv_heads % args.tp:
        choices = ", ".join(str(tp) for tp in range(1, size.kv_heads + 1) if size.kv_heads % tp == 0)
        raise ValueError(f"--tp {args.tp} does not divide the {size.kv_heads} KV heads. Use one of {choices}.")


def check_layout(args: argparse.Namespace, dp: int) -> None:
    check_heads(args)
    size, pieces = SIZES[args.size], args.cp * math.lcm(2, args.tp)
    if size.length % pieces:
        raise ValueError(
            f"--tp {args.tp} --cp {args.cp} cuts a sequence in {pieces}, which does not divide the {size.length} "
            f"tokens of --size {args.size}. Use another --cp."
        )
    if args.batch < dp:
        raise ValueError(f"--batch {args.batch} leaves some of {dp} data-parallel ranks idle. Use {dp} or more.")
    if args.ep > 1 and not args.experts:
        raise ValueError(f"--ep {args.ep} has no experts to share out. Add --experts, with a multiple of {args.ep}.")
    if args.experts and (args.experts % args.ep or args.experts < TOP_K):
        raise ValueError(f"--experts {args.experts} must be at least {TOP_K}, and a multiple of --ep {args.ep}.")


def open_outputs(
    args: argparse.Namespace,
    mesh: DeviceMesh,
    files: list[Path],
    documents: list[bytes],
    upgrade: Upgrade | None = None,
) -> tuple[Checkpoint | None, TextIO | None]:
    """The log comes second, so that a start that the checkpoint refuses leaves it as it was."""
    checkpoint = log = None
    if args.checkpoint_every and not args.checkpoint:
        raise ValueError(f"--checkpoint-every {args.checkpoint_every} has nowhere to save. Add --checkpoint DIR.")
    if args.checkpoint:
        options = {f"--{name.replace('_', '-')}": value for name, value in vars(args).items() if name not in MAY_CHANGE}
        options |= {"--data": text_data.fingerprint(documents), "device": mesh.device_type}
        checkpoint = Checkpoint(args.checkpoint, options, upgrade)
        make_repeatable()
    with together(f"--log {args.log} cannot be written"):
        if args.log and dist.get_rank() == 0:
            log = open_log(args.log, files, checkpoint.losses if checkpoint else [])
    return checkpoint, log


def make_repeatable() -> None:
    """Otherwise a GPU's results differ from run to run, resumed or not."""
    os.environ.setdefault(settings.ALLOW_NONDETERMINISTIC.name, "0")
    if not settings.ALLOW_NONDETERMINISTIC():
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def steps_done(checkpoint: Checkpoint | None) -> int:
    return len(checkpoint.losses) if checkpoint else 0


def layout_of(mesh: DeviceMesh, ep: int) -> str:
    dp, cp, tp = mesh.shape
    return f"{mesh.device_type}: DP={dp} x CP={cp} x TP={tp}" + f", EP={ep}" * (ep > 1)


def main() -> None:
    args = parse_arguments()
    size = SIZES[args.size]
    try:
        mesh = te.init_distributed(tp=args.tp, cp=args.cp, ep=args.ep)
        text = text_data.read_text(args.data, tell) if args.data else text_data.standard_library()
        check_layout(args, mesh["dp"].size())
        checkpoint, log = open_outputs(args, mesh, [args.data] if args.data else [], [text], upgrade)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    model_name = f"{args.size} model" + (f" with {args.experts} experts" if args.experts else "")
    tell(f"{model_name}, {args.recipe}, {layout_of(mesh, args.ep)}; {len(text):,} bytes")
    torch.manual_seed(args.seed)
    model = Llama(size, mesh.device_type, mesh, args.experts)
    batches = text_data.batches(text, args.batch, size.length, args.data_seed, mesh.device_type)
    unseen = itertools.islice(batches, steps_done(checkpoint), None)
    shares = (compute_gradients(model, windows, args.recipe, mesh) for windows in unseen)
    run(model, shares, args.batch * size.length, args, mesh, log, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
