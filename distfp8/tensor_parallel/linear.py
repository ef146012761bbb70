"""The one linear forward and backward, free of autograd.

Per rank, with the weight split along its output (column) or input (row) features:

    column   y = gather(x) @ w.T       dx = reduce(dy @ w)       dw = dy.T @ gather(x)
    row      y = reduce(x @ w.T)       dx = gather(dy) @ w       dw = gather(dy).T @ x

Under sequence parallelism `gather` joins the ranks' tokens and `reduce` scatters them again. Without it
`gather` does nothing and `reduce` is an all-reduce. Tensors are quantized before they are gathered.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from distfp8.kernels.gemm import gemm, gemm_into
from distfp8.kernels.gemm_quantize import Deferred
from distfp8.kernels.library import unwatched
from distfp8.kernels.matrix import Pair
from distfp8.kernels.prologue import Source
from distfp8.quantization.caster import AfterGemm, Caster, Operand
from distfp8.quantization.slots import INPUT
from distfp8.tensor_parallel.ledger import Use, in_weight_pass, use_of
from distfp8.tensor_parallel.main_grad import MainGrad
from distfp8.tensor_parallel.operations import column_backward, gather_gemm, gemm_reduce, row_backward
from distfp8.tensor_parallel.wgrad_queue import Postponed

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
    inner: tuple[int, ...] = ()  # the input's shape between its first and last dimensions, for the ranks to compare

    def gathers_over(self, column: bool) -> int | None:
        """The group of a column layer's input, or of a row layer's gradient, under sequence parallelism."""
        return self.group if self.sequence and self.column == column else None


class Needs(NamedTuple):
    """Which gradients a step's backward must give."""

    input: bool
    weight: bool
    bias: bool


