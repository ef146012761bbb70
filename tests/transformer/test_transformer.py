"""MultiheadAttention and TransformerLayer: cross-attention, QK norms, the parallel block and stochastic depth."""

import copy
import random

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error
from tests.module.test_meta import assert_same_state, reset
from tests.tensor_parallel.compare import part
from tests.transformer.plain_transformer import Plain, geometry

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_gqa_groups": 2, "kv_channels": 16, "attention_dropout": 0.0}
LAYER = SIZES | {"ffn_hidden_size": 48, "hidden_dropout": 0.0}
EVERYTHING = {"layer_type": "decoder", "qk_norm_type": "LayerNorm", "softmax_type": "learnable"}
STRUCTURES = {
    "encoder": {},
    "parallel": {"parallel_attention_mlp": True},
    "decoder": {"layer_type": "decoder"},
    "decoder, output norm": {"layer_type": "decoder", "output_layernorm": True},
    "decoder, normed residuals": {"layer_type": "decoder", "apply_residual_connection_post_layernorm": True},
}


def randomized(layer):
    """Biases of 0 and gains of 1 would hide being left out."""
    for parameter in layer.parameters():
        parameter.data.add_(torch.randn(parameter.shape).to(parameter.device), alpha=0.2)
    return layer


def drawn_options(rng):
    choices = {
        "qk_norm_type": [None, "RMSNorm", "LayerNorm", "L2Normalization"],
        "qk_norm_eps": [1e-6, 0.5],
        "qk_norm_before_rope": [False, True],
        "fuse_qkv_params": [False, True, True],
        "qkv_weight_interleaved": [False, True],
        "normalization": ["LayerNorm", "RMSNorm"],
        "softmax_type": ["vanilla", "vanilla", "off-by-one", "learnable"],
        "softcap": [0.0, 0.0, 2.0],
    }
    return {name: rng.choice(values) for name, values in choices.items()}


def results(function, x, encoded, dy, parameters):
    leaves = {"input": x.detach().requires_grad_(), "encoded": encoded.detach().requires_grad_()}
    out, leaves = function(*leaves.values()), leaves | parameters
    gradients = torch.autograd.grad(out, list(leaves.values()), dy, materialize_grads=True)
    return {"output": out.detach()} | dict(zip(leaves, gradients))


def assert_same_results(got, want, case, limit=1e-4):
    """The gradient of a key's bias can be zero but for rounding."""
    assert got.keys() == want.keys()
    for name, exact in want.items():
        vanishes = exact.norm() < 1e-4 and got[name].norm() < 1e-3
        assert vanishes or error(got[name], exact) < limit, (name, case)


def called(layer, x, encoded, **call):
    """Only a decoder takes what belongs to the encoder."""
    if layer.layer_type == "decoder":
        return layer(x, encoder_output=encoded, **call)
    return layer(x, **{name: each for name, each in call.items() if name not in ("enc_dec_attn_mask", "cu_seqlens_kv")})


def in_format(qkv_format, layer, real, **call):
    """The layer as a function of padded batches, of which only the `real` tokens count."""
    if qkv_format == "thd":
        for side, mask in zip(("q", "kv"), real):
            call[f"cu_seqlens_{side}"] = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()

    def function(x, encoded):
        if qkv_format == "thd":
            return torch.zeros_like(x).index_put((real[0],), called(layer, x[real[0]], encoded[real[1]], **call))
        turn = (lambda t: t.transpose(0, 1)) if qkv_format == "sbhd" else (lambda t: t)
        return turn(called(layer, turn(x), turn(encoded), **call)) * real[0][..., None]

    return function


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_random_layers_match_the_formula(device, structure, qkv_format):
    rng = random.Random(structure + qkv_format)
    for _ in range(5):
        options, padded = LAYER | STRUCTURES[structure] | drawn_options(rng), qkv_format == "thd" or rng.random() < 0.5
        real = [torch.arange(n) < torch.tensor([n, n - 4, 3] if padded else [n] * 3)[:, None] for n in (9, 14)]
        own = "padding_causal" if padded else "causal", rng.choice([None, (4, 0)])
        across = rng.choice(["padding", "padding_causal_bottom_right"] if padded else ["no_mask", "causal"])
        across = across, rng.choice([None, (5, 2)]), rng.choice([None, False])
        names = ["self_attn_mask_type", "window_size"]
        names += ["enc_dec_attn_mask_type", "enc_dec_window_size", "enc_dec_bottom_right_diagonal"]
        built, call = rng.sample([dict(zip(names, own + across)), {}], 2)
        layer = randomized(te.TransformerLayer(**options, **built, attn_input_format=qkv_format, device=device))
        table, kind = rng.choice([None, te.RotaryPositionEmbedding(16)(14)]), rng.choice(["no_bias", "alibi"])
        call |= {"rotary_pos_emb": table, "core_attention_bias_type": kind}
        if padded and qkv_format != "thd":
            padding = tuple(~side[:, None, None].to(device) for side in real)
            call |= {"attention_mask": padding[0], "enc_dec_attn_mask": padding}
        plain, seen = Plain(layer, options), (geometry(real[0], real[0], *own), geometry(*real, *across))

        def formula(x, encoded, plain=plain, seen=seen, table=table, kind=kind, real=real):
            return plain.layer(x, seen[0], encoded, seen[1], table=table, kind=kind) * real[0][..., None]

        tensors = [torch.randn(3, tokens, 32) for tokens in (9, 14, 9)]
        function = in_format(qkv_format, layer, [side.to(device) for side in real], **call)
        got = results(function, *(t.to(device) for t in tensors), dict(layer.named_parameters()))
        assert_same_results(
            got, results(formula, *(t.double() for t in tensors), plain.weights), (options, built, call)
        )


