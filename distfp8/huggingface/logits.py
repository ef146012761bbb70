"""Logits that are computed only if something reads them.

A model's own forward makes them, scales or caps them, and hands them to its loss. They note those steps, so the loss
can take them a chunk at a time, whatever the family.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distfp8 import _torch

Step = Callable[[Tensor], Tensor]

_DESCRIBING = {"size", "dim", "numel", "is_floating_point", "is_complex", "element_size", "__len__", "__hash__"}
_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_cuda", "is_cpu", "is_meta"}
_BY_NUMBER = {"mul", "__mul__", "__rmul__", "div", "true_divide", "__truediv__"}


class Logits(Tensor):
    source: Any  # which computes them
    steps: tuple[Step, ...]  # on each element
    _result: Tensor | None

    def __new__(cls, shape: Any, dtype: torch.dtype, device: torch.device, *_: Any) -> "Logits":
        return _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, _shape: Any, _dtype: Any, _device: Any, source: Any, steps: tuple[Step, ...] = ()) -> None:
        self.source, self.steps, self._result = source, steps, None

    def _then(self, *steps: Step, dtype: torch.dtype | None = None) -> "Logits":
        return Logits(self.shape, dtype or self.dtype, self.device, self.source, self.steps + steps)

    @property
    def computed(self) -> bool:
        """And so perhaps changed in place."""
        return self._result is not None

    def _read(self) -> Tensor:
        if self._result is None:
            self._result = self.source.logits(self.steps, self.dtype)
        return self._result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (first, *rest) = getattr(func, "__name__", ""), args or (None,)
        if name in _DESCRIBING or (name == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
            with _torch.subclass_functions_disabled():
                return func(*args, **kwargs or {})
        if isinstance(first, Logits) and not kwargs and not first.computed:
            if name in _BY_NUMBER and isinstance(rest[0], int | float):
                return first._then(lambda values: func(values, *rest))
            if name == "tanh":
                return first._then(torch.tanh)
            if name in ("float", "contiguous", "clone"):
                return first._then(dtype=torch.float32 if name == "float" else None)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(Logits, Logits._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)