class LinearStep(NamedTuple):
    caster: Caster
    fast: tuple[bool, ...]  # as in `Precision`
    parallel: Parallel | None
    weight_shape: tuple[int, int]
    weight_dtype: torch.dtype
    first_microbatch: bool | None
    main_grad: MainGrad | None
    postponed: Postponed | None = None
    multiplies: bool = True  # else the forward runs only for what it saves
    bypassed: Sequence[Tensor] = ()  # the weights whose gradient `main_grad` or `postponed` keeps from autograd

    def _site(self, parallel: Parallel, overlap: bool | None) -> tuple[int, Tensor, str, bool | None]:
        return parallel.group, self.caster.slots, parallel.name, overlap

    def forward(
        self,
        source: Source | AfterGemm,
        parameters: Any,
        addend: Tensor | None,
        needs: Needs,
        source_is_saved: bool,
        defers: bool = False,
    ) -> tuple[Any, Tensor | None, Tensors]:
        """y, the cast's byproduct, and four tensors to save: the weight's plane for dx, and the input's for dw.

        `parameters` are the weight, its scales if it is FP8, and the bias. Of a source that is saved anyway, and so can
        be cast again, at most a scale is kept. With `defers`, a y that is just an FP8 GEMM comes `Deferred`.
        """
        (weight, weight_scale, bias), caster, parallel = parameters, self.caster, self.parallel
        precision, dtype, keeps = caster.precision, caster.dtype, needs.weight and not source_is_saved
        group = None if parallel is None else parallel.gathers_over(True)
        x = caster.cast(source, INPUT, (True, keeps and group is None, False), group)
        w_rows, w_kept = caster.weight(weight, weight_scale, needs.input, self.first_microbatch)
        bias = bias if bias is None or bias.dtype == dtype else bias.to(dtype)
        operands = (*x.rows, *w_rows, bias, dtype, self.fast[0])
        if not self.multiplies:
            y: Any = x.rows[0].new_empty(0, dtype=dtype)
        elif parallel is None or (parallel.column and group is None):
            y = Deferred(*operands) if defers and precision is not None else gemm(*operands, addend)
        else:
            if parallel.column:
                y = gather_gemm(*operands, *self._site(parallel, parallel.overlap.gather), parallel.inner)
            else:
                site = self._site(parallel, parallel.overlap.scatter)
                y = gemm_reduce(*operands, *site, parallel.inner, parallel.sequence)
            # torch 2.11's compiler gives a zero gradient to a Function's output that was changed in place.
            if addend is not None:
                y = y + addend if torch.compiler.is_compiling() else y.add_(addend)
        x_kept: Pair
        if keeps:  # the backward gathers again, so that only this rank's tokens are held until then
            x_kept = caster.kept_input(source, x, group is not None)
        else:
            x_kept = None, x.rows[1] if needs.weight and precision is not None and not precision.blocks else None
        return y, x.byproduct, w_kept + x_kept

    def input_again(self, source: Source, saved: Tensors) -> Pair:
        gathered = self.parallel is not None and self.parallel.gathers_over(True) is not None
        return self.caster.input_again(source, saved[3], gathered)

    def gradient(self, source: Any, needs: Needs, activation: Any = None) -> Operand:
        """dy as the products want it. `activation` is as in `Caster.gradient`."""
        group = None if self.parallel is None else self.parallel.gathers_over(False)
        if not (needs.input or needs.weight) and activation is None:
            return self.caster.sums_alone(source)
        rows = needs.input or self.parallel is not None
        return self.caster.gradient(source, rows, needs.weight and group is None, needs.bias, group, activation)

    def _weight_columns(self, saved: Any, needs: Needs) -> Pair:
        return self.caster.weight_columns(saved[0], saved[1]) if needs.input else (saved[0], saved[1])

    def input_gradient(self, dy: Operand, saved: Tensors, needs: Needs, defers: bool = False) -> tuple[Any, Pair]:
        """dx and dy's columns, of any layer but a column layer. `defers` is as in `forward`."""
        w, parallel, dtype = self._weight_columns(saved, needs), self.parallel, self.caster.dtype
        if parallel is None or not parallel.sequence or not (needs.input or needs.weight):
            if needs.input and defers and dy.rows[1] is not None:
                return Deferred(*dy.rows, *w, None, dtype, self.fast[1]), dy.columns
            return gemm(*dy.rows, *w, None, dtype, self.fast[1], None) if needs.input else None, dy.columns
        site: Any = self._site(parallel, parallel.overlap.gather)
        dx, columns, scales = row_backward(
            *dy.rows, *w, needs.weight, list(self.weight_shape), dtype, self.fast[1], *site
        )
        return dx, (columns, dy.rows[1] if scales is None else scales)

    def _dw_dtype(self) -> torch.dtype:
        """Autograd casts it to the weight's."""
        return self.caster.dtype if self.caster.precision is None else self.weight_dtype

    def _as_asked(self) -> "LinearStep | None":
        """For the running backward, which may be one of autograd.grad. None if it wants no gradient of the weight."""
        use = max((use_of(get_gradient_edge(each).node) for each in self.bypassed if each.requires_grad), default=0)
        if use != Use.RETURNS:
            return None if use == Use.NONE else self._replace(bypassed=())
        if self.postponed is not None:
            self.postponed.wgrad_queue.ahead += 1
        main_grad = self.main_grad and self.main_grad._replace(returns_zeros=in_weight_pass())
        return self._replace(bypassed=(), postponed=None, main_grad=main_grad)

    def _postpone(self, dy_columns: Pair, x: Pair) -> None:
        """Under sequence parallelism a column layer's input waits ungathered."""
        assert self.postponed is not None
        step, gathers = self._replace(postponed=None), self.parallel and self.parallel.gathers_over(True) is not None

        def compute() -> Tensor | None:
            if not gathers:
                return step.weight_gradient(dy_columns, x)
            # With no dx to find, the rows only say which device this is.
            return step.backward(Operand(dy_columns, dy_columns), (None, None), x, Needs(False, True, False))[1]

        self.postponed.wgrad_queue.put(compute, self.postponed.weights, (*dy_columns, *x))

    def weight_gradient(self, dy_columns: Pair, x_columns: Pair) -> Tensor | None:
        if self.bypassed:
            step = self._as_asked()
            return None if step is None else step.weight_gradient(dy_columns, x_columns)
        if self.postponed is not None:
            self._postpone(dy_columns, x_columns)
            return None
        if self.main_grad is None:
            return gemm(*dy_columns, *x_columns, None, self._dw_dtype(), self.fast[2], None)
        out, addend = self.main_grad.target()
        written = unwatched(gemm_into, out, dy_columns, x_columns, None, self.fast[2], addend=addend)
        return self.main_grad.finish(written)

    def backward(self, dy: Operand, saved: Tensors, x: Any, needs: Needs) -> tuple[Any, Any]:
        """dx and dw. `x` is the input's plane, saved or made again."""
        parallel = self.parallel
        if not (needs.input or needs.weight):
            return None, None
        if parallel is None or not parallel.column:
            dx, dy_columns = self.input_gradient(dy, saved, needs)
            return dx, self.weight_gradient(dy_columns, x) if needs.weight else None
        if needs.weight and self.bypassed:
            step = self._as_asked()
            return (step or self).backward(dy, saved, x, needs._replace(weight=step is not None))
        if needs.weight and self.postponed is not None:
            self._postpone(dy.columns, x)
            return self.backward(dy, saved, x, needs._replace(weight=False))
        overlap, main_grad = parallel.overlap, self.main_grad if needs.weight else None
        operands = (*dy.rows, *dy.columns, *self._weight_columns(saved, needs), *(x if needs.weight else (None, None)))
        results = (list(self.weight_shape), self.caster.dtype, self._dw_dtype(), list(self.fast[1:]))
        how = (parallel.sequence, overlap.gather_beside_dgrad is not False, overlap.reduce_beside_wgrad)
        arguments: Any = (*operands, *results, *self._site(parallel, overlap.scatter_dgrad), *how)
        if main_grad is None:
            return column_backward(*arguments)
        dx, dw = column_backward(*arguments, into=main_grad.target())
        assert dw is not None
        return dx, main_grad.finish(dw)
