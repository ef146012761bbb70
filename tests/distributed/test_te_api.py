"""The RNG tracker, `checkpoint`, the queries, and where Transformer Engine's scripts import them from."""

import contextlib
import functools
import importlib
import weakref

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import distfp8 as te
from tests.helpers import same_bits
from tests.tensor_parallel.compare import RECIPES, seeded


def tracker_on(device, seed=7):
    tracker = te.CudaRNGStatesTracker(device)
    tracker.add("model-parallel-rng", seed)
    tracker.add("other", seed + 1)
    return tracker


def test_a_fork_continues_its_own_stream_and_leaves_the_default_alone(device):
    draw, tracker = functools.partial(torch.rand, 4, device=device), tracker_on(device)
    torch.manual_seed(7)
    forked = [draw(), draw()]
    torch.manual_seed(1)
    default = [draw(), draw()]
    torch.manual_seed(1)
    before = tracker.get_states()
    for inside, outside in zip(forked, default):
        with contextlib.suppress(ZeroDivisionError), tracker.fork():
            assert torch.equal(draw(), inside)
            raise ZeroDivisionError
        assert torch.equal(draw(), outside)
    tracker.set_states(before)
    with tracker.fork():
        assert torch.equal(draw(), forked[0])


def test_a_trackers_misuse_is_named():
    tracker = tracker_on(None)
    with pytest.raises(RuntimeError, match="name='other'"):
        tracker.add("other", 0)
    with pytest.raises(RuntimeError, match="seed=7"):
        tracker.add("new", 7)
    with pytest.raises(ValueError, match="uint8"):
        tracker.set_states({"other": 3})
    tracker.reset()
    tracker.add("new", 7)
    with pytest.raises(KeyError, match="name='other'"), tracker.fork("other"):
        pass


@pytest.mark.parametrize(("name", "seed"), [(None, 7), ("other", 8)])
def test_weights_are_drawn_from_the_named_stream(device, name, seed):
    tracker = tracker_on(device)
    layer = te.Linear(4, 4, device=device, get_rng_state_tracker=lambda: tracker, rng_tracker_name=name)
    torch.manual_seed(seed)
    assert torch.equal(layer.weight, te.Linear(4, 4, device=device).weight)


def trained(device, call, recipe="delayed"):
    """Two microbatches in flight through a block with both kinds of dropout. Gives all results and the next draws."""
    layer, tracker = seeded(functools.partial(te.LayerNormMLP, 16, 32), device=device), tracker_on(device)

    def block(x, gain, *, shift):
        with tracker.fork():
            x = torch.dropout(x, 0.5, True)
        return layer(torch.dropout(gain * x + shift, 0.5, True))

    inputs, outputs = [torch.randn(5, 3, 16, device=device, requires_grad=True) for _ in range(2)], []
    for gain, x in enumerate(inputs, 2):
        with te.autocast(recipe=RECIPES[recipe]):
            outputs.append(call(block, x, gain, shift=0.5, get_rng_state_tracker=lambda: tracker))
    for y in outputs:
        y.square().sum().backward()
    with tracker.fork():
        after = torch.rand(2, device=device)
    return [*outputs, *(each.grad for each in (*inputs, *layer.parameters())), after, torch.rand(2, device=device)]


def directly(function, *args, get_rng_state_tracker, **kwargs):
    return function(*args, **kwargs)


def alike(got, want):
    return len(got) == len(want) and all(map(same_bits, got, want))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_repeats_the_scales_and_both_streams(device, reentrant, nested):
    def call(function, *args, get_rng_state_tracker, **kwargs):
        once = functools.partial(te.checkpoint, get_rng_state_tracker=get_rng_state_tracker, use_reentrant=reentrant)
        return once(functools.partial(once, function) if nested else function, *args, **kwargs)

    assert alike(trained(device, call), trained(device, directly))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_pass_runs_in_its_context(reentrant):
    entered = []

    @contextlib.contextmanager
    def named(name):
        entered.append(name)
        yield

    options = {"use_reentrant": reentrant, "context_fn": lambda: (named("forward"), named("recompute"))}
    te.checkpoint(torch.sin, torch.ones(2, requires_grad=True), **options).sum().backward()
    with torch.no_grad():
        te.checkpoint(torch.sin, torch.ones(2), **options)
    assert entered == ["forward", "recompute", "forward"]


