import copy
import io
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling


def explained(model):
    """Each layer's lines by its title, and the share in percent."""
    te.explain(model, text := io.StringIO())
    *layers, share = re.split(r"\n(?=\S)", text.getvalue())
    return dict(each.split(":", 1) for each in layers), float(re.search(r"([\d.]+)%", share)[1])


@pytest.mark.parametrize("way", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_layer_reports_its_latest_call(device, way):
    torch._dynamo.reset()
    layer = te.LayerNormMLP(16, 16, device=device, params_dtype=torch.bfloat16)

    def call(x):
        return checkpoint(layer, x, use_reentrant=False)

    call = call if way == "eager" else torch.compile(call, backend="aot_eager", fullgraph=True)
    assert "never ran" in explained(layer)[0]["LayerNormMLP.fc2_weight"]
    for tokens, recipe in zip((4, 4, 4, 5, 6), (None, DelayedScaling(), None, Float8BlockScaling(), None)):
        with te.autocast(recipe is not None, recipe=recipe):
            y = call(torch.ones(tokens, 16, device=device, dtype=torch.bfloat16))
        y.sum().backward()
        lines, share = explained(layer)
        assert share == (0 if recipe is None else 100)
        assert all(("ran in BF16" if recipe is None else type(recipe).__name__) in each for each in lines.values())
    assert "never ran" in explained(copy.deepcopy(layer))[0]["LayerNormMLP.fc2_weight"]


@pytest.mark.slow
def test_layers_that_share_a_compiled_graph_report_for_themselves():
    torch._dynamo.reset()
    layers, graphs = nn.Sequential(*(te.TransformerLayer(16, 16, 1, device="cpu") for _ in range(3))), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for layer in layers:
        layer.eval().compile(backend=backend, fullgraph=True)
    with te.autocast():
        layers[:2](torch.ones(4, 1, 16, requires_grad=True))
    ran = {name[0] for name, text in explained(layers)[0].items() if "never ran" not in text}
    assert ran == {"0", "1"} and len(graphs) == 1


def test_each_layer_that_is_not_in_fp8_says_why():
    names = {"up": (8, 24), "down": (24, 8), "unused": (8, 8), "lm_head": (8, 48)}
    model = te.convert(nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in names.items()}))
    with te.autocast(enabled=False):
        model.down(torch.ones(5, 24))
    model.up(torch.ones(5, 8))
    lines, share = explained(model)
    assert "in FP8" in lines["up.weight"] and "Float8CurrentScaling" in lines["up.weight"]
    assert "ran in FP32" in lines["down.weight"] and "never ran" in lines["unused.weight"]
    assert "not converted: it is an output head" in lines["lm_head.weight"] and share == 25
    model = te.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), filter=lambda _, name: name == "0")
    torch.func.jvp(model.append(nn.Linear(8, 8)), (torch.ones(2, 8),), (torch.ones(2, 8),))
    for text, why in zip(explained(model)[0].values(), ("torch.func", "filter", "has not seen"), strict=True):
        assert why in text


@pytest.mark.parametrize("fp8_attention", [False, True])
def test_the_share_weighs_attention_and_each_layers_tokens(device, fp8_attention):
    options = {"device": device, "params_dtype": torch.bfloat16}
    model = nn.ModuleList(
        [te.TransformerLayer(64, 96, 1, attention_dropout=0, **options), te.Linear(64, 64, **options)]
    )
    x = torch.randn(40, 2, 64, device=device, dtype=torch.bfloat16)
    with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=fp8_attention)):
        model[0](x)
    model[1](x[:10])
    linears, attention, wide = 80 * 64 * (4 * 64 + 2 * 96), 80 * 40 * 2 * 64, 20 * 64 * 64
    lines, share = explained(model)
    assert share == round(100 * (linears + attention * fp8_attention) / (linears + attention + wide), 1)
    assert ("ran in FP8" if fp8_attention else "ran in BF16") in lines["0.self_attention.core_attention"]


def test_a_mixture_of_experts_counts_the_experts_that_a_token_meets():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=4)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=te.register_attention())
    assert "stacked" in explained(model)[0]["model.layers.0.mlp.experts"]
    te.convert(model)(torch.ones(1, 10, dtype=torch.long))
    lines, share = explained(model)
    assert "ran in FP8" in lines["model.layers.0.mlp.experts"] and "ran in FP32" in lines["model.layers.0.self_attn"]
    projections, attention, router, experts, head = 4 * 16, 2 * 10, 4, 2 * 3 * 24, 50
    assert share == round(100 * (projections + experts) / (projections + attention + router + experts + head), 1)
