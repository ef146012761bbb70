"""Copies, resized weights, and loaders that build a model without memory."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.helpers import error, same_bits

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


def every_layer(**options):
    embedding = te.VocabParallelEmbedding(24, 16, **options)
    attention = {"hidden_dropout": 0, "attention_dropout": 0, "qk_norm_type": "RMSNorm", "softmax_type": "learnable"}
    return nn.Sequential(
        embedding,
        te.TransformerLayer(16, 24, 2, **attention, **options),
        te.LayerNormLinear(16, 16, bias=False, **options),
        te.RMSNorm(16, zero_centered_gamma=True, **options),
        te.Linear(16, 16, init_method=partial(nn.init.constant_, val=0.25), **options),
        te.LayerNorm(16, **options),
        embedding.output_layer(),
    )


def ids(device="cpu"):
    return torch.arange(12, device=device).view(6, 2)


def to_meta(_module, _name, parameter):
    return None if parameter is None else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


@pytest.mark.parametrize(
    "loader",
    [accelerate.init_empty_weights, lambda: nn.modules.module.register_module_parameter_registration_hook(to_meta)],
    ids=["accelerate", "hook"],
)
def test_a_loader_keeps_the_layers_on_meta_and_then_fills_them(loader):
    want = every_layer(device="cpu")
    random = torch.get_rng_state()
    with loader():
        model = every_layer(device="cpu")
    assert all(each.is_meta for each in model.parameters()) and torch.equal(random, torch.get_rng_state())
    assert model[-1].weight is model[0].weight
    for name, value in want.state_dict().items():
        accelerate.utils.set_module_tensor_to_device(model, name, "cpu", value)
    with te.autocast():
        assert same_bits(model(ids()), want(ids()))


def test_weights_can_be_tied_under_accelerate():
    with accelerate.init_empty_weights():
        first, second = te.Linear(8, 8), te.Linear(8, 8)
        second.weight = first.weight
    assert second.weight.is_meta


class Config(transformers.PretrainedConfig):
    stored = False


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        with te.quantized_model_init(config.stored):
            self.layers = nn.Sequential(*every_layer()[:-1]) if not config.stored else te.LayerNormLinear(16, 16)
        self.post_init()


class OwnInit(Model):
    def _init_weights(self, module):
        if type(module) is te.Linear:
            nn.init.constant_(module.weight, 3.0)


@pytest.fixture
def marked_memory(monkeypatch):
    """Uninitialised memory often holds zeros, which would pass for a bias."""
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *args, **kwargs: empty_like(*args, **kwargs).data.fill_(99).data)


def reloaded(model, folder, state, kind=Model):
    model.save_pretrained(folder)
    safetensors.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return kind.from_pretrained(folder)


def assert_drawn_like(got, want):
    got, want = got.detach().cpu().float(), want.detach().cpu().float()
    assert torch.equal(got, want) if want.std() == 0 else 0.7 < got.std() / want.std() < 1.4


def test_post_init_leaves_the_layers_own_initial_values():
    for got, want in zip(Model(Config()).parameters(), every_layer().parameters(), strict=True):
        assert_drawn_like(got, want)


@pytest.mark.parametrize("seed", range(3))
def test_from_pretrained_initialises_what_is_missing_and_keeps_the_rest(tmp_path, seed, marked_memory):
    torch.manual_seed(seed)
    fresh = Model(Config())
    saved = {name: torch.randn(each.shape) for name, each in fresh.state_dict().items() if torch.rand(()) < seed / 3}
    saved["layers.5.bias"] = torch.ones(16)
    for name, got in reloaded(fresh, tmp_path, saved).state_dict().items():
        if name in saved:
            assert torch.equal(got, saved[name]), name
        else:
            assert_drawn_like(got, fresh.get_parameter(name))


def test_a_models_own_init_weights_comes_first(tmp_path, marked_memory):
    layer = reloaded(Model(Config()), tmp_path, {"layers.5.bias": torch.ones(16)}, OwnInit).layers[4]
    assert (layer.weight == 3).all() and not layer.bias.any()


def test_from_pretrained_fills_weights_in_fp8_or_refuses_them_without_scales(tmp_path):
    fresh = Model(Config(stored=True))
    state = {name: each.cpu() for name, each in fresh.state_dict().items()}
    assert same_bits(reloaded(fresh, tmp_path, state).layers.weight, state["layers.weight"])
    drawn = reloaded(fresh, tmp_path, {"layers.bias": state["layers.bias"]}).layers
    assert 0.015 < (drawn.weight.float() * drawn.weight_scale_inv).std() < 0.03
    with pytest.raises(ValueError, match="lacks weight_scale_inv"):
        reloaded(fresh, tmp_path, {"layers.weight": torch.randn(16, 16)})


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def step(model, x):
    model.zero_grad()
    with te.autocast(recipe=DelayedScaling(amax_history_len=2)):
        y = model(x)
    y.square().sum().backward()
    return [y, *(each.grad for each in model.parameters())]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_of_a_model_that_has_trained_goes_on_alike(device, duplicate, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    model = every_layer(device=device)
    step(model, ids(device))
    twin = duplicate(model)
    assert twin[-1].weight is twin[0].weight
    assert all(map(same_bits, step(twin, ids(device)), step(model, ids(device))))


def copied_after_a_step(group, device, split):
    options = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True} if split == "tensor" else {}
    model = te.TransformerLayer(16, 24, 2, hidden_dropout=0, attention_dropout=0, device=device, **options)
    if split == "context":
        model.set_context_parallel_group(group)
    x = torch.randn(2, 4, 2, 16, device=device)[group.rank()]
    step(model, x)
    assert max(map(error, step(copy.deepcopy(model), x), step(model, x))) < 1e-4


@pytest.mark.parametrize("split", ["tensor", "context"])
def test_a_parallel_layer_can_be_copied_after_a_step(ranks, split):
    ranks.run(2, copied_after_a_step, split)


def language_model_copied_after_a_step(group, device):
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("cp",))
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=te.register_attention())
    te.convert(model.to(device), mesh=mesh)

    def loss_of(model):
        return model(**te.shard_batch(model, {"input_ids": ids().t()}, mesh)).loss

    (want := loss_of(model)).backward()
    assert error(loss_of(copy.deepcopy(model)), want) < 1e-5


def test_a_transformers_model_can_be_copied_after_a_context_parallel_step(ranks):
    ranks.run(2, language_model_copied_after_a_step)


@pytest.mark.parametrize("build", [te.Linear, lambda *sizes, **rest: te.convert(nn.Linear(*sizes, **rest))])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_linear_follows_a_weight_that_has_grown(device, build, compiled):
    torch._dynamo.reset()
    layer, x = build(16, 24, bias=False, device=device), torch.randn(3, 5, 16, device=device)
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    step(call, x)
    grown = te.Linear(16, 29, bias=False, device=device)
    layer.weight = nn.Parameter(grown.weight.detach().clone())
    with te.autocast():
        got, want = call(x), grown(x)
    (got + want).square().sum().backward()
    assert same_bits(got, want) and same_bits(layer.weight.grad, grown.weight.grad) and layer.out_features == 29


def test_a_weight_that_outgrows_its_bias_is_refused():
    layer = te.Linear(16, 24, device="cpu")
    layer.weight = nn.Parameter(torch.ones(29, 16))
    with pytest.raises(ValueError, match=r"has become \[29, 16\].*bias"):
        layer(torch.ones(2, 16))
