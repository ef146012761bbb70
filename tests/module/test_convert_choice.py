"""Which layers `convert` takes, and what becomes of those that are no plain nn.Linear."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.module.roles import is_linear
from distfp8.recipe import DelayedScaling
from tests.helpers import error, same_bits

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
Conv1D = transformers.pytorch_utils.Conv1D

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}


def built(family, task="ForCausalLM", **options):
    config = transformers.AutoConfig.for_model(family, **SMALL | options)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


def left_out(model):
    return {name for name, each in model.named_modules() if is_linear(each) and not isinstance(each, te.Linear)}


def tree(names):
    """Modules by their dotted names. Each is a module, or a linear's two sizes."""
    root = nn.Module()
    for name, leaf in names.items():
        parent, (*path, own) = root, name.split(".")
        for part in path:
            if part not in parent._modules:
                parent.add_module(part, nn.ModuleList() if part == "experts" else nn.Module())
            parent = parent._modules[part]
        parent.add_module(own, leaf if isinstance(leaf, nn.Module) else nn.Linear(*leaf))
    return root


@pytest.mark.parametrize(
    ("family", "task", "options", "names"),
    [
        ("llama", "ForCausalLM", {}, {"lm_head"}),
        ("llama", "ForSequenceClassification", {}, {"score"}),
        ("llama", "", {}, set()),
        ("gpt2", "ForCausalLM", {}, {"lm_head"}),
        ("bert", "ForMaskedLM", {}, {"cls.predictions.decoder"}),
        ("roberta", "ForSequenceClassification", {}, {"classifier.out_proj"}),
        ("phimoe", "ForCausalLM", {"num_local_experts": 2}, {"lm_head", "model.layers.0.mlp.router"}),
        (
            "qwen2_moe",
            "ForCausalLM",
            {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
            {"lm_head", "model.layers.0.mlp.shared_expert_gate"},
        ),
    ],
)
def test_the_heads_and_routers_of_transformers_are_left_out(family, task, options, names):
    assert left_out(te.convert(built(family, task, **options))) == names


EXPERTS = {f"moe.experts.{index}.{name}": (8, 8) for index in range(4) for name in ("gate", "down")}


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        ({"0": (8, 16), "1": (16, 4)}, {}),
        ({"gate": (8, 16), "up": (8, 16), "output": (16, 8)}, {}),
        ({"layers.0.attention.output": (8, 8), "layers.0.heads.0": (8, 4)}, {"output": (8, 50)}),
        ({"embed": nn.Embedding(50, 8), "up": (8, 50), "down": (50, 8)}, {"final": (8, 50)}),
        ({"head.0": (8, 8)}, {"head.2": (8, 3), "value_head": (8, 1), "medusa_heads.0": (8, 50)}),
        (EXPERTS | {"moe.shared": (8, 8)}, {"moe.switch": (8, 4)}),
        (EXPERTS, {"moe.gate.wg": (8, 32)}),
        ({"block.up": (8, 8)}, {"block.router.layer": (8, 4)}),
        ({"q.base": (8, 8), "k_lora.linear": (8, 8)}, {"q.lora_a": (8, 2), "k_lora.down": (8, 2)}),
        ({"lora_model.mlp.up": (8, 8)}, {"attention.adapter.0": (8, 2), "mlp.adapter_up": (2, 8)}),
    ],
)
def test_other_families_are_known_by_their_names_and_sizes(taken, left):
    assert left_out(te.convert(tree(taken | left))) == set(left)


def test_a_head_is_known_by_its_tie():
    model = nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Embedding(8, 8), "c": nn.Linear(8, 8)})
    model.a.weight = model.b.weight
    assert left_out(te.convert(model)) == {"a"}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_peft_gives_the_same_model_before_and_after_convert(family):
    plain, ids, results = built(family), torch.randint(64, (2, 9)), []
    for before in (False, True):
        model = copy.deepcopy(plain)
        config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], init_lora_weights=False)
        torch.manual_seed(1)
        model = peft.get_peft_model(te.convert(model) if before else model, config)
        model = model if before else te.convert(model)
        assert all(("lora_" in name or "lm_head" in name) == (name in left_out(model)) for name in linears(model))
        results.append(model(ids).logits)
    assert same_bits(*results) and 0 < error(model.merge_and_unload()(ids).logits, results[0]) < 0.1


def linears(model):
    return [name for name, each in model.named_modules() if is_linear(each)]


def test_a_filter_replaces_the_rule_and_may_read_any_linears_sizes():
    model = te.convert(built("gpt2"), filter=lambda module, _: module.out_features == 64)
    assert set(linears(model)) - left_out(model) == {"lm_head"}


def test_stacked_experts_of_another_kind_are_named(caplog):
    te.settings.notice.cache_clear()
    te.convert(built("llama4_text", num_local_experts=2, intermediate_size_mlp=8))
    assert "stacked" in caplog.text and "model.layers.0.feed_forward.experts" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_head_follows_a_resized_vocabulary(tied):
    plain = built("llama", tie_word_embeddings=tied)
    model, ids = te.convert(copy.deepcopy(plain), filter=lambda *_: True), torch.randint(72, (2, 9))
    for each in (model, plain):
        torch.manual_seed(1)
        each.resize_token_embeddings(72, mean_resizing=False)
    assert 0.005 < error(model(ids).logits, plain(ids).logits) < 0.1


