"""Delayed scaling's update, for many slots at once.

A slot's state is one FP32 vector: the pending amax, the scale, then the amax history, newest first.
An amax of 0 means that the slot was idle, and Inf that its step overflowed. Neither enters the history.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8._torch import foreach_copy_
from distfp8.kernels import native
from distfp8.kernels.attention.rows import uploaded
from distfp8.kernels.matrix import scale_for, usable
from distfp8.settings import UNFUSED_FP8_UPDATE

PENDING, SCALE, HISTORY = 0, 1, 2


class Rule(NamedTuple):
    history_length: int
    fp8_max: tuple[float, float]  # of forward tensors, and of gradients
    margin: float
    amax_algorithm: str | Callable[[Tensor], Tensor]
    scale_algorithm: Callable[[Tensor, Tensor, float], Tensor] | None

    def limit(self, gradient: bool) -> float:
        return self.fp8_max[gradient] / 2.0**self.margin


class Entry(NamedTuple):
    state: Tensor
    position: int  # in the vectors of amaxes and old scales
    gradient: bool


def _per_slot(name: str, result: Tensor, like: Tensor) -> Tensor:
    result = torch.as_tensor(result, dtype=like.dtype, device=like.device)
    if result.numel() != len(like):
        raise ValueError(
            f"{name} returned shape {list(result.shape)}. It must give one value for each of {len(like)} tensors."
        )
    return result.reshape(-1)


def _updated(states: Tensor, amaxes: Tensor, rule: Rule, gradient: bool) -> Tensor:
    old_scales = states[:, SCALE]
    history = torch.cat([amaxes[:, None], states[:, HISTORY:-1]], dim=1)
    if callable(rule.amax_algorithm):  # it sees [length, slots]: the new amax, then the rest from the oldest
        chosen = _per_slot("amax_compute_algo", rule.amax_algorithm(history.flip(1).roll(1, 1).t()), amaxes)
    else:
        chosen = history.amax(1) if rule.amax_algorithm == "max" else amaxes
    if rule.scale_algorithm is None:
        scales = torch.where(usable(chosen), scale_for(chosen, rule.limit(gradient)), old_scales)
    else:
        scales = rule.scale_algorithm(chosen, old_scales.clone(), rule.fp8_max[gradient])
        scales = _per_slot("scaling_factor_compute_algo", scales, amaxes)
        scales = torch.where(usable(scales), scales, old_scales)
    kept = torch.where(usable(amaxes)[:, None], torch.cat([scales[:, None], history], dim=1), states[:, SCALE:])
    return torch.cat([torch.zeros_like(amaxes)[:, None], kept], dim=1)


class ScaleUpdate:
    """The update of a fixed set of slots on one device, under one rule."""

    def __init__(self, entries: Sequence[Entry], rule: Rule) -> None:
        self._entries, self._rule = entries, rule
        forward = [entry for entry in entries if not entry.gradient]
        ordered = forward + [entry for entry in entries if entry.gradient]
        rows = [(entry.state.data_ptr(), entry.position, entry.gradient) for entry in ordered]
        self._table = uploaded(torch.tensor(rows, dtype=torch.int64, device="cpu"), entries[0].state.device)
        self._positions = self._table[: len(forward), 1], self._table[len(forward) :, 1]

    def reference(self, amaxes: Tensor | None, old_scales: Tensor) -> None:
        for gradient, positions in zip((False, True), self._positions):
            if states := [entry.state for entry in self._entries if entry.gradient == gradient]:
                stacked = torch.stack(states)
                old_scales[positions] = stacked[:, SCALE]
                own = stacked[:, PENDING] if amaxes is None else amaxes[positions]
                foreach_copy_(states, _updated(stacked, own, self._rule, gradient).unbind())

    def __call__(self, amaxes: Tensor | None, old_scales: Tensor, start: int = 0) -> None:
        """Fold `amaxes` in, or else the pending ones. Clear those, and leave the scales that were replaced in
        `old_scales`, from `start` on."""
        rule = self._rule
        custom = callable(rule.amax_algorithm) or rule.scale_algorithm is not None
        if custom or UNFUSED_FP8_UPDATE() or not native.runs_kernels(old_scales):
            return self.reference(amaxes, old_scales[start:])
        native.kernels.update_scales(
            self._table.data_ptr(),
            len(self._entries),
            native.address(amaxes),
            old_scales.data_ptr() + 4 * start,
            rule.history_length,
            rule.amax_algorithm == "most_recent",
            rule.limit(gradient=False),
            rule.limit(gradient=True),
            native.stream(old_scales),
        )
