"""Trades a split of the tokens for a split of the heads, and back. Only real tokens and heads travel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.context_parallel.link import Link, blank, bytes_of
from distfp8.kernels.attention.rows import Rows
from distfp8.kernels.attention.task import rows as as_slice
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.quantize import dequantize_rows, quantize_rows
from userbuffers.transports import Pending, Room


class Cargo(NamedTuple):
    tensor: Tensor  # [batch, tokens, heads, head_dim]
    heads: Sequence[range]  # each rank's
    fp8: bool = False  # on the wire, with a scale for each token


class _Mail:
    """The messages of one exchange."""

    def __init__(self, link: Link) -> None:
        self._link, self._sends, self._receives = link, list[tuple[int, Tensor]](), list[tuple[int, Tensor]]()

    def swap(self, peer: int, part: Tensor, tokens: int, heads: int, fp8: bool) -> Callable[[], Tensor]:
        """Send `part` and expect so many tokens and heads of its kind. The result gives them once they are here."""
        if peer == self._link.transport.rank:
            return lambda: part
        shape, dtype = (len(part), tokens, heads, part.shape[3]), part.dtype
        fp8 = fp8 and dtype.itemsize > 1
        if fp8 and part.numel():
            self._sends += [(peer, each) for each in quantize_rows(part.flatten(2).flatten(0, 1))]
        else:
            self._sends.append((peer, part))
        arrived = part.new_empty(shape, dtype=E4M3 if fp8 else dtype)
        self._receives.append((peer, arrived))
        if not (fp8 and arrived.numel()):
            return lambda: arrived.to(dtype)
        self._receives.append((peer, scale_inv := part.new_empty(len(part) * tokens, dtype=torch.float32)))
        return lambda: dequantize_rows(arrived.view(len(scale_inv), -1), scale_inv, dtype).view(shape)

    def post(self, cargo: list[Cargo], members: list[Rows]) -> Pending[None]:
        tokens, nbytes = max(rows.count for rows in members), 0
        for tensor, heads, fp8 in cargo:
            nbytes += bytes_of(tensor, tokens, max(map(len, heads)), E4M3 if fp8 else None)
            nbytes += 16 * -(-len(tensor) * tokens // 4) * fp8
        return self._link.exchange(self._sends, self._receives, Room(nbytes))


class AllToAll(NamedTuple):
    link: Link
    own: Rows  # this rank's real tokens
    members: list[Rows]  # where each rank's lie among all of them

    def padded(self, real: Tensor, tokens: int, fill: float = 0) -> Tensor:
        """Undoes `own.take`."""
        if self.own.are_all(tokens):
            return real
        self.own.put(whole := blank(real, tokens).fill_(fill), real)
        return whole

    def to_heads(self, cargo: list[Cargo]) -> Pending[list[Tensor]]:
        """From this rank's real tokens of all heads to all tokens of its heads."""
        mail, rank = _Mail(self.link), self.link.transport.rank
        parts = [
            [
                mail.swap(peer, tensor[:, :, as_slice(heads[peer])], rows.count, len(heads[rank]), fp8)
                for peer, rows in enumerate(self.members)
            ]
            for tensor, heads, fp8 in cargo
        ]
        transfer = mail.post(cargo, self.members)

        def finish() -> list[Tensor]:
            transfer.wait()
            wholes = [blank(each[rank](), sum(rows.count for rows in self.members)) for each in parts]
            for whole, each in zip(wholes, parts):
                for rows, part in zip(self.members, each):
                    rows.put(whole, part())
            return wholes

        return Pending(finish)

    def to_tokens(self, cargo: list[Cargo], into: list[Tensor], add: bool) -> Pending[None]:
        """The way back. Each rank's heads are written to their place in `into`, or added there in rank order."""
        mail, tokens = _Mail(self.link), self.own.count
        parts = [
            (target[:, :, as_slice(heads[peer])], mail.swap(peer, rows.take(tensor), tokens, len(heads[peer]), fp8))
            for (tensor, heads, fp8), target in zip(cargo, into)
            for peer, rows in enumerate(self.members)
        ]
        transfer = mail.post(cargo, self.members)

        def finish() -> None:
            transfer.wait()
            for target, part in parts:
                (target.add_ if add else target.copy_)(part())

        return Pending(finish)
