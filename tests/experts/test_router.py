"""Routes beside transformers' routers, and Transformer Engine's functions beside their definitions."""

import math

import pytest
import torch
import torch.nn.functional as F

from distfp8 import router as fused
from distfp8.module.router import Router
from tests.experts.plain import assert_close, results
from tests.helpers import error

EXPERTS, HIDDEN, TOKENS = 12, 16, 50

GROUPED = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_routed_experts": EXPERTS}
DEEPSEEK = {"score_function": "sigmoid", "num_groups": 4, "top_groups": 2, "scaling_factor": 2.5, "expert_bias_rate": 0}
MODELS = {
    "qwen3": ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": EXPERTS, "norm_topk_prob": True}, {}),
    "qwen3 raw": ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": EXPERTS}, {"normalize": False}),
    "mixtral": ("mixtral", "MixtralTopKRouter", {"num_local_experts": EXPERTS}, {}),
    "deepseek": ("deepseek_v3", "DeepseekV3TopkRouter", GROUPED, DEEPSEEK),
    "gpt-oss": ("gpt_oss", "GptOssTopKRouter", {"num_local_experts": EXPERTS}, {"bias": True}),
}


def spread_out(index, weights):
    return weights.new_zeros(len(index), EXPERTS).scatter(1, index, weights)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_routes_as_transformers_does(device, model):
    family, kind, settings, options = MODELS[model]
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = pytest.importorskip("transformers").AutoConfig.for_model
    theirs = getattr(source, kind)(config(family, hidden_size=HIDDEN, num_experts_per_tok=3, **settings)).to(device)
    values = {
        name.replace("e_score_correction", "expert"): each.normal_(0, 0.3) for name, each in theirs.state_dict().items()
    }
    ours = Router(EXPERTS, HIDDEN, 3, device=device, **options)
    ours.load_state_dict(values)
    x, dy = torch.randn(TOKENS, HIDDEN).to(device).requires_grad_(), torch.randn(TOKENS, EXPERTS).to(device)
    want = results(spread_out(*theirs(x)[:0:-1]), dy, x, *theirs.parameters())
    assert_close(results(spread_out(*ours(x)), dy, x, *ours.parameters()), want, 2e-6)


@pytest.mark.parametrize("autocasts", [False, True])
def test_logits_of_16_bit_operands_are_not_rounded(device, autocasts):
    router = Router(EXPERTS, HIDDEN, 3, params_dtype=torch.bfloat16, device=device)
    x, dy = (
        torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16).mul(30).requires_grad_(),
        torch.randn(TOKENS, EXPERTS),
    )
    router.to(torch.float32 if autocasts else torch.bfloat16)
    with torch.autocast(device, torch.bfloat16, autocasts):
        got = results(spread_out(*router(x)), dy.to(device), x, router.weight)
    chosen = F.linear(x.double(), router.weight.double()).topk(3)
    want = results(spread_out(chosen.indices, chosen.values.softmax(1)), dy.to(device), x, router.weight)
    assert got[0].dtype == torch.float32 and error(got[0], want[0]) < 1e-6
    assert_close(got[1:], want[1:], 0.008)


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_extreme_logits_give_distinct_experts_and_no_new_nan(device, function):
    router = Router(4, 4, 2, score_function=function, num_groups=2, top_groups=1, device=device)
    router.weight.data.copy_(torch.eye(4))
    x = torch.tensor([[-200.0] * 4, [300, -300, 0, 0], [math.nan] * 4], device=device, requires_grad=True)
    index, weights = router(x)
    (dx,) = torch.autograd.grad(weights[:, 0].sum(), x)
    assert (index[:, 0] != index[:, 1]).all() and weights[:2].isfinite().all() and dx[:2].isfinite().all()
    assert router(x[:0])[0].shape == (0, 2)


def test_one_route_keeps_its_score_as_its_weight():
    router, x = Router(EXPERTS, HIDDEN, 1, device="cpu"), torch.randn(TOKENS, HIDDEN)
    assert error(router(x)[1], F.linear(x, router.weight).softmax(1).amax(1, keepdim=True)) < 1e-6


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"top_k": 13}, "top_k=13 must be at most"),
        ({"score_function": "tanh"}, "score_function='tanh'"),
        ({"num_groups": 5, "top_groups": 1}, "num_groups=5 must divide"),
        ({"num_groups": 4}, "top_groups=None"),
        ({"num_groups": 12, "top_groups": 1}, "too few for top_k=2"),
        ({"scaling_factor": 0}, "scaling_factor=0"),
        ({"balancing_loss": True}, "balancing_loss=True"),
        ({"expert_bias_rate": -1}, "expert_bias_rate=-1"),
    ],
)
def test_a_bad_argument_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Router(EXPERTS, HIDDEN, **{"top_k": 2} | options, device="cpu")


