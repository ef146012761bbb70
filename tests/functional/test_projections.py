"""`linear`, `mlp` and `normalize` on a program's own tensors: against PyTorch, and in FP8 against the modules."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import distfp8 as te
from distfp8.functional import Norm, ScalingState, TensorParallel, linear, mlp, normalize
from tests.helpers import error, same_bits
from tests.tensor_parallel.compare import RECIPES, part, run, seeded

WIDTH, FFN = 24, 36
IN_FP8 = ["current", "delayed", "block"]


def drawn(device, dtype=torch.float32, **shapes):
    return {name: (torch.randn(shape, device=device) / 3).to(dtype) for name, shape in shapes.items()}


def results(function, tensors, recipe=None, frozen=(), dy=None):
    """The output, and the gradient of each tensor that is not `frozen`."""
    leaves = {name: each.detach().requires_grad_(name not in frozen) for name, each in tensors.items()}
    with te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
        y = function(**leaves)
    y.backward(torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype) if dy is None else dy)
    return {"output": y.detach()} | {name: each.grad for name, each in leaves.items() if name not in frozen}


def assert_close(got, want):
    assert {name: each.dtype for name, each in got.items()} == {name: each.dtype for name, each in want.items()}
    errors = {name: error(got[name], want[name]) for name in want}
    assert all(each < 1e-5 for each in errors.values()), errors


def assert_same(got, want):
    assert got.keys() == want.keys() and [name for name in want if not same_bits(got[name], want[name])] == []


def plain_norm(x, weight, bias=None, eps=1e-5, zero_centered=False):
    weight = weight + zero_centered
    return (
        F.rms_norm(x, weight.shape, weight, eps) if bias is None else F.layer_norm(x, weight.shape, weight, bias, eps)
    )


@pytest.mark.parametrize("tokens", [(), (0,), (7,), (5, 2)], ids=str)
@pytest.mark.parametrize("layer_norm, zero_centered", [(True, False), (False, False), (False, True), (True, True)])
def test_a_norm_and_a_linear_match_pytorch_apart_and_fused(device, tokens, layer_norm, zero_centered):
    tensors = drawn(
        device, x=(*tokens, WIDTH), w=(FFN, WIDTH), b=FFN, gamma=WIDTH, **{"beta": WIDTH} if layer_norm else {}
    )

    def plain(x, w, b, gamma, beta=None):
        return F.linear(plain_norm(x, gamma, beta, 0.1, zero_centered), w, b)

    def apart(x, w, b, gamma, beta=None):
        return linear(normalize(x, Norm(gamma, beta, 0.1, zero_centered)), w, b)

    def fused(x, w, b, gamma, beta=None):
        return linear(x, w, b, norm=Norm(gamma, beta, 0.1, zero_centered))

    for ours in (apart, fused):
        assert_close(results(ours, tensors), results(plain, tensors))


def mlp_tensors(device, dtype=torch.float32):
    weights = {"gate": (FFN, WIDTH), "up": (FFN, WIDTH), "down": (WIDTH, FFN)}
    return drawn(device, dtype, x=(6, 2, WIDTH), **weights, b1=FFN, b2=FFN, b3=WIDTH, gamma=WIDTH, beta=WIDTH)


def plain_block(x, gate, up, down, b1, b2, b3, gamma, beta):
    normed = plain_norm(x, gamma, beta)
    return x + F.linear(F.silu(F.linear(normed, gate, b1)) * F.linear(normed, up, b2), down, b3)


def block(x, gate, up, down, b1, b2, b3, gamma, beta, **options):
    return mlp(x, (gate, up), down, (b1, b2), b3, activation="swiglu", norm=Norm(gamma, beta), residual=x, **options)


def new_states():
    return ScalingState(), ScalingState()


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_mlp_matches_pytorch_whichever_tensors_are_frozen(device, checkpoint):
    tensors, ours = mlp_tensors(device), partial(block, checkpoint=checkpoint)
    for frozen in [(), *({name} for name in tensors), *(tensors.keys() - {name} for name in tensors)]:
        assert_close(results(ours, tensors, frozen=frozen), results(plain_block, tensors, frozen=frozen))


def test_an_mlp_is_two_linears_around_a_gelu_by_default(device):
    tensors = drawn(device, x=(7, WIDTH), fc1_weight=(FFN, WIDTH), fc2_weight=(5, FFN))
    want = results(
        lambda x, fc1_weight, fc2_weight: F.gelu(x @ fc1_weight.T, approximate="tanh") @ fc2_weight.T, tensors
    )
    assert_close(results(mlp, tensors), want)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("function", [linear, mlp])
@pytest.mark.parametrize("form", ["x", "alike", "alone trained", "strided", "broadcast", "larger", "float64"])
def test_a_residual_is_added_as_pytorch_adds_it(device, form, function, normed):
    shape = {"broadcast": (WIDTH,), "larger": (3, 7, WIDTH)}.get(form, (7, WIDTH))
    tensors = drawn(device, x=(7, WIDTH), w=(WIDTH, WIDTH), **{"gamma": WIDTH} if normed else {})
    frozen = set(tensors) if form == "alone trained" else ()
    if form != "x":
        r = torch.randn(shape, device=device, dtype=torch.float64 if form == "float64" else None)
        tensors["r"] = r.T.contiguous().T if form == "strided" else r

    def ours(x, w, gamma=None, r=None, fused=True):
        call = partial(function, x, *[w] * (1 + (function is mlp)), norm=Norm(gamma) if normed else None)
        r = x if r is None else r
        return call(residual=r) if fused else call() + r

    assert_close(results(ours, tensors, frozen=frozen), results(partial(ours, fused=False), tensors, frozen=frozen))


def test_under_torchs_autocast_a_residual_stream_stays_in_fp32(device):
    tensors = drawn(device, x=(7, WIDTH), w=(WIDTH, WIDTH), gamma=WIDTH)
    assert torch.autocast(device, torch.bfloat16)(linear)(tensors["x"], tensors["w"]).dtype == torch.bfloat16
    got = torch.autocast(device, torch.bfloat16)(lambda x, w, gamma: linear(x, w, norm=Norm(gamma), residual=x))
    want = torch.autocast(device, torch.bfloat16)(lambda x, w, gamma: linear(x, w, norm=Norm(gamma)) + x)
    assert_same(results(got, tensors), results(want, tensors))


@pytest.mark.parametrize("recipe", [None, "current", "block"])
def test_weights_and_biases_in_parts_act_as_their_concatenation(device, recipe):
    tensors = drawn(device, x=(7, WIDTH), q=(130, WIDTH), k=(3, WIDTH), bq=130, bk=3)
    want = results(lambda x, q, k, bq, bk: linear(x, torch.cat([q, k]), torch.cat([bq, bk])), tensors, recipe)
    for call in (
        lambda x, q, k, bq, bk: linear(x, (q, k), [bq, bk]),
        lambda x, q, k, bq, bk: linear(x, [q, k], torch.cat([bq, bk])),
    ):
        assert_same(results(call, tensors, recipe), want)
    x, q, k, *_ = tensors.values()
    assert same_bits(linear(x, torch.nn.ParameterList([q, k])), linear(x, (q, k)))


MODULES = {
    "Linear": partial(te.Linear, WIDTH, FFN),
    "LayerNormLinear": partial(te.LayerNormLinear, WIDTH, FFN),
    "LayerNormMLP": partial(te.LayerNormMLP, WIDTH, FFN, activation="swiglu", normalization="RMSNorm"),
}


class Twin(torch.nn.Module):
    """A module's parameters, run by the functions."""

    def __init__(self, module, **options):
        super().__init__()
        self.options, self.states = options, new_states()
        for name, parameter in module.named_parameters():
            self.register_parameter(name, torch.nn.Parameter(parameter.detach().clone()))

    def forward(self, x):
        p = self._parameters
        norm = Norm(p["layer_norm_weight"], p.get("layer_norm_bias")) if "layer_norm_weight" in p else None
        if "weight" in p:
            return linear(x, p["weight"], p["bias"], norm=norm, state=self.states[0], **self.options)
        tensors = p["fc1_weight"], p["fc2_weight"], p["fc1_bias"], p["fc2_bias"]
        return mlp(x, *tensors, activation="swiglu", norm=norm, state=self.states, **self.options)


