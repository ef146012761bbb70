"""How attention's tensors travel between the ranks of a group."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.kernels.native import capability
from userbuffers.transports import Messages, Pending, Transport


def blank(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((len(like), tokens, *like.shape[2:]), dtype=dtype)


class Link(NamedTuple):
    transport: Transport
    batched: bool = True

    @staticmethod
    def over(transport: Transport, device: torch.device, all_to_all: bool) -> "Link":
        batched = settings.BATCH_MHA_P2P_COMM()
        if batched is None:
            before_blackwell = capability(device) < (10, 0)
            batched = all_to_all or (transport.size == 2 and before_blackwell)
        return Link(transport, batched)

    def exchange(self, sends: Messages, receives: Messages) -> Pending[None]:
        """Collective, even with nothing to send or receive."""
        outgoing = [(peer, tensor.contiguous()) for peer, tensor in sends if tensor.numel()]
        incoming = [(peer, tensor) for peer, tensor in receives if tensor.numel()]
        return self.transport.exchange(outgoing, incoming, batched=self.batched)
