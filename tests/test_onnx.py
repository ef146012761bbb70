"""Exports run in onnxruntime, on other values and sizes than were traced, and give what the layers give."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("onnx")]
FREE = Dim.DYNAMIC
IN_FP8 = 1e-3  # a last bit's difference may round a value the other way
LAYER = {"hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4, "num_gqa_groups": 2, "device": "cpu"}


class Calling(nn.Module):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.call(*self.layers, *inputs)


def drawn(layer):
    """Biases and norms start where a mistake in them would not show."""
    with torch.no_grad():
        for each in layer.parameters():
            if each.dtype.itemsize > 1:
                each.add_(torch.randn_like(each), alpha=0.2)
    return layer.eval()


def exported(call, layers, inputs, free=None):
    shapes = None if free is None else (tuple(dict.fromkeys(dims, FREE) for dims in free),)
    program = torch.onnx.export(Calling(call, *layers).eval(), inputs, dynamic_shapes=shapes, verbose=False)
    onnx.checker.check_model(model := program.model_proto, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return model


def run(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (out, *_) = session.run(None, {name.name: x.numpy() for name, x in zip(session.get_inputs(), inputs, strict=True)})
    return torch.from_numpy(out)


def plainly(layer, *inputs):
    return layer(*inputs)


def assert_exports(layer, traced, others, free=None, call=plainly, tolerance=1e-5):
    model = exported(call, [layer], traced, free)
    with torch.no_grad():
        assert error(run(model, others), call(layer, *others)) < tolerance
    return model


LAYERS = {
    "linear": lambda: te.Linear(32, 20, parameters_split={"a": 8, "b": 12}, device="cpu"),
    "layer norm": lambda: te.LayerNorm(32, zero_centered_gamma=True, device="cpu"),
    "rms norm": lambda: te.RMSNorm(32, device="cpu"),
    "normed linear": lambda: te.LayerNormLinear(32, 20, normalization="RMSNorm", device="cpu"),
    "gelu": lambda: te.LayerNormMLP(32, 48, device="cpu"),
    "clamped swiglu": lambda: te.LayerNormMLP(32, 48, activation="clamped_swiglu", device="cpu"),
    "converted": lambda: te.convert(nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))),
    "attention": lambda: te.MultiheadAttention(32, 4, fuse_qkv_params=True, device="cpu"),
    "transformer": lambda: te.TransformerLayer(**LAYER, activation="swiglu", attn_input_format="bshd"),
    "parallel block": lambda: te.TransformerLayer(**LAYER, parallel_attention_mlp=True, qk_norm_type="RMSNorm"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_takes_any_batch_and_length(name):
    assert_exports(drawn(LAYERS[name]()), (torch.randn(6, 3, 32),), (torch.randn(9, 2, 32),), [(0, 1)])


def test_a_language_model_in_fp16():
    def call(embedding, layer, ids):
        return layer(embedding(ids), rotary_pos_emb=table)

    options, table = {"params_dtype": torch.float16, "device": "cpu"}, te.RotaryPositionEmbedding(8)(16).cpu()
    layers = drawn(te.VocabParallelEmbedding(50, 32, **options)), drawn(te.TransformerLayer(**LAYER | options))
    model, ids = exported(call, layers, (torch.randint(50, (6, 3)),), [(0, 1)]), torch.randint(50, (11, 1))
    assert error(run(model, [ids]), call(*layers, ids)) < 3e-3


def padding(lengths, tokens):
    return (torch.arange(tokens) >= torch.tensor(lengths)[:, None])[:, None, None]


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def heads(queries, keys):
    return torch.randn(*queries, 4, 8), torch.randn(*keys, 2, 8), torch.randn(*keys, 2, 8)


def attention(**options):
    return drawn(te.DotProductAttention(4, 8, num_gqa_groups=2, device="cpu", **options))


SOFTMAXES = {
    "window": ({"window_size": (2, 1), "attn_mask_type": "no_mask"}, {}),
    "bottom right": ({"attn_mask_type": "causal_bottom_right"}, {"core_attention_bias_type": "alibi"}),
    "sinks": ({"softmax_type": "learnable", "softcap": 2.0}, {}),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_windows_and_softmaxes(name):
    options, keywords = SOFTMAXES[name]
    traced, others = heads((5, 2), (7, 2)), heads((8, 3), (4, 3))
    assert_exports(attention(**options), traced, others, [(0, 1)] * 3, lambda layer, *qkv: layer(*qkv, **keywords))


@pytest.mark.parametrize("kind", ["pre_scale_bias", "post_scale_bias"])
def test_a_mask_and_a_bias_are_inputs(kind):
    def call(layer, q, k, v, mask, bias):
        return layer(q, k, v, mask, core_attention_bias_type=kind, core_attention_bias=bias)

    def inputs(hidden):
        return *heads((5, 2), (5, 2)), torch.rand(2, 1, 5, 5) < hidden, torch.randn(2, 4, 5, 5)

    assert_exports(attention(softcap=3.0), inputs(0), inputs(0.4), call=call)


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd"])
def test_padding_is_an_input_and_may_hold_nan(qkv_format):
    def inputs(lengths, tokens):
        mask = padding(lengths, tokens).roll(1, -1)
        qkv = [x.masked_fill(mask[:, 0, 0, :, None, None], torch.nan) for x in heads(*[(len(lengths), tokens)] * 2)]
        return *[x.transpose(0, 1).contiguous() if qkv_format == "sbhd" else x for x in qkv], mask

    layer = attention(attn_mask_type="padding_causal", window_size=(3, 0), qkv_format=qkv_format)
    assert_exports(layer, inputs([5, 5], 5), inputs([7, 0, 3], 7), [(0, 1)] * 3 + [(0, 3)])


@pytest.mark.parametrize("gaps", [False, True])
def test_packed_documents_are_an_input(gaps):
    def call(layer, x, cu_seqlens, padded=None):
        lengths = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens, "cu_seqlens_q_padded": padded}
        return layer(x, rotary_pos_emb=table, core_attention_bias_type="alibi", **lengths)

    layer, table = te.MultiheadAttention(32, 4, qkv_format="thd", device="cpu"), te.RotaryPositionEmbedding(8)(16).cpu()
    traced = torch.randn(9, 32), offsets(0, 2, 5, 7), offsets(0, 3, 6, 9)
    others = torch.randn(14, 32), offsets(0, 4, 4, 9, 10), offsets(0, 5, 6, 11, 13)
    count = 2 + gaps
    assert_exports(drawn(layer), traced[:count], others[:count], [(0,)] * count, call)


def test_packed_documents_have_biases_of_their_own():
    def call(layer, q, k, v, bias, cu_queries, cu_keys):
        lengths = {"cu_seqlens_q": cu_queries, "cu_seqlens_kv": cu_keys, "max_seqlen_q": 5, "max_seqlen_kv": 6}
        return layer(q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias, **lengths)

    def inputs(*ends):
        return *heads((7,), (9,)), torch.randn(2, 4, 5, 6), offsets(0, ends[0], 7), offsets(0, ends[1], 9)

    layer = attention(qkv_format="thd", attn_mask_type="padding_causal_bottom_right")
    assert_exports(layer, inputs(3, 4), inputs(5, 3), call=call)


def test_a_batchs_lengths_are_not_taken_for_documents():
    def call(layer, q, k, v, cu_seqlens):
        return layer(q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens)

    traced, others = (*heads((2, 5), (2, 5)), offsets(0, 3, 8)), (*heads((3, 6), (3, 6)), offsets(0, 6, 7, 11))
    model = assert_exports(attention(qkv_format="bshd"), traced, others, [(0, 1)] * 3 + [(0,)], call)
    with pytest.raises(Exception, match="Gather"):
        run(model, (*heads((1, 9), (1, 9)), offsets(0, 4, 9)))


def test_a_transformers_decoder_exports_after_convert_but_not_after_prepare():
    def call(model, ids, mask):
        return model(ids, mask, use_cache=False).logits * mask[..., None]

    def llama():
        transformers, sizes = pytest.importorskip("transformers"), {"num_hidden_layers": 1, "num_attention_heads": 4}
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=50, hidden_size=32, intermediate_size=48, **sizes)
        )

    traced = torch.randint(50, (2, 6)), torch.ones(2, 6, dtype=torch.int64)
    others = torch.randint(50, (3, 9)), padding([0, 4, 1], 9)[:, 0, 0].long()
    assert_exports(te.convert(llama()).eval(), traced, others, [(0, 1)] * 2, call, IN_FP8)
    assert "a `convert`ed model" in refusal(Calling(call, te.prepare(llama())).eval(), *traced)


def test_a_decoder():
    def call(layer, x, encoded, mask):
        return layer(x, encoder_output=encoded, enc_dec_attn_mask=mask, enc_dec_attn_mask_type="no_mask")

    traced = torch.randn(5, 2, 32), torch.randn(6, 2, 32), padding([6, 6], 6)
    others = torch.randn(4, 3, 32), torch.randn(8, 3, 32), padding([8, 1, 5], 8)
    layer = drawn(te.TransformerLayer(**LAYER, layer_type="decoder"))
    assert_exports(layer, traced, others, [(0, 1), (0, 1), (0, 3)], call)


RECIPES = {
    "current": Float8CurrentScaling(),
    "powers of two": Float8CurrentScaling(use_power_2_scales=True),
    "delayed": DelayedScaling(),
    "untrained": DelayedScaling(),
    "block": Float8BlockScaling(),
    "stored": Float8CurrentScaling(),
    "stored blocks": Float8BlockScaling(),
}


@pytest.mark.parametrize("name", RECIPES)
def test_fp8_rounds_as_the_layer_does(name):
    with te.quantized_model_init("stored" in name, recipe=RECIPES[name]):
        layer = drawn(te.LayerNormMLP(144, 160, device="cpu"))
    traced, x = torch.randn(6, 144), torch.randn(9, 144)
    for _ in range(2 * (name == "delayed")):
        with te.autocast(recipe=RECIPES[name]):
            y = layer(torch.randn(2, 144))
        y.sum().backward()
    before = {key: value.clone() for key, value in layer.state_dict().items()}
    with te.autocast(recipe=RECIPES[name]):
        model = exported(plainly, [layer], (traced,), [(0,)])
    assert before.keys() == layer.state_dict().keys()
    assert all(torch.equal(before[key].float(), value.float()) for key, value in layer.state_dict().items())
    with torch.no_grad():
        unrounded = layer(x)
        with te.autocast(recipe=RECIPES[name]):
            want = layer(x)
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    assert error(run(model, [x]), want) < min(IN_FP8, error(unrounded, want) / 10)


def test_transformer_engines_way_and_an_exported_program():
    layer, x = drawn(te.TransformerLayer(**LAYER)), torch.randn(6, 3, 32)
    want = layer(x)
    with te.onnx_export(enabled=True):
        assert te.export.is_in_onnx_export_mode() and torch.equal(layer(x), want)
        program = torch.export.export(layer, (x,))
    model = torch.onnx.export(program, custom_translation_table=te.export.te_translation_table, verbose=False)
    assert error(run(model.model_proto, [x]), want) < 1e-5
    assert not te.export.is_in_onnx_export_mode() and torch.equal(layer(x), want)


def refusal(layer, *inputs):
    with pytest.raises(torch.onnx.OnnxExporterError) as raised:
        torch.onnx.export(layer, inputs, verbose=False)
    return str(raised.value)


def test_what_cannot_be_exported_is_named():
    x = torch.randn(6, 3, 32)
    assert "cannot export a Router" in refusal(te.TransformerLayer(**LAYER, num_experts=4).eval(), x)
    assert "Call eval() first" in refusal(te.MultiheadAttention(32, 4, device="cpu"), x)
    assert "Call eval() first" in refusal(te.TransformerLayer(**LAYER, attention_dropout=0.0), x)
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        torch.onnx.export(te.RMSNorm(32, device="cpu"), (x,), io.BytesIO(), dynamo=False)


def split(group, device):
    return refusal(te.Linear(8, 8, tp_group=group, parallel_mode="row", device="cpu").eval(), torch.randn(2, 4))


def test_a_split_layer_is_refused(pools):
    assert all("cannot export a tensor-parallel layer" in each for each in pools["cpu"].run(2, split))
