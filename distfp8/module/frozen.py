"""Frozen weights that the device holds in FP8 alone, while their own values wait on the host.

The parameter stays the same object, with its shape, dtype and device. Whatever asks for its values brings them back
first, so that merging, saving and loading need to know nothing. The next forward in FP8 casts it again.

A cast is scaled by the weights' own amax, whether or not it is kept. So no result depends on when they were read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distfp8 import _torch
from distfp8.kernels.quantizer import Quantizer
from distfp8.quantization.recompute import in_backward
from distfp8.quantization.slots import WEIGHT, capturing
from distfp8.quantization.stored import Storage
from distfp8.settings import notice

_READ_NO_VALUES = {
    *(
        "shape",
        "ndim",
        "size",
        "dim",
        "numel",
        "nelement",
        "__len__",
        "layout",
        "is_sparse",
        "is_nested",
        "is_quantized",
    ),
    *("dtype", "itemsize", "nbytes", "element_size", "is_floating_point", "is_complex"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta"),
    *("grad", "grad_fn", "is_leaf", "requires_grad", "requires_grad_"),
}
_PATIENCE = 3  # casts in a row that each serve one forward


class Cast(NamedTuple):
    data: Tensor
    scale_inv: Tensor


class Offloaded(nn.Parameter):
    """Its memory is one NaN, so that nothing could read it unnoticed."""

    _holder: "Frozen"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _READ_NO_VALUES:
            with _torch.subclass_functions_disabled():
                return func(*args, **kwargs or {})
        for each in _torch.tree_flatten((args, kwargs))[0]:
            _restore(each)
        return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return _restore(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore(self).__reduce_ex__(protocol)


def _restore(weight: Any) -> Any:
    if type(weight) is Offloaded:
        weight._holder.restore()
    return weight


def _weights(linears: Sequence[Any]) -> list[Any]:
    return [each._parameters.get("weight") for each in linears]


def _cast(weights: list[Any], quantizer: Quantizer) -> Cast:
    with torch.inference_mode(False), torch.no_grad():
        data, scale_inv = Storage(quantizer, False).quantized(torch.cat(weights))
        return Cast(data.contiguous(), scale_inv)


def _part(cast: Cast, weights: list[Any], index: int, height: int | None) -> Cast:
    (data, scale_inv), start, rows = cast, sum(map(len, weights[:index])), len(weights[index])
    if height:
        scale_inv = scale_inv[:, start // height : -(-(start + rows) // height)].contiguous()
    return Cast(data[start : start + rows], scale_inv)


class Frozen:
    """The weights of converted linears that may share a GEMM, and so a cast."""

    def __init__(self, linears: Sequence[Any]) -> None:
        self._linears = list(linears)
        self._held: list[tuple[Any, Tensor]] = []  # each parameter, with its values
        self._cast: Cast | None = None
        self._quantizer: Any = None  # of the latest forward, if that took a cast
        self._served = 0  # forwards since the cast, counted for each linear
        self._wasted = 0
        for each in linears:
            each._projections[0].frozen = self

    def __getstate__(self) -> dict[str, Any]:
        self.restore()
        return vars(self)

    def restore(self) -> None:
        """All are on the device before any changes, in case there is no room."""
        with torch.inference_mode(False):
            restored = [(weight, values.to(weight.device)) for weight, values in self._held]
            for weight, values in restored:
                weight.__class__ = nn.Parameter
                weight.data = values
                del weight._holder
        if restored:
            self._wasted = self._wasted + 1 if self._served <= len(restored) else 0
            if self._wasted == _PATIENCE:
                notice("frozen weights that are read or changed between all forwards stay on their device.")
        self._held, self._cast, self._served = [], None, 0

    def _can_cast(self, weights: list[Any], quantizer: Quantizer) -> bool:
        if not all([type(each) is nn.Parameter and not each.requires_grad for each in weights]):
            return False
        if _torch.dispatch_modes() or _torch.transforms_active():
            return False
        if len({(each.dtype, each.device, each.shape[1:]) for each in weights}) > 1 or weights[0].is_meta:
            return False
        whole_blocks = not any([len(each) % (quantizer.block_height or 1) for each in weights[:-1]])
        return whole_blocks and not any([each._is_fsdp_managed_module for each in self._linears])

    def _can_hold(self, weights: list[Any]) -> bool:
        """An alias of a weight, or a graph that has saved it, would go on with other memory than its own."""
        if capturing():
            self._wasted = _PATIENCE  # the graph has their addresses
        if self._wasted >= _PATIENCE or len(set(map(id, weights))) < len(weights):
            return False
        return all(map(_torch.owns_its_memory, weights))

    def _hold(self, weights: list[Any], quantizer: Quantizer) -> Cast:
        cast = _cast(weights, quantizer)
        with torch.inference_mode(False), torch.no_grad():
            held = [(each, each.data.cpu()) for each in weights]
            for weight in weights:
                weight.data = weight.new_full((), torch.nan).expand(weight.shape)
                weight.__class__, weight._holder = Offloaded, self
        self._cast, self._held = cast, held
        return cast

    def _is_current(self, weights: list[Any], quantizer: Quantizer | None) -> bool:
        same = all([now is then and not now.requires_grad for now, (then, _) in zip(weights, self._held)])
        return same and quantizer == self._quantizer

    def cast_of(self, linears: Sequence[Any]) -> Cast | None:
        """Of all its linears, or of one. A recompute takes a cast if its forward did."""
        precision, weights, forward = linears[0]._mode().precision, _weights(self._linears), not in_backward()
        quantizer = (
            None if precision is None or precision.override == "high_precision" else precision.quantizers[WEIGHT]
        )
        if len(linears) > 1 and list(linears) != self._linears:
            quantizer = None
        if (cast := self._cast) is None or not self._is_current(weights, quantizer):
            for each in weights:
                _restore(each)
            if self._cast is not None:
                self.restore()
            cast = None
            if quantizer is not None and (forward or self._quantizer) and self._can_cast(weights, quantizer):
                if self._can_hold(weights):
                    cast = self._hold(weights, quantizer)
                elif precision.delayed:  # under any other recipe, the linear makes the same cast itself
                    cast = _cast(weights, quantizer)
        if forward or cast is not None:
            self._quantizer = None if cast is None else quantizer
        if cast is None:
            return None
        if self._cast is not None:
            if capturing():
                raise RuntimeError("A CUDA graph cannot follow frozen weights in FP8. Give prepare fp8_frozen=False.")
            self._served += forward * len(linears)
        if len(linears) == len(weights):
            return cast
        return _part(cast, weights, self._linears.index(linears[0]), self._quantizer.block_height)

    @torch.compiler.disable
    def give_up(self) -> None:
        self.restore()
        self._wasted = _PATIENCE


def cast_of(linears: Sequence[Any]) -> Cast | None:
    """Of the weights of these converted linears, one below the other. If None, they have their values."""
    holders = [each._projections[0].frozen for each in linears]
    if torch.compiler.is_compiling():
        for each in holders:
            if each is not None and each._cast is not None:
                each.give_up()
        return None
    if holders[0] is not None and (cast := holders[0].cast_of(linears)) is not None:
        return cast
    for each in _weights(linears):
        _restore(each)
    return None
