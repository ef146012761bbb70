"""A GEMM joined to its collective, by any of the overlap methods."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.gemm import Gate, gemm_into, widened
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.tensor_parallel.methods import (
    ATOMIC,
    RING,
    GemmChunk,
    OverlapMethod,
    atomic_parts,
    feature_parts,
    gemm_chunks,
)
from userbuffers.collectives import Scatter, start_sharing
from userbuffers.peer.layout import Part
from userbuffers.reduce import sum_slots
from userbuffers.transports import AT_ONCE, Pending, Transport, ranks_after
from userbuffers.transports.peer_memory import PeerRound, PeerTransport

_STREAMS = 3  # a chunk's GEMM seldom fills its last wave, so the next ones start beside it


class Product(NamedTuple):
    """The part of a @ b.T + bias that stays on this rank."""

    b: QuantizedMatrix
    bias: Tensor | None
    dtype: torch.dtype
    fast: bool

    def empty(self, rows: int) -> Tensor:
        return self.b.data.new_empty((rows, len(self.b.data)), dtype=self.dtype)

    def of(self, a: QuantizedMatrix, out: Tensor | None = None, gate: Gate | None = None, sm_margin: int = 0) -> Tensor:
        out = self.empty(len(a.data)) if out is None else out
        return gemm_into(out, a, self.b, self.bias, self.fast, gate=gate, sm_margin=sm_margin)

    def features(self, part: slice) -> "Product":
        return Product(self.b.part(part), None if self.bias is None else self.bias[part], *self[2:])

    def fit_for(self, method: OverlapMethod) -> "Product":
        return Product(*widened(self.b, self.bias), *self[2:]) if method.name == ATOMIC else self

    def trimmed(self, out: Tensor) -> Tensor:
        """Undoes `fit_for`."""
        return out if out.shape[1] == len(self.b.data) else out[:, : len(self.b.data)].contiguous()


@functools.cache
def _side_streams(stream: torch.cuda.Stream) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(stream.device) for _ in range(_STREAMS - 1)]


def _each_on_its_stream(steps: list[GemmChunk], spread: bool, device: torch.device) -> Iterator[GemmChunk]:
    if not (spread and device.type == "cuda"):
        yield from steps
        return
    current = torch.cuda.current_stream(device)
    streams = [current, *_side_streams(current)][: len(steps)]
    for stream in streams[1:]:
        stream.wait_stream(current)
    try:
        for i, step in enumerate(steps):
            torch.cuda.set_stream(streams[i % len(streams)])
            yield step
    finally:
        torch.cuda.set_stream(current)
    for stream in streams[1:]:
        current.wait_stream(stream)


def _run_plan(
    method: OverlapMethod,
    first: int,
    size: int,
    a: QuantizedMatrix,
    parts: list[tuple[Product, Tensor]],
    before: Callable[[GemmChunk], None] = lambda _: None,
    after: Callable[[GemmChunk], None] = lambda _: None,
) -> None:
    """The one loop of the chunked methods. `parts` are the products and their outputs."""
    rows = len(a.data) // size
    for step in _each_on_its_stream(gemm_chunks(method, first, size, len(parts)), method.name == RING, a.data.device):
        (product, out), span = parts[step.part], slice(step.chunks.start * rows, step.chunks.stop * rows)
        before(step)
        product.of(a.part(span), out[span])
        after(step)


def gathered_scales(shard: QuantizedMatrix, transport: Transport) -> Tensor | None:
    """Ranks share a whole tensor's scale already. Those of blocks are 3% of the bytes, and travel ahead of them."""
    if shard.scale_inv is None or not shard.in_blocks:
        return shard.scale_inv
    return start_sharing(shard.scale_inv, transport, AT_ONCE, lambda slots: torch.cat(slots.unbind(), 1)).wait()


def gather_then_multiply(
    shard: QuantizedMatrix,
    product: Product,
    transport: Transport,
    method: OverlapMethod,
    also: Callable[[QuantizedMatrix], object] | None = None,
) -> Tensor:
    """product(all ranks' rows). `also` may read those rows before they are given up."""
    rank, size, rows, scale_inv = transport.rank, transport.size, len(shard.data), gathered_scales(shard, transport)
    round = transport.open(shard.data.shape, shard.data.dtype, method.push)
    round.share(shard.data.contiguous(), in_order=method.name == RING)
    full, fitted = QuantizedMatrix(round.slots.flatten(0, 1), scale_inv), product.fit_for(method)
    out = fitted.empty(size * rows)
    if method.name == ATOMIC:
        assert isinstance(round, PeerRound)
        fitted.of(full, out, Gate(round.lease, True, rows, rank, lambda _, c: round.wait([c])), round.sm_margin())
        if also is not None:
            round.wait(ranks_after(transport))  # they are there, but after a fault this makes them NaN
    else:
        _run_plan(method, rank, size, full, [(fitted, out)], lambda s: round.wait(c for c in s.chunks if c != rank))
    if also is not None:
        also(full)
    round.close()
    return product.trimmed(out)


def multiply_then_scatter(
    a: QuantizedMatrix, product: Product, transport: Transport, method: OverlapMethod
) -> Pending[Tensor]:
    """This rank's rows of the sum of all ranks' products, with the bias added once. Its own rows are computed last."""
    a = a.by_row()
    if method.name == ATOMIC:
        assert isinstance(transport, PeerTransport)
        total = _scatter_atomically(a, product.fit_for(method), transport, method)
        return Pending(lambda: product.trimmed(total.wait()))
    size, first = transport.size, (transport.rank + 1) % transport.size
    products = [product.features(part) for part in feature_parts(method, len(product.b.data))]
    parts = [(each._replace(bias=None), each.empty(len(a.data))) for each in products]
    scatters = [Scatter(out, transport, method.push, method.fp8_wire) for _, out in parts]
    _run_plan(method, first, size, a, parts, after=lambda step: scatters[step.part].send(step.chunks))

    def finish() -> Tensor:
        totals = [scatter.total(each.bias).wait() for scatter, each in zip(scatters, products)]
        return totals[0] if len(totals) == 1 else torch.cat(totals, dim=1)

    return Pending(finish)


def _scatter_atomically(
    a: QuantizedMatrix, product: Product, transport: PeerTransport, method: OverlapMethod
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
        own = (rank, pieces[part, rank])
        sum_slots(round.slots[:, part], own, None if bias is None else bias[columns], out[:, columns])

    # The GEMM is queued before the pushes and sums that wait for it, since streams may share a hardware queue.
    start, gate = engine.mark(), Gate(round.lease, False, rows, owners[0], count, parts)
    product._replace(bias=None).of(a, pieces.flatten(1, 2), gate, round.sm_margin())
    round.deliver_as_counted(pieces, start)

    def finish() -> Tensor:
        if parts > 1:
            with engine.beside_gemm(round.lease, owners[0], start):
                for part in range(parts - 1):
                    add_up(part)
        add_up(parts - 1)
        round.close()
        return out

    return Pending(finish)
