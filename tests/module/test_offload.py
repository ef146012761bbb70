"""Activation offload by `torch.autograd.graph.save_on_cpu`."""

import contextlib
import functools
import gc

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.recipe import Float8CurrentScaling
from tests.helpers import error
from tests.tensor_parallel import compare

RECIPES = compare.RECIPES | {"attention": Float8CurrentScaling(fp8_dpa=True)}
TOKENS, HIDDEN = 34, 128
LLAMA = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False, "num_gqa_groups": 1, "hidden_dropout": 0}
LLAMA |= {"fuse_qkv_params": True}


def transformer(device, **options):
    build = functools.partial(te.TransformerLayer, HIDDEN, 136, 2, attention_dropout=0, params_dtype=torch.bfloat16)
    return compare.seeded(build, device=device, **options)


def stored(device):
    with te.quantized_model_init():
        return transformer(device)


LAYERS = {"default": transformer, "llama": functools.partial(transformer, **LLAMA), "stored": stored}


def results(layer, recipe, device, hooks=contextlib.nullcontext, call=lambda run, x: run(x)):
    torch.manual_seed(2)
    x, dy = torch.randn(2, TOKENS, 2, HIDDEN, device=device, dtype=torch.bfloat16)
    angles = te.RotaryPositionEmbedding(HIDDEN // 2)(TOKENS * layer.tp_size).to(device)
    with hooks(), te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
        y = call(functools.partial(layer, rotary_pos_emb=angles), x.requires_grad_())
    y.backward(dy)
    trained = [p.grad for name, p in layer.named_parameters() if p.requires_grad and "key_bias" not in name]
    return [y, x.grad, *trained]


def check(build, recipe, device, pinned=True, **how):
    want = results(build(device), recipe, device)
    got = results(build(device), recipe, device, functools.partial(save_on_cpu, pinned), **how)
    # Pinned copies are contiguous, so the libraries may take other kernels and round otherwise.
    assert max(error(*pair) for pair in zip(got, want)) < 0.015


@pytest.mark.parametrize("recipe", [None, "current", "delayed", "block", "attention"])
@pytest.mark.parametrize(("kind", "pinned"), [("default", False), ("default", True), ("llama", True), ("stored", True)])
def test_offloaded_gradients_match(device, kind, pinned, recipe):
    check(LAYERS[kind], recipe, device, pinned)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_input_can_be_offloaded(device, reentrant):
    check(transformer, "delayed", device, call=functools.partial(checkpoint, use_reentrant=reentrant))


def sharded(group, device):
    build = functools.partial(transformer, tp_group=group, set_parallel_mode=True, sequence_parallel=True)
    for recipe in (None, "current", "block"):
        check(build, recipe, device)


def test_it_works_under_sequence_parallelism(ranks):
    ranks.run(2, sharded)


def live_storages():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta]
    return {id(storage): storage for storage in storages}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "recipe"), [("default", None), ("default", "block"), ("llama", "attention")])
def test_nothing_large_is_held_but_through_the_hooks(device, kind, recipe):
    layer, packed = LAYERS[kind](device), []
    x = torch.randn(TOKENS, 2, HIDDEN, device=device, dtype=torch.bfloat16, requires_grad=True)
    results(layer, recipe, device)  # a first call may set up workspaces
    before = live_storages()
    hooks = saved_tensors_hooks(lambda t: packed.append(t.nbytes), lambda _: None)
    with hooks, te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
        y = layer(x)
    held = sum(storage.nbytes() for key, storage in live_storages().items() if key not in before)
    assert held - y.nbytes < x.nbytes / 16 and sum(packed) > 6 * x.nbytes
