"""What each backend can do. A call goes to the first that is allowed and has no objection."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8 import debug, settings
from distfp8.kernels.attention import bytes_kernel, bytes_reference, cudnn, flash, plain, scored_kernel
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.task import Gradients, Task
from distfp8.kernels.gemm import has_kernel
from distfp8.kernels.native import capability


def _operand_objections(q: Tensor, v: Tensor, widest: int) -> Iterator[str]:
    if q.dtype not in (torch.float16, torch.bfloat16):
        yield f"needs FP16 or BF16, not {q.dtype}"
    if (channels := max(q.shape[-1], v.shape[-1])) > widest:
        yield f"takes heads of at most {widest} channels, not {channels}"


def _library_objections(q: Tensor, v: Tensor, task: Task, widest: int) -> Iterator[str]:
    if capability(q.device) < (8, 0):
        yield "needs a CUDA device of compute capability 8.0 or more"
    yield from _operand_objections(q, v, widest)
    if task.softmax.hidden is not None:
        yield "has no arbitrary masks"
    if task.softmax.scores is not None:
        yield "has no bias, ALiBi, softcap or return_max_logit"
    if task.softmax.scale <= 0:
        yield "needs a softmax_scale above 0"


def _cudnn_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    yield from _library_objections(q, v, task, 128)
    if task.packed:
        yield "has no packed or padded sequences"
    if task.band not in ((None, None), (None, 0)):
        yield "has no sliding window and no bottom-right diagonal"
    if task.softmax.dropout:
        yield "drops much the same keys for neighbouring queries"  # a correlation of 0.75 in cuDNN 9.19
    if min(q.shape[1], k.shape[1]) < 2:
        yield "needs at least 2 queries and 2 keys"
    if settings.deterministic():
        yield "has no deterministic backward"


def _flash_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    # Wider heads need more shared memory in backward than the other GPUs have.
    yield from _library_objections(q, v, task, 256 if capability(q.device) in ((8, 0), (9, 0)) else 192)
    if task.packed and task.band != (None, None) and not (task.packed.bottom_right or task.packed.paired):
        yield "has no top-left diagonal for packed cross-attention"


def _kernel_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    if not has_kernel(q):
        yield "needs a Hopper GPU and a build for sm_90"


def _scored_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    yield from _kernel_objections(q, k, v, task)
    yield from _operand_objections(q, v, 256)
    bias = None if task.softmax.scores is None else task.softmax.scores.bias
    if bias is not None and settings.deterministic():
        yield "sums a bias's gradient in no fixed order"


def _no_objections(*_: object) -> Iterator[str]:
    return iter(())


class Backend(NamedTuple):
    name: str
    switch: settings.Setting[bool]
    objections: Callable[[Tensor, Tensor, Tensor, Task], Iterator[str]]
    forward: Callable[..., Partial]  # of q, k, v and a task
    backward: Callable[..., Gradients]  # of the output's gradient, q, k, v, the forward's result and a task
    quantized: bool = False
    accumulates: bool = False  # both also take a total, of the output or of dq, to which they add


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cuDNN", settings.FUSED_ATTN, _cudnn_objections, cudnn.forward, cudnn.backward),
        Backend("FlashAttention", settings.FLASH_ATTN, _flash_objections, flash.forward, flash.backward),
        Backend(
            "16-bit kernel", settings.FUSED_ATTN, _scored_objections, scored_kernel.forward, scored_kernel.backward
        ),
        Backend("PyTorch", settings.UNFUSED_ATTN, _no_objections, plain.forward, plain.backward),
        Backend(
            "FP8 kernel",
            settings.FUSED_ATTN,
            _kernel_objections,
            bytes_kernel.forward,
            bytes_kernel.backward,
            quantized=True,
            accumulates=True,
        ),
        Backend(
            "FP8 in PyTorch",
            settings.UNFUSED_ATTN,
            _no_objections,
            bytes_reference.forward,
            bytes_reference.backward,
            True,
        ),
    )
}


class Choice(NamedTuple):
    """The backend that a call takes, and why each faster one lost."""

    name: str
    passed_over: dict[str, str]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{name} {reason}" for name, reason in self.passed_over.items())

    def __str__(self) -> str:
        return f"{self.name} ({self.reasons})" if self.passed_over else self.name


# The choices made so far, by query heads, key heads and channels.
taken: dict[tuple[int, int, int], dict[str, Choice]] = defaultdict(dict)


def choose(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Choice:
    passed_over: dict[str, str] = {}
    for name, backend in BACKENDS.items():
        if backend.quantized != (task.softmax.quantized is not None):
            continue
        off = None if backend.switch() else f"is turned off by {backend.switch.name}=0"
        objection = off or next(backend.objections(q, k, v, task), None)
        if objection is None:
            choice = Choice(name, passed_over)
            taken[q.shape[-2], k.shape[-2], q.shape[-1]][name] = choice
            if debug.LEVEL:
                debug.chose(f"attention by {name}", choice.reasons)
            return choice
        passed_over[name] = objection
    raise ValueError(
        f"No attention backend takes this call: {Choice('', passed_over).reasons}. "
        f"Set {settings.UNFUSED_ATTN.name}=1 to allow the one that takes any call."
    )
