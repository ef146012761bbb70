"""How attention's tensors travel between the ranks of a group."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8 import settings
from userbuffers.transports import Messages, Pending, Room, Transport


def blank(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((len(like), tokens, *like.shape[2:]), dtype=dtype)


def bytes_of(like: Tensor, tokens: int, heads: int, dtype: torch.dtype | None = None) -> int:
    """The room that a message of so many tokens and heads takes."""
    return -(-len(like) * tokens * heads * like.shape[3] * (dtype or like.dtype).itemsize // 16) * 16


class Link(NamedTuple):
    transport: Transport

    def exchange(self, sends: Messages, receives: Messages, room: Room) -> Pending[None]:
        """Collective, even with nothing to send or receive."""
        outgoing = [(peer, tensor.contiguous()) for peer, tensor in sends if tensor.numel()]
        incoming = [(peer, tensor) for peer, tensor in receives if tensor.numel()]
        return self.transport.exchange(outgoing, incoming, room, settings.BATCH_MHA_P2P_COMM() is not False)