def repeats_the_module(module, twin, x, recipe):
    """The second input outgrows a delayed scale, and so tells it from a current one."""
    dy = torch.randn_like(module(x))
    for size in (1, 4):
        assert_same(run(twin, size * x, dy, recipe, steps=1), run(module, size * x, dy, recipe, steps=1))
    for state, prefix in zip(twin.states, ("fc1_", "fc2_") if isinstance(module, te.LayerNormMLP) else ("",)):
        kept = {name: each for name, each in module.state_dict().items() if name.startswith(f"{prefix}fp8_")}
        assert bool(kept) == (recipe == "delayed")
        assert_same(state.state_dict(f"{prefix}fp8_"), kept)


@pytest.mark.parametrize("recipe", [None, *IN_FP8])
@pytest.mark.parametrize("kind", MODULES)
def test_the_functions_give_the_modules_bits(device, kind, recipe):
    module = seeded(MODULES[kind], device=device, params_dtype=torch.bfloat16)
    repeats_the_module(module, Twin(module), torch.randn(6, 2, WIDTH, device=device).bfloat16(), recipe)


@pytest.mark.parametrize("recipe", [None, *IN_FP8])
@pytest.mark.parametrize("storage", ["current", "block"])
def test_weights_stored_in_fp8_give_the_modules_bits(device, storage, recipe):
    with te.quantized_model_init(recipe=RECIPES[storage]):
        one, two = (seeded(MODULES[kind], device=device) for kind in ("Linear", "LayerNormMLP"))
    tensors, weights = drawn(device, x=(7, WIDTH)), (two.fc1_weight, two.fc2_weight, two.fc1_bias, two.fc2_bias)
    options = {"weight_scale_inv": one.weight_scale_inv, "state": ScalingState()}
    got = results(lambda x: linear(x, one.weight.split([30, 6]), one.bias, **options), tensors, recipe)
    assert_same(got, results(lambda x: one(x), tensors, recipe))
    options = {"weight_scale_inv": (two.fc1_weight_scale_inv, two.fc2_weight_scale_inv), "state": new_states()}
    got = results(
        lambda x: mlp(x, *weights, activation="swiglu", norm=Norm(two.layer_norm_weight), **options), tensors, recipe
    )
    assert_same(got, results(lambda x: two(x), tensors, recipe))


