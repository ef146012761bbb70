"""Registers functions as `torch.ops.distfp8.*`, which the compiler treats as opaque."""

import functools
import hashlib
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from distfp8 import debug
from distfp8._torch import any_autocast_enabled, autocast_disabled, below_views, dispatch_modes, dispatch_modes_disabled
from distfp8.derivatives import refuse_compiled_double_backward

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("distfp8", "DEF")
ORDINARY = (Tensor, torch.nn.Parameter)  # any other type may want to see what is done to it
_PLAIN = frozenset((*ORDINARY, type(None)))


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


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """Hides eager work from dispatch modes, as an operation's body is hidden. A counter would count it twice."""
    if not dispatch_modes():
        return function(*args)
    with dispatch_modes_disabled():
        return function(*args)


def _shielded(run: Callable[..., Any], *args: Any) -> Any:
    # A result that autograd knew to be a view could not be changed in place by the user.
    with autocast_disabled(), below_views():
        return run(*args)


def _register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def dispatched(*args: Any) -> Any:
        if is_grad_enabled():
            refuse_compiled_double_backward()
        return _shielded(run, *args)

    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, dispatched, "CompositeExplicitAutograd")
    torch.library.register_fake(f"distfp8::{name}", fake, lib=_library)
    return getattr(torch.ops.distfp8, name).default


def operation(fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Turn an annotated function into an operation of its name. `fake` gives the results' shapes.

    An operation changes none of its positional arguments, and returns new contiguous tensors or None. Its body runs
    eagerly, even in a compiled graph, and outside `torch.autocast`. Keyword-only parameters serve eager callers alone.
    The dispatcher costs as much as a launch, so it is used only when something is watching it.
    """

    def register(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        run = debug.ranged(name)(function)
        registered = _register(name, _schema(function), run, fake)

        @functools.wraps(function)
        def call(*args: Any, **eager: Any) -> Any:
            if eager:
                return unwatched(_shielded, functools.partial(run, **eager), *args)
            if is_dynamo_compiling() or dispatch_modes() or type(args[0]) not in ORDINARY or args[0].is_meta:
                return registered(*args)
            return _shielded(run, *args)

        return cast(Function, call)

    return register


@functools.cache
def _source_digest() -> bytes:
    return hashlib.blake2b(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).digest()


class Config:
    """All that a pass depends on besides its tensors. It crosses an operation as a digest of its contents, since the
    compiler never makes text symbolic, and its disk cache stays right. Our source counts too, since another version
    may give the same pass other results."""

    by_digest: ClassVar[dict[str, Any]] = {}

    def __init__(self, contents: object) -> None:
        self.digest = hashlib.blake2b(repr(contents).encode(), digest_size=12, key=_source_digest()).hexdigest()
        self.by_digest.setdefault(self.digest, self)


Pass = Callable[..., Any]


def pass_operation(shapes: Callable[[Any, Any], Any], results: int, shows_views: bool = True) -> Callable[[Pass], Pass]:
    """As `operation`, for a function of a `Config`, a tuple of handles and a tuple of tensors, which returns up to so
    many. `shapes` makes the results from meta tensors. Traced code gives it the digest, and may run eagerly all the
    same: after a graph break the compiler takes or leaves each frame on its own.

    `shows_views=False` promises that no user gets a result to change in place, and saves a guard.
    """

    def register(function: Pass) -> Pass:
        run = debug.ranged(function.__name__)(function)

        def by_digest(digest: str, tensors: list[Any], handles: list[Any]) -> Any:
            found = run(Config.by_digest[digest], tuple(handles), tuple(tensors))
            return *found, *[None] * (results - len(found))

        def fake(digest: str, tensors: list[Any], _handles: list[Any]) -> Any:
            metas = [None if each is None else each.new_empty(each.shape, device="meta") for each in tensors]
            found = shapes(Config.by_digest[digest], tuple(metas))
            found = [None if each is None else tensors[0].new_empty(each.shape, dtype=each.dtype) for each in found]
            return *found, *[None] * (results - len(found))

        # Inductor takes an operation to run where its first tensor lies, and handles lie on the host.
        schema = f"(str config, Tensor?[] tensors, Tensor?[] handles) -> ({', '.join(['Tensor'] * results)})"
        registered = _register(function.__name__, schema, by_digest, fake)

        @functools.wraps(function)
        def call(config: Any, handles: Any, tensors: Any) -> Any:
            if is_dynamo_compiling():
                return registered(config, list(tensors), list(handles))
            if type(config) is str:
                return registered(config, tensors, handles)
            if dispatch_modes() or not _PLAIN.issuperset(map(type, tensors)) or tensors[0].is_meta:
                return registered(config.digest, tensors, handles)
            if any_autocast_enabled():
                return _shielded(run, config, handles, tensors)
            if not shows_views:
                return run(config, handles, tensors)
            with below_views():
                return run(config, handles, tensors)

        return call

    return register
