"""Which of our activations a function computes, if any.

The function runs on a symbol, which records a formula and refuses all that it does not know: a tensor, a shape, a
branch on values, randomness. Equal formulas are equal on every input, which no sample of numbers could show.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from distfp8.kernels.activation import NAMES, clamped_swiglu

Formula = Any  # a number, None, or a tuple of an operation's name and its operands

_OWN_DTYPE = object()


class Gate(NamedTuple):
    activation: int
    interleaved: bool


def _formula(operand: Any) -> Formula:
    if isinstance(operand, _Symbol):
        return operand.formula
    if operand is None or type(operand) in (int, float):
        return None if operand is None else float(operand)
    raise NotImplementedError


def _of(name: str, *operands: Any) -> "_Symbol":
    return _Symbol((name, *map(_formula, operands)))


def _in_any_order(name: str, neutral: float, *operands: Any) -> "_Symbol":
    terms: list[Formula] = []
    for each in map(_formula, operands):
        terms += each[1:] if isinstance(each, tuple) and each[0] == name else [each] * (each != neutral)
    return _Symbol(terms[0] if len(terms) == 1 else (name, *sorted(terms, key=repr)))


class _Symbol:
    """Its methods are a tensor's, and serve for torch's functions of their names. None works in place."""

    dtype = _OWN_DTYPE

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(getattr(home, func.__name__, None) is func for home in (torch, F)):
            raise NotImplementedError
        return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError

    __bool__ = __eq__ = __ne__ = __iadd__ = __imul__ = _refuse

    def __mul__(self, other: Any) -> "_Symbol":
        return _in_any_order("product", 1, self, other)

    def __add__(self, other: Any) -> "_Symbol":
        return _in_any_order("sum", 0, self, other)

    __rmul__, __radd__ = __mul__, __add__

    def __getitem__(self, index: Any) -> "_Symbol":
        rows, columns = index
        if rows not in (..., slice(None)) or columns.stop is not None or columns.step != 2:
            raise NotImplementedError
        return _of("alternate", self, columns.start or 0)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", ...]:
        return tuple(_of("chunk", self, index, chunks) for index in range(chunks)) if dim in (1, -1) else self._refuse()

    def clamp(self, min: Any = None, max: Any = None) -> "_Symbol":
        return _of("clamp", self, min, max)

    def sigmoid(self) -> "_Symbol":
        return _of("sigmoid", self)

    def tanh(self) -> "_Symbol":
        return _of("tanh", self)

    def silu(self, inplace: bool = False) -> "_Symbol":
        return self._refuse() if inplace else self * self.sigmoid()

    def relu(self, inplace: bool = False) -> "_Symbol":
        return self._refuse() if inplace else _of("relu", self)

    def gelu(self, approximate: str = "none") -> "_Symbol":
        return _tanh_gelu(self) if approximate == "tanh" else self._refuse()

    def pow(self, exponent: Any) -> "_Symbol":
        return _in_any_order("product", 1, *[self] * {2: 2, 3: 3}[exponent])

    def square(self) -> "_Symbol":
        return self * self

    def to(self, dtype: Any) -> "_Symbol":
        """Our kernels compute in FP32 anyway."""
        return self if dtype in (_OWN_DTYPE, torch.float32) else self._refuse()

    def float(self) -> "_Symbol":
        return self


def _tanh_gelu(x: _Symbol) -> _Symbol:
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))).tanh())


_X = _Symbol(("input",))
_CURVES: dict[tuple[str | None, str], Callable[[_Symbol], _Symbol]] = {
    ("gelu", "geglu"): _tanh_gelu,
    ("qgelu", "qgeglu"): lambda x: x * (1.702 * x).sigmoid(),
    ("relu", "reglu"): _Symbol.relu,
    ("srelu", "sreglu"): lambda x: x.relu().square(),
    ("silu", "swiglu"): _Symbol.silu,
    (None, "glu"): _Symbol.sigmoid,
}


def _numbers(formula: Formula) -> Iterator[float]:
    for each in formula[1:]:
        yield from _numbers(each) if isinstance(each, tuple) else [each] * (each is not None)


@functools.cache
def _matched(formula: Formula) -> Gate | None:
    for (plain, _), curve in _CURVES.items():
        if plain is not None and curve(_X).formula == formula:
            return Gate(NAMES[plain], False)
    numbers = {0.0, 1.0, *_numbers(formula)}
    for interleaved, (gate, up) in ((False, _X.chunk(2, -1)), (True, (_X[..., ::2], _X[..., 1::2]))):
        for (_, gated), curve in _CURVES.items():
            if (curve(gate) * up).formula == formula:
                return Gate(NAMES[gated], interleaved)
        for limit, alpha, offset in itertools.product([each for each in numbers if each > 0], numbers, numbers):
            low = gate.clamp(max=limit)
            if (low * (alpha * low).sigmoid() * (up.clamp(-limit, limit) + offset)).formula == formula:
                return Gate(clamped_swiglu(limit, alpha, offset), interleaved)
    return None


def gate_of(function: Callable[[Any], Any]) -> Gate | None:
    """`function` takes the rows that an MLP's first linear gives."""
    try:
        formula = function(_X).formula
    except Exception:  # whatever the function does with what is no tensor
        return None
    return _matched(formula)
