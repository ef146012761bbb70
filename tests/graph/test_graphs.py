"""Training through CUDA graphs gives the eager results, bit for bit, down to the scaling state."""

import copy
import gc
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
import userbuffers
from distfp8.graph.capture import Capture
from distfp8.recipe import DelayedScaling
from tests.helpers import error
from tests.quantization.model import snapshot
from tests.tensor_parallel.test_methods import CONFIGS, GEMMS, explained
from tests.transformer.training import (
    DELAYED,
    HIDDEN,
    RECIPES,
    TOKENS,
    batch,
    descend,
    differences,
    fp8,
    llama,
    rotary,
    train,
)

pytestmark = pytest.mark.gpu
GPU = "cuda"
WARMING = DelayedScaling(amax_history_len=4, warmup_steps=2)
CUSTOM = DelayedScaling(amax_history_len=4, amax_compute_algo=lambda history: history.mean(0) * 4)


def cases(**recipes):
    return pytest.mark.parametrize("recipe", recipes.values(), ids=recipes)


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")


@pytest.fixture
def replays(monkeypatch):
    """Tells a replay from an eager call, which would match as well."""
    calls, replay = [], Capture.replay
    monkeypatch.setattr(Capture, "replay", lambda *args: calls.append(None) or replay(*args))
    return calls


def graphed(modules, recipe, kwargs=None, **options):
    samples = (batch(GPU, 99)[0],)
    if isinstance(modules, tuple):
        samples, kwargs = [samples] * len(modules), kwargs and [kwargs] * len(modules)
    return te.make_graphed_callables(
        modules, samples, 1, sample_kwargs=kwargs, enabled=recipe is not None, recipe=recipe, **options
    )


def both_ways(build, recipe, caches=False, tokens=TOKENS, **options):
    """The results of two layers, graphed and then eager."""
    results, kwargs = [], rotary(GPU, tokens)
    for captured in (True, False):
        model = nn.ModuleList([build(GPU, seed) for seed in (1, 2)])
        if captured:
            graphed(tuple(model), recipe, kwargs, cache_quantized_params=caches)

        def forward(x, microbatch, model=model):
            for layer in model:
                x = layer(x, **kwargs, is_first_microbatch=microbatch == 0 if caches else None)
            return x

        results.append(train(model, forward, recipe, GPU, **options))
    return results


@cases(plain=None, **RECIPES)
def test_graphed_layers_train_as_eager_ones(recipe, replays):
    assert not differences(*both_ways(llama, recipe, microbatches=2, steps=3))
    assert len(replays) == (8 if isinstance(recipe, DelayedScaling) else 12)  # two passes fit the scales


def test_graphs_hold_the_default_attention_backend(monkeypatch):
    monkeypatch.delenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO")
    assert not differences(*both_ways(llama, None, steps=2), limit=0.015)


def test_replays_draw_the_eager_dropout_masks():
    assert not differences(*both_ways(partial(llama, hidden_dropout=0.2, bias=True), DELAYED))


@pytest.mark.parametrize("in_fp8", [False, True])
def test_each_replay_draws_an_attention_dropout_mask_that_its_backward_shares(in_fp8):
    layer = te.DotProductAttention(2, 128, attention_dropout=0.25, attn_mask_type="no_mask", qkv_format="bshd")
    q, k = torch.zeros(2, 1, 128, 2, 128, device=GPU, dtype=torch.bfloat16)
    v = torch.eye(128).to(q)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()  # makes the output the weights
    grad = v.detach().flatten(2)  # and dv their transpose

    def step():
        with te.autocast(in_fp8, recipe=te.recipe.Float8CurrentScaling(fp8_dpa=True)):
            out = layer(q, k, v)
        return out.detach().view_as(v), torch.autograd.grad(out, v, grad)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, dv = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        assert torch.equal(masks[-1], dv.transpose(1, 3) != 0)
    assert abs(masks[0].float().mean() - 0.75) < 0.01
    assert abs((masks[0] & masks[1]).float().mean() - 0.75**2) < 0.01