def test_a_state_that_is_loaded_or_copied_goes_on_as_its_original(device):
    tensors, state, loaded = drawn(device, x=(7, WIDTH), weight=(FFN, WIDTH)), ScalingState(), ScalingState()
    assert state.state_dict() == {}
    for _ in range(2):
        results(partial(linear, state=state), tensors, "delayed")
    saved, copied = state.state_dict(), copy.deepcopy(state)
    assert error(saved["scale"][:2], 448 / torch.stack([each.abs().max() for each in tensors.values()])) < 1e-6
    ScalingState().load_state_dict(saved)
    assert saved.keys() == state.state_dict().keys()
    loaded.load_state_dict(saved)
    tensors["x"] *= 4
    want = results(partial(linear, state=state), tensors, "delayed")
    for other in (loaded, copied):
        assert_same(results(partial(linear, state=other), tensors, "delayed"), want)
        assert_same(other.state_dict(), state.state_dict())
    assert error(results(partial(linear, state=ScalingState()), tensors, "delayed")["output"], want["output"]) > 0.1


@pytest.mark.parametrize("recipe", IN_FP8)
def test_later_microbatches_take_the_kept_weight_until_it_changes(device, recipe):
    (x, w), state = drawn(device, x=(7, WIDTH), w=(FFN, WIDTH)).values(), ScalingState()
    with te.autocast(recipe=RECIPES[recipe]):
        want = linear(x, w, state=state)
        assert same_bits(linear(x, w, state=state, is_first_microbatch=True), want)
        w.data.neg_()  # leaves no mark
        assert same_bits(linear(x, w, state=state, is_first_microbatch=False), want)
        assert torch.equal(linear(x, w, state=state, is_first_microbatch=True), -want)
        w.neg_()
        assert same_bits(linear(x, w, state=state, is_first_microbatch=False), want)


