"""Transformer Engine's recipes and global state, as frameworks use them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distfp8 import recipe
from distfp8.quantization import stack
from distfp8.quantization.specs import checked_recipe
from distfp8.settings import notice


class DelayedScaling(recipe.DelayedScaling):
    """It takes, and drops, the arguments that Transformer Engine's does."""

    __module__ = "transformer_engine.common.recipe"

    def __init__(
        self,
        *args: Any,
        override_linear_precision: Any = (),
        interval: int = 1,
        params_dtype: Any = None,
        device: Any = None,
        **kwargs: Any,
    ) -> None:
        if any(override_linear_precision) or interval != 1:
            notice("override_linear_precision and interval have no effect, here or in Transformer Engine 2.")
        super().__init__(*args, **kwargs)


class _State:
    @property
    def autocast_depth(self) -> int:
        return stack.autocast_depth()


class FP8GlobalStateManager:
    quantization_state = _State()

    @staticmethod
    def is_fp8_enabled() -> bool:
        return stack.active_mode(None).precision is not None

    @staticmethod
    def get_fp8_recipe() -> recipe.Recipe:
        return copy.copy(checked_recipe(stack.active_recipe()))

    @staticmethod
    def reset() -> None:
        """Scales belong to their layers, so there is nothing to forget."""


@contextmanager
def activation_recompute_forward(activation_recompute: bool = False, recompute_phase: bool = False) -> Iterator[None]:
    """The layers find out for themselves that they are being recomputed."""
    yield


@contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: recipe.Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Frameworks train the weights that they build in here, and ours would be frozen."""
    checked_recipe(recipe)
    if enabled:
        notice("weights built under fp8_model_init keep their precision, so that they train. GEMMs still run in FP8.")
    yield
