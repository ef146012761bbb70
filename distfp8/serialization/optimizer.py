"""An optimizer's state by the names of its parameters, since their numbers differ between pipeline stages."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distfp8.module.conventions import plain
from distfp8.optimizers import FusedAdam
from distfp8.serialization.model import ModelState
from distfp8.serialization.pieces import Held
from distfp8.serialization.reader import Reader

# These say which parameters a group has and how its step is computed, so they stay as the loading job set them.
_LOCAL_OPTIONS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
# Their state holds no copy of the weights, so it stays right when a constant is added to those.
_SHIFTABLE = ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")


def _portable(options: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in options.items() if key not in _LOCAL_OPTIONS}
    return {key: value.detach().cpu() if isinstance(value, Tensor) else plain(value) for key, value in kept.items()}


def _state_keys(reader: Reader) -> dict[Any, dict[Any, str]]:
    """By the parameter's name, and then by the field."""
    keys: dict[Any, dict[Any, str]] = defaultdict(dict)
    for key, entry in reader.under("optimizer", "state").items():
        keys[entry.path[2]][entry.path[-1]] = key
    return keys


def _local(optimizer: Optimizer) -> Optimizer:
    """A ZeroRedundancyOptimizer keeps this rank's state in another, which has a share of each of its groups."""
    if not hasattr(optimizer, "consolidate_state_dict"):
        return optimizer
    if not isinstance(local := getattr(optimizer, "optim", None), Optimizer):
        raise ValueError(f"{type(optimizer).__name__} has no state to save or load here. Leave out overlap_with_ddp.")
    _copy_options(optimizer, local)  # as its next step would, since a scheduler changes only the outer groups
    return local


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for given, group in zip(source.param_groups, target.param_groups):
        group.update({key: value for key, value in given.items() if key not in ("params", "param_names")})


