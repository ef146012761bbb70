"""`sync_gradients`: the sums and means that the ledger says are still owed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from distfp8._torch import foreach_copy_, foreach_mul_, foreach_norm, local
from distfp8.distributed.gradients import groups, regions, replicas
from distfp8.distributed.gradients.averaging import check_mean
from distfp8.distributed.gradients.copies import grid_of
from distfp8.distributed.gradients.parameters import Held, means_of, parameters_of, spreads_of, trained
from distfp8.distributed.gradients.regions import Trained
from distfp8.module.weight_gradients import finish_wgrad_queues
from distfp8.quantization.agreement import device_of, merged
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Entry, Mean, Ranks, main_grad_of
from userbuffers.workspace import Workspace

_BUCKET_ELEMENTS = 1 << 25
_CALL = "a call of sync_gradients"
_PRESENT, _ARRIVED, _STEPPED, _SKIPPED = 1, 2, 4, 8  # a gradient's state: any rank's sets a bit

Owed = list[tuple[Held, Entry, int]]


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


def _sum_over(gradients: list[Tensor], workspace: Workspace, divisor: int = 1) -> None:
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        workspace.sum_(flat)
        parts = (flat if divisor == 1 else flat.div_(divisor)).split([gradient.numel() for gradient in bucket])
        foreach_copy_(bucket, [part.view(gradient.shape) for part, gradient in zip(parts, bucket)])


def finish_partial_sums(parameters: list[Held]) -> None:
    """Under sequence parallelism a replicated DTensor's gradient is Partial, until FSDP2 or this adds it up."""
    named: list[tuple[str, Any]] = [each[:2] for each in parameters if isinstance(each.parameter.grad, DTensor)]
    unfinished: dict[tuple[DeviceMesh, int], dict[str, Any]] = defaultdict(dict)
    for name, parameter in named:
        for dim, placement in enumerate(parameter.grad.placements):
            if placement.is_partial("sum") and parameter.placements[dim].is_replicate():
                unfinished[parameter.device_mesh, dim][name] = parameter
    for (mesh, dim), owed in unfinished.items():
        if mesh.size(dim) > 1:
            groups.compare(workspace := Workspace.of(mesh.get_group(dim)), _CALL, [f"{name}.grad" for name in owed])
            _sum_over([local(parameter.grad) for parameter in owed.values()], workspace)
        for parameter in owed.values():
            grad = parameter.grad
            placements = [Replicate() if i == dim else each for i, each in enumerate(grad.placements)]
            parameter.grad = DTensor.from_local(local(grad), mesh, placements, shape=grad.shape, stride=grad.stride())
    for _, parameter in named:
        if parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def _described(held: Held, entry: Entry) -> str:
    buffer = main_grad_of(held.parameter) if entry.fused else None
    like, kind = (held.parameter, "grad") if buffer is None else (buffer, "main_grad")
    return f"{held.name}.{kind} of {like.dtype} {list(like.shape)}"


def _news(entry: Entry) -> int:
    return _STEPPED * entry.stepped if entry.synced else _ARRIVED


def _states(pairs: Trained, workspaces: dict[str, Workspace]) -> bytes:
    """Collective. Each gradient's flags, over the whole mesh."""
    skipped = {wrapper: wrapper.skipped() for wrapper in {held.wrapper for held, _ in pairs} if wrapper is not None}
    for name, workspace in workspaces.items():
        described = [held.name if name == "tp" and held.sharded else _described(held, entry) for held, entry in pairs]
        groups.compare(workspace, _CALL, described)

    def own(held: Held, entry: Entry) -> int:
        unreduced = held.wrapper is not None and skipped[held.wrapper]
        return _news(entry) | _PRESENT * (entry.gradient() is not None) | _SKIPPED * unreduced

    states = merged((own(*pair) for pair in pairs), workspaces.values())
    for (held, _), state in zip(pairs, states):
        if state & _SKIPPED and held.record is not None:
            raise ValueError(
                f"FSDP2 still holds the gradient of {held.name} unreduced. Call set_requires_gradient_sync(True) and "
                "set_requires_all_reduce(True) before the last backward, and sync_gradients after it."
            )
    return states