@pytest.mark.parametrize("fused", [False, True])
def test_cross_attention_without_a_norm_matches_the_formula(device, fused):
    options = SIZES | {"fuse_qkv_params": fused, "attention_type": "cross", "attn_mask_type": "no_mask"}
    layer = randomized(te.MultiheadAttention(**options, qkv_format="bshd", device=device))
    parts = ["query_layer.", *(["key_value."] if fused else ["key_value.key_", "key_value.value_"]), "proj."]
    assert list(layer.state_dict()) == [part + kind for part in parts for kind in ("weight", "bias")]
    plain, bias = Plain(layer, options), torch.randn(4, 5, 8)
    seen = geometry(torch.ones(2, 5).bool(), torch.ones(2, 8).bool(), "no_mask")
    tensors = [torch.randn(2, tokens, 32) for tokens in (5, 8, 5)]

    def function(x, encoded):
        return layer(x, encoder_output=encoded, core_attention_bias_type="pre_scale_bias", core_attention_bias=bias)

    def formula(x, encoded):
        return plain.attended("", x, encoded, seen, False, kind="pre_scale_bias", bias=bias)[0]

    got = results(function, *(t.to(device) for t in tensors), dict(layer.named_parameters()))
    assert_same_results(got, results(formula, *(t.double() for t in tensors), plain.weights), fused)


def test_a_decoder_has_transformer_engines_parameters_and_names():
    layer = te.TransformerLayer(**LAYER | EVERYTHING, bias=False, normalization="RMSNorm", name="top")
    norms = ["q_norm.weight", "q_norm.bias", "k_norm.weight", "k_norm.bias"]
    inputs = ["layernorm_query.layer_norm_weight", "layernorm_query.query_weight"]
    rest = ["key_value.key_weight", "key_value.value_weight", "core_attention.softmax_offset", "proj.weight"]
    assert list(layer.inter_attention.state_dict()) == norms + inputs + rest
    assert layer.inter_attention.key_value.name == "top.inter_attention.linear_kv"
    assert layer.layernorm_mlp.name == "top.layernorm_mlp"
    extra = {f"self_attention.{name}._extra_state": torch.empty(0) for name in ("q_norm", "core_attention")}
    layer.load_state_dict(layer.state_dict() | extra)


def test_a_decoder_built_on_meta_resets_to_the_one_built_in_place():
    want, late = (te.TransformerLayer(**LAYER | EVERYTHING, device=where) for where in (None, "meta"))
    assert all(parameter.is_meta for parameter in late.parameters())
    for layer in (want, late):
        torch.manual_seed(1)
        reset(layer)
    assert_same_state(late.state_dict(), want.state_dict())


def decoder_results(layer, tensors, **call):
    def function(x, encoded):
        return called(layer, x, encoded, **call)

    return results(function, *tensors, {k.removeprefix("_orig_mod."): p for k, p in layer.named_parameters()})


@pytest.mark.parametrize("recipe", [Float8CurrentScaling(fp8_dpa=True), DelayedScaling(), Float8BlockScaling()])
def test_a_decoder_with_qk_norms_trains_in_fp8(device, recipe):
    layer = te.TransformerLayer(**LAYER, layer_type="decoder", qk_norm_type="RMSNorm", device=device)
    tensors = [torch.randn(tokens, 2, 32, device=device) for tokens in (20, 33, 20)]
    table = te.RotaryPositionEmbedding(16)(33)
    want, narrow = decoder_results(layer, tensors, rotary_pos_emb=table), copy.deepcopy(layer).bfloat16()
    for _ in range(2):
        with te.autocast(recipe=recipe):
            got = decoder_results(narrow, [t.bfloat16() for t in tensors], rotary_pos_emb=table)
    # Up to eight GEMMs lie on the way to a gradient, each with an error of up to 0.06.
    for name in ("encoded", "inter_attention.key_value.value_weight", "self_attention.q_norm.weight"):
        assert 0.02 < error(got[name], want[name]) < 0.06 * 8**0.5, name


