import copy
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.huggingface.masks import Visible  # noqa: E402
from distfp8.recipe import Float8CurrentScaling  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.tiny_models import SINKS, gradients, in_decoder, one_by_one, random_batch, tiny  # noqa: E402

WINDOWED = {"kind": "mistral", "sliding_window": 5}
MIXED = {"kind": "qwen3", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
CAPPED = {"kind": "gemma2", "sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9}


def on(device, batch):
    return {name: values.to(device) for name, values in batch.items()}


@pytest.mark.slow
def test_importing_distfp8_imports_none_of_the_extra():
    check = "import sys, distfp8; sys.exit(bool({'transformers', 'safetensors', 'peft'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("family", [{}, WINDOWED, MIXED, CAPPED, SINKS], ids=lambda family: family.get("kind", "llama"))
@pytest.mark.parametrize("seed", [0, 2, 3, 5, 6])
def test_padded_and_packed_rows_match_their_documents_alone(device, family, seed):
    batch, documents = random_batch(seed, padded=seed & 1, packed=seed & 2)
    model, masks = tiny(device, **family), []
    model.model.layers[1].register_forward_pre_hook(lambda *call: masks.append(call[2]), with_kwargs=True)
    loss = model(**on(device, batch), use_cache=bool(seed & 4)).loss
    loss.backward()
    want_loss, want = one_by_one(tiny(device, ours=False, **family), documents)
    assert loss.item() == pytest.approx(want_loss, rel=1e-5) and error(gradients(model), want) < 1e-4
    assert isinstance(masks[0]["attention_mask"], Visible)  # and so no matrix was built


@pytest.mark.parametrize("sharded", [False, True])
def test_in_16_bits_it_is_as_exact_as_sdpa(device, sharded):
    batch, documents = random_batch(3, rows=4, width=96)
    model, plain = tiny(device, head_dim=64), tiny(device, ours=False, head_dim=64)
    with torch.autocast(device, torch.bfloat16):
        loss = model(**(te.shard_batch(model, batch) if sharded else on(device, batch))).loss
        theirs = one_by_one(plain, documents)[1]
    loss.backward()
    want = one_by_one(tiny(ours=False, head_dim=64), documents)[1]
    assert error(gradients(model), want) < 1.15 * error(theirs, want)


@pytest.mark.parametrize("positions", [True, False])
def test_the_flattening_collator_is_understood(device, positions):
    _, documents = random_batch(0)
    collate = transformers.DataCollatorWithFlattening(return_position_ids=positions, return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": inputs.tolist(), "labels": labels.tolist()} for inputs, labels in documents])
    want, model = one_by_one(tiny(device, ours=False), documents)[0], tiny(device)
    assert model(**te.shard_batch(model, batch)).loss.item() == pytest.approx(want, rel=1e-5)
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    assert model(**batch).loss.item() == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("family", [{}, WINDOWED, SINKS], ids=["llama", "windowed", "sinks"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 4])
def test_generating_matches_sdpa(device, family, cache, padding):
    inputs = torch.randint(3, 64, (2, 7), device=device)
    mask = torch.ones_like(inputs)
    mask[0, :padding] = 0

    def logits(ours):
        options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        model = tiny(device, ours=ours, eos_token_id=None, **family).eval()
        result = model.generate(inputs, attention_mask=mask, max_new_tokens=4, cache_implementation=cache, **options)
        return torch.stack(result.logits)

    assert error(logits(True), logits(False)) < 1e-4


@pytest.mark.parametrize("additive", [False, True])
def test_a_matrix_is_obeyed(device, additive):
    inputs = torch.randint(64, (2, 9), device=device)
    mask = (torch.rand(2, 1, 9, 9, device=device) < 0.5) | torch.eye(9, dtype=torch.bool, device=device)
    mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min) if additive else mask
    got, want = (tiny(device, ours=ours)(inputs, attention_mask=mask).logits for ours in (True, False))
    assert error(got, want) < 1e-4


def test_a_mask_function_that_we_do_not_know_becomes_a_matrix():
    def even_keys(batch, head, query, key):
        return key % 2 == 0

    arguments = (tiny().config, torch.zeros(1, 6, 72), None, None)
    mask = transformers.masking_utils.create_causal_mask(*arguments, and_mask_function=even_keys)
    assert torch.equal(mask[0, 0], torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) % 2 == 0))


@pytest.mark.parametrize("targets", [5, 9])
def test_an_encoder_and_cross_attention_match_sdpa(device, targets):
    inputs, mask = torch.randint(3, 64, (2, 9), device=device), torch.ones(2, 9, device=device)
    mask[0, 3:] = 0

    def logits(attention):
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        config = transformers.BartConfig(vocab_size=64, d_model=128, init_std=0.1, **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention).to(device)
        return model.eval()(inputs, attention_mask=mask, decoder_input_ids=inputs[:, :targets]).logits

    assert error(logits(te.register_attention()), logits("sdpa")) < 1e-4


def test_attention_takes_fp8_from_the_converted_recipe(device):
    inputs = torch.randint(64, (2, 24), device=device)

    def logits(bound, active=None):
        model = te.convert(tiny(device, head_dim=64).bfloat16(), Float8CurrentScaling(fp8_dpa=bound), filter=in_decoder)
        if active is None:
            return model(inputs).logits
        with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=active)):
            return model(inputs).logits

    assert torch.equal(logits(True), logits(False, active=True))
    assert torch.equal(logits(False), logits(True, active=False)) and not torch.equal(logits(True), logits(False))


def test_dropout_acts_in_training_alone(device):
    inputs, model = torch.randint(64, (2, 9), device=device), tiny(device, attention_dropout=0.5)
    want = tiny(device, ours=False)(inputs).logits
    assert error(model.train()(inputs).logits, want) > 0.05 and error(model.eval()(inputs).logits, want) < 1e-4


def test_a_model_that_ran_keeps_its_state_dict_and_can_be_copied(tmp_path):
    inputs, model = torch.randint(64, (2, 9)), tiny()
    want = model(inputs).logits
    assert list(model.state_dict()) == list(tiny(ours=False).state_dict())
    assert torch.equal(copy.deepcopy(model)(inputs).logits, want)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="distfp8")
    assert torch.equal(loaded(inputs).logits, want)


@pytest.mark.slow
@pytest.mark.parametrize("family", [{}, {"kind": "nemotron"}], ids=["llama", "nemotron"])
def test_compiled_layers_match_eager_ones(family):
    model, (batch, _) = te.convert(tiny(**family), filter=in_decoder), random_batch(0)
    want = model(**te.shard_batch(model, batch)).loss
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert torch.equal(model(**te.shard_batch(model, batch)).loss, want)


def test_what_attention_cannot_do_is_refused():
    inputs = torch.randint(64, (1, 4))
    with pytest.raises(NotImplementedError, match="output_attentions=True"):
        tiny()(inputs, output_attentions=True)
    with pytest.raises(NotImplementedError, match="position_bias"):
        tiny()(inputs, position_bias=torch.zeros(9))
    with pytest.raises(ValueError, match="hold 0 where a key is seen"):
        tiny()(inputs, attention_mask=torch.rand(1, 1, 4, 4))


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_attention_of_its_own_is_told_so(kind):
    config = transformers.AutoConfig.for_model(kind, vocab_size=8, hidden_size=32, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=te.register_attention())
    with pytest.raises((TypeError, AttributeError), match="another attn_implementation"):
        model(torch.arange(4)[None])
