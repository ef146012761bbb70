"""A backward whose weights' gradients go to a trainer's buffers, or are left for later."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from distfp8 import _torch
from distfp8.functional.dense_config import Tensors, Wgrad
from distfp8.kernels.library import unwatched
from distfp8.tensor_parallel.main_grad import Bypass

Later = Callable[[Any, Any], Tensor]  # from a GEMM's four operands and its `Bypass.target` to the gradient


class Bypassing:
    def __init__(self, bypasses: Sequence[Bypass], wanted: Sequence[int]) -> None:
        self._asked = [each.as_asked() if wants else None for each, wants in zip(bypasses, wanted)]

    def run(self, operation: Callable[..., Tensors], *arguments: Any) -> Tensors:
        """The operation's body also takes each weight's `Wgrad`, and their targets end to end."""
        asked = self._asked
        wgrads = [Wgrad.NEVER if each is None else Wgrad.NOW if each.queue is None else Wgrad.LATER for each in asked]
        # In the order of the GEMMs, of which the first to a buffer may overwrite it.
        targets = [each.target() if each and each.queue is None else (None, None) for each in reversed(asked)]
        with _torch.autocast_disabled():
            return unwatched(inspect.unwrap(operation), *arguments, tuple(wgrads), sum(reversed(targets), ()))

    def finish(self, gradients: Sequence[Any], operands: Tensors, later: Sequence[Later]) -> list[Tensor | None]:
        """What autograd gets. `operands` are those of the GEMMs that wait."""
        found = list(gradients)
        for i, bypass in enumerate(self._asked):
            if bypass is not None and bypass.queue is not None:
                own, operands = operands[:4], operands[4:]
                compute = functools.partial(later[i], own)
                bypass.queue.put(functools.partial(bypass.through, compute), bypass.weights, own)
            elif bypass is not None:
                found[i] = bypass.finish(found[i])
        return found
