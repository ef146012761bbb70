"""Which of a pretrained model's layers the fine-tuning example runs in FP8."""

from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch

import distfp8 as te

transformers = pytest.importorskip("transformers")

import finetune  # noqa: E402

from tests.huggingface.tiny_models import tiny  # noqa: E402


@pytest.fixture
def load(tmp_path, monkeypatch):
    convert = te.convert
    monkeypatch.setattr(te, "convert", lambda *args, mesh=None, **options: convert(*args, **options))

    def load(model):
        model.save_pretrained(tmp_path)
        args = Namespace(model=str(tmp_path), lora=None, recipe="delayed", recompute=False)
        return finetune.load_model(args, SimpleNamespace(device_type="cpu"))

    return load


def test_gpt2s_transposed_linears_run_in_fp8(load):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    model = load(transformers.GPT2LMHeadModel(config))
    assert sum(isinstance(module, te.Linear) for module in model.modules()) == 4
    assert not isinstance(model.lm_head, te.Linear)


def test_a_router_keeps_its_precision_and_a_checkpoint_with_its_scales_loads(load):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
    stored = tiny(kind="qwen2_moe", ours=False, shared_expert_intermediate_size=16, **sizes)
    model = load(stored)
    assert type(model.model.layers[0].mlp.shared_expert_gate) is torch.nn.Linear
    te.convert(stored, te.recipe.DelayedScaling(), filter=lambda _, name: name != "lm_head")
    stored(torch.arange(8)[None]).logits.sum().backward()
    want = stored.state_dict()
    model.load_state_dict(want)
    got = model.state_dict()
    assert all(torch.equal(got[key], want[key]) for key in got)
    assert {key.split(".")[-2] for key in want.keys() - got.keys()} == {"shared_expert_gate"}
