"""What each backend can do. A call goes to the first that is allowed and has no objection."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import debug, settings
from distfp8.kernels.attention import cudnn, flash, half_kernel, plain, quantized_kernel, quantized_reference
from distfp8.kernels.attention.merge import AsSteps
from distfp8.kernels.attention.quantized_scales import WIDEST
from distfp8.kernels.attention.task import Band, Softmax, Task
from distfp8.kernels.gemm import has_kernel
from distfp8.kernels.native import capability
from userbuffers import plan

HIGH_PRECISION, FP8 = "high precision", "FP8"
_NEEDS_HOPPER = "needs a Hopper GPU and a build for sm_90"


def _operand_objections(q: Tensor, v: Tensor, widest: int) -> Iterator[str]:
    if q.dtype not in (torch.float16, torch.bfloat16):
        yield f"needs FP16 or BF16, not {q.dtype}"
    if (head_dim := max(q.shape[-1], v.shape[-1])) > widest:
        yield f"takes heads of at most {widest} channels, not {head_dim}"


def _host_seed_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    if task.softmax.drawn is not None and task.softmax.drawn.is_cuda:
        yield "would repeat one mask of attention_dropout at every replay of a CUDA graph"


def _library_objections(q: Tensor, v: Tensor, task: Task, widest: int) -> Iterator[str]:
    if capability(q.device) < (8, 0):
        yield "needs a CUDA device of compute capability 8.0 or more"
    yield from _operand_objections(q, v, widest)
    if task.softmax.mask is not None:
        yield "has no arbitrary masks"
    if task.softmax.score_mod is not None:
        yield "has no bias, ALiBi, softcap or return_max_logit"
    if task.softmax.scale <= 0:
        yield "needs a softmax_scale above 0"
    yield from _host_seed_objections(q, q, v, task)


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


def _half_kernel_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    if not has_kernel(q):
        yield _NEEDS_HOPPER
    yield from _operand_objections(q, v, 256)
    bias = None if task.softmax.score_mod is None else task.softmax.score_mod.bias
    if bias is not None and settings.deterministic():
        yield "sums a bias's gradient in no fixed order"


def _fp8_objections(q: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    if max(q.shape[-1], v.shape[-1]) > WIDEST:
        yield f"does not cover heads of more than {WIDEST} channels"
    if q.dtype == torch.float64:
        yield "does not cover FP64"
    if task.softmax.scale <= 0:
        yield "does not cover a softmax_scale of 0 or less"


def _fp8_kernel_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    yield from _fp8_objections(q, v, task)
    if not has_kernel(q):
        yield _NEEDS_HOPPER


def _emulation_objections(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Iterator[str]:
    yield from _fp8_objections(q, v, task)
    yield from _host_seed_objections(q, k, v, task)
    if q.is_cuda and not settings.EMULATE_FP8_ATTN():
        yield f"needs {settings.EMULATE_FP8_ATTN.name}=1 on a GPU"


class Backend(NamedTuple):
    precision: str
    switch: settings.Setting[bool]
    objections: Callable[[Tensor, Tensor, Tensor, Task], Iterator[str]]
    passes: Any  # its `forward` and `backward`, as `plain` has them
    accumulates: bool = False  # both also take a total, of the output or of dq, to which they add

    def objection(self, q: Tensor, k: Tensor, v: Tensor, task: Task) -> str | None:
        off = None if self.switch() else f"is turned off by {self.switch.name}=0"
        return off or next(self.objections(q, k, v, task), None)


BACKENDS = {
    "16-bit kernel": Backend(
        HIGH_PRECISION, settings.FUSED_ATTN, _half_kernel_objections, half_kernel, accumulates=True
    ),
    "cuDNN": Backend(HIGH_PRECISION, settings.FUSED_ATTN, _cudnn_objections, cudnn),
    "FlashAttention": Backend(HIGH_PRECISION, settings.FLASH_ATTN, _flash_objections, flash),
    "PyTorch": Backend(HIGH_PRECISION, settings.UNFUSED_ATTN, _host_seed_objections, AsSteps(plain)),
    "FP8 kernel": Backend(FP8, settings.FUSED_ATTN, _fp8_kernel_objections, quantized_kernel, accumulates=True),
    "FP8 in PyTorch": Backend(FP8, settings.UNFUSED_ATTN, _emulation_objections, AsSteps(quantized_reference)),
}


def fp8_objection(q: Tensor, v: Tensor, scale: float) -> str | None:
    """Why no FP8 backend takes heads like these, in the words of the one that is usual on their device."""
    task = Task(Band(None, None), None, Softmax(scale))
    found = [backend.objection(q, q, v, task) for backend in BACKENDS.values() if backend.precision == FP8]
    return found[0 if q.is_cuda else -1] if all(found) else None


class Choice(NamedTuple):
    """The backend that a call takes, and why each faster one lost."""

    name: str
    passed_over: dict[str, str]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{name} {reason}" for name, reason in self.passed_over.items())

    def __str__(self) -> str:
        return f"{self.name} ({self.reasons})" if self.passed_over else self.name


# The choices made so far, by query heads, key heads and head_dim.
taken: dict[tuple[int, int, int], dict[str, Choice]] = defaultdict(dict)


def choose(q: Tensor, k: Tensor, v: Tensor, task: Task) -> Choice:
    passed_over: dict[str, str] = {}
    for name, backend in BACKENDS.items():
        if backend.precision != (HIGH_PRECISION if task.softmax.quantized is None else FP8):
            continue
        if (objection := backend.objection(q, k, v, task)) is None:
            choice = Choice(name, passed_over)
            taken[q.shape[-2], k.shape[-2], q.shape[-1]][name] = choice
            if debug.LEVEL:  # at each run, since layers share plans
                plan.call(debug.chose, f"attention by {name}", choice.reasons)
            return choice
        passed_over[name] = objection
    remedy = f"Set {settings.UNFUSED_ATTN.name}=1 to allow the one that takes any call."
    if settings.UNFUSED_ATTN():
        remedy = "Set attention_dropout=0, or leave attention out of the graph."
    raise ValueError(f"No attention backend takes this call: {Choice('', passed_over).reasons}. {remedy}")
