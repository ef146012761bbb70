"""The one linear forward and backward, free of autograd.

Per rank, with the weight split along its output (column) or input (row) features:

    column   y = gather(x) @ w.T       dx = reduce(dy @ w)       dw = dy.T @ gather(x)
    row      y = reduce(x @ w.T)       dx = gather(dy) @ w       dw = gather(dy).T @ x

Under sequence parallelism `gather` joins the ranks' tokens and `reduce` scatters them again. Without it
`gather` does nothing and `reduce` is an all-reduce. Tensors are quantized before they are gathered.
"""

from typing import Any, NamedTuple

from torch import Tensor

from distfp8.kernels.gemm import Product
from distfp8.kernels.gemm_quantize import Deferred
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import COLUMNWISE, ROWWISE, Activate, ActivateBackward, Cast, Prologue, Wanted, width_of
from distfp8.quantization.cast import Scale, cast, cast_after_gemm, unquantized
from distfp8.quantization.slots import GRADIENT, INPUT
from distfp8.quantization.weight import Casts, Weight
from distfp8.tensor_parallel import overlapped
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.overlapped import Destination
from userbuffers import plan


class Kept(NamedTuple):
    """What a forward makes for its backward. Of an input that is saved anyway, at most the scale is kept."""

    weight: Tensor | None = None  # as `Weight.rowwise` gives them
    weight_scale_inv: Tensor | None = None
    input: Tensor | None = None  # columnwise, unless it is to be gathered or is not quantized
    input_scale_inv: Tensor | None = None


class Forward(NamedTuple):
    y: Any  # a tensor, or the operands of a GEMM that is left to the next cast
    kept: Kept
    statistics: Tensor | None  # of a norm
    x: Tensor  # before its prologue


