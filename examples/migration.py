"""Lets finetune.py resume the checkpoints of version 0.1.0, which had no --tp and fused no blocks."""

import functools
from typing import Any

from torch import nn

from distfp8.huggingface.preparation import prepared_of
from distfp8.serialization.model import Scales, take_scales


def upgrade(model: nn.Module, saved: dict[str, Any]) -> None:
    """Their tensors are whole, which loads as it is. But each linear has delayed scales of its own.

    Q, K and V now share the first one's, as do gate and up, and the others' larger values would overflow those.
    """
    if "--tp" in saved["options"]:
        return
    saved["options"]["--tp"] = 1
    state, prepared = saved["parts"]["model"], prepared_of(model)
    scales, prefixes = take_scales(state), {module: f"{name}.fp8_" for name, module in model.named_modules()}
    for gemm in (gemm for block in (prepared.blocks if prepared else ()) for gemm in block.gemms()):
        if found := [scales.pop(prefixes[each]) for each in gemm.bases if prefixes[each] in scales]:
            scales[prefixes[gemm.bases[0]]] = functools.reduce(Scales.merged, found)
    state.update({prefix + field: value for prefix, own in scales.items() for field, value in own._asdict().items()})
