import pytest
import torch

import distfp8 as te

transformers = pytest.importorskip("transformers")

from tests.helpers import error  # noqa: E402
from tests.huggingface.mixtures import experts_in, mixture  # noqa: E402
from tests.huggingface.test_export import exported, loaded  # noqa: E402

E4M3 = torch.float8_e4m3fn


def errors_after_loading(model, folder):
    """Of each layer's experts."""
    pairs = zip(experts_in(loaded(folder)), experts_in(model), strict=True)
    return [max(map(error, got.parameters(), want.parameters())) for got, want in pairs]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"])
def test_each_expert_is_stored_as_linears_in_fp8(kind, tmp_path):
    state, config = exported(model := te.convert(mixture(kind)), tmp_path)
    weights = {key: each for key, each in state.items() if ".experts." in key and key.endswith(".weight")}
    assert len(weights) == 3 * sum(len(each.down_proj) for each in experts_in(model))
    assert all(each.dtype == E4M3 and state[f"{key}_scale"].shape == (len(each), 1) for key, each in weights.items())
    assert not any("experts" in each for each in config["quantization_config"]["ignore"])
    assert all(0.01 < each < 0.04 for each in errors_after_loading(model, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("at_convert", [False, True])
def test_a_filter_chooses_among_the_layers_experts(at_convert, tmp_path):
    def chosen(_, name):
        return ".layers.1." in name

    match_name = pytest.importorskip("compressed_tensors.utils.match").match_name
    model = te.convert(mixture("mixtral"), filter=chosen if at_convert else None)
    ignored = exported(model, tmp_path, filter=None if at_convert else chosen)[1]["quantization_config"]["ignore"]
    asked = [f"model.layers.{layer}.block_sparse_moe.experts.0.gate_proj" for layer in (0, 1)]  # by vLLM
    assert [any(match_name(name, each) for each in ignored) for name in asked] == [True, False]
    first, second = errors_after_loading(model, tmp_path)
    assert first < 0.004 and 0.01 < second < 0.04


def stacked_in_its_files(folder):
    mixture("qwen3_moe").save_pretrained(folder, save_original_format=False)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda _: mixture("gpt_oss"), stacked_in_its_files], ids=["gpt_oss", "stacked"])
def test_experts_that_no_loader_takes_in_fp8_stay_as_they_are_with_a_notice(build, tmp_path, caplog):
    te.settings.notice.cache_clear()
    state, config = exported(model := build(tmp_path / "source"), tmp_path / "export")
    assert "does not quantize" in caplog.text and r"re:.*\.experts\..*" in config["quantization_config"]["ignore"]
    assert all(each.dtype == torch.bfloat16 for key, each in state.items() if ".experts." in key)
    assert max(errors_after_loading(model, tmp_path / "export")) < 0.004
