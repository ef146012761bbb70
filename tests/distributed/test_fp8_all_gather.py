"""FSDP2 with FP8 weights in its all-gather, against FSDP2 without."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.kernels.gathered import GatheredWeight
from distfp8.quantization.specs import quantizers_of
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.distributed.test_gradients import whole
from tests.distributed.test_styles import WIDTH, block, plan
from tests.helpers import error
from tests.quantization.model import all_same, mesh_of, randn

MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
CURRENT = Float8CurrentScaling()


class Counted(DefaultAllGather):
    def __init__(self):
        self.sent = []

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        self.sent.append(input_tensor.nbytes)
        return super().__call__(output_tensor, input_tensor, group, async_op)


def sharded(device, tp, recipe, in_fp8, policy=MIXED, meta=False):
    """The last weights have split parameters, and too few rows for every rank to hold one."""
    mesh, first = mesh_of(tp, 1), block(device, recipe)
    if tp > 1:
        parallelize_module(first, mesh["tp"], plan(False))
    parallel = {"tp_group": mesh.get_group("tp"), "set_parallel_mode": True}
    mlp = te.LayerNormMLP(WIDTH, 22, activation="swiglu", device=device, **parallel)
    model = nn.Sequential(first, mlp, te.Linear(WIDTH, 8, parameters_split={"a": 3, "b": 5}, device=device))
    model = model.to("meta") if meta else model
    for module in (*model, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
    if in_fp8:
        te.enable_fp8_all_gather(model, recipe)
    return model


def train(model, device, tp, recipe, call=None, rate=0.01):
    optimizer, results = torch.optim.AdamW(model.parameters(), rate), []
    for step in range(2):
        optimizer.zero_grad()
        for microbatch in range(2):
            x = randn(2, 5, WIDTH, device=device, seed=dist.get_rank() // tp + 4 * microbatch, gain=1 + step)
            with te.autocast(recipe=recipe):
                results.append((call or model)(x))
            results[-1].float().square().mean().backward()
        results += [te.clip_grad_norm_(model, 0.1, mesh_of(tp, 1)), *(whole(p.grad) for p in model.parameters())]
        optimizer.step()
    return results + [whole(parameter) for parameter in model.parameters()]


def both_ways(group, device, tp, recipe, policy=MIXED, rate=0.01):
    models = [sharded(device, tp, recipe, in_fp8, policy) for in_fp8 in (False, True)]
    return all_same(*(train(model, device, tp, recipe, rate=rate) for model in models))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "case",
    [
        (1, CURRENT),
        (2, CURRENT),
        (1, Float8CurrentScaling(use_power_2_scales=True, backward_override="dequantized"), MixedPrecisionPolicy()),
        (1, DelayedScaling(warmup_steps=1), MIXED, 0.0),  # a constant weight's delayed scale is its current one
    ],
    ids=["current", "tensor_parallel", "fp32", "delayed"],
)
def test_training_is_bit_for_bit_that_of_the_wide_gather(ranks, case):
    assert all(ranks.run(4, both_ways, *case))


def bytes_sent_and_saved(group, device):
    results = []
    for in_fp8 in (False, True):
        model = te.convert(nn.Sequential(nn.Linear(64, 32, bias=False), nn.Linear(32, 62, bias=False)).to(device))
        fully_shard(model, mesh=mesh_of(1, 1)["dp"], mp_policy=MIXED, reshard_after_forward=True)
        model.set_custom_all_gather(counted := Counted())
        if in_fp8:
            te.enable_fp8_all_gather(model)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            y = model(torch.ones(1, 64, device=device, requires_grad=True))
        held = sum(tensor.untyped_storage().nbytes() for tensor in saved if min(tensor.shape, default=0) >= 32)
        y.sum().backward()
        results.append((counted.sent, held))
    return results


def test_half_the_bytes_travel_and_no_weight_is_held_for_the_backward(ranks):
    elements = 8 * 64 + 16 * 32
    assert ranks.run(4, bytes_sent_and_saved) == [[([2 * elements] * 2, 0), ([elements] * 2, 0)]] * 4


def recomputed_and_compiled(group, device):
    want, models = train(sharded(device, 1, CURRENT, False), device, 1, CURRENT), []
    for wrap in (partial(partial, checkpoint, use_reentrant=False), None):
        models.append(model := sharded(device, 1, CURRENT, True))
        torch._dynamo.reset()
        for part in model if wrap else (model[0].gate, model[2]):
            part.forward = (wrap or partial(torch.compile, backend="aot_eager", fullgraph=True))(part.forward)
    recomputed, compiled = (train(model, device, 1, CURRENT) for model in models)
    return all_same(recomputed, want) and max(map(error, compiled[:10], want)) < 0.015


@pytest.mark.slow
def test_checkpointed_and_compiled_modules_take_gathered_weights(ranks):
    assert all(ranks.run(4, recomputed_and_compiled))


def reloaded(group, device, folder):
    source = sharded(device, 2, CURRENT, True)
    train(source, device, 2, CURRENT)
    torch.save(source.state_dict(), file := io.BytesIO())
    assert b"distfp8" not in file.getvalue()
    dcp.save(te.sharded_state_dict(source), checkpoint_id=folder)
    assigned, empty = (sharded(device, 2, CURRENT, True, meta=True) for _ in range(2))
    assigned.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), assign=True)
    te.load_sharded_checkpoint(folder, empty.to_empty(device=device))
    assigned[1].set_custom_all_gather(first := Counted())
    source[1].set_custom_all_gather(second := Counted())
    want = train(source, device, 2, CURRENT)
    return (
        all(all_same(train(each, device, 2, CURRENT), want) for each in (assigned, empty)) and first.sent == second.sent
    )


@pytest.mark.slow
def test_checkpoints_are_plain_and_load_into_a_meta_model(ranks, tmp_path):
    assert all(ranks.run(4, reloaded, tmp_path))


def tied_and_filtered(group, device):
    def output(in_fp8):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(24, 16), nn.Linear(16, 16), nn.Linear(16, 24)).to(device)
        model[2].weight = model[0].weight
        fully_shard(te.convert(model, filter=lambda module, name: True), mesh=mesh_of(1, 1)["dp"])
        if in_fp8:
            te.enable_fp8_all_gather(model, filter=lambda _, name: name != "1")
        with te.autocast(enabled=False):
            return model(torch.arange(24, device=device))

    return torch.equal(output(True), output(False))


def test_tied_and_filtered_weights_keep_every_bit(ranks):
    assert all(ranks.run(4, tied_and_filtered))


def test_outside_fp8_a_gathered_weight_is_its_rounded_values_with_a_notice(device, caplog):
    rounded, x = randn(8, 16, device=device, seed=0).to(torch.float8_e4m3fn), randn(4, 16, device=device, seed=1)
    gathered = GatheredWeight(rounded.view(torch.uint8), x.new_tensor(0.5), quantizers_of(CURRENT)[1], torch.float32)
    layer = te.Linear(16, 8, bias=False, device=device)
    layer.weight = nn.Parameter(gathered)
    assert torch.equal(2 * gathered, rounded.float()) and error(layer(x), x @ rounded.float().t() / 2) < 1e-6
    assert "gathered in FP8 is used outside FP8" in caplog.text
    with pytest.raises(RuntimeError, match="cannot change a weight"):
        gathered.zero_()


def mistakes(group, device):
    def layer(recipe=None, **arguments):
        return fully_shard(te.convert(nn.Linear(16, 16, device=device), recipe), mesh=mesh_of(1, 1)["dp"], **arguments)

    (used := layer())(torch.ones(1, 16, device=device)).sum().backward()
    for model, message in (
        (te.Linear(16, 16), "Call fully_shard first"),
        (nn.Linear(16, 16), "Call convert first"),
        (layer(Float8BlockScaling()), "cannot serve Float8BlockScaling"),
        (layer(reshard_after_forward=2), "reshard_after_forward=2"),
        (layer(offload_policy=CPUOffloadPolicy(pin_memory=False)), "CPUOffloadPolicy"),
        (used, "before any forward"),
    ):
        with pytest.raises(ValueError, match=message):
            te.enable_fp8_all_gather(model)


def test_mistakes_are_named(ranks):
    ranks.run(4, mistakes)
