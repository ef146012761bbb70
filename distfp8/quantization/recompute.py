"""Recognises the two halves of stock activation checkpointing, which announces neither.

Autograd numbers its nodes as it makes them, so the node that is running places a recompute in the forward.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from distfp8 import _torch
from distfp8._torch import sequence_number

_MARK = "_distfp8_replayed_regions"


class Origin(NamedTuple):
    number: int  # of the node that asked for the recompute
    reentrant: bool
    # Under a reentrant checkpoint, the autocast regions that its recompute has left so far, and the number of
    # the node of a checkpoint nested in it. The recompute's nodes may be counted by another thread.
    replayed_regions: list[Any]
    inner_number: int | None


def in_backward() -> bool:
    return _torch.graph_task_id() != -1


def running_functions(method: str) -> list[Any]:
    """The contexts of the autograd Functions whose `method` is on this thread's stack, outermost first."""
    contexts = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == method and code.co_varnames[:1] == ("ctx",):
            contexts.append(frame.f_locals.get("ctx"))
        frame = frame.f_back
    return [context for context in reversed(contexts) if isinstance(context, BackwardCFunction)]


def in_pipeline_call(*names: str) -> bool:
    """Whether one of these functions of torch's pipelining is among the callers."""
    frame: FrameType | None = sys._getframe(1) if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame is not None


def in_shape_inference() -> bool:
    """Whether a pipeline schedule is running its stage only to learn the shapes, on uninitialised memory."""
    return in_pipeline_call(*_torch.SHAPE_INFERENCE)


def first_running_number() -> int:
    """That of the outermost autograd Function whose forward is running, or else of the next node."""
    contexts: list[Any] = running_functions("forward")
    return _torch.node_number(contexts[0]) if contexts and contexts[0].next_functions else sequence_number()


def in_reentrant_forward() -> bool:
    """Whether gradients are off only because a Function will run this code again in its backward."""
    if torch.is_grad_enabled() or _torch.forward_ad_enabled() or torch.is_inference_mode_enabled():
        return False
    contexts = running_functions("forward")
    if not contexts or not contexts[0].next_functions:
        return False
    vars(contexts[0]).setdefault(_MARK, [])
    return True


def saving_hook() -> Any:
    """The innermost hook on saved tensors. Each non-reentrant checkpoint, and each recompute of one, has its own."""
    hooks = _torch.saved_tensor_hooks()
    return None if hooks is None else hooks[0]


def maybe_checkpointed() -> bool:
    return saving_hook() is not None or in_reentrant_forward()


def identity() -> tuple[Any, ...]:
    """Equal throughout one recompute, and for no two of them."""
    node = _torch.current_node()
    return _torch.graph_task_id(), None if node is None else _torch.node_number(node), saving_hook()


def origin() -> Origin:
    """Call inside a backward."""
    node = _torch.current_node()
    number = -1 if node is None else _torch.node_number(node)
    for context in running_functions("backward"):
        if _MARK in vars(context):
            return Origin(_torch.node_number(context), True, vars(context)[_MARK], None if node is context else number)
    return Origin(number, False, [], None)
