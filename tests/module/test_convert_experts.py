import copy
import importlib
import inspect
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

transformers = pytest.importorskip("transformers")

from transformers.activations import ACT2FN  # noqa: E402
from transformers.integrations.moe import use_experts_implementation  # noqa: E402

import distfp8 as te  # noqa: E402
from distfp8.kernels.activation import NAMES, activate_reference, clamped_swiglu  # noqa: E402
from distfp8.module.converted_experts import ConvertedExperts, is_experts  # noqa: E402
from distfp8.module.gates import gate_of  # noqa: E402
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.mixtures import MIXTURES, experts_in, mixture, mixtures  # noqa: E402
from tests.huggingface.prepared import OFF, adapted, assert_same_gradients, batch_of  # noqa: E402

COUNT, HIDDEN, INNER = 4, 32, 16


def stack(device="cpu", activation="silu", gate=None, **layout):
    """Experts of a user's own."""

    class Stack(nn.Module):
        def __init__(self, config):
            super().__init__()
            gated, self.num_experts, self.act_fn = layout.get("has_gate", True), COUNT, ACT2FN[activation]
            for name, shape in {"gate_" * gated + "up": (INNER << gated, HIDDEN), "down": (HIDDEN, INNER)}.items():
                turned = shape[::-1] if layout.get("is_transposed") else shape
                setattr(self, f"{name}_proj", nn.Parameter(torch.randn(COUNT, *turned) / 4))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_proj_bias", nn.Parameter(torch.randn(COUNT, shape[0])))

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise AssertionError("transformers' batched_mm is the reference")

    if gate is not None:
        Stack._apply_gate = lambda self, rows: gate(rows)
    torch.manual_seed(0)
    return use_experts_implementation(Stack, **layout)(SimpleNamespace(_experts_implementation="batched_mm")).to(device)


def step(experts, call=None, size=3.0, tokens=24):
    """Its output and all gradients."""
    weight, generator = next(experts.parameters()), torch.Generator().manual_seed(1)
    hidden = experts.down_proj.shape[2 if experts.is_transposed else 1]
    x, grad = (size * torch.randn(2, tokens, hidden, generator=generator)).to(weight.device)
    weights, index = torch.rand(tokens, len(experts.down_proj), generator=generator).to(weight.device).topk(2)
    out = (experts if call is None else call)(x.requires_grad_(), index, weights.requires_grad_())
    return out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], grad)


def assert_converts(plain, fused=None):
    converted, want = te.convert(copy.deepcopy(plain)), step(plain)
    assert isinstance(converted, ConvertedExperts) and fused in (None, converted.gate is not None)
    with OFF:
        assert max(map(error, step(converted), want)) < 1e-5
    errors = list(map(error, step(converted, size=0.25), step(plain, size=0.25)))  # short of a clamp's jump
    assert 0.005 < errors[0] < 0.1 and max(errors) < 0.2


def halves(curve):
    return lambda rows: curve(rows.chunk(2, dim=-1)[0]) * rows.chunk(2, dim=-1)[1]


def clamped(rows):
    gate, up = rows[..., ::2].clamp(max=2.5), rows[..., 1::2].clamp(min=-2.5, max=2.5)
    return (up + 0.5) * gate * torch.sigmoid(gate * 1.3)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"gate": clamped, "is_transposed": True, "has_bias": True, "is_concatenated": False}, True),
        ({"activation": "relu2", "has_gate": False}, True),
        ({"activation": "gelu"}, False),
        ({"activation": "mish", "has_gate": False, "is_transposed": True, "has_bias": True}, False),
    ],
)
def test_experts_compute_what_the_interface_does(device, options, fused):
    assert_converts(stack(device, **options), fused)


