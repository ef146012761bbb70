"""What a prepared model writes, and what it reads of a converted one's."""

import copy
import json

import pytest
import torch
from torch.distributed.fsdp import FSDPModule, fully_shard

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402

import distfp8 as te  # noqa: E402
from tests.huggingface.prepared import OTHERS, adapted, batch_of, mesh_of, plain, with_images  # noqa: E402

BUILDERS = {
    "lora": lambda device: adapted(plain("llama", device), task_type=None),
    "neox": lambda device: plain("gpt_neox", device, **OTHERS["gpt_neox"]),
    "llava": lambda device: with_images(device)[0],
}


def names_in(folder):
    configs = [json.loads(path.read_text()) for path in sorted(folder.glob("*config.json"))]
    classes = [(each.get("auto_mapping"), each.get("architectures")) for each in configs]
    return classes, [set(load_file(path)) for path in folder.glob("*.safetensors")]


def check_saved_names(group, device, kind, folder):
    model = te.prepare(BUILDERS[kind](device), mesh_of(device, 4))
    model.save_pretrained(folder / "got")
    assert isinstance(model.get_base_model() if kind == "lora" else model, FSDPModule)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_mesh_saves_the_plain_models_class_and_keys(ranks, kind, tmp_path):
    ranks.run(4, check_saved_names, kind, tmp_path)
    BUILDERS[kind]("cpu").save_pretrained(tmp_path / "want")
    assert names_in(tmp_path / "got") == names_in(tmp_path / "want")


def check_exported_names(group, device, folder):
    te.export_fp8_weights(te.prepare(BUILDERS["neox"](device), mesh_of(device, 4)), folder)


def test_a_mesh_exports_the_plain_models_class_and_keys(ranks, tmp_path):
    ranks.run(4, check_exported_names, tmp_path / "got")
    te.export_fp8_weights(BUILDERS["neox"]("cpu"), tmp_path / "want")
    assert names_in(tmp_path / "got") == names_in(tmp_path / "want")


def check_messages(group, device, folder):
    mesh, (first, second) = mesh_of(device, 4), (plain("gpt2", device, **OTHERS["gpt2"]) for _ in range(2))
    for model in (te.prepare(first, mesh), fully_shard(second, mesh=mesh["dp"])):
        with pytest.raises(ValueError, match=r"^GPT2LMHeadModel has no untied"):
            te.export_fp8_weights(model, folder)
    with pytest.raises(ValueError, match="This GPT2LMHeadModel is prepared"):
        te.prepare(first, mesh)
    with pytest.raises(ValueError, match=r"^GPT2LMHeadModel has attn_implementation"):
        te.shard_batch(second, batch_of(0)[0])


def test_errors_name_the_users_class_under_fsdp2(ranks, tmp_path):
    ranks.run(4, check_messages, tmp_path)


DELAYED = te.recipe.DelayedScaling(amax_history_len=2)
JOINED = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}


def lopsided(device, lora=False):
    """Its V and up would overflow the scales of Q and the gate."""
    model = plain("llama", device)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data.mul_(8), layer.mlp.up_proj.weight.data.mul_(8)
    return adapted(model) if lora else model


def trained(model, device, seeds=(0, 1, 2)):
    for seed in seeds:
        model(**batch_of(seed, "dense", device)[0]).loss.backward()
    return model


def scales_of(model):
    return {key: value.clone() for key, value in model.state_dict().items() if "fp8_" in key}


def assert_merged(got, saved):
    for key, value in saved.items():
        names = next((names for parent, names in JOINED.items() if f"{parent}.{names[0]}." in key), None)
        if names:
            values = torch.stack([saved[key.replace(names[0], each)] for each in names])
            value = values.amin(0) if key.endswith("scale") else values.amax(0)
        assert torch.equal(got[key], value), key


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("route", ["state dict", "sharded", "in place"])
def test_a_converted_models_scales_are_merged_for_each_fused_gemm(route, lora, device, tmp_path):
    converted = trained(te.convert(lopsided(device, lora), DELAYED), device)
    saved = scales_of(converted)
    model = te.prepare(converted if route == "in place" else lopsided(device, lora), recipe=DELAYED)
    if route == "state dict":
        (model := copy.deepcopy(model)).load_state_dict(state := converted.state_dict())
        assert all(torch.equal(state[key], saved[key]) for key in saved)
    elif route == "sharded":
        te.save_sharded_checkpoint(tmp_path, converted), te.load_sharded_checkpoint(tmp_path, model)
    assert_merged(scales_of(model), saved)


def check_merged(group, device, shape):
    converted = trained(te.convert(lopsided(device), DELAYED), device)
    model = te.prepare(lopsided(device), mesh_of(device, *shape), DELAYED)
    model.load_state_dict(converted.state_dict())
    assert_merged(scales_of(model), scales_of(converted))


def test_they_are_merged_on_a_mesh(ranks):
    ranks.run(4, check_merged, (2, 1, 2))


@pytest.mark.parametrize("fuses", [False, True])
def test_a_prepared_models_own_scales_load_as_they_are(fuses, device):
    """Though K and V still have those that they came with, which Q's history has outlived."""
    first, second = (te.prepare(plain("llama", device), recipe=DELAYED) for _ in range(2))
    for layer in () if fuses else (*first.model.layers, *second.model.layers):
        layer.mlp.register_forward_hook(lambda *_: None)
    first.load_state_dict(trained(te.convert(lopsided(device), DELAYED), device).state_dict())
    for each in first.parameters():
        each.data.mul_(0.5)
    second.load_state_dict(trained(first, device, range(4)).state_dict())
    got, want = scales_of(second), scales_of(first)
    assert all(torch.equal(got[key], want[key]) for key in want)


def test_bad_scales_are_named_before_they_are_merged():
    state = trained(te.convert(plain("llama"), DELAYED), "cpu").state_dict()
    state["model.layers.0.self_attn.k_proj.fp8_scale"] = torch.ones(2)
    with pytest.raises(ValueError, match=r"k_proj\.fp8_.* have shapes"):
        te.prepare(plain("llama"), recipe=DELAYED).load_state_dict(state)
