"""A weight that crossed FSDP2's all-gather in FP8."""

from typing import Any

import torch
from torch import Tensor

from distfp8 import _torch
from distfp8._torch import is_mutating
from distfp8.kernels.matrix import E4M3, dequantized
from distfp8.kernels.quantizer import Quantizer

_aten = torch.ops.aten
_VIEWS = (_aten.detach.default, _aten.alias.default, _aten.view.default, _aten.as_strided.default)
_LIKES = (_aten.empty_like.default, _aten.zeros_like.default)  # FSDP2 may ask for these once it has freed the memory


class GatheredWeight(Tensor):
    """It claims the parameter's dtype, so that autograd keeps its gradient in that. A linear multiplies by its
    `payload`, and any other operation sees the values that they stand for."""

    payload: Tensor  # E4M3 as uint8, in memory that FSDP2 frees and refills
    scale_inv: Tensor
    quantizer: Quantizer  # by which it was cast
    __torch_function__ = _torch.disabled_torch_function  # type: ignore[assignment]

    def __new__(cls, payload: Tensor, scale_inv: Tensor, quantizer: Quantizer, dtype: torch.dtype) -> "GatheredWeight":
        return _torch.make_wrapper_subclass(cls, payload.shape, payload.stride(), dtype=dtype, device=payload.device)

    def __init__(self, payload: Tensor, scale_inv: Tensor, quantizer: Quantizer, dtype: torch.dtype) -> None:
        self.payload, self.scale_inv, self.quantizer = payload, scale_inv, quantizer

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({list(self.shape)}, {self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Quantizer, torch.dtype]]:
        return ["payload", "scale_inv"], (self.quantizer, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], rest: tuple[Quantizer, torch.dtype], *_: Any
    ) -> "GatheredWeight":
        return GatheredWeight(inner["payload"], inner["scale_inv"], *rest)

    def _with(self, payload: Tensor) -> "GatheredWeight":
        return GatheredWeight(payload, self.scale_inv, self.quantizer, self.dtype)

    def _shares_scale(self, other: Tensor) -> bool:
        """A trace cannot tell, and there only a layer joins its own split parameters."""
        traced = type(self.scale_inv) is not Tensor
        return isinstance(other, GatheredWeight) and (traced or other.scale_inv is self.scale_inv)

    def _values(self) -> Tensor:
        return dequantized(self.payload.view(E4M3), self.scale_inv, self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in _VIEWS:
            return first._with(func(first.payload, *args[1:], **kwargs))
        if func in _LIKES:
            return func(first.payload, **(kwargs | {"dtype": kwargs.get("dtype") or first.dtype}))
        if func is _aten.cat.default and isinstance(first[0], cls) and all(map(first[0]._shares_scale, first)):
            return first[0]._with(func([part.payload for part in first], *args[1:], **kwargs))
        if is_mutating(func) and isinstance(first, cls):
            raise RuntimeError(f"{func} cannot change a weight that was gathered in FP8. Call reshard() first.")
        args, kwargs = _torch.tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)
