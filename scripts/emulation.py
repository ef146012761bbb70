"""What the benchmarks on an emulated link share: peers for attention, operands, and checks."""

import copy

import torch
import torch.distributed as dist
from mirror import group_over, mirrored_rank

from distfp8.kernels.matrix import QuantizedMatrix
from userbuffers import plan
from userbuffers.transports import BESIDE, Messages, Pending, Room
from userbuffers.transports.matching import padded_bytes


def _noise(nbytes: int) -> dict[int, torch.Tensor]:
    """Random bytes for each size of element. No one pattern is of a likely size in all of attention's dtypes."""
    # As wide as quantized normal values. They are read as INT8 or as E4M3, whose NaNs are 127 and -1.
    narrow = torch.empty(nbytes, device="cuda", dtype=torch.bfloat16).normal_(0, 24).round_().clamp_(-126, 126).char()
    narrow.masked_fill_(narrow == -1, 0)
    half = torch.randn(nbytes // 2, device="cuda", dtype=torch.bfloat16)
    # Gradients, or log-sum-exps. If those were below the logits, FP8 weights would saturate to a constant.
    wide = torch.empty(nbytes // 4, device="cuda", dtype=torch.float32).normal_(12, 1)
    return {each.itemsize: each.view(torch.uint8) for each in (narrow, half, wide)}


class AmongPeers:
    """Any rank of a group, for exchanges and maxima. An exchange takes the link as long as its larger direction.

    It brings noise, since constant data would draw less power, and so run faster, than real data.
    """

    name = "emulated"

    def __init__(self, size: int, gigabytes_per_second: float, noise_bytes: int) -> None:
        self.rank, self.size = 0, size
        self._link, self._mirrors = (mirrored_rank(each, gigabytes_per_second) for each in (2, size))
        self._noise = _noise(noise_bytes)

    def as_rank(self, rank: int) -> dist.ProcessGroup:
        other = copy.copy(self)
        other.rank = rank
        return group_over(other, self._link.engine.device)

    def maximum_(self, values: torch.Tensor) -> None:
        """Over mirror images, so it takes its time and changes nothing."""
        self._mirrors.maximum_(values)

    def exchange(
        self, sends: Messages, receives: Messages, room: Room | None = None, batched: bool = True
    ) -> Pending[None]:
        nbytes = max(sum(padded_bytes(tensor) for _, tensor in side) for side in (sends, receives))
        round = self._link.open((nbytes,), torch.uint8, BESIDE)
        round.deliver([(1, plan.fixed(self._noise[2])[:nbytes])])

        def finish(_held: Messages = sends) -> None:
            round.wait([1])
            start = 0
            for _, tensor in receives:  # stands for the copy out of the slot
                noise = plan.fixed(self._noise[tensor.itemsize])
                tensor.view(-1).view(torch.uint8).copy_(noise[start : start + tensor.nbytes])
                start += padded_bytes(tensor)
            round.close()

        return Pending(finish)


def random_operand(rows: int, depth: int) -> QuantizedMatrix:
    """Normal values, scaled as a recipe would."""
    data = (torch.randn(rows, depth, device="cuda") * 80).clamp(-448, 448).to(torch.float8_e4m3fn)
    return QuantizedMatrix(data, torch.tensor(1 / 80, device="cuda"))


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def require_close(name: str, got: torch.Tensor, want: torch.Tensor, limit: float) -> None:
    if not (error := relative_error(got, want)) <= limit:
        raise SystemExit(f"{name} is off by {error:.2g}, above {limit}.")
