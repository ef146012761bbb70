"""Reports what each layer ran on, and why."""

from collections.abc import Iterator
from typing import TextIO

from torch import nn

from distfp8.layers.attention import DotProductAttention
from distfp8.layers.projection import Projection
from distfp8.layers.projection_layer import ProjectionLayer
from distfp8.ops import native
from distfp8.ops.attention import backends
from distfp8.ops.gemm import plain_kernel
from distfp8.tensor_parallel import choosing


def _linear(layer: ProjectionLayer, projection: Projection) -> Iterator[str]:
    weight = getattr(layer, projection.weights[0])
    casts = "distfp8's quantizer" if native.runs_kernels(weight) else "PyTorch reference"
    yield f"  in FP8: casts by {casts}, plain GEMMs by {plain_kernel(weight)}"
    decisions = [(backward, choosing.taken.get((projection.slots.index, backward))) for backward in (False, True)]
    for backward, decision in decisions:
        if decision is not None:
            yield f"  {'backward' if backward else 'forward'}: {decision.kind}"
            yield f"    method: {decision.method.name} ({decision.why})"
            yield f"    kernel: {decision.kernel}"
            yield f"    transport: {decision.transport}"
    if not any(decision for _, decision in decisions):
        yield "  no communication" + ("" if projection.mode is None else " yet")


def _lines(model: nn.Module) -> Iterator[str]:
    for name, module in model.named_modules():
        title = name or type(module).__name__
        if isinstance(module, ProjectionLayer):
            for projection in module._projections:
                shape = f"{projection.out_features} x {projection.in_features}"
                yield f"{title}.{projection.weights[0]}: {shape}, {projection.mode or 'not'} parallel"
                yield from _linear(module, projection)
        elif isinstance(module, DotProductAttention):
            choices = backends.taken.get((module._heads, module._groups, module._key_channels), {}).values()
            yield f"{title}: attention"
            yield f"  kernel for these heads: {' and '.join(map(str, choices)) or 'none has run yet'}"
            levels = {"a2a": module._cp.team, "all_gather" if module._cp.at_once else "p2p": module._cp.ring}
            for mode, workspace in levels.items():
                for chosen in [] if workspace is None else workspace.choices():
                    yield f"  {mode} transport: {chosen.transport.name} ({chosen.why})"


def explain(model: nn.Module, file: TextIO | None = None) -> None:
    """Print the kernel, transport and overlap method that each layer last took, and why. Call it after a step.

    It does not communicate, so one rank may call it alone. The wording may change.
    """
    print("\n".join(_lines(model)) or "The model has no distfp8 layers.", file=file)
