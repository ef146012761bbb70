"""Summing and clipping gradients across a mesh."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from distfp8.layers.base import Layer
from distfp8.layers.projection_layer import fused_weights
from distfp8.scaling.agreement import alike, state
from distfp8.tensor_parallel.main_grad import main_grad_of
from userbuffers.workspace import Workspace

_BUCKET_ELEMENTS = 1 << 25
_SAME_MODEL = "Ranks must hold the same model, with the same parameters frozen, and make the same calls."
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")  # which only some ranks may have

_SplitOver = dict[tuple[dist.ProcessGroup, ...], list[tuple[str, Tensor]]]  # named gradients, by their groups


class _Role(NamedTuple):
    """How a parameter relates to the tensor-parallel ranks."""

    name: str
    sharded: bool
    partial: bool  # replicated, but each rank's gradient covers only its own tokens


def _roles(model: nn.Module) -> dict[nn.Parameter, _Role]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"Pass the model itself, not a {type(model).__name__}: its layers know what is sharded.")
    # Modules that know nothing of the groups, such as an embedding, are taken to see what the layers see.
    ambient = any(isinstance(module, Layer) and module.sequence_parallel for module in model.modules())
    roles: dict[nn.Parameter, _Role] = {}
    for path, module in model.named_modules():
        layer, prefix = module if isinstance(module, Layer) else None, _WRAPPERS.sub("", f"{path}.").lstrip(".")
        for name, parameter in module.named_parameters(recurse=False):
            sharded = getattr(parameter, "tensor_model_parallel", False)
            partial = getattr(parameter, "sequence_parallel", ambient)
            if layer is not None:
                sharded = sharded or name in layer.sharded_parameters
                partial = partial if layer.sequence_parallel is None else layer.sequence_parallel
            if parameter not in roles or sharded:
                roles[parameter] = _Role(prefix + name, sharded, partial and not sharded)
        for i, parameter in enumerate(_unwrapped_by(module)):
            roles[parameter] = _Role(f"{prefix}parameter {i}", False, False)
    return roles


def _unwrapped_by(module: nn.Module) -> list[nn.Parameter]:
    """DDP with a `device_mesh` trains the local tensors of DTensors, and hides them from `parameters()`."""
    held = module._module_parameters if isinstance(module, nn.parallel.DistributedDataParallel) else []
    return [parameter for parameter in held if hasattr(parameter, "_st_info")]


def _layout(parameter: nn.Parameter) -> Any:
    """What has the mesh and the placements of a parameter that is or was a DTensor; for any other, None."""
    return parameter if isinstance(parameter, DTensor) else getattr(parameter, "_st_info", None)


def _workspaces(mesh: DeviceMesh) -> dict[str, Workspace]:
    """The mesh's dimensions that have more than one rank."""
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"mesh={mesh!r} must be a DeviceMesh, as init_distributed gives.")
    names = mesh.mesh_dim_names or ()
    if not names or not all(name in ("dp", "cp", "tp", "pp") or name.startswith("dp_") for name in names):
        raise ValueError(
            f"The mesh has dimensions {names}. Name them 'dp', 'cp' and 'tp', as init_distributed does. "
            "It may also have 'pp', and several that begin with 'dp_'."
        )
    return {name: Workspace.of(mesh.get_group(name)) for i, name in enumerate(names) if mesh.size(i) > 1}


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _main_grads(model: nn.Module) -> dict[nn.Parameter, Tensor]:
    """The buffers that stand for `grad` where a layer has `fuse_wgrad_accumulation`."""
    return {weight: buffer for weight in fused_weights(model) if (buffer := main_grad_of(weight)) is not None}


def _already_reduced(model: nn.Module, parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, set[int]]:
    """For each parameter, the ranks over which DDP, FSDP2 or DTensor's own rules look after its gradient."""
    ranks: dict[nn.Parameter, set[int]] = defaultdict(set)
    members = functools.cache(lambda mesh: set(mesh.mesh.flatten().tolist()))
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            for parameter in module._module_parameters:
                ranks[parameter] |= set(dist.get_process_group_ranks(module.process_group))
    for parameter in parameters:
        if (layout := _layout(parameter)) is not None:
            ranks[parameter] |= members(layout.device_mesh)
    return ranks


