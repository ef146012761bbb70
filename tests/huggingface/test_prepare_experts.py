"""Prepared mixtures of experts, against the plain model on one rank."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.huggingface.experts import whole  # noqa: E402
from distfp8.module.spread import spread_over  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.mixtures import MIXTURES, experts_in, mixture, mixtures  # noqa: E402
from tests.huggingface.prepared import (  # noqa: E402
    OFF,
    adapted,
    assert_close,
    assert_same_gradients,
    assert_same_step,
    backward_alone,
    batch_of,
    plain,
    with_compiled_blocks,
)
from tests.huggingface.test_export import exported, read, same  # noqa: E402
from tests.huggingface.test_prepare import fused  # noqa: E402, F401
from tests.huggingface.test_prepare_ranks import recomputing, replicas_batches, unchanged  # noqa: E402

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


@functools.cache
def mesh_of(layout):
    """tp, cp and ep, of 4 ranks."""
    return te.init_distributed(*layout)


def gathered(model, take):
    """`take` of each parameter, made whole."""
    places = [
        (path, each, name) for path, each in model.named_modules() for name, _ in each.named_parameters("", False)
    ]
    found = [(f"{path}.{name}", take(getattr(each, name)), spread_over(each, name)) for path, each, name in places]
    return {key: whole(tensor, spread) for key, tensor, spread in found if tensor is not None}


def assert_same_whole_gradients(model, reference):
    twin, gradients = copy.deepcopy(reference), gathered(model, lambda each: each.grad)
    for name, each in twin.named_parameters():
        each.grad = gradients.get(name)
    assert_same_gradients(twin, reference)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("form", ["dense", "padded", "packed"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_a_step_is_the_plain_models(device, kind, form, fused):  # noqa: F811
    reference, model = mixtures(kind, device)
    te.prepare(model)
    fused.clear()
    assert_same_step(model, reference, *batch_of(0, form, device))
    assert len(fused) == (0 if kind == "deepseek_v3" else len(model.model.layers))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_blocks_compile_whole(device, kind):
    reference, model = mixtures(kind, device, num_hidden_layers=1)
    assert_same_step(with_compiled_blocks(te.prepare(model)), reference, *batch_of(0, "padded", device))


@pytest.mark.slow
@pytest.mark.parametrize("kind", MIXTURES)
def test_a_model_learns_in_fp8_under_autocast_and_generates(device, kind):
    changes = {"router_jitter_noise": 0.01} if kind == "mixtral" else {}
    model, (batch, _), losses = te.prepare(mixture(kind, device, **changes)), batch_of(0, "padded", device), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(4):
        with torch.autocast(device, torch.bfloat16):
            losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2 and all(each._projections[0].last_run.precision for each in experts_in(model))
    assert model.eval().generate(batch["input_ids"][:1, :4], min_new_tokens=2, max_new_tokens=2).shape == (1, 6)


def check_gradients(group, device, kind, layout, change=unchanged, changes=(), **options):
    mesh, (reference, model) = mesh_of(layout), mixtures(kind, device, **dict(changes))
    reference, model = change(reference), te.prepare(change(model), mesh, **options)
    for form in ("padded", "packed"):
        batch, documents = replicas_batches(mesh, form, device)
        with OFF:
            loss = model(**batch).loss
        loss.backward()
        assert loss.item() == pytest.approx(backward_alone(reference, documents), rel=1e-5)
        assert_same_whole_gradients(model, reference)
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    if layout[2] > 1 and experts_in(model)[0].down_proj.requires_grad:  # it must not take a rank's experts for all
        with pytest.raises((RuntimeError, ValueError), match="mesh"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert error(te.clip_grad_norm_(model, 0.1, mesh), norm) < 1e-5
    assert_same_whole_gradients(model, reference)
    assert all(each.ep_size == layout[2] for each in experts_in(model))


def test_spread_experts_get_one_ranks_gradients(ranks):
    ranks.run(4, check_gradients, "mixtral", (1, 2, 2), unchanged, {"num_hidden_layers": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("qwen2_moe", (2, 2, 1)), ("qwen3_moe", (1, 1, 1)), ("deepseek_v3", (2, 2, 2)), ("gpt_oss", (4, 1, 1))],
    ids=str,
)
def test_gradients_are_one_ranks_under_any_layout(ranks, kind, layout):
    ranks.run(4, check_gradients, kind, layout)


def adding_in_place(model):
    """As a block may add its shared experts."""
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.register_forward_hook(lambda _, args, out: out.add_(args[0]))
    return model


def with_lora(model):
    return adapted(model, target_modules=["q_proj", "o_proj"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "change", "changes"),
    [
        ((2, 1, 2), recomputing, {}),
        ((2, 1, 2), with_lora, {}),
        ((1, 1, 2), adding_in_place, {}),
        ((2, 1, 2), unchanged, {"hidden_act": "prelu"}),
        ((1, 1, 4), recomputing, {"hidden_act": "gelu"}),
        ((2, 1, 2), unchanged, {"num_local_experts": 6}),
    ],
    ids=["recompute", "lora", "in-place", "unfused", "unfused-recompute", "indivisible"],
)
def test_spread_experts_go_with(ranks, layout, change, changes):
    ranks.run(4, check_gradients, "mixtral", layout, change, changes)


@pytest.mark.slow
def test_experts_that_a_filter_leaves_out_are_spread_too(ranks):
    ranks.run(4, check_gradients, "gpt_oss", (1, 1, 2), filter=in_attention)


def in_attention(_, name):
    return "self_attn" in name


def with_a_gain_for_each(model):
    model.set_experts_implementation("batched_mm")
    for each in experts_in(model):
        if not hasattr(each, "has_post_expert_norm"):
            return model  # an older transformers
        each.has_post_expert_norm, each._apply_post_expert_norm = True, lambda rows, ids: rows * (1 + ids[:, None])
    return model


@pytest.mark.slow
def test_a_norm_after_spread_experts_knows_whose_rows_it_has(ranks):
    ranks.run(4, check_gradients, "mixtral", (2, 1, 2), with_a_gain_for_each, {"num_local_experts": 8})


def check_adapted(group, device):
    mesh, targets = mesh_of((2, 1, 1)), {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    reference, model = (adapted(each, **targets) for each in mixtures("mixtral", device))
    assert_same_step(te.prepare(model, mesh), reference, *replicas_batches(mesh, "padded", device))


@pytest.mark.slow
def test_experts_with_adapters_are_not_split(ranks):
    ranks.run(4, check_adapted)


def check_balancing(group, device, kind, layout):
    mesh, (reference, model) = mesh_of(layout), mixtures(kind, device, **BALANCED)
    te.prepare(model, mesh)
    for form in ("dense", "padded"):
        batch = batch_of(0, form, device)[0]
        with OFF:
            got, want = model(**batch), reference(**batch)
        assert_close(got.aux_loss, want.aux_loss, 1e-5), assert_close(got.loss, want.loss, 1e-5)
        got.loss.backward(), want.loss.backward()
        assert_same_whole_gradients(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [("mixtral", (2, 2, 2)), ("qwen3_moe", (4, 1, 1)), ("gpt_oss", (1, 2, 4))])
def test_the_balancing_loss_is_the_plain_models(ranks, kind, layout):
    ranks.run(4, check_balancing, kind, layout)


def trained(model, optimizer, device):
    with OFF:
        model(**batch_of(0, "padded", device)[0]).loss.backward()
    optimizer.step(), optimizer.zero_grad()


def check_files(group, device, kind, layout, other, folder):
    reference, model = mixtures(kind, device)
    te.prepare(model, mesh_of(layout), te.recipe.DelayedScaling())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (reference, model)]
    trained(reference, optimizers[0], device), trained(model, optimizers[1], device)
    model(**batch_of(0, "padded", device)[0]).loss.backward()  # in FP8, for the scales
    model.zero_grad()
    te.save_sharded_checkpoint(folder / "sharded", model, optimizers[1])
    resumed = te.prepare(mixture(kind, device), mesh_of(other), te.recipe.DelayedScaling())
    optimizer = torch.optim.SGD(resumed.parameters(), 0.1, momentum=0.9, foreach=True)  # as on a GPU
    te.load_sharded_checkpoint(folder / "sharded", resumed, optimizer)
    trained(reference, optimizers[0], device), trained(resumed, optimizer, device)
    resumed.save_pretrained(folder / "whole")
    loaded, report = type(reference).from_pretrained(folder / "whole", output_loading_info=True)
    assert not any(report.values())
    for name, each in reference.named_parameters():
        assert_close(loaded.get_parameter(name), each.cpu())
    model.load_state_dict(loaded.state_dict())
    te.export_fp8_weights(model, folder / "export")
    if dist.get_rank() == 0:
        assert same(read(folder / "export"), exported(loaded.to(device), folder / "plain"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "other"),
    [("qwen3_moe", (1, 1, 4), (2, 1, 2)), ("gpt_oss", (2, 1, 2), (1, 1, 1)), ("mixtral", (1, 2, 2), (1, 1, 4))],
)
def test_files_hold_the_whole_model_and_load_under_another_layout(ranks, kind, layout, other, tmp_path):
    ranks.run(4, check_files, kind, layout, other, tmp_path)


def check_refusals(group, device):
    with pytest.raises(ValueError, match=r"6 experts do not divide among ep=4 ranks\. Use ep=1, 2, 3, 6"):
        te.prepare(mixture("mixtral", device, num_local_experts=6), mesh_of((1, 1, 4)))
    with pytest.raises(ValueError, match="no experts to spread"):
        te.prepare(plain("llama", device), mesh_of((1, 1, 4)))


@pytest.mark.slow
def test_an_ep_that_does_not_suit_the_model_is_refused(ranks):
    ranks.run(4, check_refusals)
