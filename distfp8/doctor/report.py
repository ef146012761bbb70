"""Reports what each layer ran in and on, and why.

For the share of a forward's matrix FLOPs that ran in FP8, our layers know how many tokens they last had. Others are
taken to have had as many as the one of ours before them.
"""

from collections.abc import Iterator
from typing import NamedTuple, TextIO

import torch
from torch import nn

from distfp8._torch import class_name
from distfp8.attention.dot_product import DotProductAttention
from distfp8.functional.reports import LastRun, packed_scores
from distfp8.kernels.activation import in_kernels
from distfp8.kernels.attention import backends
from distfp8.kernels.gemm import has_kernel
from distfp8.kernels.matrix import E4M3
from distfp8.module.conversion import WHY_NOT
from distfp8.module.converted import OwnForward, obstacle
from distfp8.module.experts import Experts
from distfp8.module.projection import Projection, fp8_kernels
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.roles import features_of, is_linear, roles_of, stacks_experts
from distfp8.module.router import Router
from distfp8.quantization.specs import Attention, Precision
from distfp8.tensor_parallel import choosing
from userbuffers.workspace import Workspace

_CHOSEN_EXPERTS = ("top_k", "num_experts_per_tok", "moe_top_k", "moe_topk", "num_experts_per_token")

_DTYPES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32", torch.float64: "FP64"}
_NEVER = "  never ran"


class Work(NamedTuple):
    """One layer's, over all the tensor-parallel ranks."""

    per_token: float
    tokens: int | None = None
    in_fp8: bool = False


def _expert_count(experts: nn.Module) -> int:
    """On all the ranks."""
    if isinstance(experts, Experts):
        return experts.num_local_experts * experts.ep_size
    return next((each.shape[0] for each in experts.parameters() if each.dim() == 3), getattr(experts, "num_experts", 1))


def _chosen_share(model: nn.Module, name: str, experts: nn.Module) -> float:
    """Of stacked experts, the part that a token meets."""
    block = model.get_submodule(name.rpartition(".")[0])
    holders = [*block.modules(), getattr(experts, "config", None), getattr(model, "config", None)]
    chosen = [getattr(holder, key, None) for holder in holders for key in _CHOSEN_EXPERTS]
    count = _expert_count(experts)
    return min(1.0, next((each for each in chosen if isinstance(each, int)), count) / count)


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
    first = (blocks := layer._blocks())[0][0]
    if (run := first.last_run).dtype is None:
        return None
    gathered = first.mode == ("column" if isinstance(layer, Experts) else "row")  # by the time that it is noted
    shares = layer.tp_size if layer.sequence_parallel and not gathered else 1
    weights = sum(each.shape.in_features * sum(map(sum, each.shape.sections.values())) for each in blocks[0])
    tokens = sum(block[0].last_run.tokens or 0 for block in blocks) * shares
    return Work(2 * weights, None if run.tokens is None else tokens, run.precision is not None)


def work_of(model: nn.Module, name: str, module: nn.Module) -> Work | None:
    """None for a module that multiplies no matrices, or is known not to have run."""
    if isinstance(module, ProjectionLayer):
        work = _linear_work(module)
        if work is not None and isinstance(module, Experts):
            return work._replace(per_token=work.per_token * _expert_count(module) * _chosen_share(model, name, module))
        if work is not None or not isinstance(module, OwnForward):  # whose forward may multiply in another way
            return work
    if isinstance(module, DotProductAttention):
        return _attention_work(module)
    if isinstance(module, Router):
        run, shares = module._last_run, module.tp_size if module.sequence_parallel else 1
        return None if run.dtype is None else Work(2 * module.weight.numel(), run.tokens and run.tokens * shares)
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


def _dtype_name(run: LastRun) -> str:
    return _DTYPES.get(run.dtype, str(run.dtype))  # type: ignore[arg-type]


def _recipe(precision: Precision, run: LastRun) -> str:
    name = "DelayedScaling" if precision.delayed else f"Float8{'Block' if precision.blocks else 'Current'}Scaling"
    in_fp8 = "E4M3" if precision.quantizers[2].dtype == E4M3 else "E5M2"
    gradients = in_fp8 if precision.override is None else _dtype_name(run)
    return f"{name}, with gradients in {gradients}"


def _precision(run: LastRun, in_fp8: str) -> Iterator[str]:
    if run.precision is not None:
        yield f"  ran {in_fp8}"
        yield f"  recipe: {_recipe(run.precision, run)}"
    else:
        why = "torch.func or forward-mode differentiation was active" if run.transformed else "no autocast was enabled"
        yield f"  ran in {_dtype_name(run)}, since {why}"


def _transports(kind: str, workspace: Workspace | None) -> Iterator[str]:
    for chosen in [] if workspace is None else workspace.choices():
        yield f"  {kind} transport: {chosen.transport.name} ({chosen.why})"


def _experts(title: str, layer: Experts) -> Iterator[str]:
    (fc1, fc2), own = layer._projections, layer.local_experts
    shapes = " and ".join(f"{each.out_features} x {each.in_features}" for each in (fc1, fc2))
    yield f"{title}: {_expert_count(layer)} experts of {shapes}, {'tensor' if fc1.mode else 'not tensor'} parallel"
    if layer.ep_size > 1:
        room = "by each call's counts" if layer.capacity is None else f"for {layer.capacity:g} times the mean load"
        yield f"  experts {own[0]} to {own[-1]} are on this one of {layer.ep_size} ranks, with buffers sized {room}"
    if fc1.last_run.dtype is None:
        yield _NEVER
        return
    kernel = "distfp8's GEMM" if has_kernel(next(layer.parameters())) else "PyTorch reference"
    yield from _precision(fc1.last_run, f"in FP8: grouped GEMMs by {kernel}")
    if getattr(layer, "gate", True) is None:  # of converted ones
        yield "  not fused: its own activation runs between the GEMMs"
    yield from _transports("expert-parallel", layer._ep)
    yield from _transports("tensor-parallel", layer._tp if fc1.mode else None)
    if layer.ep_size == 1 and not fc1.mode:
        yield "  no communication"


