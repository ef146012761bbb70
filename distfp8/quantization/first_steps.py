"""Delayed scaling before a tensor has a history: each cast finds the tensor's amax, and `first_scale` of it.

Whether a step's amax was usable is known only on the device, and the host never waits for it. So the device chooses
between the stored scale and the first one, until the host has heard that there is a history. Both ways give the same
bits from then on, so it does not matter when it hears.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.update_scales import HISTORY, SCALE
from distfp8.quantization.agreement import SAME_CALLS, state
from distfp8.quantization.slots import Slot
from userbuffers.workspace import Workspace


class Scale(NamedTuple):
    """What delayed scaling gives one cast. With neither of the first two, the cast goes by its own amax."""

    stored: Tensor | None = None
    provisional: Tensor | None = None  # as `provisional_scale` gives it
    record: Tensor | None = None  # is raised to the amax


CURRENT = Scale()


def provisional_scale(slot: Slot, device: torch.device) -> Tensor:
    """A copy of the slot's scale, or 0 if no amax has gone into it."""
    if slot.state is None:
        slot.refuse_capture("has no scales yet")
        return _zero(device)
    scale = slot.state[SCALE]
    return (scale.clone() if slot.fitted else scale * (slot.state[HISTORY] > 0)).to(device)


@functools.cache
def _zero(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), dtype=torch.float32, device=device)


def report(slots: Sequence[Slot]) -> None:
    """After an update of `slots`, which are on one device: send the host their newest amaxes."""
    waiting = {slot: slot.state[HISTORY] for slot in slots if not is_fitted(slot) and slot.state is not None}
    if new := [slot for slot in waiting if slot.report is None]:
        with torch.inference_mode(False):
            room = torch.zeros(len(new), dtype=torch.float32, device="cpu", pin_memory=waiting[new[0]].is_cuda)
            for slot, place in zip(new, room.unbind()):
                slot.report = place
    for slot, newest in waiting.items():
        assert slot.report is not None
        slot.report.copy_(newest, non_blocking=True)


def is_fitted(slot: Slot) -> bool:
    """As far as the host has heard. A report only ever leaves 0, so it can be read while a copy is on its way."""
    if not slot.fitted and slot.report is not None:
        slot.fitted = slot.report.item() > 0
    return slot.fitted


def agree_if_fitted(slots: Sequence[Slot], workspaces: Sequence[Workspace], doing: str) -> bool:
    """Collective: whether all ranks have heard of all `slots`. Ranks that communicate must change over together."""
    unsure = int(not all(map(is_fitted, slots)))
    for workspace in workspaces:
        unsure = state(workspace, f"the first scales {doing}", SAME_CALLS, unsure)
    for slot in () if unsure else slots:
        slot.agreed = True
    return not unsure
