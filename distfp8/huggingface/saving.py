"""`save_pretrained` and `load_state_dict` of a model that is split over a mesh, with whole tensors."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from distfp8._torch import own_class, register_load_hook
from distfp8.distributed.together import Ranks
from distfp8.huggingface.experts import whole
from distfp8.module.spread import KEY, spread_over
from distfp8.serialization.model import take_scales

_ADAPTED_IN_BLOCK = re.compile(r"\.\d+\..*\.base_layer\.weight$")


def _together(mesh: DeviceMesh, step: Callable[[], object]) -> None:
    """All ranks wait for each one's step, and all raise if one does."""
    for group in mesh.get_all_groups():
        step = functools.partial(Ranks(group, "save the model").run, step, list)
    step()


def _whole_state(model: Any, state: dict[str, Any], keeps: bool) -> dict[str, Any]:
    """A tensor at a time goes to the host of the rank that `keeps` it. Tied ones stay one."""
    take_scales(state)
    if hasattr(type(model), "get_base_model"):  # which saves none of the frozen weights that its blocks' adapters wrap
        state = {key: value for key, value in state.items() if not _ADAPTED_IN_BLOCK.search(key)}
    state = {key: value for key, value in state.items() if key.rpartition(".")[2] != KEY}
    modules, wholes = dict(model.named_modules(remove_duplicate=False)), dict[int, Any]()
    for key, value in state.items():
        if id(value) not in wholes:
            (path, _, name), found = key.rpartition("."), value
            if isinstance(value, Tensor):
                spread = spread_over(modules[path], name) if path in modules and isinstance(value, DTensor) else None
                found = whole(value.detach(), spread)
            wholes[id(value)] = (found.cpu() if isinstance(found, Tensor) else found) if keeps else None
    return {key: wholes[id(value)] for key, value in state.items()}


@contextmanager
def _own_classes(model: nn.Module) -> Iterator[None]:
    """transformers and PEFT record a model's class, and look up by it which names its weights have in a file."""
    changed = {each: type(each) for each in model.modules() if type(each) is not own_class(each)}
    try:
        for module in changed:
            module.__class__ = own_class(module)
        yield
    finally:
        for module, kind in changed.items():
            module.__class__ = kind


@torch.no_grad()
def _save(model: Any, mesh: DeviceMesh, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call, writes = inspect.signature(own).bind(*args, **kwargs), not any(mesh.get_coordinate() or ())
    _together(mesh, lambda: None)  # which says who is missing
    given = call.arguments.get("state_dict") or call.kwargs.get("state_dict")
    state = _whole_state(model, dict(model.state_dict(keep_vars=True) if given is None else given), writes)
    others = {name: value for name, value in kwargs.items() if name != "state_dict"}
    with _own_classes(model):
        _together(mesh, lambda: own(*args, **others, state_dict=state) if writes else None)


def _take_shards(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        value, spread = state.get(prefix + name), spread_over(module, name)
        if spread is not None and type(value) in (Tensor, nn.Parameter) and len(value) == len(parameter) * spread.size:  # type: ignore[arg-type]
            value = value.chunk(spread.size)[spread.rank]  # type: ignore[union-attr]
        if isinstance(parameter, DTensor) and type(value) in (Tensor, nn.Parameter) and value.shape == parameter.shape:  # type: ignore[union-attr]
            layout = parameter.device_mesh, parameter.placements
            state[prefix + name] = distribute_tensor(value.detach(), *layout, src_data_rank=None)  # type: ignore[union-attr]


def take_whole_tensors(models: list[Any], mesh: DeviceMesh) -> None:
    """`models` are a transformers model, and any PeftModel around it."""
    for model in dict.fromkeys(models):
        own = model.save_pretrained
        vars(model)["save_pretrained"] = functools.update_wrapper(functools.partial(_save, model, mesh, own), own)
    for module in models[0].modules():
        if next(module.parameters(recurse=False), None) is not None:
            register_load_hook(module, _take_shards, with_module=True)
