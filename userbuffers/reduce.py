"""Sums over ranks, in FP32 and in rank order, and the FP8 wire. Each has a kernel and a reference."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from userbuffers import native, plan

_BLOCK = 256  # values under one scale on the FP8 wire
_FP8, _FP8_MAX = torch.float8_e4m3fn, 448.0


def _rows(tensor: Tensor) -> tuple[int, ...]:
    """As a matrix with a row for each index of dimension 0. Each is contiguous."""
    rows, length = len(tensor), tensor.numel() // len(tensor)
    return tensor.data_ptr(), native.TYPES[tensor.dtype], rows, length, tensor.stride(0) if rows > 1 else length


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def sum_slots_reference(slots: Tensor, own: tuple[int, Tensor] | None = None, *terms: Tensor | None) -> Tensor:
    parts = [own[1] if own is not None and own[0] == rank else part for rank, part in enumerate(slots)]
    total = torch.zeros_like(parts[0], dtype=sum_dtype(slots.dtype))
    for part in (*parts, *terms):
        if part is not None:
            total += part
    return total.to(slots.dtype)


def sum_slots(
    slots: Tensor,
    own: tuple[int, Tensor] | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum along dimension 0, plus `bias` along the last, plus `addend`. `own` is a rank and its slot's stand-in.

    Each slot is contiguous. `out` may be a multiple of 8 columns of a wider matrix, and `addend` is laid out as it is.
    """
    if not native.serves(slots):
        total = plan.produce(lambda: slots.new_empty(slots.shape[1:]), sum_slots_reference, slots, own, bias, addend)
        return total if out is None else out.copy_(total)
    out, bias = slots.new_empty(slots.shape[1:]) if out is None else out, None if bias is None else bias.contiguous()
    stand_in = (0, 0) if own is None else (own[1].data_ptr(), own[0])
    target = _rows(out.view(-1, out.shape[-1] if out.dim() else 1))
    terms = [0 if each is None else each.data_ptr() for each in (bias, addend)]
    native.kernels.sum_rows(_rows(slots), *stand_in, *terms, target, native.stream(slots.get_device()))
    return out


def message_bytes(length: int) -> int:
    blocks = -(-length // _BLOCK)
    return blocks * _BLOCK + -(-blocks // 4) * 16


def encode_reference(rows: Tensor) -> Tensor:
    values = pad(rows.flatten(1).float(), (0, -rows[0].numel() % _BLOCK))
    blocks = values.unflatten(1, (values.shape[1] // _BLOCK, _BLOCK))
    amax = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-100)
    limit = torch.full_like(amax, _FP8_MAX)
    data = (blocks * (limit / amax)).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8).view(torch.uint8).flatten(1)
    message = torch.cat([data, (amax / limit).view(torch.uint8).flatten(1)], dim=1)
    return pad(message, (0, message_bytes(rows[0].numel()) - message.shape[1]))


def encode(rows: Tensor) -> Tensor:
    """One message for each index of dimension 0: E4M3 values, then a scale for each 256 of them."""
    shape = len(rows), message_bytes(rows[0].numel())
    if not native.serves(rows):
        return plan.produce(lambda: rows.new_empty(shape, dtype=torch.uint8), encode_reference, rows)
    messages = rows.new_empty(shape, dtype=torch.uint8)
    native.kernels.encode_rows(_rows(rows), messages.data_ptr(), messages.shape[1], native.stream(rows.get_device()))
    return messages


def decode_reference(messages: Tensor, out: Tensor) -> Tensor:
    length = out[0].numel()
    blocks = -(-length // _BLOCK)
    data = messages[:, : blocks * _BLOCK].view(_FP8).float().view(len(messages), blocks, _BLOCK)
    values = data * messages[:, blocks * _BLOCK :].view(torch.float32)[:, :blocks, None]
    sources = values.flatten(1)[:, :length].unflatten(0, (len(out), -1)).transpose(0, 1)
    return out.copy_(sum_slots_reference(sources).reshape(out.shape))


def decode(messages: Tensor, out: Tensor) -> Tensor:
    """Fill each index of `out`'s dimension 0 with the sum of its share of the messages, which lie together."""
    if not native.serves(out):
        if out.numel():
            plan.call(decode_reference, messages, out)
        return out
    sources = len(messages) // len(out)
    native.kernels.decode_rows(
        messages.data_ptr(), messages.shape[1], sources, _rows(out), native.stream(out.get_device())
    )
    return out
