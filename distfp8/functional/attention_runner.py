"""What computes a call of attention: the primitive alone, or a context-parallel mode that all ranks agree on."""

from typing import NamedTuple

from torch import Tensor

from distfp8 import settings
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem, own_segments
from distfp8.context_parallel.ulysses import Ulysses
from distfp8.functional.attention_call import WHOLE, AttentionCall
from distfp8.kernels.attention import (
    Choice,
    Gradients,
    Packed,
    Partial,
    Scores,
    Segment,
    Softmax,
    Window,
    attend,
    attend_backward,
    choose_backend,
)
from distfp8.quantization.specs import Attention


class _Whole(NamedTuple):
    segments: Segment | Packed
    window: Window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Partial:
        return attend(q, k, v, self.segments, self.window, softmax)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, softmax: Softmax) -> Gradients:
        return attend_backward(grad, q, k, v, result, self.segments, self.window, softmax)


def agreed_problem(call: AttentionCall, direction: str, scores: Scores | None = None) -> Problem | None:
    """Collective. None where sequences are whole."""
    config = call.config
    if config.order == WHOLE:
        return None
    groups = config.groups

    def describe() -> tuple[Problem, str]:
        problem = call.problem(groups)
        # There may be no backend, which must show while nothing is in flight. The layer has checked FP8's.
        if direction.startswith("forward") and config.precision != Attention.FP8 and not settings.UNFUSED_ATTN():
            attention_backend(call, scores)
        return problem, _statement(call, problem, groups, direction)

    return groups.agreed(describe, None if call.layer is None else int(call.layer))


def _statement(call: AttentionCall, problem: Problem, groups: Groups, direction: str) -> str:
    config, (q, v) = call.config, call.config.batch_first(call.q, call.v)
    mode = "a2a" if groups.team else "all_gather" if groups.at_once else "p2p"
    clauses = [
        f"its {mode}{('', ' forward-only FP8', ' FP8')[config.precision]} {direction}",
        " against ".join(dict.fromkeys((problem.queries.summary, problem.keys.summary))),
        f"heads {list(q.shape[2:])} and {list(v.shape[2:])} of {q.dtype}",
        f"window ({config.left}, {config.right}){' from the bottom right' * config.bottom_right}",
        f"softmax_scale={call.scale:.7g}",
        f"dropout={call.dropout:g}",
        *([f"{settings.ULYSSES_FLOAT8.name}=1"] if groups.team and settings.ULYSSES_FLOAT8() else []),
        f"batch {len(q)}",
    ]
    return "; ".join(clauses)


def runner_of(call: AttentionCall, problem: Problem | None) -> _Whole | Ring | Ulysses:
    if problem is None:
        return _Whole(call.segments(), call.config.window)
    return call.config.groups.runner(problem, call.q.device)


def attention_backend(call: AttentionCall, scores: Scores | None = None) -> Choice:
    """The backend of a call or, if it is split, of this rank's own tokens. Nothing is computed or sent."""
    (q, k, v), config = call.config.batch_first(call.q, call.k, call.v), call.config
    softmax = call.softmax(None)._replace(scores=scores)
    if config.order == WHOLE:
        return choose_backend(q, k, v, call.segments(), config.window, softmax)
    groups = config.groups
    return choose_backend(q, k, v, own_segments(call.problem(groups), groups.rank), config.window, softmax)
