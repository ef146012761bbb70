"""Second derivatives, forward mode and torch.func: each is plain PyTorch's, or raises."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.functional.residual import drop
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error, same_bits

RECIPES = {
    "plain": None,
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(),
    "block": Float8BlockScaling(),
    "dequantized": Float8CurrentScaling(backward_override="dequantized"),
    "high_precision": Float8CurrentScaling(backward_override="high_precision"),
}
FP8_ERROR = 0.15  # of a few FP8 GEMMs in a row. A lost term is off by far more


def normed(x, p, prefix="layer_norm_"):
    """Written out, since the third derivative of torch's layer_norm leaves out its statistics."""
    unit = (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    return unit * p[f"{prefix}weight"] + p[f"{prefix}bias"]


def geglu(x, p):
    gate, up = functional.linear(normed(x, p), p["fc1_weight"], p["fc1_bias"]).chunk(2, -1)
    return functional.linear(functional.gelu(gate, approximate="tanh") * up, p["fc2_weight"], p["fc2_bias"])


def linear(x, p):
    return functional.linear(x, p["weight"], p["bias"])


def joined(x, p):
    return functional.linear(x, torch.cat([p["a_weight"], p["b_weight"]]))


LAYERS = {
    "linear": (partial(te.Linear, 24, 20), linear),
    "saving_input": (partial(te.Linear, 24, 20, save_original_input=True), linear),
    "split": (partial(te.Linear, 24, 20, bias=False, parameters_split=["a", "b"]), joined),
    "norm_linear": (partial(te.LayerNormLinear, 24, 20), lambda x, p: linear(normed(x, p), p)),
    "mlp": (partial(te.LayerNormMLP, 24, 20, activation="geglu"), geglu),
    "checkpointed_mlp": (partial(te.LayerNormMLP, 24, 20, activation="geglu", checkpoint=True), geglu),
    "layer_norm": (partial(te.LayerNorm, 24), partial(normed, prefix="")),
    "rms_norm": (
        partial(te.RMSNorm, 24, zero_centered_gamma=True),
        lambda x, p: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * (1 + p["weight"]),
    ),
}
layers = pytest.mark.parametrize("kind", LAYERS)


def built(kind, device, **options):
    """The layer, and the same function of the same parameters in plain PyTorch."""
    build, formula = LAYERS[kind]
    layer = build(device="cpu", **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer.to(device), lambda x: formula(x, dict(layer.named_parameters()))


def under(recipe, function):
    return te.autocast(recipe is not None, recipe=recipe)(lambda *args: function(*args))


def directions(tensors):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(each.shape, generator=generator).to(each) for each in tensors]


def derivative(function, x, parameters, order=2, loss=lambda y: y.square().sum()):
    """Along fixed directions, with respect to all that has a gradient."""
    inputs, value = [each for each in (x, *parameters) if each.requires_grad], loss(function(x))
    for _ in range(order):
        gradients = grad(value, inputs, create_graph=True, materialize_grads=True)
        value = sum((each * direction).sum() for each, direction in zip(gradients, directions(inputs)))
    return gradients


def assert_near(got, want, limit):
    assert len(got) == len(want) and max(map(error, got, want)) < limit, list(map(error, got, want))


@layers
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_hessian_vector_product_is_pytorchs(device, kind, recipe):
    (layer, plain), x = built(kind, device), torch.randn(7, 5, 24).to(device).requires_grad_()
    got, want = (derivative(f, x, list(layer.parameters())) for f in (under(recipe, layer), plain))
    assert_near(got, want, 1e-4 if recipe is None else FP8_ERROR)


@layers
@pytest.mark.parametrize("seed", range(8))
def test_third_derivatives_with_any_part_frozen(kind, seed):
    torch.manual_seed(seed)
    (layer, plain), x = built(kind, "cpu"), torch.randn(9, 24, dtype=torch.float64)
    tensors = [x, *layer.double().parameters()]
    for index, tensor in enumerate(tensors):
        tensor.requires_grad_(index == seed % len(tensors) or bool(torch.rand(()) < 0.4))
    got, want = (derivative(f, x, tensors[1:], 3, lambda y: y.sin().sum()) for f in (layer, plain))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
@pytest.mark.parametrize("recipe", [None, RECIPES["current"]], ids=["plain", "current"])
@pytest.mark.parametrize("way", ["directly", "checkpoint", "offloaded"])
def test_a_gradient_penalty_trains_the_weights_though_its_incoming_gradient_is_constant(device, kind, recipe, way):
    (layer, plain), x = built(kind, device), torch.randn(40, 24).to(device).requires_grad_()
    weights = [each for each in layer.parameters() if each.dim() == 2]

    def gradients(function):
        layer.zero_grad()
        with torch.autograd.graph.save_on_cpu() if way == "offloaded" else torch.enable_grad():
            y = checkpoint(function, x, use_reentrant=False) if way == "checkpoint" else function(x)
            grad(y.sum(), x, create_graph=True)[0].square().sum().backward()
        return [each.grad for each in weights]

    assert_near(gradients(under(recipe, layer)), gradients(plain), 1e-4 if recipe is None else FP8_ERROR)


def test_create_graph_changes_neither_the_gradients_nor_the_scales(device):
    layer, x = built("mlp", device)[0], torch.randn(40, 24).to(device).requires_grad_()
    results = []
    for each, create_graph in ((copy.deepcopy(layer), False), (layer, True)):
        for _ in range(2):
            y = under(RECIPES["delayed"], each)(x)
            gradients = grad(y.square().sum(), [x, *each.parameters()], create_graph=create_graph)
        results.append([*gradients, *each.state_dict().values()])
    assert all(map(same_bits, *results))


def test_main_grad_gets_a_penalty_and_nothing_from_autograd_grad(device):
    (layer, plain), x = built("linear", device, fuse_wgrad_accumulation=True), torch.randn(9, 24).to(device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)

    def penalty(function):
        return grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)[0].square().sum()

    want = grad(penalty(plain), layer.weight)
    assert_near(grad(penalty(layer), layer.weight), want, 1e-4)
    assert not layer.weight.main_grad.any()
    penalty(layer).backward()
    assert_near([layer.weight.main_grad], want, 1e-4)


