import copy
import io
import math
import pickle
import weakref

import pytest
import torch

from distfp8.quantization import weight
from distfp8.quantization.slots import table
from userbuffers import plan

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.functional import dense, head  # noqa: E402
from distfp8.huggingface.blocks import Block  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.prepared import (  # noqa: E402
    FAMILIES,
    OFF,
    OTHERS,
    WORDS,
    adapted,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    backward_alone,
    batch_of,
    gradient_errors,
    pair,
    plain,
    with_compiled_blocks,
)
from tests.huggingface.test_hf_batch import RECIPES  # noqa: E402


@pytest.fixture
def fused(monkeypatch):
    """The blocks that have run fused, in order."""
    calls, original = [], Block._fused
    monkeypatch.setattr(Block, "_fused", lambda self, *rest: calls.append(self) or original(self, *rest))
    return calls


def prepared(kind, device, **changes):
    reference, model = pair(kind, device, **changes)
    return reference, te.prepare(model)


def check_step(reference, model, form, device, seed=0):
    assert_same_step(model, reference, *batch_of(seed, form, device))


@pytest.mark.sampled(7)
@pytest.mark.parametrize("form", ["dense", "padded", "packed"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_known_family_runs_fused_with_the_plain_models_gradients(kind, form, device, fused):
    reference, model = prepared(kind, device)
    fused.clear()
    check_step(reference, model, form, device)
    assert len(fused) == 2 and type(model) is type(reference)
    assert list(model.state_dict()) == list(reference.state_dict())


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", OTHERS)
def test_another_family_keeps_its_forward_and_gets_the_fused_loss(kind, device, fused):
    reference, model = prepared(kind, device, **OTHERS[kind])
    check_step(reference, model, "dense", device)
    assert not fused and not model(**batch_of(0, "dense", device)[0]).logits.computed


LONG = {"rope_type": "longrope", "original_max_position_embeddings": 8, "rope_theta": 1e4, "factor": 8.0}
ROTATIONS = {
    "yarn": ("qwen2", {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}),
    "dynamic": ("llama", {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}),
    "long": ("phi3", LONG | {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}),
    "partial": ("phi3", LONG | {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "partial_rotary_factor": 0.5}),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_scaled_rotations_are_fused(name, device, fused):
    kind, rope = ROTATIONS[name]
    sizes = {"max_position_embeddings": 8 if name == "dynamic" else 64, "hidden_size": 64}
    sizes |= {"original_max_position_embeddings": 8} if kind == "phi3" else {}
    reference, model = prepared(kind, device, rope_parameters=dict(rope), **sizes)
    fused.clear()
    check_step(reference, model, "dense", device)
    assert len(fused) == 2


def test_positions_with_gaps_turn_as_they_say(device):
    reference, model = prepared("llama", device)
    batch = batch_of(0, "dense", device)[0]
    batch |= {"position_ids": 3 * torch.arange(13, device=device)[None], "use_cache": False}
    with OFF:
        want = reference(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss
        assert_close(model(**batch).loss, want)


def test_a_block_that_computes_something_else_is_not_fused(device, monkeypatch, fused):
    source = transformers.models.llama.modeling_llama
    monkeypatch.setattr(source, "rotate_half", lambda x: x.roll(1, -1))
    reference, model = prepared("llama", device)
    fused.clear()
    check_step(reference, model, "dense", device)
    assert not fused


def test_an_activation_that_we_lack_is_not_fused(device, fused):
    check_step(*prepared("llama", device, hidden_act="gelu"), "dense", device)
    assert not fused


@pytest.mark.parametrize("form", ["dense", "padded"])
@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.1.mlp.up_proj", "model.norm", "lm_head"])
def test_hooks_see_and_change_what_they_would_have(path, form, device):
    models, seen = prepared("llama", device), []
    batch = batch_of(0, form, device)[0]
    for model in models:
        model.get_submodule(path).register_forward_hook(lambda _, __, out: seen.append(out) or out.sin())
        with OFF:
            model(**batch).loss.backward()
    real = batch.get("attention_mask", torch.ones(2, 13, device=device)).bool()
    assert_close(seen[1][real], seen[0][real])
    assert_same_gradients(models[1], models[0])


def test_hidden_states_are_the_batchs_and_leave_the_blocks_fused(device, fused):
    reference, model = prepared("gemma2", device)
    batch = batch_of(0, "padded", device)[0]
    real = batch["attention_mask"].bool()
    fused.clear()
    with OFF:
        got, want = (each(**batch, output_hidden_states=True).hidden_states for each in (model, reference))
        model(**batch)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours[real], theirs[real])
    assert len(fused) == 4


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "phi3"])
def test_generate_gives_the_plain_models_tokens(kind, device):
    inputs = batch_of(0, "dense", device)[0]["input_ids"]
    with OFF:
        got, want = (each.generate(inputs, max_new_tokens=6, do_sample=False) for each in prepared(kind, device))
    assert torch.equal(got, want)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_logits_are_computed_for_whoever_reads_them(kind, device):
    reference, model = prepared(kind, device)
    batch = batch_of(0, "dense", device)[0]
    with OFF:
        got, want = model(**batch), reference(**batch)
    assert got.logits.shape == want.logits.shape and not got.logits.computed
    for out in (got, want):
        (out.loss + out.logits.square().mean()).backward()
    assert_close(got.logits, want.logits)
    assert_close(pickle.loads(pickle.dumps(got.logits.detach())), want.logits)
    assert_same_gradients(model, reference)


def test_logits_that_are_first_read_after_a_step_are_refused():
    model = te.prepare(plain("llama"))
    out = model(**batch_of(0)[0])
    out.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="an optimizer has stepped"):
        out.logits.argmax(-1)


