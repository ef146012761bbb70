"""Transformer Engine's checkpoints. The recorded one is real; the others are its data in that library's other forms."""

import argparse
import collections
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import distfp8 as te
from distfp8.module.foreign_state import load_te_checkpoint
from distfp8.recipe import DelayedScaling
from tests.helpers import error, same_bits

RECORDED = safetensors.torch.load_file(Path(__file__).parents[1] / "data/te/linear_delayed.safetensors")
RECIPE = DelayedScaling(amax_history_len=3, margin=1)
WEIGHTS = {name: RECORDED[f"state.{name}"] for name in ("weight", "bias")}


def step(layer, number, device):
    x = RECORDED[f"{number}.input.0"].to(device, copy=True).requires_grad_()
    layer.zero_grad()
    with te.autocast(recipe=RECIPE):
        y = layer(x)
    y.backward(RECORDED[f"{number}.grad_output"].to(device))
    return y, x.grad, layer.weight.grad


def test_training_goes_on_from_the_recorded_state_as_if_it_had_been_ours(device):
    ours, loaded, fresh = (te.Linear(32, 32, params_dtype=torch.bfloat16, device=device) for _ in range(3))
    for layer in (ours, fresh):
        layer.load_state_dict(WEIGHTS)
    for number in range(6):
        step(ours, number, device)
    loaded.load_state_dict(WEIGHTS | {"_extra_state": RECORDED["final_state._extra_state"].to(device)})
    got, want, without = ([t for n in range(3) for t in step(layer, n, device)] for layer in (loaded, ours, fresh))
    assert all(error(*pair) < 1e-4 for pair in zip(got, want)) and error(without[0], want[0]) > 0.01


def test_the_recorded_history_is_the_amaxes_of_the_last_steps():
    layer = te.Linear(32, 32, device="cpu")
    layer.load_state_dict({"_extra_state": RECORDED["final_state._extra_state"]}, strict=False)
    names = ["{}.input.0", "state.weight", "{}.grad_output"]
    amaxes = torch.tensor([[RECORDED[name.format(n)].abs().max() for n in (5, 4, 3)] for name in names]).float()
    state = layer.state_dict()
    assert torch.equal(state["fp8_amax_history"][:, :2], amaxes[:, :2]) and not state["fp8_amax"].any()
    assert torch.allclose(state["fp8_scale"], torch.tensor([224, 224, 28672]) / amaxes.amax(1))


def scaling(gemms, **changes):
    """Forward column c has the scale 10 + c, and backward column c has 20 + c. Row r of its history is r times that."""
    forward, backward = 10.0 + torch.arange(3 * gemms), 20.0 + torch.arange(2 * gemms)
    rows = torch.arange(4)[:, None]
    state = {"scale_fwd": forward, "amax_history_fwd": rows * forward, "scale_inv_fwd": 1 / forward}
    state |= {"scale_bwd": backward, "amax_history_bwd": rows * backward, "scale_inv_bwd": 1 / backward}
    return state | {"extra_fp8_variables": {"num_gemms": gemms, "fp8_checkpoint": True}} | changes


def pickled(state):
    return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)


