"""What would go wrong without a word once a model is split over a mesh, and so is put right or refused."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from distfp8 import _torch
from distfp8.huggingface.forwards import below

_BEFORE = "Add adapters, and resize embeddings, before prepare: te.prepare(peft.get_peft_model(model, config), mesh)."

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_replaced = WeakIdKeyDictionary()  # the parameters that models had before
_checked: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def reshard(model: nn.Module) -> None:
    """While FSDP2 has a module gathered, its `parameters()` are others than those that train."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _too_late(name: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(f"{name} cannot change a model that is split over a mesh. {_BEFORE}")


class Guard:
    def __init__(self, model: nn.Module, outer: nn.Module, replaced: Iterable[Tensor]) -> None:
        """`outer` is the model, or a PeftModel around it."""
        self._model, self._known = model, set(model.modules())
        _replaced.update(dict.fromkeys(replaced))
        _guards.add(self)
        _install()
        model.register_forward_pre_hook(self._same_modules, prepend=True)
        _torch.register_load_hook(model, self._before_load)
        for owner, name in ((model, "resize_token_embeddings"), (outer, "add_adapter")):
            vars(owner)[name] = functools.partial(_too_late, name)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("A model that is split over a mesh cannot be copied. Load and prepare a second one.")

    def _before_load(self, *_: Any) -> None:
        reshard(self._model)

    def _same_modules(self, model: nn.Module, _: Any) -> None:
        for name, module in () if self._known.issuperset(below(model)) else model.named_modules():
            if module not in self._known and any(each is not None for each in module._parameters.values()):
                raise RuntimeError(f"{name} was added after prepare, so its ranks would train apart. {_BEFORE}")

    def before_step(self, held: set[int]) -> bool:
        """A forward since the backward may have left weights gathered, which the step would not reach.

        Returns whether the optimizer holds one of those.
        """
        records = [record for group in _torch.fsdp_groups(self._model) for record in _torch.records_of(group)]
        if any(id(_torch.sharded_parameter(each)) in held for each in records):
            reshard(self._model)
        return any(id(_torch.gathered_parameter(each)) in held for each in records)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    held = set(map(id, parameters))
    stale = any([guard.before_step(held) for guard in _guards])
    if stale or (optimizer not in _checked and any(each in _replaced for each in parameters)):
        raise RuntimeError(
            f"This {type(optimizer).__name__} holds parameters that the model no longer trains, so they would never "
            "move. Build it right after prepare, before any forward."
        )
    _checked.add(optimizer)


class _FinishedSums(TorchFunctionMode):
    """Adafactor squares norms in place, which a DTensor refuses until its ranks' parts are added."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        if isinstance(out, DTensor) and any(each.is_partial() for each in out.placements):
            return out.redistribute(placements=[Replicate() if each.is_partial() else each for each in out.placements])
        return out


def _with_finished_sums(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _FinishedSums():
        return step(*args, **kwargs)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    _torch.patch_adafactor(_with_finished_sums)