class Linear(NamedTuple):
    config: LinearConfig
    weight: Weight
    biases: tuple[Tensor, ...]  # one for each part of the weight, or none

    def forward(
        self,
        x: Tensor | Deferred,
        prologue: Prologue,
        scales: tuple[Scale, Scale],
        cached: Casts,
        addend: Tensor | None = None,
        defers: bool = False,
    ) -> Forward:
        """`scales` are the input's and the weight's. With `defers`, a y that is just an FP8 GEMM is (a, product)."""
        config = self.config
        precision, group, keeps = config.precision, config.gathers_input, config.needs.weight and not config.saves_input
        wanted = Wanted(True, keeps and group is None and config.backward_precision is not None)
        if precision is None:
            made = unquantized(x, config.dtype, prologue, wanted, scales[0])  # type: ignore[arg-type]
        elif isinstance(x, Deferred):
            made, x = cast_after_gemm(x, precision.quantizers[INPUT], wanted, scales[0])  # type: ignore[assignment]
        else:
            made = cast(x, precision.quantizers[INPUT], prologue, wanted, scales[0], group)
        assert made.rowwise is not None and not isinstance(x, Deferred)
        a, (b, *kept_weight) = made.rowwise, self.weight.rowwise(config.keeping, scales[1], cached)
        product = Product(
            b, plan.cat(self.biases).to(config.dtype) if self.biases else None, config.dtype, config.fast[0]
        )
        y: Any = None
        if config.communicates_forward:
            y = overlapped.forward(config, a, product, addend)
        elif config.multiplies:
            y = (a, product) if defers and precision is not None else product.of(a, None, addend)
        kept: tuple[Tensor | None, Tensor | None]
        if not keeps:
            kept = None, a.scale_inv if config.needs.weight and not a.block_height else None
        elif precision is not config.backward_precision:
            kept = self._in_high_precision(x, prologue, a.scale_inv), None
        else:  # the backward gathers again, so that only this rank's tokens are held until then
            operand = made.columnwise if wanted.columnwise else a
            kept = operand.data, operand.scale_inv  # type: ignore[union-attr,assignment]
        return Forward(y, Kept(*kept_weight, *kept), made.statistics, x)  # type: ignore[call-arg]

    def _quantized_again(
        self, x: Tensor, prologue: Prologue, scale_inv: Tensor | None, side: Wanted
    ) -> QuantizedMatrix:
        assert self.config.precision is not None
        quantizer = self.config.precision.quantizers[INPUT]
        quantizer = quantizer if self.config.gathers_input is None else quantizer.for_gather()
        return quantize(x, quantizer.again(scale_inv), prologue, side).only()

    def _in_high_precision(self, x: Tensor, prologue: Prologue, scale_inv: Tensor | None) -> Tensor:
        precision, dtype = self.config.precision, self.config.dtype
        if precision is not None and precision.override == "dequantized":
            return self._quantized_again(x, prologue, scale_inv, ROWWISE).dequantized(
                width_of(x.shape[1], prologue), dtype
            )
        return unquantized(x, dtype, prologue, ROWWISE).only().data

    def input_operand(self, kept: Kept, x: Tensor | None = None, prologue: Prologue = None) -> QuantizedMatrix:
        """For the weight's gradient: rowwise if it is to be gathered, and otherwise columnwise. Unless the forward kept
        it, it is made again from `x`, under the forward's scale."""
        data, scale_inv, rowwise = kept.input, kept.input_scale_inv, self.config.gathers_input is not None
        if self.config.backward_precision is None:
            data = self._in_high_precision(x, prologue, scale_inv) if data is None else data  # type: ignore[arg-type]
            return QuantizedMatrix(data if rowwise else data.t())
        if data is None:
            return self._quantized_again(x, prologue, scale_inv, ROWWISE if rowwise else COLUMNWISE)  # type: ignore[arg-type]
        return QuantizedMatrix.of(data, scale_inv)

    def cast_gradient(
        self, dy: Tensor | Deferred, prologue: Prologue, scale: Scale, after: "tuple[Linear, Kept] | None" = None
    ) -> Cast:
        """dy as the products want it. In an activation's backward, the linear `after` it gets its input's operand."""
        config = self.config
        needs, precision, group = config.needs, config.backward_precision, config.gathers_gradient
        if precision is None or not (needs.input or needs.weight or after):
            assert not isinstance(dy, Deferred)
            made = unquantized(dy, config.dtype, prologue, Wanted(sums=needs.bias), scale)
            if after is None:
                return made
            assert type(prologue) is ActivateBackward
            return made._replace(activation=after[0].input_operand(after[1], dy, Activate(prologue.activation)))
        columnwise = needs.weight and group is None
        again = None if after is None else precision.quantizers[INPUT].again(after[1].input_scale_inv)
        wanted = Wanted(needs.input or config.parallel is not None or not columnwise, columnwise, needs.bias, again)
        if isinstance(dy, Deferred):
            return cast_after_gemm(dy, precision.quantizers[GRADIENT], wanted, scale)[0]
        return cast(dy, precision.quantizers[GRADIENT], prologue, wanted, scale, group)

    def _input_product(self, kept: Kept) -> Product | None:
        if not self.config.needs.input:
            return None
        operand = self.weight.columnwise(kept.weight, kept.weight_scale_inv)
        return Product(operand, None, self.config.dtype, self.config.fast[1])

    def input_gradient(self, dy: Cast, kept: Kept, defers: bool = False) -> tuple[Any, QuantizedMatrix | None]:
        """dx, and dy's columnwise operand, of any layer but a column layer. `defers` is as in `forward`."""
        config, product, rows = self.config, self._input_product(kept), dy.rowwise
        if config.gathers_gradient is not None and config.communicates_backward:
            return overlapped.row_backward(config, rows, product)  # type: ignore[arg-type]
        if product is None:
            return None, dy.columnwise
        assert rows is not None
        return (rows, product) if defers and rows.scale_inv is not None else product.of(rows), dy.columnwise

    def backward(self, dy: Cast, kept: Kept, x: QuantizedMatrix | None, to: Destination) -> tuple[Any, Any]:
        """dx and dw. `x` is the `input_operand`, or None if no dw is wanted."""
        config = self.config
        if config.parallel is None or not config.parallel.column:
            dx, columnwise = self.input_gradient(dy, kept)
            return dx, None if x is None else to.weight_gradient(config, columnwise, x)
        if x is not None and to.waiting is not None:
            to.weight_gradient(config, dy.columnwise, x)
            x = None
        return overlapped.column_backward(config, dy, self._input_product(kept), x, to)
