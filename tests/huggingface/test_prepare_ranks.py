import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
import userbuffers  # noqa: E402
from distfp8._torch import local  # noqa: E402
from distfp8.kernels.gathered import GatheredWeight  # noqa: E402
from tests.huggingface.prepared import (  # noqa: E402
    FAMILIES,
    IMAGE,
    OFF,
    OTHERS,
    adapted,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    backward_alone,
    batch_of,
    gradient_errors,
    mesh_of,
    pair,
    plain,
    whole,
    with_compiled_blocks,
    with_images,
)
from tests.huggingface.test_hf_batch import RECIPES  # noqa: E402

SHAPES = [(4, 1, 1), (1, 4, 1), (1, 1, 4), (2, 2, 1), (2, 1, 2), (1, 2, 2)]  # dp, cp, tp


def replicas_batches(mesh, form, device):
    batches = [batch_of(replica, form, device) for replica in range(mesh["dp"].size())]
    return batches[mesh.get_local_rank("dp")][0], [each for _, documents in batches for each in documents]


def check_gradients(group, device, kind, shape, forms, changes, change=None, **options):
    mesh, (reference, model) = mesh_of(device, *shape), pair(kind, device, **changes)
    change = change or unchanged
    reference, model = change(reference), te.prepare(change(model), mesh, **options)
    for form in forms:
        assert_same_step(model, reference, *replicas_batches(mesh, form, device))
        model.zero_grad(), reference.zero_grad()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", FAMILIES)
def test_gradients_are_those_of_the_mean_over_all_replicas_tokens(ranks, kind, shape):
    ranks.run(4, check_gradients, kind, shape, ("dense", "padded", "packed"), {})


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_ranks_need_not_divide_the_mlp(ranks, kind):
    ranks.run(4, check_gradients, kind, (1, 1, 4), ("padded",), {"intermediate_size": 61})


@pytest.mark.sampled(1)
@pytest.mark.parametrize("mode", ["all_gather", "a2a"])
def test_each_mode_of_context_parallelism_serves(ranks, mode):
    ranks.run(4, check_gradients, "mistral", (1, 2, 2), ("packed",), {}, cp_comm_type=mode)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(2, 1, 2), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("kind", OTHERS)
def test_other_families_are_right(ranks, kind, shape):
    ranks.run(4, check_gradients, kind, shape, ("dense",), OTHERS[kind])


def watched(model):
    model.model.layers[1].self_attn.register_forward_hook(ignore)
    return model


def ignore(*_):
    pass


def unchanged(model):
    return model


def recomputing(model):
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 1, 2), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", "phi3"])
@pytest.mark.parametrize("change", [watched, recomputing, adapted])
def test_hooks_recomputes_and_lora_keep_the_gradients(ranks, change, kind, shape):
    ranks.run(4, check_gradients, kind, shape, ("dense", "padded"), {}, change)


def with_saved_norm(model):
    return adapted(model, modules_to_save=["norm"])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 1, 2), (1, 2, 2)], ids=str)
def test_a_last_norm_that_peft_has_wrapped_gets_its_whole_gradient(ranks, shape):
    ranks.run(4, check_gradients, "qwen3", shape, ("dense", "padded"), {}, with_saved_norm)


def check_compiled(group, device, kind, shape):
    mesh, (reference, model) = mesh_of(device, *shape), pair(kind, device)
    with_compiled_blocks(te.prepare(model, mesh), fullgraph=shape[0] * shape[1] == 1)
    for seed, form in enumerate(("dense", "padded", "padded")):
        assert_same_step(model, reference, *batch_of(seed, form, device))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape"), [("qwen3", (1, 1, 4)), ("llama", (2, 1, 2)), ("qwen3", (1, 2, 2))], ids=str)
def test_compiled_blocks_keep_the_gradients_as_lengths_change(ranks, kind, shape):
    ranks.run(4, check_compiled, kind, shape)


