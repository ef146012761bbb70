"""The delayed scales of linears that ran apart, as in a converted model, merged for the GEMM that fuses them.

That GEMM takes its first linear's scales, which the others' larger values would overflow. The others keep their own,
for the calls that are not fused.
"""

import functools
from typing import Any

from distfp8._torch import register_load_hook
from distfp8.huggingface.blocks import Block
from distfp8.quantization.slots import INPUT, ScalingState, checked_state
from distfp8.serialization.model import Scales, take_scales


def _joint(block: Block, prefix: str) -> list[dict[str, ScalingState]]:
    """For each GEMM of several linears, their states by the prefix of their keys."""
    names = {module: name for name, module in block.module.named_modules()}
    gemms = [each.bases for each in block.gemms() if len(each.linears) > 1] if block.can_fuse() else []
    projections = [{names[each]: each._projections[0] for each in gemm} for gemm in gemms]
    return [{f"{prefix}{name}.{each.prefix}": each.slots for name, each in gemm.items()} for gemm in projections]


def _merged(saved: dict[str, Scales], prefixes: list[str]) -> dict[str, Any]:
    """The first linear's keys. A fused step is the first's alone, so those that lag behind it were merged before."""
    found = {prefix: saved[prefix] for prefix in prefixes if prefix in saved}
    for prefix, each in found.items():
        checked_state(each._asdict(), prefix)
    steps = {prefix: int(each.steps[INPUT].sum()) for prefix, each in found.items()}
    apart = [each for prefix, each in found.items() if steps[prefix] >= steps.get(prefixes[0], 0)]
    fields = functools.reduce(Scales.merged, apart)._asdict() if apart else {}
    return {prefixes[0] + field: value for field, value in fields.items()}


def _before_load(block: Block, state: dict[str, Any], prefix: str, *_: Any) -> None:
    saved = take_scales(dict(state))
    for gemm in _joint(block, prefix) if saved else ():
        state.update(_merged(saved, list(gemm)))


def share_scales(block: Block) -> None:
    """Those that its linears have now, and those of any later load."""
    register_load_hook(block.module, functools.partial(_before_load, block))
    for gemm in _joint(block, ""):
        if any(slot.steps or slot.touched for slots in gemm.values() for slot in slots):
            state = {key: value for prefix, slots in gemm.items() for key, value in slots.state_dict(prefix).items()}
            prefixes = list(gemm)
            gemm[prefixes[0]].load_state_dict(_merged(take_scales(state), prefixes), prefixes[0])