def test_graphs_take_over_after_the_warmup_steps(replays):
    assert not differences(*both_ways(llama, WARMING, steps=5))
    assert len(replays) == 4


@cases(plain=None, delayed=DELAYED, block=RECIPES["block"], warming=WARMING)
@pytest.mark.parametrize("fused", [False, True], ids=["grad", "main_grad"])
def test_later_microbatches_reuse_the_cast_weights_and_add_their_gradients(recipe, fused, replays):
    build = partial(llama, fuse_wgrad_accumulation=fused)
    assert not differences(*both_ways(build, recipe, caches=True, microbatches=3, steps=3))
    assert len(replays) == {WARMING: 6, DELAYED: 12}.get(recipe, 18)


def test_the_first_steps_of_graphed_layers_lose_no_gradient(replays):
    layer, (x, dy) = te.Linear(HIDDEN, HIDDEN, params_dtype=torch.bfloat16, device=GPU), batch(GPU, 0)
    graphed(layer, DELAYED)
    want = 1e-8 * dy.flatten(0, 1).float().t() @ x.detach().flatten(0, 1).float()
    for gain in (math.inf, math.inf, 1e-8, 1e-8, 1e-8, 1e-8):
        layer.zero_grad()
        fp8(DELAYED)(layer)(x).backward(gain * dy)
        torch.cuda.synchronize()
        assert gain == math.inf or error(layer.weight.grad, want) < 0.1
    assert len(replays) == 2


@pytest.mark.parametrize("by_optimizer", [False, True])
def test_a_replay_does_not_use_the_cast_of_a_weight_that_has_changed(by_optimizer, replays):
    layer, x = te.Linear(HIDDEN, HIDDEN, bias=False, params_dtype=torch.bfloat16, device=GPU), batch(GPU, 0)[0]
    graphed(layer, RECIPES["current"], cache_quantized_params=True)
    with te.autocast():
        before = [layer(x, is_first_microbatch=first).detach().clone() for first in (True, False)][1]
        if by_optimizer:
            layer.weight.grad = 2 * layer.weight.detach()
            torch.optim.SGD([layer.weight], 1.0, fused=True).step()
        else:
            layer.weight.detach().neg_()
        for first in (False, True, False):
            assert error(layer(x, is_first_microbatch=first), -before) < 2e-3
    assert len(replays) == 4


def test_making_graphs_leaves_no_trace():
    layer, kwargs, hooks = llama(GPU, hidden_dropout=0.1, fuse_wgrad_accumulation=True), rotary(GPU), []

    def everything():
        gradients = {f"{name}.grad": getattr(p, "main_grad", p.grad).clone() for name, p in layer.named_parameters()}
        return snapshot(layer) | gradients | {"random": torch.get_device_module(GPU).get_rng_state()}

    x, dy = batch(GPU, 0)
    with fp8(DELAYED):
        y = layer(x, **kwargs)
    y.backward(dy)  # y keeps autograd nodes of the default stream alive
    before = everything()
    watching = {f"{when}_warmup_hook": partial(hooks.append, when) for when in ("pre", "post")}
    assert graphed(layer, DELAYED, kwargs, cache_quantized_params=True, **watching) is layer
    assert not differences(everything(), before)
    assert hooks == ["pre", "post"]


def test_evaluation_copies_and_loaded_states_mix_with_replays(replays):
    results, kwargs = [], rotary(GPU)
    for captured in (True, False):
        layer = graphed(llama(GPU), DELAYED, kwargs) if captured else llama(GPU)
        forward = partial(lambda model, x, _: model(x, **kwargs), layer)
        train(layer, forward, DELAYED, GPU, steps=3)
        saved, twin = snapshot(layer), copy.deepcopy(layer)
        with torch.no_grad(), fp8(DELAYED):
            evaluated = layer.eval()(batch(GPU, 7)[0][:50], **kwargs)
        train(layer.train(), forward, DELAYED, GPU, steps=1, seed=2)
        layer.load_state_dict(saved)
        copied = train(twin, partial(forward.func, twin), DELAYED, GPU, steps=1)
        results.append(train(layer, forward, DELAYED, GPU, steps=2) | {"evaluated": evaluated})
        results[-1] |= {f"copy's {key}": value for key, value in copied.items()}
    assert not differences(*results)
    assert len(replays) == 4