@pytest.mark.slow
@pytest.mark.parametrize("options", [EVERYTHING, {"parallel_attention_mlp": True, "qk_norm_type": "L2Normalization"}])
def test_compiled_layers_match_eager_ones(device, options):
    torch.compiler.reset()
    layer = randomized(te.TransformerLayer(**LAYER | options, drop_path_rate=0.25, device=device))
    tensors = [torch.randn(tokens, 2, 32, device=device) for tokens in (9, 14, 9)]
    table, outcomes = te.RotaryPositionEmbedding(16)(14), []
    for each in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(2)
        outcomes.append(decoder_results(each, tensors, rotary_pos_emb=table))
    assert_same_results(*outcomes, options)


def dropping(device, **options):
    options = LAYER | {"parallel_attention_mlp": True, "attn_input_format": "bshd"} | options
    return te.TransformerLayer(**{"drop_path_rate": 0.25} | options, device=device)


def test_a_rate_of_1_drops_every_path(device):
    layer, x = dropping(device, drop_path_rate=1.0), torch.randn(8, 2, 32, device=device, requires_grad=True)
    (out := layer(x)).sum().backward()
    assert torch.equal(out, x) and (x.grad == 1).all() and not any(each.grad.any() for each in layer.parameters())


def test_drop_path_skips_whole_entries_and_scales_the_others(device):
    layer, x = dropping(device), torch.randn(400, 2, 32, device=device, requires_grad=True)
    out, whole = layer(x), layer.eval()(x)
    skipped = (out == x).all(2).all(1)
    assert 70 < skipped.sum() < 130
    want = x + (whole - x) / 0.75 * ~skipped[:, None, None]
    assert error(out - x, want - x) < 1e-4
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (out, want))) < 1e-4


@pytest.mark.parametrize("hidden_dropout", [0.0, 0.1])
def test_each_block_but_cross_attention_has_its_own_drop_path(device, hidden_dropout):
    x, options = torch.randn(800, 2, 32, device=device), {"parallel_attention_mlp": False}
    options["hidden_dropout"] = hidden_dropout
    assert 25 < (dropping(device, **options)(x) == x).all(2).all(1).sum() < 75
    assert not (dropping(device, **options, layer_type="decoder")(x, encoder_output=x) == x).all(2).all(1).any()


def skips_alike(group, device):
    torch.manual_seed(group.rank())
    x, layers = torch.randn(40, 4, 32, device=device), [dropping(device, tp_group=group, set_parallel_mode=True)]
    layers.append(dropping(device))
    layers[1].set_context_parallel_group(group)
    return [(layer(x) == x).all(2).all(1).tolist() for layer in layers]


def test_ranks_that_share_an_entry_skip_it_together(ranks):
    first, second = ranks.run(2, skips_alike)
    assert first == second and all(any(skipped) for skipped in first)


def shard_of(layer, name, whole):
    path, _, own = name.rpartition(".")
    module = layer.get_submodule(path)
    if own not in module.sharded_parameters:
        return whole
    sharding = module._sharding(own)
    return torch.cat([whole.narrow(sharding.dim, start, size) for _, start, size in sharding.spans()], sharding.dim)


def tensor_parallel(group, device, sequence_parallel):
    rng, mesh = random.Random(0), DeviceMesh.from_group(group, device, mesh_dim_names=("tp",))
    dim, table = 0 if sequence_parallel else None, te.RotaryPositionEmbedding(16)(14)
    for fixed in [
        EVERYTHING | {"fuse_qkv_params": False},
        EVERYTHING | {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "qk_norm_type": "RMSNorm"},
        EVERYTHING | {"fuse_qkv_params": True, "qkv_weight_interleaved": True, "output_layernorm": True},
        {"parallel_attention_mlp": True, "qk_norm_type": "RMSNorm"},
    ]:
        options = LAYER | drawn_options(rng) | fixed | {"device": device}
        whole = randomized(te.TransformerLayer(**options))
        layer = te.TransformerLayer(**options, tp_size=2, set_parallel_mode=True, sequence_parallel=sequence_parallel)
        layer.set_tensor_parallel_group(group)
        layer.load_state_dict({name: shard_of(layer, name, p) for name, p in whole.named_parameters()})
        tensors = [torch.randn(tokens, 2, 32, device=device) for tokens in (8, 14, 8)]
        call = {"rotary_pos_emb": table, "core_attention_bias_type": "alibi"}
        want = decoder_results(whole, tensors, **call)
        got = decoder_results(layer, [part(t, dim, group) for t in tensors], **call)
        for name, parameter in layer.named_parameters():
            parameter.grad = got[name]
        te.sync_gradients(layer, mesh)
        mine = {name: shard_of(layer, name, t) if "." in name else part(t, dim, group) for name, t in want.items()}
        assert_same_results(got, mine, options)
        norm = torch.cat([t.flatten() for name, t in want.items() if "." in name]).norm()
        assert error(te.clip_grad_norm_(layer, 1.0, mesh), norm) < 1e-4


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_tensor_parallel_layers_match_one_rank(ranks, sequence_parallel):
    ranks.run(2, tensor_parallel, sequence_parallel)


