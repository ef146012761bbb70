"""Transformer Engine's ways of describing split input, stock wrappers, whole layers, and refusals."""

import os
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.context_parallel import generate_positional_ids_for_cp, get_batch_on_this_cp_rank, pad_thd_sequences_for_cp
from tests.context_parallel.cases import MODES, assert_close, build, documents_mask, group_for, mask_arguments
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import (
    TOLERANCE,
    assert_matches,
    dense,
    inputs,
    opcheck_attention,
    through,
    window_mask,
)
from tests.quantization.model import mesh_of
from tests.tensor_parallel.compare import RECIPES, run, seeded

each_mode = pytest.mark.parametrize("mode", [*MODES, "a2a+p2p"])


def shards(tensors, group):
    rank, size = group.rank(), group.size()
    return [torch.cat([t.tensor_split(2 * size, 1)[chunk] for chunk in (rank, -1 - rank)], 1) for t in tensors]


def two_chunks(group, device, mode):
    layer, dtype = build(group_for(group, mode), mode), torch.bfloat16
    for queries, keys, name, window, offset in [
        (80, 80, "causal", (-1, 0), 0),
        (80, 80, "no_mask", (13, 2), 0),
        (0, 0, "causal", (-1, 0), 0),
        (16, 48, "no_mask", (-1, -1), 0),
        (16, 48, "causal_bottom_right", (-1, 0), 32),
        (48, 16, "causal", (9, 0), 0),
    ]:
        tensors = inputs(device, dtype, 2, queries, keys)
        got = through(layer, *shards(tensors, group), "sbhd", attn_mask_type=name, window_size=window)
        want = dense(*tensors, window_mask(queries, keys, *window, offset))[:4]
        assert_close(got, shards(want, group), want, dtype, (queries, keys, name))


def padded_batch(group, device, mode):
    lengths, tensors = torch.tensor([40, 0, 11]), inputs(device, torch.bfloat16, 3, 40, 40)
    real = torch.arange(40) < lengths[:, None]
    want = dense(*tensors, window_mask(40, 40, -1, 0) & real[:, None, None] & real[:, None, :, None])[:4]
    poisoned = shards([t.masked_fill(~real[..., None, None].to(device), torch.nan) for t in tensors], group)
    layer = build(group_for(group, mode), mode, attn_mask_type="padding_causal")
    for qkv_format in ("sbhd", "bshd"):
        got = through(layer, *poisoned, qkv_format, cu_seqlens_q=torch.tensor([0, 40, 40, 51], device=device))
        assert_close(got, shards(want, group), want, torch.bfloat16, qkv_format)


def packed_by_the_helpers(group, device, mode):
    rng, group = random.Random(0), group_for(group, mode)
    for window in [(-1, 0), (6, 0), (-1, -1)]:
        lengths = [rng.choice([1, 16, rng.randrange(60)]) for _ in range(6)]
        cu_seqlens, ids = torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32), torch.arange(sum(lengths))
        padded_ids, labels, padded = pad_thd_sequences_for_cp(ids[None], ids, cu_seqlens, 8, -1)
        places = generate_positional_ids_for_cp(cu_seqlens, 8)
        mine, labels, places = get_batch_on_this_cp_rank(padded, padded_ids, labels[None], places, group)
        assert torch.equal(labels[0], mine.where(mine >= 0, -100))
        assert torch.equal(places.cpu()[mine >= 0], torch.cat([torch.arange(n) for n in lengths])[mine[mine >= 0]])

        def local(tensor, fill, mine=mine):
            return torch.cat([tensor, torch.full_like(tensor[:, :1], fill)], 1)[:, mine]

        tensors = inputs(device, torch.bfloat16, 1, len(ids), len(ids))
        offsets = {
            f"cu_seqlens_{side}{kind}": t for side in ("q", "kv") for kind, t in [("", cu_seqlens), ("_padded", padded)]
        }
        got = through(
            build(group, mode, **mask_arguments(*window)), *(local(t, torch.nan) for t in tensors), "thd", **offsets
        )
        want = dense(*tensors, documents_mask(lengths, *window))[:4]
        assert_close(got, [local(t, 0) for t in want], want, torch.bfloat16, (lengths, window))


@each_mode
@pytest.mark.parametrize("described", [two_chunks, padded_batch, packed_by_the_helpers])
def test_transformer_engines_descriptions_match_one_rank(ranks, described, mode):
    ranks.run(4, described, mode)


def repeats(group, device, mode):
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    layer, tensors = build(group, mode), shards(inputs(device, torch.bfloat16, 1, 900, 900), group)
    assert all(map(same_bits, through(layer, *tensors), through(layer, *tensors)))


@pytest.mark.parametrize("mode", MODES)
def test_deterministic_mode_repeats_bit_for_bit(ranks, mode):
    ranks.run(3, repeats, mode)


def tensor_parallel_dropout(group, device):
    layer = te.DotProductAttention(8, 16, num_gqa_groups=4, tp_group=group, attention_dropout=0.5)
    return through(layer, *inputs(device, torch.bfloat16, 1, 40, 40))[0].float().cpu().numpy()


def test_dropout_differs_between_tensor_parallel_ranks(ranks):
    assert error(*map(torch.from_numpy, ranks.run(2, tensor_parallel_dropout))) > 0.3


