"""The two operations of experts: what each call needs before its plans run, such as scales, casts and sizes."""

from typing import Any

import torch

from distfp8.expert_parallel.sizes import Sizes, start_counting
from distfp8.functional import experts_passes as passes
from distfp8.functional.dense_config import Tensors, Wgrad
from distfp8.functional.experts_config import ExpertsConfig, Inputs, Kept
from distfp8.kernels.library import pass_operation
from distfp8.quantization.agreement import SAME_CALLS, linears, state
from distfp8.quantization.cast import CURRENT, Scale, begin
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, table
from distfp8.quantization.specs import described
from userbuffers import plan
from userbuffers.workspace import Workspace


def _agree(config: ExpertsConfig, handle: Any, doing: str, scale: Scale, tokens: int) -> int:
    """Collective. Returns the most tokens that any rank has."""
    key, precision = config.key, config.precision
    recipe = described(None) if precision is None else precision.description
    facts = [f"{doing} {recipe}", f"{key.experts} experts of {key.hidden} x {key.inner} in {key.dtype}"]
    facts += [f"capacity={key.capacity}"] + ["no stored scale"] * (config.delayed and scale.stored is None)
    workspace = Workspace.from_handle(key.group)  # type: ignore[arg-type]
    if handle is None:
        return state(workspace, ", ".join(facts), SAME_CALLS, tokens)
    return linears(workspace).agree(handle.tolist(), ", ".join(facts), number=tokens)


def _run_forward(config: ExpertsConfig, handles: Any, tensors: Any) -> Tensors:
    key, inputs, scales = config.key, Inputs(*tensors), [CURRENT, CURRENT]
    slots: Any = [None if handle is None else table.slots[handle.tolist()].linear for handle in handles]
    if config.delayed and handles[0] is not None:
        groups = None if config.precision is None else key.group, None
        scales = [begin(each, INPUT, inputs.x.device, key.trains, group) for each, group in zip(slots, groups)]
    counted: Any = ()
    if key.group is not None:
        doing = f"a forward of {inputs.index.shape[1]} {inputs.index.dtype} routes a token"
        most = _agree(config, handles[0], doing, scales[0], len(inputs.index))
        counted, finish = start_counting(
            inputs.index, key.experts, Workspace.from_handle(key.group), key.capacity, most
        )
    tokens = (
        plan.run(passes.cast_input, config, (inputs.x, *scales[0]))
        if config.precision or config.delayed
        else (None, None)
    )
    caches = key.first_microbatch is not None and handles[0] is not None
    needed = (key.trains,) * 2 if caches else (config.wanted.x, config.differentiable)
    casts = [
        config.layers.casts((weight,), backward, each[WEIGHT] if caches else None, bool(key.first_microbatch))
        for weight, backward, each in zip(inputs[4:6], needed, slots)
    ]
    sizes = Sizes(0, torch.sym_max(inputs.index.numel(), 1), 1) if key.group is None else finish()
    sizes = sizes._replace(parts=1) if config.precision is None else sizes  # PyTorch's GEMM takes whole groups
    results = plan.run(passes.forward, (config, sizes), (*tensors, *tokens, *scales[1], *casts[0], *casts[1], *counted))
    if not config.differentiable:
        return results
    fc1, fc2 = (config.layers.kept(each, key.first_microbatch is not None) for each in casts)
    nothing = None, None
    return *results, *(tokens if config.keeps_tokens else nothing), *(fc1 if config.wanted.x else nothing), *fc2


def _shapes_of_forward(config: ExpertsConfig, tensors: Tensors) -> Tensors:
    with plan.shapes_only():
        return _run_forward(config, (None, None), tensors)


@pass_operation(_shapes_of_forward, results=1 + len(Kept._fields))
def experts_forward(config: ExpertsConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` to the output and `Kept`."""
    return _run_forward(config, handles, tensors)


def _shapes_of_backward(config: ExpertsConfig, tensors: Any) -> Tensors:
    dy, kept, key = tensors[0], Kept(*tensors[1 + len(Inputs._fields) :]), config.key
    dw = [
        dy.new_empty(key.experts, *(shape[::-1] if key.transposed else shape), dtype=dtype)
        for shape, dtype in zip(config.widths, config.dw_dtypes)
    ]
    dweights, dbias = map(kept.row_weights.new_empty, (kept.route_rows.shape, (key.experts, config.widths[0][0])))
    found = Inputs(dy.new_empty(dy.shape), None, dweights, None, dw[0], dw[1], dbias)
    return tuple([each if wanted else None for each, wanted in zip(found, config.wanted)])


@pass_operation(_shapes_of_backward, results=len(Inputs._fields), shows_views=False)
def experts_backward(
    config: ExpertsConfig, handles: Any, tensors: Any, wgrads: tuple[Wgrad, ...] = (), targets: Tensors = ()
) -> Tensors:
    """From the output's gradient, the saved `Inputs` and `Kept`, to the gradients of the `Inputs` but the addend's."""
    key, scales, wgrads = config.key, [CURRENT, CURRENT], wgrads or config.wgrads
    if config.delayed and (config.precision is None or config.backward_precision is not None):
        for i, group in enumerate((None, None if config.precision is None else key.group)):
            scales[i] = begin(table.slots[handles[i].tolist()].linear, GRADIENT, tensors[0].device, True, group)
    if key.group is not None:
        needs = zip(("input", "routing weights", "fc1_weight"), (config.wanted.x, config.wanted.weights, wgrads[0]))
        _agree(config, handles[0], f"a backward to {[name for name, wanted in needs if wanted]}", scales[1], 0)
    return plan.run(passes.backward, (config, wgrads), (*tensors, *scales[0], *scales[1], *targets))
