import copy
import json
import resource

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

transformers = pytest.importorskip("transformers")

from safetensors import SafetensorError  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

import distfp8 as te  # noqa: E402
from distfp8.recipe import DelayedScaling  # noqa: E402
from tests.helpers import error, same_bits  # noqa: E402
from tests.huggingface.tiny_models import in_decoder, tiny  # noqa: E402

INPUTS = torch.arange(48).view(2, 24)
QUERY = "model.layers.0.self_attn.q_proj.weight"


def exported(model, folder, **options):
    te.export_fp8_weights(model, folder, **options)
    return read(folder)


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def same(got, want):
    return (
        got[1] == want[1] and got[0].keys() == want[0].keys() and all(same_bits(got[0][k], want[0][k]) for k in got[0])
    )


def values(state, key):
    return state[key].float() * state[f"{key}_scale"]


def exported_weight(weight, folder):
    model = nn.Sequential(nn.Linear(*weight.shape[::-1], bias=False))
    model[0].weight.data = weight
    return exported(model, folder, filter=lambda *_: True)[0]


@pytest.mark.parametrize(("size", "least"), [(1e-6, 0), (1e-5, 0.5), (1e-4, 0.9)])
def test_a_small_update_of_bf16_values_is_not_magnified(size, least, tmp_path):
    weight = (0.02 * torch.randn(512, 512)).bfloat16().float()
    update = size * torch.randn_like(weight).sign()
    before, after = (values(exported_weight(weight + i * update, tmp_path / str(i)), "0.weight") for i in (0, 1))
    assert least <= ((after - before) * update).sum() / update.square().sum() < 1.1


def test_rows_of_every_size_keep_their_precision_under_scales_that_16_bits_hold(tmp_path):
    weight = torch.randn(200, 64) * torch.logspace(-20, 6, 200)[:, None]
    weight[0] = 0
    state = exported_weight(weight, tmp_path)
    assert ((values(state, "0.weight") - weight).norm(dim=1) <= 0.04 * weight.norm(dim=1)).all()
    scales = state["0.weight_scale"]
    usual = scales[(scales >= 2**-23) & (scales < 2**15)]
    assert torch.equal(scales.bfloat16().float(), scales) and torch.equal(usual.half().float(), usual)


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    pytest.importorskip("compressed_tensors")
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def test_each_row_of_a_decoder_weight_has_its_own_scale(device, tmp_path):
    model = tiny(device)
    model.get_parameter(QUERY).data.mul_(torch.logspace(-9, 9, 144, device=device)[:, None])[5] = 0
    state, config = exported(model, tmp_path)
    for key, want in model.named_parameters():
        if "_proj" not in key:
            assert same_bits(state.pop(key), want.bfloat16())
            continue
        assert max(map(error, values(state, key), want)) < 0.05
        assert state.pop(key).dtype == torch.float8_e4m3fn and state.pop(f"{key}_scale").shape == (len(want), 1)
    assert not state and config["quantization_config"]["ignore"] == ["lm_head"] and config["dtype"] == "bfloat16"
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_the_scheme_is_fp8_dynamic(tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    config = library.QuantizationConfig.model_validate(exported(tiny(), tmp_path)[1]["quantization_config"])
    got, want = config.config_groups["group_0"], library.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    assert (got.weights, got.input_activations) == (want.weights, want.input_activations)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ({}, {}),
        ({"kind": "qwen2", "tie_word_embeddings": False}, {"dtype": torch.float16}),
        ({}, {"dtype": torch.float32, "filter": lambda _, name: "mlp" not in name}),
    ],
    ids=["tied", "biased", "filtered"],
)
def test_transformers_loads_it(family, options, tmp_path):
    model = tiny(initializer_range=0.02, **family)
    state, _ = exported(model, tmp_path, **options)
    served = loaded(tmp_path)
    assert 0.005 < error(served(INPUTS).logits, model(INPUTS).logits) < 0.1
    assert served.dtype == options.get("dtype", torch.bfloat16)
    assert error(served.get_parameter(QUERY), values(state, QUERY).to(served.dtype)) < 1e-6


def test_training_and_wrappers_leave_no_trace(device, tmp_path):
    want = exported(tiny(device, tie_word_embeddings=False), tmp_path / "plain")
    model = te.convert(tiny(device, tie_word_embeddings=False), DelayedScaling())
    model(INPUTS.to(device), labels=INPUTS.to(device)).loss.backward()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    assert same(exported(torch.compile(model, backend="eager"), tmp_path / "wrapped"), want)


def test_any_module_exports_the_layers_that_were_converted(tmp_path):
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))
    state, config = exported(te.convert(model, filter=lambda _, name: name == "0"), tmp_path)
    assert set(state) == {*model.state_dict(), "0.weight_scale"} and config["quantization_config"]["ignore"] == ["2"]
    assert 0.01 < error(values(state, "0.weight"), model[0].weight) < 0.05