def _finish_partial_sums(model: nn.Module) -> None:
    """Under sequence parallelism a replicated DTensor's gradient is Partial, until FSDP2 or this adds it up."""
    unfinished: dict[tuple[DeviceMesh, int], dict[nn.Parameter, str]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        for dim, placement in enumerate(getattr(parameter.grad, "placements", ())):
            if placement.is_partial("sum") and parameter.placements[dim].is_replicate():  # type: ignore[attr-defined]
                unfinished[parameter.device_mesh, dim][parameter] = _WRAPPERS.sub("", name)  # type: ignore[attr-defined]
    for (mesh, dim), names in unfinished.items():
        if mesh.size(dim) > 1:
            _sum_over(names, {}, Workspace.of(mesh.get_group(dim)))
        for parameter in names:
            grad: Any = parameter.grad
            placements = [Replicate() if i == dim else each for i, each in enumerate(grad.placements)]
            parameter.grad = DTensor.from_local(_local(grad), mesh, placements, shape=grad.shape, stride=grad.stride())
    for parameter in model.parameters():
        grad = parameter.grad
        if isinstance(parameter, DTensor) and isinstance(grad, DTensor) and grad.placements != parameter.placements:
            parameter.grad = grad.redistribute(placements=parameter.placements)


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket, elements = [], 0
    for gradient in gradients:
        bucket.append(gradient)
        elements += gradient.numel()
        if elements >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
    if bucket:
        yield bucket


def _compare(workspace: Workspace, call: str, gradients: list[str]) -> None:
    """Collective: raise unless all ranks are in one call with the same gradients, and name the first that differs."""
    if not alike(gradients, functools.partial(state, workspace, call, _SAME_MODEL)):
        for gradient in (*gradients, "no further gradient"):
            state(workspace, f"{gradient} in {call}", _SAME_MODEL)


def _sum_over(names: dict[nn.Parameter, str], main_grads: dict[nn.Parameter, Tensor], workspace: Workspace) -> None:
    def described(parameter: nn.Parameter) -> str:
        like, kind = main_grads.get(parameter, parameter), "main_grad" if parameter in main_grads else "grad"
        return f"{names[parameter]}.{kind} of {like.dtype} {list(_local(like).shape)}"

    parameters = list(names)
    _compare(workspace, "a call of sync_gradients", [described(parameter) for parameter in parameters])
    if not parameters:
        return
    # A layer that some rank skipped has no gradient there. One that all skipped keeps none.
    present = bytes(parameter.grad is not None for parameter in parameters)
    gradients = []
    for parameter, anywhere in zip(parameters, workspace.channel.merge(present, lambda a, b: bytes(map(max, a, b)))):
        if parameter in main_grads:
            gradients.append(main_grads[parameter])
        elif anywhere:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(_local(parameter.grad))
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        workspace.sum_(flat)
        parts = flat.split([gradient.numel() for gradient in bucket])
        torch._foreach_copy_(bucket, [part.view(gradient.shape) for part, gradient in zip(parts, bucket)])


@torch.no_grad()
def sync_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Sum gradients, in FP32, over the ranks that saw different tokens, unless DDP or FSDP2 has reduced them.

    Call it once for each optimizer step, after the last backward, with the loss divided by the global token count.
    """
    roles, main_grads = _roles(model), _main_grads(model)
    reduced = _already_reduced(model, roles)
    workspaces = {name: workspace for name, workspace in _workspaces(mesh).items() if name != "pp"}
    _finish_partial_sums(model)
    for name, workspace in workspaces.items():
        owed = [p for p, role in roles.items() if p.requires_grad and (name != "tp" or role.partial)]
        owed = [p for p in owed if p in main_grads or not reduced[p].issuperset(workspace.ranks)]
        _sum_over({parameter: roles[parameter].name for parameter in owed}, main_grads, workspace)


def _shard_groups(parameter: nn.Parameter) -> tuple[dist.ProcessGroup, ...]:
    """The groups over which a DTensor is split."""
    layout = _layout(parameter)
    placements = enumerate(() if layout is None else layout.placements)
    return tuple(layout.device_mesh.get_group(i) for i, placement in placements if not placement.is_replicate())


def _compare_clipping(split_over: _SplitOver, max_norm: float) -> None:
    """A rank may lack its part of a split gradient. The others count on each rank alone, so all must have them."""
    for group in dict.fromkeys(group for groups in split_over for group in groups):
        sums = [f"a norm that is split over {len(groups)} groups" for groups in split_over if group in groups]
        whole = [f"{name}.grad" for groups, named in split_over.items() if group not in groups for name, _ in named]
        if group.size() > 1:
            _compare(Workspace.of(group), f"a call of clip_grad_norm_ with max_norm={max_norm:g}", sums + sorted(whole))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, mesh: DeviceMesh | None = None) -> Tensor:
    """Scale the gradients so that the whole model's have an L2 norm of at most `max_norm`. Returns the norm before.

    Call it after `sync_gradients`. It does not wait for the GPU. Along a "pp" dimension, ranks hold different stages.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm={max_norm} must be at least 0.")
    roles, workspaces = _roles(model), {} if mesh is None else _workspaces(mesh)
    tp, stages = workspaces.get("tp"), workspaces.get("pp")
    if tp is None and any(role.sharded for role in roles.values()):
        raise ValueError("The model is tensor parallel, so clip_grad_norm_ needs the mesh with its 'tp' dimension.")
    _finish_partial_sums(model)
    main_grads = _main_grads(model)
    split_over: _SplitOver = {}
    for parameter, role in roles.items():
        groups = _shard_groups(parameter) + ((tp.group,) if tp is not None and role.sharded else ())
        gradient = main_grads.get(parameter, parameter.grad)
        split_over.setdefault(groups, []).extend(() if gradient is None else [(role.name, _local(gradient))])
    _compare_clipping(split_over, max_norm)
    total = torch.zeros((), dtype=torch.float64, device=next((p.device for p in roles), "cpu"))
    for groups, named in split_over.items():
        squares = torch.zeros_like(total)
        if filled := [gradient for _, gradient in named if gradient.numel()]:
            wide = torch.float64 if any(g.dtype == torch.float64 for g in filled) else torch.float32
            squares = torch.stack(torch._foreach_norm(filled, 2, dtype=wide)).double().square().sum()
        for group in groups:
            Workspace.of(group).sum_(squares)
        total += squares
    if stages is not None:
        stages.sum_(total)
    norm = total.sqrt().float()
    if gradients := [gradient for named in split_over.values() for _, gradient in named]:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
