"""`delay_wgrad_compute` against the same layer without it."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from tests.helpers import error
from tests.tensor_parallel.compare import RECIPES, seeded

LAYERS = {
    "linear": functools.partial(te.Linear, 24, 40),
    "split": functools.partial(te.LayerNormLinear, 24, 40, parameters_split={"a": 8, "b": 32}),
    "mlp": functools.partial(te.LayerNormMLP, 24, 32, activation="swiglu"),
}


def weights_of(layer):
    return [parameter for parameter in layer.parameters() if parameter.dim() == 2]


def backwards(layer, recipe, device, call=lambda layer, x: layer(x), seed=0):
    """Three microbatches in flight. Gives their inputs' gradients."""
    torch.manual_seed(seed)
    like = weights_of(layer)[0]
    inputs = [torch.randn(n, like.shape[1], device=device, dtype=like.dtype, requires_grad=True) for n in (6, 4, 10)]
    with te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
        outputs = [call(layer, x) for x in inputs]
    for y in outputs:
        y.backward(torch.randn_like(y))
    return [x.grad for x in inputs]


def compare(build, recipe, device, fused=False, **how):
    now, later = (seeded(build, device=device, fuse_wgrad_accumulation=fused, delay_wgrad_compute=d) for d in (0, 1))
    for weight in weights_of(now) + weights_of(later) if fused else ():
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    want, got = backwards(now, recipe, device, **how), backwards(later, recipe, device, **how)
    assert all((w.main_grad == 1).all() if fused else w.grad is None for w in weights_of(later))
    for _ in range(3):
        later.backward_dw()
    for layer, results in ((now, want), (later, got)):
        results += [p.main_grad if fused and p.dim() == 2 else p.grad for p in layer.parameters()]
    # With no weight's GEMM beside it, a column layer's dx takes another overlap method, and on a GPU another kernel.
    assert max(error(*pair) for pair in zip(got, want)) < (5e-3 if recipe and later.tp_size > 1 else 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("recipe", [None, "current", "delayed", "block"])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_gradients_are_those_of_a_plain_backward(device, kind, recipe, fused):
    compare(LAYERS[kind], recipe, device, fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_works_inside_a_checkpoint(device, reentrant):
    compare(LAYERS["mlp"], "delayed", device, call=functools.partial(checkpoint, use_reentrant=reentrant))


@pytest.mark.slow
def test_it_works_with_the_mlps_own_checkpoint_and_compiled(device):
    compiled = torch.compile(lambda layer, x: layer(2 * x), backend="eager", dynamic=False)
    compare(functools.partial(LAYERS["mlp"], checkpoint=True), "current", device, call=compiled)


def sharded(group, device):
    for sequence in (False, True):
        options = {"tp_group": group, "sequence_parallel": sequence}
        builds = [functools.partial(te.Linear, 24, 40, parallel_mode=mode, **options) for mode in ("column", "row")]
        builds.append(functools.partial(LAYERS["mlp"], set_parallel_mode=True, **options))
        for build in builds:
            for recipe, fused in ((None, False), ("current", True), ("block", False)):
                compare(build, recipe, device, fused, seed=group.rank())


def test_it_works_under_tensor_parallelism(ranks):
    ranks.run(2, sharded)


def test_each_call_adds_the_oldest_backward_and_fires_the_hooks(device):
    layer, seen = te.Linear(2, 1, device=device, delay_wgrad_compute=True), []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append("done"))
    for value in (1.0, 10.0):
        layer(torch.full((1, 2), value, device=device)).sum().backward()
    assert layer.need_backward_dw() and layer.weight.skip_backward_post_hook and layer.bias.grad.item() == 2
    twin = copy.deepcopy(layer)
    layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad[0, 0].item()))
    layer.backward_dw()
    layer.backward_dw()
    assert seen == [1, "done", 11, "done"]
    for each in (layer, twin):
        with pytest.raises(RuntimeError, match="no backward left"):
            each.backward_dw()


def test_frozen_weights_and_other_layers_have_nothing_to_do(device):
    layer = LAYERS["split"](device=device, delay_wgrad_compute=True)
    layer.a_weight.requires_grad_(False)
    backwards(layer, None, device)
    layer.backward_dw()
    assert layer.a_weight.grad is None and layer.b_weight.grad.any()
    for idle in (LAYERS["mlp"](device=device, delay_wgrad_compute=True).requires_grad_(False), te.Linear(24, 4)):
        backwards(idle.to(device), None, device)
        idle.backward_dw()


def test_a_gradient_that_also_reaches_a_leaf_is_not_overwritten(device):
    layer, leaf = te.Linear(2, 2, device=device, delay_wgrad_compute=True), torch.ones(1, 2, device=device)
    leaf.requires_grad_()
    for _ in range(2):
        ((layer(leaf.detach()) + leaf) * 3).sum().backward()
    layer.backward_dw()
    assert layer.weight.grad.tolist() == [[3, 3], [3, 3]]


def test_an_input_that_changed_meanwhile_raises(device):
    layer, x = te.Linear(2, 2, device=device, delay_wgrad_compute=True), torch.ones(1, 2, device=device)
    layer(x).sum().backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        layer.backward_dw()


def wrapped(group, device):
    build, x = functools.partial(te.Linear, 4, 4, device=device, delay_wgrad_compute=True), torch.ones(1, 4).to(device)
    with pytest.raises(ValueError, match="DistributedDataParallel would not reduce"):
        torch.nn.parallel.DistributedDataParallel(build(), process_group=group)(x)
    layer = fully_shard(build(), mesh=DeviceMesh.from_group(group, device))
    layer(x).sum().backward()
    with pytest.raises(RuntimeError, match="FSDP2"):
        layer.backward_dw()


def test_wrappers_that_would_miss_the_gradient_raise(ranks):
    ranks.run(2, wrapped)