@pytest.mark.parametrize("recipe", IN_FP8)
@pytest.mark.parametrize("way", ["checkpoint", "microbatches", "compiled"])
def test_recomputing_caching_and_compiling_change_no_bit(device, way, recipe):
    tensors, plain, other = mlp_tensors(device, torch.bfloat16), *(partial(block, state=new_states()) for _ in range(2))
    if way == "compiled":
        torch.compiler.reset()
        other = torch.compile(other, backend="aot_eager", fullgraph=True)
    for first in (True, recipe == "delayed"):  # a kept weight would miss the update of its scale
        options = {"checkpoint": {"checkpoint": True}, "microbatches": {"is_first_microbatch": first}}.get(way, {})
        assert_same(results(partial(other, **options), tensors, recipe), results(plain, tensors, recipe))


def test_a_checkpointed_mlp_saves_only_its_arguments(device):
    tensors = {name: each.requires_grad_() for name, each in mlp_tensors(device).items()}
    for checkpoint in (False, True):
        saved = []
        with te.autocast(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            block(**tensors, checkpoint=checkpoint)
        made = {each.data_ptr() for each in saved if each.numel()} - {each.data_ptr() for each in tensors.values()}
        assert bool(made) != checkpoint


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, b: linear(x, x) + linear(x, (w, w))[:, :WIDTH] + b,
        lambda x, w, b: mlp(x, w, w, b, b, residual=x),
        lambda x, w, b: normalize(x @ w, Norm(b, b)),
    ],
    ids=["linear", "mlp", "norm"],
)
def test_one_tensor_may_play_several_parts_in_compiled_code(device, call):
    torch.compiler.reset()
    tensors = drawn(device, x=(WIDTH, WIDTH), w=(WIDTH, WIDTH), b=WIDTH)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, tensors), results(call, tensors))


def test_a_linear_and_a_norm_compile_whole(device):
    def call(x, q, k, b, gamma):
        return normalize(linear(x, (q, k), b, residual=x), Norm(gamma))

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for tokens in (7, 9):
        tensors = drawn(device, x=(tokens, WIDTH), q=(WIDTH - 4, WIDTH), k=(4, WIDTH), b=WIDTH, gamma=WIDTH)
        assert_same(results(compiled, tensors, "current"), results(call, tensors, "current"))


def matches_serial(group, function, tensors, dims, summed):
    """`dims` says where the tensors and the output are split. The gradients of those in `summed` are partial."""
    dy = torch.randn_like(function(**tensors, parallel=None))
    want = results(partial(function, parallel=None), tensors, dy=dy)
    shards = {name: part(each, dims.get(name), group) for name, each in tensors.items()}
    got = results(function, shards, dy=part(dy, dims.get("output"), group))
    for name in summed:
        dist.all_reduce(got[name], group=group)
    assert_close(got, {name: part(each, dims.get(name), group) for name, each in want.items()})