def saved_bytes(model, batch):
    """In memory of their own, and not in FSDP2's."""
    storages = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: storages.append(each) or each, lambda each: each), OFF:
        loss = model(**batch).loss
    total = sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in storages}.values())
    loss.backward()
    model.zero_grad()
    return total


def check_memory(group, device, kind, shape, change):
    model = te.prepare(change(plain(kind, device, num_hidden_layers=4)), mesh_of(device, *shape))
    batch = batch_of(0, "dense", device, width=64)[0]
    kept = saved_bytes(model, batch)
    assert saved_bytes(recomputing(model), batch) < kept / 2


@pytest.mark.sampled(2)
@pytest.mark.parametrize("change", [unchanged, adapted], ids=["whole", "LoRA"])
@pytest.mark.parametrize("shape", [(4, 1, 1), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_recomputing_saves_memory(ranks, kind, shape, change):
    ranks.run(4, check_memory, kind, shape, change)


def check_released(group, device):
    model = te.prepare(plain("llama", device, num_hidden_layers=4, intermediate_size=512), mesh_of(device, 4))
    weights = 4 * sum(each.numel() for each in model.model.layers.parameters())
    assert saved_bytes(model, batch_of(0, "dense", device, rows=1, width=4)[0]) < weights / 4


def test_no_copy_of_the_gathered_weights_waits_for_the_backward(ranks):
    ranks.run(4, check_released)


def check_late_logits(group, device, options):
    mesh, (reference, model) = mesh_of(device, 2, 1, 2), pair("llama", device, vocab_size=20_000)
    te.prepare(model, mesh, fsdp=options)
    for each in (model, reference):
        with OFF:
            out = each(**batch_of(0, "dense", device)[0])
        before = userbuffers.workspace_bytes()
        logits = out.logits[...]
        assert userbuffers.workspace_bytes() == before
        (out.loss + logits.square().mean()).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("reshards", [True, False])
def test_logits_that_are_read_late_have_their_gradients_and_take_no_lane(ranks, reshards):
    ranks.run(4, check_late_logits, {"reshard_after_forward": reshards})


def check_step_and_save(group, device, kind, shape, optimizer, folder):
    mesh, reference = mesh_of(device, *shape), plain(kind, device)
    model = copy.deepcopy(reference)
    if group.rank():  # the first rank's values count
        torch.nn.init.normal_(model.model.norm.weight), torch.nn.init.normal_(model.lm_head.weight)
    te.prepare(model, mesh)
    batch, documents = replicas_batches(mesh, "padded", device)
    with OFF, torch.inference_mode():
        model(**batch)
    foreach = {"foreach": True} if optimizer in (torch.optim.AdamW, torch.optim.SGD) else {}
    steppers = [optimizer(each.parameters(), 1e-2, weight_decay=0.1, **foreach) for each in (model, reference)]
    with OFF:
        model(**batch).loss.backward()
    backward_alone(reference, documents)
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, reference)]
    assert_close(whole(norms[0]), norms[1])
    assert te.clip_grad_norm_(model, 1.0, mesh).item() == pytest.approx(0.5, rel=1e-3)
    for stepper in steppers:
        stepper.step()
    model.save_pretrained(folder)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(loaded) is type(reference) and not any(report.values())
    for (name, got), want in zip(loaded.to(device).named_parameters(), reference.parameters(), strict=True):
        if not name.endswith("k_proj.bias"):  # whose gradient is next to nothing, which Adam magnifies
            assert_close(got, want, 1e-3)
    model.load_state_dict((fresh := plain(kind, device)).state_dict())
    assert all(torch.equal(whole(got), want) for got, want in zip(model.parameters(), fresh.parameters()))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adafactor, te.optimizers.FusedAdam]
)
@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 1, 4), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("kind", ["qwen2", "phi3"])
def test_a_steps_weights_are_saved_for_plain_transformers(ranks, kind, shape, optimizer, tmp_path):
    ranks.run(4, check_step_and_save, kind, shape, optimizer, tmp_path)