@pytest.mark.parametrize("wrapped", [True, False], ids=["get_peft_model", "add_adapter"])
def test_lora_is_folded_in_and_stays_in_the_model(wrapped, tmp_path):
    model = with_lora(te.convert(tiny(), filter=in_decoder))
    want = exported(copy.deepcopy(model).merge_and_unload(), tmp_path / "merged")
    if not wrapped:
        weights, config, model = model.get_base_model().state_dict(), model.peft_config["default"], tiny()
        model.add_adapter(config)
        model.load_state_dict(weights)
    before = model(INPUTS).logits
    state, config = exported(model, tmp_path / "adapted")
    assert config == want[1] and state.keys() == want[0].keys() and torch.equal(model(INPUTS).logits, before)
    assert max(error(state[key].float(), want[0][key].float()) for key in state) < 2e-3  # a tie may round either way
    assert error(values(state, QUERY), tiny().get_parameter(QUERY)) > 0.3


def test_a_disabled_adapter_is_left_out(tmp_path):
    model = with_lora(tiny())
    with model.disable_adapter():
        assert same(exported(model, tmp_path / "disabled"), exported(tiny(), tmp_path / "plain"))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "variant of LoRA.*merge_and_unload"),
        ({"modules_to_save": ["norm"]}, "ModulesToSaveWrapper.*merge_and_unload"),
        ({"target_modules": ["embed_tokens"]}, "Embedding.*merge_and_unload"),
        ({"target_modules": ["lm_head"]}, "lm_head.weight is tied"),
    ],
)
def test_an_adapter_that_is_no_sum_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        te.export_fp8_weights(with_lora(tiny(), **options), tmp_path)


def export_shards(group, device, folder, lora):
    model = te.convert(tiny(device), filter=in_decoder)
    layers, model = model.model.layers, with_lora(model) if lora else model
    te.export_fp8_weights(model, folder / "whole")
    for module in (*layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    before = model(INPUTS.to(device)).logits  # which leaves the root's parameters gathered
    te.export_fp8_weights(model, folder / "sharded")
    assert same(read(folder / "sharded"), read(folder / "whole"))
    with pytest.raises(RuntimeError if dist.get_rank() else ValueError, match="already holds"):
        te.export_fp8_weights(model, folder / "sharded")
    with pytest.raises(RuntimeError if dist.get_rank() else OSError, match="Not a directory"):
        te.export_fp8_weights(model, folder / "whole" / "config.json" / "inside")
    assert torch.equal(model(INPUTS.to(device)).logits, before)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "lora"), [(3, False), (2, True)])
def test_fsdp2_shards_export_as_the_whole_and_fail_together(ranks, size, lora, tmp_path):
    if lora:
        pytest.importorskip("peft")
    ranks.run(size, export_shards, tmp_path, lora)


def export_split(group, device, folder):
    with pytest.raises(ValueError, match="weight is one tensor-parallel rank's part"):
        te.export_fp8_weights(nn.Sequential(te.Linear(16, 32, tp_group=group, parallel_mode="column")), folder)


def test_a_rank_never_passes_its_part_for_the_whole(ranks, tmp_path):
    ranks.run(2, export_split, tmp_path)


def test_a_full_disk_leaves_the_folder_and_the_model_as_they_were(tmp_path):
    model, limits = tiny(), resource.getrlimit(resource.RLIMIT_FSIZE)
    before, config = model(INPUTS).logits, model.config.to_dict()
    (tmp_path / "tokenizer.json").write_text("{}")
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises((OSError, SafetensorError), match="too large"):
            te.export_fp8_weights(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["tokenizer.json"]
    assert QUERY in exported(model, tmp_path)[0]
    assert torch.equal(model(INPUTS).logits, before) and model.config.to_dict() == config


@pytest.mark.parametrize("name", ["config.json", "adapter_model.safetensors", "generation_config.json"])
def test_no_file_is_replaced(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"already holds {name}"):
        te.export_fp8_weights(tiny(), tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        te.export_fp8_weights(tiny(), tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_what_cannot_be_served_is_refused(tmp_path):
    diverged, large = tiny(), tiny()
    diverged.get_parameter(QUERY).data[3, 3], large.model.norm.weight.data[0] = torch.nan, 1e5
    for model, options, message in [
        (diverged, {}, "q_proj.weight holds Inf or NaN"),
        (large, {"dtype": torch.float16}, "norm.weight holds Inf or NaN as torch.float16"),
        (tiny(kind="llama4_text", ours=False, intermediate_size_mlp=8), {}, "experts is a Llama4TextExperts"),
        (tiny("meta"), {}, "on the meta device"),
        (tiny(), {"dtype": torch.int8}, "dtype=torch.int8"),
        (tiny(), {"filter": ["q_proj"]}, "must be a function"),
        (tiny(), {"filter": lambda _, name: name == "lm_head"}, "no untied nn.Linear that `filter` accepts"),
        (tiny().state_dict(), {}, "not a OrderedDict"),
    ]:
        with pytest.raises(ValueError, match=message):
            te.export_fp8_weights(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
