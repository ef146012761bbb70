"""Weights that load under other options than they were saved with give the saved function, or a clear error."""

import copy
import io

import pytest
import torch
from torch import nn

import distfp8 as te
from tests.helpers import error, same_bits
from tests.serialization.test_sharded import save
from tests.serialization.test_sharded_integrity import save_atomically, savers

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def decoder(group, device, interleaved, centred, **options):
    """With every kind of norm that can be zero-centred, and both kinds of attention."""
    options |= {"fuse_qkv_params": True, "qkv_weight_interleaved": interleaved, "zero_centered_gamma": centred}
    options |= {"hidden_dropout": 0, "attention_dropout": 0, "layer_type": "decoder", "output_layernorm": True}
    model = te.TransformerLayer(
        32, 16, 8, num_gqa_groups=4, tp_group=group, set_parallel_mode=True, device="cpu", **options
    ).to(device)
    return model, torch.optim.Adam(model.parameters(), 1e-2, eps=1e-3)


def outputs(model, optimizer, device, steps):
    found = []
    for step in steps:
        x, encoded, dy = torch.randn(3, 8, 2, 32, generator=torch.Generator().manual_seed(step)).to(device)
        found.append(y := model(x, encoder_output=encoded))
        y.backward(dy)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach().cpu()


def before(group, device, folder, saver, conventions):
    model, optimizer = decoder(group, device, *conventions)
    outputs(model, optimizer, device, range(3))
    saver(folder, group, model, optimizer)
    return outputs(model, optimizer, device, range(3, 6))


def after(group, device, folder, conventions):
    model, optimizer = decoder(group, device, *conventions)
    te.load_sharded_checkpoint(folder, model, optimizer, process_group=group)
    return outputs(model, optimizer, device, range(3, 6))


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("saver", "saved"), [(save, (True, False)), (save_atomically, (False, True))])
def test_training_goes_on_under_another_qkv_order_and_gamma(ranks, tmp_path, saver, saved):
    want = ranks.run(2, before, tmp_path, saver, saved)[0]
    for members, conventions in [(1, (True, True)), (2, (False, False)), (4, saved[::-1])]:
        assert error(ranks.run(members, after, tmp_path, conventions)[0], want) < 1e-4


def test_weights_in_fp8_are_reordered_too(tmp_path, device):
    with te.quantized_model_init():
        options = {"fuse_qkv_params": True, "attention_dropout": 0, "device": device}
        saved, loaded = (te.MultiheadAttention(32, 2, qkv_weight_interleaved=each, **options) for each in (True, False))
    save_atomically(tmp_path, None, saved)
    te.load_sharded_checkpoint(tmp_path, loaded)
    x = torch.randn(8, 2, 32, device=device)
    assert error(loaded(x), saved(x)) < 1e-4


@pytest.mark.parametrize(("ours", "stock"), [(te.LayerNorm, nn.LayerNorm), (te.RMSNorm, nn.RMSNorm)])
def test_a_zero_centred_norm_and_pytorchs_load_each_others_function(tmp_path, ours, stock):
    norms, x = [ours(8, zero_centered_gamma=True, device="cpu"), stock(8, eps=1e-5)], torch.randn(4, 8)
    for saved, loaded in (norms, norms[::-1]):
        nn.init.normal_(saved.weight)
        save_atomically(tmp_path, None, saved)
        te.load_sharded_checkpoint(tmp_path, loaded)
        assert error(loaded(x), saved(x)) < 1e-6


def test_an_optimizer_that_holds_the_weights_is_not_shifted(tmp_path):
    saved, loaded = (te.LayerNorm(8, zero_centered_gamma=each, device="cpu") for each in (True, False))
    optimizer = torch.optim.ASGD(saved.parameters())
    saved(torch.randn(4, 8)).square().sum().backward()
    optimizer.step()
    save_atomically(tmp_path, None, saved, optimizer)
    with pytest.raises(ValueError, match="another zero_centered_gamma, for which ASGD's 'ax'"):
        te.load_sharded_checkpoint(tmp_path, loaded, torch.optim.ASGD(loaded.parameters()))


def layer(heads=4, **options):
    return te.TransformerLayer(32, 16, heads, device="cpu", **options)


def split(**options):
    return te.Linear(4, 8, device="cpu", **options)


