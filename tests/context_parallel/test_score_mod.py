"""Biases, ALiBi, soft caps, sinks, the largest logit and decoders, on split sequences."""

import random

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
import userbuffers
from tests.attention.test_attention_score_mod import HEADS, assert_all_close, computed, drawn_layer
from tests.context_parallel.cases import MODES, group_for
from tests.context_parallel.test_layer import shards
from tests.helpers import error
from tests.kernels.attention_reference import TOLERANCE, inputs
from tests.transformer import test_transformer as transformer

OPTIONS = {"softmax_type": "learnable", "softcap": 2.0, "return_max_logit": True}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])


def whole_and_split(group, device, mode, **options):
    layers = [drawn_layer(random.Random(0), device, **OPTIONS | options) for _ in range(2)]
    layers[1].load_state_dict(layers[0].state_dict())
    layers[1].set_context_parallel_group(group_for(group, mode), cp_comm_type=mode)
    return layers


def compare(group, got, want, shard, case):
    """The offset's gradient is the last, and covers each rank's own tokens."""
    (got, largest), (want, peaks) = got, want
    ours = [*got[:4], userbuffers.all_reduce(got[-1], group), largest]
    assert_all_close(ours, [*shard(want[:4]), want[-1], peaks], got[0].dtype, case)


def alibi(group, device, mode, dtype):
    for name, queries, slopes in [("causal_bottom_right", 16, None), ("no_mask", 40, torch.rand(2, HEADS))]:
        whole, split = whole_and_split(group, device, mode, qkv_format="bshd", attn_mask_type=name)
        tensors, terms = inputs(device, dtype, 2, queries, 40, HEADS), ("alibi", None, slopes)
        want, got = computed(whole, tensors, *terms), computed(split, shards(tensors, group), *terms)
        compare(group, got, want, lambda each: shards(each, group), name)
    whole, split = whole_and_split(group, device, mode, qkv_format="thd", window_size=(11, 0))
    layout = te.SequenceLayout([23, 1, 14], group_for(group, mode), multiple_of=4)
    tensors, terms = (
        [t[0] for t in inputs(device, dtype, 1, 38, 38, HEADS)],
        ("alibi", None, torch.rand(3, HEADS)),
    )
    want = computed(whole, tensors, *terms, cu_seqlens_q=torch.tensor([0, 23, 24, 38]))
    got = computed(split, [layout.shard(t, fill=torch.nan) for t in tensors], *terms, layout=layout)
    compare(group, got, want, lambda each: map(layout.shard, each), "packed")


@pytest.mark.parametrize("mode", [*MODES, "a2a+p2p"])
@each_dtype
def test_alibi_a_cap_and_sinks_match_one_rank(ranks, mode, dtype):
    ranks.run(4, alibi, mode, dtype)


def biased(group, device, mode, dtype):
    def own_queries(bias):
        return shards([bias.transpose(1, 2)], group)[0].transpose(1, 2)

    for kind, name in [("post_scale_bias", "causal"), ("pre_scale_bias", "no_mask")]:
        whole, split = whole_and_split(group, device, mode, qkv_format="bshd", attn_mask_type=name)
        tensors = inputs(device, dtype, 2, 24, 24, HEADS)
        bias = torch.randn(1, HEADS, 24, 24, device=device, requires_grad=True)
        want = computed(whole, tensors, kind, bias, None)
        got = computed(split, shards(tensors, group), kind, own_queries(bias), None)
        compare(group, got, want, lambda each: shards(each, group), kind)
        assert error(got[0][4], own_queries(want[0][4])) < TOLERANCE[dtype]


@pytest.mark.parametrize("mode", ["p2p", "all_gather"])
@each_dtype
def test_a_bias_of_each_ranks_own_queries_matches_one_rank(ranks, mode, dtype):
    ranks.run(3, biased, mode, dtype)


def refusals(group, device):
    tensors, bias = inputs(device, torch.float32, 1, 4, 4, HEADS), torch.ones(4, 8, requires_grad=True)
    for mode, call in [("a2a", {}), ("p2p", {"layout": te.SequenceLayout(8, group)})]:
        layer = whole_and_split(group, device, mode, qkv_format="bshd")[1]
        with pytest.raises(NotImplementedError, match="core_attention_bias only for"):
            computed(layer, tensors, "post_scale_bias", bias, None, **call)
    with pytest.raises(ValueError, match="softcap=3"):
        computed(layer, tensors, "no_bias", None, None, softcap=3.0 + group.rank())


def test_what_is_not_covered_or_differs_between_ranks_raises(ranks):
    ranks.run(2, refusals)


def decoder(group, device, mode):
    options = transformer.LAYER | transformer.EVERYTHING | {"attn_input_format": "bshd", "device": device}
    layer, table = transformer.randomized(te.TransformerLayer(**options)), te.RotaryPositionEmbedding(16)(20)
    tensors = [torch.randn(2, tokens, 32, device=device) for tokens in (8, 20, 8)]
    want = transformer.decoder_results(layer, tensors, rotary_pos_emb=table)
    layer.set_context_parallel_group(group, cp_comm_type=mode)
    got = transformer.decoder_results(layer, shards(tensors, group), rotary_pos_emb=table)
    for name, parameter in layer.named_parameters():
        parameter.grad = got[name]
    te.sync_gradients(layer, DeviceMesh.from_group(group, device, mesh_dim_names=("cp",)))
    want = {name: t if "." in name else shards([t], group)[0] for name, t in want.items()}
    transformer.assert_same_results(got, want, mode)


@pytest.mark.parametrize("mode", ["p2p", "a2a"])
def test_a_decoder_matches_one_rank(ranks, mode):
    ranks.run(2, decoder, mode)