def split_functions(group, device, sequence, overlap):
    split, tokens = TensorParallel(group, sequence, overlap), 0 if sequence else None

    def column(x, w, b, gamma, r, parallel=split):
        return linear(x, w, b, norm=Norm(gamma), residual=r, parallel=parallel, parallel_mode=parallel and "column")

    def row(x, w, b, r, parallel=split):
        return linear(x, w, b, residual=r, parallel=parallel, parallel_mode=parallel and "row")

    tensors = drawn(device, x=(6, 2, WIDTH), w=(FFN, WIDTH), b=FFN, r=(6, 2, FFN))
    dims = {"x": tokens, "w": 0, "b": 0, "r": 2, "output": 2}
    matches_serial(group, column, tensors | drawn(device, gamma=WIDTH), dims, ["gamma"] * sequence)
    matches_serial(group, row, tensors, {"x": 2, "w": 1, "r": tokens, "output": tokens}, ["b"] * sequence)
    dims = {"x": tokens, "gate": 0, "up": 0, "down": 1, "b1": 0, "b2": 0, "output": tokens}
    for checkpoint in (False, True):
        function = partial(block, parallel=split, checkpoint=checkpoint)
        matches_serial(group, function, mlp_tensors(device), dims, ["b3", "gamma", "beta"] * sequence)


@pytest.mark.parametrize("overlap", [None, False, True])
@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("members", [1, 2, 3])
def test_split_weights_match_whole_ones(ranks, members, sequence, overlap):
    ranks.run(members, split_functions, sequence, overlap)


def split_twins(group, device, recipe, compiles):
    options = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
    module = seeded(MODULES["LayerNormMLP"], device=device, params_dtype=torch.bfloat16, **options)
    twin = Twin(module, parallel=TensorParallel(group, sequence_parallel=True))
    if compiles:
        torch.compiler.reset()
        twin.compile(backend="aot_eager", fullgraph=True)
    torch.manual_seed(group.rank())  # the ranks' amaxes differ
    repeats_the_module(module, twin, torch.randn(6, WIDTH, device=device).bfloat16(), recipe)


@pytest.mark.parametrize("recipe", IN_FP8)
def test_split_functions_give_the_split_modules_bits(ranks, recipe):
    ranks.run(2, split_twins, recipe, False)


@pytest.mark.slow
def test_split_functions_compile_whole(ranks):
    ranks.run(2, split_twins, "delayed", True)


def keeps_to_one_group(group, device):
    pair, state = dist.new_subgroups(2)[0], ScalingState()
    call = partial(linear, *drawn(device, x=(4, WIDTH), w=(FFN, WIDTH)).values(), parallel_mode="column", state=state)
    call(parallel=TensorParallel(group))
    with pytest.raises(ValueError, match="has served another group"):
        call(parallel=TensorParallel(pair))
    dist.destroy_process_group(pair)


def test_a_state_refuses_a_second_group(ranks):
    ranks.run(4, keeps_to_one_group)


