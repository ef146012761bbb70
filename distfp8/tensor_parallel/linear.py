"""The one linear forward and backward, free of autograd.

Per rank, with the weight split along its output (column) or input (row) features:

    column   y = gather(x) @ w.T       dx = reduce(dy @ w)       dw = dy.T @ gather(x)
    row      y = reduce(x @ w.T)       dx = gather(dy) @ w       dw = gather(dy).T @ x

Under sequence parallelism `gather` joins the ranks' tokens and `reduce` scatters them again. Without it
`gather` does nothing and `reduce` is an all-reduce. Tensors are quantized before they are gathered.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.ops.gemm import gemm
from distfp8.ops.plane import Plane
from distfp8.scaling.autocast import Precision
from distfp8.scaling.cast import cast
from distfp8.scaling.slots import GRADIENT, INPUT, WEIGHT
from distfp8.tensor_parallel.operations import column_backward, gather_gemm, gemm_reduce, row_backward

Tensors = tuple[Tensor | None, ...]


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
    overlap: Overlap
    name: str  # by which `ub_cfgs` knows the layer


class Needs(NamedTuple):
    """Which gradients a step's backward must give."""

    input: bool
    weight: bool
    bias: bool


class LinearStep(NamedTuple):
    dtype: torch.dtype  # of activations
    precision: Precision | None
    slots: Tensor
    trains: bool
    parallel: Parallel | None
    weight_shape: tuple[int, int]
    weight_dtype: torch.dtype

    def _planes(self, x: Tensor, role: int, rows: bool, columns: bool, gathered: bool = False) -> tuple[Plane, Plane]:
        if self.precision is None:
            x = x.to(self.dtype)
            return Plane(x, None), Plane(x.t(), None)
        spec, slots = self.precision.casts[role], self.slots if self.precision.delayed else None
        group = self.parallel.group if gathered and self.parallel is not None else None
        by_rows, by_columns, scale_inv = cast(
            x, spec.dtype, rows, columns, spec.power_of_two, spec.epsilon, slots, role, self.trains, group
        )
        return Plane(by_rows, scale_inv), Plane(by_columns, scale_inv)

    def _fast(self) -> tuple[bool, ...]:
        return (False, False, False) if self.precision is None else self.precision.fast

    def _site(self, parallel: Parallel, overlap: bool | None) -> tuple[int, Tensor, str, bool | None]:
        return parallel.group, self.slots, parallel.name, overlap

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, needs: Needs) -> tuple[Tensor, Tensors]:
        parallel = self.parallel
        gathers = parallel is not None and parallel.column and parallel.sequence
        x_rows, x_columns = self._planes(x, INPUT, True, needs.weight and not gathers, gathers)
        w_rows, w_columns = self._planes(weight, WEIGHT, True, needs.input)
        operands = (*x_rows, *w_rows, None if bias is None else bias.to(self.dtype), self.dtype, self._fast()[0])
        if parallel is not None and not parallel.column:
            y = gemm_reduce(*operands, *self._site(parallel, parallel.overlap.scatter), parallel.sequence)
        elif parallel is not None and gathers:
            y = gather_gemm(*operands, *self._site(parallel, parallel.overlap.gather))
        else:
            y = gemm(*operands)
        # The backward gathers again, so that only this rank's tokens are held until then.
        saved_x = (x_rows if gathers else x_columns) if needs.weight else (None, None)
        return y, (*(w_columns if needs.input else (None, None)), *saved_x)

    def backward(self, dy: Tensor, saved: Tensors, needs: Needs) -> Tensors:
        dbias = dy.sum(0, dtype=self.weight_dtype) if needs.bias else None
        if not (needs.input or needs.weight):
            return None, None, dbias
        dx, dw = self._products(dy, saved, needs)
        return dx if needs.input else None, dw.to(self.weight_dtype) if dw is not None and needs.weight else None, dbias

    def _products(self, dy: Tensor, saved: Tensors, needs: Needs) -> Tensors:
        w, w_scale, x, x_scale = saved
        parallel, fast = self.parallel, list(self._fast()[1:])
        dw_dtype = self.dtype if self.precision is None else self.weight_dtype
        common = (w, w_scale, x, x_scale, list(self.weight_shape), self.dtype, dw_dtype, fast)
        if parallel is not None and not parallel.column and parallel.sequence:
            dy_rows, _ = self._planes(dy, GRADIENT, True, False, gathered=True)
            return row_backward(
                dy_rows.data, dy_rows.scale_inv, *common, *self._site(parallel, parallel.overlap.gather)
            )
        dy_rows, dy_columns = self._planes(dy, GRADIENT, True, needs.weight)
        if parallel is not None and parallel.column and (needs.input or parallel.sequence):
            overlap = parallel.overlap
            site = self._site(parallel, overlap.scatter_dgrad)
            bulk = (overlap.gather_beside_dgrad is not False, overlap.reduce_beside_wgrad)
            return column_backward(
                dy_rows.data, dy_columns.data, dy_rows.scale_inv, *common, *site, parallel.sequence, *bulk
            )
        return (
            None if w is None else gemm(*dy_rows, w, w_scale, None, self.dtype, fast[0]),
            None if x is None else gemm(*dy_columns, x, x_scale, None, dw_dtype, fast[1]),
        )
