"""Descriptions of how to scale tensors for FP8."""

import copy
import enum
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from torch import Tensor

__all__ = ["DelayedScaling", "Float8BlockScaling", "Float8CurrentScaling", "Format", "MMParams", "QParams", "Recipe"]


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """HYBRID is E4M3 for forward tensors and E5M2 for gradients."""

    E4M3 = _Limits(448, 448)
    E5M2 = _Limits(57344, 57344)
    HYBRID = _Limits(448, 57344)


def _require(owner: object, name: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name}={getattr(owner, name)!r} must be {wanted}.")


@dataclass(frozen=True)
class MMParams:
    """A split accumulator adds the tensor cores' partial sums in FP32: a little slower, and exact over long sums."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one tensor's scale follows from its amax, which is first raised to `amax_epsilon`."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False

    def __post_init__(self) -> None:
        for name in ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization"):
            if getattr(self, name):
                raise NotImplementedError(f"distfp8 does not implement {name}=True, which is for FP4. Leave it out.")
        _require(self, "amax_epsilon", 0 <= self.amax_epsilon < math.inf, "finite and at least 0")


class Recipe:
    """What all recipes have.

    A `backward_override` keeps the linears' backward out of FP8. It then multiplies by the forward's operands as they
    were before their cast ("high_precision") or after it ("dequantized").
    """

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None
    _built = False
    _snapshot: Any = None

    def __post_init__(self) -> None:
        self._check()
        vars(self)["_built"] = True

    def __setattr__(self, name: str, value: Any) -> None:
        """A change is checked as the constructor's argument would be."""
        if self._built:
            if name not in vars(type(self)).get("__dataclass_fields__", (name,)):
                raise AttributeError(f"{type(self).__name__} has no field {name!r}.")
            vars(changed := copy.copy(self))[name] = value
            changed._check()
        vars(self).update({name: value, "_snapshot": None})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    def snapshot(self) -> Any:
        """An equal recipe that later changes of this one leave alone. It is made once, and must not be changed."""
        if self._snapshot is None:
            taken = copy.copy(self)
            vars(self)["_snapshot"] = vars(taken)["_snapshot"] = taken
        return self._snapshot

    def _check(self) -> None:
        formats = "Format.HYBRID or Format.E4M3, since no GEMM multiplies E5M2 by E5M2"
        _require(self, "fp8_format", self.fp8_format in (Format.HYBRID, Format.E4M3), formats)
        overrides = (None,) if self.delayed() else (None, "high_precision", "dequantized")
        wanted = f"{' or '.join(map(repr, overrides))} for {type(self).__name__}"
        _require(self, "backward_override", self.backward_override in overrides, wanted)
        for name, field in getattr(self, "__dataclass_fields__", {}).items():
            _require(self, name, field.type is not bool or not isinstance(getattr(self, name), str), "True or False")
            if (kind := type(field.default)) in (MMParams, QParams):
                _require(self, name, isinstance(getattr(self, name), kind), f"an instance of {kind.__name__}")

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return False

    def nvfp4(self) -> bool:
        return False

    def custom(self) -> bool:
        return False


@dataclass(unsafe_hash=True)
class DelayedScaling(Recipe):
    """Scale each tensor by the amaxes of its earlier steps, which saves a pass over it.

    scale = fp8_max / 2**margin / amax, where the amax is the history's "max", its "most_recent" entry, or
    `amax_compute_algo(history)`. `scaling_factor_compute_algo(amax, old_scale, fp8_max, recipe)` replaces
    that formula. A tensor that has no history yet gets a scale of 1 if it fits that, and otherwise its current scale.
    The first `warmup_steps` steps use current scaling throughout.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, Any], Tensor] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    _: KW_ONLY
    warmup_steps: int = 0

    def _check(self) -> None:
        super()._check()
        length, amax, scale = self.amax_history_len, self.amax_compute_algo, self.scaling_factor_compute_algo
        _require(self, "margin", isinstance(self.margin, int | float) and abs(self.margin) <= 64, "from -64 to 64")
        _require(self, "amax_history_len", isinstance(length, int) and length > 0, "an integer above 0")
        known = callable(amax) or amax in ("max", "most_recent")
        _require(self, "amax_compute_algo", known, "'max', 'most_recent' or a function")
        _require(self, "scaling_factor_compute_algo", scale is None or callable(scale), "None or a function")
        _require(self, "warmup_steps", isinstance(self.warmup_steps, int) and self.warmup_steps >= 0, "a count")


@dataclass(unsafe_hash=True)
class Float8CurrentScaling(Recipe):
    """Scale each tensor by its own amax. Nothing is kept between steps."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    _: KW_ONLY
    fp8_quant_fwd_inp: QParams = QParams()
    fp8_quant_fwd_weight: QParams = QParams()
    fp8_quant_bwd_grad: QParams = QParams()


@dataclass(unsafe_hash=True)
class Float8BlockScaling(Recipe):
    """Scale each block of a tensor by its own amax, so that an outlier costs only its neighbours their precision.

    A block scaling dim of 1 means 128 elements along the contracted dimension, and 2 means 128 x 128. Scales are powers
    of two unless `use_f32_scales`. Products always use the split accumulator, where the scales are applied.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    _: KW_ONLY
    fp8_quant_fwd_inp: QParams = QParams()
    fp8_quant_fwd_weight: QParams = QParams()
    fp8_quant_bwd_grad: QParams = QParams()

    def _check(self) -> None:
        super()._check()
        for name in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim"):
            _require(self, name, getattr(self, name) in (1, 2), "1 or 2")
