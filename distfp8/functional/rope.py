"""The row of a table of angles that each token takes, and the split into Q, K and V that rotates by it.

The split is one pass in each direction, and saves only the angles. Attention does it as its own prologue, so `split`
serves where something else must see the heads first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distfp8._torch import assert_async
from distfp8.context_parallel import shards
from distfp8.context_parallel.layout import SequenceLayout, check_layout
from distfp8.derivatives import higher_order, transformed
from distfp8.functional import attention_arguments as arguments
from distfp8.functional.attention_arguments import Lengths
from distfp8.functional.inputs import described
from distfp8.kernels import rope as kernels
from distfp8.kernels.attention.operands import locate
from distfp8.kernels.library import operation
from distfp8.kernels.rope import Angles, Parts
from userbuffers import plan

Split = Callable[[Tensor, Parts, list[Angles]], Sequence[Tensor]]


def angles_for(
    t: Tensor,
    head_dim: int,
    freqs: Tensor,
    tensor_format: str,
    cu_seqlens: Tensor | None,
    cp_size: int,
    cp_rank: int,
    layout: SequenceLayout | None,
    starts: Tensor | None = None,
) -> Angles:
    """From the arguments of `apply_rotary_pos_emb`. Whole sequences that start at 0 need no work on the device."""
    _check_table(freqs, head_dim)
    table = freqs.to(t.device, torch.float64 if t.dtype == torch.float64 else torch.float32)
    (batch, tokens), rows = arguments.batch_and_tokens(t, tensor_format), table.shape[0]
    lengths = Lengths("q", cu_seqlens, None, None)
    if layout is not None:
        check_layout(layout, (cp_rank, cp_size) if cp_size > 1 else None)
        if cu_seqlens is not None:
            raise ValueError("layout already gives the lengths. Leave cu_seqlens out.")
        positions = _laid_out(t, tokens, rows, layout, starts)
        if rows == tokens and (is_dynamo_compiling() or id(freqs) not in shards.counting_tables):
            positions = _rows_of(table, positions)
    elif tensor_format == "thd" or lengths.in_one_row(batch):
        positions = _packed(
            tokens, arguments.check_offsets("cu_seqlens", cu_seqlens, t.device), cp_size, cp_rank, starts
        )
        starts = None
    else:
        if cu_seqlens is not None and cu_seqlens.numel() != batch + 1:  # each entry's length would move no position
            arguments.entry_lengths(lengths, batch, tokens, None)
        _check_dense(tokens, rows, cp_size)
        if cp_size == 1 and starts is None:
            return Angles(table, None)
        positions = arguments.whole_positions(torch.arange(tokens, device=t.device), tokens // 2, cp_size, cp_rank)
    if tensor_format == "thd":
        return Angles(table, positions)
    positions = positions[:, None]
    if starts is not None:
        positions = positions + _starts(starts, batch, t.device)
    return Angles(table, positions if tensor_format == "sbhd" else positions.t())


def _packed(tokens: int, offsets: Tensor, cp_size: int, cp_rank: int, starts: Tensor | None) -> Tensor:
    if cp_size > 1:
        assert_async((offsets % (2 * cp_size) == 0).all(), "Pad cu_seqlens to multiples of 2 * cp_size.")
        offsets = offsets // cp_size
    document, place = locate(offsets, tokens)
    lengths = offsets.diff()[document]
    positions = place if cp_size == 1 else arguments.whole_positions(place, lengths // 2, cp_size, cp_rank)
    if starts is not None:
        positions = positions + _starts(starts, offsets.shape[0] - 1, offsets.device)[document]
    return positions * (place < lengths)


def _check_dense(tokens: int, rows: int, cp_size: int) -> None:
    if tokens * cp_size > rows:
        raise ValueError(
            f"freqs has {rows} positions, but whole sequences have {tokens * cp_size} tokens "
            f"(cp_size={cp_size}). Make the table at least that long, or pass the tokens' layout."
        )
    if cp_size > 1 and tokens % 2:
        raise ValueError(f"t has {tokens} tokens, not two equal chunks. Pad sequences to a multiple of {2 * cp_size}.")


def _laid_out(t: Tensor, tokens: int, rows: int, layout: SequenceLayout, starts: Tensor | None) -> Tensor:
    if starts is not None:
        raise ValueError("start_positions cannot be used with a layout. Offset the table of angles instead.")
    if tokens != layout.positions.shape[0]:
        raise ValueError(
            f"t has shape {list(t.shape)}, but this rank's part of the layout has {layout.local_length} tokens."
        )
    if layout._longest > rows:
        message = (
            f"freqs has {rows} positions, but the longest document has {layout._longest} tokens. "
            "Pass the table of whole documents, and leave it to the layout to pick each token's row."
        )
        if is_dynamo_compiling() or rows != tokens:
            raise ValueError(message)
        layout._groups.refuse(message)  # a rank with one more token may have enough rows
    return layout.positions.to(t.device)


def _rows_of(table: Tensor, positions: Tensor) -> Tensor:
    """Each token's row, in a table with as many rows as there are tokens. The host does not wait for it.

    The angles of `whole[positions]` rise and fall with the positions. A whole table's only rise, and positions that
    only rise within it are the rows themselves.
    """
    steps = table.detach().flatten(1).abs().diff(dim=0).sign()
    gathered = ((steps == positions.diff().sign()[:, None]) | (steps == 0)).all()
    return torch.where(gathered, torch.arange(positions.shape[0], device=positions.device), positions)


def _starts(start_positions: Tensor, batch: int, device: torch.device) -> Tensor:
    if start_positions.shape != (batch,) or start_positions.is_floating_point():
        raise ValueError(
            f"start_positions is {start_positions.dtype} {list(start_positions.shape)}. "
            f"Pass one integer for each of the {batch} sequences."
        )
    return start_positions.to(device)


def _check_table(freqs: object, head_dim: int) -> None:
    shape = freqs.shape if isinstance(freqs, Tensor) else ()
    if len(shape) != 4 or shape[1:3] != (1, 1) or shape[3] % 2 or shape[3] > head_dim:
        raise ValueError(
            f"freqs, the table of rotary angles, {f'has shape {list(shape)}' if shape else f'is {described(freqs)}'}. "
            f"Pass [positions, 1, 1, width], with an even width of at most {head_dim}."
        )


def _split_pass(parts: Parts, tensors: tuple[Any, ...]) -> list[Tensor]:
    mixed, *angles = tensors
    return kernels.split_heads(mixed, parts, Angles.of(angles))


def _join_pass(parts: Parts, tensors: tuple[Any, ...]) -> list[Tensor]:
    count = len(parts.heads)
    return [kernels.join_heads(list(tensors[:count]), parts, Angles.of(tensors[count:]))]


@operation(lambda mixed, *rest: kernels.empty_parts(mixed, rest[-1]))
def split_heads(
    mixed: Tensor, angles: list[Tensor | None], groups: int, token_dim: int, interleaved: bool, heads: list[int]
) -> list[Tensor]:
    """The last four arguments are a `Parts`."""
    return list(plan.run(_split_pass, Parts(groups, token_dim, interleaved, tuple(heads)), (mixed, *angles)))


@operation(lambda first, *rest: kernels.empty_mixed(first, rest[-1]))
def join_heads(
    first: Tensor, rest: list[Tensor | None], groups: int, token_dim: int, interleaved: bool, heads: list[int]
) -> Tensor:
    """`rest` is the other parts, and then the angles."""
    return plan.run(_join_pass, Parts(groups, token_dim, interleaved, tuple(heads)), (first, *rest))[0]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, angles: list[Tensor | None], parts: list[Any], views: bool) -> Any:
        ctx.save_for_backward(*angles)
        ctx.parts, described = parts, Parts(*parts)
        return tuple(described.cut(mixed) if views and described.are_views() else split_heads(mixed, angles, *parts))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        if higher_order(*grads):
            joined = kernels.join_reference(list(grads), Parts(*ctx.parts), Angles.of(ctx.saved_tensors))
        else:
            joined = join_heads(grads[0], [*grads[1:], *ctx.saved_tensors], *ctx.parts)
        return joined, None, None, None


def flattened(angles: list[Angles]) -> list[Tensor | None]:
    """End to end, and fit to be saved: autograd refuses a table from inference mode, as a cached one may be."""
    saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    fit = [(table.clone() if saved and table.is_inference() else table, positions) for table, positions in angles]
    return [tensor for each in fit for tensor in each]


def are_learned(angles: list[Angles]) -> bool:
    return torch.is_grad_enabled() and any([each.table.requires_grad for each in angles])


def split(mixed: Tensor, parts: Parts, angles: list[Angles], dense: bool = False) -> Sequence[Tensor]:
    """Unless they must be `dense`, they are views if nothing rotates and none of them needs a copy."""
    if are_learned(angles) or transformed(mixed, *[each.table for each in angles]):
        return kernels.split_reference(mixed, parts, angles)  # which alone has angles' gradients, and a forward mode
    described = [parts.groups, parts.token_dim, parts.interleaved, list(parts.heads)]
    return _Split.apply(mixed, flattened(angles), described, not (dense or angles))


def split_for_norms(mixed: Tensor, parts: Parts, angles: list[Angles]) -> Sequence[Tensor]:
    """They would copy Q and K, and V would then keep all of `mixed` until the backward."""
    return split(mixed, parts, angles, True)


def separated(q: Tensor, k: Any, v: Any, parts: Parts, angles: list[Angles], split: Split = split) -> Sequence[Tensor]:
    """Q, K and V, with the first two rotated. Without `k` and `v`, the last dimension of `q` holds all their heads."""
    if k is None:
        return split(q.unflatten(-1, (sum(parts.heads), -1)), parts, angles)
    if not angles:
        return q, k, v
    return split(q, parts.alone(q), angles[:1])[0], split(k, parts.alone(k), angles[-1:])[0], v
