import itertools
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from distfp8.attention.dot_product import DotProductAttention
from distfp8.functional.attention_call import AttentionCall, AttentionConfig, FixedTensors
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import assert_matches, dense, inputs, opcheck_attention, through, window_mask
from tests.launching import python

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
PADDING_MASKS = ["padding", "padding_causal", "padding_causal_bottom_right"]


def build(**arguments):
    return DotProductAttention(4, 16, num_gqa_groups=2, **arguments)


def visible(mask_type, queries, keys, left=-1, right=-1):
    top_left = mask_type.endswith("causal")
    return window_mask(queries, keys, left, 0 if "causal" in mask_type else right, 0 if top_left else keys - queries)


def offsets(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@each_dtype
@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd"])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal", "causal_bottom_right"])
def test_dense_masks_match_the_reference(device, dtype, qkv_format, mask_type):
    for (queries, keys), window in itertools.product([(70, 70), (9, 33), (33, 9), (1, 5), (0, 0)], [(-1, -1), (4, 2)]):
        tensors = inputs(device, dtype, 2, queries, keys)
        got = through(build(attn_mask_type=mask_type), *tensors, qkv_format, window_size=window)
        assert_matches(got, dense(*tensors, visible(mask_type, queries, keys, *window)), dtype, (queries, keys, window))


@each_dtype
def test_scale_diagonal_and_unequal_head_sizes(device, dtype):
    layer = DotProductAttention(
        3, (20, 7), attn_mask_type="no_mask", window_size=(3, 1), bottom_right_diagonal=False, softmax_scale=0.1
    )
    tensors = inputs(device, dtype, 2, 11, 17, 3, 3, 20, 7)
    assert_matches(through(layer, *tensors), dense(*tensors, window_mask(11, 17, 3, 1), scale=0.1), dtype)


@pytest.mark.parametrize("mask_type", ["causal", "padding"])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_inputs_give_zeros(device, mask_type, batch, queries, keys):
    masks = [torch.zeros(batch, 1, 1, tokens, dtype=torch.bool) for tokens in (queries, keys)]
    tensors = inputs(device, torch.bfloat16, batch, queries, keys)
    got = through(build(attn_mask_type=mask_type), *tensors, "sbhd", attention_mask=masks)
    assert not any(tensor.any() for tensor in got)


@pytest.mark.parametrize("shape", [(2, 4, 70, 75), (2, 1, 70, 75), (1, 1, 1, 75), (70, 75)])
def test_arbitrary_masks_hide_what_they_mark(device, shape):
    hidden = torch.rand(shape) < 0.5
    hidden[..., 64:, :] = True
    tensors = inputs(device, torch.float32, 2, 70, 75)
    got = through(build(attn_mask_type="arbitrary"), *tensors, "sbhd", attention_mask=hidden.to(device))
    assert_matches(got, dense(*tensors, ~hidden), torch.float32)


def poisoned(tensors, real_queries, real_keys):
    sides = (real_queries, real_keys, real_keys, real_queries)
    return [t.masked_fill(~real[..., None, None].to(t.device), torch.nan) for t, real in zip(tensors, sides)]


@each_dtype
@pytest.mark.parametrize("mask_type", PADDING_MASKS)
@pytest.mark.parametrize("form", ["mask", "left mask", "pair", "lengths"])
def test_padding_changes_nothing(device, dtype, mask_type, form):
    cross = form in ("pair", "lengths")
    q_lengths, k_lengths, keys = [12, 5, 0, 1], [3, 15, 4, 0] if cross else [12, 5, 0, 1], 15 if cross else 12
    real_q, real_k = (torch.arange(n) < torch.tensor(ns)[:, None] for n, ns in ((12, q_lengths), (keys, k_lengths)))
    if form == "left mask":
        real_q = real_k = real_q.flip(1)
    seen = torch.zeros(4, 1, 12, keys, dtype=torch.bool)
    for i, lengths in enumerate(zip(q_lengths, k_lengths)):
        seen[i, 0][real_q[i, :, None] & real_k[i]] = visible(mask_type, *lengths).flatten()
    masks = tuple(~real[:, None, None].to(device) for real in (real_q, real_k))
    arguments = {"attention_mask": masks if cross else masks[0]}
    if form == "lengths":
        arguments = {"cu_seqlens_q": offsets(q_lengths, device), "cu_seqlens_kv": offsets(k_lengths, device)}
    tensors = inputs(device, dtype, 4, 12, keys)
    layer = build(attn_mask_type=mask_type, attention_type="cross" if cross else "self")
    for qkv_format in ("sbhd", "bshd"):
        got = through(layer, *poisoned(tensors, real_q, real_k), qkv_format, **arguments)
        assert_matches(got, dense(*tensors, seen), dtype)


