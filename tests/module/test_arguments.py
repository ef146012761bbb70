"""The layers' rarer arguments."""

import functools
import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.kernels import gemm
from distfp8.tensor_parallel import overlapped
from tests.helpers import error, same_bits
from tests.tensor_parallel.compare import run, seeded
from userbuffers import plan

MLP = functools.partial(te.LayerNormMLP, 32, 48, init_method=torch.nn.init.normal_)
ORDERS = json.loads((Path(__file__).parents[1] / "data/te/arguments.json").read_text())


@pytest.mark.parametrize("name", ORDERS)
def test_a_constructor_takes_transformer_engines_arguments_in_its_order(name):
    theirs = ORDERS[name].split()
    assert list(inspect.signature(getattr(te, name)).bind(*theirs).arguments.items()) == list(zip(theirs, theirs))


class PlainClampedMLP(torch.nn.Module):
    def __init__(self, layer, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
        super().__init__()
        self.constants = limit, alpha, glu_linear_offset
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, torch.nn.Parameter(parameter.detach().clone()))

    def forward(self, x):
        limit, alpha, offset = self.constants
        x = functional.layer_norm(x, x.shape[-1:], self.layer_norm_weight, self.layer_norm_bias)
        gate, up = functional.linear(x, self.fc1_weight, self.fc1_bias).chunk(2, -1)
        assert (gate > limit).any() and (up > limit).any() and (up < -limit).any()
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return functional.linear(gate * torch.sigmoid(alpha * gate) * (up + offset), self.fc2_weight, self.fc2_bias)


@pytest.mark.parametrize("parameters", [None, {"limit": 2}, {"limit": 3.0, "alpha": 1.0, "glu_linear_offset": -0.5}])
def test_clamped_swiglu_matches_its_formula(device, parameters):
    layer = seeded(MLP, device=device, activation="clamped_swiglu", activation_params=parameters)
    x, dy = torch.randn(2, 40, 32, device=device)
    want = run(PlainClampedMLP(layer, **parameters or {}), x, dy)
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        assert max(error(value, want[name]) for name, value in run(each, x, dy).items()) < 1e-4


@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
def test_in_fp8_swiglu_with_no_clamp_is_swiglu(device, recipe):
    x, dy = torch.randn(2, 40, 32, device=device)
    unclamped = {"limit": torch.inf, "alpha": 1, "glu_linear_offset": 0}
    ours = seeded(MLP, device=device, activation="clamped_swiglu", activation_params=unclamped)
    fused = seeded(MLP, device=device, activation="swiglu")
    got, want, exact = run(ours, x, dy, recipe), run(fused, x, dy, recipe), run(fused, x, dy)
    for name in ("output", "input", "fc1_weight", "fc2_weight"):
        assert 0.01 < error(got[name], exact[name]) < 1.15 * error(want[name], exact[name]), name


def test_the_clamp_does_not_hide_an_overflow(device):
    layer = seeded(MLP, device=device, activation="clamped_swiglu")
    layer.fc1_bias.data[0] = torch.inf
    assert not layer(torch.randn(3, 32, device=device)).isfinite().any()


def compare_checkpointed(device, recipe, wrap=lambda layer: layer, **options):
    x, dy = torch.randn(2, 20, 2, 32, device=device)
    plain, ours = (seeded(MLP, device=device, activation="swiglu", checkpoint=on, **options) for on in (False, True))
    ours.forward = wrap(ours.forward)
    want, got = run(plain, x, dy, recipe), run(ours, x, dy, recipe)
    assert all(same_bits(got[name], want[name]) for name in want)


WRAPS = {
    "alone": lambda forward: forward,
    "reentrant": lambda forward: functools.partial(checkpoint, forward, use_reentrant=True),
    "nested": lambda forward: functools.partial(checkpoint, forward, use_reentrant=False),
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("recipe", [None, "current", "delayed", "block"])
def test_the_mlps_checkpoint_changes_no_bit(device, recipe, wrap):
    compare_checkpointed(device, recipe, WRAPS[wrap])


def test_the_mlps_checkpoint_compiles_whole(device):
    compare_checkpointed(device, "delayed", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))


def checkpointed_in_parallel(group, device):
    for sequence, recipe in ((False, "current"), (True, "current"), (True, "delayed")):
        compare_checkpointed(device, recipe, tp_group=group, set_parallel_mode=True, sequence_parallel=sequence)
    (x, dy), mesh = torch.randn(2, 10, 2, 32, device=device), DeviceMesh.from_group(group, device)
    layers = [seeded(MLP, device=device, checkpoint=on) for on in (False, True)]
    want, got = (run(fully_shard(layer, mesh=mesh, reshard_after_forward=True), x, dy, "current") for layer in layers)
    assert same_bits(got["input"], want["input"])
    assert all(same_bits(got[name].to_local(), want[name].to_local()) for name in ("fc1_weight", "fc2_weight"))
    assert not layers[0](x)._is_view()


