"""Once it is under way, training neither waits for the GPU nor piles anything up."""

import gc
from contextlib import contextmanager

import pytest
import torch

import distfp8 as te
from tests.transformer.training import DELAYED, RECIPES, batch, fp8, llama, rotary

recipes = pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["plain", *RECIPES])


def under_way(recipe, device, tokens=96, graphed=False):
    """A function that takes one more step of two microbatches."""
    layer, kwargs = llama(device, hidden_dropout=0.1), rotary(device, tokens)
    x, dy = (each.detach()[:tokens] for each in batch(device, 0))
    x.requires_grad_()
    if graphed:
        options = {"enabled": recipe is not None, "recipe": recipe, "cache_quantized_params": True}
        te.make_graphed_callables(layer, (x,), 1, sample_kwargs=kwargs, **options)

    def step(microbatches=2):
        for microbatch in range(microbatches):
            with fp8(recipe):
                y = layer(x, **kwargs, is_first_microbatch=microbatch == 0)
            y.backward(dy)
        layer.zero_grad()
        x.grad = None

    step(), step()
    return step


@contextmanager
def syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@recipes
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
def test_a_step_makes_no_host_sync(recipe, graphed):
    step = under_way(recipe, "cuda", graphed=graphed)
    te.Linear(16, 16, device="cuda")  # a new layer makes delayed scaling plan its update again
    with syncs_raise():
        step(), step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()


def held(device):
    tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
    return {"tensors": tensors, "bytes": torch.cuda.memory_allocated() if device == "cuda" else 0}


def growth(step, device):
    gc.collect()
    gc.disable()
    try:
        step(1)  # drops what was kept for the layers that have just been collected
        before = held(device)
        for _ in range(100):
            step(1)
        return {what: count - before[what] for what, count in held(device).items()}
    finally:
        gc.enable()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("recipe", ["delayed+attention", "current", "block"])
def test_memory_is_flat_without_the_garbage_collector(device, recipe):
    grown = growth(under_way(RECIPES[recipe], device, tokens=4), device)
    assert max(grown.values()) <= 0, grown


@pytest.mark.gpu
def test_memory_is_flat_under_graphs():
    grown = growth(under_way(DELAYED, "cuda", graphed=True), "cuda")
    assert max(grown.values()) <= 0, grown
