"""Delayed scaling's state and cached weights: one slot for each tensor that a layer casts.

Slots are numbered as their layers are built, so ranks that build the same layers agree on the numbers
whichever of them they run. A slot outlives its layer, without its state.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.update_scales import HISTORY, PENDING, SCALE
from distfp8.quantization.agreement import handle_for
from distfp8.recipe import DelayedScaling
from distfp8.settings import notice
from userbuffers._torch import is_capturing

INPUT, WEIGHT, GRADIENT = range(3)  # a linear's slots
STATE_KEYS = ("scale", "amax", "amax_history", "steps")


def capturing() -> bool:
    """Whether a CUDA graph is recording. Its replays will repeat nothing that the host does now."""
    return torch.cuda.is_initialized() and is_capturing()


class _Views(NamedTuple):
    state: Tensor
    layout: tuple[torch.device, int]
    scale: Tensor
    pending: Tensor


@dataclass(eq=False, repr=False)
class Slot:
    label: str  # compared across ranks, to catch layers that were built in another order
    gradient: bool
    groups: tuple[int, ...] = ()  # handles of the workspaces over which the amax is reduced by default
    alive: bool = True
    recipe: DelayedScaling | None = None  # of its latest forward on this rank
    state: Tensor | None = None  # as kernels/update_scales.py lays it out
    steps: int = 0  # updates that followed a use on this rank
    touched: bool = False  # used since the last update
    fitted: bool = False  # the host has heard that an amax has gone into the scale
    agreed: bool = False  # and that its peers have heard so too
    report: Tensor | None = None  # where it will hear: host memory, to which the device copies the newest amax
    linear: tuple["Slot", ...] = ()  # its linear's three, which are updated together
    past: deque[Any] = field(default_factory=deque)  # its latest `ScalingStep`s, for recomputes
    forgotten: int = 0  # the number of the autograd node at which the steps before those ended
    cache: Any = None  # of a weight: what its first microbatch kept
    layer: Callable[[], Any] | None = None  # of a weight: a weak reference to the module that holds its parameters
    parameter_names: Sequence[str] = ()
    rehearsed: bool = False  # for a graph's sake, which in training holds only steady steps
    graphed: bool = False  # a CUDA graph of a whole step holds the state's address
    binding: Any = None  # the `Binding` of a layer that has a recipe of its own
    dry: bool = False  # of an input: the latest forward ran only for its shapes, and so will its backward
    _views: _Views | None = None

    def prepare(self, device: torch.device, history_length: int) -> Tensor:
        """The state on `device`, with its history cut or padded to the length."""
        old = self.state
        if old is not None and old.device == device and len(old) == HISTORY + history_length:
            return old
        self.refuse_capture("has no state for this recipe and device yet")
        with torch.inference_mode(False):
            state = torch.zeros(HISTORY + history_length, dtype=torch.float32, device=device)
            if old is None:
                state[SCALE].fill_(1)
            else:
                state[: len(old)] = old[: len(state)]
        self.assign(state=state)
        return state

    def views(self, device: torch.device, history_length: int) -> _Views:
        """Of the prepared state. They are kept, since making them costs more than a launch."""
        views = self._views
        if views is None or views.state is not self.state or views.layout != (device, history_length):
            state = self.prepare(device, history_length)
            views = self._views = _Views(state, (device, history_length), state[SCALE], state[PENDING])
        return views

    def adopt(self, recipe: DelayedScaling, device: torch.device) -> None:
        self.views(device, recipe.amax_history_len)
        if self.recipe is not recipe and self.recipe != recipe:
            self.assign(recipe=recipe)
        if self.rehearsed:
            self.fitted = self.agreed = True

    def scale(self, device: torch.device) -> Tensor:
        """Of one that is fitted."""
        assert self.state is not None
        return self.state[SCALE].to(device)

    def warming(self, recipe: DelayedScaling) -> bool:
        """Whether it still uses current scaling."""
        if self.steps >= recipe.warmup_steps:
            return False
        self.refuse_capture(f"has taken {self.steps} of warmup_steps={recipe.warmup_steps}")
        return True

    def refuse_capture(self, lack: str) -> None:
        if capturing():
            raise RuntimeError(
                f"{self.label} {lack}, and a CUDA graph would keep it so. Train it eagerly under delayed scaling "
                "before the capture, or use distfp8.make_graphed_callables."
            )

    def pending(self, device: torch.device, default: DelayedScaling) -> Tensor:
        """The amax since the last update, as a view of one element. `default` serves a slot that only peers ran."""
        if not self.alive:
            return torch.zeros(1, dtype=torch.float32, device=device)
        return self.prepare(device, (self.recipe or default).amax_history_len)[PENDING : PENDING + 1]

    def assign(self, **fields: Any) -> None:
        """Change fields that the kept batches of the update depend on."""
        if self.graphed and fields.get("state") is not None:
            notice("a layer's scaling state has moved since a CUDA graph captured its update. Capture it again.")
        vars(self).update(fields)
        table.version += 1


class _Table:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.alive = 0  # how many of them
        self.version = 0


table = _Table()
_NO_PAST: deque[Any] = deque(maxlen=0)


def _retire(slots: Sequence[Slot]) -> None:
    for slot in slots:
        slot.assign(alive=False, state=None, recipe=None, report=None, cache=None, binding=None, _views=None)
        slot.past = _NO_PAST
    table.alive -= len(slots)


class ScalingState:
    """A linear's slots. `handle` names them, and the linear, to operations."""

    def __init__(self, label: str = "A linear") -> None:
        self.label, self.index = label, len(table.slots)
        self.handle = handle_for(self.index)
        self._slots = tuple(Slot(label, role == GRADIENT) for role in (INPUT, WEIGHT, GRADIENT))
        for slot in self._slots:
            slot.linear = self._slots
        table.slots += self._slots
        table.alive += len(self._slots)
        # A graph that awaits its backward holds the handle, and may outlive the layer.
        weakref.finalize(self.handle.untyped_storage(), _retire, self._slots)

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots)

    def reduce_over(self, groups: tuple[int, ...]) -> None:
        for slot in self._slots:
            if slot.groups != groups:
                slot.assign(groups=groups)

    def watch(self, layer: Any, names: Sequence[str]) -> None:
        """Name the parameters that make up the weight, so that its cached cast follows their changes."""
        self._slots[WEIGHT].layer, self._slots[WEIGHT].parameter_names = weakref.ref(layer), names

    def drop_cache(self) -> None:
        self._slots[WEIGHT].cache = None

    def restart(self) -> None:
        """For a weight that was drawn anew. Scales that were fitted to the old one would be stale."""
        self.drop_cache()
        self.load_state_dict({}, "", reset_if_absent=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a layer gets slots of its own."""
        return ScalingState, (self.label,), (self._slots[INPUT].groups, self.state_dict(""))

    def __setstate__(self, state: tuple[tuple[int, ...], dict[str, Tensor]]) -> None:
        self.reduce_over(state[0])
        self.load_state_dict(state[1], "")

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Empty until the layer has trained under delayed scaling. Rows are input, weight and gradient."""
        held = [slot.state for slot in self._slots if slot.state is not None]
        if not held:
            return {}
        states = torch.stack([slot.prepare(held[0].device, len(held[0]) - HISTORY) for slot in self._slots])
        steps = torch.tensor([(slot.steps, slot.touched) for slot in self._slots], device=states.device)
        values = (states[:, SCALE], states[:, PENDING], states[:, HISTORY:], steps)
        return {prefix + key: value.contiguous() for key, value in zip(STATE_KEYS, values)}

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str = "", reset_if_absent: bool = False
    ) -> None:
        found = {key: state_dict[prefix + key] for key in STATE_KEYS if prefix + key in state_dict}
        if found:
            states, steps = checked_state(found, prefix)
            fitted = ((states[:, SCALE] != 1) | states[:, HISTORY:].any(1)).tolist()
        elif reset_if_absent and self._slots[INPUT].state is not None:
            states, steps = torch.tensor([[0, 1, 0]] * 3, dtype=torch.float32, device="cpu"), [[0, 0]] * 3
            fitted = [False] * 3
        else:
            return
        for slot, state, (count, touched), known in zip(self._slots, states, steps, fitted):
            slot.steps, slot.touched, live = count, bool(touched), slot.state
            slot.fitted, slot.agreed, slot.report = known, known, None
            if live is None or len(live) < len(state):
                with torch.inference_mode(False):
                    slot.assign(state=state.clone())
                continue
            # In place, for the sake of captured graphs. They may take the stored scale as it is, and at a scale of 1
            # a gradient could vanish.
            scale = live[SCALE].clone() if slot.graphed and slot.gradient and not known else state[SCALE]
            live.zero_()[: len(state)] = state
            live[SCALE] = scale