def test_a_recognised_activation_is_the_same_function():
    rows, known = 20 * torch.randn(64, 16, dtype=torch.float64), set()
    for name in set(ACT2FN) - {"xielu"}:  # which looks for a package of its own
        for function in (ACT2FN[name], halves(ACT2FN[name])):
            if (gate := gate_of(function)) is not None:
                torch.testing.assert_close(activate_reference(rows, gate.activation), function(rows))
                known.add(name)
    assert known >= {"silu", "swish", "relu", "relu2", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "sigmoid"}
    assert gate_of(clamped) == (clamped_swiglu(2.5, 1.3, 0.5), True)
    assert gate_of(halves(lambda x: torch.sigmoid(x) * x)) == (NAMES["swiglu"], False)


@pytest.mark.parametrize(
    "function",
    [
        halves(lambda x: F.silu(x).clamp(max=1e30)),
        halves(lambda x: F.silu(x) * 1.0000001),
        halves(lambda x: F.dropout(F.silu(x), 0.1, training=False)),
        halves(lambda x: x * torch.sigmoid(x * nn.Parameter(torch.ones(())))),
        halves(lambda x: x * torch.sigmoid(x.detach())),
        halves(lambda x: F.silu(x) if x.max() < 100 else x),
        halves(F.gelu),
        lambda rows: F.silu(rows.chunk(2, -1)[1]) * rows.chunk(2, -1)[0],
        lambda rows: F.silu(rows.chunk(2)[0]) * rows.chunk(2)[1],
    ],
)
def test_a_gate_that_is_only_nearly_ours_is_not_taken_for_it(function):
    assert gate_of(function) is None


def test_a_later_change_of_the_activation_is_followed(device):
    plain, converted, seen = stack(device, "relu"), te.convert(stack(device)), []
    converted.act_fn = nn.ReLU()
    assert converted.gate.activation == NAMES["reglu"]
    converted.act_fn.register_forward_hook(lambda _, args, out: seen.append(type(out)))
    with OFF:
        assert max(map(error, step(converted), step(plain))) < 1e-5 and seen == [torch.Tensor]


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_routes_to_no_expert_add_nothing_and_arguments_have_their_names(device, activation):
    experts, x = te.convert(stack(device, activation, has_bias=True)), torch.randn(3, HIDDEN, device=device)
    index, weights = torch.tensor([[0, COUNT], [-1, 2], [COUNT, 99]], device=device), torch.rand(3, 2, device=device)
    with OFF:
        got = experts(hidden_states=x, top_k_weights=weights, top_k_index=index)
        want = experts(x, index.clamp(0, COUNT - 1), weights * (index >= 0) * (index < COUNT))
        assert error(got, want) < 1e-5 and experts(x[:0], index[:0], weights[:0]).shape == (0, HIDDEN)


def test_what_cannot_be_converted_is_left_with_a_reason(caplog):
    te.settings.notice.cache_clear()
    own, scaled = stack(), stack()
    own.__class__ = type("Own", (type(own),), {"forward": lambda self, *args: args[0]})
    scaled.gain = nn.Parameter(torch.ones(1))
    assert not any(isinstance(te.convert(each), ConvertedExperts) for each in (own, scaled))
    assert "its forward was replaced" in caplog.text and "no place for its gain" in caplog.text


@pytest.mark.parametrize("filter", [lambda _, name: "experts" not in name, lambda layer, _: layer.in_features > 8])
def test_a_filter_leaves_experts_out_and_they_still_load_their_scales(filter):
    saved, model = mixtures("mixtral")
    te.convert(model, filter=filter).load_state_dict(te.convert(saved, DelayedScaling()).state_dict())
    assert not any(isinstance(each, ConvertedExperts) for each in experts_in(model))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", MIXTURES)
def test_a_model_keeps_its_parameters_files_and_gradients(device, kind, tmp_path):
    (plain, model), batch = mixtures(kind, device), batch_of(0, "dense", device)[0]
    before = list(model.named_parameters())
    te.convert(model)
    assert [(name, id(each)) for name, each in before] == [(name, id(each)) for name, each in model.named_parameters()]
    assert all(each.gate is not None for each in experts_in(model))
    with OFF:
        model(**batch).loss.backward()
    plain(**batch).loss.backward()
    assert_same_gradients(model, plain)
    for name, each in {"plain": plain, "converted": model}.items():
        each.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "converted")}) == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("recipe", [DelayedScaling(), Float8CurrentScaling(), Float8BlockScaling()], ids=type)