def test_second_derivatives_pass_through_weights_in_fp8(device):
    with te.quantized_model_init():
        stored = te.Linear(24, 20, device=device)
    plain, x = nn.Linear(24, 20, device=device), torch.randn(9, 24).to(device).requires_grad_()
    (twin := te.Linear(24, 20, device=device)).load_state_dict(stored.state_dict())
    plain.load_state_dict(twin.state_dict())
    assert_near(derivative(stored, x, []), derivative(plain, x, []), 1e-4)
    assert_near(*(torch.func.jvp(f, (x,), (x,)) for f in (stored, plain)), 1e-4)


def by_forward_ad(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def with_a_dual_gradient(function, x):
    y = function(x.requires_grad_())
    with forward_ad.dual_level():
        ones = torch.ones_like(y)
        return forward_ad.unpack_dual(grad(y, x, forward_ad.make_dual(ones, directions([y])[0]))[0]).tangent


def with_batched_gradients(function, x):
    y = function(x.requires_grad_())
    return grad(y, x, torch.stack(directions([y, y])), is_grads_batched=True)[0]


def with_a_mapped_backward(function, x):
    y = function(x.requires_grad_())
    return torch.vmap(lambda dy: grad(y, x, dy, retain_graph=True)[0])(torch.stack(directions([y, y])))


def cubed(function):
    return lambda x: function(x).pow(3).sum()


TRANSFORMS = {
    "forward_ad": by_forward_ad,
    "dual_gradient": with_a_dual_gradient,
    "batched_gradients": with_batched_gradients,
    "mapped_backward": with_a_mapped_backward,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "grad": lambda f, x: torch.func.grad(cubed(f))(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.cos()])),
    "forward_over_reverse": lambda f, x: torch.func.jvp(torch.func.grad(cubed(f)), (x,), (x.cos(),))[1],
    "hvp": lambda f, x: torch.autograd.functional.hvp(cubed(f), x, x.cos())[1],
    "jvp_by_two_backwards": lambda f, x: torch.autograd.functional.jvp(f, x, x.cos())[1],
    "hessian": lambda f, x: torch.autograd.functional.hessian(cubed(f), x, vectorize=True),
}
transforms = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@transforms
@pytest.mark.parametrize("kind", ["linear", "mlp", "layer_norm", "rms_norm"])
@pytest.mark.parametrize("recipe", [None, RECIPES["current"]], ids=["plain", "current"])
def test_transforms_give_pytorchs_values(device, kind, recipe, transform):
    (layer, plain), x = built(kind, device), torch.randn(6, 24).to(device)
    got, want = transform(under(recipe, layer), x.clone()), transform(plain, x.clone())
    assert error(got, want) < (1e-4 if recipe is None else 2 * FP8_ERROR)  # the cube triples the error of y


