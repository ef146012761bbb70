"""The base of the layers that draw whole weights and keep a tensor-parallel rank's part.

torch.distributed.checkpoint writes one of the entries that ranks offer under one name, and drops the rest unseen.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from distfp8.module.base import ParameterLayer

_DROPPED = (
    "differs between ranks: a tensor- or expert-parallel layer's state_dict() holds one rank's part, and "
    "torch.distributed.checkpoint would keep only one of them. Nothing was written. Call "
    "distfp8.save_sharded_checkpoint(folder, model), or save distfp8.sharded_state_dict(model)."
)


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


class _ShardTag(Tensor):
    """[rank, ranks]. It stops torch.distributed.checkpoint from taking shards for replicas, and is stored plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and type(args[0]) is Tensor and args[0].shape == (2,):
            args[0].__class__ = cls  # one of `async_save`'s stagers copies into a tensor of its own
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.tensor(self.tolist(), dtype=self.dtype, device="cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        return [claimed(fqn, self, (0,), self.shape, hash(tuple(self.tolist())), _DROPPED)]


def shard_tag(shard: list[int]) -> Tensor:
    return torch.tensor(shard, device="cpu").as_subclass(_ShardTag)


ForkingPickler.register(
    _ShardTag, lambda tag: (shard_tag, (tag.tolist(),))
)  # `async_save` may write from another process


def take_shard_tag(state_dict: dict[str, Tensor], key: str, own: list[int], kind: str) -> None:
    """Raises if it is another rank's."""
    saved = state_dict.pop(key, None)
    if saved is not None and saved.tolist() != own:
        raise ValueError(
            f"{key} says that these weights are those of [{kind} rank, ranks] = {saved.tolist()}, but this layer is "
            f"{own}. Each rank must load what it saved."
        )


class ShardedLayer(ParameterLayer):
    """Its state dict says whose part it holds."""

    tp_shard = None  # torch.distributed.checkpoint.state_dict looks up each key of a state dict as an attribute

    def _tp_rank(self) -> int:
        """Until the group is set, assume the usual one of consecutive ranks. Any distinct ranks would serve."""
        if self._tp is not None:
            return self._tp.rank
        return dist.get_rank() % self.tp_size if dist.is_initialized() else 0

    def _shard(self) -> list[int]:
        return [self._tp_rank(), self.tp_size] if self.sharded_parameters else [0, 1]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.sharded_parameters:
            destination[prefix + "tp_shard"] = shard_tag(self._shard())

    def _check_shard(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Takes the key out."""
        take_shard_tag(state_dict, prefix + "tp_shard", self._shard(), "tensor-parallel")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._check_shard(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
