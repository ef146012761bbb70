"""The share of a forward's matrix FLOPs that ran in FP8.

Our layers know how many tokens they last had. Others are taken to have had as many as the one of ours before them.
"""

from typing import NamedTuple

from torch import nn

from distfp8.attention.dot_product import DotProductAttention
from distfp8.functional.reports import packed_scores
from distfp8.module.converted import OwnForward
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.roles import features_of, is_linear, stacks_experts
from distfp8.quantization.specs import Attention

_CHOSEN_EXPERTS = ("top_k", "num_experts_per_tok", "moe_top_k", "moe_topk", "num_experts_per_token")


class Work(NamedTuple):
    """One layer's, over all the tensor-parallel ranks."""

    per_token: float
    tokens: int | None = None
    in_fp8: bool = False


def _chosen_share(model: nn.Module, name: str, experts: nn.Module) -> float:
    """Of stacked experts, the part that a token meets."""
    block = model.get_submodule(name.rpartition(".")[0])
    holders = [*block.modules(), getattr(experts, "config", None), getattr(model, "config", None)]
    chosen = [getattr(holder, key, None) for holder in holders for key in _CHOSEN_EXPERTS]
    counts = [*(each.shape[0] for each in experts.parameters() if each.dim() == 3), getattr(experts, "num_experts", 1)]
    return min(1.0, next((each for each in chosen if isinstance(each, int)), counts[0]) / counts[0])


def holds_matrices(name: str, module: nn.Module) -> bool:
    """Whether it is no linear layer, yet multiplies its tokens by a parameter of its own."""
    routes = type(module).__name__.endswith(("Router", "Gate", "Gating")) and bool(_matrix_elements(module))
    return routes or stacks_experts(name, module) or isinstance(module, nn.MultiheadAttention)


def _matrix_elements(module: nn.Module) -> int:
    return sum(
        each.numel() for key, each in module.named_parameters(recurse=False) if each.dim() > 1 and "bias" not in key
    )


def _attention_work(layer: DotProductAttention) -> Work | None:
    run = layer._last_run
    if not run.tokens or run.keys is None:
        return None
    queries, keys = run.offsets
    met = run.keys * layer._cp.size if queries is None else packed_scores(queries, keys) / layer._cp.size / run.tokens
    per_key = 2 * layer.num_attention_heads * (layer._head_dim_qk + layer._head_dim_v)
    return Work(per_key * met, run.tokens, run.attention != Attention.HIGH_PRECISION)


def _linear_work(layer: ProjectionLayer) -> Work | None:
    first = layer._projections[0]
    if (run := first.last_run).dtype is None:
        return None
    shares = layer.tp_size if layer.sequence_parallel and first.mode != "row" else 1
    weights = sum(each.shape.in_features * sum(map(sum, each.shape.sections.values())) for each in layer._projections)
    return Work(2 * weights, None if run.tokens is None else run.tokens * shares, run.precision is not None)


def work_of(model: nn.Module, name: str, module: nn.Module) -> Work | None:
    """None for a module that multiplies no matrices, or is known not to have run."""
    if isinstance(module, ProjectionLayer):
        work = _linear_work(module)
        if work is not None or not isinstance(module, OwnForward):  # whose forward may multiply in another way
            return work
    if isinstance(module, DotProductAttention):
        return _attention_work(module)
    if is_linear(module):
        width, count = features_of(module)
        return Work(2 * width * count)
    if holds_matrices(name, module):
        share = _chosen_share(model, name, module) if stacks_experts(name, module) else 1
        return Work(2 * _matrix_elements(module) * share)
    return None


def fp8_share(works: list[tuple[str, Work]]) -> float:
    """`works` are by name, in the model's order. An expert's tokens are no guide to those of other layers."""
    guides = [None if "experts" in name.split(".") else work.tokens for name, work in works]
    usual, sums = next((count for count in guides if count is not None), 1), [0.0, 0.0]
    for (_, work), guide in zip(works, guides):
        usual = usual if guide is None else guide
        sums[work.in_fp8] += work.per_token * (usual if work.tokens is None else work.tokens)
    return sums[True] / (sum(sums) or 1)
