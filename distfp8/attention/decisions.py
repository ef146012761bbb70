"""Remembers what DotProductAttention made of a call, by all that it read: attributes, keywords and tensors' shapes.

Equal layers share a decision. None is kept for a call whose tensors had to be converted, moved or read.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import any_autocast_enabled
from distfp8.attention.rope import angles_of
from distfp8.context_parallel import shards
from distfp8.functional.attention_call import WHOLE, AttentionCall, AttentionConfig, FixedTensors
from distfp8.functional.rope import flattened
from userbuffers.settings import observers

MOST_DECISIONS = 1024

_attributes = operator.attrgetter(
    *("_sizes", "tp_size", "qkv_format", "attention_type", "attn_mask_type", "window_size", "bottom_right_diagonal"),
    *("training", "attention_dropout", "softmax_scale", "softmax_type", "softcap", "return_max_logit"),
)
_layout = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_PLAIN = {type(None), bool, int, float, str, tuple}  # asking whether one is a tensor takes longer


class _Decision(NamedTuple):
    guards: dict[Callable[[], Any], Any]  # the settings that it read
    config: AttentionConfig
    longest: tuple[int, int] | None
    own_keys: bool  # they have offsets of their own
    tables: int | None  # how many of the rotary tables serve as they are. None if each call must prepare them


_decisions: dict[Hashable, _Decision] = {}


def recall(
    layer: Any, q: Tensor, k: Any, v: Any, keywords: dict[str, Any], rotary: Any, *options: Any
) -> tuple[Hashable, AttentionCall | None]:
    """The key of a call without an `attention_mask`, or None if it can have none, and the call if that key is known."""
    if shards.held or shards.waiting or shards.untraced or layer._cp.ring or layer._cp.a2a_group:
        return None, None
    tables = rotary if isinstance(rotary, tuple | list) else (rotary, rotary)
    cu_queries, cu_keys = keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_kv")
    values = [q, k, v, *tables, *keywords.values(), *_attributes(layer)]
    for i, x in enumerate(values):
        if type(x) not in _PLAIN:
            values[i] = (*_layout(x), x.is_inference()) if isinstance(x, Tensor) else tuple(x) if type(x) is list else x
    cast = any_autocast_enabled() and not q.is_meta and torch.is_autocast_enabled(q.device.type)
    stream = layer.training and layer.attention_dropout and layer._own_stream()
    state = cast and torch.get_autocast_dtype(q.device.type), stream, layer._tp is None, torch.is_grad_enabled()
    key = (*options, *state, cu_queries is cu_keys, tables[0] is tables[-1], *keywords, *values)
    try:
        decision = _decisions.get(key)
    except TypeError:  # such as a symbolic size
        return None, None
    if decision is None:
        return key, None
    guards, config, longest, own_keys, count = decision
    for read, value in guards.items():
        if read() != value:
            return key, None
    angles: Any = (tables[0], None, tables[1] if count == 2 else None, None)
    if count is None:
        angles = flattened(angles_of(q, k, config.head_dim_qk, rotary, config.qkv_format, layer._cp, keywords))
    lengths = None if longest is None else q.new_empty(0, *longest)
    fixed = FixedTensors(cu_queries, cu_keys if own_keys else None, lengths, *angles)
    return key, AttentionCall(config, fixed, q, k, v)


def decide(key: Hashable, layer: Any, q: Tensor, k: Any, v: Any, keywords: Any, rotary: Any, *options: Any) -> Any:
    """`layer._describe`, remembered if `recall` can make the same call from its arguments."""
    guards: dict[Callable[[], Any], Any] = {}
    observers.append(note := guards.__setitem__)
    try:
        call, prepared = layer._describe(q, k, v, None, keywords, None, rotary, *options)
    finally:
        observers.remove(note)
    fixed, others = call.fixed, dict(keywords)
    cu_queries, cu_keys = others.pop("cu_seqlens_q", None), others.pop("cu_seqlens_kv", None)
    taken = call.q, call.k, call.v, fixed.cu_queries, cu_keys if fixed.cu_keys is None else fixed.cu_keys
    as_given = all(map(operator.is_, taken, (q, k, v, cu_queries, cu_keys))) and call.config.order == WHOLE
    unkeyed = call.sinks, fixed.slopes, *others.values(), *_attributes(layer)  # a key holds no tensor's values
    if as_given and not any([isinstance(x, Tensor) for x in unkeyed]):
        tables = rotary if isinstance(rotary, tuple | list) else (rotary, rotary)
        ready = all([each.table is table and each.positions is None for each, table in zip(fixed.angles, tables)])
        if len(_decisions) >= MOST_DECISIONS:
            _decisions.clear()
        longest, count = None if fixed.longest is None else fixed.lengths, len(fixed.angles) if ready else None
        _decisions[key] = _Decision(guards, call.config, longest, fixed.cu_keys is not None, count)
    return call, prepared
