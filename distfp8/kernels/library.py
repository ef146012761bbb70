"""Registers functions as `torch.ops.distfp8.*`, which the compiler treats as opaque."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _AutoDispatchBelowADInplaceOrView,
    _DisableAutocast,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from distfp8 import debug
from distfp8.derivatives import refuse_compiled_double_backward

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("distfp8", "DEF")
ORDINARY = (Tensor, torch.nn.Parameter)  # any other type may want to see what is done to it


def _schema(function: Callable[..., Any]) -> str:
    """Of the positional parameters. A result that may be None is a plain Tensor there, as in PyTorch's own schemas."""
    signature = inspect.signature(function)
    result: Any = signature.return_annotation
    if typing.get_origin(result) is tuple:
        result = tuple.__class_getitem__((Tensor,) * len(typing.get_args(result)))
    positional = [each for each in signature.parameters.values() if each.kind is not each.KEYWORD_ONLY]

    def prototype() -> None: ...

    vars(prototype)["__signature__"] = inspect.Signature(positional, return_annotation=result)
    return torch.library.infer_schema(prototype, mutates_args=())


def unwatched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hides eager work from dispatch modes, as an operation's body is hidden. A counter would count it twice."""
    if not _len_torch_dispatch_stack():
        return function(*args, **kwargs)
    with _disable_current_modes():
        return function(*args, **kwargs)


def operation(fake: Callable[..., Any], *, shows_views: bool = True) -> Callable[[Function], Function]:
    """Turn an annotated function into an operation of its name. `fake` gives the results' shapes.

    An operation changes none of its positional arguments, and returns new contiguous tensors or None. Its body runs
    eagerly, even in a compiled graph, and outside `torch.autocast`. Keyword-only parameters serve eager callers alone.
    The dispatcher costs as much as a launch, so it is used only when something is watching it.
    `shows_views=False` promises that no result which a user sees is a view, and saves a guard.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_")

        _library.define(name + _schema(function), tags=[torch.Tag.pt2_compliant_tag])
        run = debug.ranged(name)(function)
        torch.library.register_fake(f"distfp8::{name}", fake, lib=_library)
        registered = getattr(torch.ops.distfp8, name).default

        def body(*args: Any, **eager: Any) -> Any:
            # A result that autograd knew to be a view could not be changed in place by the user.
            with _DisableAutocast(), _AutoDispatchBelowADInplaceOrView():
                return run(*args, **eager)

        def dispatched(*args: Any, **eager: Any) -> Any:
            if is_grad_enabled():
                refuse_compiled_double_backward()
            return body(*args, **eager)

        def call(*args: Any) -> Any:
            first = args[0]
            if is_dynamo_compiling() or _len_torch_dispatch_stack() or type(first) not in ORDINARY or first.is_meta:
                return registered(*args)
            if _is_any_autocast_enabled():
                return body(*args)
            if shows_views or is_grad_enabled():
                with _AutoDispatchBelowADInplaceOrView():
                    return run(*args)
            return run(*args)

        def call_with_keywords(*args: Any, **eager: Any) -> Any:
            return unwatched(body, *args, **eager) if eager else call(*args)

        _library.impl(name, dispatched, "CompositeExplicitAutograd")
        return cast(Function, functools.wraps(function)(call_with_keywords if function.__kwdefaults__ else call))

    return register