def test_a_graph_for_inference_follows_the_scales(replays):
    layer, kwargs, x = llama(GPU).eval(), rotary(GPU), batch(GPU, 5)[0]
    with torch.no_grad():
        graphed(layer, DELAYED, kwargs)
    for seed in range(2):
        twin = copy.deepcopy(layer.eval())
        with torch.no_grad(), fp8(DELAYED):
            assert not differences({"output": layer(x, **kwargs)}, {"output": twin(x, **kwargs)})
        train(layer.train(), lambda x, _: layer(x, **kwargs), DELAYED, GPU, steps=1, seed=seed)
    assert len(replays) == 2


class Checkpointed(nn.Module):
    def __init__(self, device, seed):
        super().__init__()
        self.layer = llama(device, seed)

    def forward(self, x, **kwargs):
        return checkpoint(self.layer, x, use_reentrant=False, preserve_rng_state=False, **kwargs)


def test_a_recompute_inside_the_graphs_uses_its_forwards_scales(replays):
    assert not differences(*both_ways(Checkpointed, DELAYED, steps=6))
    assert len(replays) == 8


@pytest.mark.parametrize("caches", [False, True])
def test_an_interleaved_pipeline_keeps_several_microbatches_in_flight(caches, replays):
    order, results = [1, 1, 2, 2, -2, 1, -2, 2, -1, -2, -1, -1], []
    for captured in (True, False):
        torch.manual_seed(1)
        model = nn.ModuleList(te.LayerNormMLP(HIDDEN, 64, params_dtype=torch.bfloat16, device=GPU) for _ in range(2))
        calls, kept = [layer for layer in model for _ in range(3)], {}
        if captured:
            options = {"fp8_enabled": True, "fp8_recipe": DELAYED, "fp8_weight_caching": caches, "_order": order}
            calls = te.make_graphed_callables(tuple(model), [(batch(GPU, 99)[0],)] * 6, 1, **options)
        for step in range(3):
            flying = {1: [], 2: []}
            for turn, chunk in enumerate(order):
                microbatch = order[:turn].count(chunk)
                x, dy = batch(GPU, 12 * step + turn)
                if chunk > 0:
                    with fp8(DELAYED):
                        y = calls[3 * (chunk - 1) + microbatch](
                            x, is_first_microbatch=not microbatch if caches else None
                        )
                    flying[chunk].append((x, y))
                else:
                    x, y = flying[-chunk][microbatch]
                    y.backward(dy)
                    kept |= {f"{step}.{turn} output": y.detach().clone(), f"{step}.{turn} input gradient": x.grad}
            descend(model)
        results.append(kept | snapshot(model))
    assert not differences(*results)
    assert len(replays) == (9 if caches else 11)  # a chunk is eager until its first gradient has been folded in


def test_calls_that_the_graphs_do_not_stand_for_raise():
    layer, (x, dy) = te.Linear(HIDDEN, HIDDEN, params_dtype=torch.bfloat16, device=GPU), batch(GPU, 0)
    graphed(layer, DELAYED)
    for recipe, call, complaint in (
        (None, lambda: layer(x), "recipe None"),
        (RECIPES["current"], lambda: layer(x), "recipe Float8CurrentScaling"),
        (DELAYED, lambda: layer(x[:5]), r"args\[0\] is torch.bfloat16 \[5, 2, 128\]"),
        (DELAYED, lambda: layer(x, is_first_microbatch=True), "cache_quantized_params"),
        (DELAYED, torch.autocast(GPU, torch.bfloat16)(lambda: layer(x)), "torch.autocast dtype"),
    ):
        with pytest.raises(ValueError, match=complaint), fp8(recipe):
            call()
    for _ in range(2):
        fp8(DELAYED)(layer)(x).backward(dy)
    torch.cuda.synchronize()
    with fp8(DELAYED):
        overwritten, _ = layer(x), layer(x)
    with pytest.raises(RuntimeError, match="has been overwritten"):
        overwritten.backward(dy)


