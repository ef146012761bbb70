"""What every layer shares.

transformers' `from_pretrained` builds a model on the meta device, and gives the parameters that a checkpoint lacks
uninitialised memory. The model's `_init_weights` then fills those of the classes that it knows, which ours are not. It
also takes any class with "LayerNorm" or "RMSNorm" in its name for a plain norm, and fills its `weight` with ones.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import debug, settings
from distfp8._torch import class_name, disable_dynamo, local, version_of
from distfp8.context_parallel.groups import Group, Groups
from distfp8.kernels.matrix import E4M3
from distfp8.module import conventions
from distfp8.module.arguments import default_device, tensor_parallel_size, workspace_of
from distfp8.module.foreign_state import take_scaling_states
from distfp8.quantization.stored import watch_frozen
from distfp8.tensor_parallel.configuration import UserBufferQuantizationMode, destroy_ub, initialize_ub
from userbuffers.workspace import Workspace

# Transformer Engine's scripts look for the last three here.
__all__ = ["Layer", "UserBufferQuantizationMode", "destroy_ub", "initialize_ub"]


class Sharding(NamedTuple):
    """How a tensor-parallel rank's part of a parameter lies in the whole. Along `dim` that is a row of sections, such
    as gate and up, and each rank holds an equal share of every one."""

    dim: int
    sections: tuple[int, ...]
    rank: int
    ranks: int
    padding: int = 0  # at the end of the last section, so that the ranks divide it; it is no part of the model

    @property
    def length(self) -> int:
        return sum(self.sections) - self.padding

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Each share's start in this rank's part, its start in the whole, and its length without padding."""
        before = 0
        for section in self.sections:
            share = section // self.ranks
            start = before + self.rank * share
            yield before // self.ranks, start, max(0, min(share, self.length - start))
            before += section


def check_registered(module: nn.Module, prefix: str) -> None:
    """Before a save, which would lack a shard that is no longer a parameter."""
    for name in ("weight", "bias"):
        if hasattr(vars(module).get(name), "device_mesh"):
            raise ValueError(
                f"{prefix}{name} is missing from the state dict, since DistributedDataParallel(device_mesh=...) takes "
                "tensor-parallel parameters out of the model. Use fully_shard or distfp8.sync_gradients in its place."
            )


