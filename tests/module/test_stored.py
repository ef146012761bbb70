"""`quantized_model_init`."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch

import distfp8 as te
from tests.helpers import error
from tests.module.test_state_dict import through_safetensors, through_torch
from tests.quantization.model import E4M3, all_same, parallel_pair, randn, step
from tests.tensor_parallel.compare import RECIPES

SAMPLES = Path(__file__).parents[1] / "data" / "checkpoints"
storages = pytest.mark.parametrize("storage", ["current", "block"])


def pair(build, storage, **options):
    """The same weights in FP8, and frozen in full precision."""
    torch.manual_seed(0)
    with te.quantized_model_init(recipe=RECIPES[storage], **options):
        stored = build()
    torch.manual_seed(0)
    plain = build()
    for parameter in plain.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    return stored, plain


def transformer(device):
    return lambda: te.TransformerLayer(150, 140, 3, hidden_dropout=0.0, attention_dropout=0.0, device=device)


@storages
def test_under_its_own_recipe_it_gives_the_bits_of_a_frozen_layer(device, storage, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    (stored, plain), x = pair(transformer(device), storage), randn(9, 2, 150, device=device, seed=0)
    assert all((p.dtype == E4M3) == (p.dim() == 2) == (not p.requires_grad) for p in stored.parameters())
    assert all_same(step(stored, x, RECIPES[storage]), step(plain, x, RECIPES[storage]))


@storages
@pytest.mark.parametrize("recipe", [None, "current", "delayed", "block"])
def test_gradients_pass_under_any_recipe_and_under_none(device, storage, recipe):
    stored, plain = pair(lambda: te.Linear(150, 140, device=device), storage)
    x, dy = randn(40, 150, device=device, seed=2), randn(40, 140, device=device, seed=1)
    for _ in range(2):
        got = step(stored, x, RECIPES[recipe], dy)
    assert all(0.02 < error(*both) < 0.08 for both in zip(got[:2], step(plain, x, None, dy)))


@storages
def test_it_compiles_whole(device, storage):
    torch._dynamo.reset()
    layer, x = pair(lambda: te.LayerNormLinear(20, 30, device=device), storage)[0], randn(9, 20, device=device, seed=0)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert all_same(step(layer, x, RECIPES[storage], call=compiled), step(layer, x, RECIPES[storage]))


def parallel(group, device, storage):
    (stored, plain), x = pair(lambda: parallel_pair(group, device), storage), randn(5, 16, device=device, seed=0)
    return all_same(step(stored, x, RECIPES[storage]), step(plain, x, RECIPES[storage]))


@storages
def test_tensor_parallel_shards_are_stored_too(ranks, storage):
    assert all(ranks.run(3, parallel, storage))


@storages
def test_changing_dtype_or_device_keeps_the_bytes_and_scales(device, storage):
    layer = pair(lambda: te.Linear(20, 30, device=device), storage)[0]
    moved = copy.deepcopy(layer).bfloat16().cpu().to(device, torch.float16)
    assert moved.bias.dtype == torch.float16
    assert all_same([moved.weight, moved.weight_scale_inv], [layer.weight, layer.weight_scale_inv])


@storages
@pytest.mark.parametrize("store", [through_safetensors, through_torch])
def test_state_dicts_load_between_all_forms(device, storage, store):
    (stored, plain), other = pair(transformer(device), storage), "block" if storage == "current" else "current"
    with te.fp8_model_init(recipe=RECIPES[storage]):
        empty = transformer("meta")()
    for source in (stored, plain):
        loaded = copy.deepcopy(empty).to_empty(device=device)
        loaded.load_state_dict(store(source.state_dict()))
        assert all_same(loaded.state_dict(), stored.state_dict())
    recast, back = pair(transformer(device), other)[0], transformer(device)()
    for target, source, high in [(back, stored, 0.03), (recast, stored, None), (back, recast, 0.06)]:  # rounded twice
        target.load_state_dict(store(source.state_dict()))
        weights = [(p, q) for p, q in zip(back.parameters(), plain.parameters()) if p.dim() == 2]
        errors = [error(*both) for both in weights]
        assert high is None or 0.02 < min(errors) <= max(errors) < high


def test_assigning_to_a_layer_on_the_meta_device_keeps_its_form(device):
    stored, plain = pair(lambda: te.Linear(8, 4, device=device, params_dtype=torch.bfloat16), "current")
    for target, source in zip(pair(lambda: te.Linear(8, 4, device="meta").bfloat16(), "current"), (plain, stored)):
        dtype = target.weight.dtype
        target.load_state_dict(source.state_dict(), assign=True)
        assert target.weight.dtype == dtype
        assert error(*(layer(torch.eye(8, device=device).bfloat16()) for layer in (target, plain))) < 0.04


@storages
def test_the_released_samples_load(device, storage):
    layer = te.Linear(130, 2, bias=False, device=device)
    layer.load_state_dict(safetensors.torch.load_file(SAMPLES / f"linear_stored_{storage}.safetensors"))
    assert error(layer.weight, torch.linspace(-1, 3, 260).view(2, 130)) < 0.03


def test_initial_values_are_kept_on_request(device):
    stored, plain = pair(lambda: te.Linear(8, 4, device=device), "current", preserve_high_precision_init_val=True)
    assert torch.equal(stored.weight.get_high_precision_init_val(), plain.weight.cpu())
    stored.weight.clear_high_precision_init_val()
    assert stored.weight.get_high_precision_init_val() is None


def test_mistakes_name_their_cause(device):
    stored, plain = pair(lambda: te.Linear(8, 4, device=device), "current")
    state, before = stored.state_dict(), plain.weight.clone()
    for scales, message in [(None, "is missing"), (torch.ones(3), "has shape"), (torch.tensor(0.0), "above 0")]:
        broken = {key: value for key, value in (state | {"weight_scale_inv": scales}).items() if value is not None}
        with pytest.raises(ValueError, match=f"weight_scale_inv.*{message}"):
            plain.load_state_dict(broken)
    assert torch.equal(plain.weight, before)
    with pytest.raises(ValueError, match="cannot be trained"):
        stored.requires_grad_()(torch.ones(2, 8, device=device))


def stored_mlp(device, **options):
    with te.fp8_model_init():
        return torch.nn.Sequential(*(te.Linear(*sizes, device=device, **options) for sizes in ((8, 12), (12, 8))))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("copied", [False, True])
def test_an_optimizer_that_would_never_move_them_refuses_before_its_step(device, bias, copied):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 8, device=device), stored_mlp(device, bias=bias))
    model = copy.deepcopy(model) if copied else model
    optimizer, before = torch.optim.AdamW(model.parameters()), model[0].weight.clone()
    model(torch.arange(5, device=device)).sum().backward()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"quantized_model_init.*build the model outside"):
            optimizer.step()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("way", ["adapter_alone", "all_parameters", "frozen_base"])
def test_what_is_added_to_a_frozen_base_trains(device, way):
    base, x = stored_mlp(device), torch.randn(5, 8, device=device)
    sizes = [(8, 8)] if way == "frozen_base" else [(8, 2), (2, 12)]
    added = torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False, device=device) for each in sizes))
    if way == "frozen_base":
        base.requires_grad_(False)
    optimizer = torch.optim.SGD([*added.parameters(), *([] if way == "adapter_alone" else base.parameters())], 0.1)
    (added(base(x)) if way == "frozen_base" else base[1](base[0](x) + added(x))).square().sum().backward()
    want = added[0].weight - 0.1 * added[0].weight.grad
    optimizer.step()
    assert added[0].weight.grad.any() and error(added[0].weight, want) < 1e-6
