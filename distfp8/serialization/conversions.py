"""From weights that were saved under one convention to those that give the same function under another."""

from typing import Any, NamedTuple

from torch import nn

from distfp8.module.base import Layer
from distfp8.module.conventions import Conventions, conventions_of, differing, refusal
from distfp8.serialization.pieces import Held


class Conversion(NamedTuple):
    option: str = ""
    rows: tuple[tuple[int, int, int], ...] = ()  # each run's start in this model, its start as saved, and its length
    shift: float = 0.0  # to add to the saved values

    def placed(self, held: Held) -> Held:
        """The same memory, in boxes that lie where the checkpoint has their rows."""
        if not self.rows:
            return held
        boxes = {}
        for (top, *rest), box in held.boxes.items():
            for start, saved, length in self.rows:
                first, end = max(start, top), min(start + length, top + len(box))
                if first < end:
                    boxes[(saved + first - start, *rest)] = box[first - top : end - top]
        return held._replace(boxes=boxes)


def recorded(module: nn.Module) -> Conventions:
    """PyTorch's norms have the same names as ours. A subclass, such as Nemotron's, may be zero-centred."""
    return conventions_of(module) if isinstance(module, Layer) or type(module) in (nn.LayerNorm, nn.RMSNorm) else {}


def _qkv_rows(attention: Any) -> tuple[tuple[int, int, int], ...]:
    """Interleaved rows go group by group. The others go part by part: all of Q, then K, then V."""
    groups, (_, queries, head_dim) = attention.core_attention.num_gqa_groups, attention._heads
    sizes = [queries * head_dim] * (attention.attention_type != "cross") + [head_dim, head_dim]
    runs = []
    for group in range(groups):
        for part, size in enumerate(sizes):
            interleaved, apart = group * sum(sizes) + sum(sizes[:part]), groups * sum(sizes[:part]) + group * size
            runs.append((interleaved, apart, size) if attention.qkv_weight_interleaved else (apart, interleaved, size))
    return tuple(runs)


def conversions(module: Any, prefix: str, saved: Conventions) -> dict[str, Conversion]:
    """By the parameter's name. Raises if the conventions differ in a way that no conversion makes up for."""
    own, found = recorded(module), {}
    options = differing(saved, own)
    if (option := "zero_centered_gamma") in options:
        name = "layer_norm_weight" if hasattr(module, "layer_norm_weight") else "weight"
        found[prefix + name] = Conversion(option, shift=-1.0 if own[option] else 1.0)
    if (option := "qkv_weight_interleaved") in options:
        child = "key_value" if module.attention_type == "cross" else module._first
        conversion = Conversion(option, _qkv_rows(module))
        found |= {f"{prefix}{child}.{name}": conversion for name in ("weight", "bias")}
    if others := [name for name in options if name not in ("zero_centered_gamma", "qkv_weight_interleaved")]:
        raise ValueError(refusal(prefix[:-1], others, saved, own))
    return found
