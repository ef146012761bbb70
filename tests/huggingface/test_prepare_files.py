"""What a prepared model writes, and what it reads of a converted one's."""

import json

import pytest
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
