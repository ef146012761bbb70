"""A language model's head and its loss, some tokens at a time, so that the logits are never whole.

Each token's loss has a gradient of its own, so its backward computes the logits again. Their sum has one number, which
can be applied afterwards: its forward takes the gradients while each chunk's logits are there, and saves that GEMM.
It takes those of the mean, which then usually need no further pass.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.derivatives import first_order_only
from distfp8.kernels.rescale import rescale_
from distfp8.tensor_parallel.main_grad import Bypass

_CHUNK_LOGITS = 1 << 28  # half a GiB in 16 bits
_TILE = 128  # tokens
_ROUNDED_SUMS = 8  # more chunks than these add their gradients in FP32

Score = Callable[..., Tensor]  # from a `Chunk`, its x and the parameters to each token's loss


class Chunk(NamedTuple):
    target: Tensor
    first: bool
    last: bool
    bypasses: tuple[Bypass, ...] = ()  # for `dense`


class _Total(Bypass):
    """Has the GEMM write its gradient to the one tensor in `weights`, or if it is `fused`, add it there."""

    def as_asked(self) -> Bypass:
        return self

    def target(self) -> tuple[Tensor, Tensor | None]:
        return self.weights[0], self.weights[0] if self.fused else None

    def finish(self, written: Tensor) -> None:
        return None


class _Job(NamedTuple):
    score: Score
    target: Tensor
    parts: int  # at most
    sums: bool
    at_once: bool

    def chunks(self) -> Iterator[tuple[slice, Chunk]]:
        tokens, count = len(self.target), self.parts
        multiple = _TILE if tokens >= 4 * _TILE * count else 16  # which an FP8 GEMM need not pad
        step = -(-tokens // (multiple * count)) * multiple
        for start in range(0, tokens, step):
            yield (rows := slice(start, start + step)), Chunk(self.target[rows], start == 0, rows.stop >= tokens)

    def losses(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return torch.cat([self.score(chunk, x[rows], *parameters) for rows, chunk in self.chunks()])

    def differentiated(self, inputs: Any, needs: Any, dy: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        """The losses, and the gradients of the `inputs`."""
        x, *parameters = (each.detach().requires_grad_(need) for each, need in zip(inputs, needs))
        chunks, losses, parts = list(self.chunks()), [], []
        dtype = torch.promote_types(x.dtype, torch.float32) if len(chunks) > _ROUNDED_SUMS else x.dtype
        dw = x.new_empty(parameters[0].shape, dtype=dtype) if needs[1] else None
        for rows, chunk in chunks:
            leaves = [x.detach()[rows].requires_grad_(needs[0]), *parameters]
            wanted = {i: each for i, each in enumerate(leaves) if each.requires_grad}
            total = () if dw is None else (_Total([dw], not chunk.first, None),)
            # A caller's hooks would offload or recompute what lives for one chunk.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each):
                loss = self.score(chunk._replace(bypasses=total), *leaves)
            parts.append(
                dict(zip(wanted, torch.autograd.grad(loss, list(wanted.values()), dy[rows], allow_unused=True)))
            )
            losses.append(loss.detach())
        dx = torch.cat([each[0] for each in parts]) if needs[0] else None
        dbias = [torch.stack([each[2] for each in parts]).sum(0, dtype=dtype) if need else None for need in needs[2:]]
        return torch.cat(losses), [dx, dw, *dbias]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *inputs: Tensor) -> Tensor:
        ctx.job, ctx.gradients = job, None
        ctx.save_for_backward(*inputs)
        if job.at_once and any(needs := ctx.needs_input_grad[1:]):
            accumulator = torch.promote_types(inputs[0].dtype, torch.float32)
            ctx.guess = torch.full((), len(job.target), dtype=accumulator, device=job.target.device).reciprocal_()
            losses, ctx.gradients = job.differentiated(inputs, needs, ctx.guess.expand(job.target.shape))
        else:
            losses = job.losses(*inputs)
        return losses.sum() if job.sums else losses

    @staticmethod
    @first_order_only("a head that is fused with its loss")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        job, gradients, inputs = ctx.job, ctx.gradients, ctx.saved_tensors
        if gradients is None or not gradients:
            return None, *job.differentiated(inputs, ctx.needs_input_grad[1:], dy.expand(job.target.shape))[1]
        factor = dy / ctx.guess
        scaled = [None if each is None else rescale_(each, factor) for each in gradients]
        gradients.clear()  # a further backward computes them again
        return None, *scaled


def _parts(tokens: int, weight: Tensor, in_fp8: bool) -> int:
    """Chunks grow where that takes less memory than a weight's gradient in FP32, which is also slower to add to."""
    logits = tokens * len(weight) * (3 if in_fp8 else 2) // 2  # for the casts beside them
    count, spared = -(-logits // _CHUNK_LOGITS), weight.numel() * (weight.requires_grad and weight.itemsize == 2)
    return min(count, _ROUNDED_SUMS) if logits <= _ROUNDED_SUMS * (_CHUNK_LOGITS + spared) else count


def chunked_losses(
    score: Score, target: Tensor, x: Tensor, *parameters: Tensor, sums: bool, in_fp8: bool = False
) -> Tensor:
    """`score` of x [tokens, features], or its sum. There is a token or more, then a weight, and any bias."""
    # FP16 gradients would underflow without the loss scale, which only the backward knows.
    at_once = sums and torch.is_grad_enabled() and x.dtype != torch.float16
    return _Chunked.apply(
        _Job(score, target, _parts(len(target), parameters[0], in_fp8), sums, at_once), x, *parameters
    )