def test_gradients_for_each_sample_and_tangents_of_parameters(device):
    plain = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4)).to(device)
    x, parameters = torch.randn(5, 8).to(device), {k: v.detach() for k, v in plain.named_parameters()}

    def results(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, (x,)).square().sum()

        each = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(value, value.cos()) for name, value in parameters.items()}
            return [*each.values(), forward_ad.unpack_dual(loss(duals, x)).tangent]

    assert_near(results(te.convert(copy.deepcopy(plain))), results(plain), 1e-5)


def test_a_layer_without_tangents_stays_in_fp8(device):
    layer, x = te.convert(nn.Linear(8, 8, device=device)), torch.randn(4, 8).to(device)
    with forward_ad.dual_level():
        inside = layer(x)
    assert same_bits(inside, layer(x))


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name not in ("batched_gradients", "hessian")])
def test_rotary_embeddings_have_derivatives(device, name):
    transform = TRANSFORMS[name]
    x, angles = torch.randn(5, 1, 2, 8).to(device), te.RotaryPositionEmbedding(8)(5).to(device)

    def plain(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    assert error(transform(lambda x: te.apply_rotary_pos_emb(x, angles), x.clone()), transform(plain, x)) < 1e-5


@pytest.mark.parametrize("transform", [TRANSFORMS[name] for name in ("forward_ad", "dual_gradient", "hvp")])
def test_dropout_has_derivatives_under_its_mask(device, transform):
    def dropped(x):
        torch.manual_seed(3)
        return drop(x, 0.5, 0, None, x.sin())

    x = torch.randn(6, 8).to(device)
    mask = ((dropped(x) - x.sin()) / x).round()
    assert error(transform(dropped, x.clone()), transform(lambda x: x * mask + x.sin(), x)) < 1e-5


@pytest.mark.parametrize("transform", [TRANSFORMS[name] for name in ("forward_ad", "grad", "hvp")])
def test_an_embedding_has_derivatives(device, transform):
    layer, ids = te.VocabParallelEmbedding(9, 4, device=device), torch.tensor([1, 8, 1, 0], device=device)
    weight = layer.weight.detach()
    got = transform(lambda weight: torch.func.functional_call(layer, {"weight": weight}, (ids,)), weight)
    assert error(got, transform(lambda weight: weight[ids], weight)) < 1e-5


def attended(x, recipe=None, **options):
    return under(recipe, te.DotProductAttention(1, 16, **options))(x, x.sin(), x.cos())


FIRST_ORDER_ONLY = {
    "attention": attended,
    "fp8_attention": lambda x: attended(x.bfloat16(), Float8CurrentScaling(fp8_dpa=True)),
    "capped_attention": partial(attended, softcap=5.0),
    "loss": lambda x: te.parallel_cross_entropy(x, torch.ones(x.shape[:-1], dtype=torch.long, device=x.device)),
}


@transforms
@pytest.mark.parametrize("function", FIRST_ORDER_ONLY.values(), ids=FIRST_ORDER_ONLY)
def test_attention_and_the_loss_refuse_what_they_lack(device, function, transform):
    with pytest.raises(NotImplementedError, match=r"distfp8 has no .* for (attention|parallel_cross_entropy)"):
        transform(function, torch.randn(4, 1, 1, 16).to(device))


@pytest.mark.parametrize("function", FIRST_ORDER_ONLY.values(), ids=FIRST_ORDER_ONLY)
@pytest.mark.parametrize("output_in_16_bits", ["0", "1"])
def test_they_refuse_a_penalty_beside_a_loss(device, function, output_in_16_bits, monkeypatch):
    monkeypatch.setenv(te.settings.DPA_OUTPUT_IN_F16.name, output_in_16_bits)
    x = torch.randn(4, 1, 1, 16).to(device).requires_grad_()
    loss = checkpoint(function, x, use_reentrant=False).sum()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(loss + grad(loss, x, create_graph=True)[0].square().sum(), x)


def test_create_graph_alone_passes_through_a_transformer_layer(device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    layer, x = te.TransformerLayer(32, 32, 2, device=device), torch.randn(6, 2, 32).to(device).requires_grad_()
    loss, inputs = layer(x).square().sum(), [x, *layer.parameters()]
    torch.testing.assert_close(grad(loss, inputs, create_graph=True), grad(loss, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_refuses_a_penalty_as_pytorchs_does(device, backend):
    torch._dynamo.reset()
    layer, x = te.convert(nn.Linear(16, 16, bias=False, device=device)), torch.randn(8, 16).to(device)
    y = torch.compile(layer, backend=backend, fullgraph=True)(x.requires_grad_())
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        (y.sum() + grad(y.sum(), x, create_graph=True)[0].square().sum()).backward()


def parallel_derivatives(group, device, sequence, recipe):
    rank, size, options = group.rank(), group.size(), {"tp_group": group, "sequence_parallel": sequence}
    models = []
    for parallel in ({}, options):
        torch.manual_seed(0)
        common = parallel | {"device": "cpu", "init_method": partial(nn.init.normal_, std=0.2), "bias": False}
        column, row = (te.Linear(24, 24, parallel_mode=mode, **common) for mode in ("column", "row"))
        embedding = te.VocabParallelEmbedding(12, 24, device="cpu", **parallel)
        models.append(nn.Sequential(embedding, column, nn.Tanh(), row).to(device))
    ids, found = torch.randint(12, (6 * size,)).to(device), []
    for model, mode in zip(models, (None, recipe)):
        weights = list(model.parameters())
        gradients = grad(under(mode, model)(ids).square().sum(), weights, create_graph=True)
        found.append(grad(sum((each * weight.detach()).sum() for each, weight in zip(gradients, weights)), weights))
    want = [whole.chunk(size, dim)[rank] for whole, dim in zip(found[0], (0, 0, 1))]
    assert_near(found[1], want, 1e-4 if recipe is None else FP8_ERROR)

    def mine(whole):
        return whole.chunk(size)[rank] if sequence else whole

    x = torch.randn(6 * size, 24).to(device)
    for name in ("forward_ad", "jvp", "forward_over_reverse"):
        assert error(TRANSFORMS[name](models[1][1:], mine(x)), mine(TRANSFORMS[name](models[0][1:], x))) < 1e-4


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("recipe", ["plain", "current", "block"])
def test_tensor_parallel_derivatives_are_the_serial_ones(ranks, sequence, recipe):
    ranks.run(3, parallel_derivatives, sequence, RECIPES[recipe])
