"""A small model with experts under any layout, and the one rank's model to compare it with."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import distfp8 as te
from tests.helpers import error

EXPERTS, HIDDEN, INNER, TOKENS, MAX_NORM = 12, 16, 32, 24, 0.01
EXACT = 1e-9  # in FP64
CLIPPED = 1e-6  # the norm is in FP32
SPLIT = {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}  # by tensor parallelism, in one MLP


class Layout(NamedTuple):
    tp: int = 1
    cp: int = 1
    ep: int = 1
    split: bool = False  # each expert, over the tensor-parallel ranks
    sequence: bool = False

    def __str__(self):
        return "-".join(
            f"{name}{'' if on is True else on}" for name, on in self._asdict().items() if on is True or on > 1
        )


@functools.cache
def mesh_of(tp=1, cp=1, ep=1):
    return te.init_distributed(tp=tp, cp=cp, ep=ep)


class Block(nn.Module):
    def __init__(self, device, dtype, tp=None, ep=None, split=False, sequence=False, **options):
        super().__init__()
        init = functools.partial(nn.init.normal_, std=0.3)
        common = {"tp_group": tp, "sequence_parallel": sequence, "activation": "swiglu", "bias": True}
        common |= {"init_method": init, "output_layer_init_method": init, "params_dtype": dtype, "device": device}
        self.mlp = te.LayerNormMLP(HIDDEN, INNER, set_parallel_mode=True, **common)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False, device=device, dtype=dtype)
        self.experts = te.Experts(EXPERTS, HIDDEN, INNER, ep_group=ep, set_parallel_mode=split, **common, **options)

    def forward(self, x):
        x = x + self.mlp(x)
        weights, index = self.router(x).softmax(-1).topk(3)
        return x + self.experts(x, index, weights)


def built(device, layout=None, seed=0, dtype=torch.float64, **options):
    """The model, and its mesh. Without a layout it is one rank's."""
    mesh = None if layout is None else mesh_of(*layout[:3])
    if layout is not None:
        groups = {"tp": mesh.get_group("tp"), "ep": mesh.get_group("ep")}
        options = groups | {"split": layout.split, "sequence": layout.sequence} | options
    torch.manual_seed(seed)
    model = Block(device, dtype, **options)
    if mesh is not None:
        model.experts.set_context_parallel_group(mesh.get_group("cp"))
    return model, mesh


def shard(model, mesh, rest=None, **options):
    fully_shard(model.experts, mesh=mesh["expert_dp"], **options)
    return fully_shard(model, mesh=mesh["dp"] if rest is None else rest)


def loss_of(model, number, mesh=None):
    """The sum over this rank's part of that batch."""
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(number), dtype=torch.float64)
    if mesh is not None:
        tp = model.mlp.tp_size
        x = x.chunk(mesh.size() // tp)[dist.get_rank() // tp]
        x = x.chunk(tp)[dist.get_rank() % tp] if model.mlp.sequence_parallel else x
    weight = model.mlp.fc1_weight
    return model(x.to(weight.device, weight.dtype)).sin().sum()


def own_part(model, name, whole):
    """What this rank of `model` has of a tensor of the whole model's, before FSDP2 shards it."""
    path, _, name = name.rpartition(".")
    layer = model.get_submodule(path)
    stacked = hasattr(layer, "local_experts")
    whole = whole[layer.local_experts] if stacked else whole
    if name not in getattr(layer, "sharded_parameters", ()):
        return whole
    dim = SPLIT[name] + stacked
    sections = whole.chunk(2 if name.startswith("fc1") else 1, dim)
    return torch.cat([each.chunk(layer.tp_size, dim)[layer.tp_group.rank()] for each in sections], dim)


def gradient(parameter):
    return getattr(parameter, "main_grad", parameter.grad)


def assert_matches(model, whole, of=lambda parameter: parameter, limit=EXACT):
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        got = of(ours).full_tensor() if isinstance(of(ours), DTensor) else of(ours)
        assert (found := error(got, own_part(model, name, of(theirs)))) <= limit, (name, found)


def by_type(model):
    """On a GPU torch updates a group of parameters at once, and then cannot mix DTensors with others."""
    kinds = dict.fromkeys(map(type, model.parameters()))
    return [{"params": [each for each in model.parameters() if type(each) is kind]} for kind in kinds]


def assert_trains_alike(model, whole, mesh, divisor=1, syncs=True, loss=loss_of):
    """Two steps of two microbatches. `divisor` is that of the mean that the ranks take."""
    optimizers = [torch.optim.SGD(by_type(each), 1.0, momentum=0.9, foreach=True) for each in (model, whole)]
    for step, limit in enumerate((EXACT, CLIPPED)):
        for number in (2 * step, 2 * step + 1):
            loss(model, number, mesh).backward()
            (loss_of(whole, number) / divisor).backward()
            for _ in range(syncs * (step + number % 2)):  # after none, one or both microbatches, and twice
                te.sync_gradients(model, mesh)
        assert_matches(model, whole, gradient, limit)
        norm = te.clip_grad_norm_(model, MAX_NORM, mesh)
        assert error(norm, nn.utils.clip_grad_norm_(whole.parameters(), MAX_NORM)) < CLIPPED
        assert_matches(model, whole, gradient, CLIPPED)
        fused = [each for each in model.parameters() if hasattr(each, "main_grad")]
        for each in fused:
            each.grad = each.main_grad.clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for each in fused:
            each.main_grad.zero_()
        assert_matches(model, whole, limit=CLIPPED)
