"""Experts under FSDP2 and DDP: the same mean as without expert parallelism, or an error that says what to do."""

import pytest
import torch
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import distfp8 as te
from tests.experts.training import (
    TOKENS,
    Layout,
    assert_matches,
    assert_trains_alike,
    built,
    gradient,
    loss_of,
    shard,
)
from tests.helpers import error

ADVICE = r'fully_shard\(experts, mesh=mesh\["expert_dp"\]\)'


def averages(_group, device, layout, syncs=False, counted=False):
    def share(model, number, mesh):
        own = torch.zeros(TOKENS * layout.tp // 4, device=device)
        return loss_of(model, number, mesh) / te.global_token_count(own, mesh)

    (model, mesh), (whole, _) = built(device, layout), built(device)
    divisor, loss = (TOKENS, share) if counted else (4 // layout.tp, loss_of)
    assert_trains_alike(shard(model, mesh), whole, mesh, divisor, syncs, loss)


def test_fsdp_needs_no_factor_and_no_sync(ranks):
    ranks.run(4, averages, Layout(ep=2))


@pytest.mark.slow
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    ("layout", "syncs"),
    [
        (Layout(), False),
        (Layout(ep=4), False),
        (Layout(ep=2), True),
        (Layout(cp=2, ep=2), True),
        (Layout(cp=2, ep=4), True),
        (Layout(2, 1, 2, True, True), True),
        (Layout(2, 1, 2, False, True), True),
        (Layout(2, 1, 2, True, False), True),
    ],
    ids=str,
)
def test_every_layout_takes_one_mean(ranks, layout, syncs, counted):
    ranks.run(4, averages, layout, syncs, counted)


def variants(_group, device, kind):
    (model, mesh), (whole, _), divisor = built(device, Layout(ep=2)), built(device), 4
    if kind == "hsdp":
        square, copies = init_device_mesh(device, (2, 2), mesh_dim_names=("a", "b")), mesh["expert_dp"]
        groups = [copies.get_group(), mesh.get_group("tp")]
        experts = DeviceMesh.from_group(groups, device, copies.mesh[:, None], mesh_dim_names=("a", "b"))
        fully_shard(model.experts, mesh=experts)
        fully_shard(model, mesh=square)
    elif kind == "by rows":
        shard(model, mesh, shard_placement_fn=lambda _: Shard(1))
    elif kind == "experts alone":
        fully_shard(model.experts, mesh=mesh["expert_dp"])
    else:
        divisor = 3
        for module in (shard(model, mesh), model.experts):
            module.set_gradient_divide_factor(divisor)
            module.set_force_sum_reduction_for_comms(True)
    assert_trains_alike(model, whole, mesh, divisor)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hsdp", "by rows", "experts alone", "own factor"])
def test_other_uses_of_fsdp_take_one_mean_too(ranks, kind):
    ranks.run(4, variants, kind)


def reduces_once(_group, device):
    (model, mesh), (whole, _) = built(device, Layout(ep=2)), built(device)
    shard(model, mesh)
    for number in range(3):
        model.set_requires_gradient_sync(number > 0)
        loss_of(model, number, mesh).backward()
        (loss_of(whole, number) / 4).backward()
    assert_matches(model, whole, gradient)


@pytest.mark.slow
def test_unreduced_microbatches_are_divided_once(ranks):
    ranks.run(4, reduces_once)


def not_spread(_group, device, wrapper):
    (model, mesh), (whole, _) = built(device, Layout()), built(device)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else fully_shard(model, mesh=mesh["dp"])
    wrapped.mlp = model.mlp  # for `loss_of`
    assert_trains_alike(model, whole, mesh, 4, False, lambda _, *others: loss_of(wrapped, *others))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_experts_without_a_group_are_wrapped_as_any_layer(ranks, wrapper):
    ranks.run(4, not_spread, wrapper)


def mixes(_group, device):
    model, mesh = built(device, Layout(ep=2))
    with pytest.raises(ValueError, match="DistributedDataParallel would mix"):
        DistributedDataParallel(model)
    assert_matches(model, built(device)[0], limit=0)
    with pytest.raises(ValueError, match="DistributedDataParallel would mix"):
        loss_of(replicate(model), 0, mesh)
    crossed = DeviceMesh(device, [[0, 3], [1, 2]], mesh_dim_names=("a", "b"))["b"]
    for over, fault in [(mesh["dp"], "hold different experts"), (mesh["expert_dp"], "not spread alike")]:
        with pytest.raises(ValueError, match=f"{fault}.*{ADVICE}"):
            loss_of(fully_shard(built(device, Layout(ep=2))[0], mesh=over), 0, mesh)
    fully_shard((model := built(device, Layout(ep=2))[0]).experts, mesh=crossed)
    with pytest.raises(ValueError, match=f"of 2 of the experts.*{ADVICE}"):
        loss_of(model, 0, mesh)


@pytest.mark.slow
def test_a_wrapper_that_would_mix_experts_is_refused(ranks):
    ranks.run(4, mixes)


def left_out(_group, device, kind):
    model, mesh = built(device, Layout(ep=2))
    wrapped = model
    if kind == "ddp":
        names = [f"experts.{name}" for name, _ in model.experts.named_parameters()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        wrapped = DistributedDataParallel(model)
        wrapped.mlp = model.mlp
    elif kind == "fsdp":
        fully_shard(model, mesh=mesh["dp"], ignored_params=set(model.experts.parameters()))
    else:
        fully_shard(model.experts, mesh=mesh["tp"])
        fully_shard(model, mesh=mesh["dp"])
    loss_of(wrapped, 0, mesh).backward()
    steps = [torch.optim.SGD(each.parameters()).step for each in (model, model.experts)]
    for call in (*steps, lambda: te.clip_grad_norm_(model, 1.0, mesh), lambda: te.sync_gradients(model, mesh)):
        with pytest.raises(ValueError, match=f"must be the mean over ranks .0, 1, 2, 3.*{ADVICE}"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "too few ranks"])
def test_experts_outside_the_others_mean_are_refused(ranks, kind):
    ranks.run(4, left_out, kind)


def gathers_in_fp8(_group, device, ep):
    model, mesh = built(device, Layout(ep=ep), dtype=torch.float32)
    te.enable_fp8_all_gather(shard(model, mesh))
    kinds = []
    for layer in (model.mlp, model.experts):
        layer.register_forward_pre_hook(lambda layer, *_: kinds.append(type(layer.fc1_weight).__name__))
    plain = shard(built(device, Layout(ep=ep), dtype=torch.float32)[0], mesh)
    for each in (model, plain):
        with te.autocast():
            loss = loss_of(each, 0, mesh)
        loss.backward()
    assert kinds == ["GatheredWeight", "Parameter"]
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert error(ours.grad.full_tensor(), theirs.grad.full_tensor()) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("ep", [1, 2])
def test_an_fp8_all_gather_leaves_experts_as_they_are(ranks, ep):
    ranks.run(4, gathers_in_fp8, ep)


def starts_on_meta(_group, device, layout):
    model, mesh = built("meta", layout)
    shard(model, mesh).to_empty(device=device)
    whole, _ = built(device)
    for each in (model, whole):
        torch.manual_seed(3)
        each.experts.reset_parameters()
        each.mlp.reset_parameters()
    for name in ("experts", "mlp"):
        assert_matches(model.get_submodule(name), whole.get_submodule(name), limit=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(), Layout(ep=2), Layout(2, 1, 2, True)], ids=str)
def test_a_model_from_the_meta_device_is_one_ranks(ranks, layout):
    ranks.run(4, starts_on_meta, layout)
