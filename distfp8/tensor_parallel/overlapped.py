"""A parallel linear's products with their collectives, each by the method that is chosen for it.

The pass has compared itself with the peers' by now, and each of these finishes its own communication.
"""

from typing import NamedTuple

from torch import Tensor

from distfp8.kernels.gemm import Product, gemm_into
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.kernels.quantize import transpose
from distfp8.kernels.quantizer import Cast
from distfp8.tensor_parallel.choosing import ALL_REDUCE, GATHER, SCATTER, Site, choose
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.methods import BULK, NONE, OverlapMethod
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter, start_gather
from userbuffers.collectives import start_all_reduce
from userbuffers.transports import AT_ONCE, BESIDE, Pending, Transport
from userbuffers.workspace import Workspace


class Destination(NamedTuple):
    """Of a weight's gradient. By default that is a new tensor."""

    out: Tensor | None = None
    addend: Tensor | None = None
    waiting: list[Tensor | None] | None = None  # takes the GEMM's operands, if that is left for later

    def weight_gradient(self, config: LinearConfig, dy: QuantizedMatrix | None, x: QuantizedMatrix) -> Tensor | None:
        """Both are columnwise."""
        assert dy is not None
        if self.waiting is not None:
            self.waiting[:] = dy.data, dy.scale_inv, x.data, x.scale_inv
            return None
        out = dy.data.new_empty(config.shape, dtype=config.dw_dtype) if self.out is None else self.out
        return gemm_into(out, dy, x, None, config.fast[2], self.addend)


def _transport(config: LinearConfig, like: Tensor) -> Transport:
    assert config.parallel is not None
    return Workspace.from_handle(config.parallel.group).transport(like.device)


def _site(config: LinearConfig, backward: bool, a: QuantizedMatrix, product: Product, has_wgrad: bool = False) -> Site:
    """The ranks of an all-gather or a reduction hold weights of one shape."""
    assert config.parallel is not None
    column, sequence, _, ranks, flags, name = config.parallel
    tokens, bulk = len(a.data), has_wgrad and flags.reduce_beside_wgrad
    if column != backward:
        kind, overlap = GATHER, flags.gather
    else:
        kind, overlap = SCATTER if sequence else ALL_REDUCE, flags.scatter_dgrad if backward else flags.scatter
        tokens //= ranks if sequence else 1
    (features, depth), name = product.b.data.shape, f"{name}_{'dgrad' if backward else 'fprop'}"
    operands = (features, depth), a.data.dtype, product.dtype, product.fast
    return Site(kind, name, tokens, *operands, overlap, bulk, bool(product.b.block_height))


def _reduced(
    config: LinearConfig, method: OverlapMethod, a: QuantizedMatrix, product: Product, addend: Tensor | None = None
) -> Pending[Tensor]:
    assert config.parallel is not None
    transport = _transport(config, a.data)
    if config.parallel.sequence:
        return multiply_then_scatter(a, product, transport, method, addend)
    total = start_all_reduce(product.without_bias().of(a), transport, method.push, product.bias, method.fp8_wire)
    return total if addend is None else Pending(lambda: total.wait().add_(addend))


def forward(config: LinearConfig, a: QuantizedMatrix, product: Product, addend: Tensor | None) -> Tensor:
    if a.data.is_meta:
        return product.empty(a.data.shape[0] * config.input_shares // config.output_shares)

    def run(method: OverlapMethod, a: QuantizedMatrix, product: Product, addend: Tensor | None = None) -> Tensor:
        if config.gathers_input is None:
            return _reduced(config, method, a, product, addend).wait()
        y = gather_then_multiply(a, product, _transport(config, a.data), method)
        return y if addend is None else y.add_(addend)

    return run(choose(_site(config, False, a, product), config, False, run, a, product), a, product, addend)


def row_backward(
    config: LinearConfig, dy: QuantizedMatrix, product: Product | None
) -> tuple[Tensor | None, QuantizedMatrix | None]:
    """dx under sequence parallelism, and from the same gather dy's columnwise operand."""
    transport, columnwise = _transport(config, dy.data), list[QuantizedMatrix]()

    def keep(full: QuantizedMatrix) -> Tensor:
        full = QuantizedMatrix(full.data.clone()) if full.scale_inv is None else full
        columnwise.append(transpose(full, config.shape[0]))
        return columnwise[0].data

    def run(method: OverlapMethod, dy: QuantizedMatrix, product: Product, keeps: bool = False) -> Tensor:
        return gather_then_multiply(dy, product, transport, method, keep if keeps else None)

    if product is None:
        start_gather(dy, transport, AT_ONCE, keep)[0].wait()
        return None, columnwise[0]
    dx = run(choose(_site(config, True, dy, product), config, True, run, dy, product), dy, product, config.needs.weight)
    return dx, columnwise[0] if columnwise else None


def column_backward(
    config: LinearConfig, dy: Cast, product: Product | None, x: QuantizedMatrix | None, to: Destination
) -> tuple[Tensor | None, Tensor | None]:
    """dx and dw. Under sequence parallelism `x` is this rank's rows; otherwise it is columnwise."""
    assert config.parallel is not None
    beside = config.parallel.overlap.gather_beside_dgrad is not False

    def run(
        method: OverlapMethod, dy: Cast, product: Product | None, x: QuantizedMatrix | None, to: Destination
    ) -> tuple[Tensor | None, Tensor | None]:
        def weight_gradient(columnwise: QuantizedMatrix) -> Tensor:
            return to.weight_gradient(config, dy.columnwise, columnwise)  # type: ignore[return-value]

        dx = dw = None
        if x is not None and config.gathers_input is not None:
            how = _transport(config, x.data), BESIDE if beside else AT_ONCE
            sends = beside and method.name in (BULK, NONE) and len(x.data) > 0  # the dgrad is one GEMM, with no gate
            dw, sending = start_gather(
                x, *how, lambda full: weight_gradient(transpose(full, config.shape[1])), product if sends else None
            )
            product = sending or product
            if not beside:
                dw.wait()
        elif x is not None:
            dw = Pending(lambda: weight_gradient(x))
        if product is not None:
            dx = _reduced(config, method, dy.rowwise, product)  # type: ignore[arg-type]
        if dw is not None and method.name == BULK:
            dw.wait()
        return None if dx is None else dx.wait(), None if dw is None else dw.wait()

    if product is None:
        return run(OverlapMethod(), dy, None, x, to)
    site = _site(config, True, dy.rowwise, product, x is not None)  # type: ignore[arg-type]
    return run(choose(site, config, True, run, dy, product, x, Destination()), dy, product, x, to)