def under_stock_wrappers(group, device, mode):
    layer = build(group, mode, qkv_format="bshd")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for number, lengths in enumerate([[17, 8], [3, 9, 30], [20, 2, 2, 7]]):
        layout = te.SequenceLayout(lengths, group)
        tensors = [layout.shard(t, 1) for t in inputs(device, torch.float32, 3, sum(lengths), sum(lengths))]
        want = through(layer, *tensors, layout=layout)
        with torch.compiler.set_stance("fail_on_recompile" if number == 2 else "default"):
            assert_matches(through(compiled, *tensors, layout=layout), want, torch.float32)
    for reentrant in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
        checkpoint(lambda *qkv: layer(*qkv, layout=layout), *leaves, use_reentrant=reentrant).backward(
            tensors[3].flatten(2)
        )
        assert all(error(leaf.grad, exact) < TOLERANCE[torch.float32] for leaf, exact in zip(leaves, want[1:]))
    opcheck_attention(tensors[3], layer._describe(*tensors[:3], None, {"layout": layout})[0])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["p2p", "a2a"])
def test_it_works_under_compile_recompute_and_opcheck(ranks, mode):
    ranks.run(2, under_stock_wrappers, mode)


def replayed(group, device, mode):
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    layer, layout, graph = build(group, mode), te.SequenceLayout([30, 9, 41, 7, 12, 5], group), torch.cuda.CUDAGraph()
    tensors = [layout.shard(t, 1) for t in inputs(device, torch.bfloat16, 1, 104, 104)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        through(layer, *tensors, layout=layout)
    with torch.cuda.graph(graph, stream=stream):
        captured = through(layer, *tensors, layout=layout)
    for _ in range(2):
        tensors[1].normal_()
        graph.replay()
        assert all(map(same_bits, captured, through(layer, *tensors, layout=layout)))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["p2p", "a2a"])
def test_a_captured_call_replays(pools, mode):
    pools["cuda"].run(2, replayed, mode)


def whole_layer(group, device, mode):
    mesh, lengths = None if mode == "a2a+p2p" else mesh_of(2, 2), [23, 1, 9]
    tp, cp = (None, group_for(group, mode)) if mesh is None else (mesh.get_group("tp"), mesh.get_group("cp"))
    size, rank = (1, 0) if tp is None else (2, tp.rank())
    options = {
        "hidden_size": 48,
        "ffn_hidden_size": 64,
        "num_attention_heads": 6,
        "num_gqa_groups": 2,
        "device": device,
    }
    options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "thd"}
    serial = seeded(te.TransformerLayer, **options)
    layer = seeded(te.TransformerLayer, **options, tp_group=tp, set_parallel_mode=True, sequence_parallel=True)
    layer.set_context_parallel_group(cp, cp_comm_type=mode)
    layout, table = te.SequenceLayout(lengths, cp, multiple_of=size), te.RotaryPositionEmbedding(8)(23)
    x, dy = torch.randn(2, 33, 48, device=device)
    want = run(
        serial,
        x,
        dy,
        rotary_pos_emb=table,
        cu_seqlens_q=torch.tensor([0, 23, 24, 33]),
        cu_seqlens_kv=torch.tensor([0, 23, 24, 33]),
    )
    mine = [layout.shard(t).chunk(size)[rank] for t in (x, dy, want["output"], want["input"])]
    got, real = run(layer, *mine[:2], rotary_pos_emb=table, layout=layout), mine[0].any(1)
    assert error(got["output"][real], mine[2][real]) < 1e-4 > error(got["input"], mine[3])
    with te.autocast(recipe=RECIPES["delayed"]):
        layer(mine[0] * (1 + group.rank()), rotary_pos_emb=table, layout=layout)
    return layer.state_dict()["self_attention.proj.fp8_scale"].tolist()


@each_mode
def test_a_whole_layer_matches_under_sequence_parallelism_and_shares_its_scales(ranks, mode):
    scales = ranks.run(4, whole_layer, mode)
    assert scales == scales[:1] * 4 and scales[0][0] != 1


def refusals(group, device, mode):
    cp = group_for(group, mode)

    def refused(message, tokens=8, kind=ValueError, **arguments):
        with pytest.raises(kind, match=message):
            through(build(cp, mode), *inputs(device, torch.float32, 1, tokens, tokens), **arguments)

    odd = group.rank() == 3
    refused("Ranks disagree", 8 + 2 * odd)
    refused("Ranks disagree", layout=te.SequenceLayout([16 + odd * 8, 16 - odd * 8], cp))
    refused("9 tokens, but this rank's part" if odd else "Ranks disagree", 8 + odd, layout=te.SequenceLayout(32, cp))
    refused("28 tokens.*multiples of 8, or use a SequenceLayout", 7)
    refused("rank 0 of 1, but this call", layout=te.SequenceLayout(8))
    refused("Leave cu_seqlens_q", layout=te.SequenceLayout(32, cp), cu_seqlens_q=torch.tensor([0, 32]))
    padding = {"attn_mask_type": "padding", "attention_mask": torch.ones(1, 1, 1, 8, dtype=torch.bool)}
    refused("padding mask", layout=te.SequenceLayout(32, cp), **padding)
    refused("do not fit", qkv_format="thd", cu_seqlens_q=torch.tensor([0, 40]))
    refused("lengths in cu_seqlens_q", attn_mask_type="padding")
    refused("arbitrary", kind=NotImplementedError, attn_mask_type="arbitrary")
    for wrong, name, message in [
        (group, "ring", "not one of"),
        (group, "a2a+p2p", "takes"),
        ([group] * 2, "a2a+p2p", "share only"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(wrong, name)
    torch.manual_seed(0)  # the unequal lengths drew unequal amounts
    padded_batch(group, device, mode)


@pytest.mark.parametrize("mode", ["p2p", "a2a+p2p"])
def test_bad_input_raises_on_every_rank_and_leaves_the_group_usable(ranks, mode):
    ranks.run(4, refusals, mode)
