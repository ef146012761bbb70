"""All that a linear's passes depend on, apart from their tensors."""

from typing import Any, NamedTuple

import torch

from distfp8.quantization.weight import Keeping, WeightConfig


class Overlap(NamedTuple):
    """True forces, False forbids, and None overlaps where it pays."""

    gather: bool | None = None
    scatter: bool | None = None
    scatter_dgrad: bool | None = None
    gather_beside_dgrad: bool | None = None
    reduce_beside_wgrad: bool | None = None


class Parallel(NamedTuple):
    column: bool  # else row
    sequence: bool
    group: int  # a workspace's handle
    ranks: int
    overlap: Overlap
    name: str  # by which `ub_cfgs` knows the layer


class Needs(NamedTuple):
    """Which gradients a backward must give."""

    input: bool = False
    weight: bool = False
    bias: bool = False


class LinearConfig:
    """Made once for all the calls that are alike, so what follows from its arguments is worked out here."""

    def __init__(
        self, weight: WeightConfig, parallel: Parallel | None, needs: Needs, saves_input: bool, multiplies: bool = True
    ) -> None:
        self.weight, self.parallel, self.needs = weight, parallel, needs
        self.saves_input = saves_input  # before its prologue, so that it can be cast again
        self.multiplies = multiplies  # else the forward runs only for what it keeps
        self.dtype, self.precision = weight.dtype, weight.precision
        self.shape = sum(weight.rows), weight.columns
        self.keeping = weight.keeping() if needs.input else Keeping.NOTHING
        self.backward_precision = weight.precision and weight.precision.in_backward()
        self.fast = (False, False, False) if weight.precision is None else weight.precision.fast
        # Autograd casts it to the parameters'.
        self.dw_dtype: torch.dtype = weight.dtype if weight.precision is None else weight.parameter_dtype
        self.dbias_dtype = torch.promote_types(weight.dtype, torch.float32)

        group = parallel.group if parallel is not None and parallel.sequence else None
        column = parallel is not None and parallel.column
        self.gathers_input: int | None = group if column else None
        self.gathers_gradient: int | None = None if column else group
        ranks = parallel.ranks if parallel is not None and parallel.sequence else 1
        self.input_shares, self.output_shares = (ranks, 1) if column else (1, ranks)  # how many ranks split the tokens
        self.communicates_forward = multiplies and parallel is not None and (parallel.sequence or not column)
        self.communicates_backward = (column or group is not None) and (needs.input or needs.weight)
        self.decisions: list[Any] = [[None], [None]]  # of the forward and the backward that last ran their Python
