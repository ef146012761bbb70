"""A recipe as the layers need it, in plain values."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from distfp8 import settings
from distfp8.kernels.matrix import BLOCK, E4M3, E5M2
from distfp8.kernels.quantizer import Quantizer
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, Recipe


class Attention:
    """How much of attention runs in FP8."""

    HIGH_PRECISION, FP8_FORWARD, FP8 = range(3)


class Precision(NamedTuple):
    name: str  # which tells it from any other. The compiler would make the numbers in it symbolic, but not this
    description: str  # of the recipe, for ranks to compare
    quantizers: tuple[Quantizer, ...]  # of the input, the weight and the gradient
    fast: tuple[bool, ...]  # accumulation of the forward, input-gradient and weight-gradient GEMMs
    delayed: bool
    blocks: bool
    attention: int
    override: str | None  # the recipe's `backward_override`

    def in_backward(self) -> "Precision | None":
        return None if self.override else self


PRECISIONS: dict[str, Precision] = {}  # by name
_latest: tuple[Any, Any] = None, None
DEFAULT_RECIPE = Float8CurrentScaling()


def _asks_for_fp8_attention(recipe: Recipe) -> bool:
    if (backend := settings.FUSED_ATTN_BACKEND()) != "auto":
        return backend == "2"
    own = settings.DPA_RECIPE()
    asked = (recipe.fp8_dpa, recipe.fp8_mha) if own is None else (settings.DPA_RECIPE_DPA(), settings.DPA_RECIPE_MHA())
    return own != "F16" and any(asked)


def _attention(recipe: Recipe) -> int:
    if not _asks_for_fp8_attention(recipe):
        return Attention.HIGH_PRECISION
    settings.notice_fixed_attention_scaling()
    return Attention.FP8 if settings.FP8_DPA_BWD() else Attention.FP8_FORWARD


def quantizers_of(recipe: Recipe) -> tuple[Quantizer, ...]:
    dtypes = (E4M3, E4M3, E5M2 if recipe.fp8_format is Format.HYBRID else E4M3)
    if isinstance(recipe, Float8BlockScaling):
        dims = (recipe.x_block_scaling_dim, recipe.w_block_scaling_dim, recipe.grad_block_scaling_dim)
        heights, power_of_two = [1 if dim == 1 else BLOCK for dim in dims], not recipe.use_f32_scales
    elif isinstance(recipe, Float8CurrentScaling):
        heights, power_of_two = [0, 0, 0], recipe.use_power_2_scales
    else:
        return tuple(map(Quantizer, dtypes))
    tensors = (recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad)
    return tuple(
        Quantizer(dtype, height, float(tensor.amax_epsilon), bool(power_of_two or tensor.power_2_scale))
        for dtype, height, tensor in zip(dtypes, heights, tensors)
    )


def precision_of(recipe: Recipe) -> Precision:
    """The latest is found without a hash of the recipe, which takes longer than the rest of an autocast's entry."""
    global _latest
    attention, (known, precision) = _attention(recipe), _latest
    if recipe is not known or precision.attention != attention:
        _latest = _, precision = recipe, _precision(recipe, attention)
    return precision


@functools.lru_cache(maxsize=64)
def _precision(recipe: Recipe, attention: int) -> Precision:
    delayed, blocks = isinstance(recipe, DelayedScaling), isinstance(recipe, Float8BlockScaling)
    fast: tuple[bool, ...] = (delayed, False, False)
    if isinstance(recipe, Float8CurrentScaling):
        gemms = (recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)
        fast = tuple(not gemm.use_split_accumulator for gemm in gemms)
    fields = described(recipe), quantizers_of(recipe), fast, delayed, blocks, attention, recipe.backward_override
    return PRECISIONS.setdefault(repr(fields), Precision(repr(fields), *fields))


def _changes(default: Any, value: Any, prefix: str = "") -> Iterator[str]:
    """Equal values read alike in every process, so there are no addresses, and 1 is 1.0."""
    for field in dataclasses.fields(default):
        name, ours, usual = prefix + field.name, getattr(value, field.name), getattr(default, field.name)
        if ours == usual:
            continue
        if dataclasses.is_dataclass(usual):
            yield from _changes(usual, ours, f"{name}.")
        elif isinstance(usual, bool):
            yield f"{name}={bool(ours)}"
        elif isinstance(usual, int | float):
            yield f"{name}={float(ours)!r}".removesuffix(".0")
        elif callable(ours):
            yield f"{name}={getattr(ours, '__name__', type(ours).__name__)}"
        else:
            yield f"{name}={ours.name if isinstance(ours, Format) else ours}"


@functools.lru_cache(maxsize=64)
def described(recipe: Recipe | None) -> str:
    """For ranks to compare."""
    for kind in (DelayedScaling, Float8CurrentScaling, Float8BlockScaling):
        if isinstance(recipe, kind):
            return f"under {kind.__name__}({', '.join(_changes(kind(), recipe))})"
    return "outside FP8"


def checked_recipe(recipe: Recipe | None) -> Recipe:
    """As it is now. Caches and open steps keep the result, so the caller may go on to change its own."""
    if recipe is not None and not isinstance(recipe, DelayedScaling | Float8CurrentScaling | Float8BlockScaling):
        raise ValueError(
            f"recipe={recipe!r} must be a DelayedScaling, Float8CurrentScaling or Float8BlockScaling of distfp8.recipe."
        )
    return DEFAULT_RECIPE if recipe is None else recipe.snapshot()
