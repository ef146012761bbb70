"""Registers functions as `torch.ops.distfp8.*`, which the compiler treats as opaque."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("distfp8", "DEF")


def operation(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Turn an annotated function into an operation of its name. `fake` gives the results' shapes.

    An operation changes none of its arguments, and returns new contiguous tensors. Its body runs eagerly,
    even in a compiled graph, and outside `torch.autocast`.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_")

        @functools.wraps(function)
        def body(*args: Any, **kwargs: Any) -> Any:
            # A result that autograd knew to be a view could not be changed in place by the user.
            with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
                return function(*args, **kwargs)

        _library.define(
            name + torch.library.infer_schema(function, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag]
        )
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"distfp8::{name}", fake, lib=_library)
        return cast(Function, getattr(torch.ops.distfp8, name).default)

    return register
