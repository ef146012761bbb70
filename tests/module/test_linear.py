import random

import pytest
import torch

import distfp8 as te
from tests.helpers import error
from tests.tensor_parallel.compare import run, seeded


def rounded(x, dtype):
    scale = torch.finfo(dtype).max / x.abs().max() if x.numel() else 1
    return (x * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).double() / scale


def test_any_shape_and_strides_give_the_products_of_the_rounded_tensors(device):
    rng = random.Random(0)
    for leading in [(), (0,), (1,), (5743,), (3, 0, 2), (7, 3), (2, 3, 5)] * 2:
        features, outputs = rng.choice([1, 5, 16, 100]), rng.choice([1, 7, 32, 90])
        layer = seeded(te.Linear, in_features=features, out_features=outputs, device=device)
        x = torch.randn(features, 2, *leading, device=device)[:, 0].movedim(0, -1)
        dy = torch.randn(outputs, *leading, device=device).movedim(0, -1)
        got = run(layer, x, dy, "current")
        x8, w8 = rounded(x, torch.float8_e4m3fn), rounded(layer.weight, torch.float8_e4m3fn)
        dy8 = rounded(dy, torch.float8_e5m2)
        want = {"output": x8 @ w8.t() + layer.bias, "input": dy8 @ w8, "bias": dy.reshape(-1, outputs).sum(0)}
        want["weight"] = dy8.reshape(-1, outputs).t() @ x8.reshape(-1, features)
        assert max(error(got[name], value) for name, value in want.items()) < 2e-3, (leading, features, outputs)


@pytest.mark.parametrize("tokens", [0, 1, 37])
@pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
def test_a_transformer_layer_takes_any_sizes(device, tokens, recipe):
    sizes = {"hidden_size": 30, "ffn_hidden_size": 50, "num_attention_heads": 3}
    layer = seeded(te.TransformerLayer, **sizes, hidden_dropout=0.0, attention_dropout=0.0, device=device).bfloat16()
    x, dy = torch.randn(2, tokens, 3, 30, device=device).bfloat16()
    got, want = run(layer, x, dy, recipe), run(layer, x, dy)
    assert error(got["output"], want["output"]) < 0.015 and error(got["input"], want["input"]) < 0.015
    assert error(got["layernorm_mlp.fc1_weight"], want["layernorm_mlp.fc1_weight"]) < 0.12


def test_split_parameters_act_as_one_weight(device):
    split = seeded(te.Linear, in_features=8, out_features=12, parameters_split={"a": 2, "b": 10}, device=device)
    whole = seeded(te.Linear, in_features=8, out_features=12, device=device)
    x, dy = torch.randn(5, 8, device=device), torch.randn(5, 12, device=device)
    got, want = run(split, x, dy, "current"), run(whole, x, dy, "current")
    assert list(split.state_dict()) == ["a_weight", "a_bias", "b_weight", "b_bias"]
    assert torch.equal(got["output"], want["output"]) and torch.equal(got["b_weight"], want["weight"][2:])


@pytest.mark.parametrize("output_layernorm", [False, True])
def test_the_residual_may_follow_the_norm(device, output_layernorm):
    options = {"apply_residual_connection_post_layernorm": True, "output_layernorm": output_layernorm}
    layer = te.TransformerLayer(16, 32, 2, device=device, **options).eval()
    x = torch.randn(5, 2, 16, device=device)
    attended = layer.self_attention(x)
    want = sum(layer.layernorm_mlp(x + attended if output_layernorm else sum(attended)))
    assert error(layer(x), torch.nn.functional.layer_norm(want, (16,)) if output_layernorm else want) < 1e-5


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (ValueError, "parallel_mode='rows'", lambda: te.Linear(4, 4, parallel_mode="rows")),
        (ValueError, "in_features=0", lambda: te.Linear(0, 4)),
        (ValueError, "parameters_split", lambda: te.Linear(4, 5, parameters_split=("a", "b"))),
        (ValueError, "activation='tanh'", lambda: te.LayerNormMLP(4, 4, activation="tanh")),
        (ValueError, "hidden_size=10 does not divide", lambda: te.MultiheadAttention(10, 3)),
        (ValueError, r"takes 4 features .* \[2, 3\]", lambda: te.Linear(4, 4, device="cpu")(torch.ones(2, 3))),
        (TypeError, "torch.float16", lambda: te.Linear(4, 4, device="cpu")(torch.ones(4).half())),
    ],
)
def test_bad_arguments_name_themselves(kind, message, call):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("make", [te.Linear, te.LayerNormLinear, te.LayerNormMLP, te.MultiheadAttention])
@pytest.mark.parametrize("bias", [True, False])
def test_a_returned_bias_has_the_outputs_dtype(device, make, bias):
    layer = make(16, 2, bias=bias, return_bias=True, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, returned = layer(torch.randn(3, 1, 16, device=device))
    assert out.dtype == returned.dtype == torch.bfloat16 and returned.requires_grad == bias
