import pytest
import torch

import distfp8 as te
from tests.helpers import error

HEADS, GROUPS, CHANNELS = 4, 2, 32


def layer_on(device, **arguments):
    sizes = {"num_gqa_groups": GROUPS, "kv_channels": CHANNELS, "attention_dropout": 0}
    return te.MultiheadAttention(32, HEADS, device=device, **sizes, **arguments)


def step_by_step(layer, x, tables, **attention):
    """The layer from its public parts."""
    mixed, lengths = layer.qkv(x), {"cu_seqlens": attention.get("cu_seqlens_q"), "layout": attention.get("layout")}
    if layer.qkv_weight_interleaved:
        shares = mixed.unflatten(-1, (GROUPS, -1, CHANNELS)).split([HEADS // GROUPS, 1, 1], -2)
        q, k, v = (share.flatten(-3, -2) for share in shares)
    else:
        q, k, v = mixed.unflatten(-1, (-1, CHANNELS)).split([HEADS, GROUPS, GROUPS], -2)
    if tables is not None:
        q, k = (
            te.apply_rotary_pos_emb(t, table, layer.qkv_format, None, layer.rotary_pos_interleaved, **lengths)
            for t, table in zip((q, k), tables if isinstance(tables, tuple) else (tables, tables))
        )
    return layer.proj(layer.core_attention(q, k, v, **attention))


def call_of(device, qkv_format, tables, tokens=24):
    shape = {"sbhd": (tokens, 2), "bshd": (2, tokens), "thd": (tokens,)}[qkv_format]
    angles = [torch.randn(tokens + 3, 1, 1, width, device=device) for width in (CHANNELS, 16)]
    bounds = torch.tensor([0, 5, 5, tokens - 2], device=device, dtype=torch.int32)
    attention = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds} if qkv_format == "thd" else {}
    x = torch.randn(*shape, 32, device=device, requires_grad=True)
    return x, (None, angles[0], tuple(angles))[tables], attention


def errors(got, want, *leaves):
    grad = torch.randn_like(want)
    return list(map(error, *([out, *torch.autograd.grad(out, leaves, grad)] for out in (got, want))))


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("by_group", [False, True])
@pytest.mark.parametrize("tables", [0, 1, 2])
def test_the_layer_matches_its_parts(device, qkv_format, by_group, tables):
    layer = layer_on(device, qkv_format=qkv_format, fuse_qkv_params=by_group, rotary_pos_interleaved=by_group)
    x, rotary, attention = call_of(device, qkv_format, tables)
    found = errors(layer(x, rotary_pos_emb=rotary, **attention), step_by_step(layer, x, rotary, **attention), x)
    assert max(found) < 1e-5, found


def test_learned_angles_get_their_gradient(device):
    layer, (x, rotary, _) = layer_on(device, fuse_qkv_params=True), call_of(device, "sbhd", 1)
    found = errors(layer(x, rotary_pos_emb=rotary.requires_grad_()), step_by_step(layer, x, rotary), x, rotary)
    assert max(found) < 1e-5, found


@pytest.mark.parametrize(("by_group", "tables"), [(False, 1), (True, 1), (True, 0)])
def test_the_projections_output_is_not_saved(device, by_group, tables):
    layer, (x, rotary, _) = layer_on(device, fuse_qkv_params=by_group), call_of(device, "sbhd", tables)
    outputs, saved = [], []
    layer.qkv.register_forward_hook(lambda _layer, _inputs, out: outputs.append(out))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x, rotary_pos_emb=rotary)
    assert saved and outputs[0].data_ptr() not in [t.untyped_storage().data_ptr() for t in saved]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("qkv_format", "by_group", "tables"), [("sbhd", False, 0), ("bshd", True, 1), ("thd", False, 2)]
)
def test_one_graph_serves_every_token_count(qkv_format, by_group, tables):
    torch.compiler.reset()
    layer = layer_on("cpu", qkv_format=qkv_format, fuse_qkv_params=by_group)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (19, 24, 41):
        x, rotary, attention = call_of("cpu", qkv_format, tables, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 41 else "default"):
            found = errors(*(call(x, rotary_pos_emb=rotary, **attention) for call in (compiled, layer)), x)
        assert max(found) < 1e-6, (tokens, found)
