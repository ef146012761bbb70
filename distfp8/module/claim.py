"""torch.distributed.checkpoint writes one of the entries that ranks offer under one name, and drops the rest unseen."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class _Claim(MetadataIndex):
    """An entry's place, which fails the save as it is planned if another rank offers other contents there.

    The contents' number takes the place of the index hint, so that a cached plan is not taken for that of new values.
    """

    refusal: str

    def __new__(cls, *place: Any, **fields: Any) -> Any:
        """The planner copies the entries that it keeps, by keyword, and the files must name no class of ours."""
        return MetadataIndex(**fields) if fields else super().__new__(cls)

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, MetadataIndex) and (self.fqn, self.offset) == (other.fqn, other.offset)
        if same and isinstance(other, _Claim) and self.index != other.index:
            raise ValueError(f"{self.fqn} {self.refusal}")
        return same

    __hash__ = MetadataIndex.__hash__


def claimed(key: str, whole: Tensor, corner: tuple[int, ...], shape: torch.Size, contents: int, refusal: str) -> Any:
    """The item that has a save write the box of that shape at `corner` of `whole`."""
    claim = _Claim(key, corner, contents)
    vars(claim)["refusal"] = refusal
    data = TensorWriteData(ChunkStorageMetadata(torch.Size(corner), shape), TensorProperties(whole.dtype), whole.shape)
    return WriteItem(claim, WriteItemType.SHARD, tensor_data=data)