def overlapped_and_compiled(group, device):
    options = LAYER | EVERYTHING | {"tp_group": group, "set_parallel_mode": True, "device": device}
    tensors = [torch.randn(tokens, 2, 32, device=device) for tokens in (8, 14, 8)]
    outcomes = []
    for overlap in (False, True):
        torch.manual_seed(1)
        layer = te.TransformerLayer(**options, sequence_parallel=True, ub_tp_comm_overlap=overlap)
        with te.autocast():
            outcomes.append(decoder_results(layer, [part(t, 0, group) for t in tensors]))
    assert_same_results(*({k: t for k, t in each.items() if "key_bias" not in k} for each in outcomes), "overlap", 5e-3)
    layer = te.TransformerLayer(**options)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_results(decoder_results(compiled, tensors), decoder_results(layer, tensors), "compiled")


@pytest.mark.slow
def test_a_tensor_parallel_decoder_overlaps_and_compiles(ranks):
    ranks.run(2, overlapped_and_compiled)


def test_a_decoder_runs_under_autocast_with_its_activations_offloaded(device):
    layer = te.TransformerLayer(**LAYER | EVERYTHING, softcap=5.0, device=device)
    tensors = [torch.randn(tokens, 2, 32, device=device) for tokens in (9, 14, 9)]
    want = decoder_results(layer, tensors)
    with torch.autocast(device, torch.bfloat16), torch.autograd.graph.save_on_cpu(pin_memory=True):
        got = decoder_results(layer, tensors)
    assert got["output"].dtype == torch.bfloat16
    assert all(error(got[name], want[name]) < 0.015 for name in ("output", "input", "encoded"))


def test_self_attention_refuses_an_encoders_output(device):
    layer, x = te.TransformerLayer(**LAYER, attn_input_format="thd", device=device), torch.randn(9, 32, device=device)
    call = {"cu_seqlens_q": torch.tensor([0, 4, 9]), "rotary_pos_emb": te.RotaryPositionEmbedding(16)(9)}
    assert error(layer(x, cu_seqlens_kv=torch.tensor([0, 4, 9]), **call), layer(x, **call)) < 1e-6
    for each, cure in ((layer, "layer_type='decoder'"), (layer.self_attention, "attention_type='cross'")):
        with pytest.raises(ValueError, match=cure):
            each(x, encoder_output=x[:3], **call)


X, PADDING = torch.ones(5, 2, 32), {"enc_dec_attn_mask_type": "padding", "layer_type": "decoder"}


@pytest.mark.parametrize(
    ("init", "call", "message"),
    [
        ({"layer_type": "both"}, {}, "layer_type='both'"),
        ({"drop_path_rate": 1.5}, {}, "drop_path_rate=1.5"),
        ({"qk_norm_type": "L1"}, {}, "qk_norm_type='L1'"),
        ({"qk_norm_type": "RMSNorm", "qk_norm_eps": -1}, {}, "qk_norm_eps=-1"),
        ({"parallel_attention_mlp": True, "layer_type": "decoder"}, {}, "with layer_type='decoder'"),
        ({"parallel_attention_mlp": True, "output_layernorm": True}, {}, "with output_layernorm=True"),
        ({"layer_type": "decoder"}, {}, "encoder_output is None"),
        ({"layer_type": "decoder"}, {"encoder_output": X[0]}, r"encoder_output has shape \[2, 32\]"),
        (PADDING, {"encoder_output": X, "enc_dec_attn_mask": torch.zeros(2, 1, 1, 5).bool()}, "Pass a pair"),
    ],
)
def test_a_bad_argument_names_itself(init, call, message):
    with pytest.raises(ValueError, match=message):
        te.TransformerLayer(**LAYER | init, device="cpu")(X, **call)
