import json
import random
import sys

import pytest
import torch
import transformers

from distfp8 import planner
from distfp8.__main__ import main
from distfp8.planner.job import GPUS, Cluster, Layout, Model, layouts
from distfp8.planner.memory import peak_memory

LLAMA_8B = Model(32, 4096, 14336, 32, 8, 128, 128256, False)
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 50}


def cluster(size):
    return Cluster(GPUS["h100"], size, 8, 350e9, 50e9)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "olmo2"])
def test_a_config_gives_the_count_of_its_models_matrices(tmp_path, family, tied):
    sizes = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": tied}
    (config := transformers.AutoConfig.for_model(family, **sizes)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert Model.read(tmp_path).parameters() == sum(each.numel() for each in model.parameters() if each.dim() == 2)


def test_every_layout_uses_all_gpus_and_takes_the_whole_batch():
    rng = random.Random(0)
    for _ in range(30):
        gpus, sequence = rng.choice([1, 2, 6, 8, 24, 64]), rng.choice([100, 4096, 131072])
        batch = gpus * rng.choice([1, 3, 8])
        found = list(layouts(LLAMA_8B, cluster(gpus), sequence, batch))
        assert found and len(set(found)) == len(found)
        for each in found:
            assert each.dp * each.cp * each.tp == gpus and 8 % each.tp == 0
            assert each.dp * each.microbatch * each.microbatches == batch


def test_those_that_fit_come_fastest_first():
    found = planner.estimates(LLAMA_8B, cluster(8), 8192, 8)
    assert [each.seconds for each in found] == sorted(each.seconds for each in found)
    assert all(each.memory < GPUS["h100"].memory for each in found)
    assert not any(each.layout.tp == 1 and not each.layout.sharded for each in found)  # 16 bytes a parameter
    (long, *_) = planner.estimates(LLAMA_8B, cluster(8), 262144, 1)
    assert long.layout.cp * long.layout.tp == 8 and long.layout.recomputes


def test_sharding_and_recomputing_save_memory():
    plain = Layout(8, 1, 1, False, False, 8192, 2, 2)
    leaner = [plain._replace(sharded=True), plain._replace(recomputes=True), plain._replace(dp=4, tp=2)]
    assert all(peak_memory(LLAMA_8B, each) < peak_memory(LLAMA_8B, plain) for each in leaner)


def run(monkeypatch, folder, config, *arguments):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    monkeypatch.setattr(sys, "argv", ["distfp8", "plan", str(folder), "--sequence", "512", *arguments])
    main()


def test_the_command_prints_its_layouts_as_modelled(monkeypatch, capsys, tmp_path):
    run(monkeypatch, tmp_path, {"text_config": SIZES}, "--gpus", "4", "--top", "3")
    _, title, _, header, _, *rows = capsys.readouterr().out.splitlines()
    assert "Modelled" in title and "FSDP2" in header and len(rows) == 3


@pytest.mark.parametrize(
    ("config", "arguments", "cause"),
    [
        (b"{", [], "is not JSON"),
        ([], [], "must hold a JSON object"),
        (SIZES | {"hidden_size": "64"}, [], "needs hidden_size"),
        (SIZES | {"num_local_experts": 8}, [], "mixture of experts"),
        (SIZES | {"hidden_act": "gelu"}, [], "without a gated MLP"),
        (SIZES | {"model_type": "bert"}, [], "model_type='bert', seems to be of a model without a gated MLP"),
        ({"text_config": SIZES | {"model_type": "opt"}}, [], "model_type='opt'"),
        (SIZES | {"hidden_size": 16, "num_attention_heads": 32}, [], "32 heads do not divide its hidden_size of 16"),
        (SIZES | {"hidden_size": 66}, [], "4 heads do not divide its hidden_size of 66"),
        (SIZES | {"num_key_value_heads": 3}, [], "3 key and value heads do not divide"),
        (SIZES, ["--memory", "0.0001"], "No layout fits: the leanest needs"),
        (SIZES, ["--gpus", "509", "--batch", "1"], "509 GPUs cannot share"),
    ],
)
def test_what_cannot_be_planned_says_why(monkeypatch, tmp_path, config, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        run(monkeypatch, tmp_path, config, "--gpus", "2", *arguments)


@pytest.mark.parametrize("name", ["", "config.json", "someone/some-model"])
def test_a_config_that_is_not_there_says_what_to_give(tmp_path, name):
    with pytest.raises(ValueError, match=r"cannot be read: No such file .* or its folder"):
        Model.read(tmp_path / name)


@pytest.mark.parametrize("value", ["inf", "nan", "0", "much"])
@pytest.mark.parametrize(("flag", "wanted"), [("--memory", "a finite number"), ("--batch", "an integer")])
def test_a_wrong_number_says_which_are_right(monkeypatch, capsys, tmp_path, flag, wanted, value):
    with pytest.raises(SystemExit):
        run(monkeypatch, tmp_path, SIZES, "--gpus", "2", flag, value)
    assert f"{flag}: {value} is not {wanted} above 0" in capsys.readouterr().err