SCORES = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


def by_token(row, top_k, before, groups, function, bias):
    scores = row if function == "softmax" and not before else SCORES[function](row)
    merits, size = (scores if bias is None else scores + bias).tolist(), EXPERTS // (groups[0] or 1)
    members = [range(start, start + size) for start in range(0, EXPERTS, size)]
    members.sort(key=lambda own: -sum(sorted(merits[each] for each in own)[-max(top_k // (groups[1] or 1), 1) :]))
    chosen = sorted((each for own in members[: groups[1]] for each in own), key=merits.__getitem__)[-top_k:]
    weights = scores[chosen]
    if function == "softmax":
        weights = weights if before else weights.softmax(0)
    elif top_k > 1:
        weights = weights / weights.sum()
    return torch.zeros_like(row).index_put((torch.tensor(chosen),), 1.5 * weights)


@pytest.mark.parametrize("function", SCORES)
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("top_k", "groups"), [(1, (None, None)), (3, (None, None)), (4, (3, 2)), (2, (4, 2))])
def test_the_fused_top_k_follows_its_definition(device, function, before, top_k, groups):
    logits, dy = torch.randn(2, 10, EXPERTS).to(device)
    bias = None if function == "softmax" or before else torch.randn(EXPERTS).to(device) / 5
    probs, chosen = fused.fused_topk_with_score_function(
        logits.requires_grad_(), top_k, before, *groups, 1.5, function, bias
    )
    want = torch.stack([by_token(row, top_k, before, groups, function, bias) for row in logits.double()])
    assert chosen.dtype == torch.bool and torch.equal(chosen, want != 0)
    assert_close(results(probs, dy, logits), results(want, dy, logits), 2e-6)


def test_routes_come_as_bits_or_as_indices(device):
    logits = torch.randn(2, 5, EXPERTS).to(device, torch.bfloat16)
    given, indices = (logits, 3, False, None, None, None, "sigmoid", None), logits.new_empty(2, 5, 3, dtype=torch.int16)
    probs, chosen = fused.fused_topk_with_score_function(*given)
    assert (probs.dtype, probs.shape) == (logits.dtype, logits.shape)
    for form in ("bitmap_u8", 1, fused.RoutingMapFormat.BITMAP_U8):
        bits = fused.fused_topk_with_score_function(*given, form)[1]
        unpacked = torch.stack([bits[..., expert // 8] >> expert % 8 & 1 for expert in range(16)], -1)
        assert bits.dtype == torch.uint8 and torch.equal(unpacked, F.pad(chosen.to(torch.uint8), (0, 4)))
    assert fused.fused_topk_with_score_function(*given, topk_indices=indices)[1] is indices
    assert torch.equal(F.one_hot(indices.long(), EXPERTS).sum(-2), chosen.long())
    for options in ({"routing_map_format": "bits"}, {"topk_indices": indices[0]}, {"qb_histogram_mode": "two_kernel"}):
        with pytest.raises(ValueError, match=next(iter(options)).removesuffix("_mode")):
            fused.fused_topk_with_score_function(*given, **options)


def test_the_quantile_histogram_counts_each_token_and_expert(device):
    logits, bias, want = torch.randn(20, EXPERTS), torch.randn(EXPERTS) / 5, torch.ones(EXPERTS, 8, dtype=torch.int32)
    histogram, bounds = want.to(device, copy=True), torch.tensor([-0.25, 0.75], device=device)
    given = logits.to(device), 3, False, None, None, None, "sigmoid", bias.to(device)
    fused.fused_topk_with_score_function(*given, 0, None, histogram, bounds, "fused_atomic")
    for scores in logits.sigmoid():
        for expert, needed in enumerate(((scores + bias).sort().values[-4] - scores).tolist()):
            want[expert, min(max(math.floor((needed + 0.25) * 8), 0), 7)] += 1
    assert torch.equal(histogram.cpu(), want)


@pytest.mark.parametrize("function", SCORES)
def test_the_fused_loss_follows_its_definition(device, function):
    logits, one = torch.randn(TOKENS, EXPERTS).to(device).requires_grad_(), torch.ones((), device=device)
    scores = F.normalize(SCORES[function](logits.double()), 1, 1)
    load = F.one_hot(scores.topk(3).indices, EXPERTS).sum((0, 1))
    want = results(0.01 * EXPERTS * scores.mean(0) @ (load.double() / load.sum()), one, logits)
    for tokens in (TOKENS, torch.tensor(TOKENS, device=device)):
        chosen, probs = fused.fused_compute_score_for_moe_aux_loss(logits, 3, function)
        loss = fused.fused_moe_aux_loss(probs, chosen.sum(0), tokens, EXPERTS, 3, 0.01)
        assert_close(results(loss, one, logits), want, 2e-6)
