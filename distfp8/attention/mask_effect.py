"""Whether a mask hides a key that the mask type shows. If it hides none, attention leaves it out and stays fast.

Reading a mask on a GPU makes the host wait, so a layer reads only its first few, and each of them once. If none of
those hid anything, a later mask that the batch shares is left out too, and the device asserts that this was right.
Any other is applied unread.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distfp8._torch import assert_async, version_of
from distfp8.context_parallel.groups import Groups
from distfp8.kernels.library import operation
from userbuffers.workspace import Workspace

READS = 3
_CHANGED = (
    "distfp8: attention_mask hides keys that attn_mask_type shows, which this layer's first masks did not. "
    "Pass attn_mask_type='arbitrary', or give lengths in place of the mask."
)
_INVERTED = "attention_mask hides every key that attn_mask_type shows. True must mean hidden: invert it, or drop it."


class _Reading(NamedTuple):
    view: tuple[object, ...]  # of the storage, with its version
    matters: bool


_readings = WeakIdKeyDictionary()  # by storage, and then by band
_met: dict[int, list[_Reading]] = defaultdict(list)  # by layer, its first masks'


def _any_shown(mask: Tensor, band: list[int]) -> Tensor:
    left, right, *offsets = band
    found = []
    for part, offset in zip(mask.tensor_split(len(offsets), -2), offsets):
        part = part if right < 0 else part.tril(offset + right)
        found.append((part if left < 0 else part.triu(offset - left)).any())
    return found[0] if len(found) == 1 else torch.stack(found).any()


def _on_host(mask: Tensor) -> bool:
    return mask.is_cpu


def _read(mask: Tensor, band: list[int], refuse: Callable[[str], None]) -> bool:
    matters = bool(_any_shown(mask, band))
    if matters and mask.shape[-2] > 1 and not _any_shown(~mask, band):
        refuse(_INVERTED)
    return matters


def _without_waiting(mask: Tensor, band: list[int], layer: int, usable: bool, refuse: Callable[[str], None]) -> bool:
    view = (mask.storage_offset(), mask.shape, mask.stride(), None if mask.is_inference() else version_of(mask))
    known, met = _readings.setdefault(mask.untyped_storage(), {}), _met[layer]
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    reading = known.get(tuple(band))
    if reading is None or reading.view != view:
        reading = None
        if _on_host(mask) or (len(met) < READS and not capturing):
            reading = known[tuple(band)] = _Reading(view, _read(mask, band, refuse))
    if reading is not None and len(met) < READS and not any(each is reading for each in met):
        met.append(reading)
    if reading is not None and (reading.matters or not capturing):
        matters = reading.matters
    else:
        shared = all(size == 1 or stride == 0 for size, stride in zip(mask.shape[:-2], mask.stride()))
        matters = usable and not (shared and met and not any(each.matters for each in met))
    # Also if it was read: a broadcast or a graph's replay changes a tensor without a trace.
    if not matters and not _on_host(mask):
        assert_async(_any_shown(mask, band).logical_not(), _CHANGED)
    return matters


@operation(lambda *_: torch.empty((), dtype=torch.bool, device="cpu"))
def mask_matters(mask: Tensor, band: list[int], layer: Tensor | None, refusal: str, groups: list[int]) -> Tensor:
    """The answer, on the host. `band` is the window, then for each equal part of the rows, its first query's position
    less the first key's. `layer` is a handle, if attention runs on a GPU.

    A `refusal` says why the mask cannot be applied. It is raised on all ranks of the `groups` if the mask matters.
    """
    a2a_group, ring, *_ = *map(Workspace.from_handle, groups), None, None
    refuse = Groups(a2a_group, ring).refuse
    if layer is None:
        matters = _read(mask, band, refuse)
    else:
        matters = _without_waiting(mask, band, int(layer), not refusal, refuse)
    if matters and refusal:
        refuse(refusal)
    return torch.tensor(matters, device="cpu")
