"""A call without `layout=` on tokens that a SequenceLayout has split: it takes that layout, or else raises.

A call with another layout raises too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distfp8._torch import base_of, version_of
from distfp8.context_parallel import shards
from distfp8.context_parallel.groups import Groups
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.context_parallel.placement import split_alike
from distfp8.functional.attention_arguments import token_dim
from distfp8.functional.attention_call import TWO_CHUNKS, WHOLE, AttentionCall, AttentionConfig

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
_MOST_NODES = 256  # more than lie between two attentions


def _tokens(tensor: Tensor, qkv_format: str) -> int:
    return tensor.shape[token_dim(qkv_format)]


def fill(
    arguments: dict[str, Any], qkv_format: str, layer: object, parts: int, *tensors: Tensor
) -> SequenceLayout | None:
    """A call's layout. One that made all these tensors joins `arguments`, unless those say where the documents lie.

    The format is the `layer`'s. Sequence parallelism has cut dimension 0 in so many `parts`.
    """
    if (given := arguments.get("layout")) is not None:
        check_given(given, *tensors)
        return given
    if is_dynamo_compiling() or not shards.held:
        return None
    layout, *others = map(shards.layout_of, tensors)
    if layout is None or any(other is not layout for other in others) or tensors[0].dim() < 2:
        return None
    counted = any(arguments.get(name) is not None for name in _LENGTHS)
    if counted or (arguments.get("attn_mask_type") or getattr(layer, "attn_mask_type", "")) == "arbitrary":
        return None
    qkv_format = arguments.get("qkv_format") or qkv_format
    tokens = _tokens(tensors[0], qkv_format)
    each, left = divmod(layout.local_length, 1 if qkv_format == "bshd" else parts)
    if tokens <= each + 1 if left else tokens == each:
        arguments["layout"] = layout
    return arguments.get("layout")


def check_given(layout: object, *tensors: Tensor) -> None:
    """Raises if another layout made one of the tensors. One that was written to may have new tokens."""
    if is_dynamo_compiling():
        return
    for tensor in tensors:
        maker = shards.layout_of(tensor) or (shards.layout_of(tensor, shards.usual) if shards.usual else None)
        if maker is None or maker is layout or not isinstance(layout, SequenceLayout):
            continue
        ours, theirs = layout._placement, maker._placement
        comparable = ours is not theirs and layout._size > 1 and ours.tokens == theirs.tokens
        if comparable and (tensor.is_inference() or not version_of(tensor)) and not split_alike(ours, theirs):
            layout._groups.refuse(f"layout={layout}, but the tokens were split by another, {maker}. Pass that one.")


def pass_on(out: Tensor, layout: SequenceLayout | None) -> Tensor:
    """The next layer may be given `out`, or a view of it, without the layout."""
    if layout is not None and not is_dynamo_compiling():
        shards.untraced.clear()
        if not layout._usual:
            shards.held.put(out if (base := base_of(out)) is None else base, layout)
            if layout._size > 1 and not torch.is_grad_enabled():
                shards.untraced.put(layout, None)
    return out


def _message(tokens: int, otherwise: str) -> str:
    return (
        f"This call has no layout, but its {tokens} tokens seem to come from a SequenceLayout's shard. Pass that as "
        f"layout=. If they do not, pass {otherwise}."
    )


@torch.compiler.assume_constant_result
def _waiting_lengths(size: int | None) -> tuple[int, ...]:
    """A compiled call is checked once, when it is traced."""
    shards.find_waiting(lambda _: True)
    return tuple(layout.local_length for layout in shards.waiting_layouts() if size in (None, layout._size))


def _waits(
    tokens: int, size: int | None, differs: Callable[[SequenceLayout], bool] = bool, untraced: bool = False
) -> bool:
    """With `untraced`, the latest attention's layout counts too, where no graph can show what came from it."""
    if is_dynamo_compiling():
        return any([tokens == length for length in _waiting_lengths(size)])

    def fits(layout: SequenceLayout) -> bool:
        return layout.local_length == tokens and size in (None, layout._size) and differs(layout)

    if untraced and not torch.is_grad_enabled() and shards.find_waiting(fits, shards.untraced_layouts):
        return True
    return shards.find_waiting(fits) is not None


