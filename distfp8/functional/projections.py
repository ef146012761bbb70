"""`linear` and `mlp`: the dense block on any tensors."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.functional.dense import LinearCall, dense
from distfp8.functional.dense_config import Skip
from distfp8.functional.norm import Norm, check_norm
from distfp8.kernels.activation import NAMES, is_gated
from distfp8.kernels.matrix import E4M3
from distfp8.quantization.agreement import linears
from distfp8.quantization.slots import ScalingState, table
from distfp8.quantization.stack import Mode, active_mode
from distfp8.quantization.stored import checked_scale_shape
from distfp8.tensor_parallel.config import Overlap, Parallel
from userbuffers.workspace import Workspace

Parts = Tensor | Sequence[Tensor]
_SEQUENCES = (tuple, list, torch.nn.ParameterList)


class TensorParallel:
    """The ranks that split some weights. With `sequence_parallel` they split dimension 0 of the tokens too, outside
    a column layer and its row layer. `overlap=True` forces overlap, False forbids it, and None takes it where it pays.
    """

    def __init__(self, group: dist.ProcessGroup, sequence_parallel: bool = False, overlap: bool | None = None) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"group={group!r} must be a process group of this rank.")
        self._handle, self._ranks = Workspace.of(group).handle, group.size()
        self._sequence = bool(sequence_parallel)
        self._overlap = Overlap(overlap, overlap, False if overlap is False else None, overlap, overlap)

    def _as(self, column: bool, name: str) -> Parallel | None:
        group = self._handle, self._ranks
        return None if self._ranks == 1 else Parallel(column, self._sequence, *group, self._overlap, name)


def _parts(name: str, given: Parts | None, dims: int) -> tuple[Tensor, ...]:
    parts = () if given is None else tuple(given) if isinstance(given, _SEQUENCES) else (given,)
    if (dims == 2 and not parts) or not all([isinstance(each, Tensor) and each.dim() == dims for each in parts]):
        raise ValueError(f"{name} must be a {'matrix' if dims == 2 else 'vector'}, or a sequence of them.")
    return parts


def _check_tensor(name: str, given: object) -> None:
    if given is not None and not isinstance(given, Tensor):
        raise ValueError(f"{name} is a {type(given).__name__}. Pass a tensor, or None.")


@torch.compiler.assume_constant_result
def joins(index: int, group: int) -> bool:
    """A state learns its group at its first call. The ranks of another group would not share its scales."""
    slots = table.slots[index].linear
    if not slots[0].groups:
        for slot in slots:
            slot.assign(groups=(group,))
        linears(Workspace.from_handle(group)).enrol(index, slots[0].label)
    return group in slots[0].groups


def handle_of(state: ScalingState | None) -> Tensor | None:
    if state is not None and not isinstance(state, ScalingState):
        raise ValueError(f"A state must be a distfp8.functional.ScalingState, not a {type(state).__name__}.")
    return None if state is None else state.handle


def pair_of_states(name: str, state: Sequence[ScalingState] | None) -> Sequence[ScalingState | None]:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise ValueError(f"{name} takes a pair as its state: fc1's and fc2's.")
    if state is not None and (state[0] is None or state[1] is None or state[0] is state[1]):
        raise ValueError("fc1 and fc2 each need a ScalingState of their own.")
    return (None, None) if state is None else state


def require_states(name: str, handles: Sequence[Tensor | None], mode: Mode, first_microbatch: bool | None) -> None:
    delayed = mode.calibrating if mode.precision is None else mode.precision.delayed
    if any([each is None for each in handles]) and (delayed or first_microbatch is not None):
        why = "Delayed scaling" if delayed else "is_first_microbatch"
        raise ValueError(f"{why} keeps something from call to call. Give {name} a ScalingState for each weight.")


def _call(
    x: Tensor,
    prefix: str,
    weight: Parts,
    bias: Parts | None,
    scale_inv: Tensor | None,
    state: ScalingState | None,
    parallel: Parallel | None,
) -> LinearCall:
    weights, biases = _parts(f"{prefix}weight", weight, 2), _parts(f"{prefix}bias", bias, 1)
    first, rows = weights[0], [each.shape[0] for each in weights]
    if any([each.shape[1] != first.shape[1] or each.dtype != first.dtype for each in weights]):
        found = ", ".join([f"{each.dtype} {list(each.shape)}" for each in weights])
        raise ValueError(f"The parts of {prefix}weight must have one width and one dtype, but are {found}.")
    if len(biases) == 1 and len(rows) > 1 and biases[0].shape[0] == sum(rows):
        biases = biases[0].split_with_sizes(rows)
    if biases and [each.shape[0] for each in biases] != rows:
        raise ValueError(
            f"{prefix}bias has sizes {[each.shape[0] for each in biases]}, but its weight has {rows} rows."
        )
    _check_tensor(f"{prefix}weight_scale_inv", scale_inv)
    if any([each is not None and each.device != x.device for each in (*weights, *biases, scale_inv)]):
        raise ValueError(f"The input is on {x.device}, but part of {prefix}weight or {prefix}bias is not. Move it.")
    if not first.is_floating_point() or (first.itemsize == 1) != (scale_inv is not None):
        raise ValueError(f"{prefix}weight is {first.dtype}. Pass 16 bits or more, or {E4M3} with its scale_inv.")
    if scale_inv is not None:
        checked_scale_shape(f"{prefix}weight_scale_inv", scale_inv, first.dtype, sum(rows), first.shape[1])
        if scale_inv.dtype != torch.float32 or any([each.requires_grad for each in weights]):
            raise ValueError(f"A {prefix}weight in FP8 must be frozen, and its scale_inv must be torch.float32.")
    handle = handle_of(state)
    if state is not None and parallel is not None and not joins(state.index, parallel.group):
        raise ValueError(f"The ScalingState of {prefix}weight has served another group. Give each group its own.")
    return LinearCall(weights, scale_inv, biases, handle, parallel)


def _run(
    name: str,
    x: Tensor,
    calls: tuple[LinearCall, ...],
    norm: Norm | None,
    activation: int | None,
    residual: Tensor | None,
    first_microbatch: bool | None,
    checkpoint: bool = False,
) -> Tensor:
    if x.is_nested:
        raise ValueError(f"{name} takes no nested tensor. Pass its tokens as one plain tensor, such as x.values().")
    _check_tensor("residual", residual)
    mode, first, last = active_mode(None), calls[0], calls[-1]
    require_states(name, [each.handle for each in calls], mode, first_microbatch)
    if norm is not None:
        check_norm(norm, x)
        if first.parallel is not None and not first.parallel.column:
            raise ValueError("parallel_mode='row' would split the features that the norm spans. Leave the norm out.")
    # The GEMM adds a residual that is just like its output. Any other is left to PyTorch's broadcasting and promotion.
    features, device = sum([each.shape[0] for each in last.weights]), x.device.type
    dtype = torch.get_autocast_dtype(device) if not x.is_meta and torch.is_autocast_enabled(device) else x.dtype
    same_tokens = first.parallel is None or not first.parallel.sequence or first is not last
    alike = residual is not None and (residual.dtype, residual.device) == (dtype, x.device)
    fuses = residual is not None and alike and same_tokens and residual.shape == (*x.shape[:-1], features)
    skip = Skip.ADD if fuses and residual is x and norm is not None else Skip.NONE
    addend = None if not fuses or skip else residual
    out = dense(name, x, calls, mode, norm, activation, addend, skip, first_microbatch, False, checkpoint)
    return out if fuses or residual is None else out + residual


def _check_parallel(parallel: TensorParallel | None) -> None:
    if parallel is not None and not isinstance(parallel, TensorParallel):
        raise ValueError(f"parallel is a {type(parallel).__name__}. Pass distfp8.functional.TensorParallel(group).")


def linear(
    x: Tensor,
    weight: Parts,
    bias: Parts | None = None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    weight_scale_inv: Tensor | None = None,
    parallel: TensorParallel | None = None,
    parallel_mode: str | None = None,
    state: ScalingState | None = None,
    is_first_microbatch: bool | None = None,
) -> Tensor:
    """norm(x) @ weight.T + bias + residual, in FP8 inside `autocast`.

    Several weights, such as Q's, K's and V's, are ranges of one weight's rows, and take one GEMM. Under `parallel`
    they are this rank's share: of the rows if `parallel_mode` is "column", and of the columns if it is "row". A frozen
    weight may be E4M3, with its `weight_scale_inv`. Delayed scaling and `is_first_microbatch` need a `state`.
    """
    _check_parallel(parallel)
    if parallel_mode not in ((None,) if parallel is None else ("column", "row")):
        raise ValueError(
            f"parallel_mode={parallel_mode!r} must be 'column' or 'row' with `parallel`, and None without."
        )
    split = None if parallel is None else parallel._as(parallel_mode == "column", "")
    call = _call(x, "", weight, bias, weight_scale_inv, state, split)
    return _run("linear", x, (call,), norm, None, residual, is_first_microbatch)


def mlp(
    x: Tensor,
    fc1_weight: Parts,
    fc2_weight: Parts,
    fc1_bias: Parts | None = None,
    fc2_bias: Parts | None = None,
    *,
    activation: str = "gelu",
    norm: Norm | None = None,
    residual: Tensor | None = None,
    weight_scale_inv: Sequence[Tensor | None] = (None, None),
    parallel: TensorParallel | None = None,
    state: Sequence[ScalingState] | None = None,
    is_first_microbatch: bool | None = None,
    checkpoint: bool = False,
) -> Tensor:
    """fc2(activation(fc1(norm(x)))) + residual, with `linear`'s arguments. `state` and `weight_scale_inv` are pairs.

    Under a gated activation `fc1_weight` is the gate's rows and then the up projection's, or the pair of those two.
    Under `parallel`, fc1 is a column layer and fc2 a row layer. With `checkpoint` the backward runs fc1 again.
    """
    _check_parallel(parallel)
    if activation not in NAMES:
        raise ValueError(f"activation={activation!r} must be one of {', '.join(NAMES)}.")
    states = pair_of_states("mlp", state)
    if not (isinstance(weight_scale_inv, tuple | list) and len(weight_scale_inv) == 2):
        raise ValueError("mlp takes a pair as its weight_scale_inv: fc1's and fc2's.")
    column, row = (None, None) if parallel is None else (parallel._as(True, "fc1"), parallel._as(False, "fc2"))
    first = _call(x, "fc1_", fc1_weight, fc1_bias, weight_scale_inv[0], states[0], column)
    second = _call(x, "fc2_", fc2_weight, fc2_bias, weight_scale_inv[1], states[1], row)
    rows, needed = sum([each.shape[0] for each in first.weights]), second.weights[0].shape[1]
    if rows != needed * (2 if is_gated(NAMES[activation]) else 1):
        raise ValueError(
            f"With {activation}, an fc1_weight of {rows} rows does not fit an fc2_weight of {needed} columns."
        )
    return _run("mlp", x, (first, second), norm, NAMES[activation], residual, is_first_microbatch, checkpoint)
