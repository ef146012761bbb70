"""A GEMM joined to its collective, by any of the overlap methods."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from distfp8.kernels.gemm import Gate, Product
from distfp8.kernels.matrix import QuantizedMatrix, padded
from distfp8.tensor_parallel.methods import ATOMIC, RING, OverlapMethod, atomic_parts, feature_parts, gemm_chunks
from userbuffers import plan
from userbuffers.collectives import Scatter, start_sharing, when_complete
from userbuffers.peer.layout import Part, Push, Sends
from userbuffers.reduce import sum_slots
from userbuffers.transports import AT_ONCE, Pending, Transport, ranks_after
from userbuffers.transports.peer_memory import PeerRound, PeerTransport

_STREAMS = 3  # a chunk's GEMM seldom fills its last wave, so the next ones start beside it
_SUM_SMS = 8  # for the sums beside a scattering GEMM


@functools.cache
def _side_streams(stream: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(stream.device) for _ in range(_STREAMS - 1)]


def _each_on_its_stream(steps: list[range], spread: bool, device: torch.device) -> Iterator[range]:
    if not (spread and device.type == "cuda"):
        yield from steps
        return
    current = torch.cuda.current_stream(device)
    streams = [current, *_side_streams(current)][: len(steps)]
    for stream in streams[1:]:
        plan.call(stream.wait_stream, current)
    try:
        for i, step in enumerate(steps):
            torch.cuda.set_stream(streams[i % len(streams)])
            yield step
    finally:
        torch.cuda.set_stream(current)
    for stream in streams[1:]:
        plan.call(current.wait_stream, stream)


def gathered(shard: QuantizedMatrix, transport: Transport) -> Callable[[Tensor], QuantizedMatrix]:
    """What makes all ranks' rows of the slots that they were shared to.

    Ranks share a whole tensor's scale already. Those of blocks are 3% of the bytes, and travel ahead of them.
    """
    scales = shard.scale_inv
    if scales is not None and shard.block_height:
        scales = start_sharing(scales, transport, AT_ONCE, lambda slots: plan.cat([*slots], 1)).wait()
    return lambda slots: QuantizedMatrix(slots.flatten(0, 1), scales, shard.block_height)


def start_gather(
    shard: QuantizedMatrix,
    transport: Transport,
    how: Push,
    read: Callable[[QuantizedMatrix], Tensor],
    beside: Product | None = None,
) -> tuple[Pending[Tensor], Product | None]:
    """`read` of all ranks' rows. Also gives `beside`, which must be computed next, and may have the sends to make."""
    whole, round = gathered(shard, transport), transport.open(shard.data.shape, shard.data.dtype, how)
    if beside is not None and beside.can_send() and isinstance(round, PeerRound):
        if sends := round.share_by_gemm(shard.data.contiguous()):
            beside = beside._replace(gate=Gate(round.lease, sends=sends))
    else:
        round.share(shard.data.contiguous())
    return when_complete(round, transport, lambda slots: read(whole(slots))), beside


def gather_then_multiply(
    shard: QuantizedMatrix,
    product: Product,
    transport: Transport,
    method: OverlapMethod,
    also: Callable[[QuantizedMatrix], object] | None = None,
) -> Tensor:
    """product(all ranks' rows). `also` may read those rows before they are given up."""
    rank, size, rows, whole = transport.rank, transport.size, len(shard.data), gathered(shard, transport)
    round = transport.open(shard.data.shape, shard.data.dtype, method.push)
    full, fitted = whole(round.slots), product.widened() if method.name == ATOMIC else product
    out = fitted.empty(size * rows)
    if method.name == ATOMIC:
        assert isinstance(round, PeerRound)
        if (sends := round.share_by_gemm(shard.data.contiguous())) is None:
            round.settle()  # the GEMM waits on every SM, so no send of ours may still need one
        gate = Gate(round.lease, True, rows, rank, lambda _, chunk: round.wait([chunk]), sends=sends)
        fitted._replace(gate=gate).of(full, out)
        if also is not None:
            round.wait(ranks_after(transport))  # they are there, but after a fault this makes them NaN
    else:
        round.share(shard.data.contiguous(), in_order=method.name == RING)
        for chunks in _each_on_its_stream(gemm_chunks(method, rank, size), method.name == RING, full.data.device):
            round.wait(chunk for chunk in chunks if chunk != rank)
            span = slice(chunks.start * rows, chunks.stop * rows)
            fitted.of(full.part(span), out[span])
    if also is not None:
        also(full)
    round.close()
    return product.trimmed(out)