def refuses_bad_splits(group, device):
    (x, w), split = drawn(device, x=(3, WIDTH), w=(FFN, WIDTH)).values(), TensorParallel(group, sequence_parallel=True)
    for options, message in [
        ({}, "parallel_mode=None must be 'column' or 'row'"),
        ({"parallel_mode": "row", "norm": Norm(x[0])}, "would split the features that the norm spans"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear(x, w, parallel=split, **options)
    with pytest.raises(ValueError, match=r"Ranks disagree.*rank 1 has 1 tokens"):
        linear(x[2 * group.rank() :], w, parallel=split, parallel_mode="column")


def test_bad_splits_raise(ranks):
    ranks.run(2, refuses_bad_splits)


def test_bad_arguments_raise():
    x, w, one, state = torch.ones(3, 8), torch.ones(4, 8), torch.ones(()), ScalingState()
    stored, two = w.to(torch.float8_e4m3fn), partial(mlp, x, w, w.T)
    delayed = te.autocast(recipe=RECIPES["delayed"])
    for message, call in [
        ("weight must be a matrix", partial(linear, x, w[0])),
        ("weight must be a matrix", partial(linear, x, ())),
        ("weight must be a matrix", partial(linear, x, torch.nn.Linear(8, 4))),
        ("bias must be a vector", partial(linear, x, w, w)),
        ("bias must be a vector", partial(linear, x, w, True)),
        ("but are torch.float32 [4, 8], torch.float32 [8, 4]", partial(linear, x, (w, w.T))),
        ("but are torch.float32 [4, 8], torch.float16 [4, 8]", partial(linear, x, (w, w.half()))),
        ("bias has sizes [8], but its weight has [4] rows", partial(linear, x, w, w[0])),
        ("bias has sizes [1, 3], but its weight has [4] rows", partial(linear, x, w, w[:, 0].split([1, 3]))),
        ("takes no nested tensor", partial(linear, torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged), w)),
        ("part of weight or bias is not", partial(linear, x, w.to("meta"))),
        ("linear takes 8 features", partial(linear, x.T, w)),
        ("weight is torch.int32. Pass 16 bits or more", partial(linear, x, w.int())),
        ("weight is torch.float8_e4m3fn. Pass", partial(linear, x, stored)),
        ("weight is torch.float32. Pass", partial(linear, x, w, weight_scale_inv=one)),
        ("weight_scale_inv is a float", partial(linear, x, stored, weight_scale_inv=1.0)),
        ("the weight is torch.float8_e5m2", partial(linear, x, w.to(torch.float8_e5m2), weight_scale_inv=one)),
        ("weight_scale_inv has shape [8]", partial(linear, x, stored, weight_scale_inv=w[0])),
        ("must be torch.float32", partial(linear, x, stored, weight_scale_inv=one.half())),
        ("must be frozen", partial(linear, x, stored.clone().requires_grad_(), weight_scale_inv=one)),
        ("residual is a bool", partial(linear, x, w, residual=True)),
        ("ScalingState, not a dict", partial(linear, x, w, state={})),
        ("Delayed scaling keeps something", partial(delayed(linear), x, w)),
        ("Delayed scaling keeps something", te.autocast(enabled=False, calibrating=True)(two)),
        ("is_first_microbatch keeps something", partial(linear, x, w, is_first_microbatch=True)),
        ("parallel is a bool", partial(linear, x, w, parallel=True)),
        ("parallel is a bool", partial(two, parallel=True)),
        ("parallel_mode='row' must be", partial(linear, x, w, parallel_mode="row")),
        ("group=None must be a process group", partial(TensorParallel, None)),
        ("norm is a Tensor", partial(linear, x, w, norm=w[0])),
        ("norm's weight is None and its bias None", partial(normalize, x, Norm(None))),
        ("norm's weight is None and its bias None", partial(linear, x, w, norm=Norm(None))),
        ("and its bias a float", partial(normalize, x, Norm(w[0], 1e-5))),
        ("norm's input is torch.int32 [3, 8]", partial(normalize, x.int(), Norm(w[0]))),
        ("norm's input is a list", partial(normalize, [1.0] * 8, Norm(w[0]))),
        ("eps=-1 must be at least 0", partial(normalize, x, Norm(w[0], eps=-1))),
        ("norm's weight is torch.float32 [4] on cpu", partial(normalize, x, Norm(w[:, 0]))),
        ("norm's bias is torch.int32 [8] on cpu", partial(two, norm=Norm(w[0], w[0].int()))),
        ("activation='tanh' must be one of", partial(two, activation="tanh")),
        ("fc1_weight of 4 rows does not fit an fc2_weight of 4 columns", partial(two, activation="swiglu")),
        ("fc2_bias has sizes [4]", partial(two, fc2_bias=w[:, 0])),
        ("mlp takes a pair", partial(two, state=state)),
        ("mlp takes a pair", partial(two, weight_scale_inv=one)),
        ("a ScalingState of their own", partial(two, state=(state, state))),
        ("a ScalingState of their own", partial(two, state=(state, None))),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
    with pytest.raises(TypeError, match=r"linear has torch\.float32 parameters, but its input is torch\.float16"):
        linear(x.half(), w)
