"""The base of the layers that draw whole weights and keep a tensor-parallel rank's part."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.layers.base import Layer


class ShardedLayer(Layer):
    """Its state dict says whose part it holds."""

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
            destination[prefix + "tp_shard"] = torch.tensor(self._shard(), device="cpu")

    def _check_shard(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """Takes the key out."""
        saved = state_dict.pop(prefix + "tp_shard", None)
        if saved is not None and saved.tolist() != self._shard():
            raise ValueError(
                f"{prefix}tp_shard says that these weights are those of [tensor-parallel rank, ranks] = "
                f"{saved.tolist()}, but this layer is {self._shard()}. Each rank must load what it saved."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._check_shard(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
