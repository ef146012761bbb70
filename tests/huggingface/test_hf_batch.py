import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling  # noqa: E402
from tests.distributed.test_gradients import whole  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.tiny_models import SINKS, gradients, in_decoder, one_by_one, random_batch, tiny  # noqa: E402
from tests.quantization.model import mesh_of  # noqa: E402

RECIPES = {"current": Float8CurrentScaling(), "block": Float8BlockScaling(), "delayed": DelayedScaling(warmup_steps=1)}


def cp_mesh(group, device):
    return DeviceMesh.from_group(group, device, mesh_dim_names=("cp",))


def step(model, batch, mesh=None, **options):
    model.zero_grad()
    loss = model(**te.shard_batch(model, batch, mesh, **options)).loss
    loss.backward()
    if mesh is not None:
        te.sync_gradients(model, mesh)
    return loss.item(), gradients(model)


def check_shares(results, want_loss, want):
    assert sum(loss for loss, _ in results) == pytest.approx(want_loss, rel=1e-5)
    assert max(error(torch.as_tensor(got), want) for _, got in results) < 1e-4


def split_step(group, device, batch, family, options):
    loss, got = step(tiny(device, **family), batch, cp_mesh(group, device), **options)
    return loss, got.numpy()


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "mode"), [(2, "p2p"), (4, "p2p"), (3, "all_gather"), (2, "a2a"), (4, "a2a")])
def test_split_batches_match_their_documents_alone(ranks, size, mode):
    for seed in range(4):
        batch, documents = random_batch(10 * size + seed, padded=seed & 1, packed=seed & 2)
        family = {"kind": "mistral", "sliding_window": 5} if seed == size - 1 else {}
        options = {"cp_comm_type": mode, "order": "contiguous" if seed == size % 4 else "balanced"}
        results = ranks.run(size, split_step, batch, family, options)
        check_shares(results, *one_by_one(tiny(ours=False, **family), documents))


@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a"])
def test_sinks_get_their_gradients_from_all_ranks(ranks, mode):
    batch, documents = random_batch(3)
    results = ranks.run(2, split_step, batch, SINKS, {"cp_comm_type": mode})
    check_shares(results, *one_by_one(tiny(ours=False, **SINKS), documents))


def without_keywords(group, device, batch, wrapper):
    """Nemotron's layers hand no keywords on to their attention."""
    model, mesh = tiny(device, "nemotron"), cp_mesh(group, device)
    if wrapper == "compile":
        model = torch.compile(model, backend="aot_eager")
    elif wrapper == "fsdp":
        fully_shard(model, mesh=mesh)
    elif wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    return model(**te.shard_batch(model, batch, mesh)).loss.item()


@pytest.mark.parametrize("wrapper", [None, pytest.param("compile", marks=pytest.mark.slow), "fsdp", "ddp"])
def test_a_model_that_drops_keywords_still_sees_other_ranks_tokens(ranks, wrapper):
    batch, documents = random_batch(3)
    want = one_by_one(tiny(kind="nemotron", ours=False), documents)[0]
    assert sum(ranks.run(2, without_keywords, batch, wrapper)) == pytest.approx(want, rel=1e-5)


def test_a_batch_may_have_fewer_tokens_than_ranks(ranks):
    inputs = torch.tensor([5, 9])
    results = ranks.run(4, split_step, {"input_ids": inputs[None]}, {}, {})
    check_shares(results, *one_by_one(tiny(ours=False), [(inputs, inputs)]))


def alone_between_steps(group, device, recipe):
    mesh, (batch, _), losses = cp_mesh(group, device), random_batch(0), []
    for generates in (False, group.rank() == 0):
        model = te.convert(tiny(device), RECIPES[recipe], filter=in_decoder, mesh=mesh)
        for _ in range(3):
            losses.append(step(model.train(), batch, mesh)[0])
            if generates:
                model.eval().generate(torch.tensor([[5, 9]], device=device), max_new_tokens=3, do_sample=False)
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-6)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank_may_generate_between_split_steps(ranks, recipe):
    ranks.run(2, alone_between_steps, recipe)


def replica_step(group, device, batches):
    mesh = init_device_mesh(device, (2, 2, 1), mesh_dim_names=("dp", "cp", "tp"))
    loss, got = step(tiny(device), batches[mesh.get_local_rank("dp")], mesh)
    return loss, got.numpy()


def test_replicas_of_unequal_size_share_one_token_count(ranks):
    (first, some), (second, others) = random_batch(0, rows=1), random_batch(1, rows=4)
    check_shares(ranks.run(4, replica_step, [first, second]), *one_by_one(tiny(ours=False), some + others))


def fsdp_step(group, device, batches):
    """Two microbatches on each replica."""
    mesh, model = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "cp")), tiny(device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    shards = [te.shard_batch(model, batch, mesh) for batch in batches[mesh.get_local_rank("dp") :: 2]]
    count, total = sum(shard["num_items_in_batch"] for shard in shards), 0.0
    for shard in shards:
        loss = model(**shard | {"num_items_in_batch": count}).loss
        loss.backward()
        total += loss.item()
    te.sync_gradients(model, mesh)
    return total, torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]).cpu().numpy()


