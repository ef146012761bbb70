"""PEFT's LoRA under the tensor-parallel styles."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import distfp8 as te
from distfp8 import ColwiseParallel, RowwiseParallel
from tests.distributed.test_gradients import whole
from tests.helpers import error
from tests.quantization.model import mesh_of, randn

peft = pytest.importorskip("peft")


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(device)


def adapted(model, *names, kind=None):
    config = peft.LoraConfig(r=4, target_modules=list(names), init_lora_weights=False)
    if kind is not None:
        config._register_custom_module({kind: peft.tuners.lora.Linear})
    return peft.inject_adapter_in_model(config, model)


def split_with_the_layers(group, device, sequence):
    mesh, plain = mesh_of(2, 1), adapted(mlp(device), "0", "2")
    outer = Shard(0) if sequence else Replicate()
    plan = dict.fromkeys(("0.base_layer", "0.lora_B.default"), ColwiseParallel(input_layouts=outer))
    plan |= dict.fromkeys(("2.base_layer", "2.lora_A.default"), RowwiseParallel(output_layouts=outer))
    model, x = parallelize_module(copy.deepcopy(plain), mesh["tp"], plan), randn(8, 16, device=device, seed=1)
    plain(x).square().sum().backward()
    own = x.chunk(2)[mesh["dp"].get_local_rank()]
    model(own.chunk(2)[mesh["tp"].get_local_rank()] if sequence else own).square().sum().backward()
    te.sync_gradients(model, mesh)
    pairs = zip(model.parameters(), plain.parameters())
    return [error(whole(ours.grad), theirs.grad) for ours, theirs in pairs if theirs.requires_grad]


@pytest.mark.parametrize("sequence", [False, True])
def test_adapters_that_are_split_with_their_layers_get_one_ranks_gradients(ranks, sequence):
    for errors in ranks.run(4, split_with_the_layers, sequence):
        assert len(errors) == 4 and max(errors) < 1e-5


def added_late(group, device):
    mesh = mesh_of(2, 1)["tp"]
    for layer in (
        parallelize_module(nn.Linear(16, 16, device=device), mesh, ColwiseParallel()),
        parallelize_module(nn.Linear(16, 16, device=device), mesh, RowwiseParallel()),
        parallelize_module(nn.Embedding(16, 16, device=device), mesh, ColwiseParallel()),
        te.Linear(16, 16, parallel_mode="row", tp_group=mesh.get_group(), device=device),
    ):
        model = nn.Sequential(layer)
        with pytest.raises(ValueError, match=r"PEFT cannot adapt .* split over tensor-parallel ranks"):
            adapted(model, "0", kind=te.Linear if type(layer) is te.Linear else None)
        assert model[0] is layer
    beside = parallelize_module(mlp(device), mesh, {"0": ColwiseParallel(output_layouts=Replicate())})
    assert hasattr(adapted(beside, "2")[2], "lora_A")


def test_an_adapter_on_a_split_layer_is_refused(ranks):
    ranks.run(4, added_late)