def check_outputs(group, device, kind, shape):
    mesh, (reference, model) = mesh_of(device, *shape), pair(kind, device)
    te.prepare(model, mesh)
    batch = batch_of(0, "padded", device)[0]
    real, inputs = batch["attention_mask"].bool(), batch_of(0, "dense", device)[0]["input_ids"]
    with OFF:
        got, want = (each(**batch, output_hidden_states=True) for each in (model, reference))
        got.loss.backward()
        for ours, theirs in zip((*got.hidden_states, got.logits), (*want.hidden_states, want.logits), strict=True):
            assert_close(ours[real], theirs[real])
        got, want = (each.generate(inputs, max_new_tokens=3, do_sample=False) for each in (model, reference))
        assert torch.equal(got, want)
        model.zero_grad()
        for each in (model, reference):
            each(inputs).logits.square().mean().backward()
        got = te.log_probs(model, inputs)[:, 1:]
        want = reference(inputs).logits[:, :-1].log_softmax(-1).gather(2, inputs[:, 1:, None])[..., 0]
        assert_close(got, want)
        got.exp().sum().backward(), want.exp().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 2, 1), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("kind", ["gemma2", "phi3"])
def test_every_rank_gets_the_whole_outputs_and_may_build_its_own_loss(ranks, kind, shape):
    ranks.run(4, check_outputs, kind, shape)


def check_accumulation(group, device, shape, counter):
    mesh, (reference, model) = mesh_of(device, *shape), pair("llama", device)
    te.prepare(model, mesh)
    steps = [replicas_batches(mesh, form, device) for form in ("padded", "packed")]
    documents = [each for _, own in steps for each in own]
    count = te.global_token_count([batch["labels"][:, 1:] for batch, _ in steps], mesh["dp"] if counter else mesh)
    total = 0
    for batch, _ in steps:
        with OFF:
            loss = model(**batch, num_items_in_batch=int(count) if counter is int else count).loss
        loss.backward()
        total += loss.item()
    assert total == pytest.approx(backward_alone(reference, documents), rel=1e-5)
    assert_same_gradients(model, reference)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("counter", [None, int, torch.Tensor])
def test_microbatches_share_one_count(ranks, counter):
    ranks.run(4, check_accumulation, (2, 2, 1), counter)


def check_fp8(group, device, shape, recipe):
    mesh, reference = mesh_of(device, *shape), plain("llama", device, initializer_range=0.05)
    alone = te.prepare(copy.deepcopy(reference), recipe=RECIPES[recipe], fp8_head=True)
    model, kinds = te.prepare(copy.deepcopy(reference), mesh, RECIPES[recipe], fp8_head=True), set()
    layer = model.model.layers[0]
    hook = layer.register_forward_pre_hook(lambda *_: kinds.add(type(local(layer.self_attn.k_proj.weight))))
    batch, documents = batch_of(0, "padded", device, width=40)
    backward_alone(reference, documents)
    errors = []
    for each in (model, alone):
        for _ in range(3):
            each.zero_grad()
            each(**batch).loss.backward()
            hook.remove()
        found = [value for name, value in gradient_errors(each, reference).items() if "proj.weight" in name]
        errors.append(sum(found) / len(found))
    assert 0.02 < errors[0] < 1.15 * errors[1]
    assert (kinds == {GatheredWeight}) == (
        shape[2] < 4 and not isinstance(RECIPES[recipe], te.recipe.Float8BlockScaling)
    )
    model.zero_grad()
    with OFF:
        model(**batch).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 1, 4), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_in_fp8_a_mesh_errs_no_more_than_one_rank_and_can_still_run_unquantized(ranks, recipe, shape):
    ranks.run(4, check_fp8, shape, recipe)