@pytest.mark.parametrize("logits", [WORDS * 16, WORDS])
def test_the_loss_in_chunks_is_the_loss(logits, device, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", logits)
    reference, model = prepared("gemma2", device)
    batch, documents = batch_of(0, "dense", device, width=100)
    with OFF:
        loss = model(**batch).loss
    (3 * loss).backward(retain_graph=True)
    (-2 * loss).backward()
    backward_alone(reference, documents)
    assert_same_gradients(model, reference)


def test_an_fp8_head_casts_its_weight_once_for_all_chunks_and_keeps_nothing(device, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", WORDS * 48)
    casts, run = [], plan.run
    monkeypatch.setattr(plan, "run", lambda function, *rest: casts.append(function) or run(function, *rest))
    model, batch = te.prepare(plain("llama", device), fp8_head=True), batch_of(0, "dense", device, width=100)[0]
    model(**batch).loss.backward()
    assert casts.count(weight._cast) == 1 and not any(slot.cache for slot in table.slots if slot.label == "The head")
    model.lm_head.weight.data.zero_()
    assert model(**batch).loss.item() == pytest.approx(math.log(WORDS))


def test_no_tensor_holds_all_the_logits(monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor and out.shape[-1:] == (1001,):
                rows.append(out.numel() // 1001)
            return out

    monkeypatch.setattr(head, "_CHUNK_LOGITS", 64 * 1001)
    model, batch, rows = te.prepare(plain("gemma2", vocab_size=1001)), batch_of(0, "dense", width=200)[0], []
    with Widths():
        (model(**batch).loss + te.log_probs(model, **batch).sum()).backward()
    assert 0 < max(rows) <= 64


def test_a_batch_without_targets_has_no_loss_and_no_gradient(device):
    model, batch = te.prepare(plain("llama", device)), batch_of(0, "padded", device)[0]
    batch["labels"].fill_(-100)
    for mask in (batch["attention_mask"], batch["attention_mask"] * 0):
        loss = model(**batch | {"attention_mask": mask}).loss
        loss.backward()
        assert loss.item() == 0 and not any(each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_log_probs_are_the_plain_models_with_their_gradients(temperature, device):
    reference, model = prepared("gemma2", device)
    batch = batch_of(0, "padded", device)[0]
    inputs, mask = batch["input_ids"], batch["attention_mask"]
    with OFF:
        got = te.log_probs(model, inputs, attention_mask=mask, temperature=temperature)
    every = (reference(inputs, attention_mask=mask).logits[:, :-1] / temperature).log_softmax(-1)
    want = torch.nn.functional.pad(every.gather(2, inputs[:, 1:, None])[..., 0] * mask[:, 1:] * mask[:, :-1], (1, 0))
    assert_close(got, want)
    weights = torch.randn_like(want)
    (got * weights).sum().backward(), (want * weights).sum().backward()
    assert_same_gradients(model, reference)


def worst_error(model, reference, device, dtype=None):
    batch, documents = batch_of(0, "padded", device, width=40)
    for _ in range(2):  # delayed scaling fits its scales in the first
        model.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = model(**batch).loss
        loss.backward()
    reference.zero_grad()
    backward_alone(reference, documents)
    errors = [each for name, each in gradient_errors(model, reference).items() if "proj.weight" in name]
    return sum(errors) / len(errors)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_in_fp8_fused_blocks_err_no_more_than_converted_ones(recipe, kind, dtype, device):
    reference = plain(kind, device, initializer_range=0.05)
    converted = te.convert(copy.deepcopy(reference), RECIPES[recipe])
    model = te.prepare(copy.deepcopy(reference), recipe=RECIPES[recipe])
    assert 0.02 < worst_error(model, reference, device, dtype) < 1.15 * worst_error(converted, reference, device, dtype)


def test_under_torch_autocast_the_residual_stream_keeps_its_dtype(device):
    model = te.prepare(plain("llama", device))
    with torch.autocast(device, torch.bfloat16):
        states = model(**batch_of(0, "dense", device)[0], output_hidden_states=True).hidden_states
    assert {each.dtype for each in states} == {torch.float32}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_head_is_in_fp8_only_if_asked(recipe, device):
    inputs, errors = batch_of(0, "dense", device)[0]["input_ids"], []
    for fp8_head in (False, True):
        model = te.prepare(plain("llama", device), recipe=RECIPES[recipe], fp8_head=fp8_head)
        out = model(inputs, labels=inputs, output_hidden_states=True)
        out.loss.backward()
        states, weight = out.hidden_states[-1].detach(), model.lm_head.weight.detach().requires_grad_()
        logits = states @ weight.T
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), inputs[:, 1:].flatten()).backward()
        errors.append((error(out.logits[...], logits), error(model.lm_head.weight.grad, weight.grad)))
    assert max(errors[0]) < 1e-5 and all(0.02 < each < 0.1 for each in errors[1])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_recomputing_blocks_changes_no_gradient(recipe, reentrant, device, fused):
    models = [te.prepare(plain("qwen3", device), recipe=RECIPES[recipe]) for _ in range(2)]
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    fused.clear()
    for model in models:
        for seed in range(2):
            model(**batch_of(seed, "padded", device)[0]).loss.backward()
    assert_same_gradients(models[1], models[0], 1e-5)
    assert len(fused) == 4 + 2 * 4


LORAS = {
    "everywhere": {},
    "on some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "lora_bias": True},
    "DoRA": {"use_dora": True},
}


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("name", LORAS)
def test_lora_runs_inside_the_fused_blocks_whether_it_comes_before_or_after(name, before, device, fused):
    reference, model = pair("llama", device)
    model = te.prepare(adapted(model, **LORAS[name])) if before else adapted(te.prepare(model), **LORAS[name])
    fused.clear()
    check_step(adapted(reference, **LORAS[name]), model, "padded", device)
    assert len(fused) == 2 * (name != "DoRA")


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_two_adapters_of_other_ranks_and_targets_add_up(dropout, device, fused):
    peft, (reference, model) = pytest.importorskip("peft"), pair("llama", device)
    models, batch = [adapted(reference), te.prepare(adapted(model))], batch_of(0, "dense", device)[0]
    second = peft.LoraConfig(r=3, target_modules=["k_proj", "v_proj", "down_proj"], lora_dropout=dropout)
    second.init_lora_weights = False
    fused.clear()
    for each in models:
        torch.manual_seed(0)
        each.add_adapter("second", second)
        each.base_model.set_adapter(["default", "second"])
        with OFF:
            each.train()(**batch).loss.backward()
    assert len(fused) == 2
    assert_same_gradients(*models[::-1])


def test_adapters_can_be_disabled_and_merged(device):
    models = adapted(plain("gemma2", device)), te.prepare(adapted(plain("gemma2", device)))
    batch = batch_of(0, "dense", device)[0]
    with OFF:
        with models[0].disable_adapter(), models[1].disable_adapter():
            assert_close(*(each(**batch).loss for each in models))
        want = models[0](**batch).loss
        models[1].merge_adapter()
        assert_close(models[1](**batch).loss, want)
        assert_close(models[1].merge_and_unload()(**batch).loss, want)


def test_a_copy_is_a_prepared_model_of_its_own(fused):
    reference, model = prepared("llama", "cpu")
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    fused.clear()
    check_step(reference, twin, "padded", "cpu")
    assert len(fused) == 2 and all(each.grad is None for each in model.parameters())


def test_a_replica_of_data_parallel_is_refused():
    with pytest.raises(RuntimeError, match="Launch with torchrun"):
        te.prepare(plain("llama"))._replicate_for_data_parallel()(**batch_of(0)[0])


def test_a_kept_loss_keeps_no_hidden_states():
    model, states = te.prepare(plain("llama")), []
    model.lm_head.register_forward_pre_hook(lambda _, args: states.append(weakref.ref(args[0])))
    (loss := model(**batch_of(0)[0]).loss).backward()
    assert loss.grad_fn is not None and states[0]() is None


def test_a_pickled_model_is_still_prepared(fused):
    reference, model = prepared("llama", "cpu")
    torch.save(model, file := io.BytesIO())
    fused.clear()
    check_step(reference, torch.load(io.BytesIO(file.getvalue()), weights_only=False), "padded", "cpu")
    assert len(fused) == 2


def test_a_compiled_model_gives_the_same():
    reference, model = prepared("llama", "cpu")
    batch, documents = batch_of(0)
    with OFF:
        torch.compile(model, backend="aot_eager")(**batch).loss.backward()
    backward_alone(reference, documents)
    assert_same_gradients(model, reference)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("form", ["dense", "padded", "packed"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_compiled_blocks_share_whole_graphs_as_lengths_change(kind, form, dynamic):
    (reference, model), graphs = prepared(kind, "cpu"), []
    with_compiled_blocks(model, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=dynamic)
    for seed in range(3):
        check_step(reference, model, form, "cpu", seed)
    assert len(graphs) <= 2 * len({*FAMILIES[kind].get("layer_types", [None])})


@pytest.mark.slow
def test_a_block_with_lora_compiles_whole():
    reference, model = map(adapted, pair("llama", num_hidden_layers=1))
    with_compiled_blocks(te.prepare(model))
    for seed in range(2):
        check_step(reference, model, "padded", "cpu", seed)


@pytest.mark.slow
def test_a_linear_that_the_compiler_gives_up_on_runs_eagerly(monkeypatch):
    monkeypatch.setattr(dense, "_for_compiler", torch.compiler.disable(dense._for_compiler))
    reference, model = prepared("llama", "cpu", num_hidden_layers=1)
    check_step(reference, with_compiled_blocks(model, backend="eager", fullgraph=False), "dense", "cpu")


def test_shard_batch_serves_a_model_that_was_prepared_without_a_mesh():
    reference, model = prepared("llama", "cpu")
    batch, documents = batch_of(0)
    with OFF:
        model(**te.shard_batch(model, batch)).loss.backward()
    backward_alone(reference, documents)
    assert_same_gradients(model, reference)


def test_shard_batch_before_prepare_leaves_the_loss_fused():
    (reference, model), (batch, documents) = pair("llama"), batch_of(0)
    model.set_attn_implementation(te.register_attention())
    shard = te.shard_batch(model, batch)
    te.prepare(model)
    with OFF:
        assert not model(**batch).logits.computed and te.log_probs(model, batch["input_ids"]).any()
        (out := model(**shard)).loss.backward()
    assert not out.logits.computed
    backward_alone(reference, documents)
    assert_same_gradients(model, reference)


def test_a_classifier_has_fused_blocks_and_its_own_loss(fused):
    reference = plain("llama", auto=transformers.AutoModelForSequenceClassification)
    model, batch = te.prepare(copy.deepcopy(reference)), batch_of(0, "dense")[0] | {"labels": torch.tensor([0, 1])}
    fused.clear()
    with OFF:
        model(**batch).loss.backward(), reference(**batch).loss.backward()
    assert_same_gradients(model, reference)
    assert len(fused) == 2


def test_explain_sees_the_fused_linears_run():
    model = te.prepare(plain("llama"))
    model(**batch_of(0)[0])
    te.explain(model, text := io.StringIO())
    assert text.getvalue().count("ran in FP8") == 14


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="not a Linear"):
        te.prepare(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="meta device"):
        te.prepare(plain("llama", "meta"))
    with pytest.raises(ValueError, match="from prepare"):
        te.log_probs(plain("llama"), torch.ones(1, 2, dtype=torch.long))
    with pytest.raises(ValueError, match="prepared already"):
        te.prepare(model := te.prepare(plain("llama")))
    with pytest.raises(ValueError, match="labels have shape"):
        model(**batch_of(0)[0] | {"labels": torch.ones(2, 3, dtype=torch.long)})
