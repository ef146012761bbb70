"""Our layers, with the habits of Transformer Engine's that frameworks rely on."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import normalization

from distfp8 import attention, module, transformer
from distfp8.context_parallel.groups import Group
from distfp8.module.foreign_state import merged_scaling_states
from distfp8.quantization.slots import STATE_KEYS

PACKAGE = "transformer_engine.pytorch"  # by which Lightning knows a model that needs no converting
_EXTRA = "_extra_state"


class _Twin(abc.ABCMeta):
    """Counts a layer of ours, such as one inside a TransformerLayer, as an instance of its twin here."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return (
            isinstance(instance, cls.__bases__[-1])
            if cls.__module__ == PACKAGE
            else super().__instancecheck__(instance)
        )

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Lightning has `torch.nn.Linear` and `torch.nn.LayerNorm` name these classes, with PyTorch's arguments."""
        build = super().__call__
        if cls is nn.Linear:
            return _as_torchs_linear(build, *args, **kwargs)
        return _as_torchs_norm(build, *args, **kwargs) if cls is nn.LayerNorm else build(*args, **kwargs)


def _as_torchs_linear(
    build: Callable[..., Any],
    in_features: int,
    out_features: int,
    bias: bool = True,
    device: Any = None,
    dtype: Any = None,
) -> Any:
    return build(in_features, out_features, bias=bias, device=device, params_dtype=dtype)


def _as_torchs_norm(
    build: Callable[..., Any],
    normalized_shape: Any,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
    bias: bool = True,
    **factory: Any,
) -> Any:
    if elementwise_affine and bias:
        return build(normalized_shape, eps, **factory)
    return normalization.LayerNorm(normalized_shape, eps, elementwise_affine, bias, **factory)


def _are_ours(scales: dict[str, Any]) -> bool:
    return any(name.endswith("fp8_scale") for name in scales)


def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


class _Described(nn.Module):
    """Megatron-Core's subclasses describe their own shards to its checkpoints. It takes every other key for a tensor
    that all ranks share and that a new layer has too, unless that is `_extra_state`. So the scales go there."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        known = len(destination)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(self, "sharded_state_dict"):
            names = [key.removeprefix(prefix) for key in list(destination)[known:]]
            destination.pop(f"{prefix}tp_shard", None)
            scales = {name: destination.pop(prefix + name).cpu() for name in names if "fp8_" in name}
            destination[prefix + _EXTRA] = scales or _nothing()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if isinstance(scales := state_dict.get(prefix + _EXTRA), dict) and _are_ours(scales):
            state_dict.update({prefix + name: value for name, value in state_dict.pop(prefix + _EXTRA).items()})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _for_each_expert(count: int, scales: Any) -> list[Any]:
    return [scales] * count


class _Experts(nn.Module):
    """Megatron-Core stores each expert's scales apart, as `_extra_state`, `_extra_state1` and so on. Each gets the
    layer's, and a layer merges those of the experts that it loads.

    Its own methods cut and join Transformer Engine's pickle. Its cuts do not follow the experts, so they are dropped.
    """

    num_gemms: int

    def _initialise(self) -> None:
        super()._initialise()  # type: ignore[misc]
        vars(self)["_split_extra_state"] = functools.partial(_for_each_expert, self.num_gemms)

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Scales are made at their first use."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        keys = [f"{prefix}{_EXTRA}{i or ''}" for i in range(self.num_gemms)]
        if hasattr(self, "sharded_state_dict") and all(key in state_dict for key in keys):
            ours = [each for each in map(state_dict.pop, keys) if isinstance(each, dict) and _are_ours(each)]
            states = [{key: each[f"fp8_{key}"] for key in STATE_KEYS} for each in ours]
            for key, value in merged_scaling_states(states).items() if states else ():
                state_dict[f"{prefix}fp8_{key}"] = value
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _twin(ours: type, *habits: type) -> Any:
    return _Twin(ours.__name__, (*habits, ours), {"__module__": PACKAGE, "__doc__": ours.__doc__})


class _Attention:
    def _tags(self) -> dict[str, dict[str, Any]]:
        """Megatron-Core tags `softmax_offset` itself, and refuses one that is tagged."""
        return {} if hasattr(self, "sharded_state_dict") else super()._tags()  # type: ignore[misc]

    def set_context_parallel_group(
        self, cp_group: Group, cp_global_ranks: Any = None, cp_stream: Any = None, cp_comm_type: str | None = "p2p"
    ) -> None:
        """Megatron-Core reads these back, to put them in place again after a batch with a group of its own."""
        super().set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)  # type: ignore[misc]
        vars(self).update(
            cp_group=cp_group, cp_global_ranks=cp_global_ranks, cp_stream=cp_stream, cp_comm_type=cp_comm_type
        )


LINEARS = {
    each.__name__: _twin(each, _Described) for each in (module.Linear, module.LayerNormLinear, module.LayerNormMLP)
}
GroupedLinear = _twin(module.GroupedLinear, _Experts, _Described)
NORMS = {each.__name__: _twin(each) for each in (module.LayerNorm, module.RMSNorm)}
ATTENTIONS = {
    "DotProductAttention": _twin(attention.DotProductAttention, _Attention, _Described),
    "MultiheadAttention": _twin(attention.MultiheadAttention),
}
TransformerLayer = _twin(transformer.TransformerLayer)
