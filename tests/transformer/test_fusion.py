"""What a layer fuses and saves, against its children called one by one."""

import copy
import itertools

import pytest
import torch

import distfp8 as te
from tests.helpers import error
from tests.quantization.model import all_same, randn, step
from tests.tensor_parallel.compare import RECIPES, seeded

recipes = pytest.mark.parametrize("recipe", [None, "current", "delayed", "block"])
LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "fuse_qkv_params": True}


def layer_of(device, dropout=0.0, **options):
    sizes = {"hidden_size": 128, "ffn_hidden_size": 192, "num_attention_heads": 2, "num_gqa_groups": 1}
    return seeded(te.TransformerLayer, **sizes, hidden_dropout=dropout, attention_dropout=0.0, device=device, **options)


def children(layer):
    return {name: module for name, module in layer.named_modules() if name}


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("options", [{}, LLAMA], ids=["default", "llama"])
def test_a_child_with_a_hook_is_called_and_changes_nothing(device, dropout, options):
    layer, x = layer_of(device, dropout, **options), randn(9, 2, 128, device=device, seed=0)
    rotary = te.RotaryPositionEmbedding(64).to(device)(9)

    def results():
        torch.manual_seed(0)
        return step(layer, x, None, call=lambda x: layer(x, rotary_pos_emb=rotary))

    fused = results()
    kinds = ("forward_hook", "forward_pre_hook", "full_backward_hook")
    for (name, child), kind in itertools.product(children(layer).items(), kinds):
        calls = []
        with getattr(child, f"register_{kind}")(lambda *_, calls=calls: calls.append(1)):
            apart = results()
        assert calls == [1], (name, kind)
        assert error(torch.cat([t.flatten() for t in apart]), torch.cat([t.flatten() for t in fused])) < 1e-5, name


def test_global_hooks_wrappers_and_patched_forwards_are_called(device):
    layer, x, seen = layer_of(device), randn(9, 2, 128, device=device, seed=0), []
    want = layer(x)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(x)
    assert set(seen) == set(layer.modules())
    attention, mlp, calls = layer.self_attention, layer.layernorm_mlp.forward, []

    class Wrapper(torch.nn.Sequential):
        def forward(self, *args):
            calls.append("wrapper")
            return self[0](*args)

    attention.proj = Wrapper(attention.proj)
    layer.layernorm_mlp.forward = lambda *args: calls.append("patch") or mlp(*args)
    assert error(layer(x), want) < 1e-6 and calls == ["wrapper", "patch"]


@recipes
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_the_fused_mlp_is_its_parts_in_a_row(device, recipe, activation):
    mlp = seeded(te.LayerNormMLP, hidden_size=160, ffn_hidden_size=200, activation=activation, device=device)
    norm = te.LayerNorm(160, device=device)
    fc1, fc2 = (te.Linear(*reversed(weight.shape), device=device) for weight in (mlp.fc1_weight, mlp.fc2_weight))
    parts = torch.nn.ModuleList([norm, fc1, fc2])
    for ours, theirs in zip(mlp.parameters(), parts.parameters()):
        theirs.data.copy_(ours)

    def in_a_row(x):
        h = fc1(norm(x))
        gate, up = h.chunk(2, 1)
        return fc2(
            torch.nn.functional.gelu(h, approximate="tanh") if activation == "gelu" else gate.sigmoid() * gate * up
        )

    x, dy = randn(2, 150, 160, device=device, seed=0)
    for _ in range(2):
        got, want = step(mlp, x, RECIPES[recipe], dy), step(parts, x, RECIPES[recipe], dy, call=in_a_row)
    # A value on the edge between two FP8 numbers may fall either way. A wrong scale or plane costs 0.03 or more.
    assert max(map(error, got, want)) < (1e-5 if recipe is None else 0.01)


def saved_bytes(layer, x, recipe, **call):
    """By element size, without the parameters and the arguments."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t), te.autocast(recipe=RECIPES[recipe]):
        layer(x, **call)
    given = {tensor.untyped_storage().data_ptr() for tensor in (x, *layer.parameters(), *call.values())}
    kept = [tensor for address, tensor in storages.items() if address not in given]
    return {size: sum(t.untyped_storage().nbytes() for t in kept if t.element_size() == size) for size in (1, 2, 4)}


@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
@pytest.mark.parametrize(("layout", "batch"), [("sbhd", 1), ("sbhd", 2), ("bshd", 2)])
def test_a_layer_saves_fp8_weights_and_what_cannot_be_made_again(device, recipe, layout, batch):
    layer = layer_of(device, **LLAMA, attn_input_format=layout, params_dtype=torch.bfloat16)
    x = randn(*((64, batch) if layout == "sbhd" else (batch, 64)), 128, device=device, seed=0).bfloat16()
    found = saved_bytes(layer, x.requires_grad_(), recipe, rotary_pos_emb=te.RotaryPositionEmbedding(64).to(device)(64))
    qkv, attended, mlp_input, activation_input = 256, 128, 128, 384
    assert found[1] == sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
    assert found[2] == 2 * 64 * batch * (qkv + attended + mlp_input + activation_input)
    assert found[4] < 0.02 * found[2]


@pytest.mark.parametrize(("trains", "flows"), [(True, False), (False, True), (True, True)])
def test_a_linear_saves_only_for_the_gradients_that_are_wanted(device, trains, flows):
    layer = te.Linear(32, 48, device=device, params_dtype=torch.bfloat16).requires_grad_(trains)
    found = saved_bytes(layer, torch.ones(64, 32, device=device).bfloat16().requires_grad_(flows), "current")
    assert found[1] == trains * 64 * 32 + flows * 48 * 32 and found[2] == 0


def own_shard_is_saved(group, device):
    options = {"parallel_mode": "column", "sequence_parallel": True, "tp_group": group, "device": device}
    return saved_bytes(te.Linear(32, 96, **options), torch.ones(10, 32, device=device), "block")[1]


def test_sequence_parallelism_saves_the_local_tokens_alone(ranks):
    assert ranks.run(3, own_shard_is_saved) == [10 * 32] * 3


@recipes
def test_saving_the_original_input_changes_no_bit(device, recipe):
    layer, x = te.Linear(40, 24, device=device), randn(33, 40, device=device, seed=0)
    twin = copy.deepcopy(layer)
    twin.save_original_input = True
    for _ in range(2):
        assert all_same(step(twin, x, RECIPES[recipe]), step(layer, x, RECIPES[recipe]))