@each_dtype
@pytest.mark.parametrize("mask_type", PADDING_MASKS)
def test_random_packed_documents_match_the_reference(device, dtype, mask_type):
    draw = random.Random(1).choice
    for cross, gaps, bounded, window in itertools.product([0, 1], [0, 1], [0, 1], [(-1, -1), (6, 2)]):
        q_lengths = [40] + [draw([0, 1, 7, 70]) for _ in range(3)]
        k_lengths = [9] + [draw([0, 1, 7, 70]) for _ in range(3)] if cross else q_lengths
        arguments, starts = {"window_size": window}, []
        for side, lengths in (("q", q_lengths), ("kv", k_lengths)):
            starts.append(offsets([length + 3 * gaps for length in lengths], device))
            arguments[f"cu_seqlens_{side}"] = offsets(lengths, device)
            arguments[f"cu_seqlens_{side}_padded"] = starts[-1] if gaps else None
            arguments[f"max_seqlen_{side}"] = max(lengths) if bounded else None
        queries, keys = (int(start[-1]) + 2 for start in starts)
        seen = torch.zeros(queries, keys, dtype=torch.bool)
        real_q, real_k = torch.zeros(1, queries, dtype=torch.bool), torch.zeros(1, keys, dtype=torch.bool)
        for top, left, height, width in zip(starts[0].tolist(), starts[1].tolist(), q_lengths, k_lengths):
            seen[top : top + height, left : left + width] = visible(mask_type, height, width, *window)
            real_q[0, top : top + height] = real_k[0, left : left + width] = True
        tensors = inputs(device, dtype, 1, queries, keys)
        layer = build(attn_mask_type=mask_type, attention_type="cross" if cross else "self")
        got = through(layer, *poisoned(tensors, real_q, real_k), "thd", **arguments)
        assert_matches(got, dense(*tensors, seen), dtype, arguments)


@each_dtype
def test_dropout_follows_the_seed_and_is_off_in_evaluation(device, dtype):
    layer, tensors = build(attention_dropout=0.5), inputs(device, dtype, 2, 40, 40)
    torch.manual_seed(1)
    first, second = through(layer, *tensors), through(layer, *tensors)
    torch.manual_seed(1)
    assert same_bits(through(layer, *tensors)[0], first[0]) and error(second[0], first[0]) > 0.3
    assert same_bits(through(layer.eval(), *tensors)[0], through(build(), *tensors)[0])


@each_dtype
@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_repeats_dropout(device, dtype, reentrant):
    layer, results = build(attention_dropout=0.5, qkv_format="bshd"), []
    *tensors, grad = inputs(device, dtype, 2, 40, 40)
    for function in (layer, lambda *qkv: checkpoint(layer, *qkv, use_reentrant=reentrant)):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        torch.manual_seed(1)
        out = function(*leaves)
        out.backward(grad.flatten(2))
        results.append([out, *(leaf.grad for leaf in leaves)])
    assert_matches(results[1], results[0], dtype)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", ["dense", "dropout", "padding", "packed"])