def drop_scaling_keys(state_dict: dict[str, Tensor], prefix: str) -> None:
    """From a module's own copy of a state dict, in which torch would take them for unexpected."""
    for key in STATE_KEYS:
        state_dict.pop(prefix + key, None)


def checked_state(found: dict[str, Tensor], prefix: str) -> tuple[Tensor, list[list[int]]]:
    if missing := [prefix + key for key in STATE_KEYS if key not in found]:
        raise ValueError(
            f"The scaling state lacks {', '.join(missing)}. Restore it, or remove the other {prefix}* keys."
        )
    scale, amax, history, steps = (found[key].detach() for key in STATE_KEYS)
    shapes = [list(tensor.shape) for tensor in (scale, amax, history, steps)]
    if history.dim() != 2 or not history.numel() or shapes != [[3], [3], [3, history.shape[1]], [3, 2]]:
        raise ValueError(f"{prefix}{STATE_KEYS} have shapes {shapes}, but must be [3], [3], [3, length] and [3, 2].")
    if not (scale.isfinite() & (scale > 0)).all():
        raise ValueError(f"{prefix}scale={scale.tolist()} must be finite and above 0.")
    if not ((amax >= 0).all() and (history.isfinite() & (history >= 0)).all()):
        raise ValueError(f"{prefix}amax must be at least 0, and {prefix}amax_history also finite.")
    return torch.cat([amax[:, None], scale[:, None], history], dim=1).float(), steps.long().tolist()
