"""A layer's plans give the bits of its passes, take no more memory, and leave the host little to do."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import distfp8 as te
import userbuffers
from tests.helpers import without_plans
from tests.transformer.training import RECIPES, batch, differences, fp8, llama, rotary, train
from userbuffers import builder, plan
from userbuffers.peer.shared_memory import spin

recipes = pytest.mark.parametrize("recipe", [None, *RECIPES])


@contextlib.contextmanager
def poisoned():
    """What a plan allocates is NaN in every format until it is written."""

    def allocator(device):
        def empty(shape, strides, dtype):
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return empty

    plan.forget_all()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "allocator", allocator)
        yield
    plan.forget_all()


def trained(device, recipe, forgets=False, **options):
    layer = llama(device, **options)
    kwargs = rotary(device, 96 * layer.tp_size if layer.sequence_parallel else 96)

    def forward(x, microbatch):
        if forgets:
            plan.forget_all()
        return layer(x, **kwargs, is_first_microbatch=microbatch == 0)

    return train(layer, forward, RECIPES.get(recipe), device, steps=2, microbatches=2)


def agree_with_their_passes(group, device, recipe, **options):
    if group is not None:
        options |= {"tp_group": group, "set_parallel_mode": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
        with without_plans():
            want = trained(device, recipe, **options)
        with poisoned():
            assert not differences(trained(device, recipe, **options), want)
        # Here one rank builds while the other runs what it has.
        assert not differences(trained(device, recipe, group is None or group.rank() == 1, **options), want)


@recipes
def test_plans_give_the_bits_of_their_passes(device, recipe):
    agree_with_their_passes(None, device, recipe)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("recipe", [None, "delayed", "current", "block"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_so_do_those_that_communicate(ranks, transport, recipe, sequence_parallel):
    ranks.run(2, agree_with_their_passes, recipe, sequence_parallel=sequence_parallel)


def split_attention(group, device, mode, recipe, window, tokens):
    """Twice, so that the second pass has its plan."""
    layout = te.SequenceLayout(tokens, group)
    options = {"num_gqa_groups": 2, "qkv_format": "bshd", "window_size": window}
    attention, results = te.DotProductAttention(6, 32, cp_group=group, cp_comm_type=mode, **options), {}
    whole = [torch.randn(2, tokens, heads, 32, generator=torch.Generator().manual_seed(heads)) for heads in (6, 2, 2)]
    for step in range(2):
        leaves = [layout.shard(each.to(device, torch.bfloat16) + step, 1).requires_grad_() for each in whole]
        with fp8(RECIPES.get(recipe)):
            out = attention(*leaves, layout=layout)
        gradients = torch.autograd.grad(out, leaves, out.detach())
        results |= {f"{step}.{i}": each for i, each in enumerate([out, *gradients])}
    return results


def split_agrees_with_its_passes(group, device, *case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
        patch.setenv("DISTFP8_ULYSSES_FLOAT8", "1")
        with without_plans():
            want = split_attention(group, device, *case)
        with poisoned():
            assert not differences(split_attention(group, device, *case), want)
            assert sum(key[0].__module__.endswith("attention_passes") for key in plan._plans) == 2


@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a"])
@pytest.mark.parametrize(("recipe", "window", "tokens"), [(None, None, 96), ("current+attention", (20, 0), 101)])
def test_so_do_those_of_context_parallelism(ranks, transport, mode, recipe, window, tokens):
    ranks.run(3, split_agrees_with_its_passes, mode, recipe, window, tokens)


def fail_in_a_build(group, device):
    transport = userbuffers.workspace.Workspace.of(group).transport(torch.empty(0, device=device).device)
    x = torch.full((4,), float(group.rank()), device=device)
    userbuffers.all_gather(x, group)

    def failing(_config, tensors):
        transport.open(tensors[0].shape, tensors[0].dtype).share(tensors[0])
        raise KeyError

    with pytest.raises(KeyError):
        plan.run(failing, None, (x,))
    assert not transport.in_flight() and userbuffers.all_gather(x, group).tolist() == [0] * 4 + [1] * 4


def test_a_build_that_fails_has_sent_nothing_and_holds_no_lane(ranks):
    ranks.run(2, fail_in_a_build)


def stepper(device, recipe, **options):
    layer, kwargs, (x, dy) = llama(device, **options), rotary(device, 192), batch(device, 0)

    def step():
        with fp8(RECIPES.get(recipe)):
            y = layer(x, **kwargs)
        y.backward(dy)
        layer.zero_grad()
        x.grad = None

    for _ in range(4):
        step()
        if device == "cuda":
            torch.cuda.synchronize()
    return step


def python_calls(group, device, recipe):
    """Of our functions. On the CPU the references are steps of a plan, so what those call does not count.
    Nor does polling for a peer that is late."""
    options = {} if group is None else {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
    step, calls = stepper(device, recipe, **options), []
    ours = tuple(str(Path(package.__file__).parent) for package in (te, userbuffers))
    running, polling = [], []

    def note(frame, event, function):
        if frame.f_code is spin.__code__ and event in ("call", "return"):
            polling[:] = [None] * (event == "call")
        elif event == "call" and not polling and frame.f_code.co_filename.startswith(ours) and not running:
            calls.append(frame.f_code.co_name)
        elif device == "cpu" and frame.f_code is plan.run.__code__ and getattr(function, "__name__", "") == "run":
            running[:] = [None] * (event == "c_call")

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            step()
        finally:
            sys.setprofile(None)
    assert "build" not in calls
    return len(calls)


@pytest.mark.parametrize(("recipe", "most"), [("current", 200), ("block", 200), ("delayed", 330)])
def test_a_warm_layer_runs_little_python(device, recipe, most):
    assert python_calls(None, device, recipe) <= most


def test_so_does_a_parallel_one(ranks):
    assert max(ranks.run(2, python_calls, "current")) <= 400


def peak(step):
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.memory_stats()["allocated_bytes.all.peak"]


@pytest.mark.gpu
@recipes
def test_plans_take_no_more_memory_than_their_passes(recipe, monkeypatch):
    monkeypatch.setattr(builder, "SMALL_BYTES", 0)  # at these sizes all of the scratch would be small
    plan.forget_all()
    step = stepper("cuda", recipe)
    with without_plans():
        eager = peak(step)
    assert peak(step) <= eager
    plan.forget_all()