def _forget_outdated_sums(pairs: Trained, states: bytes, workspaces: dict[str, Workspace]) -> None:
    """Collective. Hooks do not see a CUDA graph's replay, or an assignment. Where they saw nothing and no optimizer
    has stepped, a gradient is still the sum if the ranks still agree on it."""
    doubtful = []
    for (_, entry), state in zip(pairs, states):
        if state & _ARRIVED:
            entry.reopen()  # on the ranks that skipped the layer too
        elif state & _STEPPED or not state & _PRESENT:
            entry.summed = {}
        elif entry.summed and not capturing():
            doubtful.append(entry)
    changed = bytearray(len(doubtful))
    grids = (grid_of(spread, workspaces) for spread in (None, *spreads_of(held for held, _ in pairs)))
    for workspace in dict.fromkeys(each for grid in grids for each in grid.values()):
        sums = {i: entry.gradient() for i, entry in enumerate(doubtful) if workspace.ranks in entry.summed}
        for i, spread in zip(sums, groups.spreads_over(list(sums.values()), workspace)):
            changed[i] |= spread > 0
    for entry, anywhere in zip(doubtful, merged(changed, workspaces.values())):
        if anywhere:
            entry.summed = {}


def _filled(held: Held, entry: Entry) -> Tensor:
    """A layer that some rank skipped has no gradient there."""
    if entry.gradient() is None:
        held.parameter.grad = torch.zeros_like(held.parameter)
    gradient = entry.gradient()
    assert gradient is not None
    if gradient.layout != torch.strided:
        raise ValueError(f"The gradient of {held.name} is sparse, and cannot be summed. Build it with sparse=False.")
    return gradient


def _is_averaged(held: Held, means: Iterable[Mean | None], ranks: Ranks) -> bool:
    """A parameter outside the wrappers of its model goes the way that they do."""
    mean = next((each for each in means if each is not None and groups.covers(each.ranks, ranks)), None)
    if mean is not None and mean.divisor not in (1, len(mean.ranks)):
        raise ValueError(
            f"FSDP2 divides gradients by {mean.divisor:g}, but does not hold {held.name}. Give it to fully_shard too, "
            "or leave set_gradient_divide_factor out."
        )
    return mean is not None and mean.divisor != 1


def _reduce_over(workspace: Workspace, owed: Owed, wrappers: list[Mean]) -> None:
    """Where a wrapper averages, so does this, for what it has missed. A mean can be taken again, so is not noted."""
    sums, means, ranks = [], [], workspace.ranks
    for held, entry, state in owed:
        reduced: list[groups.Members] = [held.managed, *entry.summed]
        done = [each for each in reduced if groups.overlap(each, ranks)]
        if not all(groups.covers(each, ranks) for each in done):
            raise ValueError(
                f"The gradient of {held.name} is reduced over ranks {sorted(done[0])} already, which are only some of "
                f"the mesh's group {list(workspace.ranks)}. Give the mesh a dimension for each, such as 'dp_shard' "
                "and 'dp_replicate', and pass one mesh to every call."
            )
        by_ddp = held.wrapper is not None and held.wrapper.is_ddp and groups.covers(held.wrapper.mean.ranks, ranks)
        missed = by_ddp and (entry.fused or state & _SKIPPED)
        if missed or (not done and _is_averaged(held, [entry.mean, *wrappers], ranks)):
            means.append(_filled(held, entry))
        elif not done:
            sums.append(_filled(held, entry))
            entry.summed[ranks] = workspace.rank == 0
    _sum_over(sums, workspace)
    _sum_over(means, workspace, workspace.size)


def _reduce_tensor_parallel(model: nn.Module, present: Owed, workspaces: dict[str, Workspace], apart: bool) -> None:
    """If the ranks began `apart`, with unequal weights, their gradients differ wherever a parameter lies."""
    tp, sequence = workspaces["tp"], regions.is_sequence_parallel(model)
    for held, entry, _ in present:
        if "tp" not in grid_of(held.spread, workspaces) and not regions.is_partial(held, entry, sequence):
            raise ValueError(
                f"{held.name} is spread over tensor-parallel ranks, whose tokens are the same and would count "
                f"{tp.size} times. Use sequence parallelism, or a group of data- and context-parallel ranks."
            )
    present = [each for each in present if "tp" in grid_of(each[0].spread, workspaces)]
    if not apart:
        regions.classify(model, [each[:2] for each in present if not each[1].summed], workspaces, sequence)
    parts = [each for each in present if regions.is_partial(*each[:2], sequence)]
    _reduce_over(tp, parts, means_of(held for held, _, _ in parts))
    if apart:
        whole = [each[:2] for each in present if not (each[0].sharded or regions.is_partial(*each[:2], sequence))]
        _sum_over(
            [_filled(held, entry) for held, entry in whole if not groups.covers(held.managed, tp.ranks)], tp, tp.size
        )


