"""Adam's update, in FP32 whatever its tensors are stored in.

Our kernel takes dense tensors in one pass. In the reference, PyTorch's fused kernel does the arithmetic. That takes one
dtype, so other tensors are widened for it a piece at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import _torch
from distfp8.kernels import native

_PIECE = 1 << 24  # elements
_LOW, _HALF = 0xFFFF, 0x8000  # of the bits of an FP32 number that BF16 drops
# Odd numbers near 2**16 times the fractions of the golden ratio, √2, √3 and √7. Their multiples spread evenly.
_PER_STEP, _PER_ELEMENT = (40503, 27145, 47975), 42321


class Settings(NamedTuple):
    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool


class Operands(NamedTuple):
    weight: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None  # the weight in FP32, or as int16 the bits that a BF16 weight lacks
    step: Tensor  # FP32, with this one counted


def exact(weight: Tensor, master: Tensor | None) -> Tensor:
    """A weight that something else has changed, such as a load, overrules its master."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if master is None:
        return wide
    if master.dtype != torch.int16:
        return torch.where(master.to(weight.dtype) == weight, master, wide)
    # A step across the ends of the finite numbers' bits would give NaN.
    return torch.where((weight != 0) & weight.isfinite(), (wide.view(torch.int32) + master).view(torch.float32), wide)


def remainder(wide: Tensor, weight: Tensor) -> Tensor:
    """That leads from a BF16 `weight` to `wide`, or 0 if those are not neighbours."""
    steps = wide.view(torch.int32).long() - weight.float().view(torch.int32)
    return torch.where(steps.abs() <= _HALF, steps.clamp(max=_HALF - 1), 0).to(torch.int16)


def _truncated(wide: Tensor, nudge: Tensor | int) -> Tensor:
    """To BF16's values. A NaN's bits could carry over into a zero's."""
    return torch.where(wide.isnan(), wide, ((wide.view(torch.int32) + nudge) & ~_LOW).view(torch.float32))


def _store(target: Tensor, wide: Tensor, step: Tensor, role: int) -> None:
    """BF16 rounds stochastically. The draws follow from the step and the element's place, so replicas stay equal."""
    if target.dtype == torch.bfloat16:
        places = torch.arange(wide.numel(), dtype=torch.int32, device=wide.device).view(wide.shape)
        wide = _truncated(wide, (places * _PER_ELEMENT + step.int() * _PER_STEP[role]) & _LOW)
    target.copy_(wide)


def _pieces(operands: Operands) -> Iterator[Operands]:
    """Ranges of rows, which are views whatever the strides."""
    tensors = [None if each is None else torch.atleast_1d(each) for each in operands[:-1]]
    length = len(torch.atleast_1d(operands.weight))
    rows = max(1, _PIECE * length // operands.weight.numel())
    for start in range(0, length, rows):
        own: Any = [None if each is None else each[start : start + rows] for each in tensors]
        yield Operands._make([*own, operands.step])


def _fused(batch: Sequence[Operands], settings: Settings, divisor: Tensor | None) -> None:
    weights, gradients, firsts, seconds, _, steps = map(list, zip(*batch))
    if not settings.bias_correction:
        steps = [torch.full_like(steps[0], torch.inf)] * len(steps)
    kernel, (beta1, beta2) = _torch.fused_adamw_ if settings.decoupled else _torch.fused_adam_, settings.betas
    numbers: Any = {"lr": settings.lr, "weight_decay": settings.weight_decay, "eps": settings.eps}
    numbers |= {"beta1": beta1, "beta2": beta2, "amsgrad": False, "maximize": False, "grad_scale": divisor}
    kernel(weights, gradients, firsts, seconds, [], steps, **numbers)


def _widened(piece: Operands, settings: Settings, divisor: Tensor | None) -> None:
    weight, master, step = piece.weight, piece.master, piece.step
    wide = exact(weight, master).contiguous()
    gradient, *moments = (each.to(wide.dtype).contiguous() for each in piece[1:4])
    _fused([Operands(wide, gradient, moments[0], moments[1], None, step)], settings, divisor)
    for role, (stored, value) in enumerate(zip(piece[2:4], moments), 1):
        if stored is not value:
            _store(stored, value, step, role)
    if master is None:
        _store(weight, wide, step, 0)
    elif master.dtype == torch.int16:
        weight.copy_(_truncated(wide, _HALF))  # ties go away from zero, so that the remainder fits
        master.copy_(wide.view(torch.int32) - weight.float().view(torch.int32))
    else:
        weight.copy_(wide)
        master.copy_(wide)


def adam_reference(parameters: Sequence[Operands], settings: Settings, divisor: Tensor | None) -> None:
    direct = []
    for operands in parameters:
        if all([each.dtype == torch.float32 and each.is_contiguous() for each in operands[:4]]):
            direct.append(operands)
        else:
            for piece in _pieces(operands):
                _widened(piece, settings, divisor)
    if direct:
        _fused(direct, settings, divisor)


def _kind(operands: Operands) -> tuple[torch.dtype, ...]:
    """The dtypes by which they share a launch, or none if the kernel cannot take them."""
    tensors = [each for each in operands[:-1] if each is not None]
    fits = all([each.is_contiguous() for each in tensors]) and all(map(native.runs_kernels, operands[:2]))
    return tuple([each.dtype for each in tensors]) if fits else ()


def _launch(batch: list[Operands], kind: tuple[torch.dtype, ...], settings: Settings, divisor: Tensor | None) -> None:
    tensors = [(*map(native.address, each), each.weight.numel()) for each in batch]
    types, lr = (*[native.TYPES[dtype] for dtype in kind[:4]], torch.int16 in kind), settings.lr
    number, rate = (0.0, lr.data_ptr()) if isinstance(lr, Tensor) else (lr, 0)
    numbers = number, *settings.betas, *settings[2:], rate, native.address(divisor)
    native.kernels.adam(tensors, types, numbers, native.stream(batch[0].weight))
    torch.autograd.graph.increment_version([each.weight for each in batch])


def adam(parameters: Sequence[Operands], settings: Settings, divisor: Tensor | None = None) -> None:
    """One step on one device, in place. The gradients count as divided by `divisor`, and some are left so. That and a
    rate that is a tensor are FP32."""
    batches = defaultdict[tuple[torch.dtype, ...], list[Operands]](list)
    for operands in parameters:
        if operands.weight.numel():
            batches[_kind(operands)].append(operands)
    for kind, batch in batches.items():
        _launch(batch, kind, settings, divisor) if kind else adam_reference(batch, settings, divisor)
