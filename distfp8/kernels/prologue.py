"""What the quantizer reads: a matrix, or a cheap function of some, which then never has to be written in 16 bits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from distfp8.kernels.activation import activate_backward_reference, activate_reference, is_gated
from distfp8.kernels.matrix import dequantized
from distfp8.kernels.norm import normalize_reference

PLAIN, NORM, ACTIVATION, ACTIVATION_BACKWARD, DEQUANTIZE = range(5)


class Source(NamedTuple):
    """
    | producer | option | others |
    |---|---|---|
    | PLAIN | | |
    | NORM | whether the weight is zero-centred | weight, bias or None, statistics or None to compute them |
    | ACTIVATION | its index in `activation.NAMES` | |
    | ACTIVATION_BACKWARD | the same | the gradient of the activation's output |
    | DEQUANTIZE | | the scale_inv of x, which is FP8 |
    """

    x: Tensor
    producer: int = PLAIN
    option: int = 0
    eps: float = 0.0
    others: Sequence[Tensor | None] = ()


def width_of(x: Tensor, producer: int, option: int) -> int:
    return x.shape[1] // 2 if producer == ACTIVATION and is_gated(option) else x.shape[1]


def produce_reference(source: Source) -> tuple[Tensor, Tensor | None]:
    """The values, in FP32 at least unless they are plain, and the statistics of a norm that was given none."""
    x, producer, option, eps, others = source
    if producer == PLAIN:
        return x, None
    if producer == ACTIVATION:
        return activate_reference(x, option), None
    assert others[0] is not None
    if producer == NORM:
        y, statistics = normalize_reference(x, others[0], others[1], eps, bool(option), others[2])
        return y, statistics if others[2] is None else None
    if producer == ACTIVATION_BACKWARD:
        return activate_backward_reference(others[0], x, option), None
    return dequantized(x, others[0]), None
