"""Refuses a PEFT adapter on a layer that is already split by features.

PEFT would size it by the shard and add no communication, so each rank would train a function of its own.
"""

import weakref

from torch import nn

from distfp8._torch import class_name
from distfp8.module.base import Layer

split_embeddings: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # by our styles, which leave them torch's


def _is_split(layer: nn.Module | None) -> bool:
    if isinstance(layer, Layer):
        return layer.tp_size > 1 and getattr(layer, "parallel_mode", None) in ("column", "row")
    return layer in split_embeddings


def refuse_late_adapter(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    """A hook on the registration of submodules. It spares a user's own adapter class, which may communicate."""
    wraps = name == "base_layer" and name not in parent._modules and type(parent).__module__.startswith("peft.")
    if wraps and _is_split(layer):
        raise ValueError(
            f"PEFT cannot adapt a {class_name(layer)} that is split over tensor-parallel ranks. Add the adapters to "
            "whole nn.Linear layers first. Then call te.prepare, or give base_layer and lora_B ColwiseParallel, or "
            "base_layer and lora_A RowwiseParallel."
        )


nn.modules.module.register_module_module_registration_hook(refuse_late_adapter)
