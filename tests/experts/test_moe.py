"""MixtureOfExperts and its balancing beside plain PyTorch, and among real ranks beside one."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.module.balancing import add_balancing_loss, set_balancing_loss_scale, update_expert_bias
from distfp8.module.moe import MixtureOfExperts
from tests.doctor.test_explain import explained
from tests.experts.plain import FP8_NOISE, RECIPES, assert_close, parameters_of, plainly, results
from tests.graph.test_graph_rules import rehearsed
from tests.helpers import error

EXPERTS, HIDDEN, INNER, TOP_K, LOSS, RATE = 4, 16, 32, 2, 0.5, 0.01
BALANCED = {"balancing_loss": LOSS, "expert_bias_rate": RATE}
INIT = dict.fromkeys(("init_method", "output_layer_init_method"), partial(nn.init.normal_, std=0.2))
CALLS = {
    "plain": lambda layer, *args: layer(*args),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda layer, *args: checkpoint(
        partial(checkpoint, layer, use_reentrant=False), *args, use_reentrant=True
    ),
}


def built(device, dtype=torch.float64, **options):
    torch.manual_seed(1)
    options = {"normalization": "RMSNorm", "shared_ffn_hidden_size": INNER} | options
    return MixtureOfExperts(EXPERTS, HIDDEN, INNER, TOP_K, params_dtype=dtype, device=device, **INIT, **options)


def batch(device, tokens=24, dtype=torch.float64):
    x, dy = torch.randn(2, tokens, HIDDEN).to(device, dtype)
    return x.requires_grad_(), dy


def plain(layer, x, kept=None):
    """The output, the balancing loss and the load."""
    kept = torch.ones(len(x), dtype=torch.bool, device=x.device) if kept is None else kept
    y, shared = F.rms_norm(x, (HIDDEN,), layer.norm.weight, 1e-5), layer.shared_experts
    scores = F.linear(y, layer.router.weight).softmax(1)
    index = (scores + (0 if layer.router.expert_bias is None else layer.router.expert_bias)).topk(TOP_K).indices
    weights = F.normalize(scores.gather(1, index), 1) * kept[:, None]
    out = plainly(y, index, weights, *parameters_of(layer.experts)).to(x.dtype)
    if shared is not None:
        gate, up = F.linear(y, shared.fc1_weight).chunk(2, 1)
        factor = 1 if shared.gate_weight is None else F.linear(y, shared.gate_weight).sigmoid()
        out = out + F.linear(F.silu(gate) * up, shared.fc2_weight) * factor
    load = F.one_hot(index[kept], EXPERTS).sum((0, 1)).to(x.dtype)
    return out, LOSS * EXPERTS * scores[kept].mean(0) @ load / load.sum(), load


def gradients(loss, x, layer):
    """By `backward`, as a reentrant checkpoint needs."""
    layer.zero_grad()
    x.grad = None
    loss.backward()
    return loss.detach(), x.grad, *[each.grad for each in layer.parameters()]


@pytest.mark.parametrize("options", [{}, {"shared_gate": True}, {"shared_ffn_hidden_size": None, "bias": True}])
def test_it_is_the_sum_of_its_parts(device, options):
    layer, (x, dy) = built(device, **options), batch(device)
    want = results(plain(layer, x)[0] + x, dy, x, *layer.parameters())
    assert_close(results(layer(x, residual=x), dy, x, *layer.parameters()), want, 1e-12)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_stays_within_its_noise(device, recipe):
    layer, (x, dy) = built(device, torch.float32), batch(device, 128, torch.float32)
    with te.autocast(recipe=RECIPES[recipe]):
        out = layer(x)
    want = results(plain(layer, x)[0], dy, x, *layer.parameters())
    assert_close(results(out, dy, x, *layer.parameters()), want, FP8_NOISE)
    assert error(out, want[0]) > 0.01


def balances(layer, call, device, dtype=torch.float64, limit=1e-12, sizes=(25,) * 4):
    """Two steps of two microbatches, under a loss scale that changes."""
    tokens = iter(sizes)
    for scales in ((1, 3), (1024, 0.5)):
        load, bias = 0, layer.router.expert_bias.clone()
        for scale in scales:
            x, dy = batch(device, next(tokens), dtype)
            got = gradients(scale * add_balancing_loss((call(x) * dy).mean(), layer, 0.5), x, layer)
            out, loss, own = plain(layer, x)
            assert_close(got, gradients(scale * ((out * dy).mean() + 0.5 * loss), x, layer), limit)
            load = load + own
        assert error(update_expert_bias(layer)[0], load / load.sum()) < 1e-7
        assert error(layer.router.expert_bias, bias + RATE * (load.mean() - load).sign()) < 1e-6


@pytest.mark.parametrize("call", CALLS)
def test_each_token_counts_once_and_the_loss_scales_with_the_trainers(device, call):
    layer = built(device, **BALANCED)
    balances(layer, partial(CALLS[call], layer), device)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["aot_eager", "inductor", "checkpoint inside", "checkpoint outside"])
def test_it_compiles_whole(device, way):
    torch._dynamo.reset()
    layer = built(device, torch.float32, **BALANCED)
    inner = partial(CALLS["non-reentrant" if way == "checkpoint inside" else "plain"], layer)
    compiled = torch.compile(lambda x: inner(x), backend=way if way == "inductor" else "aot_eager", fullgraph=True)
    call = partial(CALLS["reentrant" if way == "checkpoint outside" else "plain"], compiled)
    balances(layer, call, device, torch.float32, 1e-5, (25, 25, 31, 18))


@pytest.mark.gpu
def test_a_graphed_layer_balances_without_waiting():
    layer = built("cuda", torch.float32, **BALANCED)
    router = te.make_graphed_callables(layer.router, batch("cuda", 25, torch.float32)[:1])
    balances(layer, layer, "cuda", torch.float32, 1e-5)
    with pytest.raises(RuntimeError, match="add_balancing_loss"):
        router(batch("cuda", 25, torch.float32)[0])[1].sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_holds_the_whole_layer():
    eager, layer = (built("cuda", torch.bfloat16, **BALANCED) for _ in range(2))
    te.make_graphed_callables(layer, batch("cuda", 128, torch.bfloat16)[:1], enabled=True, recipe=RECIPES["current"])
    for scale in (1, 64):
        (x, dy), found = batch("cuda", 128, torch.bfloat16), []
        for each in (layer, eager):
            with te.autocast(recipe=RECIPES["current"]):
                loss = add_balancing_loss((each(x) * dy).float().mean(), each)
            found.append([*map(torch.clone, gradients(scale * loss, x, each)), *update_expert_bias(each)])
        assert_close(*found, 1e-6)


def test_a_graphs_rehearsal_leaves_no_trace():
    layer = built("cpu", **BALANCED)
    rehearsed(layer, None, batch("cpu")[:1])
    balances(layer, layer, "cpu")
    with pytest.raises(RuntimeError, match="add_balancing_loss"):
        layer(batch("cpu")[0]).sum().backward()


def test_microbatches_in_flight_keep_their_own_scales(device):
    layer, xs = built(device, **BALANCED), [batch(device)[0] for _ in range(2)]
    losses = [add_balancing_loss(layer(x).mean(), layer) for x in xs]
    for scale, x, loss in zip((2, 5), xs, losses):
        out, own, _ = plain(layer, x)
        one = torch.tensor(scale, device=device)
        assert_close(
            results(loss, one, x, layer.router.weight), results(out.mean() + own, one, x, layer.router.weight), 1e-12
        )


def test_a_gradient_scaler_scales_it_under_autocast(device):
    found, (x, dy) = [], batch(device, 32, torch.float32)
    for scale in (1.0, 1024.0):
        layer, scaler = built(device, torch.float32, **BALANCED), torch.amp.GradScaler(device, scale)
        with torch.autocast(device, torch.bfloat16):
            loss = add_balancing_loss((layer(x, residual=x) * dy).mean(), layer)
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(layer.parameters()))
        found.append([each.grad for each in layer.parameters()])
    assert_close(*found, 1e-6)


def test_a_pipelines_stage_is_told_its_scale(device):
    layer, (x, dy) = built(device, **BALANCED), batch(device)
    set_balancing_loss_scale(layer, 0.25)
    for _ in range(2):
        out, loss, _ = plain(layer, x)
        want = gradients((out * dy).sum() + 0.25 * loss, x, layer)
        assert_close(gradients((layer(x) * dy).sum(), x, layer)[1:], want[1:], 1e-12)


def in_a_pipeline(group, device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    whole, part = nn.Sequential(built(device, **BALANCED), built(device, **BALANCED)), built(device, **BALANCED)
    (x, dy), last = batch(device), group.rank() == 1
    set_balancing_loss_scale(part, 1)  # the schedule divides all gradients by the number of microbatches
    schedule = Schedule1F1B(PipelineStage(part, group.rank(), 2, x.device, group=group), 3, F.mse_loss)
    schedule.step(target=dy) if last else schedule.step(x.detach())
    for own, target in zip(x.chunk(3), dy.chunk(3)):
        (add_balancing_loss(F.mse_loss(whole(own), target), whole) / 3).backward()
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("pp",))
    found = [[*(p.grad for p in each.parameters()), *update_expert_bias(each, mesh)] for each in (part, whole[last])]
    assert_close(*found, 1e-12)


@pytest.mark.slow
def test_a_pipeline_balances_as_one_rank_does(ranks):
    ranks.run(2, in_a_pipeline)


def test_padding_goes_to_no_expert_and_is_not_counted(device):
    layer, (x, dy) = built(device, **BALANCED), batch(device)
    padding = torch.arange(len(x), device=device) % 3 == 0
    got = gradients(add_balancing_loss((layer(x, padding_mask=padding) * dy).mean(), layer), x, layer)
    out, loss, load = plain(layer, x, ~padding)
    assert_close([*got, *update_expert_bias(layer)], [*gradients((out * dy).mean() + loss, x, layer), load / 32], 1e-12)
    nothing = add_balancing_loss(layer(x, padding_mask=torch.ones_like(padding)).sum() * 0, layer)
    assert not any(each.any() for each in gradients(nothing, x, layer))
    with pytest.raises(ValueError, match=r"padding_mask is torch.int64 \[24\], but must be torch.bool"):
        layer(x, padding_mask=padding.long())


def test_evaluation_leaves_no_trace(device):
    layer, (x, _) = built(device, **BALANCED), batch(device)
    for context in (torch.inference_mode, torch.no_grad):
        with context():
            assert add_balancing_loss(layer(x).sum() * 0, layer) == 0
    layer.eval()(x).sum().backward()
    assert not update_expert_bias(layer)[0].any() and not layer.router.expert_bias.any()
    balances(layer.train(), layer, device)


def test_no_graph_outlives_its_output():
    layer, (x, _) = built("cpu", **BALANCED), batch("cpu")
    gc.disable()
    try:
        layer(x)
        reference, x = weakref.ref(x), None
        assert reference() is None
    finally:
        gc.enable()


def test_the_bias_stays_in_fp32_and_is_saved(device):
    layer, bias = built(device, torch.float32, **BALANCED), torch.rand(EXPERTS, device=device)
    layer.router.expert_bias.copy_(bias)
    layer(batch(device, 8, torch.float32)[0])
    loaded = built("meta", torch.bfloat16, **BALANCED)
    loaded.load_state_dict(layer.to(torch.bfloat16).state_dict(), assign=True)
    for each in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert not update_expert_bias(each)[0].any()
        assert each.router.expert_bias.dtype == torch.float32 and torch.equal(each.router.expert_bias, bias)
    assert update_expert_bias(layer)[0].any()


def test_a_forgotten_call_is_an_error():
    layer, (x, _) = built("cpu", **BALANCED), batch("cpu", 2)
    add_balancing_loss(layer(x).sum(), layer).backward()
    with pytest.raises(RuntimeError, match="add_balancing_loss"):
        layer(x).sum().backward()
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    with pytest.raises(RuntimeError, match="update_expert_bias"):
        for _ in range(10):
            optimizer.step()
            layer.router(x)
    with pytest.raises(ValueError, match="finds no Router with balancing_loss"):
        add_balancing_loss(x.sum(), built("cpu"))
    with pytest.raises(ValueError, match="finds no Router with expert_bias_rate"):
        update_expert_bias(built("cpu"))


def block(device, **options):
    torch.manual_seed(1)
    usual = {"hidden_dropout": 0, "attention_dropout": 0, "normalization": "RMSNorm", "activation": "swiglu"}
    usual |= {"bias": False, "params_dtype": torch.float64, "device": device}
    return te.TransformerLayer(HIDDEN, INNER, 2, **usual | INIT | options)


@pytest.mark.parametrize("form", [None, "hook", "parallel_attention_mlp", "apply_residual_connection_post_layernorm"])
def test_a_transformer_layer_takes_experts_for_its_mlp(device, form):
    options = {} if form in (None, "hook") else {form: True}
    layer = block(device, num_experts=EXPERTS, moe_options={"shared_ffn_hidden_size": INNER}, **options)
    (x, dy), mlp, padding = batch(device), layer.layernorm_mlp, torch.arange(24, device=device) > 20
    if form == "hook":
        mlp.register_forward_hook(lambda _module, _args, out: 2 * out)
    attended = layer.self_attention(x[:, None])
    after = (sum(attended) if mlp.return_layernorm_output else attended + x[:, None])[:, 0]
    out = plain(mlp, x if layer.parallel_attention_mlp else after, ~padding)[0] * (2 if form == "hook" else 1)
    want = results(out + (mlp.norm(after) if mlp.return_layernorm_output else after), dy, x, *layer.parameters())
    got = layer(x[:, None], padding_mask=padding[:, None])[:, 0]
    assert_close(results(got, dy, x, *layer.parameters()), want, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_compiled_layers_share_a_graph_and_balance_for_themselves(device, recipe):
    torch._dynamo.reset()
    options = {"num_experts": EXPERTS, "moe_options": BALANCED, "params_dtype": torch.float32}
    models, x = (
        [nn.Sequential(block(device, **options), block(device, **options)) for _ in range(2)],
        batch(device, 32, torch.float32)[0],
    )
    for layer in models[1]:
        layer.compile(backend="aot_eager", fullgraph=True)
    found = []
    for model in models:
        with te.autocast(recipe=RECIPES[recipe]), torch._dynamo.config.patch(recompile_limit=2):
            loss = add_balancing_loss(model(x.view(16, 2, HIDDEN) * 1).mean(), model)
        found.append([*gradients(loss, x, model), *update_expert_bias(model)])
    assert_close(*found, 1e-5)


def test_a_dense_layer_refuses_what_is_for_experts():
    with pytest.raises(ValueError, match="Give num_experts too"):
        block("cpu", top_k=4)
    with pytest.raises(ValueError, match="padding_mask is for a layer with num_experts"):
        block("cpu")(batch("cpu")[0][:, None], padding_mask=torch.zeros(24, 1, dtype=torch.bool))


def test_explain_counts_the_experts_that_a_token_meets(device):
    layer, (x, _) = built(device, torch.float32, balancing_loss=LOSS), batch(device, dtype=torch.float32)
    assert all("never ran" in each for each in explained(layer)[0].values())
    with te.autocast():
        layer(x)
    lines, share = explained(layer)
    assert "4 experts of 64 x 16 and 16 x 32" in lines["experts"] and "FP8: grouped GEMMs" in lines["experts"]
    assert "router to 2 of 4" in lines["router"] and "balanced by a loss" in lines["router"]
    assert share == round(100 * (in_fp8 := (TOP_K + 1) * 3 * INNER) / (in_fp8 + EXPERTS), 1)


def mesh_of(device, **sizes):
    return DeviceMesh(device, torch.arange(4).view(*sizes.values()), mesh_dim_names=tuple(sizes))


def own_part(whole, name, module, tp, ep):
    if ep is not None and module.__class__ is te.Experts:
        whole = whole[module.local_experts]
    if name not in getattr(module, "sharded_parameters", ()):
        return whole
    sharding = module._sharding(name)
    return torch.cat([whole.narrow(sharding.dim, start, size) for _, start, size in sharding.spans()], sharding.dim)


def matches_one_rank(_group, device, other, sequence, ep, call):
    """Two tensor-parallel ranks, by two that split a sequence or have one each."""
    mesh, options = mesh_of(device, **{other: 2, "tp": 2}), BALANCED | {"shared_gate": call == "plain", "bias": True}
    tp, across = mesh.get_group("tp"), mesh.get_group(other)
    split = {
        "tp_group": tp,
        "set_parallel_mode": True,
        "sequence_parallel": sequence,
        "ep_group": across if ep else None,
    }
    whole, part = built(device, router_bias=True, **options), built(device, router_bias=True, **options, **split)
    if other == "cp":
        part.set_context_parallel_group(across)
    for step in range(2):
        (x, dy), padding = batch(device, 42), torch.arange(42, device=device) % 5 == 0
        whole.zero_grad()
        for rows in torch.arange(42).chunk(1 if other == "cp" else 2):
            loss = (whole(x[rows], padding_mask=padding[rows]) * dy[rows]).sum()
            add_balancing_loss(loss, whole, len(rows) / 42).backward()
        rows = torch.arange(42).chunk(2)[across.rank()]
        rows = rows.tensor_split(2)[tp.rank()] if sequence else rows
        out = CALLS[call](partial(part, padding_mask=padding[rows]), own := x[rows].detach().requires_grad_())
        gradients(add_balancing_loss((out * dy[rows]).sum(), part, 1 / 2), own, part)
        te.sync_gradients(part, mesh)
        assert error(own.grad, x.grad[rows]) < 1e-12
        for name, each in part.named_parameters():
            path, _, last = name.rpartition(".")
            want = own_part(whole.get_parameter(name).grad, last, part.get_submodule(path), tp, split["ep_group"])
            assert error(each.grad, want) < 1e-12, name
        assert error(update_expert_bias(part, mesh)[0], update_expert_bias(whole, mesh)[0]) < 1e-12
        assert torch.equal(part.router.expert_bias, whole.router.expert_bias)
        assert step or part.router.expert_bias.any()  # the second may undo the first
    assert ("expert-parallel transport" in explained(part)[0]["experts"]) == ep
    with pytest.raises(ValueError, match="needs their mesh"):
        update_expert_bias(part)
    with pytest.raises(ValueError, match="the whole mesh"):
        update_expert_bias(part, mesh[other])


def test_split_sequences_give_one_ranks_gradients_and_bias(ranks):
    ranks.run(4, matches_one_rank, "cp", True, False, "plain")


@pytest.mark.slow
@pytest.mark.parametrize("other", ["dp", "cp"])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("ep", [False, True])
@pytest.mark.parametrize("call", ["plain", "reentrant", "non-reentrant"])
def test_every_layout_gives_one_ranks_gradients_and_bias(ranks, other, sequence, ep, call):
    ranks.run(4, matches_one_rank, other, sequence, ep, call)


def under_a_wrapper(group, device, wrapper):
    mesh, whole, part = mesh_of(device, dp=4), built(device, **BALANCED), built(device, **BALANCED)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(part)
    else:
        model = fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float64))
    for _ in range(2):
        x, dy = batch(device, 40)
        for rank, rows in enumerate(torch.arange(40).chunk(4)):
            (add_balancing_loss((whole(x[rows]) * dy[rows]).mean(), whole) / 4).backward()
            if rank == group.rank():
                loss = add_balancing_loss((model(x[rows]) * dy[rows]).mean(1).sum(), model, len(rows))
                (loss / te.global_token_count(rows, mesh)).backward()
    got = [each.grad if wrapper == "ddp" else each.grad.full_tensor() for each in part.parameters()]
    want = [each.grad for each in whole.parameters()]
    assert_close([*got, *update_expert_bias(model, mesh)], [*want, *update_expert_bias(whole, mesh)], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_wrappers_average_the_loss_and_leave_the_counts_alone(ranks, wrapper):
    ranks.run(4, under_a_wrapper, wrapper)


def saves_and_loads(_group, device, folder):
    mesh, models = mesh_of(device, dp=2, tp=2), []
    for options in ({"ep_group": mesh.get_group("dp")}, {"tp_group": mesh.get_group("tp"), "set_parallel_mode": True}):
        models.append(built(device, shared_gate=True, **BALANCED, **options))
    saved, loaded, (x, _) = *models, batch(device)
    saved(x)
    update_expert_bias(saved, mesh)
    for each in loaded.parameters():
        nn.init.zeros_(each)
    te.save_sharded_checkpoint(folder, saved)
    te.load_sharded_checkpoint(folder, loaded)
    assert loaded.router.expert_bias.any() and torch.equal(loaded.router.expert_bias, saved.router.expert_bias)
    assert error(loaded(x), saved(x)) < 1e-12


@pytest.mark.slow
def test_a_sharded_checkpoint_loads_under_another_layout(ranks, tmp_path):
    ranks.run(4, saves_and_loads, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"balancing_loss": 0.1}, {"expert_bias_rate": 0.005, "score_function": "sigmoid"}], ids=["loss", "bias"]
)
def test_a_skewed_router_becomes_even(device, options):
    layer, x = built(device, torch.float32, **options), (torch.randn(256, HIDDEN) + 1).to(device)
    router, optimizer = layer.router, torch.optim.Adam(layer.router.parameters(), 0.01)

    def busiest():
        return router(x)[0].flatten().bincount().max() / (len(x) * TOP_K / EXPERTS)

    assert busiest() > 1.5
    for _ in range(100):
        optimizer.zero_grad()
        loss = router(x)[1].sum() * 0
        (add_balancing_loss(loss, router) if router.balancing_loss else loss).backward()
        optimizer.step()
        if router.expert_bias_rate:
            update_expert_bias(router)
    assert busiest() < 1.15
