"""What keeps one token from setting the precision of the others.

A head's centres and its shared step come from a sample of its tokens, by statistics that outliers do not move. A token
of Q or K that does not fit the shared step takes that step times a power of two, and says so in its own bytes: its
first is odd, and the last bits of the next seven hold the exponent. So whatever moves tokens moves their steps.

These are the references for csrc/attention/sample.cu and csrc/attention/own_steps.cuh.
"""

import math

import torch
from torch import Tensor

SAMPLES = 256
FARTHEST = 32  # bits between a token's own step and the shared one
LEAST_FILL = 24  # of INT8's 127, for a token that takes the shared step

_MARKED, _BIAS = 8, 64  # channels whose last bits hold the mark, and what is added to the exponent there
_FLOOR, _TYPICAL = 1, 28  # quantiles, in thirty-seconds
_GOLDEN = 40503  # of 2^16


def sample(values: Tensor, real: Tensor, bounds: Tensor) -> Tensor:
    """[SAMPLES, sequences, heads, channels], with zeros for those that are absent or not finite.

    One comes from each equal stretch of a sequence's tokens, at places that follow no period.
    """
    numbers = torch.arange(SAMPLES + 1, device=values.device)[:, None]
    cuts = bounds[:-1] + numbers * bounds.diff() // SAMPLES
    widths = cuts.diff(dim=0)
    places = (cuts[:-1] + (numbers[:-1] * _GOLDEN % 2**16 * widths >> 16)).clamp(0, len(real) - 1)
    taken, present = values[:, places], (widths > 0) & real[places]
    samples = torch.where(present[..., None, None] & taken.isfinite().all(-1, keepdim=True), taken, 0)
    return samples.transpose(0, 1).flatten(1, 2)


def _quantile(sizes: Tensor, counted: Tensor, thirty_seconds: int) -> Tensor:
    ordered = sizes.masked_fill(~counted, math.inf).sort(0).values
    return ordered.gather(0, counted.sum(0, keepdim=True) * thirty_seconds // 32)[0]


def centre_and_typical(samples: Tensor, centred: bool, slight: bool) -> tuple[Tensor, Tensor]:
    """Of each head, or -inf if all its samples are zeros. `typical` is an amax about the centre that few tokens pass.

    The centre is a mean with weights of 1 / amax^2, so that it leaves small tokens small. The smallest few weigh no
    more than the next, or one of them would draw it to 0. A channel keeps 0 if its mean could be chance or, unless
    `slight` ones are wanted, is less than its spread.
    """
    sizes = samples.abs().amax(-1, keepdim=True)
    counted = sizes >= torch.finfo(sizes.dtype).tiny
    floor, count = _quantile(sizes, counted, _FLOOR), counted.sum(0)
    inverses = torch.where(counted, sizes.maximum(floor).reciprocal(), 0)
    roots = floor * inverses
    terms = samples * inverses * roots
    total = terms.sum(0)
    certain = total.square() > (count / 2).clamp(max=16 if slight else SAMPLES) * terms.square().sum(0)
    centre = torch.where(certain & centred, total / roots.square().sum(0) * floor, 0)
    typical = _quantile((samples - centre).abs().amax(-1, keepdim=True), counted, _TYPICAL)
    return centre.masked_fill(count == 0, -math.inf), typical.masked_fill(count == 0, -math.inf)


def _bits(like: Tensor) -> Tensor:
    return torch.arange(_MARKED, device=like.device, dtype=torch.int32)


def to_integers(values: Tensor) -> Tensor:
    """From tokens that count in their head's shared step."""
    size = values.abs().amax(-1, keepdim=True)
    own = (size > 127.5) | ((size < LEAST_FILL) & (size > 0))
    exponent = torch.where(own, (size.view(torch.int32) >> 23) - (127 + 6), 0).clamp(-FARTHEST, FARTHEST)
    values = (values * (-exponent).float().exp2()).nan_to_num(-127).clamp(-127, 127)
    first, odd = values[..., :_MARKED], own * (2 * (exponent + _BIAS) + 1) >> _bits(values) & 1
    marked = ((first.clamp(-126, 126) - odd) / 2).round() * 2 + odd
    first.copy_(torch.where(own | (_bits(values) == 0), marked, first))
    return values.round().char()


def from_integers(x: Tensor) -> Tensor:
    """In FP32, counted in the shared step."""
    mark = ((x[..., :_MARKED] & 1).int() << _bits(x)).sum(-1, keepdim=True)
    return x * torch.where(mark % 2 == 1, mark // 2 - _BIAS, 0).float().exp2()