class Initialised(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.bias, 0.5)


class Scaled(nn.Linear):
    def forward(self, x, gain=3.0):
        return gain * super().forward(x)


class Masked(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.tril().to(x.dtype), bias=self.bias)


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Adapted(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.beside = nn.Linear(*sizes)

    def forward(self, x):
        return super().forward(x) + self.beside(x).tanh()


class SquashedConv1D(Conv1D):
    def forward(self, x):
        return super().forward(x).tanh()


KINDS = {kind.__name__: lambda kind=kind: kind(24, 40) for kind in (Initialised, Scaled, Masked, ByMatmul, Adapted)}
KINDS |= {"Conv1D": lambda: Conv1D(40, 24), "square": lambda: Conv1D(24, 24), "own": lambda: SquashedConv1D(40, 24)}
kinds = pytest.mark.parametrize("build", KINDS.values(), ids=KINDS)


def results(layer, x, call=None):
    y = (layer if call is None else call)(x)
    return [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])]


@kinds
def test_subclasses_and_conv1d_run_their_own_function_in_fp8(device, build):
    plain, x = build().to(device), torch.randn(3, 11, 24, device=device, requires_grad=True)
    layer = copy.deepcopy(plain)
    weight, want = layer.weight, results(plain, x)
    errors = list(map(error, results(te.convert(layer), x), want))
    assert min(errors[:3]) > 0.005 and max(errors) < 0.1
    with te.autocast(enabled=False):
        torch.testing.assert_close(results(layer, x), want)
    assert layer.weight is weight and isinstance(layer, type(plain)) and type(layer).__name__ == type(plain).__name__
    assert isinstance(layer, nn.Linear) == isinstance(plain, nn.Linear)
    torch.testing.assert_close(dict(layer.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)


@kinds
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "checkpoint", pytest.param("compile", marks=pytest.mark.slow)])
def test_they_can_be_copied_checkpointed_and_compiled(device, build, way):
    layer = te.convert(build().to(device), DelayedScaling(amax_history_len=2))
    x = torch.randn(3, 11, 24, device=device, requires_grad=True)
    results(layer, x)
    torch.save(layer, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False) if way == "pickle" else copy.deepcopy(layer)
    call = (lambda x: checkpoint(twin, x, use_reentrant=False)) if way == "checkpoint" else twin
    if way == "compile":
        torch._dynamo.reset()
        call = torch.compile(twin, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(twin, x, call), results(layer, x))


def under_fsdp2(group, device, name):
    layer, x = te.convert(KINDS[name]().to(device)), torch.randn(11, 24, device=device)
    sharded = fully_shard(copy.deepcopy(layer), mesh=DeviceMesh.from_group(group, device))
    te.enable_fp8_all_gather(sharded)
    got, want = sharded(x), layer(x)
    (got + want).square().sum().backward()
    assert error(got, want) < 1e-5 and error(sharded.weight.grad.full_tensor(), layer.weight.grad) < 1e-5


@pytest.mark.parametrize("name", ["Conv1D", "Scaled", "ByMatmul"])
def test_fsdp2_gathers_their_weights_in_fp8(ranks, name):
    ranks.run(2, under_fsdp2, name)


def test_a_model_that_converts_itself_loads_by_from_pretrained(tmp_path):
    class Model(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            te.convert(self)

    saved, ids = Model(built("gpt2").config).eval(), torch.randint(64, (2, 9))
    saved.save_pretrained(tmp_path)
    assert same_bits(Model.from_pretrained(tmp_path)(ids).logits, saved(ids).logits)


def test_a_subclass_keeps_its_initialiser_and_its_arguments():
    layer, scaled, x = te.convert(Initialised(4, 4)), te.convert(Scaled(4, 4)), torch.randn(2, 4)
    nn.init.zeros_(layer.bias)
    layer.reset_parameters()
    assert (layer.bias == 0.5).all() and same_bits(scaled(x, gain=6.0), 2 * scaled(x))


def test_a_parametrized_layer_converts_and_can_lose_its_parametrization():
    plain, x = parametrizations.weight_norm(nn.Linear(24, 40)), torch.randn(11, 24, requires_grad=True)
    layer = te.convert(copy.deepcopy(plain))
    got = results(layer, x)
    assert 0.005 < max(map(error, got, results(plain, x))) < 0.1
    assert same_bits(parametrize.remove_parametrizations(layer, "weight")(x), got[0])


def test_what_cannot_be_converted_is_left_with_its_reason(caplog):
    te.settings.notice.cache_clear()
    clashing, replaced, quantized = (nn.Linear(4, 4) for _ in range(3))
    clashing.checkpoint, replaced.forward = "mine", torch.tanh
    quantized.weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    model = te.convert(nn.Sequential(clashing, replaced, quantized, nn.LazyLinear(4)))
    assert left_out(model) == set("0123") and clashing.checkpoint == "mine"
    assert all(words in caplog.text for words in ("needs: checkpoint", "replaced", "quantized", "lazy"))
