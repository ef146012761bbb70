"""NVTX ranges, and the log of what each layer chose. Both are decided on import, so that off they cost nothing."""

import functools
import logging
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from distfp8 import settings
from distfp8._torch import class_name

Function = TypeVar("Function", bound=Callable[..., Any])

RANGES = settings.NVTX_ENABLED()
LEVEL = int(settings.DEBUG_LEVEL()) if settings.DEBUG() else 0

_logger = logging.getLogger("distfp8.debug")
if LEVEL:
    _logger.addHandler(logging.StreamHandler())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


class _Place(NamedTuple):
    path: tuple[str, ...] = ()  # the names of the running layers, outermost first
    number: int | None = None  # the innermost `layer_number` among them


class _Running(threading.local):
    place = _Place()
    layer: object = None


_running = _Running()
_places: dict[Hashable, _Place] = {}
_chosen: set[str] = set()
_logged: set[str] = set()


@contextmanager
def _range(name: str) -> Iterator[None]:
    """For Nsight and for torch's profiler."""
    with torch.profiler.record_function(name):
        if torch.version.cuda is None:
            yield
        else:
            with torch.cuda.nvtx.range("{}", name):
                yield


def ranged(name: str) -> Callable[[Function], Function]:
    """Puts a range around each call that the compiler is not tracing."""

    def decorate(function: Function) -> Function:
        if not RANGES:
            return function

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            with _range(f"distfp8.{name}"):
                return function(*args, **kwargs)

        return cast(Function, call)

    return decorate


def layer_call(method: Function) -> Function:
    """For a way into a layer: it gets a range, and the choices made inside it are logged under the layer's name."""
    if not (RANGES or LEVEL):
        return method

    @functools.wraps(method)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _running.layer is layer:
            return method(layer, *args, **kwargs)
        outer, place = _running.layer, _running.place
        name, number = getattr(layer, "name", None) or class_name(layer), getattr(layer, "layer_number", None)
        _running.layer, _running.place = layer, _Place((*place.path, name), place.number if number is None else number)
        try:
            return ranged(name)(method)(layer, *args, **kwargs)
        finally:
            _running.layer, _running.place = outer, place

    return cast(Function, call)


def chose(choice: str, why: str = "", subject: Hashable = None) -> None:
    """Logs a choice once. Call it `if LEVEL`. A backward finds its layer by the `subject` that its forward named."""
    if is_dynamo_compiling():
        return
    place = _running.place
    if subject is not None:
        place = _places[subject] = place if place.path else _places.get(subject, place)
    if not place.path and choice in _chosen:  # a backward that repeats its forward's choice
        return
    _chosen.add(choice)
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    if settings.PRINT_RANK() not in (-1, rank):
        return
    if place.number is not None and settings.PRINT_LAYER_NUMBER() not in (-1, place.number):
        return
    where = [f"rank {rank}", "" if place.number is None else f"layer {place.number}", ".".join(place.path)]
    message = f"distfp8 [{', '.join(filter(None, where))}]: {choice}" + (f" ({why})" if why and LEVEL > 1 else "")
    if message not in _logged:
        _logged.add(message)
        _logger.info("%s", message)
