"""One full-size rank of a larger group on one GPU, over an emulated link.

Its peers are its mirror images: what it sends to the rank d places on comes back as the message from the rank
d places before. The product's own schedules, flags and kernels run, and every byte is really read and written.
"""

import torch

from distfp8.ops.quantize import Plane
from userbuffers.peer.cuda import CudaEngine
from userbuffers.peer.layout import Region
from userbuffers.transports.peer_memory import Peers, PeerTransport


def mirrored_rank(size: int, link_sms: int = 16, gigabytes_per_second: float = 0) -> PeerTransport:
    """A paced link is a kernel on `link_sms` SMs, which holds each flag back until its bytes could have arrived."""
    device = torch.device("cuda", torch.cuda.current_device())

    def allocate(nbytes: int) -> Region:
        local = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        return Region(local, [local.data_ptr()] * size, lambda: None)

    peers = Peers(0, range(size), allocate, lambda value: [value] * size, [-peer % size for peer in range(size)])
    return PeerTransport("emulated", CudaEngine(device, link_sms, gigabytes_per_second), peers)


def random_operand(rows: int, depth: int) -> Plane:
    """Normal values, scaled as a recipe would."""
    data = (torch.randn(rows, depth, device="cuda") * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
    return Plane(data, torch.tensor(1 / 80, device="cuda"))


def require_close(name: str, got: torch.Tensor, want: torch.Tensor, limit: float) -> None:
    if not (error := ((got.float() - want.float()).norm() / want.float().norm()).item()) <= limit:
        raise SystemExit(f"{name} is off by {error:.2g}, above {limit}.")
