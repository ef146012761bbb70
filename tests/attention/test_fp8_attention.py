import logging
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8 import settings
from distfp8.kernels.attention.quantized import Tokens, quantize_gradient, quantize_inputs
from distfp8.kernels.attention.quantized_scales import HeadScales
from distfp8.kernels.attention.task import Softmax
from distfp8.quantization.specs import Attention
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import dense, inputs, opcheck_attention, through, window_mask

RECIPE = Float8CurrentScaling(fp8_dpa=True)
CHANNELS = [(128, 128), (128, 128), (64, 64), (24, 24), (100, 100), (256, 256), (192, 128), (136, 40), (40, 200)]
LIMITS = (0.05, 0.09, 0.09, 0.075)  # of the output, dq, dk and dv against exact attention


def in_fp8(*tensors, recipe=RECIPE, dropout=0.0, qkv_format="bshd", **arguments):
    q, k, v = tensors[:3]
    layer = te.DotProductAttention(
        q.shape[2], (k.shape[3], v.shape[3]), num_gqa_groups=k.shape[2], attention_dropout=dropout
    )
    with te.autocast(recipe=recipe):
        return through(layer, *tensors, qkv_format, **arguments)


def emulated(monkeypatch, *tensors, **arguments):
    with monkeypatch.context() as emulating:
        emulating.setenv("NVTE_FUSED_ATTN", "0")
        emulating.setenv("NVTE_UnfusedDPA_Emulate_FP8", "1")
        return in_fp8(*tensors, **arguments)


def assert_fp8s_error(got, want, case=""):
    found = [error(ours, exact) for ours, exact in zip(got, want)]
    assert all(0.02 < each < limit for each, limit in zip(found, LIMITS)), (found, case)


@pytest.mark.parametrize(
    "recipe", [RECIPE, DelayedScaling(fp8_dpa=True), DelayedScaling(fp8_mha=True)], ids=["current", "delayed", "mha"]
)
@pytest.mark.parametrize(
    ("name", "right", "channels"), [("causal", 0, [128]), ("no_mask", -1, [40]), ("causal", 0, [192, 128])], ids=str
)
def test_error_is_fp8s_from_the_first_step_and_on_the_last_rows(device, recipe, name, right, channels):
    tensors = inputs(device, torch.bfloat16, 1, 700, 700, 4, 2, *channels)
    got, want = (
        in_fp8(*tensors, recipe=recipe, attn_mask_type=name),
        dense(*tensors, window_mask(700, 700, -1, right))[:4],
    )
    assert_fp8s_error(got, want)
    assert_fp8s_error(*([t[:, -100:] for t in side] for side in (got, want)))


def random_call(rng, device, longest):
    (heads, groups), channels = rng.choice([(4, 2), (3, 3), (4, 1)]), rng.choice(CHANNELS)
    dtype, window = (
        rng.choice([torch.bfloat16, torch.float16, torch.float32]),
        rng.choice([(-1, -1), (-1, 0), (-1, 0), (70, 0), (200, 33)]),
    )
    name = rng.choice(["causal", "causal_bottom_right"]) if window[1] == 0 else "no_mask"
    documents, arguments = rng.choice([0, 0, 2, 9]), {"attn_mask_type": name, "window_size": window}
    lengths = [
        [rng.choice([0, 1, 128, rng.randrange(longest), rng.randrange(longest)]) for _ in range(documents or 1)]
        for _ in range(2)
    ]
    lengths[1] = rng.choice([lengths[0], *lengths])
    if not documents:
        arguments["qkv_format"] = rng.choice(["sbhd", "bshd"])
        return inputs(
            device, dtype, rng.choice([1, 3]), lengths[0][0], lengths[1][0], heads, groups, *channels
        ), arguments
    spare = rng.choice([0, 5])
    tensors = inputs(device, dtype, 1, sum(lengths[0]) + spare, sum(lengths[1]) + spare, heads, groups, *channels)
    for tensor in tensors:
        tensor[:, tensor.shape[1] - spare :] = torch.nan
    offsets = [torch.tensor([0, *side]).cumsum(0) for side in lengths]
    return tensors, arguments | {"qkv_format": "thd", "cu_seqlens_q": offsets[0], "cu_seqlens_kv": offsets[1]}


