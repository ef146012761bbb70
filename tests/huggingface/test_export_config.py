"""An export's config tells each loader the truth about its files. The test with vLLM needs `pip install vllm`."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
from packaging.version import Version
from torch.nn.utils import parametrizations, prune

import distfp8 as te

transformers = pytest.importorskip("transformers")

from tests.helpers import error  # noqa: E402
from tests.huggingface import vllm_loader  # noqa: E402
from tests.huggingface.test_export import INPUTS, exported, loaded  # noqa: E402
from tests.huggingface.tiny_models import tiny  # noqa: E402

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"head_dim": 64, "initializer_range": 0.02, "tie_word_embeddings": False, "pad_token_id": 0}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def text_model(kind, **changes):
    return lambda: tiny(kind=kind, ours=False, **SIZES | changes)


def with_a_tower():
    """Its modules' names are not those in its files."""
    text = SIZES | {"model_type": "mistral", "vocab_size": 64, "num_hidden_layers": 1}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 64}
    config = transformers.Mistral3Config(vision_config=vision, text_config=text, tie_word_embeddings=False)
    return transformers.AutoModelForImageTextToText.from_config(config)


CASES = {
    **{kind: (text_model(kind), None) for kind in ("llama", "mistral", "qwen2", "qwen3", "phi3")},
    "gemma2": (text_model("gemma2", tie_word_embeddings=True), None),
    "head": (text_model("llama"), lambda _, name: True),
    "mlp": (text_model("llama"), lambda _, name: "mlp" in name),
    "mixtral": (text_model("mixtral", num_local_experts=4), None),
    "some_experts": (text_model("mixtral", num_local_experts=4), lambda _, name: ".layers.1." in name),
    "qwen2_moe": (text_model("qwen2_moe", shared_expert_intermediate_size=64, **QWEN_EXPERTS), None),
    "qwen3_moe": (text_model("qwen3_moe", **QWEN_EXPERTS), None),
    "tower": (with_a_tower, lambda _, name: "language_model" in name),
}


@pytest.fixture(params=CASES)
def export(request, tmp_path):
    build, chosen = CASES[request.param]
    model = build().eval()
    return model, *exported(model, tmp_path, filter=chosen)


def test_a_matrix_is_ignored_if_and_only_if_it_is_not_in_fp8(export):
    match_name = pytest.importorskip("compressed_tensors.utils.match").match_name
    _, state, config = export
    ignored = config["quantization_config"]["ignore"]
    targets = config["quantization_config"]["config_groups"]["group_0"]["targets"]
    for key, tensor in state.items():
        if key.endswith(".weight") and tensor.dim() > 1 and "embed_tokens" not in key:
            name, in_fp8 = key.removesuffix(".weight"), tensor.dtype == torch.float8_e4m3fn
            assert any(match_name(name, each) for each in ignored) != in_fp8, key
            assert (name in targets) == (in_fp8 and name == "lm_head")
            assert not (in_fp8 and name.endswith("gate")), "vLLM builds this router in 16 bits"


def test_transformers_computes_the_same(export, tmp_path):
    model = export[0]
    if hasattr(model.config, "vision_config") and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older transformers leave a renamed scale in FP32, and then mix dtypes")
    assert 0.001 < error(loaded(tmp_path, type(model))(INPUTS).logits, model(INPUTS).logits) < 0.1


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_vllm_reads_the_same_values_in_the_same_precision(export, tmp_path):
    on_cpu = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
    subprocess.run([sys.executable, vllm_loader.__file__, tmp_path], env=os.environ | on_cpu, check=True)
    assert json.loads((tmp_path / "sums.json").read_text()) == pytest.approx(vllm_loader.sums(export[1]), rel=1e-9)


@pytest.mark.parametrize("change", [lambda layer: prune.identity(layer, "weight"), parametrizations.weight_norm])
def test_a_computed_weight_is_refused_with_its_cure(tmp_path, change):
    model = text_model("llama")()
    change(model.model.layers[0].mlp.up_proj)
    with pytest.raises(ValueError, match=r"computes model.layers.0.mlp.up_proj.weight from .* prune.remove"):
        te.export_fp8_weights(model, tmp_path)