def test_compiles_to_one_graph_for_any_length(device, case):
    torch.compiler.reset()
    layer = build(attention_dropout=0.5 * (case == "dropout"), window_size=(9, 0))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (20, 33):
        arguments = {"qkv_format": "sbhd"}
        if case == "padding":
            arguments |= {"attn_mask_type": "padding", "attention_mask": torch.rand(1, 1, 1, tokens).to(device) < 0.3}
        if case == "packed":
            bounds, padded = offsets([5, tokens - 8], device), offsets([7, tokens - 7], device)
            arguments = {"qkv_format": "thd", "cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
            arguments |= {"max_seqlen_q": tokens, "cu_seqlens_q_padded": padded, "cu_seqlens_kv_padded": padded}
        tensors, results = inputs(device, torch.bfloat16, 1, tokens, tokens), []
        for function in (compiled, layer):
            torch.manual_seed(1)
            results.append(through(function, *tensors, **arguments))
        assert_matches(*results, torch.bfloat16)


@pytest.mark.parametrize("mask_type", ["no_mask", "padding"])
def test_compiles_with_one_tensor_as_q_k_and_v(device, mask_type):
    torch.compiler.reset()
    layer = DotProductAttention(4, 16, attn_mask_type=mask_type, qkv_format="bshd")
    x, results = torch.randn(2, 9, 4, 16, device=device, requires_grad=True), []
    mask = torch.rand(2, 1, 1, 9, device=device) < 0.3 if mask_type == "padding" else None
    for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        out = function(x, x, x, attention_mask=mask)
        results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    torch.testing.assert_close(*results)


@each_dtype
@pytest.mark.parametrize("packed", [False, True])
def test_operations_pass_opcheck(monkeypatch, device, dtype, packed):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", str(int(not packed)))
    q, k, v, grad = inputs(device, dtype, 1 if packed else 6, 6, 6, value_channels=16 if packed else 12)
    sizes, fixed = (4, 2, 16, v.shape[3]), FixedTensors(offsets([2, 3], device) if packed else None)
    config = AttentionConfig("bshd" if packed else "sbhd", *sizes, 0.25, right=0, paired=True, dropout=0.25)
    opcheck_attention(grad, AttentionCall(config, fixed, q, k, v), torch.tensor(5))


def test_torch_autocast_lowers_the_inputs(device):
    q, k, v, _ = inputs(device, torch.float32, 9, 2, 2)
    with torch.autocast(device, torch.bfloat16):
        out = build()(q.requires_grad_(), k, v.bfloat16())
        out.sum().backward()
    assert same_bits(out, build()(q.bfloat16(), k.bfloat16(), v.bfloat16())) and q.grad.dtype == torch.float32


def test_the_layer_says_which_backend_it_takes(device):
    choice = build().backend(*inputs(device, torch.float32, 9, 2, 2)[:3], window_size=(2, 0))
    assert choice.name == "PyTorch" and list(choice.passed_over) == ["16-bit kernel", "cuDNN", "FlashAttention"]


@pytest.mark.gpu
@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
def test_llama_attention_never_waits_for_the_gpu(qkv_format):
    layer = DotProductAttention(32, 128, num_gqa_groups=8, qkv_format=qkv_format)
    leading = {"sbhd": (256, 2), "bshd": (2, 256), "thd": (512,)}[qkv_format]
    qkv = torch.randn(*leading, 48, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tensors = qkv.split([32, 8, 8], -2)
    arguments = {"cu_seqlens_q": offsets([200, 312], "cuda")} if qkv_format == "thd" else {}
    assert layer.backend(*tensors, **arguments).name == "16-bit kernel"
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = layer(*tensors, **arguments)
        out.backward(out.detach())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert qkv.grad.isfinite().all()


@pytest.mark.gpu
def test_dropout_outside_our_kernels_refuses_a_cuda_graph(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    q, k, v, _ = inputs("cuda", torch.bfloat16, 9, 2, 2)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="attention_dropout=0"):
        build(attention_dropout=0.5)(q * 2, k, v)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("end", "longest"), [(70, None), (64, 30)])
def test_wrong_lengths_on_a_gpu_fail_an_assertion_that_names_them(end, longest):
    code = f"""if True:
        import torch, distfp8
        q = torch.randn(64, 2, 64, device="cuda", dtype=torch.bfloat16)
        offsets = torch.tensor([0, 40, {end}], device="cuda", dtype=torch.int32)
        mask = distfp8.functional.Mask(cu_seqlens_q=offsets, max_seqlen_kv={longest})
        distfp8.functional.attention(q, q, q, mask=mask, qkv_format="thd").sum().item()
    """
    status, output = python("-c", code, device="cuda")
    assert status != 0 and "cu_seqlens must start at 0" in output, output


@pytest.mark.parametrize(
    ("init", "call", "kind", "message"),
    [
        ({"attention_dropout": 1.0}, {}, ValueError, "attention_dropout=1.0"),
        ({"attn_mask_type": "casual"}, {}, ValueError, "attn_mask_type='casual'"),
        ({"window_size": (3, -2)}, {}, ValueError, r"window_size=\(3, -2\)"),
        ({"tp_size": 4}, {}, ValueError, "num_gqa_groups=2 does not divide among 4"),
        ({"tp_size": 2}, {}, ValueError, r"query_layer has shape .* \[s, b, 2, 16\]"),
        ({}, {"inference_params": object()}, NotImplementedError, "inference_params"),
        ({}, {"window": (1, 0)}, TypeError, "window"),
        ({}, {"attn_mask_type": "padding"}, ValueError, "attention_mask is None"),
        ({"attn_mask_type": "arbitrary"}, {"attention_mask": torch.ones(9, 9)}, ValueError, "is torch.float32"),
        ({}, {"key_layer": torch.ones(9, 2, 2, 16).half()}, ValueError, "key_layer is torch.float16"),
        ({}, {"value_layer": torch.ones(8, 2, 2, 16)}, ValueError, "as many keys as values"),
    ],
)
def test_bad_arguments_are_named(init, call, kind, message):
    tensors = dict(zip(("query_layer", "key_layer", "value_layer"), inputs("cpu", torch.float32, 9, 2, 2)))
    with pytest.raises(kind, match=message):
        build(**init)(**tensors | call)


@pytest.mark.parametrize(
    ("lengths", "longest", "message"),
    [(None, None, "cu_seqlens_q is None"), ([5, 9], None, "within 9 tokens"), ([2, 7], 5, "max_seqlen_q=5")],
)
def test_bad_lengths_are_named(lengths, longest, message):
    bounds, tensors = lengths and offsets(lengths, "cpu"), inputs("cpu", torch.float32, 1, 9, 9)
    with pytest.raises(ValueError, match=message):
        through(build(), *tensors, "thd", cu_seqlens_q=bounds, max_seqlen_q=longest)