def for_rotation(t: Tensor, freqs: Tensor, tensor_format: str, cp_size: int) -> SequenceLayout | None:
    """A table with one row for each of this rank's tokens may have been made for them, from `layout.positions`."""
    may_be_split = is_dynamo_compiling() or shards.held or shards.waiting
    if t.dim() != len(tensor_format) or freqs.dim() != 4 or not may_be_split:
        return None
    tokens = _tokens(t, tensor_format)
    fitted = freqs.shape[0] == tokens
    if fitted and (is_dynamo_compiling() or id(freqs) not in shards.counting_tables):
        return None

    def differs(layout: SequenceLayout) -> bool:
        return not (fitted and layout.order == "contiguous" and len(layout.lengths) == 1)

    if (layout := fill({}, tensor_format, None, 1, t)) is not None:
        return layout if differs(layout) else None
    if _waits(tokens, None if cp_size == 1 else cp_size, differs):
        raise ValueError(_message(tokens, "a SequenceLayout of their own lengths"))
    return None


def check_attention(call: AttentionCall, q: Tensor, qkv_format: str, groups: Groups) -> None:
    """For a call without a layout, whose queries were given as `q`. Raises on all ranks."""
    compiling = is_dynamo_compiling()
    if not (compiling or shards.waiting or shards.held or shards.untraced) or call.fixed.mask is not None:
        return
    tokens = _tokens(q, qkv_format)
    if call.fixed.cu_queries is None:
        forgotten = _waits(tokens, groups.size, untraced=True) or (
            not compiling and _follows_a_layout(q, tokens, groups)
        )
    elif compiling or call.config.order == WHOLE:
        return
    else:  # lengths may stand in for a layout, if Transformer Engine's puts each token in the same place
        forgotten = _waits(tokens, groups.size, lambda layout: not _places_alike(call, layout, groups))
    if forgotten:
        _refuse(tokens, groups)


def check_before_rotation(x: Tensor, arguments: dict[str, Any], qkv_format: str, groups: Groups) -> None:
    """Otherwise the rotation could refuse an odd number of tokens, and on some ranks alone."""
    if arguments.get("layout") is None and all([arguments.get(name) is None for name in _LENGTHS]):
        tokens = _tokens(x, qkv_format)
        if (is_dynamo_compiling() or shards.waiting or shards.untraced) and _waits(tokens, groups.size, untraced=True):
            _refuse(tokens, groups)


def _refuse(tokens: int, groups: Groups) -> None:
    message = _message(tokens, "SequenceLayout(the whole length, cp_group), which is Transformer Engine's layout")
    if is_dynamo_compiling():
        raise ValueError(message)
    groups.refuse(message)


def _places_alike(call: AttentionCall, layout: SequenceLayout, groups: Groups) -> bool:
    try:
        return call.problem(groups).queries.places_like(layout._placement)
    except ValueError:
        return False


def _follows_a_layout(q: Tensor, tokens: int, groups: Groups) -> bool:
    """Whether the attention before this one had a layout, while one of this length is in use."""
    if not any((each.local_length, each._size) == (tokens, groups.size) for _, each in list(shards.held.values())):
        return False
    nodes: list[Any] = [q.grad_fn] if q.grad_fn else []
    for node in nodes:
        if isinstance(config := getattr(node, "config", None), AttentionConfig):
            return config.order not in (WHOLE, TWO_CHUNKS)
        if len(nodes) < _MOST_NODES and not hasattr(node, "layout"):  # which an unshard has
            nodes += [parent for parent, _ in node.next_functions if parent is not None and parent not in nodes]
    return False
