"""Reports what each layer ran on, and why."""

from collections.abc import Iterator
from typing import TextIO

from torch import nn

from distfp8.layers.attention import DotProductAttention
from distfp8.layers.projection import Projection, fp8_kernels
from distfp8.layers.projection_layer import ProjectionLayer
from distfp8.ops.activation import in_kernels
from distfp8.ops.attention import backends
from distfp8.tensor_parallel import choosing


def _linear(layer: ProjectionLayer, projection: Projection) -> Iterator[str]:
    yield f"  {fp8_kernels(getattr(layer, projection.weights[0]))}"
    if projection is layer._projections[-1] and layer._activation is not None and not in_kernels(layer._activation):
        yield f"  {layer.activation} by PyTorch reference"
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
