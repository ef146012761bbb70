"""tests/data/export is `export_fp8_weights(sample_model(), folder)`, as an earlier version wrote it."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from tests.helpers import error, same_bits
from tests.huggingface.test_export import exported, loaded, read, values
from tests.huggingface.tiny_models import tiny

SAMPLE = Path(__file__).parents[1] / "data" / "export"


def sample_model(device="cpu"):
    """Its weights depend on no generator."""
    model = tiny(device, hidden_size=18, intermediate_size=16, head_dim=2, num_hidden_layers=1, vocab_size=16)
    for place, (_, parameter) in enumerate(sorted(model.named_parameters())):
        values = ((torch.arange(parameter.numel()) + place) ** 2 % 251 - 125) / 1024
        parameter.data.copy_(values.view(parameter.shape) + (parameter.dim() == 1))
    return model


def test_an_export_is_the_stored_one_but_for_its_choice_of_scales(device, tmp_path):
    (got, config), (want, stored_config) = exported(sample_model(device), tmp_path), read(SAMPLE)
    assert got.keys() == want.keys()
    for key, stored in want.items():
        assert (got[key].dtype, got[key].shape) == (stored.dtype, stored.shape)
        if f"{key}_scale" in want:
            assert max(error(values(each, key), sample_model().get_parameter(key)) for each in (got, want)) < 0.035
        else:
            assert key.endswith("_scale") or same_bits(got[key], stored)
    assert config["quantization_config"] == stored_config["quantization_config"]


def test_transformers_loads_the_stored_one():
    inputs = torch.arange(16)[None]
    assert error(loaded(SAMPLE)(inputs).logits, sample_model()(inputs).logits) < 0.1