def check_images(group, device, shape):
    """The second replica's batch has none."""
    mesh, (reference, model) = mesh_of(device, *shape), with_images(device)
    te.prepare(model, mesh)
    batches = [batch_of(replica, "dense", device)[0] for replica in range(mesh["dp"].size())]
    for batch in batches:
        batch["input_ids"].clamp_(max=IMAGE - 1)
    batches[0]["input_ids"][:, 2:6] = IMAGE
    batches[0]["pixel_values"] = torch.randn(2, 3, 8, 8).to(device)
    with OFF:
        model(**batches[mesh.get_local_rank("dp")]).loss.backward()
    count = sum((each["labels"][:, 1:] != -100).sum() for each in batches)
    for batch in batches:
        reference(**batch, num_items_in_batch=count).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("shape", [(2, 2, 1), (2, 1, 2), (1, 2, 2)], ids=str)
def test_a_batch_may_have_images(ranks, shape):
    ranks.run(4, check_images, shape)


def check_text_alone(group, device):
    model = te.prepare(with_images(device)[0], mesh_of(device, 4))
    model(input_ids=(inputs := torch.ones(1, 4, dtype=torch.long, device=device)), labels=inputs).loss.backward()
    assert all(
        (each.grad is None) == ("language_model" not in name and "lm_head" not in name)
        for name, each in model.named_parameters()
    )


def test_a_tower_that_no_replica_uses_gets_no_gradient(ranks):
    ranks.run(4, check_text_alone)


def check_whole_batch(group, device, kind, auto, shape, changes):
    reference = plain(
        kind, device, getattr(transformers, auto), num_key_value_heads=..., head_dim=..., **changes
    ).eval()
    model, batch = te.prepare(copy.deepcopy(reference), mesh_of(device, *shape)), batch_of(0, "padded", device)[0]
    with OFF:
        model(**batch).loss.backward(), reference(**batch).loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "auto", "shape", "changes"),
    [
        ("opt", "AutoModelForCausalLM", (1, 4, 1), {"ffn_dim": 64, "word_embed_proj_dim": 48}),
        ("bert", "AutoModelForMaskedLM", (2, 1, 2), {}),
        ("modernbert", "AutoModelForMaskedLM", (2, 1, 2), {}),
    ],
)
def test_learned_positions_and_encoders_are_right_on_a_padded_batch(ranks, kind, auto, shape, changes):
    ranks.run(4, check_whole_batch, kind, auto, shape, changes)


def check_forward_before_step(group, device, reshards, grad):
    (reference, model), batch = pair("llama", device), batch_of(0, "dense", device)[0]
    te.prepare(model, mesh_of(device, 4), fsdp={"reshard_after_forward": reshards})
    losses = []
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        with OFF:
            each(**batch).loss.backward()
            with torch.set_grad_enabled(grad):
                each(**batch)
            optimizer.step()
            losses.append(each(**batch).loss)
        each.load_state_dict(plain("llama", device).state_dict())
    assert_close(*losses)
    assert all(torch.equal(whole(got), want) for got, want in zip(model.parameters(), reference.parameters()))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("reshards", [True, False])
def test_a_forward_before_a_step_or_a_load_leaves_no_old_weights(ranks, reshards, grad):
    ranks.run(4, check_forward_before_step, reshards, grad)


def check_replicated(group, device):
    mesh, (reference, model) = mesh_of(device, 2, 2, 1, ("dp_replicate", "dp_shard", "tp")), pair("llama", device)
    te.prepare(model, mesh)
    batches = [batch_of(rank, "padded", device) for rank in range(4)]
    model(**batches[group.rank()][0])
    with OFF:
        model(**batches[group.rank()][0]).loss.backward()
    backward_alone(reference, [each for _, documents in batches for each in documents])
    assert_same_gradients(model, reference)


def test_a_mesh_may_replicate_its_shards(ranks):
    ranks.run(4, check_replicated)


