"""How the fine-tuning example runs the families whose blocks are not fused."""

import re
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import distfp8 as te

transformers = pytest.importorskip("transformers")

import finetune  # noqa: E402

from tests.huggingface.tiny_models import one_by_one, tiny  # noqa: E402


@pytest.fixture
def load(tmp_path):
    def load(model):
        model.save_pretrained(tmp_path)
        args = Namespace(model=str(tmp_path), lora=None, recompute=False)
        return te.prepare(finetune.load_model(args), recipe=te.recipe.DelayedScaling())

    return load


def test_gpt2s_transposed_linears_run_in_fp8(load):
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    model = load(transformers.GPT2LMHeadModel(config))
    assert sum(isinstance(module, te.Linear) for module in model.modules()) == 4
    assert not isinstance(model.lm_head, te.Linear)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "gpt_neox", "olmo2"])
def test_packed_documents_do_not_see_each_other(load, kind):
    stored = tiny(kind=kind, ours=False, num_attention_heads=3, head_dim=24, initializer_range=0.3, init_std=0.3).eval()
    documents = torch.randint(64, (30,)).split([13, 2, 6, 9])
    want, _ = one_by_one(stored, [(each, each) for each in documents])
    got = finetune.mean_loss(load(stored).eval(), [each.tolist() for each in documents], "bf16", "cpu")
    assert got.item() == pytest.approx(want, rel=5e-3)


def test_a_model_that_cannot_take_packed_documents_is_refused_in_its_own_terms():
    stretched = tiny(max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    te.check_packing(stretched), te.check_packing(stretched, 16)
    classifier = transformers.LlamaForSequenceClassification(tiny().config)
    for arguments, message in [
        ((stretched, 17), "past 16 positions"),
        ((classifier,), "wrong on packed documents"),
        ((tiny(ours=False),), "would mix up the documents"),
        ((torch.nn.Linear(2, 2),), "not a Linear"),
    ]:
        with pytest.raises(ValueError, match=message) as refusal:
            te.check_packing(*arguments)
        assert "shard_batch" not in str(refusal.value)


def test_the_example_uses_documented_names_alone():
    source = Path(finetune.__file__).read_text()
    docs = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert re.findall(r"^ *(?:from|import) distfp8.*", source, re.M) == ["import distfp8 as te"]
    assert all(name in te.__all__ and f"{name}(" in docs for name in re.findall(r"\bte\.(\w+)", source))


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
    assert all(torch.equal(got[key], want[key]) for key in got if "q_proj.fp8_" not in key)  # merged with K's and V's
    assert {key.split(".")[-2] for key in want.keys() - got.keys()} == {"shared_expert_gate"}
