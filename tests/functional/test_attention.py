"""`distfp8.functional.attention` against plain PyTorch."""

import math

import pytest
import torch

import distfp8 as te
from distfp8.functional import Mask, ScoreMod, attention
from distfp8.recipe import Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import inputs, window_mask
from userbuffers import plan


def rotated(x, table, positions):
    angles, (a, b) = table[positions, 0], x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()


def plain(q, k, v, visible, score_mod=None, scale=None):
    """On [batch, tokens, heads, head_dim]. Also each head's largest logit."""
    bias, softcap, sinks, slopes, pre_scale, _ = score_mod or ScoreMod()
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) + (bias if pre_scale else 0)
    logits = logits * (scale or q.shape[3] ** -0.5)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    logits = logits + (0 if bias is None or pre_scale else bias)
    if slopes is not None:
        logits = logits - slopes[:, None, None] * (
            torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        ).abs().to(q)
    logits = logits.masked_fill(~visible.to(q.device), -math.inf)
    extra = (logits.new_full((q.shape[2],), -1e30) if sinks is None else sinks)[:, None, None]
    weights = torch.cat([logits, extra.expand(*logits.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), logits.amax((0, 2, 3))


def leaves(device, queries=12, keys=12, batch=2, **sizes):
    *qkv, _ = inputs(device, torch.float32, batch, queries, keys, **sizes)
    return [x.requires_grad_() for x in qkv]


def assert_same_gradients(got, want, tensors):
    grad = torch.randn_like(want)
    found = list(map(error, *([out, *torch.autograd.grad(out, tensors, grad)] for out in (got, want))))
    assert max(found) < 1e-4, found


@pytest.mark.parametrize("qkv_format", ["bshd", "sbhd"])
@pytest.mark.parametrize(
    ("mask", "band"),
    [
        (None, ()),
        (Mask(causal=True), (-1, 0)),
        (Mask(causal=True, window=(3, 3), bottom_right=True), (3, 0, 5)),
        (Mask(window=(2, 1)), (2, 1)),
    ],
)
def test_masks_match_plain_pytorch(device, qkv_format, mask, band):
    qkv = leaves(device, 9, 14, value_channels=24)
    store = (lambda x: x) if qkv_format == "bshd" else (lambda x: x.transpose(0, 1))
    got = store(attention(*map(store, qkv), mask=mask, qkv_format=qkv_format, scale=0.3))
    assert_same_gradients(got, plain(*qkv, window_mask(9, 14, *band), scale=0.3)[0], qkv)


def test_a_matrix_hides_keys_beside_the_window(device):
    qkv, matrix = leaves(device), torch.rand(2, 1, 12, 12) < 0.4
    got = attention(*qkv, mask=Mask(causal=True, matrix=matrix))
    assert_same_gradients(got, plain(*qkv, window_mask(12, 12, -1, 0) & ~matrix)[0], qkv)


@pytest.mark.parametrize("pre_scale", [False, True])
def test_a_score_mod_matches_plain_pytorch(device, pre_scale):
    qkv, learned = (
        leaves(device),
        [torch.randn(*shape, device=device).requires_grad_() for shape in ((4, 12, 12), (4,))],
    )
    score_mod = ScoreMod(learned[0], 2.0, learned[1], torch.rand(4, device=device), pre_scale, return_max_logit=True)
    got, want = (
        attention(*qkv, mask=Mask(True), score_mod=score_mod),
        plain(*qkv, window_mask(12, 12, -1, 0), score_mod),
    )
    assert error(got[1], want[1]) < 1e-5
    assert_same_gradients(got[0], want[0], qkv + learned)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("keys", [12, 17])
def test_rope_rotates_q_and_k(device, keys, learned):
    (q, k, v), table = leaves(device, keys=keys), torch.randn(20, 1, 1, 16, device=device).requires_grad_(learned)
    want = plain(rotated(q, table, range(12)), rotated(k, table, range(keys)), v, window_mask(12, keys))[0]
    assert_same_gradients(attention(q, k, v, rope=table), want, [q, k, v] + [table] * learned)


def documents(q, k, v, table, lengths):
    document, positions = torch.repeat_interleave(torch.tensor(lengths)), torch.cat(list(map(torch.arange, lengths)))
    visible = window_mask(len(document), len(document), -1, 0) & (document[:, None] == document)
    return plain(rotated(q, table, positions), rotated(k, table, positions), v, visible)[0]


def test_packed_sequences_restart_their_positions(device):
    qkv, table = leaves(device, batch=1), torch.randn(8, 1, 1, 16, device=device)
    mask = Mask(causal=True, cu_seqlens_q=torch.tensor([0, 5, 5, 12]), max_seqlen_q=7)
    got = attention(*(x[0] for x in qkv), mask=mask, rope=table, qkv_format="thd")
    assert_same_gradients(got[None], documents(*qkv, table, [5, 0, 7]), qkv)


def split_among_ranks(group, device, mode):
    torch.manual_seed(0)
    qkv, table, layout = leaves(device, 21, 21), torch.randn(30, 1, 1, 16).to(device), te.SequenceLayout([8, 13], group)
    parts = [layout.shard(x.detach(), 1).requires_grad_() for x in qkv]
    got = attention(*parts, mask=Mask(causal=True), rope=table, layout=layout, cp_comm_type=mode)
    want = documents(*qkv, table, [8, 13])
    wholes = [want, *torch.autograd.grad(want.square().sum(), qkv)]
    ours = [got, *torch.autograd.grad(got.square().sum(), parts)]
    assert all(error(part, layout.shard(whole.detach(), 1)) < 1e-4 for part, whole in zip(ours, wholes))


@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a"])
def test_a_layout_splits_it_among_ranks(ranks, mode):
    ranks.run(2, split_among_ranks, mode)


def test_it_follows_the_autocast_as_the_layer_does(device):
    qkv = [x.bfloat16() for x in leaves(device, 40, 40)]
    with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=True)):
        got = attention(*qkv, mask=Mask(causal=True))
        want = te.DotProductAttention(4, 16, num_gqa_groups=2, qkv_format="bshd")(*qkv)
    assert same_bits(got.flatten(2), want) and 0.01 < error(got, attention(*qkv, mask=Mask(causal=True))) < 0.06


