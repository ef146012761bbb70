"""The options that give a layer's weights their meaning, while leaving their names and shapes as they are.

Masks, windows and dropout are not among them: a job may change those for the same weights.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from distfp8._torch import metadata_of

Conventions = dict[str, Any]  # plain values, by the name of the layer's argument

_KEY = "conventions"
_ATTRIBUTES = (
    *("normalization", "eps", "zero_centered_gamma", "activation", "parallel_attention_mlp"),
    *("qkv_weight_interleaved", "rotary_pos_interleaved"),
    *("num_attention_heads", "num_gqa_groups", "softmax_scale", "softmax_type", "softcap"),
)
_NORMS = ("LayerNorm", "RMSNorm")


def plain(value: Any) -> Any:
    """NumPy's numbers would not load under `weights_only`."""
    return value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value


def conventions_of(layer: nn.Module) -> Conventions:
    """Of one of our layers or of PyTorch's norms, without those of its children."""
    own = vars(layer)
    given = {name: plain(own[name]) for name in _ATTRIBUTES if name in own}
    found = {name: value for name, value in given.items() if type(value) in (bool, int, float, str)}
    if "normalized_shape" in own:
        found["normalization"] = _NORMS[any(kind.__name__ == "RMSNorm" for kind in type(layer).__mro__)]
        found.setdefault("zero_centered_gamma", False)
    if "activation_params" in own:
        found["activation_params"] = {name: float(each) for name, each in (own["activation_params"] or {}).items()}
    if "qk_norm_before_rope" in own:
        norm: Any = layer.q_norm
        found["qk_norm_type"] = plain(getattr(norm, "kind", None))
        found["qk_norm_before_rope"] = bool(layer.qk_norm_before_rope) and norm is not None
    if "parallel_attention_mlp" in own:
        normed = getattr(layer.self_attention, "return_layernorm_output", False)
        normed = getattr(layer.layernorm_mlp, "return_layernorm_output", normed)
        found["apply_residual_connection_post_layernorm"] = bool(normed)
    for projection in own.get("_projections", ()):
        if len(projection.weights) > 1:
            found["parameters_split"] = list(projection.weights)
    return found


def differing(saved: Conventions, own: Conventions) -> list[str]:
    return [name for name in own if name in saved and saved[name] != own[name]]


def refusal(layer: str, names: Collection[str], saved: Conventions, own: Conventions) -> str:
    then, now = (", ".join(f"{name}={each[name]!r}" for name in names) for each in (saved, own))
    return (
        f"{layer or 'The layer'} was saved with {then}, and is built with {now}, under which the same weights compute "
        "something else. Build it as it was saved."
    )


def record(layer: nn.Module, state_dict: Any, prefix: str) -> None:
    """Beside the modules' versions, so that the keys stay Transformer Engine's."""
    metadata = metadata_of(state_dict).get(prefix[:-1])
    if metadata is not None and (own := conventions_of(layer)):
        metadata[_KEY] = own


def check(layer: nn.Module, metadata: dict[str, Any], prefix: str) -> None:
    """Nothing is converted, since a script may have done that in the state dict already."""
    if _KEY in metadata and (names := differing(metadata[_KEY], own := conventions_of(layer))):
        raise ValueError(
            f"{refusal(prefix[:-1], names, metadata[_KEY], own)} To take the values as they are, load dict(state_dict)."
        )
