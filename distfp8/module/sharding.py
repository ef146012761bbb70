"""How a tensor-parallel rank's part of a parameter lies in the whole."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class Sharding(NamedTuple):
    """Along `dim` the whole is a row of sections, such as gate and up. Each rank holds an equal share of every one."""

    dim: int
    sections: tuple[int, ...]
    rank: int
    ranks: int
    padding: int = 0  # at the end of the last section, so that the ranks divide it; it is no part of the model

    @property
    def length(self) -> int:
        return sum(self.sections) - self.padding

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Each share's start in this rank's part, its start in the whole, and its length without padding."""
        before = 0
        for section in self.sections:
            share = section // self.ranks
            start = before + self.rank * share
            yield before // self.ranks, start, max(0, min(share, self.length - start))
            before += section


def check_registered(module: nn.Module, prefix: str) -> None:
    """Before a save, which would lack a shard that is no longer a parameter."""
    for name in ("weight", "bias"):
        if hasattr(vars(module).get(name), "device_mesh"):
            raise ValueError(
                f"{prefix}{name} is missing from the state dict, since DistributedDataParallel(device_mesh=...) takes "
                "tensor-parallel parameters out of the model. Use fully_shard or distfp8.sync_gradients in its place."
            )
