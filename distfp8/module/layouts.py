"""Between DTensor's placements and the local tensors of a tensor-parallel linear.

    column   takes Replicate, or Shard(sequence dimension)    gives Shard(-1)
    row      takes Shard(-1)                                  gives Replicate, or Shard(sequence dimension)

The linear does those transfers itself, beside its GEMMs. DTensor does any further one that the user's layouts need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from userbuffers.buffer import dense_strides


def _same(one: Placement, other: Placement, dims: int) -> bool:
    if isinstance(one, Shard) and isinstance(other, Shard):
        return one.dim % dims == other.dim % dims
    return one.is_replicate() and other.is_replicate()


class Layouts(NamedTuple):
    mode: str
    given: Placement  # of an input that is no DTensor
    wanted: Placement
    use_local_output: bool

    @property
    def sequence_dim(self) -> int | None:
        outer = self.given if self.mode == "column" else self.wanted
        return outer.dim if isinstance(outer, Shard) and outer.dim != -1 else None

    def _own(self, mode: str) -> Placement:
        """What a linear of that mode takes, and so what one of the other mode gives."""
        dim = self.sequence_dim if mode == "column" else -1
        return Replicate() if dim is None else Shard(dim)

    def enter(self, x: Tensor, mesh: DeviceMesh) -> Tensor:
        """The linear splits dimension 0, so the sequence goes there."""
        dim, own = self.sequence_dim, self._own(self.mode)
        if dim is not None and not -x.dim() <= dim < x.dim() - 1:
            raise ValueError(
                f"Shard({dim}) is no dimension of tokens in an input of shape {list(x.shape)}. Name the sequence's "
                "dimension, or write Shard(-1) for the features."
            )
        if not isinstance(x, DTensor) and not _same(self.given, own, x.dim()):
            x = DTensor.from_local(x, mesh, [self.given], run_check=False)
        if isinstance(x, DTensor):
            x = (x if _same(x.placements[0], own, x.dim()) else x.redistribute(placements=[own])).to_local()
        return x if dim is None else x.movedim(dim, 0)

    def leave(self, y: Tensor, mesh: DeviceMesh, rows: int) -> Tensor:
        """`rows` is the length of what `enter` gave."""
        dim, own = self.sequence_dim, self._own("row" if self.mode == "column" else "column")
        if dim is not None:
            # A column's output stays transposed in memory, so that the row layer after it need not copy it back.
            y = y.movedim(0, dim) if self.mode == "column" else y.movedim(0, dim).contiguous()
        if self.use_local_output and _same(own, self.wanted, y.dim()):
            return y
        whole: dict[str, Any] = {}
        if dim is not None and self.mode == "row" and rows % mesh.size():
            shape = [*y.shape]
            shape[dim] = rows
            whole = {"shape": torch.Size(shape), "stride": dense_strides(shape)}
        result = DTensor.from_local(y, mesh, [own], run_check=False, **whole)
        result = result if _same(own, self.wanted, y.dim()) else result.redistribute(placements=[self.wanted])
        return result.to_local() if self.use_local_output else result
