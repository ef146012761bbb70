"""Checks shared by the layers' constructors and calls."""

from typing import Any

import torch
import torch.distributed as dist

from distfp8.functional.inputs import check_choice, check_sizes
from userbuffers.workspace import Workspace


def refuse_unimplemented(**arguments: tuple[Any, Any]) -> None:
    """Each argument is (the value given, the only value that we implement)."""
    for name, (given, implemented) in arguments.items():
        if given is not implemented and (isinstance(given, torch.Tensor) or given != implemented):
            shown = "a tensor" if isinstance(given, torch.Tensor) else repr(given)
            raise NotImplementedError(f"distfp8 does not implement {name}={shown}. Leave it at {implemented!r}.")


def check_all_reduce(symmetric_ar_type: str | None) -> None:
    """It changes nothing: userbuffers chooses its own all-reduce."""
    check_choice("symmetric_ar_type", symmetric_ar_type, (None, "multimem_all_reduce", "two_shot", "one_shot"))


def check_model(caller: str, model: Any, filter: Any, verb: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"{caller} takes an nn.Module, not a {type(model).__name__}.")
    if filter is not None and not callable(filter):
        raise ValueError(f"filter={filter!r} must be a function of (module, name) that says whether to {verb}.")


def divide(name: str, count: int, tp_size: int) -> int:
    """One tensor-parallel rank's share of `count`."""
    if count % tp_size:
        sizes = ", ".join(str(size) for size in range(1, min(count, 16) + 1) if count % size == 0)
        raise ValueError(f"{name}={count} does not divide among {tp_size} tensor-parallel ranks. Use one of {sizes}.")
    return count // tp_size


def workspace_of(group: dist.ProcessGroup | None) -> Workspace | None:
    """None for no group and for a group of one, neither of which communicates."""
    workspace = None if group is None else Workspace.of(group)
    return workspace if workspace is not None and workspace.size > 1 else None


def tensor_parallel_size(tp_group: dist.ProcessGroup | None, tp_size: int) -> int:
    """`tp_size` stands in for a group that is set later."""
    check_sizes(tp_size=tp_size)
    if tp_group is None:
        return tp_size
    size = Workspace.of(tp_group).size
    if tp_size not in (1, size):
        raise ValueError(f"tp_size={tp_size}, but tp_group has {size} ranks. Leave tp_size out.")
    return size


def default_device(device: torch.device | str | int | None) -> torch.device:
    """The device given, else torch's default where the user changed it, else a GPU if there is one."""
    if device is not None:
        return torch.device(device)
    ambient = torch.get_default_device()
    return torch.device("cuda") if ambient.type == "cpu" and torch.cuda.is_available() else ambient


def factory_of(params_dtype: torch.dtype | None, device: torch.device | str | None) -> dict[str, Any]:
    check_choice("params_dtype", params_dtype, (None, torch.float32, torch.bfloat16, torch.float16, torch.float64))
    return {"dtype": params_dtype, "device": default_device(device)}