def test_microbatches_under_fsdp2_match_their_documents_alone(ranks):
    batches, documents = zip(*(random_batch(seed, rows=1 + seed % 3) for seed in range(4)))
    want = one_by_one(tiny(ours=False), [document for some in documents for document in some])
    check_shares(ranks.run(4, fsdp_step, batches), *want)


def adapted(model, lora):
    if not lora:
        return model
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def fp8_steps(group, device, recipe, lora):
    """The second step's gradients: whole, split, and split under each kind of checkpoint."""
    results, (batch, _) = [], random_batch(0, rows=8)
    for split, reentrant in [(False, None), (True, None), (True, False), (True, True)]:
        mesh = cp_mesh(group, device) if split else None
        model = te.convert(tiny(device), RECIPES[recipe], filter=in_decoder, mesh=mesh)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = adapted(model, lora).train()
        results.append([step(model, batch, mesh) for _ in range(2)][1][1].numpy())
    return results


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("recipe", "size", "lora"),
    [("current", 2, False), ("block", 4, False), ("delayed", 2, False), ("current", 4, True), ("delayed", 1, True)],
)
def test_fp8_survives_splitting_checkpointing_and_lora(ranks, recipe, size, lora):
    if lora:
        pytest.importorskip("peft")
    whole, split, *recomputed = map(torch.as_tensor, ranks.run(size, fp8_steps, recipe, lora)[0])
    want = one_by_one(adapted(tiny(ours=False), lora), random_batch(0, rows=8)[1])[1]
    assert 0.02 < error(split, want) < 1.15 * error(whole, want) < 0.35
    assert max(error(got, split) for got in recomputed) < 1e-4


def test_adapters_may_come_before_convert():
    pytest.importorskip("peft")
    batch, _ = random_batch(0)
    before = step(te.convert(adapted(tiny(), True), filter=in_decoder), batch)
    after = step(adapted(te.convert(tiny(), filter=in_decoder), True), batch)
    assert torch.equal(before[1], after[1])