def assert_near(got, want, limits, case):
    """Where each query sees one key, the exact dq and dk are zero."""
    for ours, exact, limit in zip(got, want, limits):
        difference, floor = (ours.cpu().float() - exact.cpu().float()).norm(), 0.5 * want[3].float().norm().cpu()
        assert difference <= limit * max(exact.float().norm().cpu(), floor), (case, difference, exact.float().norm())


def test_random_calls_match_attention_outside_fp8(device):
    rng = random.Random(0)
    for number in range(30):
        tensors, arguments = random_call(rng, device, 200)
        want = in_fp8(*(t.float() for t in tensors), recipe=Float8CurrentScaling(), **arguments)
        assert_near(in_fp8(*tensors, **arguments), want, [0.06, 0.112, 0.112, 0.112], (number, arguments))


@pytest.mark.gpu
def test_the_kernels_match_the_reference_on_random_calls(monkeypatch):
    rng = random.Random(1)
    for number in range(60):
        tensors, arguments = random_call(rng, "cuda", 600)
        monkeypatch.setenv("NVTE_EXT_MARGIN_SM", rng.choice(["0", "129"]))
        got = in_fp8(*tensors, **arguments)
        assert all(map(same_bits, got, in_fp8(*tensors, **arguments)))
        want = emulated(monkeypatch, *tensors, **arguments)
        assert_near(got, want, [0.035] * 4, (number, [t.shape for t in tensors], arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "channels"), [(4096, 128), (131072, 128), (65536, 256)])
def test_error_stays_level_over_long_sums(tokens, channels):
    for queries, keys in [(256, tokens), (tokens, 256)]:
        q, k, v, grad = inputs("cuda", torch.bfloat16, 1, queries, keys, 2, 1, channels)
        # With a mean, every term of the output's sum, or of dv's, adds up.
        for tensors, checked in [
            ((q, k, v, grad), range(4)),
            ((q, k, v + 1, grad), [0]),
            ((q, k, v, grad + 0.05), [3]),
        ]:
            want = in_fp8(*(t.float() for t in tensors), recipe=Float8CurrentScaling(), attn_mask_type="no_mask")
            found = [error(*pair) for pair in zip(in_fp8(*tensors, attn_mask_type="no_mask"), want)]
            assert all(found[i] < LIMITS[i] for i in checked), (queries, keys, found)


