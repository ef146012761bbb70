"""A prepared model's head. Tensor-parallel ranks split its words, and for a loss context-parallel ranks its tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distfp8.functional import collectives
from distfp8.functional.dense import LinearCall, dense
from distfp8.functional.head import Chunk, chunked_losses
from distfp8.functional.inputs import compute_dtype
from distfp8.functional.vocabulary import cross_entropy
from distfp8.huggingface.logits import Logits, Step
from distfp8.module.spans import Spans
from distfp8.quantization.slots import ScalingState
from distfp8.quantization.specs import DEFAULT_RECIPE, Precision, precision_of
from distfp8.quantization.stack import Mode, active_mode
from distfp8.quantization.weight import stamp_of
from distfp8.recipe import Recipe
from userbuffers.workspace import Workspace


class Head:
    """It stands around the linear's forward. `recipe` is None for a head that keeps its precision."""

    def __init__(self, module: nn.Linear, recipe: Recipe | None, tp: Workspace | None, cp: Workspace | None) -> None:
        self.module, self._recipe, self.tp, self.cp = module, recipe, tp, cp
        self.state = None if recipe is None else ScalingState("The head")  # holds the weight's cast from chunk to chunk
        self.defers = False  # the running forward has labels

    def _precision(self) -> Precision | None:
        """Chunks keep no state from call to call, so delayed scaling gives way to current."""
        if self._recipe is None:
            return None
        mode = active_mode(self)
        precision = precision_of(self._recipe) if mode.outside else mode.precision
        return precision_of(DEFAULT_RECIPE) if precision is not None and precision.delayed else precision

    @torch.compiler.disable
    def __call__(self, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not self.defers and self.tp is None and self._recipe is None:
            return own(x)
        weight = self.module.weight
        x = x.to(compute_dtype(self.module, x, weight, weight.shape[1]))
        inputs = _Inputs(self, x, self._precision(), torch.is_grad_enabled(), stamp_of([]))
        if self.defers:
            return Logits((*x.shape[:-1], weight.shape[0]), x.dtype, x.device, inputs)
        return inputs.logits((), x.dtype)

    def own(self, parameter: Any) -> Tensor:
        """This rank's words, padded to an equal share."""
        rank, ranks = (0, 1) if self.tp is None else (self.tp.rank, self.tp.size)
        spans = Spans.of(((len(parameter), ranks),), rank, ranks)
        if isinstance(parameter, DTensor) and parameter.device_mesh.mesh_dim_names != ("tp",):
            # FSDP2 has put the shards back, so no backward is to come.
            return spans.cut(cast(DTensor, parameter.data).full_tensor(), 0)
        return spans.take(parameter, 0) if isinstance(parameter, DTensor) else parameter


def _project(
    precision: Precision | None,
    steps: tuple[Step, ...],
    x: Tensor,
    weight: Tensor,
    *bias: Tensor,
    handle: Tensor | None = None,
    **options: Any,
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        logits = dense("the head", x, (LinearCall((weight,), None, bias, handle),), Mode(precision, False), **options)
        for step in steps:
            logits = step(logits)
    return logits


@dataclasses.dataclass
class _Inputs:
    """Of one call of the head."""

    head: Head
    x: Tensor
    precision: Precision | None
    differentiable: bool
    stamp: list[Any]

    def _operands(self, x: Tensor) -> list[Tensor]:
        head, module = self.head, self.head.module
        x = x if head.tp is None else collectives.shared(x, head.tp.handle)
        return [x, *(head.own(each).to(x.dtype) for each in (module.weight, module.bias) if each is not None)]

    def logits(self, steps: tuple[Step, ...], dtype: torch.dtype) -> Tensor:
        """Whole, on every rank."""
        if self.stamp != stamp_of([]):
            raise RuntimeError(
                "A prepared model that is given labels computes its logits only when they are read, and an optimizer "
                "has stepped since that forward. Read them before the step, as with `logits = out.logits.detach()`."
            )
        with torch.set_grad_enabled(self.differentiable):
            logits, tp = _project(self.precision, steps, *self._operands(self.x)), self.head.tp
            if tp is not None:
                by_word = collectives.joined_without_lane(logits.movedim(-1, 0), tp.handle, alike=True)
                logits = by_word[: len(self.head.module.weight)].movedim(0, -1)
            return logits.contiguous().to(dtype)

    def losses(self, steps: tuple[Step, ...], target: Tensor, ignored: int, sums: bool) -> Tensor:
        """Each token's, on every rank, or else the sum of this context-parallel rank's share of them.

        It waits for the GPU, to leave out the tokens that have no target.
        """
        tp, cp, words = self.head.tp, self.head.cp, len(self.head.module.weight)
        flat, precision = target.flatten(), self.precision  # the graph keeps `score`, which must not keep `x`
        rows = (flat != ignored).nonzero()[:, 0]
        rank, ranks = (0, 1) if cp is None else (cp.rank, cp.size)
        share = max(1, -(-len(rows) // ranks))
        own, more = slice(rank * share, (rank + 1) * share), (0, share * ranks - len(rows))

        state = None if precision is None else self.head.state

        def score(chunk: Chunk, *operands: Any) -> Any:
            split: Any = {"group": None if tp is None else tp.group, "vocab_size": words}
            cached: Any = {} if state is None else {"handle": state.handle, "first_microbatch": chunk.first}
            logits = _project(precision, steps, *operands, bypasses=chunk.bypasses, **cached)
            if state is not None and chunk.last:
                state.drop_cache()
            return cross_entropy(logits, chunk.target, ignore_idx=ignored, overwrite_input=not steps, **split)

        x = self.x.flatten(0, -2).index_select(0, F.pad(rows, more)[own])
        own_target = F.pad(flat[rows], more, value=ignored)[own]
        found = chunked_losses(score, own_target, *self._operands(x), sums=sums, in_fp8=precision is not None)
        if sums:
            return found
        found = found if cp is None else collectives.gathered(found, cp.handle)
        return found.new_zeros(flat.shape).index_copy(0, rows, found[: len(rows)]).view(target.shape)
