"""Reads Transformer Engine's files, and its layers' `_extra_state`, a pickle, without running anything in them.

Every name in the pickle becomes an inert record of how it was called. Tensors are then built from those records.
"""

import argparse
import io
import os
import pickle
from typing import IO, Any

import torch
from torch import Tensor

_RECIPES = "transformer_engine.common.recipe"
_TENSOR, _STORAGE = "torch._utils._rebuild_tensor_v2", "torch.storage._load_from_bytes"
_OTHERS = (
    "collections.OrderedDict",  # a tensor's hooks
    "builtins.getattr",  # an enum's member, in some Pythons
    "megatron.core.extensions.transformer_engine.TEDelayedScaling",
)
_KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")

_DATA = (io.BytesIO, argparse.Namespace)


class Record:
    """Stands in for a class or function that a pickle names, and only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        if module != _RECIPES and f"{module}.{name}" not in (_TENSOR, _STORAGE, *_OTHERS):
            raise ValueError(f"it names {module}.{name}, which is no part of a scaling state, and was not run")
        return type("Record", (Record,), {"name": f"{module}.{name}"})


def _tensor(record: Any) -> Tensor:
    if isinstance(record, Tensor):
        return record
    if getattr(record, "name", None) != _TENSOR or record.arguments[0].name != _STORAGE:
        raise ValueError("its scales and amaxes are not tensors")
    stored, offset, shape, strides = record.arguments[:4]
    storage = torch.load(io.BytesIO(stored.arguments[0]), map_location="cpu", weights_only=True)
    flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage)
    return flat.as_strided(shape, strides, offset)


def _decoded(extra: Any) -> Any:
    if isinstance(extra, io.BytesIO):
        return torch.load(io.BytesIO(extra.getvalue()), map_location="cpu", weights_only=True)
    if isinstance(extra, Tensor) and extra.numel() == 0:
        return None
    if isinstance(extra, Tensor) and extra.dtype == torch.uint8:
        return _Reader(io.BytesIO(bytes(extra.flatten().tolist()))).load()
    return extra


def _gradient_columns(scale: Tensor, history: Tensor, first_series: bool) -> list[int]:
    """That of each GEMM's output gradient. An MLP's two have moved between releases, which the file does not name."""
    if len(scale) != 4:
        return list(range(0, len(scale), 2))
    if first_series:
        return [2, 0]
    used = (scale != 1) | (history != 0).any(0)
    return [1, 0] if used[1] and not used[2] else [0, 2]


def _linear_state(scales: Tensor, history: Tensor) -> dict[str, Tensor]:
    """`history` has a column for each tensor: its pending amax, and then the earlier ones from the oldest."""
    pending = history[0].nan_to_num(nan=torch.inf, posinf=torch.inf)
    earlier = torch.cat([history[1:].flip(0), torch.zeros_like(history[:1])]).nan_to_num(0, 0, 0).t()
    steps = torch.maximum((earlier != 0).sum(1), (scales != 1).long())
    counts = torch.stack([steps, (pending != 0).long()], dim=1)
    return {"scale": scales, "amax": pending, "amax_history": earlier, "steps": counts}


def _linears(state: Any) -> list[dict[str, Tensor]]:
    if state is not None and not isinstance(state, dict):
        raise ValueError("it is not a dict, a pickle of one in a uint8 tensor, or a BytesIO from torch.save")
    if state is None or not any(key in state for key in _KEYS):
        return []
    if missing := [key for key in _KEYS if key not in state]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    tensors = [_tensor(state[key]) for key in _KEYS]
    shapes = [list(each.shape) for each in tensors]
    gemms, length = tensors[0].numel() // 3, len(torch.atleast_1d(tensors[1]))
    if not gemms * length or shapes != [[3 * gemms], [length, 3 * gemms], [2 * gemms], [length, 2 * gemms]]:
        raise ValueError(f"{_KEYS} have shapes {shapes}, not [3 n], [length, 3 n], [2 n] and [length, 2 n]")
    if any(each.nbytes > each.untyped_storage().nbytes() for each in tensors):
        raise ValueError("its tensors are larger than their data")
    scale, history, gradient_scale, gradient_history = (each.detach().cpu().float() for each in tensors)
    linears = []
    for gemm, column in enumerate(_gradient_columns(gradient_scale, gradient_history, "recipe" not in state)):
        forward, backward = slice(3 * gemm, 3 * gemm + 2), slice(column, column + 1)
        scales = torch.cat([scale[forward], gradient_scale[backward]])
        linears.append(_linear_state(scales, torch.cat([history[:, forward], gradient_history[:, backward]], dim=1)))
    return linears


def take_scaling_states(state_dict: dict[str, Any], key: str) -> list[dict[str, Tensor]]:
    """Removes `key`. Under delayed scaling, gives each GEMM's state as `ScalingState` saves its own."""
    try:
        return _linears(_decoded(state_dict.pop(key, None)))
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"{key} cannot be read as Transformer Engine's scaling state: {refusal(error)}. "
            "Remove the key to load the weights alone."
        ) from None


def merged_scaling_states(states: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """For GEMMs that now share their scales: the largest amaxes, and the smallest of the scales that were fitted."""
    stacked = {key: torch.stack([each[key] for each in states]) for key in states[0]}
    merged = {key: each.amax(0) for key, each in stacked.items()}
    fitted = (stacked["scale"] != 1) | stacked["amax_history"].any(2)
    return merged | {"scale": stacked["scale"].where(fitted, torch.inf).amin(0).where(fitted.any(0), 1)}


def refusal(error: Exception) -> str:
    """Without torch's advice to turn `weights_only` off."""
    text = str(error).rpartition("WeightsUnpickler error:")[2].strip() or type(error).__name__
    return text.splitlines()[0].partition(". Please use")[0].rstrip(".")


def load_te_checkpoint(file: str | os.PathLike[str] | IO[bytes], map_location: Any = "cpu") -> Any:
    """`torch.load(weights_only=True)`, which also takes Transformer Engine 1's `_extra_state` and saved arguments.

    Pass the state dict in the result to `load_state_dict`.
    """
    allowed = torch.serialization.get_safe_globals()  # the context would take these away as it ends
    try:
        with torch.serialization.safe_globals([kind for kind in _DATA if kind not in allowed]):
            return torch.load(file, map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{file} holds more than tensors and plain data, and none of it was run: {refusal(error)}. "
            "Save the state dict alone, with any FP8 weights dequantized."
        ) from None