def saved(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer


FORMS = [pickled, saved, lambda state: state]


@pytest.mark.parametrize("form", FORMS)
def test_each_older_form_loads(form):
    layer = te.LayerNormLinear(4, 4, device="cpu")
    layer.load_state_dict(layer.state_dict() | {"_extra_state": form(scaling(1))})
    assert layer.state_dict()["fp8_scale"].tolist() == [10, 11, 20]
    assert layer.state_dict()["fp8_amax_history"].tolist() == [[30, 20, 10, 0], [33, 22, 11, 0], [60, 40, 20, 0]]


def test_the_scales_under_megatron_cores_recipe_load():
    theirs = b"cmegatron.core.extensions.transformer_engine\nTEDelayedScaling\n"
    data = pickle.dumps(scaling(1, recipe=RECIPE), protocol=3).replace(b"cdistfp8.recipe\nDelayedScaling\n", theirs)
    data = data.replace(b"cdistfp8.recipe\n", b"ctransformer_engine.common.recipe\n")
    layer = te.Linear(4, 4, device="cpu")
    layer.load_state_dict({"_extra_state": torch.frombuffer(bytearray(data), dtype=torch.uint8)}, strict=False)
    assert theirs in data and layer.state_dict()["fp8_scale"].tolist() == [10, 11, 20]


EARLY_2 = {"recipe": None, "scale_bwd": torch.tensor([20.0, 21, 1, 1]), "amax_history_bwd": torch.zeros(4, 4)}


@pytest.mark.parametrize(("changes", "fc1", "fc2"), [({}, 22, 20), (EARLY_2, 21, 20), ({"recipe": None}, 20, 22)])
def test_an_mlps_gradient_scales_are_found_where_each_release_kept_them(changes, fc1, fc2):
    layer = te.LayerNormMLP(4, 4, device="cpu")
    layer.load_state_dict(layer.state_dict() | {"_extra_state": pickled(scaling(2, **changes))})
    assert layer.state_dict()["fc1_fp8_scale"].tolist() == [10, 11, fc1]
    assert layer.state_dict()["fc2_fp8_scale"].tolist() == [13, 14, fc2]


def test_an_overflow_in_the_history_is_forgotten():
    layer, state = te.Linear(4, 4, device="cpu"), scaling(1)
    state["amax_history_bwd"][:, 0] = torch.tensor([torch.nan, torch.inf, torch.nan, 2])
    layer.load_state_dict({"_extra_state": pickled(state)}, strict=False)
    assert layer.state_dict()["fp8_amax_history"][2].tolist() == [2, 0, 0, 0]
    assert layer.state_dict()["fp8_amax"].tolist() == [0, 0, torch.inf]


@pytest.mark.parametrize("extra", [None, torch.empty(0), pickled(None), saved(None), pickled({"recipe": None})])
def test_a_key_without_scales_is_dropped(extra):
    layer = te.Linear(4, 4, device="cpu")
    layer.load_state_dict(layer.state_dict() | {"_extra_state": extra})
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_a_whole_file_that_torch_refuses_loads(tmp_path):
    source, layer = (te.TransformerLayer(8, 8, 2, output_layernorm=True, device="cpu") for _ in range(2))
    extras = {"self_attention.qkv": scaling(1), "self_attention.proj": scaling(1), "layernorm_mlp": scaling(2)}
    extras |= {"self_attention.core_attention": scaling(3), "self_attention.core_attention.fused_attention": None}
    state = source.state_dict() | {f"{name}._extra_state": saved(each) for name, each in extras.items()}
    state["layernorm._extra_state"] = pickled({})
    torch.save({"model": state, "args": argparse.Namespace(lr=0.5)}, path := tmp_path / "te.pt")
    loaded = load_te_checkpoint(path)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    layer.load_state_dict(loaded["model"])
    assert loaded["args"].lr == 0.5 and loaded["model"].keys() == state.keys()
    assert all(same_bits(layer.state_dict()[name], value) for name, value in source.state_dict().items())
    assert layer.state_dict()["self_attention.proj.fp8_scale"].tolist() == [10, 11, 20]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def in_a_storage(code):
    """Where `pickle.loads` would hand the bytes to an unrestricted `torch.load`."""
    storage = Calls(torch.storage._load_from_bytes, saved(code).getvalue())
    tensor = Calls(torch._utils._rebuild_tensor_v2, storage, 0, (3,), (1,), False, collections.OrderedDict())
    return pickled(scaling(1, scale_fwd=tensor))


@pytest.mark.parametrize("form", [pickled, saved, in_a_storage])
@pytest.mark.parametrize("kind", [lambda: te.Linear(4, 4), lambda: te.RMSNorm(4)])
def test_a_pickle_that_names_anything_else_is_refused_and_does_not_run(form, kind, tmp_path):
    extra = form(scaling(1, recipe=Calls(open, str(tmp_path / "ran"), "w")))
    with pytest.raises(ValueError, match=r"0\._extra_state cannot be read.*\.open.*Remove the key"):
        torch.nn.Sequential(kind()).load_state_dict({"0._extra_state": extra}, strict=False)
    assert not (tmp_path / "ran").exists()


def test_a_file_that_names_anything_else_is_refused_and_does_not_run(tmp_path):
    torch.save({"model": Calls(open, str(tmp_path / "ran"), "w")}, tmp_path / "te.pt")
    with pytest.raises(ValueError, match=r"none of it was run.*\.open") as refused:
        load_te_checkpoint(tmp_path / "te.pt")
    assert not (tmp_path / "ran").exists() and "weights_only" not in str(refused.value)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (RECORDED["final_state._extra_state"][:900], "cannot be read"),
        (torch.ones(3), "not a dict"),
        (pickled({"scale_fwd": torch.ones(3)}), "lacks amax_history_fwd"),
        (pickled(scaling(1, scale_bwd="1")), "not tensors"),
        (pickled(scaling(1, scale_bwd=torch.ones(3))), "have shapes"),
        (pickled(scaling(1, scale_bwd=torch.ones(1).expand(2))), "larger than their data"),
        (pickled(scaling(1, scale_bwd=torch.zeros(2))), "above 0"),
        (pickled(scaling(2)), "2 GEMMs, but Linear has 1"),
    ],
)
def test_a_damaged_state_says_what_is_wrong(extra, message):
    with pytest.raises(ValueError, match=message):
        te.Linear(4, 4).load_state_dict({"_extra_state": extra}, strict=False)