UNCONVERTIBLE = {
    "activation": (layer, {"activation": "swiglu"}, {"activation": "geglu"}),
    "activation_params": (
        layer,
        {"activation": "clamped_swiglu"},
        {"activation": "clamped_swiglu", "activation_params": {"limit": 1}},
    ),
    "num_attention_heads": (layer, {}, {"heads": 2}),
    "num_gqa_groups": (
        layer,
        {"fuse_qkv_params": True, "num_gqa_groups": 2},
        {"fuse_qkv_params": True, "heads": 2, "num_gqa_groups": 1},
    ),
    "normalization": (layer, {}, {"normalization": "RMSNorm"}),
    "eps": (layer, {}, {"layernorm_epsilon": 0.1}),
    "rotary_pos_interleaved": (layer, {}, {"rotary_pos_interleaved": True}),
    "qk_norm_type": (layer, {}, {"qk_norm_type": "L2Normalization"}),
    "qk_norm_before_rope": (
        layer,
        {"qk_norm_type": "RMSNorm"},
        {"qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
    ),
    "softmax_type": (layer, {}, {"softmax_type": "off-by-one"}),
    "softcap": (layer, {}, {"softcap": 5.0}),
    "parallel_attention_mlp": (layer, {}, {"parallel_attention_mlp": True}),
    "apply_residual_connection_post_layernorm": (layer, {}, {"apply_residual_connection_post_layernorm": True}),
    "parameters_split": (split, {"parameters_split": ("a", "b")}, {"parameters_split": ("b", "a")}),
}
CONVERTIBLE = {
    "zero_centered_gamma": (layer, {}, {"zero_centered_gamma": True}),
    "qkv_weight_interleaved": (
        layer,
        {"fuse_qkv_params": True},
        {"fuse_qkv_params": True, "qkv_weight_interleaved": False},
    ),
}


@pytest.mark.parametrize("option", UNCONVERTIBLE)
def test_any_other_convention_is_refused_by_name(tmp_path, option):
    build, *options = UNCONVERTIBLE[option]
    saved, loaded = (build(**each) for each in options)
    save_atomically(tmp_path, None, saved)
    old = copy.deepcopy(loaded)
    with pytest.raises(ValueError, match=f"was saved with .*{option}=.*Build it as it was saved"):
        te.load_sharded_checkpoint(tmp_path, loaded, strict=False)
    assert all(map(same_bits, loaded.parameters(), old.parameters()))


@pytest.mark.parametrize("option", UNCONVERTIBLE | CONVERTIBLE)
def test_a_plain_state_dict_is_refused_under_another_convention_unless_it_is_a_bare_dict(option):
    build, *options = (UNCONVERTIBLE | CONVERTIBLE)[option]
    saved, loaded = (build(**each) for each in options)
    torch.save(saved.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with pytest.raises(ValueError, match=rf"was saved with .*{option}=.*dict\(state_dict\)"):
        loaded.load_state_dict(state, strict=False)
    loaded.load_state_dict(dict(state), strict=False)
    assert all(same_bits(value, state[key]) for key, value in loaded.state_dict().items())


def test_what_a_job_may_change_is_not_held_against_it(tmp_path):
    saved = layer()
    loaded = layer(hidden_dropout=0, attention_dropout=0, window_size=(2, 0), attn_input_format="bshd")
    save_atomically(tmp_path, None, saved)
    te.load_sharded_checkpoint(tmp_path, loaded)
    assert all(map(same_bits, loaded.parameters(), saved.parameters()))
    assert not any(loaded.load_state_dict(saved.state_dict()))


def with_head(group, device, tied):
    embedding = te.VocabParallelEmbedding(7, 4, tp_group=group, device=device)
    return nn.Sequential(embedding, embedding.output_layer(tied=tied))


def tying(group, device, folder, saver):
    tied, untied = with_head(group, device, True), with_head(group, device, False)
    old, options = tied[0].weight.clone(), {"process_group": group}
    saver(folder / "untied", group, untied)
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are tied in this model, but differ"):
        te.load_sharded_checkpoint(folder / "untied", tied, strict=False, **options)
    assert same_bits(tied[0].weight, old)
    saver(folder / "tied", group, tied)
    te.load_sharded_checkpoint(folder / "tied", untied, **options)
    saver(folder / "equal", group, untied)
    te.load_sharded_checkpoint(folder / "equal", again := with_head(group, device, True), **options)
    assert all(same_bits(each, old) for each in (*untied.parameters(), *again.parameters()))


@savers
def test_weights_load_into_a_tie_only_if_they_are_equal(ranks, tmp_path, saver):
    ranks.run(2, tying, tmp_path, saver)


def test_each_of_several_bare_layers_has_its_own_conventions(tmp_path):
    def built(centered):
        return [te.LayerNormMLP(16, 32, zero_centered_gamma=centered, device="cpu"), te.RMSNorm(16, device="cpu")]

    te.save_sharded_checkpoint(tmp_path, built(True))
    te.load_sharded_checkpoint(tmp_path, (layers := built(False))[::-1])
    assert (layers[0].layer_norm_weight == 1).all() and (layers[1].weight == 1).all()
