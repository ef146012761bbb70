"""What a dense block computes, which of its gradients are wanted, and the records of its tensors."""

import enum
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.library import Config
from distfp8.quantization.specs import PRECISIONS
from distfp8.quantization.weight import Keeping, Weight, WeightConfig
from distfp8.tensor_parallel.config import LinearConfig, Needs, Parallel
from distfp8.tensor_parallel.linear import Kept, Linear

Tensors = tuple[Tensor | None, ...]


class Skip:
    """A residual connection around the block, whose gradient the norm's backward adds."""

    NONE = 0
    ADD = 1  # the input is added to the output
    FORK = 2  # the input is returned beside the output, to be added later


class LinearKey(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]  # of the weight's parts
    dtype: torch.dtype  # of those
    stored: bool
    biased: bool
    parallel: Parallel | None
    recast: bool


class DenseKey(NamedTuple):
    """A call, in plain values."""

    linears: tuple[LinearKey, ...]  # one, or two with an activation between them
    activation: int | None  # as in `activation.NAMES`
    eps: float | None  # None without a norm
    zero_centered: bool
    skip: int  # needs a norm
    saves_input: bool  # and casts it again, where something else holds it anyway
    recomputes: bool  # it saves only its inputs
    dtype: torch.dtype
    precision: str | None  # by name
    calibrating: bool
    trains: bool
    first_microbatch: bool | None
    copies_cached: bool  # for a compiled graph, which may reuse the memory of an operation's results
    requires_grad: tuple[bool, ...]  # of each of the `Inputs`, or nothing if gradients are off


class Parameters(NamedTuple):
    weights: tuple[Any, ...]
    scale_inv: Any
    biases: tuple[Any, ...]


class Inputs(NamedTuple):
    """Of a block, or something about each of them."""

    x: Any
    addend: Any
    gamma: Any
    beta: Any
    linears: Sequence[Parameters]

    @staticmethod
    def take(key: DenseKey, flat: Iterator[Any]) -> "Inputs":
        x, addend, gamma, beta, linears = next(flat), next(flat), next(flat), next(flat), []
        for linear in key.linears:
            weights, scale_inv = tuple([next(flat) for _ in linear.shapes]), next(flat)
            linears.append(Parameters(weights, scale_inv, tuple([next(flat) for _ in linear.shapes if linear.biased])))
        return Inputs(x, addend, gamma, beta, linears)

    def flat(self) -> tuple[Any, ...]:
        flat = (self.x, self.addend, self.gamma, self.beta)
        for each in self.linears:
            flat += (*each.weights, each.scale_inv, *each.biases)  # type: ignore[assignment]
        return flat


class Made(NamedTuple):
    """What a forward makes for its backward."""

    statistics: Tensor | None  # of the norm
    hidden: Tensor | None  # the activation's input
    kept: Sequence[Kept]

    @staticmethod
    def take(key: DenseKey, flat: Iterator[Any]) -> "Made":
        return Made(next(flat), next(flat), [take(Kept, flat) for _ in key.linears])

    def flat(self) -> Tensors:
        return self.statistics, self.hidden, *itertools.chain(*self.kept)


class Gradients(NamedTuple):
    """Those of a weight's parts, and of their biases, come joined."""

    x: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    first_weight: Tensor | None = None
    first_bias: Tensor | None = None
    second_weight: Tensor | None = None
    second_bias: Tensor | None = None


class Wgrad(enum.IntEnum):
    """When one backward computes a weight's gradient."""

    NEVER, NOW, LATER = range(3)


def take(record: Any, flat: Iterator[Any]) -> Any:
    """The next few as a record of tensors. Its defaults stand for those that are missing."""
    return record(*itertools.islice(flat, len(record._fields)))