def _reduce_replicas(present: Owed, workspaces: dict[str, Workspace]) -> None:
    means = means_of(held for held, _, _ in present)
    data = [workspace.ranks for name, workspace in workspaces.items() if name != "tp"]
    owed: dict[Workspace, Owed] = defaultdict(list)
    for held, entry, state in present:
        if held.spread is not None:
            check_mean(held.name, held.mean, means, data)
        for name, workspace in grid_of(held.spread, workspaces).items():
            if name != "tp":
                owed[workspace].append((held, entry, state))
    for workspace, own in owed.items():
        _reduce_over(workspace, own, means)


def _sum_tied_weight(copies: Trained, tie: replicas.Tie, pp: Workspace) -> None:
    """The stages in between add zeros."""
    gradients = [_filled(*each) for each in copies]
    total = gradients[0] if gradients else torch.zeros(tie.shape, dtype=tie.dtype, device=device_of(pp))
    for gradient in gradients[1:]:
        total += gradient
    _sum_over([total], pp)
    for i, (gradient, (_, entry)) in enumerate(zip(gradients, copies)):
        gradient.copy_(total)
        entry.summed[pp.ranks] = pp.rank == tie.first_holder and i == 0


def _tie_is_owed(copies: Trained, pp: Workspace) -> bool:
    """Collective. What has arrived on one stage reopens the gradient on the others too."""
    anywhere = merged([sum({_news(entry) for _, entry in copies})], [pp])[0]
    for _, entry in copies if anywhere & _ARRIVED else ():
        entry.reopen()
    return bool(anywhere)


@torch.no_grad()
def share_overflow(gradients: Iterable[Tensor | None], workspaces: list[Workspace]) -> None:
    """Collective: if any rank has an Inf or a NaN, put a NaN in every gradient. The host does not wait.

    One rank's overflow must make every rank skip the step, or their shards and their loss scales drift apart.
    """
    if not workspaces:
        return
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        if gradient is not None and gradient.numel() and gradient.layout == torch.strided:
            kinds[gradient.device, gradient.dtype].append(gradient)
    found = torch.zeros((), device=device_of(workspaces[0]))
    for alike in kinds.values():
        found += (torch.stack(foreach_norm(alike, torch.inf)) * 0).sum().to(found)  # NaN, or else 0
    for workspace in workspaces:
        workspace.sum_(found)
    for (device, dtype), alike in kinds.items():
        foreach_mul_([each.as_strided((1,), (1,)) for each in alike], (found + 1).to(device, dtype))


@torch.no_grad()
def sync_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Make every gradient that of all ranks' losses: their sum, in FP32, or the mean where DDP or FSDP2 averages.

    Collective over `mesh`. Call it after the last backward of a step. More calls, after any backward, change nothing
    in the result. The first also gives all copies of a parameter the first rank's values.
    """
    parameters, workspaces = parameters_of(model), groups.workspaces_of(mesh)
    pp = workspaces.pop("pp", None)
    finish_wgrad_queues(model.modules())
    pairs, tie = trained(parameters), None if pp is None else replicas.tie_of(model, parameters, pp, _CALL)
    copies = [(held, entry) for held, entry in pairs if tie is not None and held.name in tie.names]
    tie = tie if pp is not None and tie is not None and _tie_is_owed(copies, pp) else None
    states = _states(pairs, workspaces)
    began_apart = replicas.equalise(model, parameters, workspaces, _CALL)
    finish_partial_sums(parameters)
    _forget_outdated_sums(pairs, states, workspaces)
    present = [(held, entry, state) for (held, entry), state in zip(pairs, states) if state & _PRESENT]
    if tp := workspaces.get("tp"):
        _reduce_tensor_parallel(model, present, workspaces, began_apart)
    _reduce_replicas(present, workspaces)
    if pp is not None and tie is not None:
        _sum_tied_weight(copies, tie, pp)
    spreads = spreads_of(held for held, _ in pairs)
    share_overflow((entry.gradient() for _, entry, _ in present), list(filter(None, (tp, *spreads, pp))))
    replica_groups = {spread: groups.replica_groups(grid_of(spread, workspaces)) for spread in (None, *spreads)}
    for held, entry in pairs:
        entry.synced, entry.stepped, entry.replicas = True, False, replica_groups[held.spread]