def test_labels_are_shifted_inside_each_document():
    batch = {
        "input_ids": torch.tensor([[0, 1, 2, 3, 4], [5, 6, 7, 0, 0]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
        "position_ids": torch.tensor([[0, 0, 1, 0, 1], [0, 1, 2, 0, 0]]),
    }
    shard = te.shard_batch(tiny(), batch)
    assert shard["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7]] and shard["layout"].lengths == (2, 2, 3)
    assert shard["shift_labels"].tolist() == [[2, -100, 4, -100, 6, 7, -100]] and shard["num_items_in_batch"] == 4
    assert shard["position_ids"].tolist() == [[0, 1, 0, 1, 0, 1, 2]]
    given = te.shard_batch(tiny(), batch | {"shift_labels": batch["input_ids"] + 1})
    assert given["shift_labels"].tolist() == [[2, 3, 4, 5, 6, 7, 8]] and given["num_items_in_batch"] == 7


@pytest.mark.parametrize("name", ["labels", "attention_mask"])
def test_nothing_to_predict_gives_zeros(name):
    inputs = torch.ones(2, 5, dtype=torch.long)
    loss, got = step(tiny(), {"input_ids": inputs, name: inputs * (-100 if name == "labels" else 0)})
    assert loss == 0 and not got.any()


def refusals(group, device):
    mesh, inputs = cp_mesh(group, device), torch.arange(12)[None]
    with pytest.raises(ValueError, match="sample by the mesh's 'dp' rank"):
        te.shard_batch(tiny(device), {"input_ids": inputs + dist.get_rank()}, mesh)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="different angles past 8 positions"):
        te.shard_batch(tiny(device, rope_parameters=rope, max_position_embeddings=8), {"input_ids": inputs}, mesh)


def test_ranks_refuse_what_would_differ_among_them(ranks):
    ranks.run(2, refusals)


IDS = torch.ones(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (IDS, "Tensor without input_ids"),
        ({"input_ids": [[1, 2]]}, "input_ids is a list"),
        ({"input_ids": IDS[0]}, r"input_ids has shape \[3\]"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"labels has shape \[2, 2\]"),
        ({"input_ids": IDS.float()}, "must hold integers"),
        ({"input_ids": IDS, "attention_mask": 2 * IDS}, "Mark documents with position_ids"),
        ({"input_ids": IDS, "pixel_values": IDS}, "cannot split pixel_values"),
        ({"input_ids": IDS, "layout": te.SequenceLayout(6)}, "already a result"),
    ],
)
def test_a_bad_batch_is_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        te.shard_batch(tiny(), batch)


def test_a_model_that_would_ignore_the_layout_is_refused():
    with pytest.raises(ValueError, match="attn_implementation='sdpa'"):
        te.shard_batch(tiny(ours=False), {"input_ids": IDS})
    with pytest.raises(ValueError, match="has conv layers"):
        te.shard_batch(tiny(kind="lfm2", layer_types=["conv", "full_attention"]), {"input_ids": IDS})
    with pytest.raises(ValueError, match="counts positions from its padding token"):
        te.shard_batch(tiny(kind="roberta", is_decoder=True), {"input_ids": IDS})
    with pytest.raises(ValueError, match="not a Linear"):
        te.shard_batch(torch.nn.Linear(2, 2), {"input_ids": IDS})


def test_a_model_with_another_loss_is_refused():
    classifier = transformers.AutoModelForTokenClassification.from_config(tiny().config)
    with pytest.raises(ValueError, match="causal language model's loss"):
        te.shard_batch(classifier, {"input_ids": IDS, "labels": IDS})


def test_other_fields_are_split_kept_or_left_out():
    batch = {"input_ids": IDS, "attention_mask": torch.tensor([[1, 1, 0], [0, 1, 1]])}
    batch |= {"token_type_ids": torch.arange(6).view(2, 3), "idx": torch.tensor([7, 8]), "text": ["a", "b"]}
    shard = te.shard_batch(tiny(), batch | {"output_hidden_states": True})
    assert shard["token_type_ids"].tolist() == [[0, 1, 4, 5]] and not {"idx", "text"} & set(shard)
    assert len(tiny()(**shard).hidden_states) == 3
    with pytest.raises(ValueError, match="cannot split logits_to_keep"):
        te.shard_batch(tiny(), batch | {"logits_to_keep": 1})


def compiled_steps(group, device):
    model, mesh = torch.compile(tiny(device), backend="aot_eager"), cp_mesh(group, device)
    batches = [random_batch(seed, width=8 + 4 * seed)[0] for seed in range(3)]
    return [error(step(model, batch, mesh)[1], step(tiny(device), batch, mesh)[1]) for batch in batches]


@pytest.mark.slow
def test_a_compiled_model_takes_batches_of_changing_size(ranks):
    assert max(ranks.run(1, compiled_steps)[0]) < 1e-4


def wrapped_steps(group, device, batches, wrapper, syncs):
    """Unseeded replicas, and two microbatches on each."""
    mesh, model = mesh_of(1, 2), tiny(device)
    model.model.norm.weight.data += dist.get_rank()
    if wrapper == "one layer":  # which the graph does not show
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
    over = mesh["dp"] if syncs else DeviceMesh.from_group(group, device)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=over.get_group())
    else:
        model.model.norm.weight.data -= dist.get_rank()
        for module in (*model.model.layers, model)[: 3 if wrapper == "fsdp" else 1]:
            fully_shard(module, mesh=over)
    shards = [te.shard_batch(model, batch, mesh) for batch in batches[mesh.get_local_rank("dp") :: 2]]
    count, total = sum(shard["num_items_in_batch"] for shard in shards), 0.0
    count = count if syncs else int(count)  # the caller's own
    for shard in shards:
        (loss := model(**shard | {"num_items_in_batch": count}).loss).backward()
        total += loss.item()
        if syncs:
            te.sync_gradients(model, mesh)
    return total, torch.cat([whole(p.grad).flatten() for p in model.parameters()]).cpu().numpy()


@pytest.mark.parametrize(
    ("wrapper", "syncs"), [("ddp", True), ("ddp", False), ("fsdp", True), ("fsdp", False), ("one layer", True)]
)
def test_wrappers_sum_the_shares(ranks, wrapper, syncs):
    batches, documents = zip(*(random_batch(seed, rows=1 + seed % 2) for seed in range(4)))
    want = one_by_one(tiny(ours=False), [document for some in documents for document in some])
    check_shares(ranks.run(4, wrapped_steps, batches, wrapper, syncs), *want)


EXPERTS = {"kind": "mixtral", "num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}


def balanced_step(group, device, batch, microbatches):
    mesh, model, total = mesh_of(1, 2), tiny(device, **EXPERTS), 0.0
    own = {name: values.tensor_split([1])[mesh.get_local_rank("dp")] for name, values in batch.items()}
    for shard in [te.shard_batch(model, own, mesh) for _ in range(microbatches)]:
        (loss := model(**shard | {"num_items_in_batch": microbatches * shard["num_items_in_batch"]}).loss).backward()
        total += loss.item()
    te.sync_gradients(model, mesh)
    return total, gradients(model).numpy()


@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_load_balancing_loss_is_the_whole_batchs(ranks, microbatches):
    ids, mask = torch.randint(64, (3, 11)), (torch.arange(11) < torch.tensor([[7], [11], [6]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    model = tiny(ours=False, **EXPERTS)
    (loss := model(**batch).loss).backward()
    check_shares(ranks.run(4, balanced_step, batch, microbatches), loss.item(), gradients(model))
