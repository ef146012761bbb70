"""The way from tokens to their experts, and back.

Among ranks, each has a slot for each other's tokens, and returns one sum for each token in it. All messages are of one
size, so every transport serves. Ranks' tokens are taken in parts, in the order in which they arrive, and this rank's
own come last: the next part arrives, and the last one's sums leave, while the experts work.
"""

import math
from typing import NamedTuple

from torch import Tensor, float32

from distfp8.kernels.matrix import QuantizedMatrix, aligned
from distfp8.kernels.routes import Keys, sum_routes, take_rows
from distfp8.quantization.slots import capturing
from userbuffers import plan
from userbuffers.transports import AT_ONCE, BESIDE, Push, Transport, ranks_after
from userbuffers.transports.peer_memory import PeerTransport

# The share of the ranks after which each part ends. The first arrives, and the last leaves, with nothing to hide it.
_PART_ENDS = (1,), (1 / 2, 1), (1 / 4, 3 / 4, 1), (1 / 4, 5 / 8, 7 / 8, 1)


def _for_tokens(rows: Tensor, route_rows: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if rows.dim() == 2:
        return sum_routes(rows, route_rows, None, addend, out)
    column = route_rows.numel(), 1
    out = None if out is None else out.view(column)
    return sum_routes(rows[:, None], route_rows.view(column), out=out).view(route_rows.shape)


class Inbox:
    """Tokens that are here already."""

    def __init__(self, tokens: QuantizedMatrix) -> None:
        self.tokens = tokens

    def after(self, parts: range) -> QuantizedMatrix:
        """All tokens, of which those of these parts have arrived."""
        return self.tokens

    def close(self) -> None:
        """After the last use of the tokens."""


class Outbox:
    """Takes rows, and gives each token the sum of its own, plus the addend. Of a number for each row, it gives each
    token those of its routes."""

    def __init__(self, route_rows: Tensor, addend: Tensor | None) -> None:
        self.route_rows, self.addend = route_rows, addend

    def add(self, rows: Tensor, parts: range) -> None:
        self._total = _for_tokens(rows, self.route_rows, self.addend)

    def total(self) -> Tensor:
        return self._total


class Local(NamedTuple):
    """All experts are on this rank."""

    parts: int = 1
    sm_margin: int = 0

    def keys(self, experts: int) -> Keys:
        return Keys(experts)

    def send(self, tokens: QuantizedMatrix, how: Push = BESIDE) -> Inbox:
        return Inbox(tokens)

    def collect(self, route_rows: Tensor, width: int, like: Tensor, addend: Tensor | None = None) -> Outbox:
        return Outbox(route_rows, addend)


class Spread(NamedTuple):
    transport: Transport
    parts: int
    route_slots: Tensor  # for a token's first route to each rank, its place among those that are sent; else -1
    slot_tokens: Tensor  # the token at each of those places

    @property
    def slot(self) -> int:
        return len(self.slot_tokens) // self.transport.size

    @property
    def sm_margin(self) -> int:
        """That a GEMM leaves free, or a send that follows another would wait for its end. The copy engine's helper
        needs two. A kernel that pushes needs more, but finds them between our kernels."""
        return 2 * isinstance(self.transport, PeerTransport)

    def part_ends(self) -> tuple[int, ...]:
        ranks, shares = self.transport.size, _PART_ENDS[self.parts - 1]
        return tuple([min(math.ceil(share * ranks), ranks - self.parts + i + 1) for i, share in enumerate(shares)])

    def sources(self, parts: range) -> list[int]:
        ends = 0, *self.part_ends()
        return [*ranks_after(self.transport), self.transport.rank][ends[parts.start] : ends[parts.stop]]

    def keys(self, experts: int) -> Keys:
        rank = self.transport.rank
        return Keys(experts, rank * experts, first_slot=(rank + 1) % self.transport.size, part_ends=self.part_ends())

    def send(self, tokens: QuantizedMatrix, how: Push = BESIDE) -> Inbox:
        return _Arriving(self, tokens, how)

    def collect(self, route_rows: Tensor, width: int, like: Tensor, addend: Tensor | None = None) -> Outbox:
        """For rows of that width, and of the dtype of `like`."""
        return _Returning(self, route_rows, width, like, addend)


Exchange = Local | Spread


def send_at_once(exchange: Exchange, values: Tensor) -> Inbox:
    return exchange.send(QuantizedMatrix(values), AT_ONCE)


class _Arriving(Inbox):
    """A row's own scales travel behind its values."""

    def __init__(self, spread: Spread, tokens: QuantizedMatrix, how: Push) -> None:
        (data, scale_inv, height), transport = tokens, spread.transport
        width, steps = data.shape[1], scale_inv.shape[0] if scale_inv is not None and height else 0

        def matrix(slots: Tensor) -> QuantizedMatrix:
            rows = slots.flatten(0, 1)
            scales = rows.view(float32)[:, width // 4 : width // 4 + steps].t() if height else scale_inv
            return QuantizedMatrix(rows[:, :width], scales, height)

        messages = data.new_empty(transport.size, spread.slot, width + aligned(4 * steps))
        take_rows(tokens, spread.slot_tokens, None, matrix(messages))
        self._spread, self._round = spread, transport.open(messages.shape[1:], data.dtype, how)
        self._awaited = set(ranks_after(transport))
        for part in [range(i, i + 1) for i in range(spread.parts)] if how.beside else [range(spread.parts)]:
            if sources := [each for each in spread.sources(part) if each != transport.rank]:
                peers = [(2 * transport.rank - each) % transport.size for each in sources]
                self._round.deliver([(peer, messages[peer]) for peer in peers])
        self._round.slots[transport.rank] = messages[transport.rank]
        super().__init__(matrix(self._round.slots))

    def after(self, parts: range) -> QuantizedMatrix:
        if plan.guarded(capturing):  # only a wait for all peers is ordered after this rank's own sends
            parts = range(self._spread.parts)
        if sources := [each for each in self._spread.sources(parts) if each in self._awaited]:
            self._round.wait(sources)
            self._awaited -= set(sources)
        return self.tokens

    def close(self) -> None:
        self.after(range(self._spread.parts))
        self._round.close()


class _Returning(Outbox):
    def __init__(self, spread: Spread, route_rows: Tensor, width: int, like: Tensor, addend: Tensor | None) -> None:
        super().__init__(route_rows.view(spread.transport.size, spread.slot, route_rows.shape[1]), addend)
        self._spread, self._round = spread, spread.transport.open((spread.slot, width), like.dtype, BESIDE)

    def add(self, rows: Tensor, parts: range) -> None:
        rank, sources = self._spread.transport.rank, self._spread.sources(parts)
        peers, messages = [each for each in sources if each != rank], list[tuple[int, Tensor]]()
        for run in filter(None, ([each for each in peers if each > rank], [each for each in peers if each < rank])):
            sums = _for_tokens(rows, self.route_rows[run[0] : run[-1] + 1].flatten(0, 1))
            messages += zip(run, sums.view(len(run), *self._round.slots.shape[1:]).unbind())
        if messages:
            self._round.deliver(messages)
        if rank in sources:
            _for_tokens(rows, self.route_rows[rank], out=self._round.slots[rank])

    def total(self) -> Tensor:
        self._round.wait(ranks_after(self._spread.transport))
        total = sum_routes(self._round.slots.flatten(0, 1), self._spread.route_slots, None, self.addend)
        self._round.close()
        return total
