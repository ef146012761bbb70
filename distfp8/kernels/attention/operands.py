"""What the 16-bit backends demand of their operands, and the libraries of the random generator."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from distfp8.kernels.attention.task import Softmax

_VECTOR = 8  # 16-bit elements in the 16 bytes that the kernels load at once


def common_width(q: Tensor, v: Tensor) -> int:
    return -(-max(q.shape[-1], v.shape[-1]) // _VECTOR) * _VECTOR


def aligned(tensor: Tensor, width: int) -> Tensor:
    """The tensor itself if it has `width` dense channels in aligned rows, and otherwise a copy padded with zeros."""
    *outer, inner = tensor.stride()
    channels = tensor.shape[-1]
    if channels == width and inner == 1 and tensor.data_ptr() % 16 == 0 and all(s and s % _VECTOR == 0 for s in outer):
        return tensor
    copy = (tensor.new_empty if channels == width else tensor.new_zeros)(*tensor.shape[:-1], width)
    copy[..., :channels] = tensor
    return copy


def cropped(tensor: Tensor, like: Tensor) -> Tensor:
    """Without the channels that `aligned` added."""
    return tensor if tensor.shape[-1] == like.shape[-1] else tensor[..., : like.shape[-1]]


def end_to_end(tensor: Tensor, tokens: int = 1) -> Tensor:
    """As a batch of one, joined along dimension `tokens`."""
    return tensor if len(tensor) == 1 else tensor.movedim(0, tokens - 1).flatten(tokens - 1, tokens)[None]


def as_batch(tensor: Tensor, batch: int, tokens: int = 1) -> Tensor:
    """Undoes `end_to_end`."""
    return tensor if len(tensor) == batch else tensor[0].unflatten(tokens - 1, (batch, -1)).movedim(tokens - 1, 0)


@contextlib.contextmanager
def seeded(softmax: Softmax, device: torch.device) -> Iterator[None]:
    """The libraries draw from the default generator. Inside, its Philox state is (seed, offset 0)."""
    if not softmax.dropout:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(softmax.seed)
    try:
        yield
    finally:
        generator.set_state(state)


def philox_state(softmax: Softmax, device: torch.device) -> Tensor:
    """What a forward under `seeded` started from, as int64 [seed, offset]. It is not read without dropout."""
    if not softmax.dropout:
        return torch.empty(2, dtype=torch.int64, device=device)
    state = torch.zeros(2, dtype=torch.int64, device=device)
    state[:1].fill_(softmax.seed)  # a copy from the host would wait for the stream
    return state