def _router(title: str, layer: Router) -> Iterator[str]:
    yield f"{title}: router to {layer.top_k} of {layer.num_experts} experts, by {layer.routing.score_function}"
    run, means = layer._last_run, {"a loss": layer.balancing_loss, "a bias": layer.expert_bias_rate}
    yield _NEVER if run.dtype is None else f"  ran in {_dtype_name(run)} with unrounded logits, as under any recipe"
    yield f"  balanced by {' and '.join(name for name, rate in means.items() if rate) or 'nothing'}"


def _linear(layer: ProjectionLayer, block: list[Projection], projection: Projection) -> Iterator[str]:
    run = block[0].last_run
    if run.dtype is None:
        yield _NEVER + " a product with its weight by linear, matmul or addmm" * isinstance(layer, OwnForward)
        return
    yield from _precision(run, fp8_kernels(next(layer.parameters())))
    if projection is block[-1] and layer._activation is not None and not in_kernels(layer._activation):
        yield f"  {layer.activation} by PyTorch reference"
    first, place = block[0].slots.index, block.index(projection)
    decisions = [
        (each, choosing.taken[first, each][place][0]) for each in (False, True) if (first, each) in choosing.taken
    ]
    for backward, decision in decisions:
        if decision is not None:
            yield f"  {'backward' if backward else 'forward'}: {decision.kind}"
            yield f"    method: {decision.method.name} ({decision.why})"
            yield f"    kernel: {decision.kernel}"
            yield f"    transport: {decision.transport} ({decision.why_transport})"
    if not any(decision for _, decision in decisions):
        yield "  no communication" + ("" if projection.mode is None else " yet")


def _attention(layer: DotProductAttention) -> Iterator[str]:
    run = layer._last_run
    if run.dtype is None:
        yield _NEVER
        return
    quantized = run.attention != Attention.HIGH_PRECISION
    backward = f", and its backward in {_dtype_name(run)}" if run.attention == Attention.FP8_FORWARD else ""
    yield f"  ran in FP8, with Q and K in INT8{backward}" if quantized else f"  ran in {_dtype_name(run)}"
    taken = backends.taken.get((layer._heads, layer._groups, layer._head_dim_qk), {})
    passes = quantized, run.attention == Attention.FP8  # the forward and the backward
    kinds = {backends.FP8 if each else backends.HIGH_PRECISION for each in passes}
    if choices := [str(choice) for name, choice in taken.items() if backends.BACKENDS[name].precision in kinds]:
        yield f"  kernel for these heads: {' and '.join(choices)}"
    levels = {"a2a": layer._cp.a2a_group, "all_gather" if layer._cp.at_once else "p2p": layer._cp.ring}
    for mode, workspace in levels.items():
        yield from _transports(mode, workspace)


def _why_not(name: str, module: nn.Module, roles: dict[nn.Module, str]) -> str:
    if not is_linear(module):
        stacked = stacks_experts(name, module)
        usual = "its experts are stacked in one parameter" if stacked else "it holds its weight in no linear layer"
        return vars(module).get(WHY_NOT) or usual
    role = f"it is {roles[module]}" if module in roles else None
    return vars(module).get(WHY_NOT) or role or obstacle(module) or "convert has not seen it"


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With the attention layers that `register_attention` keeps beside a transformers model's modules."""
    for name, module in model.named_modules():
        yield name, module
        kept = [each for held in vars(module).values() if isinstance(held, tuple) for each in held]
        for layer in [each for each in kept if isinstance(each, DotProductAttention)][-1:]:
            yield name, layer


def _lines(model: nn.Module) -> Iterator[str]:
    roles = roles_of(model)
    for name, module in _modules(model):
        title = name or class_name(module)
        if isinstance(module, Experts):
            yield from _experts(title, module)
        elif isinstance(module, Router):
            yield from _router(title, module)
        elif isinstance(module, ProjectionLayer):
            for block, projection in ((own, each) for own in module._blocks() for each in own):
                shape = f"{projection.out_features} x {projection.in_features}"
                yield f"{title}.{projection.weights[0]}: {shape}, {projection.mode or 'not'} parallel"
                yield from _linear(module, block, projection)
        elif isinstance(module, DotProductAttention):
            yield f"{title}: attention"
            yield from _attention(module)
        elif is_linear(module) or holds_matrices(name, module):
            width, count = features_of(module)
            yield f"{title}.weight: {count} x {width}" if is_linear(module) else f"{title}: {class_name(module)}"
            yield f"  not converted: {_why_not(name, module, roles)}"


def explain(model: nn.Module, file: TextIO | None = None) -> None:
    """Print what each layer last ran in, or why it is not converted, and the share of the matrix FLOPs in FP8.

    Our layers also name their kernels, transport and overlap method, and why they took them. Call it after a step.
    It does not communicate, so one rank may call it alone. The wording may change.
    """
    if not (lines := list(_lines(model))):
        print("The model has no linear or attention layers.", file=file)
        return
    works = [(name, work) for name, module in _modules(model) if (work := work_of(model, name, module)) is not None]
    print(*lines, f"FP8 share of the forward's matrix FLOPs: {fp8_share(works):.1%}", sep="\n", file=file)
