"""Routed SwiGLU experts as other libraries run them, each with its permutations. Routes are given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, silu


class Peer(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    parameters: list[Any]


def by_torch(fc1: Tensor, fc2: Tensor) -> Peer:
    """In BF16, as transformers does by default."""
    fc1, fc2 = nn.Parameter(fc1.detach()), nn.Parameter(fc2.detach())
    experts = torch.arange(len(fc1), device=fc1.device)

    def forward(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        chosen, order = index.flatten().sort()
        ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)
        gate, up = grouped_mm(x.index_select(0, order // index.shape[1]), fc1.mT, offs=ends).chunk(2, 1)
        y = grouped_mm(silu(gate) * up * weights.flatten()[order, None].to(x.dtype), fc2.mT, offs=ends)
        return torch.empty_like(y).index_copy_(0, order, y).view(*index.shape, -1).sum(1)

    return Peer(forward, [fc1, fc2])


def by_transformer_engine(fc1: Tensor, fc2: Tensor, recipe_name: str | None) -> Peer:
    """As Megatron-Core calls it: the weight multiplies a compiled activation."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe

    count = len(fc1)
    linears = [te.GroupedLinear(count, *w.shape[:0:-1], bias=False, params_dtype=w.dtype) for w in (fc1, fc2)]
    for linear, stacked in zip(linears, (fc1, fc2)):
        for parameter, weight in zip(linear.parameters(), stacked):
            parameter.data = weight.detach()
    scaling = None if recipe_name is None else getattr(recipe, recipe_name)()

    def forward(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        chosen = torch.zeros(len(x), count, dtype=torch.bool, device=x.device).scatter_(1, index, True)
        shares = weights.new_zeros(chosen.shape).scatter(1, index, weights)
        rows, row_weights, places, padding, counts = te.moe_permute_and_pad_with_probs(
            x, shares, chosen, chosen.sum(0), 16
        )
        splits = counts.tolist()
        with te.autocast(enabled=scaling is not None, recipe=scaling):
            y = linears[1](_weighted_swiglu(linears[0](rows, splits), row_weights), splits)
        return te.moe_unpermute(y, places, restore_shape=x.shape, pad_offsets=padding)

    return Peer(forward, [each for linear in linears for each in linear.parameters()])


@torch.compile(dynamic=True)
def _weighted_swiglu(hidden: Tensor, weights: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, 1)
    return (silu(gate) * up * weights[:, None]).to(hidden.dtype)


def by_sonic_moe(fc1: Tensor, fc2: Tensor, tunes: bool) -> Peer:
    """In BF16. Tuning takes many minutes for each shape; without it, each GEMM has its default tiling."""
    from quack import gemm_interface
    from quack.autotuner import AutotuneConfig
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    for name in () if tunes else ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned"):
        getattr(gemm_interface, name).configs = [AutotuneConfig(config=None)]
    fc1, fc2 = nn.Parameter(torch.stack(fc1.detach().chunk(2, 1), 2).flatten(1, 2)), nn.Parameter(fc2.detach())

    def forward(x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        tokens = torch.arange(len(x), device=x.device, dtype=torch.int32)[:, None].expand(index.shape)
        routes = weights.flatten(), tokens.flatten(), index.flatten().int()
        layers, stream = (
            (fc1.permute(1, 2, 0), None, fc2.permute(1, 2, 0), None),
            torch.cuda.current_stream().cuda_stream,
        )
        return moe_general_routing_inputs(x, *routes, *layers, len(fc1), stream, ActivationType.SWIGLU)[0]

    return Peer(forward, [fc1, fc2])