def multiply_then_scatter(
    a: QuantizedMatrix, product: Product, transport: Transport, method: OverlapMethod, addend: Tensor | None = None
) -> Pending[Tensor]:
    """This rank's rows of the sum of all ranks' products, plus the bias and `addend`. Its own are computed last."""
    a, features = a.by_row(), len(product.b.data)
    if method.name == ATOMIC:
        assert isinstance(transport, PeerTransport)
        wide = product.widened()
        addend = None if addend is None else padded(addend, len(addend), len(wide.b.data))
        total = _scatter_atomically(a, wide, transport, method, addend)
        return Pending(lambda: product.trimmed(total.wait()))
    size, first, spans = transport.size, (transport.rank + 1) % transport.size, feature_parts(method, features)
    products, rows = [product.features(span) for span in spans], len(a.data) // size
    outs = [each.empty(len(a.data)) for each in products]
    scatters = [Scatter(out, transport, method.push, method.fp8_wire) for out in outs]
    for each, out, scatter in zip(products, outs, scatters):
        for chunks in _each_on_its_stream(gemm_chunks(method, first, size), method.name == RING, a.data.device):
            tokens = slice(chunks.start * rows, chunks.stop * rows)
            each.without_bias().of(a.part(tokens), out[tokens])
            scatter.send(chunks)

    def finish() -> Tensor:
        addends = [None if addend is None else addend[:, span].contiguous() for span in spans]
        sums = zip(scatters, products, addends)
        return plan.cat([scatter.total(each.bias, added).wait() for scatter, each, added in sums], 1)

    return Pending(finish)


def _scatter_atomically(
    a: QuantizedMatrix, product: Product, transport: PeerTransport, method: OverlapMethod, addend: Tensor | None
) -> Pending[Tensor]:
    """The GEMM finishes one part of the features for all owners, then the next. So the link starts early, and all
    but the last part are summed beside the GEMM, on the SMs that it leaves free."""
    engine, rank, owners = transport.engine, transport.rank, ranks_after(transport)
    rows, features = len(a.data) // transport.size, len(product.b.data)
    parts = atomic_parts(rows * product.dtype.itemsize, features) if transport.sender.by_kernel(method.push) else 1
    out, width = product.empty(rows), features // parts
    pieces = out.new_empty((parts, transport.size, rows, width))
    round = transport.open((parts, rows, width), product.dtype, method.push)
    bias = None if product.bias is None else product.bias.contiguous()

    def count(part: int, chunk: int) -> None:
        engine.add_produced(round.lease, part, chunk, rows * width)

    def add_up(part: int) -> None:
        round.wait(owners, Part(part, parts, rank, rows * width))
        columns = slice(part * width, (part + 1) * width)
        own, added = (rank, pieces[part, rank]), None if addend is None else addend[:, columns]
        sum_slots(round.slots[:, part], own, None if bias is None else bias[columns], added, out[:, columns])

    def multiply(sends: Sends | None, sm_margin: int) -> None:
        sm_margin += _SUM_SMS * (parts > 1 and not engine.may_reorder())
        gate = Gate(round.lease, False, rows, owners[0], count, parts, sends)
        product._replace(bias=None, gate=gate).of(a, pieces.flatten(1, 2), None, sm_margin)

    round.deliver_as_counted(pieces, multiply, start := engine.mark())

    def finish() -> Tensor:
        if parts > 1:
            with engine.beside_gemm(round.lease, owners[0], start):
                for part in range(parts - 1):
                    add_up(part)
        add_up(parts - 1)
        round.close()
        return out

    return Pending(finish)
