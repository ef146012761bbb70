"""What computes a call of attention: the primitive alone, or a context-parallel mode that all ranks agree on."""

from distfp8 import settings
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem, own_segments
from distfp8.context_parallel.ulysses import Ulysses
from distfp8.functional.attention_call import WHOLE, AttentionCall
from distfp8.kernels.attention.backends import Choice
from distfp8.kernels.attention.merge import AsSteps, Unwritten
from distfp8.kernels.attention.primitive import choose_backend
from distfp8.kernels.attention.task import Packed, Segment
from distfp8.quantization.specs import Attention


def agreed_problem(call: AttentionCall, direction: str) -> Problem | None:
    """Collective. None where sequences are whole."""
    config, layer = call.config, call.fixed.layer
    if config.order == WHOLE:
        return None
    groups = config.groups

    def describe() -> tuple[Problem, str]:
        problem = call.problem(groups)
        # There may be no backend, which must show while nothing is in flight. FP8's has been checked.
        if direction == "forward" and config.precision != Attention.FP8 and not settings.UNFUSED_ATTN():
            attention_backend(call)
        return problem, _statement(call, problem, groups, direction)

    return groups.agreed(describe, None if layer is None else int(layer))


def _statement(call: AttentionCall, problem: Problem, groups: Groups, direction: str) -> str:
    config = call.config
    mode = "a2a" if groups.a2a_group else "all_gather" if groups.at_once else "p2p"
    score_mod = config.score_mod and f" with {config.score_mod}"
    clauses = [
        f"its {mode}{('', ' forward-only FP8', ' FP8')[config.precision]} {direction}{score_mod}",
        " against ".join(dict.fromkeys((problem.queries.summary, problem.keys.summary))),
        f"heads {[config.heads, config.head_dim_qk]} and {[config.kv_heads, config.head_dim_v]} of {call.q.dtype}",
        f"window ({config.left}, {config.right}){' from the bottom right' * config.bottom_right}",
        f"softmax_scale={config.scale:.7g}",
        f"dropout={config.dropout:g}",
        *([f"{settings.ULYSSES_FLOAT8.name}=1"] if groups.a2a_group and settings.ULYSSES_FLOAT8() else []),
        f"batch {call.sizes[0]}",
    ]
    return "; ".join(clauses)


def _takes_all_rows(call: AttentionCall, segments: Segment | Packed) -> bool:
    if not (call.q.numel() and call.k.numel()):
        return False
    block = segments if isinstance(segments, Packed) else segments.visible(call.config.window)
    return block is segments or (block is not None and block[:2] == segments[:2])


def runner_of(call: AttentionCall, problem: Problem | None) -> Ring | Ulysses | AsSteps | Unwritten:
    if call.q.is_meta:
        return Unwritten()
    if problem is not None:
        return call.config.groups.runner(problem, call.q.device)
    alone = Ring.alone(segments := call.segments(), call.config.window)
    # Picking rows and merging results take real tensors.
    return AsSteps(Ring, (alone,)) if call.config.planned and not _takes_all_rows(call, segments) else alone


def attention_backend(call: AttentionCall) -> Choice:
    """The backend of a call or, if it is split, of this rank's own tokens. Nothing is computed or sent."""
    config, groups = call.config, call.config.groups
    segments = call.segments() if config.order == WHOLE else own_segments(call.problem(groups), groups.rank)
    q, k, v = config.batch_first(call.q, call.k, call.v)
    return choose_backend(q, k, v, segments, config.window, call.softmax())
