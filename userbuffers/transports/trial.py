"""The short data check that a transport passes before a group relies on it."""

import torch
from torch import Tensor

from userbuffers.errors import Unavailable
from userbuffers.peer.shared_memory import AllGather, all_succeed
from userbuffers.transports import AT_ONCE, BESIDE, Transport, ranks_after
from userbuffers.transports.peer_memory import PeerTransport

_WORDS = 1027  # more than a page, and no multiple of a vector
_SECONDS = 30.0  # the ranks have just met, so a longer silence is the transport's fault


def _patterns(size: int, attempt: int) -> Tensor:
    """No two words are equal, whatever their rank or attempt, so a stale or misplaced one shows."""
    count = size * _WORDS
    return torch.arange(attempt * count + 1, (attempt + 1) * count + 1, dtype=torch.int32, device="cpu").view(size, -1)


def _wrong_data(transport: Transport, device: torch.device) -> str | None:
    """Once for each way of pushing. The second also needs the credits of the first."""
    wrong = False
    for attempt, how in enumerate((AT_ONCE, BESIDE)):
        expected = _patterns(transport.size, attempt)
        round = transport.open((_WORDS,), expected.dtype, how)
        round.share(expected[transport.rank].to(device))
        round.wait(ranks_after(transport))
        arrived = round.slots.clone()
        round.close()
        wrong |= not torch.equal(arrived.cpu(), expected)
        if isinstance(transport, PeerTransport) and transport.engine.fault():
            return "the test pattern did not arrive"
    return "the test pattern arrived wrong" if wrong else None


def try_out(transport: Transport, device: torch.device, all_gather: AllGather) -> None:
    """Collective. Raises `Unavailable` on every rank if it fails on one."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # nothing would run
    all_succeed(all_gather, _wrong_data(transport, device))


def try_out_peers(transport: PeerTransport, device: torch.device, all_gather: AllGather) -> None:
    """With a short deadline, and the memory given back if it fails."""
    usual, transport.longest_wait = transport.longest_wait, _SECONDS
    try:
        try_out(transport, device, all_gather)
    except Unavailable as error:
        transport.free()
        raise error.__cause__ or error from None  # without the advice that is meant for a workspace in use
    transport.longest_wait = usual
