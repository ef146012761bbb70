"""A weight that crossed FSDP2's all-gather in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distfp8.kernels.matrix import E4M3, dequantized

_aten = torch.ops.aten
_VIEWS = (_aten.detach.default, _aten.alias.default, _aten.view.default, _aten.as_strided.default)
_LIKES = (_aten.empty_like.default, _aten.zeros_like.default)  # FSDP2 may ask for these once it has freed the memory


class GatheredWeight(Tensor):
    """It claims the parameter's dtype, so that autograd keeps its gradient in that. A linear multiplies by its
    `octets`, and any other operation sees the values that they stand for."""

    octets: Tensor  # E4M3 as uint8, in memory that FSDP2 frees and refills
    scale_inv: Tensor
    spec: str  # how it was cast
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, octets: Tensor, scale_inv: Tensor, spec: str, dtype: torch.dtype) -> "GatheredWeight":
        return Tensor._make_wrapper_subclass(cls, octets.shape, octets.stride(), dtype=dtype, device=octets.device)

    def __init__(self, octets: Tensor, scale_inv: Tensor, spec: str, dtype: torch.dtype) -> None:
        self.octets, self.scale_inv, self.spec = octets, scale_inv, spec

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({list(self.shape)}, {self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["octets", "scale_inv"], (self.spec, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: tuple[str, torch.dtype], *_: Any) -> "GatheredWeight":
        return GatheredWeight(inner["octets"], inner["scale_inv"], *rest)

    def _with(self, octets: Tensor) -> "GatheredWeight":
        return GatheredWeight(octets, self.scale_inv, self.spec, self.dtype)

    def _shares_scale(self, other: Tensor) -> bool:
        """A trace cannot tell, and there only a layer joins its own split parameters."""
        traced = type(self.scale_inv) is not Tensor
        return isinstance(other, GatheredWeight) and (traced or other.scale_inv is self.scale_inv)

    def _values(self) -> Tensor:
        return dequantized(self.octets.view(E4M3), self.scale_inv).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in _VIEWS:
            return first._with(func(first.octets, *args[1:], **kwargs))
        if func in _LIKES:
            return func(first.octets, **(kwargs | {"dtype": kwargs.get("dtype") or first.dtype}))
        if func is _aten.cat.default and isinstance(first[0], cls) and all(map(first[0]._shares_scale, first)):
            return first[0]._with(func([part.octets for part in first], *args[1:], **kwargs))
        if func._schema.is_mutable and isinstance(first, cls):
            raise RuntimeError(f"{func} cannot change a weight that was gathered in FP8. Call reshard() first.")
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)
