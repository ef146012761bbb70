import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from tests.helpers import same_bits


def model(device, **options):
    torch.manual_seed(1)
    return torch.nn.Sequential(
        te.TransformerLayer(16, 24, 2, hidden_dropout=0, attention_dropout=0, device=device, **options),
        te.RMSNorm(16, zero_centered_gamma=True, device=device),
        te.Linear(16, 7, bias=False, parameters_split={"a": 3, "b": 4}, device=device),
    )


def reset(modules):
    for module in modules.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return modules


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    assert all(same_bits(got[name], want[name]) for name in want)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("to_empty", [False, True])
def test_a_model_built_on_meta_resets_to_the_one_built_in_place(to_empty, stored):
    with te.quantized_model_init(stored):
        want, late = model(None), model("meta")
    assert all(tensor.is_meta for tensor in late.state_dict().values())
    device = want[1].weight.device
    assert_same_state(reset(late.to_empty(device=device) if to_empty else late).state_dict(), want.state_dict())
    assert late[2].a_bias.device == device
    x = torch.randn(5, 2, 16, device=device)
    with te.autocast():
        assert same_bits(late(x), want(x))


def test_a_layer_stays_on_meta_while_that_is_the_default_or_it_is_told_to():
    with torch.device("meta"):
        layer = reset(te.LayerNormLinear(4, 4))
    layer.reset_parameters(defer_init=True)
    assert all(parameter.is_meta for parameter in layer.parameters())
    with pytest.raises(ValueError, match="reset_parameters"):
        layer(torch.ones(2, 4))


def test_new_parameters_keep_the_tags_that_trainers_read():
    def build(device):
        return te.LayerNormMLP(8, 16, tp_size=2, set_parallel_mode=True, sequence_parallel=True, device=device)

    def tags(layer):
        return {name: vars(parameter) for name, parameter in layer.named_parameters()}

    want, assigned = build("cpu"), build("meta")
    assigned.load_state_dict(want.state_dict(), assign=True)
    assert tags(want)["fc2_weight"]["partition_dim"] == 1 and tags(want)["fc2_bias"]["sequence_parallel"]
    for layer in (assigned, reset(build("meta")), build("meta").to_empty(device="cpu"), copy.deepcopy(want)):
        assert tags(layer) == tags(want)


def sharded_then_reset(group, device, to_empty):
    want, late = model(device), model("meta")
    fully_shard(late, mesh=DeviceMesh.from_group(group, device))
    reset(late.to_empty(device=device) if to_empty else late)
    assert_same_state({name: each.full_tensor() for name, each in late.state_dict().items()}, want.state_dict())
    x = torch.randn(5, 2, 16, device=device)
    got = late(x)
    got.sum().backward()
    assert same_bits(got, want(x)) and all(parameter.grad is not None for parameter in late.parameters())


@pytest.mark.parametrize("to_empty", [False, True])
def test_fsdp2_shards_on_meta_and_resets_to_the_unsharded_model(ranks, to_empty):
    ranks.run(3, sharded_then_reset, to_empty)
