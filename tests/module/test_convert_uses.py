"""What programs do with an nn.Linear besides calling it on a plain tensor."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.doctor.test_explain import explained
from tests.helpers import same_bits


@pytest.mark.parametrize("kind", ["converted", "linear", "mlp"])
def test_reset_parameters_restarts_delayed_scaling(device, kind):
    def build():
        if kind == "converted":
            return te.convert(nn.Linear(16, 16, device=device), DelayedScaling())
        return (te.Linear if kind == "linear" else te.LayerNormMLP)(16, 16, device=device)

    def step(layer):
        if kind == "converted":
            y = layer(x)
        else:
            with te.autocast(recipe=DelayedScaling()):
                y = layer(x)
        y.sum().backward()
        return y

    used, fresh, x = build(), build(), torch.randn(16, 16, device=device)
    used.load_state_dict({name: each / 100 for name, each in used.named_parameters()})
    step(used), step(used)
    used.reset_parameters()
    fresh.load_state_dict(dict(used.named_parameters()))
    assert all(same_bits(step(used), step(fresh)) for _ in range(2))


def test_a_linear_that_is_left_out_drops_its_stored_scales():
    def build(**options):
        model = nn.ModuleDict({"body": nn.Linear(4, 4), "lm_head": nn.Linear(4, 4)})
        return te.convert(model, DelayedScaling(), **options)

    state = build(filter=lambda *_: True).state_dict()
    state["lm_head.fp8_scale"] *= 2
    for model in (build(), copy.deepcopy(build()), pickle.loads(pickle.dumps(build()))):
        model.load_state_dict(state)
        assert same_bits(model.lm_head.weight, state["lm_head.weight"])
    te.convert(model, DelayedScaling(), filter=lambda *_: True).load_state_dict(state)
    assert same_bits(model.state_dict()["lm_head.fp8_scale"], state["lm_head.fp8_scale"])


def test_a_subclass_that_multiplies_in_its_own_way_counts_against_the_share():
    class Einsum(nn.Linear):
        def forward(self, x):
            return torch.einsum("bi,oi->bo", x, self.weight)

    model = te.convert(nn.Sequential(nn.Linear(16, 16), Einsum(16, 48)))
    model(torch.randn(4, 16))
    assert explained(model)[1] == 25


def test_a_jagged_tensor_gives_what_its_tokens_do(device):
    layer, tokens = te.convert(nn.Linear(16, 16, device=device)), torch.randn(5, 16, device=device, requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, 2, 5], device=device))
    got, want = (layer(x) + x).values(), layer(tokens) + tokens
    grads = [torch.autograd.grad(each.square().sum(), [tokens, *layer.parameters()]) for each in (got, want)]
    assert same_bits(got, want) and all(map(same_bits, *grads))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_another_nested_tensor_is_refused():
    with pytest.raises(ValueError, match=r"layout=torch.jagged"):
        te.convert(nn.Linear(16, 16))(torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(3, 16)]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.* is deprecated")
def test_a_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch.jit.trace cannot record"):
        torch.jit.trace(te.convert(nn.Sequential(nn.Linear(16, 16))), torch.ones(2, 16))