@pytest.mark.parametrize("options", [{"hidden_dropout": 0}, {"hidden_dropout": 0.5}, {"parallel_attention_mlp": True}])
def test_the_mlps_checkpoint_keeps_a_transformer_layers_residual(device, options):
    (x, dy), results = torch.randn(2, 6, 2, 16, device=device), []
    for on in (False, True):
        layer = seeded(functools.partial(te.TransformerLayer, 16, 32, 2, attention_dropout=0), device=device, **options)
        layer.layernorm_mlp.checkpoint = on
        results.append(run(layer, x, dy))
    assert all(error(results[1][name], want) < 1e-4 for name, want in results[0].items() if "key_bias" not in name)


def test_the_mlps_checkpoint_works_under_tensor_parallelism_and_fsdp(ranks):
    ranks.run(2, checkpointed_in_parallel)


def test_the_mlps_checkpoint_saves_only_the_input_and_repeats_only_fc1(device, monkeypatch):
    layer, x, saved = MLP(device=device, checkpoint=True), torch.randn(20, 32, device=device, requires_grad=True), []
    with te.autocast(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    products, multiply = [], gemm.gemm_into
    for module in (gemm, overlapped):
        monkeypatch.setattr(module, "gemm_into", lambda *args: products.append(None) or multiply(*args))
    plan.forget_all()
    y.sum().backward()
    held = [t.data_ptr() for t in saved if t.numel() and not isinstance(t, torch.nn.Parameter)]
    assert held == [x.data_ptr()] and len(products) == 5


@pytest.mark.parametrize(
    ("split", "rows"),
    [(["q", "k_"], {"q": 6, "k": 6}), (("all",), {"all": 12}), ({"q_": 8, "k": 3, "v": 1}, {"q": 8, "k": 3, "v": 1})],
)
@pytest.mark.parametrize("kind", [te.Linear, te.LayerNormLinear])
def test_split_parameters_are_the_rows_of_the_whole(device, kind, split, rows):
    whole, parts = (seeded(functools.partial(kind, 8, 12), device=device, parameters_split=s) for s in (None, split))
    x, dy = torch.randn(5, 8, device=device), torch.randn(5, 12, device=device)
    want, got = run(whole, x, dy, "current"), run(parts, x, dy, "current")
    for name in ("weight", "bias"):
        assert [len(got[f"{part}_{name}"]) for part in rows] == list(rows.values())
        got[name] = torch.cat([got.pop(f"{part}_{name}") for part in rows])
    assert got.keys() == want.keys() and all(same_bits(got[name], want[name]) for name in want)


def split_in_parallel(group, device):
    options = {"parameters_split": {"a": 4, "b": 8}, "device": device, "symmetric_ar_type": "two_shot"}
    x, whole = torch.randn(5, 8, device=device), seeded(functools.partial(te.Linear, 8, 12), **options)
    column, row = (
        seeded(functools.partial(te.Linear, 8, 12), tp_group=group, parallel_mode=mode, **options)
        for mode in ("column", "row")
    )
    assert error(column(x), torch.cat([y.chunk(2, 1)[group.rank()] for y in whole(x).split([4, 8], 1)], 1)) < 1e-4
    assert error(row(x.chunk(2, 1)[group.rank()]), whole(x)) < 1e-4


def test_each_part_is_sharded_by_itself(ranks):
    ranks.run(2, split_in_parallel)


@pytest.mark.parametrize(
    "split",
    [[], {}, "ab", 2, [1, 2], ["a", "a_"], ["a.b", "c"], ["_", "a"], {"a": 4, "b": 0}, {"a": 2.0, "b": 2}, {"a": 3}],
    ids=str,
)
def test_a_bad_split_names_itself(split):
    with pytest.raises(ValueError, match="parameters_split="):
        te.Linear(4, 4, parameters_split=split)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (te.LayerNormLinear, {"parameters_split": ["layer_norm", "b"]}),
        (te.Linear, {"symmetric_ar_type": "ring"}),
        (te.LayerNormMLP, {"activation_params": {"limit": 1}}),
        (te.LayerNormMLP, {"activation_params": {"limit": 0}, "activation": "clamped_swiglu"}),
        (te.LayerNormMLP, {"activation_params": {"beta": 1}, "activation": "clamped_swiglu"}),
        (te.LayerNormMLP, {"activation_params": {"alpha": "1"}, "activation": "clamped_swiglu"}),
    ],
)
def test_a_bad_argument_names_itself(kind, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        kind(4, 4, **arguments)