def test_a_retained_graph_repeats_its_backward():
    layer, (x, dy) = te.LayerNormMLP(HIDDEN, 64, params_dtype=torch.bfloat16, device=GPU), batch(GPU, 0)
    y = graphed(layer, None, retain_graph_in_backward=True, clone_param_grads_on_return=False)(x)
    y.backward(dy, retain_graph=True)
    once = {name: 3 * p.grad for name, p in layer.named_parameters()}
    y.backward(2 * dy)
    assert not differences({name: p.grad for name, p in layer.named_parameters()}, once)


def test_an_unused_parameter_must_be_allowed():
    layer = te.Linear(HIDDEN, HIDDEN, return_bias=False, params_dtype=torch.bfloat16, device=GPU)
    layer.spare = nn.Parameter(torch.ones(1, device=GPU))
    with pytest.raises(ValueError, match="spare of Linear got no gradient"):
        graphed(layer, None)
    x, dy = batch(GPU, 0)
    graphed(layer, None, allow_unused_input=True)(x).backward(dy)
    assert layer.spare.grad is None and layer.weight.grad is not None


def whole_steps(build, recipe, eager_steps, tokens=TOKENS, seed=0):
    """Two microbatches and the optimizer in one `torch.cuda.graph`, and then the same eagerly."""
    results, kwargs = [], rotary(GPU, tokens)
    for captured in (True, False):
        layer, kept, graph, inputs = build(GPU), {}, None, [batch(GPU, 0), batch(GPU, 0)]

        def step(layer=layer, inputs=inputs):
            found = {}
            for microbatch, (x, dy) in enumerate(inputs):
                x = x.detach().requires_grad_()
                with fp8(recipe):
                    y = layer(x, **kwargs, is_first_microbatch=microbatch == 0)
                y.backward(dy)
                found |= {f"output {microbatch}": y.detach(), f"input gradient {microbatch}": x.grad}
            return found | descend(layer)

        for number in range(eager_steps + 3):
            for microbatch, pair in enumerate(inputs):
                for static, values in zip(pair, batch(GPU, seed + 2 * number + microbatch)):
                    static.detach().copy_(values.detach())
            if captured and number == eager_steps:
                te.Linear(16, 16, device=GPU)  # a layer that comes and goes must not matter
                gc.collect()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                    found = step()
            if graph is None:
                found = step()
            else:
                graph.replay()
            kept |= {f"step {number} {name}": value.clone() for name, value in found.items()}
        # The host counts no replays.
        results.append(kept | {key: value for key, value in snapshot(layer).items() if not key.endswith("steps")})
    return results


@cases(**RECIPES, warming=WARMING, custom=CUSTOM)
def test_a_whole_step_replays_with_its_update(recipe):
    assert not differences(*whole_steps(llama, recipe, eager_steps=2))


def overlapped(group, device, config, recipe, whole):
    te.initialize_ub([1, 1], 1, ub_cfgs=dict.fromkeys(GEMMS, CONFIGS[config][0]))
    built, options = [], {"tokens": 2 * TOKENS, "seed": 10 * group.rank()}

    def build(*args):
        built.append(llama(*args, tp_group=group, set_parallel_mode=True, sequence_parallel=True))
        return built[-1]

    results = whole_steps(build, recipe, 1, **options) if whole else both_ways(build, recipe, steps=4, **options)
    assert CONFIGS[config][1] in explained(built[0])
    te.initialize_ub([1, 1], 1)
    userbuffers.free(group)
    return differences(*results)


@pytest.mark.parametrize(
    ("config", "recipe", "whole"),
    [(0, "delayed", False), (2, "current", False), (5, "block", False), (0, "delayed", True)],
)
def test_sequence_parallel_ranks_replay_with_overlap(pools, monkeypatch, config, recipe, whole):
    monkeypatch.setitem(pools[GPU].settings, "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert pools[GPU].run(2, overlapped, config, RECIPES[recipe], whole) == [[], []]