def test_selective_checkpointing_works(device):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)
    call = functools.partial(te.checkpoint, use_reentrant=False, context_fn=contexts)
    assert alike(trained(device, call, "current"), trained(device, directly, "current"))


def test_a_checkpoint_compiles_whole(device):
    layer, x = te.LayerNormMLP(16, 32, device=device), torch.randn(5, 16, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: te.checkpoint(layer, x), backend="aot_eager", fullgraph=True)
    with te.autocast():
        outputs = compiled(x), layer(x)
    assert same_bits(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_reach_keyword_tensors_and_a_returned_bias(device, reentrant):
    def gradients(call):
        make = functools.partial(te.MultiheadAttention, 32, 2, attention_type="cross", attn_mask_type="no_mask")
        layer = seeded(functools.partial(make, attention_dropout=0.0, return_bias=True), device=device)
        x, source = torch.randn(4, 1, 32, device=device), torch.randn(6, 1, 32, device=device, requires_grad=True)
        encoded = source.sin()
        for _ in range(2):
            y, bias = call(layer, x, encoder_output=encoded)
            x = y + bias
        assert all(each.is_leaf for each in layer.parameters())
        x.square().sum().backward()
        return [each.grad for each in (source, *layer.parameters())]

    got = gradients(functools.partial(te.checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(got, gradients(lambda layer, x, **kwargs: layer(x, **kwargs)))


def distributed(group, device):
    for reentrant in (False, True):
        options = {"distribute_saved_activations": True, "tp_group": group, "use_reentrant": reentrant}
        assert alike(trained(device, functools.partial(te.checkpoint, **options)), trained(device, directly))
        leaf, saved = torch.randn(5, 7, device=device, requires_grad=True), []
        x = (2 * leaf).t()
        memory = weakref.ref(x.untyped_storage())
        with torch.autograd.graph.saved_tensors_hooks(lambda t, seen=saved: seen.append(t.numel()) or t, lambda t: t):
            y = te.checkpoint(torch.sin, x, **options)
        del x
        assert memory() is None and sum(saved) == 12
        y.sum().backward()
        assert torch.allclose(leaf.grad, 2 * torch.cos(2 * leaf))
    layer = te.Linear(6, 6, tp_group=group, parallel_mode="column", sequence_parallel=True, device=device)
    with pytest.raises(ValueError, match="sequence_parallel=True"):
        te.checkpoint(layer, torch.ones(2, 6, device=device), **options)


def test_each_rank_saves_only_its_share_of_the_input(ranks):
    ranks.run(3, distributed)


def test_checkpoints_misuse_is_named():
    for name in ("debug", "distribute_saved_activations"):
        with pytest.raises(ValueError, match=f"{name}=True"):
            te.checkpoint(abs, 1, **{name: True})


def test_the_queries_describe_this_machine(device):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    assert te.get_device_compute_capability() == capability
    assert te.get_device_compute_capability(device) == (capability if device == "cuda" else (0, 0))
    answers = {te.is_fp8_available: capability >= (8, 9), te.is_bf16_available: capability >= (8, 0)}
    answers[te.is_fp8_block_scaling_available] = capability == (9, 0)
    for query, answer in (answers | {te.is_mxfp8_available: False, te.is_nvfp4_available: False}).items():
        available, reason = query(return_reason=True)
        assert query() is available is answer and bool(reason) != answer
    major, minor, patch = te.get_cudnn_version()
    assert 10000 * major + 100 * minor + patch == (torch.backends.cudnn.version() or 0)
    assert te.get_default_recipe() == te.recipe.Float8CurrentScaling()


@pytest.mark.parametrize(
    "path",
    [
        "attention.DotProductAttention",
        "attention.RotaryPositionEmbedding",
        "attention.rope.apply_rotary_pos_emb",
        "distributed.CudaRNGStatesTracker",
        "distributed.checkpoint",
        "fp8.fp8_autocast",
        "module.LayerNormLinear",
        "module.base.initialize_ub",
        "quantization.is_fp8_available",
        "utils.get_device_compute_capability",
    ],
)
def test_names_are_where_scripts_import_them_from(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"distfp8.{module}"), name) is getattr(te, name)
    assert functools.reduce(getattr, path.split("."), te) is getattr(te, name)