class DenseConfig(Config):
    def __init__(self, key: DenseKey, for_recompute: bool = False) -> None:
        super().__init__((key, for_recompute))
        self.key, self.has_norm = key, key.eps is not None
        self.precision = None if key.precision is None else PRECISIONS[key.precision]
        self.delayed = key.calibrating if self.precision is None else self.precision.delayed
        self.caches = key.first_microbatch is not None and self.precision is not None
        self.wanted = wanted = Inputs.take(key, itertools.chain(key.requires_grad, itertools.repeat(False)))
        self.linears: tuple[LinearConfig, ...] = ()
        flows = wanted.x or wanted.gamma or wanted.beta
        for linear, parameters in zip(key.linears, wanted.linears):
            needs, is_second = Needs(flows, any(parameters.weights), any(parameters.biases)), len(self.linears) == 1
            rows, columns = tuple(shape[0] for shape in linear.shapes), linear.shapes[0][1]
            weight = WeightConfig(rows, columns, linear.dtype, linear.stored, linear.recast, key.dtype, self.precision)
            saves_input = needs.input if is_second or self.has_norm else needs.weight and self._saves_plain_input()
            self.linears += (
                LinearConfig(weight, linear.parallel, needs, saves_input, not (is_second and for_recompute)),
            )
            flows = any(needs)
        self.differentiable = flows or wanted.addend
        self.communicates_forward = any(each.communicates_forward for each in self.linears)
        self.communicates_backward = any(each.communicates_backward for each in self.linears)
        self.wgrads = tuple(Wgrad.NOW if each.needs.weight else Wgrad.NEVER for each in self.linears)
        self.saves = self._saved_inputs().flat()
        self.made = 0 if key.recomputes else len(Made(None, None, [Kept()] * len(key.linears)).flat())
        # From the inputs, the forward's results and None: those that are saved, `Made`, and then the empty result.
        count, places = len(self.saves), [i if saved else -1 for i, saved in enumerate(self.saves)]
        places += [*range(count + 2, count + 2 + self.made), count + 1]
        self.saved = operator.itemgetter(*places)
        # Of each linear's output. The first one's is also cast for the sake of the second's weight.
        last, casts = self.linears[-1], self.precision is None or self.precision.override is None
        self.casts_gradient = [
            casts and (each.needs.input or each.needs.weight or (last.needs.input and last.needs.weight))
            for each in self.linears
        ]

    def _saves_plain_input(self) -> bool:
        """A backward in high precision takes it as it is."""
        return self.key.saves_input or self.precision is None or self.precision.override == "high_precision"

    def _saved_inputs(self) -> Inputs:
        everything, source = self.key.recomputes, self.linears[0].saves_input
        linears = []
        for config, key in zip(self.linears, self.key.linears):
            weight, parts = everything or config.keeping is Keeping.PARAMETERS, len(key.shapes)
            linears.append(Parameters((weight,) * parts, weight, (everything,) * (parts * key.biased)))
        return Inputs(everything or source, False, everything or source, everything or source, linears)

    @functools.cached_property
    def forward(self) -> "DenseConfig":
        """What the forward runs as. One that is to be recomputed keeps nothing."""
        return config_of(self.key._replace(recomputes=False, requires_grad=())) if self.key.recomputes else self

    @functools.cached_property
    def recompute(self) -> "DenseConfig":
        """The forward again, less its second GEMM and the collective of that."""
        return DenseConfig(self.key._replace(recomputes=False), for_recompute=True)

    def bound(self, inputs: Inputs) -> list[Linear]:
        return [
            Linear(config, Weight(config.weight, each.weights, each.scale_inv), each.biases)
            for config, each in zip(self.linears, inputs.linears)
        ]

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Sequence parallelism splits dimension 0."""
        first, last = self.linears[0], self.linears[-1]
        return _resized(shape, first.input_shares, last.output_shares, last.shape[0])

    def input_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        first, last = self.linears[0], self.linears[-1]
        return _resized(shape, last.output_shares, first.input_shares, first.shape[1])


def _resized(shape: Sequence[int], times: int, over: int, features: int) -> tuple[int, ...]:
    return (*shape[:-1], features) if times == over else (shape[0] * times // over, *shape[1:-1], features)


config_of = functools.cache(DenseConfig)