def test_dropout_follows_the_seed(device):
    qkv, outs = leaves(device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(attention(*qkv, dropout=0.5))
    assert same_bits(outs[0], outs[1]) and not same_bits(outs[0], outs[2])


@pytest.mark.slow
def test_one_graph_serves_every_length():
    def function(q, k, v, table, sinks):
        return attention(q, k, v, mask=Mask(True, (5, 0)), score_mod=ScoreMod(softcap=3.0, sinks=sinks), rope=table)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for tokens in (9, 12, 21):
        qkv, sinks, table = leaves("cpu", tokens, tokens), torch.randn(4).requires_grad_(), torch.randn(30, 1, 1, 16)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 21 else "default"):
            assert_same_gradients(compiled(*qkv, table, sinks), function(*qkv, table, sinks), [*qkv, sinks])


OFFSETS, PACKED = torch.tensor([0, 4, 6]), dict.fromkeys("qkv", torch.ones(6, 4, 16)) | {"qkv_format": "thd"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q": None}, "q is None"),
        ({"q": torch.ones(6, 4, 16)}, r"q has shape \[6, 4, 16\]"),
        ({"k": torch.ones(2, 6, 4, 8)}, r"k has shape .* expects \[b, s, 4, 16\]"),
        ({"v": torch.ones(2, 5, 4, 16)}, "as many keys as values"),
        ({"v": torch.ones(2, 6, 4, 16).half()}, "v is torch.float16"),
        (dict.fromkeys("kv", torch.ones(2, 6, 3, 16)), "3 heads must divide q's 4"),
        ({"qkv_format": "bhsd"}, "qkv_format='bhsd'"),
        ({"dropout": 1}, "dropout=1"),
        ({"mask": torch.ones(6, 6).bool()}, "Pass a distfp8.functional.Mask"),
        ({"mask": Mask(window=(-2, 0))}, "mask.window"),
        ({"mask": Mask(matrix=torch.ones(6, 6))}, "mask.matrix is torch.float32"),
        ({"mask": Mask(cu_seqlens_q=OFFSETS)}, "are for qkv_format='thd'"),
        (PACKED, "mask.cu_seqlens_q is None"),
        (PACKED | {"mask": Mask(cu_seqlens_q=OFFSETS, max_seqlen_q=-1)}, "max_seqlen_q=-1"),
        (PACKED | {"mask": Mask(cu_seqlens_q=OFFSETS), "score_mod": ScoreMod(torch.ones(4, 4))}, "needs max_seqlen_q"),
        ({"score_mod": lambda score: score}, "Pass a distfp8.functional.ScoreMod"),
        ({"score_mod": ScoreMod(torch.ones(6, 5))}, r"broadcasts to \[2, 4, 6, 6\]"),
        ({"score_mod": ScoreMod(softcap=-1)}, "softcap=-1"),
        ({"score_mod": ScoreMod(sinks=torch.ones(3))}, r"score_mod.sinks .* Pass \[4\]"),
        ({"score_mod": ScoreMod(alibi_slopes=torch.ones(3))}, "alibi_slopes"),
        ({"rope": torch.ones(6, 16)}, "rotary angles, has shape"),
        ({"rope": torch.ones(5, 1, 1, 16)}, "has 5 positions"),
        ({"layout": [6]}, "Pass a SequenceLayout"),
        ({"cp_comm_type": "ring"}, "cp_comm_type='ring'"),
    ],
)
def test_a_bad_argument_names_itself(arguments, message):
    with pytest.raises(ValueError, match=message):
        attention(**dict.fromkeys("qkv", torch.ones(2, 6, 4, 16)) | arguments)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "mask"),
    [
        (5, 12, Mask(causal=True)),
        (12, 5, Mask(causal=True)),
        (12, 5, Mask(causal=True, bottom_right=True)),
        (3, 12, Mask(window=(2, 0), bottom_right=True)),
        (4, 0, Mask()),
    ],
)
def test_a_call_that_picks_rows_is_planned_once(device, monkeypatch, queries, keys, mask, fp8):
    qkv, build, built = [x.detach().bfloat16().requires_grad_() for x in leaves(device, queries, keys)], plan.build, []

    def run():
        with te.autocast(fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
            out = attention(*qkv, mask=mask)
        return [out, *torch.autograd.grad(out, qkv, torch.ones_like(out))]

    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    monkeypatch.setattr(plan, "build", lambda *arguments: built.append(build(*arguments)) or built[-1])
    plan.forget_all()
    run()
    got = run()
    assert len(built) == 2 and None not in built
    monkeypatch.setattr(plan, "run", lambda function, config, tensors: function(config, tensors))
    assert all(map(same_bits, got, run()))


@pytest.mark.parametrize("return_max_logit", [False, True])
def test_compiled_code_may_change_the_output_in_place(device, return_max_logit):
    def doubled(double, q, k, v):
        out = attention(q, k, v, score_mod=ScoreMod(return_max_logit=return_max_logit))
        return double(out[0] if return_max_logit else out, 2)

    torch.compiler.reset()
    qkv = [torch.randn(2, 8, 4, 16, device=device, requires_grad=True) for _ in range(3)]
    compiled = torch.compile(doubled, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled(torch.Tensor.mul_, *qkv), doubled(torch.mul, *qkv), qkv)
