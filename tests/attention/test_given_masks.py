"""Masks, lengths and other arguments count, although the mask type does not ask for them."""

import itertools
import random

import pytest
import torch

import distfp8 as te
from distfp8.attention import visible as reading
from distfp8.huggingface import attention as hf_attention
from distfp8.recipe import Float8CurrentScaling
from tests.attention.test_attention import build, offsets, visible
from tests.helpers import error, opcheck, same_bits
from tests.kernels.attention_reference import assert_matches, dense, inputs, through, window_mask

PLAIN_TYPES = ["no_mask", "causal", "causal_bottom_right"]
QUIET = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def future(tokens, device="cpu"):
    return ~window_mask(tokens, tokens, -1, 0)[None, None].to(device)


def same_document(lengths):
    return torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths))


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("mask_type", PLAIN_TYPES)
def test_a_matrix_hides_keys_besides_those_of_the_type(device, mask_type, qkv_format):
    rng, batch = random.Random(0), 1 if qkv_format == "thd" else 2
    for (queries, keys), window in itertools.product([(20, 20), (9, 14)], [(-1, -1), (5, 2)]):
        hidden = torch.rand(*rng.choice([(batch, 4), (batch, 1), (1, 1), ()]), queries, keys) < 0.4
        tensors, call = inputs(device, torch.float32, batch, queries, keys), {"attention_mask": hidden.to(device)}
        if qkv_format == "thd":
            call |= {"cu_seqlens_q": offsets([queries], device), "cu_seqlens_kv": offsets([keys], device)}
        got = through(build(attn_mask_type=mask_type, window_size=window), *tensors, qkv_format, **call)
        assert_matches(got, dense(*tensors, visible(mask_type, queries, keys, *window) & ~hidden), torch.float32)


@pytest.mark.parametrize("form", ["left", "right", "pair", "lengths", "keys' lengths", "left with lengths"])
@pytest.mark.parametrize("mask_type", PLAIN_TYPES)
def test_padding_is_hidden_from_real_tokens(device, mask_type, form):
    real = torch.arange(12) < torch.tensor([[12], [5], [1]])
    real = real.flip(1) if "left" in form else real
    mask, lengths = ~real[:, None, None].to(device), offsets([12, 5, 1], device)
    call = {} if form.endswith("' lengths") or form == "lengths" else {"attention_mask": mask}
    call |= {"pair": {"attention_mask": (mask, mask)}, "keys' lengths": {"cu_seqlens_kv": lengths}}.get(form, {})
    call |= {"cu_seqlens_q": lengths} if form in ("lengths", "left with lengths") else {}
    q, k, v, grad = inputs(device, torch.float32, 3, 12, 12)
    kept = real[..., None, None].to(device)
    want = dense(q, k, v, grad * kept, visible(mask_type, 12, 12) & real[:, None, None] & real[:, None, :, None])
    for qkv_format in ("sbhd", "bshd"):
        out, *gradients = through(build(attn_mask_type=mask_type), q, k, v, grad * kept, qkv_format, **call)
        assert_matches([out * kept, *gradients], want, torch.float32)


@pytest.mark.parametrize("mask_type", PLAIN_TYPES)
@pytest.mark.parametrize(("kind", "queries"), [("cross", 7), ("cross", 12), ("self", 1), ("self", 7)])
def test_a_mask_of_other_tokens_hides_those_keys_from_every_query(device, mask_type, kind, queries):
    hidden, tensors = torch.rand(2, 1, 1, 12) < 0.4, inputs(device, torch.float32, 2, queries, 12)
    got = through(build(attn_mask_type=mask_type, attention_type=kind), *tensors, attention_mask=hidden.to(device))
    assert_matches(got, dense(*tensors, visible(mask_type, queries, 12) & ~hidden), torch.float32)


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd"])
@pytest.mark.parametrize("mask_type", [*PLAIN_TYPES, "padding_causal"])
def test_lengths_keep_the_documents_of_one_row_apart(device, mask_type, qkv_format):
    tensors, bounds = inputs(device, torch.float32, 1, 12, 12), offsets([5, 0, 7], device)
    seen, layer = visible(mask_type, 12, 12) & same_document([5, 7]), build(attn_mask_type=mask_type)
    for call in (
        {"cu_seqlens_q": bounds},
        {"cu_seqlens_kv": bounds},
        {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds},
    ):
        if "padding" not in mask_type or "cu_seqlens_q" in call:
            assert_matches(through(layer, *tensors, qkv_format, **call), dense(*tensors, seen), torch.float32)
    hidden = (torch.rand(12, 12) < 0.3).fill_diagonal_(False)
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": (hidden * -1e4).to(device)}
    for call in ({"attention_mask": hidden.to(device)}, bias):
        got = through(layer, *tensors, qkv_format, cu_seqlens_q=bounds, **call)
        assert_matches(got, dense(*tensors, seen & ~hidden), torch.float32)


