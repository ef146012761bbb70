"""PEFT's LoRA adapters, read as terms to add to the weights beside them. The model is not changed."""

from typing import Any, NamedTuple

from torch import nn

_MERGE = "Export model.merge_and_unload(), which folds it in."


class Term(NamedTuple):
    """scale * up @ down. Both are keys of the state dict."""

    up: str
    down: str
    scale: float


def base_model(model: Any) -> nn.Module | None:
    """What a PeftModel wraps, with the adapters still in it. None for any other model."""
    if not hasattr(type(model), "get_base_model"):
        return None
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(f"A {type(model.active_peft_config).__name__} is no part of the weights, so it cannot ship.")
    return model.get_base_model()


def terms_of(name: str, layer: Any) -> list[Term]:
    """Those that the adapted `layer` adds in its forward."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or layer.fan_in_fan_out:
        raise ValueError(f"{name} is PEFT's {kind.__name__}, and no LoRA on an nn.Linear. {_MERGE}")
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"{name} has an adapter that is both merged and disabled. Unmerge it, or enable it.")
    active = [] if layer.merged or layer.disable_adapters else [a for a in layer.active_adapters if a in layer.lora_A]
    for adapter in active:
        if adapter in layer.lora_variant or layer.lora_B[adapter].bias is not None:
            raise ValueError(f"{name} has a variant of LoRA, such as DoRA or one with a bias. {_MERGE}")
    return [Term(f"{name}.lora_B.{a}.weight", f"{name}.lora_A.{a}.weight", layer.scaling[a]) for a in active]
