"""Initial values for a layer inside a transformers model.

`from_pretrained` builds a model on the meta device, and gives the parameters that a checkpoint lacks uninitialised
memory. The model's `_init_weights` then fills those of the classes that it knows, which ours are not. It also takes any
class with "LayerNorm" or "RMSNorm" in its name for a plain norm, and fills its `weight` with ones.
"""

from typing import Any

import torch
from torch import Tensor, nn

from distfp8._torch import local, version_of


def _was_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _taken_for_a_norm(layer: nn.Module, name: str, tensor: Any) -> bool:
    if name != "weight" or "Norm" not in type(layer).__name__:
        return False
    return bool((local(tensor).float() == 1).all())


@torch.no_grad()
def complete(layer: Any) -> None:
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
                    f"The checkpoint lacks {', '.join(sorted(together & unfilled))} of a {type(layer).__name__} that "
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
