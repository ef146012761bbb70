"""Everything that a module's graphs take as fixed, and the checks that it still is."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distfp8._torch import path_text, tree_flatten, tree_flatten_with_path, tree_unflatten
from distfp8.module.balancing import routers_of
from distfp8.module.base import Layer
from distfp8.module.experts import Experts
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.router import Router
from distfp8.module.weight_gradients import fused_weights
from distfp8.quantization.slots import WEIGHT
from distfp8.tensor_parallel.ledger import main_grad_of
from userbuffers.workspace import Workspace

_AGAIN = "Call make_graphed_callables again."


def _shown(leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return f"{leaf!r:.200}"
    return f"{leaf.dtype} {list(leaf.shape)} on {leaf.device}" + " that requires a gradient" * leaf.requires_grad


def _tree(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return tuple(args), dict(sorted(kwargs.items()))


class Arguments:
    """Copies of a sample call's. Tensors on `device` may have new values in each call; nothing else may."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> None:
        found, self._structure = tree_flatten_with_path(_tree(args, kwargs))
        self._names = [("args", "kwargs")[path[0].idx] + path_text(path[1:]) for path, _ in found]  # type: ignore[attr-defined]
        self._leaves = [
            leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf
            for _, leaf in found
        ]
        self._varies = [isinstance(leaf, Tensor) and leaf.device == device for leaf in self._leaves]
        self.tensors = {name: leaf for name, leaf, varies in zip(self._names, self._leaves, self._varies) if varies}

    def static(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tree_unflatten(self._leaves, self._structure)

    def tensors_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Those of a later call, in the order of `tensors`."""
        leaves, structure = tree_flatten(_tree(args, kwargs))
        if structure != self._structure:
            ours, names = self.static()
            raise ValueError(
                f"A graphed module got {len(args)} positional arguments and the keywords {sorted(kwargs)}. It must get "
                f"those of its samples, {len(ours)} and {list(names)}, nested in the same way."
            )
        for name, leaf, sample, varies in zip(self._names, leaves, self._leaves, self._varies):
            if not _fits(leaf, sample, varies):
                values = ", with other values" if _shown(leaf) == _shown(sample) else ""
                raise ValueError(
                    f"A graphed module's {name} is {_shown(leaf)}, but was captured as {_shown(sample)}{values}. "
                    "Pass what the sample was like, or capture the module again."
                )
        return [leaf for leaf, varies in zip(leaves, self._varies) if varies]


def _fits(leaf: Any, sample: Any, varies: bool) -> bool:
    if not (isinstance(leaf, Tensor) and isinstance(sample, Tensor)):
        return leaf is sample or not (isinstance(leaf, Tensor) or isinstance(sample, Tensor) or leaf != sample)
    alike = leaf.shape == sample.shape and leaf.dtype == sample.dtype and leaf.device == sample.device
    return alike and leaf.requires_grad <= sample.requires_grad and (varies or torch.equal(leaf, sample))


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    return [table for each in module.modules() for table in (each._parameters, each._buffers) if table]


def _stand_in(tensor: Tensor, scratch: bool) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor.clone() if scratch else tensor
    alias = nn.Parameter(tensor.detach(), tensor.requires_grad)
    vars(alias).update({name: value for name, value in vars(tensor).items() if name != "get_main_grad"})
    if isinstance(buffer := main_grad_of(tensor), Tensor):
        vars(alias)["main_grad"] = torch.zeros_like(buffer) if scratch else buffer
    return alias


def _balancing(module: nn.Module) -> list[Router]:
    return [router for router in routers_of(module) if router._balances]


@contextmanager
def stand_ins(modules: Sequence[nn.Module], scratch: bool) -> Iterator[None]:
    """Replace the parameters by new ones with the same memory; with `scratch`, also buffers and `main_grad` by copies.

    A real parameter has the user's hooks, and maybe an autograd node that would draw its own stream into a capture.
    Routers forget what they have counted inside.
    """
    saved = [(table, dict(table)) for module in modules for table in _tables(module)]
    tensors = {tensor for _, table in saved for tensor in table.values() if tensor is not None}
    replacements = {tensor: _stand_in(tensor, scratch) for tensor in tensors}
    try:
        for table, real in saved:
            table.update({name: replacements.get(tensor) for name, tensor in real.items()})
        with ExitStack() as stack:
            for router in (each for module in modules for each in _balancing(module)):
                stack.enter_context(router._tally.rehearsing(router.weight.device))
            yield
    finally:
        for table, real in saved:
            table.update(real)


class Bindings:
    """What a module holds: parameters, buffers, scaling slots and peer memory. Make it once the module has run."""

    def __init__(self, module: nn.Module) -> None:
        self._modules, self._tables = list(module.modules()), _tables(module)
        self.parameters, self.fused = list(module.parameters()), fused_weights(module)
        self._routers = _balancing(module) if torch.is_grad_enabled() else []
        self._held = [dict(table) for table in self._tables]  # so that no other tensor takes one of their ids
        self._modes, self._places, self._targets = self._read_modes(), self._read_places(), self._read_targets()
        workspaces = {space for each in self._modules if isinstance(each, Layer) for space in each._workspaces()}
        self._peers = [(space, chosen.peer_memory()) for space in workspaces for chosen in space.choices()]

    def _read_modes(self) -> list[bool]:
        return [module.training for module in self._modules]

    def _read_places(self) -> list[Any]:
        tensors = (tensor for table in self._tables for tensor in table.values() if tensor is not None)
        return [(id(tensor), tensor.data_ptr(), tensor.dtype, tensor.requires_grad) for tensor in tensors]

    def _read_targets(self) -> list[Any]:
        return [
            (
                None if (buffer := main_grad_of(weight)) is None else (buffer.data_ptr(), buffer.dtype),
                bool(getattr(weight, "overwrite_main_grad", False)),
                bool(getattr(weight, "zero_out_wgrad", False)),
                hasattr(weight, "grad_added_to_main_grad"),
            )
            for weight in self.fused
        ]

    def in_captured_mode(self) -> bool:
        return self._read_modes() == self._modes

    def before_forward(self) -> None:
        if self._read_places() != self._places:
            raise RuntimeError(
                "A graphed module's parameters or buffers have been moved, replaced, frozen or thawed since the "
                f"capture. Only their values may change. {_AGAIN}"
            )
        self._check_peers()
        for router in self._routers:
            router._tally.before_forward(bool(router.expert_bias_rate))

    def before_backward(self) -> None:
        if self._read_targets() != self._targets:
            raise RuntimeError(
                "A graphed module's main_grad, or a flag that says how to write it, is not that of the capture. "
                f"Clear main_grad in place, and set the flags first. {_AGAIN}"
            )
        self._check_peers()
        for router in self._routers:
            if router.balancing_loss:
                router._tally.before_backward()
        for weight in self.fused:
            if hasattr(weight, "grad_added_to_main_grad"):
                weight.grad_added_to_main_grad = True

    def _check_peers(self) -> None:
        for workspace, transport in self._peers:
            if transport and not any(chosen.peer_memory() is transport for chosen in workspace.choices()):
                raise RuntimeError(f"userbuffers.free() has taken away memory that a graphed module uses. {_AGAIN}")
            workspace.raise_if_faulted()


def workspaces_of(module: nn.Module) -> list[Workspace]:
    """Those over which a call may communicate. A linear's context-parallel groups serve only its scales' update."""
    found: list[Workspace | None] = []
    for each in module.modules():
        if isinstance(each, Layer):
            found += [each._tp] if isinstance(each, ProjectionLayer) else each._workspaces()
            found += [each._ep] if isinstance(each, Experts) else []
    return [workspace for workspace in dict.fromkeys(found) if workspace is not None]


def slots_of(module: nn.Module) -> list[Any]:
    """But for those of weights that are stored in FP8, which no cast uses."""
    layers = (each for each in module.modules() if isinstance(each, ProjectionLayer))
    return [
        slot
        for projection in (each for layer in layers for each in layer._projections)
        for role, slot in enumerate(projection.slots)
        if role != WEIGHT or projection.storage is None
    ]
