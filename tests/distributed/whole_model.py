"""Two optimizer steps of a small language model under any layout, with a resume between them.

torchrun --nproc-per-node 8 -m tests.distributed.whole_model FOLDER
"""

import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from distfp8.serialization.model import ModelState
from distfp8.serialization.pieces import Held

RECIPES = {"fp32": None, "current": Float8CurrentScaling(), "delayed": DelayedScaling(margin=2, warmup_steps=1)}
SIZES = {"even": (64, 40), "uneven": (63, 37)}  # features and words; FSDP2 cuts the odd ones unevenly
DOCUMENTS = [[[37, 5], [3], [20, 1, 30], [17]], [[9], [41, 22], [2, 2], [13, 31]]]  # by replica and microbatch
MAX_NORM = 0.1


class Model(nn.Module):
    def __init__(self, sizes, tp, cp):
        super().__init__()
        (hidden, self.words), self.tp = SIZES[sizes], tp
        small = functools.partial(nn.init.normal_, std=0.1)
        common = {"tp_group": tp, "sequence_parallel": True, "init_method": small, "device": "cpu"}
        self.embedding = te.VocabParallelEmbedding(self.words, hidden, **common)
        common |= {"num_gqa_groups": 2, "kv_channels": 16, "activation": "swiglu", "set_parallel_mode": True}
        common |= {"hidden_dropout": 0, "attention_dropout": 0}
        self.layers = nn.ModuleList(
            te.TransformerLayer(hidden, 96, 4, fuse_qkv_params=i, **common) for i in (False, True)
        )
        self.norm = te.RMSNorm(hidden, device="cpu")
        self.head = self.embedding.output_layer(tied=sizes == "uneven")
        for layer in (*self.layers, self.head):
            layer.set_context_parallel_group(cp)
        self.angles = te.RotaryPositionEmbedding(16)(64)

    def forward(self, ids, target, layout, count):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles.to(x.device), layout=layout)
        options = {"dist_process_group": self.tp, "vocab_size": self.words, "token_count": count}
        return te.parallel_cross_entropy(self.head(self.norm(x)), target, 0.1, **options)


def group_of(mesh, name):
    return None if mesh is None else mesh.get_group(name)


def build(sizes, recipe, mesh, device, seed):
    torch.manual_seed(seed)
    model = Model(sizes, group_of(mesh, "tp"), group_of(mesh, "cp")).to(device)
    if mesh is not None and mesh["dp"].size() > 1:
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
        if recipe == "current":
            te.enable_fp8_all_gather(model)
    return model, torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)


def microbatches(step, words, mesh, device):
    """This rank's. Fewer than two replicas take more."""
    generator, batches = torch.Generator().manual_seed(step), []
    replica, replicas, tp = (0, 1, 1) if mesh is None else (mesh["dp"].get_local_rank(), *mesh.shape[::2])
    for owner, lengths in [(owner, lengths) for owner, each in enumerate(DOCUMENTS) for lengths in each]:
        ids, target = torch.randint(words, (2, sum(lengths), 2), generator=generator)
        target[torch.rand(target.shape, generator=generator) < 0.2] = -100
        if owner % replicas == replica:
            layout = te.SequenceLayout(lengths, group_of(mesh, "cp"), multiple_of=tp)
            batches.append((layout.shard(ids).to(device), layout.shard(target, fill=-100).to(device), layout))
    return batches


def pieces(model, of):
    """By parameter, the whole's shape and this rank's boxes of `of(parameter)`."""
    shardings = ModelState(model).shardings
    held = {name: Held.of(of(each), shardings.get(each)) for name, each in model.named_parameters()}
    return {
        name: (each.shape, {at: box.cpu().clone() for at, box in each.boxes.items()}) for name, each in held.items()
    }


def step(number, model, optimizer, recipe, mesh, device):
    batches, loss = microbatches(number, model.words, mesh, device), 0
    count = te.global_token_count([target for _, target, _ in batches], mesh)
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, recipe is not None), te.autocast(recipe is not None, recipe=recipe):
            share = model(*batch, count)
        share.backward()
        loss += share.item()
    if mesh is None:
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    else:
        te.sync_gradients(model, mesh)
        norm = te.clip_grad_norm_(model, MAX_NORM, mesh)
    gradients, before = pieces(model, lambda each: each.grad), {p: p.detach().clone() for p in model.parameters()}
    optimizer.step()
    optimizer.zero_grad()
    changes = pieces(model, lambda each: each.detach() - before[each])
    return {"loss": loss, "norm": norm.item(), "gradients": gradients, "changes": changes}


def train(sizes, recipe, device, mesh=None, folder=None):
    """Each step's results. With a folder, the second is taken by a new model that resumes from it."""
    model, optimizer = build(sizes, recipe, mesh, device, seed=0)
    first = step(0, model, optimizer, RECIPES[recipe], mesh, device)
    if folder is not None:
        dcp.save(te.sharded_state_dict(model, optimizer), checkpoint_id=folder)
        model, optimizer = build(sizes, recipe, mesh, device, seed=1)
        te.load_sharded_checkpoint(folder, model, optimizer)
    return [first, step(1, model, optimizer, RECIPES[recipe], mesh, device)]


if __name__ == "__main__":
    folder, mesh = Path(sys.argv[1]), te.init_distributed(tp=2, cp=2)
    results = {recipe: train("uneven", recipe, "cpu", mesh, folder / recipe) for recipe in RECIPES}
    torch.save(results, folder / f"{dist.get_rank()}.pt")
