"""Transformer Engine's variables that choose attention's precision, or would tune it."""

import logging

import pytest
import torch

import distfp8 as te
from distfp8 import settings
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import dense, inputs, through, window_mask

WIDE, FP8 = Float8CurrentScaling(), Float8CurrentScaling(fp8_dpa=True)
# Each variable's default, and another valid value.
FIXED = {
    "NVTE_DPA_FP8_FORMAT": ("HYBRID", "E4M3"),
    "NVTE_DPA_FP8DS_AMAX_ALGO": ("most_recent", "max"),
    "NVTE_DPA_FP8DS_AMAX_HISTLEN": ("1", "16"),
    "NVTE_DPA_FP8DS_REDUCE_AMAX": ("1", "0"),
}


@pytest.fixture
def attend(device, monkeypatch):
    """The output and the gradients under a recipe, or outside FP8 for None, with variables set for this call."""
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    tensors = inputs(device, torch.bfloat16, 1, 40, 40)

    def attend(recipe, layer=None, **variables):
        with monkeypatch.context() as changed:
            for name, value in variables.items():
                changed.setenv(name, value)
            layer = te.DotProductAttention(4, 16, num_gqa_groups=2) if layer is None else layer
            with te.autocast(recipe is not None, recipe=recipe):
                return through(layer, *tensors, "sbhd")

    return attend


def same(got, want):
    return all(map(same_bits, got, want))


@pytest.mark.parametrize("backend", ["0", "1"])
def test_backends_0_and_1_keep_attention_out_of_fp8(attend, backend):
    wide, own_recipe = attend(None), {"NVTE_DPA_FP8_RECIPE": "DelayedScaling", "NVTE_DPA_FP8_RECIPE_DPA": "1"}
    assert not same(attend(FP8, NVTE_FUSED_ATTN_BACKEND="auto"), wide)
    assert same(attend(FP8, NVTE_FUSED_ATTN_BACKEND=backend), wide)
    assert same(attend(WIDE, NVTE_FUSED_ATTN_BACKEND=backend, **own_recipe), wide)


@pytest.mark.parametrize("recipe", [WIDE, DelayedScaling()], ids=["current", "delayed"])
def test_backend_2_forces_fp8_inside_an_fp8_autocast_only(attend, recipe):
    wide, fp8, forward_only = attend(None), attend(FP8), attend(FP8, NVTE_FP8_DPA_BWD="0")
    assert not same(fp8, wide) and not same(fp8, forward_only)
    assert same(attend(recipe, NVTE_FUSED_ATTN_BACKEND="2"), fp8)
    assert same(attend(recipe, NVTE_FUSED_ATTN_BACKEND="2", NVTE_DPA_FP8_RECIPE="F16"), fp8)
    assert same(attend(recipe, NVTE_FUSED_ATTN_BACKEND="2", NVTE_FP8_DPA_BWD="0"), forward_only)
    assert same(attend(None, NVTE_FUSED_ATTN_BACKEND="2"), wide)


@pytest.mark.slow
def test_a_compiled_layer_follows_the_variables(attend):
    torch.compiler.reset()
    settings.notice.cache_clear()
    compiled = torch.compile(te.DotProductAttention(4, 16, num_gqa_groups=2), fullgraph=True, backend="aot_eager")
    others = {name: other for name, (_, other) in FIXED.items()} | {"NVTE_APPLY_QK_LAYER_SCALING": "1"}
    for recipe, backend, want in [(WIDE, "2", FP8), (WIDE, "auto", None), (FP8, "1", None), (FP8, "auto", FP8)]:
        assert same(attend(recipe, compiled, NVTE_FUSED_ATTN_BACKEND=backend, **others), attend(want)), backend


@pytest.mark.parametrize("name", FIXED)
def test_a_scaling_option_changes_nothing_and_says_so_once(attend, caplog, name):
    settings.notice.cache_clear()
    default, other = FIXED[name]
    with caplog.at_level(logging.WARNING, "distfp8"):
        want = attend(FP8, **{name: default})
        attend(WIDE, **{name: other})
        assert name not in caplog.text
        assert all(same(attend(FP8, **{name: other}), want) for _ in range(2))
    assert caplog.text.count(name) == 1 and "current ranges" in caplog.text


@pytest.mark.parametrize("name", FIXED)
def test_a_bad_scaling_option_raises_when_fp8_attention_is_asked_for(attend, name):
    for recipe, backend in [(FP8, "auto"), (WIDE, "2")]:
        with pytest.raises(ValueError, match=f"{name}='perhaps'"):
            attend(recipe, NVTE_FUSED_ATTN_BACKEND=backend, **{name: "perhaps"})
    assert same(attend(WIDE, **{name: "perhaps"}), attend(None))


@pytest.mark.parametrize("name", ["NVTE_FUSED_ATTN_BACKEND", "NVTE_APPLY_QK_LAYER_SCALING"])
def test_a_bad_backend_or_layer_scaling_raises(attend, name):
    with pytest.raises(ValueError, match=f"{name}='3'"):
        attend(WIDE, **{name: "3"})


@pytest.mark.parametrize("scaling", ["0", "1"])
@pytest.mark.parametrize("turned_off", [[], ["FUSED"], ["FUSED", "FLASH"]], ids=["first", "second", "third"])
def test_fp16_logits_do_not_overflow_on_any_backend(device, monkeypatch, scaling, turned_off):
    monkeypatch.setenv("NVTE_APPLY_QK_LAYER_SCALING", scaling)
    for backend in turned_off:
        monkeypatch.setenv(f"NVTE_{backend}_ATTN", "0")
    (q, k, v, grad), mask = inputs(device, torch.float16, 1, 100, 100, 2, 2, 64), window_mask(100, 100, -1, 0)
    assert torch.einsum("bqhc,bkhc->bhqk", 64 * q.float(), 64 * k.float()).tril().max() > 65504

    # The scale undoes the inputs' size, so the weights stay spread and every gradient has a value to compare.
    layer = te.DotProductAttention(2, 64, layer_number=7, softmax_scale=64**-2.5)
    got, want = through(layer, 64 * q, 64 * k, v, 256 * grad, "bshd"), dense(q, k, v, 256 * grad, mask)
    assert all(error(ours.float() * size, exact) < 0.002 for ours, exact, size in zip(got, want, (1, 64, 64, 1)))

    # Here even the scaled logits are beyond FP16.
    tensors, layer = (512 * q, 512 * k, v, grad), te.DotProductAttention(2, 64, layer_number=7)
    assert error(through(layer, *tensors, "bshd")[0], dense(*tensors, mask)[0]) < 0.002
