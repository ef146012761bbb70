"""What graphs rest on and needs no GPU: orders, arguments, stand-ins, and delayed scaling's bookkeeping."""

import copy
import math
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import distfp8 as te
from distfp8.graph.capture import HOOK_KINDS, Options, Rehearsal, Target
from distfp8.graph.inputs import Arguments, Bindings, slots_of, stand_ins
from distfp8.graph.order import Pool, schedule_of
from distfp8.quantization.replay import rehearsing
from distfp8.recipe import DelayedScaling
from tests.helpers import error
from tests.quantization.model import all_same, randn, snapshot, step
from tests.transformer.training import DELAYED, batch, differences, fp8, llama, rotary, train

CPU = torch.device("cpu")
X = randn(8, 16, device=CPU, seed=0)


def linear(**options):
    return te.Linear(16, 16, device=CPU, **options)


def test_a_pipeline_is_captured_in_its_order_and_each_chunks_backward_in_reverse():
    calls, passes, microbatches = schedule_of(3, [1, 1, 2, -2, 2, -1, -2, -1], [2, 1])
    assert microbatches == 2
    assert calls == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]
    assert " ".join("fb"[backward] + str(call) for call, backward in passes) == "f0 f1 f2 f3 f4 b4 f5 b1 b0 b5 b3 b2"


@pytest.mark.parametrize("order", [[], [1], [-1, 1], [1, 1, -1], [2, -2], [1, -1, 0], [1, -1.5], [1, -1, 1, -1, 2, -2]])
def test_an_impossible_order_raises(order):
    with pytest.raises(ValueError, match="_order="):
        schedule_of(2, order, None)


@pytest.mark.parametrize("sizes", [None, [3], [1, 1], [4, -1]])
def test_chunks_must_share_out_the_modules(sizes):
    with pytest.raises(ValueError, match="_num_layers_per_chunk"):
        schedule_of(3, [1, 2, -2, -1], sizes)


@pytest.mark.parametrize(
    ("position", "survives"), [(0, False), (1, False), (2, True), (3, True), (4, False), (5, False)]
)
def test_saved_memory_survives_only_the_graphs_captured_while_it_was_held(position, survives):
    pool = Pool(None)
    saved, cached = pool.claim(1, 4), pool.claim(1)
    pool.replaying(position)
    assert (saved in pool.intact, cached in pool.intact) == (survives, position > 1)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x": X[:4]}, r"kwargs\['x'\] is torch.float32 \[4, 16\] on cpu, but was captured as torch.float32 \[8, 16\]"),
        ({"x": X.double()}, "is torch.float64"),
        ({"x": X.clone().requires_grad_()}, "requires a gradient"),
        ({"x": None}, "is None"),
        ({"mask": X}, "captured as 'causal'"),
        ({"mask": "no_mask"}, "is 'no_mask'"),
        ({"window": (4, 1)}, r"kwargs\['window'\]\[1\] is 1"),
        ({"window": 4}, "nested in the same way"),
        ({"other": 1}, "keywords"),
    ],
)
def test_arguments_must_be_like_the_sample(change, complaint):
    sample = {"x": X, "mask": "causal", "window": (4, 0)}
    arguments, other = Arguments((), sample, CPU), 2 * X
    assert arguments.static()[1]["x"].data_ptr() != X.data_ptr()
    assert arguments.tensors_of((), {"window": (4, 0), "mask": "causal", "x": other})[0] is other
    with pytest.raises(ValueError, match=complaint):
        arguments.tensors_of((), sample | change)


def test_a_tensor_that_the_host_reads_must_keep_its_values():
    arguments = Arguments((torch.tensor([0, 3, 8]),), {}, torch.device("cuda"))
    assert arguments.tensors_of((torch.tensor([0, 3, 8]),), {}) == []
    with pytest.raises(ValueError, match="with other values"):
        arguments.tensors_of((torch.tensor([0, 4, 8]),), {})


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.double(),
        lambda layer: layer.bias.requires_grad_(False),
        lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias.detach())),
        lambda layer: setattr(layer.weight, "main_grad", torch.zeros(16, 16)),
        lambda layer: setattr(layer.weight, "overwrite_main_grad", True),
    ],
    ids=["moved", "frozen", "replaced", "main_grad", "overwrite"],
)
def test_only_the_values_of_what_a_module_holds_may_change(change):
    layer = linear(fuse_wgrad_accumulation=True)
    layer.weight.main_grad = buffer = torch.zeros(16, 16)
    layer.weight.grad_added_to_main_grad = False
    bindings = Bindings(layer)
    layer.load_state_dict(linear().state_dict())
    buffer.fill_(1)
    bindings.before_forward(), bindings.before_backward()
    assert layer.weight.grad_added_to_main_grad
    change(layer)
    with pytest.raises(RuntimeError, match="make_graphed_callables again"):
        bindings.before_forward(), bindings.before_backward()


