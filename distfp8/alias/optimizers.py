"""`FusedAdam` as Megatron-Core sees Transformer Engine's."""

from typing import Any

import torch
from torch import Tensor

from distfp8 import optimizers
from distfp8._torch import local
from distfp8.kernels import adam


class FusedAdam(optimizers.FusedAdam):
    """All that is in a parameter's state is shaped like it, and a state dict counts the steps by group."""

    __module__ = "transformer_engine.pytorch.optimizers"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps": self._counts}

    @property
    def _counts(self) -> dict[Tensor, Tensor]:
        return vars(self).setdefault("_steps", {})

    def _state(self, parameter: Tensor) -> dict[str, Any]:
        if parameter in self._counts:
            self.state[parameter]["step"] = self._counts[parameter]
        state = dict(super()._state(parameter))
        self._counts[parameter] = self.state[parameter].pop("step")
        return state

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        count = int(torch.stack(list(self._counts.values())).max()) if self._counts else 0
        return saved | {"param_groups": [group | {"step": count} for group in saved["param_groups"]]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(
            state_dict | {"param_groups": [{"step": 0} | each for each in state_dict["param_groups"]]}
        )
        vars(self)["_steps"] = {parameter: state.pop("step") for parameter, state in self.state.items()}

    def initialize_state(self, param: Tensor, store_param_remainders: bool = False) -> None:
        self._state(param)

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """In FP32, unless it is a remainder."""
        value = self.state[param][state_name]
        if state_name == "master_param" and value.dtype != torch.int16:
            local(value).copy_(adam.exact(local(param).detach(), local(value)))
        return value if value.dtype == torch.int16 else value.float()

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        self._state(param)[state_name].copy_(unscaled_state)
