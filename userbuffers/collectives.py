"""Collectives along dimension 0. Sums are taken in FP32 and rounded once, so error does not grow with the group.

The `start_` functions trust their caller to have checked that the ranks agree.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from userbuffers import plan, settings
from userbuffers.peer.layout import Push
from userbuffers.reduce import decode, encode, message_bytes, sum_dtype, sum_slots
from userbuffers.transports import AT_ONCE, Levels, Pending, Round, T, Transport, ranks_after
from userbuffers.transports.matching import agreed_sizes
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.workspace import Group, Workspace

_ONE_SHOT_BYTES = 400_000  # about where its extra traffic starts to cost more than a second synchronisation


def when_complete(round: Round, transport: Transport, read: Callable[[Tensor], Tensor]) -> Pending[Tensor]:
    """`read` makes a new tensor from the slots."""

    def finish() -> Tensor:
        round.wait(ranks_after(transport))
        result = read(round.slots)
        round.close()
        return result

    return Pending(finish)


def start_sharing(shard: Tensor, transport: Transport, how: Push, read: Callable[[Tensor], Tensor]) -> Pending[Tensor]:
    round = transport.open(shard.shape, shard.dtype, how)
    round.share(shard.contiguous())
    return when_complete(round, transport, read)


def start_all_gather(shard: Tensor, transport: Transport, how: Push = AT_ONCE) -> Pending[Tensor]:
    return start_sharing(shard, transport, how, lambda slots: slots.flatten(0, 1).clone())


class Scatter:
    """A reduce-scatter whose chunks may be sent one by one, as they are written. Each goes straight to its owner,
    so a partial sum is rounded once however many ranks there are."""

    def __init__(self, partial: Tensor, transport: Transport, how: Push, fp8: bool) -> None:
        self.chunks = partial.view(transport.size, len(partial) // transport.size, *partial.shape[1:])
        self._transport, self._fp8, own = transport, fp8, self.chunks[transport.rank]
        shape, dtype = ((message_bytes(own.numel()),), torch.uint8) if fp8 else (own.shape, own.dtype)
        self.round = transport.open(shape, dtype, how)

    def send(self, owners: range) -> None:
        rank, messages = self._transport.rank, self.chunks[owners.start : owners.stop]
        messages = encode(messages) if self._fp8 else messages
        if peers := [peer for peer in ranks_after(self._transport) if peer in owners]:
            self.round.deliver([(peer, messages[peer - owners.start]) for peer in peers])
        if self._fp8 and rank in owners:
            self.round.slots[rank] = messages[rank - owners.start]

    def total(self, bias: Tensor | None, addend: Tensor | None = None) -> Pending[Tensor]:
        """`addend` is contiguous, and like this rank's chunk."""
        rank = self._transport.rank

        def read(slots: Tensor) -> Tensor:
            own = self.chunks[rank]
            if not self._fp8:
                return sum_slots(slots, (rank, own), bias, addend)
            total = _decoded(slots, own, 1, bias)
            return total if addend is None else total.add_(addend)

        return when_complete(self.round, self._transport, read)


def start_reduce_scatter(
    partial: Tensor, transport: Transport, how: Push = AT_ONCE, bias: Tensor | None = None, fp8: bool = False
) -> Pending[Tensor]:
    scatter = Scatter(partial.contiguous(), transport, how, fp8)
    scatter.send(range(transport.size))
    return scatter.total(bias)