def rehearsed(module, recipe, args=(X,), kwargs=None, first=None):
    target = Target(module, module.forward, recipe, Arguments(args, kwargs or {}, CPU))
    with rehearsing(), stand_ins([module], scratch=True):
        rehearsal = Rehearsal(target, first, Options(CPU, False, False, True))
        rehearsal.forward(nullcontext())
        rehearsal.backward(nullcontext())
    return rehearsal


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_a_rehearsal_leaves_no_trace(earlier_steps):
    results, kwargs, hooked = [], rotary(CPU), []
    for rehearses in (True, False):
        layer = llama(CPU, fuse_wgrad_accumulation=True)

        def forward(x, _, layer=layer):
            return layer(x, **kwargs, is_first_microbatch=False)

        train(layer, forward, DELAYED, CPU, steps=earlier_steps)
        if rehearses:
            before, hooks = snapshot(layer), [p.register_hook(hooked.append) for p in layer.parameters()]
            rehearsed(layer, DELAYED, batch(CPU, 2)[:1], kwargs, first=True)
            assert all_same(snapshot(layer), before) and not hooked
            assert all(parameter.grad is None for parameter in layer.parameters())
            for hook in hooks:
                hook.remove()
        results.append(train(layer, forward, DELAYED, CPU, steps=1))
    assert not differences(*results)


def test_a_rehearsal_spares_buffers_and_keeps_weights_tied():
    model = nn.Sequential(linear(), nn.BatchNorm1d(16), linear())
    model[2].weight = model[0].weight
    before, rehearsal = snapshot(model), rehearsed(model, None)
    assert all_same(snapshot(model), before) and model[2].weight is model[0].weight
    assert list(rehearsal.gradients) == ["args[0]", *dict(model.named_parameters())]


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_replay_keeps_the_books_of_an_eager_step(earlier_steps):
    """The graphs' work on the scaling state is done by hand: they raise the pending amaxes."""
    layer = linear()
    for _ in range(earlier_steps):
        step(layer, X, DELAYED)
    twin = copy.deepcopy(layer)
    footprint, (inputs, weights, gradients) = rehearsed(layer, DELAYED).footprint, slots_of(layer)
    for gain in (3.0, 0.5):
        with fp8(DELAYED):
            footprint.replay_forward()
            inputs.state[0], weights.state[0] = (gain * X).abs().max(), layer.weight.detach().abs().max()
        footprint.replay_backward()
        gradients.state[0] = (X / gain).abs().max()
    assert all(slot.state is footprint._states[slot] for slot in slots_of(layer))
    got = snapshot(layer)
    for gain in (3.0, 0.5):
        step(twin, gain * X, DELAYED, dy=X / gain)
    assert not differences(got, snapshot(twin))


def test_a_replay_waits_for_the_gradients_warmup_too():
    layer, recipe = linear(), DelayedScaling(amax_history_len=4, warmup_steps=2)
    footprint, warming = rehearsed(layer, recipe).footprint, []
    for _ in range(4):
        step(layer, X, recipe)
        warming.append(footprint.warming())
    assert warming == [True, True, False, False]


def test_a_replay_waits_until_every_tensor_has_had_a_usable_amax():
    layer, warming = linear(), []
    footprint, unscaled = rehearsed(layer, DELAYED).footprint, snapshot(layer)
    for gain in (math.inf, 0.0, 1.0, 1.0):
        step(layer, X, DELAYED, dy=gain * X)
        warming.append(footprint.warming())
    layer.load_state_dict(unscaled)
    assert [*warming, footprint.warming()] == [True, True, True, False, True]


def replays_begin(group, device):
    layer = linear(tp_group=group, parallel_mode="column")
    footprint, (_, weights, _), warming = rehearsed(layer, DELAYED).footprint, slots_of(layer), []
    for number in range(4):
        step(layer, X, DELAYED)
        if number < 3 and group.rank():
            weights.fitted, weights.report = False, None
        warming.append(footprint.warming())
    return warming


def test_ranks_begin_to_replay_together_whenever_each_hears_of_its_scales(pools):
    assert pools["cpu"].run(2, replays_begin) == [[True, True, True, False]] * 2


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_evaluation_is_replayed_from_the_start_with_the_scales_of_the_moment(earlier_steps):
    layer = linear()
    for _ in range(earlier_steps):
        step(layer, X, DELAYED)
    with torch.no_grad():
        footprint = rehearsed(layer, DELAYED).footprint
    held = footprint._states[slots_of(layer)[0]]
    footprint.replay_forward()
    assert not footprint.warming() and held[1] == earlier_steps * torch.tensor(448.0) / X.abs().max()
    step(layer, 2 * X, DELAYED)
    footprint.replay_forward()
    assert not footprint.warming() and held[1] == layer.state_dict()["fp8_scale"][0]


