"""Stacked experts in an export.

Loaders take experts in FP8 only as linears of their own: `experts.0.up_proj.weight`, with a `weight_scale` beside it.
transformers stores many families' experts so. It cuts their stacks by rows, and the scales are cut in the same way.
"""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_SCALE = re.compile(r".*\.experts\.\d+\.\w+\.weight_scale")


def _in_files(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` cuts and names these tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def _cut(model: Any, key: str, scales: Tensor) -> dict[str, Tensor]:
    """In two equal columns, since older transformers would squeeze one away."""
    return {f"{name}_scale": part for name, part in _in_files(model, {key: scales.expand(-1, -1, 2)}).items()}


def is_stored_apart(model: Any, key: str, shape: tuple[int, ...]) -> bool:
    """Whether the files hold each row of this [experts, rows, columns] weight whole, in some expert's linear."""
    rows = torch.zeros(*shape[:2], 1, device="cpu")
    try:
        parts = _cut(model, key, rows)
    except (RuntimeError, ValueError):  # a conversion that needs the weight's own shape, or another tensor with it
        return False
    apart = all(_SCALE.fullmatch(name) and part.shape[1:] == (2,) for name, part in parts.items())
    # The scales pass through `save_pretrained` under their final names.
    return apart and sum(map(len, parts.values())) == rows.numel() and _in_files(model, parts).keys() == parts.keys()


def cut_scales(model: Any, state: dict[str, Tensor], keys: Iterable[str]) -> None:
    """Replace the scales of these weights with those of their linears."""
    for key in keys:
        for name, part in _cut(model, key, state.pop(f"{key}_scale")).items():
            state[name] = part[:, :1].clone(memory_format=torch.contiguous_format)