class OptimizerState:
    def __init__(self, optimizer: Optimizer | Sequence[Optimizer] | None, model: ModelState) -> None:
        given: Any = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if strays := [type(each).__name__ for each in given if not isinstance(each, Optimizer)]:
            raise ValueError(f"Pass the optimizer itself, not a {strays[0]}.")
        self._given, self.optimizers = list[Optimizer](given), [_local(each) for each in given]
        self._model, self._options = model, dict[int, dict[str, Any]]()
        self._parameters = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        if lost := [list(p.shape) for p in self._parameters if p not in model.names]:
            raise ValueError(
                f"The optimizer has a parameter of shape {lost[0]} that is not in the model's state dict. Build it "
                "from the model's own parameters, after sharding or converting them."
            )

    def entries(self) -> dict[str, Any]:
        states, options = {}, {}
        for optimizer in self.optimizers:
            saved, kind = optimizer.state_dict(), type(optimizer).__name__
            if others := saved.keys() - {"state", "param_groups"}:
                raise ValueError(f"{kind} has state that belongs to no parameter: {', '.join(sorted(others))}.")
            for group, numbered in zip(optimizer.param_groups, saved["param_groups"]):
                portable = _portable(numbered)
                for parameter, number in zip(group["params"], numbered["params"]):
                    state = saved["state"].get(number, {})
                    for name in self._model.names[parameter]:
                        states[name] = {key: self._entry(parameter, key, value) for key, value in state.items()}
                        options[name] = (kind, portable)
        return {"state": states, "options": options}

    def _entry(self, parameter: Tensor, key: str, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return plain(value)
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            return Held.of(value, self._model.shardings.get(parameter)).entry()
        if isinstance(value, Tensor) and (value.dim() == 0 or not self._model.is_split(parameter)):
            return Held.of(value).entry()
        raise ValueError(
            f"The optimizer's {key!r} of {self._model.names[parameter][0]} is neither a number nor shaped like the "
            "parameter, so it cannot be cut for another layout."
        )

    def _name(self, reader: Reader, parameter: Tensor) -> str | None:
        return next((n for n in self._model.names[parameter] if f"optimizer.options.{n}" in reader.entries), None)

    def match(self, reader: Reader) -> tuple[set[str], set[str]]:
        """The keys that this rank takes, and those that it misses. Raises if the optimizers differ."""
        names = {name for parameter in self._parameters for name in self._model.names[parameter]}
        found = {key for key, entry in reader.under("optimizer").items() if names.intersection(entry.path[2:3])}
        lacking = [self._model.names[p][0] for p in self._parameters if self._name(reader, p) is None]
        for given, optimizer in zip(self._given, self.optimizers):
            kinds = [type(optimizer).__name__, type(given).__name__]  # a folder may name either
            for whole, group in zip(given.param_groups, optimizer.param_groups):
                self._options[id(group)] = self._saved_options(reader, kinds, whole)
        return found, {f"optimizer.options.{name}" for name in lacking}

    def _saved_options(self, reader: Reader, kinds: list[str], group: dict[str, Any]) -> dict[str, Any]:
        names = [name for parameter in group["params"] if (name := self._name(reader, parameter)) is not None]
        saved = [reader.value(f"optimizer.options.{name}") for name in names]
        for name, (saved_kind, options) in zip(names, saved):
            if saved_kind not in kinds:
                raise ValueError(f"{name} was trained by {saved_kind}, but this optimizer is {kinds[0]}.")
            if differing := [key for key, value in options.items() if repr(value) != repr(saved[0][1].get(key))]:
                raise ValueError(
                    f"{names[0]} and {name} share a parameter group, but were saved with different {differing[0]}. "
                    "Group the parameters as the saving job did."
                )
        options = saved[0][1] if saved else {}
        devices = {key: value.device for key, value in group.items() if isinstance(value, Tensor)}
        return options | {key: torch.as_tensor(options[key], device=devices[key]) for key in devices if key in options}

    def _is_cut(self, reader: Reader, key: str, parameter: Tensor) -> bool:
        """Whether this state lies as the parameter does. Any other is read whole."""
        shape = reader.entries[key].shape
        return bool(shape) and (shape == parameter.shape or self._model.is_split(parameter))

    def verify(self, reader: Reader) -> None:
        """Read all that `load` will, and change nothing."""
        keys = _state_keys(reader)
        for optimizer in self.optimizers:
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                name, kind = self._name(reader, parameter) or "", type(optimizer).__name__
                conversion = self._model.conversions[name]
                shiftable = kind in _SHIFTABLE or isinstance(optimizer, FusedAdam)  # whose copies yield to the weights
                for field, key in keys[name].items():
                    cut, array = self._is_cut(reader, key, parameter), bool(reader.entries[key].shape)
                    if array and ((conversion.shift and not shiftable) or (conversion.rows and not cut)):
                        raise ValueError(
                            f"{name} was saved under another {conversion.option}, for which {kind}'s {field!r} cannot "
                            "be converted. Build the layer as it was saved, or load without the optimizer."
                        )
                    if cut:
                        reader.verify(key, conversion.placed(self._model.held(parameter)))
                    else:
                        reader.value(key)

    def load(self, reader: Reader) -> None:
        """The checkpoint says what state there is, so the optimizer need not have stepped."""
        keys = _state_keys(reader)
        for given, optimizer in zip(self._given, self.optimizers):
            own = optimizer.state_dict()
            for group, numbered in zip(optimizer.param_groups, own["param_groups"]):
                numbered.update(self._options[id(group)])
                for parameter, number in zip(group["params"], numbered["params"]):
                    if (name := self._name(reader, parameter)) is not None:
                        old = own["state"].pop(number, {})
                        state = {k: self._read(reader, key, parameter, old.get(k)) for k, key in keys[name].items()}
                        own["state"].update({number: state} if state else {})
            optimizer.load_state_dict(own)
            _copy_options(optimizer, given)

    def _read(self, reader: Reader, key: str, parameter: Tensor, old: Any) -> Any:
        entry = reader.entries[key]
        if not self._is_cut(reader, key, parameter):
            return reader.value(key)
        reusable = isinstance(old, Tensor) and (old.shape, old.dtype) == (parameter.shape, entry.dtype)
        value = old if reusable else torch.zeros_like(parameter, dtype=entry.dtype)
        held = Held.of(value, self._model.shardings.get(parameter))
        reader.fill(key, self._model.conversions[str(entry.path[2])].placed(held))
        return value