def check_files(group, device, folder):
    first, second = (te.prepare(plain("phi3", device), mesh_of(device, *shape)) for shape in ((1, 2, 2), (1, 1, 4)))
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2) for each in (first, second)]
    first(**batch_of(0, "padded", device)[0]).loss.backward()
    optimizers[0].step()
    te.save_sharded_checkpoint(folder / "sharded", first, optimizers[0])
    te.load_sharded_checkpoint(folder / "sharded", second, optimizers[1])
    for ours, theirs in zip(first.parameters(), second.parameters()):
        assert torch.equal(whole(ours), whole(theirs))
        assert torch.equal(whole(optimizers[0].state[ours]["exp_avg"]), whole(optimizers[1].state[theirs]["exp_avg"]))
    alone = plain("phi3", device)
    alone.load_state_dict({name: whole(each) for name, each in first.state_dict().items()})
    te.export_fp8_weights(first, folder / "split"), te.export_fp8_weights(alone, folder / "alone")
    if not group.rank():
        assert len({(folder / name / "model.safetensors").read_bytes() for name in ("split", "alone")}) == 1


def test_checkpoints_reshard_and_the_export_is_the_whole_models(ranks, tmp_path):
    ranks.run(4, check_files, tmp_path)


def check_sharded_before(group, device, shape):
    model, mesh = plain("llama", device), mesh_of(device, *shape)
    model.set_attn_implementation(te.register_attention())
    te.shard_batch(model, batch_of(0)[0], mesh)
    optimizer = torch.optim.SGD(te.prepare(model, mesh).parameters(), 0.1)
    with OFF:
        out = model(**batch_of(mesh.get_local_rank("dp"), "padded", device)[0])
    out.loss.backward()
    assert not out.logits.computed
    reference = plain("llama", device)
    documents = [each for dp in range(shape[0]) for each in batch_of(dp, "padded", device)[1]]
    assert out.loss.item() == pytest.approx(backward_alone(reference, documents), rel=1e-5)
    assert_same_gradients(model, reference)
    optimizer.step()


@pytest.mark.parametrize("shape", [(2, 2, 1), (2, 1, 2)])
def test_an_earlier_shard_batch_changes_nothing(ranks, shape):
    ranks.run(4, check_sharded_before, shape)


def check_refusals(group, device):
    mesh = mesh_of(device, 1, 2, 2)
    with pytest.raises(ValueError, match="Use tp=1, 3, 9, or context"):
        te.prepare(plain("llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=72), mesh)
    with pytest.raises(ValueError, match="causal decoders"):
        te.prepare(plain("bert", auto=transformers.AutoModel), mesh)
    model = te.prepare(plain("llama", device), mesh)
    with pytest.raises(ValueError, match="Leave shard_batch out"):
        model(**te.shard_batch(model, batch_of(0)[0], mesh))
    model = te.prepare(plain("llama", device), mesh)
    model.model.layers[0].add_module("late", torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="late was added after prepare"):
        model(**batch_of(0, "dense", device)[0])
    model = plain("llama", device)
    early = torch.optim.SGD(model.parameters(), 0.1)
    te.prepare(model, mesh)(**batch_of(0, "dense", device)[0])
    for optimizer in (early, torch.optim.SGD(model.parameters(), 0.1)):
        with pytest.raises(RuntimeError, match="Build it right after prepare"):
            optimizer.step()
    with pytest.raises(RuntimeError, match="only inside the model's own forward"):
        model.get_input_embeddings()(torch.ones(1, 2, dtype=torch.long))
    with pytest.raises(RuntimeError, match="before prepare"):
        model.resize_token_embeddings(80)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(te.prepare(plain("llama", device), mesh_of(device, tp=4)))
    with pytest.raises(Exception, match="Give one batch"):
        te.prepare(plain("llama", device), mesh)(**batch_of(mesh.get_local_rank("cp"), "dense", device)[0])


def test_mistakes_are_named(ranks):
    ranks.run(4, check_refusals)