@pytest.mark.parametrize("sink", [False, True])
def test_a_planted_key_is_retrieved(device, sink):
    tokens = 131072 if device == "cuda" else 8192
    q, k, v, grad = inputs(device, torch.bfloat16, 1, 1, tokens, 1, 1, 128)
    unit = q[0, 0, 0] * (128**0.5 / q.float().square().sum())
    k[0, tokens // 3] = 17 * unit
    if sink:
        k[0, 0], v[0, 0] = 22 * unit, 0
    out = in_fp8(q, k, v, grad, attn_mask_type="no_mask")[0]
    assert torch.cosine_similarity(out.flatten().float(), v[0, tokens // 3, 0].float(), 0) > 0.99


def test_offsets_in_k_and_extreme_sizes_cost_nothing_and_overflow_stays_visible(device):
    q, k, v, grad = inputs(device, torch.float32, 1, 200, 200, channels=64)
    uneven = q * torch.tensor([1, 0, 0.3, 1], device=device)[:, None]
    for number, tensors in enumerate(
        [(q, k + 30 * k[:, :1], v, grad), (q * 1e15, k * 1e-15, v * 1e20, grad * 1e-25), (uneven, k, v, grad)]
    ):
        assert_fp8s_error(in_fp8(*tensors), dense(*tensors, window_mask(200, 200, -1, 0))[:4], number)
    assert all(t.isfinite().all() for t in in_fp8(60 * q, 60 * k, v, grad))
    assert not any(t.any() for t in in_fp8(0 * q, 0 * k, 0 * v, 0 * grad))
    for which in range(4):
        tensors = [t.clone() for t in (q, k, v, grad)]
        tensors[which][0, 7, 0, 0] = [torch.inf, torch.nan][which % 2]
        assert not in_fp8(*tensors)[1 if which == 3 else 0].isfinite().all()


@pytest.mark.parametrize("channels", [128, 192])
def test_the_backward_repeats_the_dropout_of_the_forward(device, channels):
    q, k, v, grad = inputs(device, torch.bfloat16, 2, 300, 128, channels=channels, value_channels=128)
    results = []
    for values in (torch.eye(128).to(v)[None, :, None].expand_as(v), v):
        torch.manual_seed(1)
        results.append(in_fp8(q, k, values, grad, dropout=0.25, attn_mask_type="no_mask"))
    kept = (results[0][0] != 0).cpu().transpose(1, 2).float()
    alike = torch.fft.irfftn(torch.fft.rfftn(kept - 0.75).abs().square()).flatten()
    assert abs(kept.mean() - 0.75) < 0.005 and alike[1:].max() < 0.03 * alike[0]
    assert_fp8s_error(results[1], dense(q, k, v, grad, window_mask(300, 128), kept=kept / 0.75)[:4])


def test_the_variables_choose_what_runs_in_fp8(device, monkeypatch):
    tensors = inputs(device, torch.bfloat16, 1, 300, 300, channels=64)
    want = dense(*tensors, window_mask(300, 300, -1, 0))

    def errors(recipe=RECIPE, bf16_backward=False, **variables):
        with monkeypatch.context() as changed:
            for name, value in variables.items():
                changed.setenv(name, value)
            got = in_fp8(*tensors, recipe=recipe, bf16_backward=bf16_backward)
        return error(got[0], want[0]) > 0.02, error(got[3], want[3]) > 0.04

    assert errors() == (True, True) and errors(NVTE_DPA_FP8_RECIPE="F16") == (False, False) == errors(DelayedScaling())
    assert errors(NVTE_FP8_DPA_BWD="0") == (True, False) == errors(bf16_backward=True)
    assert errors(DelayedScaling(), NVTE_DPA_FP8_RECIPE="DelayedScaling", NVTE_DPA_FP8_RECIPE_DPA="1") == (True, True)


@pytest.mark.parametrize(("channels", "reason"), [((16, 264), "more than 256"), ((264, 264), "more than 256")])
def test_what_fp8_does_not_cover_runs_wide_and_says_so_once(device, caplog, channels, reason):
    settings.notice.cache_clear()
    tensors = inputs(device, torch.bfloat16, 1, 30, 30, 4, 2, *channels)
    with caplog.at_level(logging.WARNING, "distfp8"):
        got = [in_fp8(*tensors)[0] for _ in range(2)]
    assert caplog.text.count(reason) == 1 and same_bits(got[0], in_fp8(*tensors, recipe=Float8CurrentScaling())[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "channels", "arguments", "reason"),
    [
        (8192, 128, {}, None),
        (8192, 128, {"window_size": (4096, 0)}, None),
        (8192, 128, {"window_size": (512, 0)}, "see under"),
        (8192, 128, {"dropout": 0.1}, "with dropout"),
        (8192, 256, {}, None),
        (8192, 64, {}, "at most 64"),
        (1024, 128, {}, "see under"),
        (4096, 128, {}, "of this size"),
    ],
)
def test_a_gpu_takes_fp8_where_it_pays(monkeypatch, caplog, tokens, channels, arguments, reason):
    monkeypatch.delenv("DISTFP8_FORCE_FP8_ATTN")
    settings.notice.cache_clear()
    tensors, outputs = inputs("cuda", torch.bfloat16, 1, tokens, tokens, 16, 4, channels), []
    for recipe in (RECIPE, Float8CurrentScaling()):
        torch.manual_seed(0)
        with caplog.at_level(logging.WARNING, "distfp8"):
            outputs.append(in_fp8(*tensors, recipe=recipe, **arguments)[0])
    assert same_bits(*outputs) == (reason is not None)
    assert reason in caplog.text if reason else "faster in 16 bits" not in caplog.text
    monkeypatch.setenv("NVTE_FUSED_ATTN_BACKEND", "2")
    torch.manual_seed(0)
    assert not same_bits(in_fp8(*tensors, **arguments)[0], outputs[1])


@pytest.mark.slow
def test_it_works_under_compile_recompute_and_opcheck(device):
    torch.compiler.reset()
    layer = te.DotProductAttention(4, 16, num_gqa_groups=2)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (20, 33):
        tensors = inputs(device, torch.bfloat16, 2, tokens, tokens)
        with te.autocast(recipe=RECIPE):
            want, got = (through(function, *tensors, "sbhd") for function in (layer, compiled))
        assert all(map(same_bits, got, want))
    stored = [tensor.transpose(0, 1).contiguous() for tensor in tensors]
    for reentrant in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in stored[:3]]
        with te.autocast(recipe=RECIPE):
            out = checkpoint(layer, *leaves, use_reentrant=reentrant)
        out.backward(stored[3].flatten(2))
        assert all(same_bits(leaf.grad.transpose(0, 1), exact) for leaf, exact in zip(leaves, want[1:]))
    call, _ = layer._describe(*stored[:3], None, {})
    for quantizes_output in (False, True):
        opcheck_attention(stored[3], call, precision=Attention.FP8, quantizes_output=quantizes_output)


def test_the_output_can_be_saved_as_bytes(device, monkeypatch):
    q, k, v, grad = inputs(device, torch.bfloat16, 2, 200, 200, channels=40)
    monkeypatch.setenv("NVTE_DPA_FP8CS_O_in_F16", "0")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        got = in_fp8(q, k, v, grad, qkv_format="sbhd")
    assert saved.count(torch.int8) == 4 and torch.bfloat16 not in saved
    assert_fp8s_error(got, dense(q, k, v, grad, window_mask(200, 200, -1, 0))[:4])


def test_an_offset_in_v_costs_nothing(device):
    q, k, v, grad = inputs(device, torch.float32, 1, 200, 200, channels=64)
    offset = 30 * v[:, :1]
    out, *gradients = in_fp8(q, k, v + offset, grad)
    got = [out - offset.repeat_interleave(2, 2), *gradients]
    assert_fp8s_error(got, dense(q, k, v, grad, window_mask(200, 200, -1, 0))[:4])


@pytest.mark.parametrize("softmax_type", ["off-by-one", "learnable"])
def test_sinks_run_in_fp8_and_see_the_offsets_in_k_and_v(device, softmax_type):
    q, k, v, grad = inputs(device, torch.bfloat16, 2, 200, 200, channels=64)
    k[..., 9] += 3
    v[..., 9] += 3
    layer = te.DotProductAttention(4, 64, num_gqa_groups=2, softmax_type=softmax_type).to(device)
    sinks, results = list(layer.parameters()), []
    for each in sinks:
        each.data.copy_(torch.tensor([-1.0, 1, 3, 5]))
    for recipe in (RECIPE, Float8CurrentScaling()):
        leaves = [t.clone().requires_grad_() for t in (q, k, v)]
        with te.autocast(recipe=recipe):
            out = layer(*leaves, qkv_format="bshd")
        results.append([out, *torch.autograd.grad(out, leaves + sinks, grad.flatten(2))])
    found = [error(*pair) for pair in zip(*results)]
    assert all(0.002 < each < limit for each, limit in zip(found, (*LIMITS, 0.05))), found


@pytest.mark.gpu
def test_the_quantizers_match_their_references():
    rng = random.Random(2)
    for number in range(20):
        (q, k, v, grad), arguments = random_call(rng, "cpu", 600)
        q, k, v, grad = (t.nan_to_num() + rng.choice([0, 3]) for t in (q, k, v, grad))
        bounds = [arguments[name].int() if name in arguments else None for name in ("cu_seqlens_q", "cu_seqlens_kv")]
        real = [rng.choice([None, torch.rand(t.shape[1]) < 0.7]) for t in (q, k)]
        softmax, results = Softmax(0.1, rng.choice([0, 0.1])), []
        for device in ("cpu", "cuda"):
            given = [t if t is None else t.to(device) for t in (q, k, v, grad, *bounds, *real)]
            sides = list(map(Tokens, given[4:6], given[6:]))
            *operands, table = quantize_inputs(*given[:3], sides, lambda _: None, softmax)
            grad8, table = quantize_gradient(given[3], operands[2], table, sides[0], lambda _: None, softmax)
            results.append([t.cpu() for t in (table, *operands, grad8)])
        want, got = (HeadScales.of(side[0]) for side in results)
        for name, ours, exact in zip(HeadScales._fields, got, want):
            assert torch.allclose(ours, exact, 1e-5, 1e-5 if "centre" in name else 1e-30), (number, name)
        assert all((a != b).sum() <= 2 + a.numel() / 200 for a, b in zip(results[0][1:], results[1][1:])), number