def test_a_module_cannot_bring_its_own_delayed_step():
    layer = linear()
    layer.forward = fp8(DELAYED)(layer.forward)
    with pytest.raises(ValueError, match="call the module inside the autocast"):
        rehearsed(layer, None)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({}, ValueError, "on one GPU, but they are on cpu"),
        ({"recipe": DELAYED, "fp8_recipe": DELAYED}, ValueError, "recipe and fp8_recipe are two names"),
        ({"recipe": "delayed"}, ValueError, "recipe='delayed'"),
        ({"enabled": (True, False)}, ValueError, "enabled="),
        ({"num_warmup_iters": -1}, ValueError, "num_warmup_iters=-1"),
        ({"sample_args": X}, ValueError, "sample_args must hold 1 tuples"),
        ({"_order": [1, 1, -1, -1]}, ValueError, "sample_args must hold 2 tuples"),
        ({"modules": torch.relu}, ValueError, "must be an nn.Module"),
        ({"fp8_calibrating": "yes"}, ValueError, "calibrating='yes'"),
        ({"capture_time_hooks": [{"forward": {}}]}, ValueError, "capture_time_hooks="),
        ({"modules": te.convert(nn.Linear(16, 16))}, ValueError, "Pass enabled=True and that recipe"),
        ({"_reuse_graph_input_output_buffers": True}, NotImplementedError, "_reuse_graph_input_output_buffers"),
    ],
)
def test_bad_arguments_name_themselves(options, error, complaint):
    with pytest.raises(error, match=complaint):
        te.make_graphed_callables(**{"modules": linear(), "sample_args": (X,)} | options)


def test_capture_time_hooks_run_around_each_capture():
    @contextmanager
    def capture():
        events.append("begin")
        yield
        events.append("end")

    events, layer = [], linear()
    hooks = {kind: {0: lambda module, kind=kind: events.append((kind, module))} for kind in HOOK_KINDS}
    target = Target(layer, layer.forward, None, Arguments((X,), {}, CPU), hooks)
    rehearsal = Rehearsal(target, None, Options(CPU, False, False, True))
    rehearsal.forward(capture()), rehearsal.backward(capture())
    around = [(kind, layer) for kind in HOOK_KINDS]
    assert events == [around[0], "begin", "end", around[1], around[2], "begin", "end", around[3]]


def test_a_hook_that_replays_would_skip_is_refused():
    model = nn.Sequential(linear())
    model[0].register_forward_hook(print)
    with pytest.raises(ValueError, match="submodule 0 has hooks"):
        te.make_graphed_callables(model, (X,))


@contextmanager
def as_if_capturing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr("distfp8.quantization.slots.is_capturing", lambda: True)
        yield


def evaluate(layer, x, recipe):
    with torch.no_grad(), fp8(recipe):
        return layer(x)


@pytest.mark.parametrize(
    ("call", "warmup_steps", "eager_steps", "complaint"),
    [
        (step, 0, 0, "has no state"),
        (evaluate, 0, 0, "has no scales"),
        (step, 3, 2, "2 of warmup_steps=3"),
        (evaluate, 3, 2, "2 of warmup_steps=3"),
    ],
)
def test_a_capture_refuses_what_it_would_freeze(call, warmup_steps, eager_steps, complaint):
    layer, recipe = linear(), DelayedScaling(amax_history_len=4, warmup_steps=warmup_steps)
    for _ in range(eager_steps):
        step(layer, X, recipe)
    with pytest.raises(RuntimeError, match=complaint), as_if_capturing():
        call(layer, X, recipe)


def test_a_capture_after_one_step_does_not_trust_a_gradient_that_overflowed():
    step(layer := linear(), X, DELAYED, dy=math.inf * X)
    with as_if_capturing():
        got = step(layer, X, DELAYED, dy=1e-8 * X)
    assert error(got[2], 1e-8 * X.t() @ X) < 0.1


def test_a_load_without_scales_leaves_a_captured_step_its_gradients_scale():
    layer = linear()
    unscaled = snapshot(layer)
    for context in (nullcontext, nullcontext, as_if_capturing):
        with context():
            step(layer, X, DELAYED, dy=1e-8 * X)
    scale = layer.state_dict()["fp8_scale"][2].item()
    layer.load_state_dict(unscaled)
    assert layer.state_dict()["fp8_scale"].tolist() == [1, 1, scale]
    assert error(step(layer, X, DELAYED, dy=X)[2], X.t() @ X) < 0.1  # an eager step starts afresh


def test_a_capture_must_hold_the_whole_autocast():
    step(layer := linear(), X, DELAYED)
    with pytest.raises(RuntimeError, match="stale scales"), fp8(DELAYED), as_if_capturing():
        layer(X)


def test_a_captured_update_must_have_run_before():
    step(layer := linear(), X, DELAYED)
    twin = copy.deepcopy(layer)
    with as_if_capturing():
        step(layer, X, DELAYED)
        with pytest.raises(RuntimeError, match="Take one step eagerly"):
            step(twin, X, DELAYED)


@pytest.mark.parametrize(("caching", "reading"), [(nullcontext, as_if_capturing), (as_if_capturing, nullcontext)])
def test_graphs_and_eager_calls_share_no_cached_weight(caching, reading):
    layer = linear(bias=False)
    with torch.no_grad(), te.autocast():
        with caching():
            first = layer(X, is_first_microbatch=True)
        layer.weight.data.mul_(2)
        with reading():
            assert torch.equal(layer(X, is_first_microbatch=False), 2 * first)
