"""Attention whose softmax is not the plain one: with a bias, ALiBi, a soft cap or sinks, or with its logits watched.

It takes the runners of plain attention, and adds the gradients of the bias and the sinks. It never runs in FP8.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.derivatives import first_order_only, refuse_transforms
from distfp8.functional import flops
from distfp8.functional.attend import distinct, dropout_seed
from distfp8.functional.attention_call import WHOLE, AttentionCall, AttentionConfig
from distfp8.functional.attention_runner import agreed_problem, runner_of
from distfp8.kernels.attention import Partial, Scores, accumulator_dtype
from distfp8.kernels.attention.padding import locate
from distfp8.kernels.attention.sinks import sink_gradients, with_sinks
from distfp8.kernels.library import operation
from distfp8.quantization.stack import constant

_TENSORS = 5  # the first fields of a `Scoring`


class Scoring(NamedTuple):
    """As in `Scores`, in the plain values that can cross an operation's boundary."""

    bias: Tensor | None = None
    sinks: Tensor | None = None  # [heads]
    slopes: Tensor | None = None
    query_indices: Tensor | None = None  # each packed row's in the bias, if that is not its place in its document
    key_indices: Tensor | None = None
    cap: float = 0.0
    early: int = 0
    by_document: int = 0
    watched: int = 0  # the largest logits are wanted

    @staticmethod
    def of(tensors: list[Any], cap: float, flags: list[int]) -> "Scoring":
        return Scoring._make([*tensors, cap, *flags])

    def completed(self, sinks: Tensor | None, cap: float, watched: bool) -> "Scoring":
        """Without `_replace`, which the compiler cannot always follow."""
        indices, flags = (self.query_indices, self.key_indices), (self.early, self.by_document, 1 if watched else 0)
        return Scoring(self.bias, sinks, self.slopes, *indices, cap, *flags)

    @property
    def summary(self) -> str:
        """For ranks to compare."""
        terms = {
            f"a {'pre' if self.early else 'post'}-scale bias": self.bias is not None,
            "ALiBi": self.slopes is not None,
            f"softcap={self.cap:g}": self.cap,
            "a softmax offset": self.sinks is not None,
            "return_max_logit": self.watched,
        }
        return "with " + " and ".join(name for name, present in terms.items() if present)

    def scores(self, call: AttentionCall) -> Scores | None:
        """None if the backend sees nothing but a plain softmax."""
        if self.bias is None and self.slopes is None and not self.cap and not self.watched:
            return None
        places = self._places(call) if call.config.order == WHOLE else None
        return Scores(self.bias, bool(self.early), self.cap, self.slopes, bool(self.by_document), places)

    def _places(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        counts, sides = (call.tokens(call.q), call.tokens(call.k)), []
        bounds = (call.cu_queries, call.cu_queries if call.cu_keys is None else call.cu_keys)
        for tokens, offsets, indices in zip(counts, bounds, (self.query_indices, self.key_indices)):
            if offsets is None:
                place = torch.arange(tokens, device=call.q.device)
                document = torch.zeros_like(place)
            else:
                document, place = locate(offsets, tokens)
            sides.append([document, place, place if indices is None else indices])
        if call.config.bottom_right:
            queries, keys = (n if ends is None else ends.diff()[sides[0][0]] for n, ends in zip(counts, bounds))
            sides[0][1] = sides[0][1] + (keys - queries)
        return torch.stack(sides[0]), torch.stack(sides[1])


def _forward_fake(q: Tensor, k: Tensor, v: Tensor, config: list[int], *_: Any) -> tuple[Tensor, ...]:
    (batch, tokens, heads, _channels), wide = AttentionConfig(*config).batch_first(q)[0].shape, accumulator_dtype(q)
    lse = q.new_empty(batch, heads, tokens, dtype=wide)
    return q.new_empty(*q.shape[:3], v.shape[3]), lse, q.new_empty(heads, dtype=wide)


@operation(_forward_fake)
def scored_attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
    terms: list[Tensor | None],
    cap: float,
    flags: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its log-sum-exp, and each head's largest logit if that is watched. The last three arguments are a
    `Scoring`."""
    call = AttentionCall(q, k, v, AttentionConfig(*config), scale, dropout, *masks)
    scoring, peaks = Scoring.of(terms, cap, flags), q.new_full(q.shape[2:3], -math.inf, dtype=accumulator_dtype(q))
    scores = scoring.scores(call)
    softmax = call.softmax(seed)._replace(scores=scores._replace(peaks=peaks) if scores and scoring.watched else scores)
    problem = agreed_problem(call, f"forward {scoring.summary}", scores)
    queries, keys, values = call.config.batch_first(q, k, v)
    result = runner_of(call, problem).forward(queries, keys, values, softmax)
    out, lse = result if scoring.sinks is None else with_sinks(result, scoring.sinks)
    if scoring.watched:
        call.config.groups.maximum_(peaks)
    return call.results(q.dtype, v.shape[3], out)[0], lse.contiguous(), peaks


def _backward_fake(grad: Tensor, saved: list[Tensor], wanted: list[bool], *arguments: Any) -> list[Tensor]:
    learned = [term for term, flows in zip(arguments[-3], wanted) if flows]
    return [x.new_empty(x.shape) for x in (*saved[:3], *learned)]


@operation(_backward_fake)
def scored_attention_backward(
    grad: Tensor,
    saved: list[Tensor],
    wanted: list[bool],
    config: list[int],
    scale: float,
    dropout: float,
    seed: Tensor | None,
    masks: list[Tensor | None],
    terms: list[Tensor | None],
    cap: float,
    flags: list[int],
) -> list[Tensor]:
    """The gradients of q, k and v, then those that are `wanted` of the bias and the sinks. `saved` is q, k, v, the
    output and its log-sum-exp."""
    call = AttentionCall(saved[0], saved[1], saved[2], AttentionConfig(*config), scale, dropout, *masks)
    scoring, learned = Scoring.of(terms, cap, flags), []
    scores, (grad, q, k, v, out) = scoring.scores(call), call.config.batch_first(grad, *saved[:4])
    if wanted[0] and scores is not None and scores.bias is not None:
        scores = scores._replace(bias_gradient=q.new_zeros(scores.bias.shape, dtype=accumulator_dtype(q)))
    softmax, result = call.softmax(seed)._replace(scores=scores), Partial(out, saved[4])
    runner = runner_of(call, agreed_problem(call, f"backward {scoring.summary}"))
    gradients = call.results(q.dtype, None, *runner.backward(grad, q, k, v, result, softmax))
    if scores is not None and scores.bias is not None and scores.bias_gradient is not None:
        learned.append(scores.bias_gradient.to(scores.bias.dtype))
    if wanted[1] and scoring.sinks is not None:
        learned.append(sink_gradients(grad, result, scoring.sinks))
    return [*gradients, *learned]


class _ScoredAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        fixed: list[Tensor | None],
        seed: Tensor | None,
        masks: list[Tensor | None],
        numbers: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:
        (config, scale, dropout, cap, flags), terms = numbers, [bias, sinks, *fixed]
        out, lse, peaks = scored_attention_forward(q, k, v, config, scale, dropout, seed, masks, terms, cap, flags)
        ctx.save_for_backward(q, k, v, out, lse, seed, *masks, *terms)
        ctx.numbers, ctx.wanted = numbers, [term is not None and term.requires_grad for term in (bias, sinks)]
        ctx.mark_non_differentiable(peaks)
        return out, peaks

    @staticmethod
    @first_order_only("attention")
    def backward(ctx: Any, grad: Tensor, _peaks: Tensor) -> tuple[Tensor | None, ...]:
        saved, (config, scale, dropout, cap, flags), wanted = list(ctx.saved_tensors), ctx.numbers, ctx.wanted
        seed, masks, terms = saved[5], saved[6:-_TENSORS], saved[-_TENSORS:]
        dq, dk, dv, *learned = scored_attention_backward(
            grad, saved[:5], wanted, config, scale, dropout, seed, masks, terms, cap, flags
        )
        return dq, dk, dv, learned[0] if wanted[0] else None, learned[-1] if wanted[1] else None, *[None] * 4


def scored_attention(call: AttentionCall, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output, as `attention` gives it, and each head's largest logit if that is watched."""
    flags = [scoring.early, scoring.by_document, scoring.watched]
    numbers = (list(call.config), constant(call.scale), constant(call.dropout), constant(scoring.cap), flags)
    fixed = [scoring.slopes, scoring.query_indices, scoring.key_indices]
    learned = (scoring.bias, scoring.sinks)
    refuse_transforms("attention", call.q, call.k, call.v, *learned, scoring.slopes)
    out, peaks = _ScoredAttention.apply(*distinct(call), *learned, fixed, dropout_seed(call), list(call[6:]), numbers)
    if flops.watched():
        flops.count_attention(call, out)
    return out, peaks
