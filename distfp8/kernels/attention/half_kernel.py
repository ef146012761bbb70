"""Our Hopper kernels for 16-bit attention, which take every task: see csrc/attention/half/api.h."""

from typing import Any

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.kernels import native
from distfp8.kernels.attention import operands
from distfp8.kernels.attention.merge import Partial, empty_lse
from distfp8.kernels.attention.operands import aligned, cropped, empty_like, width_of
from distfp8.kernels.attention.task import BoundScoreMod, Gradients, Task

_TILE, _SMS = 128, 132
_SHARED_BYTES = 24 << 20  # that blocks can share through L2
TUNE: dict[str, int] = {}


def _per_score(term: Tensor | None) -> tuple[int, ...]:
    if term is None:
        return (0,) * 5
    strides = [stride if size > 1 else 0 for size, stride in zip(term.shape, term.stride())]
    return term.data_ptr(), *strides, *[0] * (4 - term.dim())


def _readable(task: Task, dtype: torch.dtype) -> BoundScoreMod:
    """In the dtypes that the kernels read."""
    score_mod = task.softmax.score_mod or BoundScoreMod()
    bias = score_mod.bias if score_mod.bias is None or score_mod.bias.dtype == dtype else score_mod.bias.float()
    return score_mod._replace(bias=bias, slopes=None if score_mod.slopes is None else score_mod.slopes.float())


def _options(task: Task, s: BoundScoreMod, section: int) -> tuple[Any, ...]:
    places = [(0, 0)] * 2 if s.places is None else [(side.data_ptr(), side.stride(0)) for side in s.places]
    fp32_bias = s.bias is not None and s.bias.dtype == torch.float32
    terms: tuple[Any, ...] = (*map(_per_score, (task.softmax.mask, s.bias, s.bias_gradient, s.slopes)), *places)
    terms += native.address(s.peaks), fp32_bias, s.early, s.by_document, task.softmax.scale, s.cap
    order = TUNE.get("section", section), settings.EXT_MARGIN_SM(), settings.deterministic(), TUNE.get("variant", 0)
    return *operands.visibility_and_dropout(task), terms, order


def _pass(tensors: list[Tensor], lse: Tensor, scratch: Tensor, adds: bool) -> tuple[Any, ...]:
    lse_stride = lse.stride(1) if lse.shape[1] > 1 else lse.stride(0)
    return *map(native.heads, tensors), lse.data_ptr(), lse_stride, scratch.data_ptr(), adds


def _operands(*tensors: Tensor) -> list[Tensor]:
    return [aligned(x, width_of(x)) for x in tensors]


def _reach(task: Task, tokens: int, longest: int) -> int:
    """The most of so many tokens that one tile of the other side meets."""
    (low, high), tokens = task.band, min(tokens, longest or tokens)
    return tokens if low is None or high is None else min(tokens, high - low + _TILE)


def forward(q: Tensor, k: Tensor, v: Tensor, task: Task, into: Partial | None = None) -> Partial:
    """`into` is a span of the rows of a contiguous FP32 result, with which this one is merged."""
    if task.packed and not task.packed.exact:
        operands.check_bounds(task.packed, q.shape[1], k.shape[1])
    query, key, value = _operands(q, k, v)
    if into is not None:
        out, lse = into
    elif task.softmax.starts_sums:
        out, lse = q.new_empty((*q.shape[:3], value.shape[3]), dtype=torch.float32), empty_lse(q)
    else:
        out, lse = empty_like(query, value.shape[3]), empty_lse(q)
    reach = _reach(task, k.shape[1], task.packed.longest_key if task.packed else 0)
    section = max(1, _SHARED_BYTES // (2 * reach * (key.shape[3] + value.shape[3]))) * (q.shape[2] // k.shape[2])
    scratch, score_mod = lse.new_empty(1), _readable(task, q.dtype)
    described = _pass([query, key, value, out], lse, scratch, into is not None)
    native.kernels.attend_half(described, *_options(task, score_mod, section), native.stream(q))
    return Partial(cropped(out, v.shape[3]), lse)


def _backward_order(q: Tensor, k: Tensor, v: Tensor, task: Task) -> tuple[int, int]:
    """How many query heads a block takes in turn, and the section.

    All those of a key head spare a sum afterwards. But they leave fewer tiles to deal out, and more to hold in L2,
    above all under a window, where no two blocks start at the same queries.
    """
    (batch, queries, heads, channels), group = q.shape, q.shape[2] // k.shape[2]
    longest, tiles = task.packed.longest_query if task.packed else 0, -(-k.shape[1] // _TILE)
    nbytes = _reach(task, queries, longest) * (6 * channels + 2 * v.shape[3])
    most = min(_SHARED_BYTES // (3 * nbytes), batch * heads * tiles // (3 * _SMS)) if task.band.low is None else 1
    together = TUNE.get("together") or max([n for n in range(1, group + 1) if group % n == 0 and n <= max(1, most)])
    return together, max(_SHARED_BYTES // (together * nbytes), -(-2 * _SMS // tiles))


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, task: Task, into: Tensor | None = None
) -> Gradients:
    """dq is added to `into`, which is FP32."""
    d_out, query, key, value, out = _operands(grad, q, k, v, result.out)
    (together, section), lse = _backward_order(q, k, v, task), result.lse
    lse = lse if len(lse) == 1 and lse.stride(2) == 1 else lse.contiguous()
    heads, documents = q.shape[2] // together, len(task.packed.cu_queries) - 1 if task.packed else 0
    parts = [q.new_empty(query.shape, dtype=torch.float32) if into is None else into]
    parts += [
        empty_like(x) if heads == x.shape[2] else x.new_empty(*x.shape[:2], heads, x.shape[3]) for x in (key, value)
    ]
    scratch = q.new_empty(native.kernels.half_scratch_bytes(native.heads(query), documents), dtype=torch.uint8)
    described, score_mod = _pass([query, key, value, out], lse, scratch, into is not None), _readable(task, q.dtype)
    options = *_options(task, score_mod, section), native.stream(q)
    native.kernels.attend_half_backward(described, *map(native.heads, (d_out, *parts)), *options)
    totals = [parts[0] if into is not None or task.softmax.starts_sums else empty_like(query)]
    totals += parts[1:] if heads == k.shape[2] else [empty_like(key), empty_like(value)]
    if pairs := [(native.heads(part), native.heads(total)) for part, total in zip(parts, totals) if part is not total]:
        native.kernels.sum_heads(*zip(*pairs), native.stream(q))
    dq, dk, dv = (cropped(total, x.shape[3]) for total, x in zip(totals, (q, k, v)))
    return dq, dk, dv