def _decoded(messages: Tensor, like: Tensor, parts: int, bias: Tensor | None) -> Tensor:
    out = like.new_empty(like.shape)
    decode(messages, out.view(parts, out.numel() // parts))
    return out if bias is None else out.add_(bias)


def _algorithm(partial: Tensor, transport: Transport) -> str:
    asked, levels = settings.ALLREDUCE(), transport.levels
    if asked != "auto" and (asked != "hierarchical" or levels is not None):
        return asked
    if transport.size == 2 or partial.nbytes <= _ONE_SHOT_BYTES:
        return "one_shot"
    # Between hosts it sends a node's share of the values, but in FP32.
    return "hierarchical" if levels is not None and levels.inside.size * partial.itemsize > 4 else "two_shot"


def _start_sum_by_levels(rows: Tensor, levels: Levels, how: Push, bias: Tensor | None, fp8: bool) -> Pending[Tensor]:
    """This rank's part, within its node, of the whole group's sum. The nodes' sums travel unrounded."""
    inside, dtype = levels.inside, sum_dtype(rows.dtype)
    scatter = Scatter(rows, inside, how, fp8=False)
    scatter.send(range(inside.size))
    scatter.round.slots[inside.rank] = scatter.chunks[inside.rank]
    node_sum = when_complete(scatter.round, inside, lambda slots: sum_slots(slots.to(dtype)))

    def finish() -> Tensor:
        part = node_sum.wait()
        assert isinstance(inside, PeerTransport)
        plan.call(inside.check)  # other hosts could not tell a fault's NaN from a value
        addend = None if bias is None else bias.to(dtype)
        return start_all_reduce(part, levels.between, bias=addend, fp8=fp8).wait().to(rows.dtype)

    return Pending(finish)


def start_all_reduce(
    partial: Tensor, transport: Transport, how: Push = AT_ONCE, bias: Tensor | None = None, fp8: bool = False
) -> Pending[Tensor]:
    """All ranks hold the same bits: either each adds the same bytes in the same order, or one adds and shares."""
    algorithm, size, partial = _algorithm(partial, transport), transport.size, partial.contiguous()
    if algorithm == "one_shot":
        if not fp8:
            return start_sharing(partial, transport, how, lambda slots: sum_slots(slots, bias=bias))
        message = encode(partial.view(1, partial.numel()))[0]
        return start_sharing(message, transport, how, lambda slots: _decoded(slots, partial, 1, bias))
    # A bias runs along the last dimension, so the parts are whole rows.
    rows = partial.view(-1, 1) if bias is None else partial.view(-1, len(bias))
    levels = transport.levels if algorithm == "hierarchical" else None
    if levels is not None:  # the nodes share out the rows, and only what crosses hosts may be FP8
        transport, size = levels.inside, levels.inside.size
    padding = -len(rows) % size
    padded = plan.cat([rows, rows.new_empty(padding, rows.shape[1]).zero_()]) if padding else rows
    if levels is None:
        mine = start_reduce_scatter(padded, transport, how, bias, fp8)
    else:
        mine, fp8 = _start_sum_by_levels(padded, levels, how, bias, fp8), False

    def read(slots: Tensor) -> Tensor:
        whole = _decoded(slots, padded, size, None) if fp8 else slots.flatten(0, 1)
        return whole[: len(rows)].view(partial.shape).clone()

    return Pending(
        lambda: start_sharing(encode(mine.wait()[None])[0] if fp8 else mine.wait(), transport, AT_ONCE, read).wait()
    )


def _agreed(operation: str, tensor: Tensor, group: Group, fp8: bool = False) -> tuple[Workspace, Transport]:
    workspace = Workspace.of_any(group)
    workspace.agree(f"{operation} of {tensor.dtype} {list(tensor.shape)}{' in FP8' * fp8} on {tensor.device.type}")
    if fp8 and tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"fp8=True needs FP32, FP16 or BF16 values, not {tensor.dtype}.")
    return workspace, workspace.transport(tensor.device)


def _checked(workspace: Workspace, pending: Pending[T]) -> T:
    """CPU ranks know of a fault by now. A GPU's shows at a later call."""
    result = pending.wait()
    workspace.raise_if_faulted()
    return result


def all_gather(shard: Tensor, group: Group = None) -> Tensor:
    """Every rank's shard, joined along dimension 0 in rank order."""
    workspace, transport = _agreed("all_gather", shard, group)
    return _checked(workspace, start_all_gather(torch.atleast_1d(shard.detach()), transport))


def reduce_scatter(partial: Tensor, group: Group = None, *, fp8: bool = False) -> Tensor:
    """This rank's part, along dimension 0, of the sum over the ranks. `fp8` rounds what travels to E4M3."""
    workspace, transport = _agreed("reduce_scatter", partial, group, fp8)
    if partial.dim() == 0 or len(partial) % transport.size:
        raise ValueError(f"Dimension 0 of shape {list(partial.shape)} does not divide among {transport.size} ranks.")
    return _checked(workspace, start_reduce_scatter(partial.detach(), transport, fp8=fp8))


def all_reduce(partial: Tensor, group: Group = None, *, fp8: bool = False) -> Tensor:
    """The sum over the ranks, with the same bits on each. `fp8` rounds what travels to E4M3."""
    workspace, transport = _agreed(
        f"all_reduce ({settings.ALLREDUCE.name}={settings.ALLREDUCE()})", partial, group, fp8
    )
    return _checked(workspace, start_all_reduce(partial.detach(), transport, fp8=fp8))


def exchange(sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], group: Group = None) -> Pending[None]:
    """Start sending to, and receiving from, the given ranks of the group. Call `wait()` on the result.

    Every rank of the group calls it, and waits in the same order, if need be with nothing to send or receive.
    """
    workspace = Workspace.of_any(group)
    for peer, tensor in (*sends.items(), *receives.items()):
        if peer == workspace.rank or not 0 <= peer < workspace.size:
            raise ValueError(f"{peer} is not another rank of this group of {workspace.size}.")
        if not tensor.is_contiguous():
            raise ValueError(f"The tensor for rank {peer} has strides {tensor.stride()}. Pass a contiguous one.")
    outgoing, incoming = ([(peer, tensor.detach()) for peer, tensor in side.items()] for side in (sends, receives))
    devices = [tensor.device for _, tensor in outgoing + incoming if tensor.is_cuda]
    on_gpu = workspace.agree("an exchange", number=bool(devices))
    if on_gpu and len(devices) != len(outgoing + incoming):
        raise ValueError("An exchange cannot mix CPU and GPU tensors. Move them all to one kind of device.")
    agreed_sizes(outgoing, incoming, workspace.ranks, workspace.channel.all_gather)
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    pending = workspace.transport(devices[0] if devices else device).exchange(outgoing, incoming)
    return Pending(lambda: _checked(workspace, pending))