def test_keys_are_stored_as_the_queries_are_and_a_matrix_follows_them(device):
    tensors, lengths, hidden = (
        inputs(device, torch.float32, 1, 12, 12),
        offsets([3, 5], device),
        torch.rand(12, 12) < 0.3,
    )
    real = torch.tensor([1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0, 0], dtype=torch.bool)
    call = {"cu_seqlens_q": lengths, "cu_seqlens_kv": lengths, "cu_seqlens_q_padded": offsets([5, 7], device)}
    seen = window_mask(12, 12, -1, 0) & same_document([5, 7]) & real & real[:, None] & ~hidden
    got = through(build(), *tensors, "thd", attention_mask=hidden.to(device), **call)
    assert_matches(got, dense(*tensors, seen), torch.float32)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_that_repeats_the_type_changes_no_bit_and_another_counts(device, compiled, fp8):
    torch.compiler.reset()
    layer, tensors = build(), inputs(device, torch.bfloat16, 2, 32, 32)
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    hidden = ~same_document([20, 12])[None, None]
    with te.autocast(enabled=fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
        plain, repeated, masked = (
            through(layer, *tensors, attention_mask=mask) for mask in (None, future(32, device), hidden.to(device))
        )
    assert same_bits(plain[0], repeated[0])
    want = dense(*tensors, window_mask(32, 32, -1, 0) & ~hidden)
    assert all(error(got, exact) < (0.08 if fp8 else 0.015) for got, exact in zip(masked, want))


def test_a_longer_causal_mask_and_an_unpacked_batchs_masks_are_harmless(device):
    tensors, bounds = inputs(device, torch.float32, 1, 12, 12), offsets([5, 7], device)
    assert same_bits(through(build(), *tensors, attention_mask=future(40, device))[0], through(build(), *tensors)[0])
    want = through(build(), *tensors, "thd", cu_seqlens_q=bounds)[0]
    for mask in (future(7, device), (torch.arange(7) >= torch.tensor([[5], [7]]))[:, None, None].to(device)):
        assert same_bits(through(build(), *tensors, "thd", cu_seqlens_q=bounds, attention_mask=mask)[0], want)


def test_a_gpus_layer_reads_only_its_first_masks(monkeypatch):
    reads, read = [], reading._read
    monkeypatch.setattr(reading, "_read", lambda *args: reads.append(1) or read(*args))
    monkeypatch.setattr(reading, "_on_host", lambda _: False)

    def matters(layer, mask):
        return bool(reading.mask_matters(mask, [-1, 0, 0], layer._handle, "", []))

    layers, kept, other = [build(), build()], future(8), ~same_document([3, 5])[None, None]
    assert not any(matters(layer, kept[..., :8, :8]) for layer in layers * 5) and len(reads) == 1
    assert matters(layers[0], other) and not matters(layers[0], kept) and len(reads) == 2
    for mask in [future(8) for _ in range(9)]:
        assert not matters(layers[1], mask)
    assert len(reads) == 4
    assert matters(layers[1], kept.repeat(2, 1, 1, 1))  # each entry's own may change with the data
    with pytest.raises(RuntimeError, match="attn_mask_type='arbitrary'"):
        matters(layers[1], other.clone())
    assert matters(layers[0], kept.copy_(other)) and matters(layers[0], future(8)) and len(reads) == 5
    opcheck(reading.mask_matters, (other, [-1, 0, 0], None, "", []))


@pytest.mark.gpu
@pytest.mark.parametrize("fresh", [False, True])
def test_a_causal_mask_keeps_its_backend_without_waiting_and_can_be_captured(fresh):
    layer, kept = build(qkv_format="bshd"), future(64, "cuda")
    q, k, v, _ = inputs("cuda", torch.bfloat16, 2, 64, 64)

    def step():
        return layer(q, k, v, kept.clone() if fresh else kept)

    for _ in range(reading.READS):
        step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, backend = step(), layer.backend(q, k, v, kept.clone() if fresh else kept).name
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    graph.replay()
    assert backend == "16-bit kernel" and same_bits(out, layer(q, k, v)) and same_bits(captured, out)


@pytest.mark.parametrize("form", ["padding", "lengths", "documents"])
def test_padding_and_lengths_compile_to_one_graph(device, form):
    torch.compiler.reset()
    tensors, layer = inputs(device, torch.float32, 1 if form == "documents" else 2, 12, 12), build()
    call = {"cu_seqlens_q": offsets([4, 7], device)}
    call = {"attention_mask": (torch.rand(2, 1, 1, 12) < 0.3).to(device)} if form == "padding" else call
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_matches(through(compiled, *tensors, **call), through(layer, *tensors, **call), torch.float32)


def whole_layers(device, **options):
    yield te.MultiheadAttention(32, 2, attention_dropout=0.0, device=device, **options)
    yield te.TransformerLayer(32, 48, 2, **QUIET, device=device, **options)
    yield te.TransformerLayer(32, 48, 2, **QUIET, parallel_attention_mlp=True, device=device, **options)


@pytest.mark.parametrize("fp8", [False, True])
def test_whole_layers_give_each_sequence_what_it_gets_alone(device, fp8):
    dtype, limit = (torch.bfloat16, 0.1) if fp8 else (torch.float32, 1e-4)
    x, rope = torch.randn(12, 1, 32).to(device, dtype), te.RotaryPositionEmbedding(16).to(device)
    for layer in whole_layers(device, params_dtype=dtype, init_method=lambda w: w.normal_(0, 0.2)):
        with te.autocast(enabled=fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
            alone = torch.cat([layer(part, rotary_pos_emb=rope(7)) for part in x.split([5, 7])])
            packed = layer(x, rotary_pos_emb=rope(7), cu_seqlens_q=offsets([5, 7], device))
            by_keys = layer(x, rotary_pos_emb=rope(7), cu_seqlens_kv=offsets([5, 7], device))
            masked = layer(x, ~same_document([5, 7]).to(device), rotary_pos_emb=rope(12))
            padded = layer(x, (torch.arange(12, device=device) < 5).view(1, 1, 1, 12), rotary_pos_emb=rope(12))
        assert all(error(got, alone) < limit for got in (packed, by_keys, masked))
        assert error(padded[5:], alone[5:]) < limit


def test_a_decoder_does_not_see_the_encoders_padding(device):
    layer = te.TransformerLayer(32, 48, 2, **QUIET, layer_type="decoder", device=device)
    x, encoded = torch.randn(2, 9, 2, 32, device=device)
    want = torch.cat([layer(x[:, i : i + 1], encoder_output=encoded[:n, i : i + 1]) for i, n in enumerate((9, 4))], 1)
    mask = (torch.arange(9) >= torch.tensor([[9], [4]]))[:, None, None].to(device)
    for call in ({"enc_dec_attn_mask": mask}, {"cu_seqlens_kv": offsets([9, 4], device)}):
        assert error(layer(x, encoder_output=encoded, **call), want) < 1e-5


def test_a_calls_mask_type_and_format_reach_every_part(device):
    x, table = torch.randn(6, 3, 32, device=device), te.RotaryPositionEmbedding(16)(6)
    _, layer, _ = whole_layers(device)
    assert same_bits(layer(x, attn_mask_type="no_mask"), layer(x, self_attn_mask_type="no_mask"))
    turned = layer(x.transpose(0, 1), qkv_format="bshd", rotary_pos_emb=table)
    assert error(turned.transpose(0, 1), layer(x, rotary_pos_emb=table)) < 1e-6


def test_hugging_faces_offsets_keep_documents_apart_without_a_causal_mask(device):
    tensors, bounds = inputs(device, torch.float32, 1, 12, 12), offsets([5, 7], device)
    given = {"is_causal": False, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    out, _ = hf_attention.attend(torch.nn.Module(), *(t.transpose(1, 2) for t in tensors[:3]), None, **given)
    assert error(out, dense(*tensors, same_document([5, 7]))[0]) < 1e-5


def test_the_bottom_right_diagonal_moves_a_causal_mask(device):
    tensors = inputs(device, torch.float32, 2, 4, 9)
    got = through(build(bottom_right_diagonal=True), *tensors)
    assert_matches(got, dense(*tensors, window_mask(4, 9, -1, 0, 5)), torch.float32)


def test_rotation_restarts_with_each_document_and_interpolates_by_a_lone_factor(device):
    t, rope = torch.randn(12, 1, 2, 8, device=device), te.RotaryPositionEmbedding(8)
    want = torch.cat([te.apply_rotary_pos_emb(part, rope(7)) for part in t.split([5, 7])])
    assert error(te.apply_rotary_pos_emb(t, rope(7), cu_seqlens=offsets([5, 7], device)), want) < 1e-6
    assert same_bits(te.RotaryPositionEmbedding(8, seq_len_interpolation_factor=4)(9), rope(9) / 4)
    with pytest.raises(ValueError, match="Leave cu_seqlens out"):
        te.apply_rotary_pos_emb(t, rope(12), cu_seqlens=offsets([5, 7], device), layout=te.SequenceLayout(12))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"attention_mask": torch.zeros(2, 1, 9, 9)}, "is torch.float32.*True where a key is hidden"),
        ({"attention_mask": ~future(9)}, "True must mean hidden"),
        ({"attention_mask": torch.ones(2, 1, 1, 9, dtype=torch.bool)}, "True must mean padding"),
        ({"attention_mask": torch.eye(7, dtype=torch.bool)}, r"broadcasts to \[2, 4, 9, 9\]"),
        ({"attention_mask": torch.eye(9, dtype=torch.bool), "cu_seqlens_q": [9, 4]}, "cu_seqlens is given too"),
        ({"attention_mask": future(9), "cu_seqlens_q": [9, 4], "attn_mask_type": "arbitrary"}, "takes no cu_seqlens"),
        ({"cu_seqlens_q": [3, 6, 9]}, "describes 3 sequences, but the batch has 2"),
        ({"cu_seqlens_q": [4, 5]}, "or documents in each entry"),
        ({"cu_seqlens_q": [4, 14]}, "at most an entry's tokens"),
        ({"cu_seqlens_q": [4, 4], "cu_seqlens_q_padded": [6, 6]}, "where a batch's entries start"),
        ({"cu_seqlens_kv_padded": [9, 9]}, "needs the real lengths"),
    ],
)
def test_what_cannot_count_is_refused(call, message):
    call = {name: offsets(value, "cpu") if isinstance(value, list) else value for name, value in call.items()}
    with pytest.raises((ValueError, RuntimeError), match=message):
        through(build(), *inputs("cpu", torch.float32, 2, 9, 9), **call)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4), (4, 1, 4), (3, 4)])
def test_a_mask_whose_first_dimension_may_be_the_batch_raises_unless_it_repeats_the_type(device, shape):
    tensors = inputs(device, torch.float32, shape[0], 4, 4)
    with pytest.raises(ValueError, match=r"\[b, 1, 1, s\] for padding"):
        through(build(), *tensors, attention_mask=(torch.arange(4, device=device) == 1).expand(shape))
    assert same_bits(
        through(build(), *tensors, attention_mask=future(4, device)[0, 0])[0], through(build(), *tensors)[0]
    )