class Layer(nn.Module):
    """A module that knows its tensor- and context-parallel groups, and loads Transformer Engine's state dicts."""

    sequence_parallel: bool | None = None  # whether the ranks hold different tokens; None where the layer cannot know
    _awaits_values = False  # it was on the meta device, and has been neither reset nor loaded since

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            forward = debug.layer_call(cls.forward)
            cls.forward = forward if settings.TORCH_COMPILE() else disable_dynamo(forward)

    def __init__(self, tp_group: dist.ProcessGroup | None = None, tp_size: int = 1) -> None:
        super().__init__()
        self.tp_size = tensor_parallel_size(tp_group, tp_size)
        self._tp = workspace_of(tp_group)
        self._cp = Groups()
        self.sharded_parameters: set[str] = set()  # those of which each tensor-parallel rank holds a different part

    @property
    def tp_group(self) -> dist.ProcessGroup | None:
        return None if self._tp is None else self._tp.group

    def set_tensor_parallel_group(self, tp_group: dist.ProcessGroup | None) -> None:
        """Give the group to a layer, and to those inside it, that was built with `tp_size` alone."""
        size = tensor_parallel_size(tp_group, 1)
        if size != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but the layer was built with tp_size={self.tp_size}.")
        for layer in self._layers():
            if layer.tp_size == size:
                layer._tp = workspace_of(tp_group)
                layer._groups_changed()

    def set_context_parallel_group(
        self,
        cp_group: Group,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
    ) -> None:
        """Split sequences over `cp_group`; None turns that off. The ranks and the stream are not needed.

        `cp_comm_type` is "p2p", "all_gather", "a2a", or "a2a+p2p" with `cp_group=[a2a_group, p2p_group]`.
        """
        groups = Groups.of(cp_group, cp_comm_type)
        for layer in self._layers():
            layer._cp = groups
            layer._groups_changed()

    def _sharding(self, name: str) -> Sharding:
        """Of one of `sharded_parameters`, once the group is set. Unless a layer knows better, an even split of rows."""
        assert self._tp is not None
        return Sharding(0, (len(getattr(self, name)) * self.tp_size,), self._tp.rank, self.tp_size)

    def _workspaces(self, tensor_parallel: bool = True) -> list[Workspace]:
        return [self._tp, *self._cp.workspaces] if tensor_parallel and self._tp is not None else self._cp.workspaces

    def _own_stream(self) -> int:
        """Of random numbers: it differs among the ranks of this layer's groups."""
        workspaces = self._workspaces()
        return workspaces[0].ranks[workspaces[0].rank] if workspaces else 0

    def _layers(self) -> list["Layer"]:
        return [module for module in self.modules() if isinstance(module, Layer)]

    def _groups_changed(self) -> None:
        """For layers that derive something from `_tp` or `_cp`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is a new member of its groups."""
        super().__setstate__(state)
        self._groups_changed()
        self._tag_parameters()
        if any(parameter.dtype == E4M3 for parameter in self.parameters(recurse=False)):
            watch_frozen(self)

    def _tags(self) -> dict[str, dict[str, Any]]:
        """By parameter, the attributes that trainers read. Ours asks the layer, since a new parameter lacks them."""
        return {}

    def _tag_parameters(self) -> None:
        for name, tags in self._tags().items():
            # accelerate's init_empty_weights cannot register a parameter that has attributes, as tying it does.
            tells = self.tp_size > 1 or any(value is True for value in tags.values())
            if (parameter := self._parameters.get(name)) is not None and (tells or not parameter.is_meta):
                vars(parameter).update(tags | vars(parameter))
        if any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            self._awaits_values = True

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        """transformers sets it once the model's `_init_weights` has seen the layer."""
        if done:
            _complete(self)
            self._tag_parameters()
        vars(self)["_is_hf_initialized"] = done

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `to_empty` and the like, which may replace the parameters."""
        super()._apply(fn, recurse)
        self._tag_parameters()
        return self

    def _require_tp_group(self) -> None:
        if self.tp_size > 1 and self._tp is None:
            raise ValueError(
                f"{class_name(self)} was built with tp_size={self.tp_size} and no tp_group. "
                "Call set_tensor_parallel_group(group) before the first forward."
            )

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        conventions.record(self, destination, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        conventions.check(self, args[0] if args else kwargs["local_metadata"], prefix)
        # Transformer Engine gives every layer the first key, and once gave attention the second.
        for key in ("_extra_state", "fused_attention._extra_state"):
            take_scaling_states(state_dict, prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if all(prefix + name in state_dict for name, _ in self.named_parameters(recurse=False)):
            self._awaits_values = False
        self._tag_parameters()

    def _slow_forward(self, *args: Any, **kwargs: Any) -> Any:
        """nn.Module calls it in place of `forward` while torch.jit traces."""
        raise NotImplementedError(
            f"torch.jit.trace cannot record distfp8's {class_name(self)}. Use torch.compile, or for ONNX "
            "torch.onnx.export(dynamo=True). Or load the weights into a model of PyTorch's own layers and trace that."
        )


class ParameterLayer(Layer):
    """A layer that draws parameters of its own."""

    def _draw(self) -> None:
        raise NotImplementedError

    def _initialise(self) -> None:
        """The end of a constructor."""
        self._tag_parameters()
        self._groups_changed()
        if not any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Draw the parameters anew. Meta ones first get memory, on their mesh's device or else the default one."""
        if defer_init:
            return
        self._awaits_values = False
        if empty := [each for each in self.parameters(recurse=False) if each.is_meta]:
            mesh = getattr(empty[0], "device_mesh", None)
            self.to_empty(device=default_device(None if mesh is None else mesh.device_type), recurse=False)
        self._draw()


def _was_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _taken_for_a_norm(layer: nn.Module, name: str, tensor: Any) -> bool:
    if name != "weight" or "Norm" not in type(layer).__name__:
        return False
    return bool((local(tensor).float() == 1).all())


@torch.no_grad()
def _complete(layer: Any) -> None:
    """Call it after `_init_weights`. Gives the layer's own initial values to what is neither loaded nor filled."""
    own = {
        name: each for held in (layer._parameters, layer._buffers) for name, each in held.items() if each is not None
    }
    open_ = {name: each for name, each in own.items() if not each.is_meta and not _was_loaded(each)}
    unfilled = {name for name, each in open_.items() if layer._awaits_values and version_of(each) == 0}
    unfilled |= {name for name, each in open_.items() if _taken_for_a_norm(layer, name, each)}
    for projection in getattr(layer, "_projections", ()):
        together = {*projection.weights, projection.scales}
        if projection.storage is not None and together & unfilled:
            if any(_was_loaded(own[name]) for name in together):
                raise ValueError(
                    f"The checkpoint lacks {', '.join(sorted(together & unfilled))} of a {class_name(layer)} that "
                    "was built under quantized_model_init. from_pretrained cannot quantize a weight: load the model "
                    "outside, and pass its state dict to load_state_dict of one that was built inside."
                )
            unfilled |= together
    if unfilled and hasattr(layer, "reset_parameters"):
        _reset_all_but(layer, {name: each for name, each in own.items() if name not in unfilled}, own[min(unfilled)])


def _reset_all_but(layer: Any, kept: dict[str, Tensor], like: Tensor) -> None:
    holders = {name: layer._parameters if name in layer._parameters else layer._buffers for name in kept}
    try:
        for name, tensor in kept.items():
            holders[name][name] = torch.empty_like(tensor, device=like.device)
        layer.reset_parameters()
    finally:
        for name, tensor in kept.items():
            holders[name][name] = tensor