def test_the_bound_recipe_is_an_autocasts_and_its_state_is_copied(device, recipe, activation):
    bound, unbound = te.convert(stack(device, activation), recipe), ConvertedExperts.of(stack(device, activation))
    for _ in range(3):
        assert all(map(torch.equal, step(bound), step(unbound, te.autocast(recipe=recipe)(unbound.forward))))
    assert ("fc2_fp8_scale" in bound.state_dict()) == isinstance(recipe, DelayedScaling)
    (loaded := te.convert(stack(device, activation), recipe)).load_state_dict(bound.state_dict())
    copied, want = copy.deepcopy(bound), step(bound)
    assert all(all(map(torch.equal, step(each), want)) for each in (loaded, copied))


def test_experts_pickle_and_convert_on_the_meta_device():
    experts = experts_in(mixture("gpt_oss"))[0]
    empty = te.convert(copy.deepcopy(experts).to("meta")).to_empty(device="cpu")
    empty.load_state_dict(te.convert(experts).state_dict())
    assert all(map(torch.equal, step(pickle.loads(pickle.dumps(empty))), step(experts)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"gate": clamped, "has_bias": True}, {"activation": "gelu"}])
def test_experts_compile_whole(device, options):
    torch.compiler.reset()
    experts = te.convert(stack(device, **options))
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert max(map(error, step(experts, compiled), step(experts))) < 1e-5


@pytest.mark.sampled(1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_changes_nothing_under_delayed_scaling(device, reentrant):
    models = [te.convert(each, DelayedScaling()) for each in mixtures("mixtral", device, num_hidden_layers=1)]
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(2):
        for model in models:
            model(**batch_of(seed, "dense", device)[0]).loss.backward()
    assert_same_gradients(*models, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_lora_on_the_experts_weights_trains(device, first):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    (plain, model), batch = mixtures("qwen3_moe", device), batch_of(0, "dense", device)[0]
    model = adapted(te.convert(model), **targets) if first else te.convert(adapted(model, **targets))
    plain = adapted(plain, **targets)
    with OFF:
        model(**batch).loss.backward()
    plain(**batch).loss.backward()
    assert_same_gradients(model, plain)
    model(**batch).loss.backward()
    ran = [each._projections[0].last_run.precision for each in model.modules() if is_experts(each)]
    assert len(ran) == 2 and all(ran)


def families():
    """The Python modules in which transformers decorates experts."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text(), re.M):
            yield f"transformers.models.{path.parent.name}.{path.stem}", name


class AnyConfig(SimpleNamespace):
    """It gives a small size under whatever name a family asks."""

    def __getattr__(self, name):
        sizes = {
            "act": "silu",
            "limits": [2.0],
            "limit|softcap": 2.0,
            "alpha": 1.5,
            "eps": 1e-5,
            "intermediate|ffn": INNER,
        }
        sizes |= {"latent": None, "hidden|dim": HIDDEN, "experts": COUNT}
        for pattern, value in sizes.items():
            if re.search(pattern, name) and not name.startswith("_"):
                return value
        raise AttributeError(name)


@pytest.mark.slow
def test_the_experts_of_each_of_transformers_families_convert(device, subtests):
    for source, name in families():
        with subtests.test(name):
            kind, config = getattr(importlib.import_module(source), name), AnyConfig(_experts_implementation="eager")
            needed = [each for each in inspect.signature(kind).parameters.values() if each.default is each.empty][1:]
            experts = kind(config, *(getattr(config, each.name, 0) for each in needed))
            for each in experts.parameters():
                each.data.normal_(0, 0.25)
            assert_converts(experts.to(device))
