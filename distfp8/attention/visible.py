"""Gives each mask and each length its part, whatever the mask type: as padding, or as a matrix of hidden keys.

A mask that hides no key which the mask type shows is left out, so that attention stays fast. Reading a mask on a GPU
makes the host wait, so a layer reads only its first few, and each of them once. If none of those hid anything, a later
mask that the batch shares is left out too, and the device asserts that this was right. Any other is applied unread.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from distfp8._torch import assert_async, version_of
from distfp8.attention.inputs import AttentionMask, MaskType
from distfp8.context_parallel.groups import Groups
from distfp8.export import traced_for_onnx
from distfp8.functional.attention_arguments import Lengths, batch_and_tokens, entry_lengths, fits, whole_positions
from distfp8.functional.inputs import described
from distfp8.kernels.library import operation
from userbuffers.workspace import Workspace

READS = 3
_CHANGED = (
    "distfp8: attention_mask hides keys that attn_mask_type shows, which this layer's first masks did not. "
    "Pass attn_mask_type='arbitrary', or give lengths in place of the mask."
)
_INVERTED = "attention_mask hides every key that attn_mask_type shows. True must mean hidden: invert it, or drop it."

_ALL_PADDING = "distfp8: attention_mask marks every token. True must mean padding: invert it, or drop it."
_PADDING = "[b, 1, 1, s] for padding"
_AMBIGUOUS = (
    "distfp8: cu_seqlens adds up to one entry's tokens, so it may be the entries' lengths, or documents in each entry. "
    "Pass a padding attn_mask_type for the first, or a SequenceLayout as layout for the second."
)


class _Reading(NamedTuple):
    view: tuple[object, ...]  # of the storage, with its version
    matters: bool


_readings = WeakIdKeyDictionary()  # by storage, and then by band
_met: dict[int, list[_Reading]] = defaultdict(list)  # by layer, its first masks'


def _any_shown(mask: Tensor, band: list[int]) -> Tensor:
    left, right, *offsets = band
    found = []
    for part, offset in zip(mask.tensor_split(len(offsets), -2), offsets):
        part = part if right < 0 else part.tril(offset + right)
        found.append((part if left < 0 else part.triu(offset - left)).any())
    return found[0] if len(found) == 1 else torch.stack(found).any()


def _on_host(mask: Tensor) -> bool:
    return mask.is_cpu


def _read(mask: Tensor, band: list[int], refuse: Callable[[str], None]) -> bool:
    matters = bool(_any_shown(mask, band))
    if matters and mask.shape[-2] > 1 and not _any_shown(~mask, band):
        refuse(_INVERTED)
    return matters


def _without_waiting(mask: Tensor, band: list[int], layer: int, usable: bool, refuse: Callable[[str], None]) -> bool:
    view = (mask.storage_offset(), mask.shape, mask.stride(), None if mask.is_inference() else version_of(mask))
    known, met = _readings.setdefault(mask.untyped_storage(), {}), _met[layer]
    capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
    reading = known.get(tuple(band))
    if reading is None or reading.view != view:
        reading = None
        if _on_host(mask) or (len(met) < READS and not capturing):
            reading = known[tuple(band)] = _Reading(view, _read(mask, band, refuse))
    if reading is not None and len(met) < READS and not any(each is reading for each in met):
        met.append(reading)
    if reading is not None and (reading.matters or not capturing):
        matters = reading.matters
    else:
        shared = all(size == 1 or stride == 0 for size, stride in zip(mask.shape[:-2], mask.stride()))
        matters = usable and not (shared and met and not any(each.matters for each in met))
    # Also if it was read: a broadcast or a graph's replay changes a tensor without a trace.
    if not matters and not _on_host(mask):
        assert_async(_any_shown(mask, band).logical_not(), _CHANGED)
    return matters


@operation(lambda *_: torch.empty((), dtype=torch.bool, device="cpu"))
def mask_matters(mask: Tensor, band: list[int], layer: Tensor | None, refusal: str, groups: list[int]) -> Tensor:
    """The answer, on the host. `band` is the window, then for each equal part of the rows, its first query's position
    less the first key's. `layer` is a handle, if attention runs on a GPU.

    A `refusal` says why the mask cannot be applied. It is raised on all ranks of the `groups` if the mask matters.
    """
    a2a_group, ring, *_ = *map(Workspace.from_handle, groups), None, None
    refuse = Groups(a2a_group, ring).refuse
    if layer is None:
        matters = _read(mask, band, refuse)
    else:
        matters = _without_waiting(mask, band, int(layer), not refusal, refuse)
    if matters and refusal:
        refuse(refusal)
    return torch.tensor(matters, device="cpu")


class Setting(NamedTuple):
    """Of a call."""

    q: Tensor  # these two may be one that holds all heads
    k: Tensor
    heads: int
    qkv_format: str
    cross: bool
    alibi: bool
    layout: object
    groups: Groups
    layer: Tensor  # a handle

    @property
    def split(self) -> bool:
        return self.layout is not None or self.groups.size > 1

    @property
    def same_tokens(self) -> bool:
        return not self.cross and self.q.shape[:-2] == self.k.shape[:-2]

    @property
    def scores(self) -> tuple[int, int, int, int]:
        """Their shape."""
        batch, queries = batch_and_tokens(self.q, self.qkv_format)
        return batch, self.heads, queries, batch_and_tokens(self.k, self.qkv_format)[1]


class Visible(NamedTuple):
    mask: MaskType
    padding: AttentionMask
    queries: Lengths
    keys: Lengths
    matrix: Tensor | None = None  # by the caller's tokens
    matters: Tensor | None = None  # as in `FixedTensors`


def _marks_tokens(attention_mask: AttentionMask) -> bool:
    """As a padding mask does, and not pairs of them."""
    if isinstance(attention_mask, Tensor):
        return all([size == 1 for size in attention_mask.shape[-3:-1]])
    return attention_mask is not None


def read_visible(mask: MaskType, given: AttentionMask, queries: Lengths, keys: Lengths, call: Setting) -> Visible:
    counted = queries.cu_seqlens is not None or keys.cu_seqlens is not None
    if given is None and not counted and queries.cu_seqlens_padded is None and keys.cu_seqlens_padded is None:
        return Visible(mask, None, queries, keys)
    if call.layout is not None and mask.padding and given is not None:
        raise ValueError("layout cannot be used with a padding mask. Give it the documents' real lengths.")
    if keys.cu_seqlens is not None and keys.cu_seqlens_padded is None and call.same_tokens:
        keys = Lengths("kv", keys.cu_seqlens, queries.cu_seqlens_padded, keys.max_seqlen)
    for side in (queries, keys):
        if side.cu_seqlens is None and side.cu_seqlens_padded is not None and call.layout is None:
            raise ValueError(f"cu_seqlens_{side.side}_padded needs the real lengths in cu_seqlens_{side.side}.")
    if mask.name == "arbitrary":
        if counted and call.qkv_format != "thd" and not call.split:
            raise ValueError("attn_mask_type='arbitrary' takes no cu_seqlens. Hide those keys in attention_mask.")
        return Visible(mask, given, queries, keys)
    if mask.padding and not counted and call.qkv_format != "thd":
        return Visible(mask, given, queries, keys)
    # Where no position counts, the queries need not be padded as the keys are, and all get their results.
    alike = call.same_tokens and _counts_positions(mask, call)
    if counted and not mask.padding and call.qkv_format != "thd" and call.layout is None:
        mask, (queries, keys) = mask.padded(), _completed(queries, keys, alike, call)
    if given is None:
        return Visible(mask, None, queries, keys)
    visible, parts = Visible(mask, None, queries, keys), _checked(given)
    if not _marks_tokens(given):
        return _with_matrix(visible, parts[0], call, isinstance(given, Tensor) and _is_ambiguous(given, call))
    if call.split or call.qkv_format == "thd" or _in_one_row(queries, call):
        return _with_marked_keys(visible, parts[-1], call)
    return _with_padding(visible, parts, alike, call)


def _checked(given: AttentionMask) -> list[Tensor]:
    parts = list(given) if isinstance(given, tuple | list) and len(given) == 2 else [given]
    for part in parts:
        if not isinstance(part, Tensor) or part.dtype != torch.bool or part.dim() > 4:
            raise ValueError(
                f"attention_mask is {described(part)}. Pass a bool tensor that is True where a key is hidden, or leave "
                "it out if attn_mask_type says it all."
            )
    return [part[(None,) * (4 - part.dim())] for part in parts if isinstance(part, Tensor)]


def _is_ambiguous(given: Tensor, call: Setting) -> bool:
    """Whether its first dimension, which broadcasts to the queries or the heads, could as well be the batch."""
    return given.dim() in (2, 3) and given.shape[0] == call.scores[0] > 1


def _counts_positions(mask: MaskType, call: Setting) -> bool:
    return call.alibi or mask.left >= 0 or mask.right >= 0


def _in_one_row(lengths: Lengths, call: Setting) -> bool:
    return lengths.in_one_row(call.scores[0])


def _completed(queries: Lengths, keys: Lengths, alike: bool, call: Setting) -> tuple[Lengths, Lengths]:
    """Under a mask type without padding, a side that has no lengths has the other's, or else all its tokens."""
    if keys.cu_seqlens is None and call.same_tokens:
        keys = queries.of_side("kv")
    if queries.cu_seqlens is None and (alike or (call.same_tokens and _in_one_row(keys, call))):
        queries = keys.of_side("q")
    if _in_one_row(queries, call) or _in_one_row(keys, call):
        return queries, keys
    (batch, _, *counts), sides = call.scores, []
    for side, local in zip((queries, keys), counts):
        tokens = local * call.groups.size
        if side.cu_seqlens is None:
            whole = torch.arange(batch + 1, dtype=torch.int32, device="cpu" if call.split else call.q.device) * tokens
            side = Lengths(side.side, whole, None, None)
        elif batch > 1 and tokens:
            assert_async(entry_lengths(side, batch, tokens, None).sum() != tokens, _AMBIGUOUS)
        sides.append(side)
    return sides[0], sides[1]


def _with_padding(visible: Visible, parts: list[Tensor], alike: bool, call: Setting) -> Visible:
    (mask, _, queries, keys, *_), (batch, _, tokens, _) = visible, call.scores
    if len(parts) == 1 and not mask.padding and not alike and _counts_positions(mask, call):
        return _with_matrix(visible, parts[0], call)  # packing the keys alone would move the diagonal
    if "padding" not in mask.name and parts[-1].numel():
        assert_async(parts[-1].all().logical_not(), _ALL_PADDING)
    if len(parts) == 2:
        return Visible(mask.padded(), (parts[0], parts[1]), queries, keys)
    if alike or (mask.padding and call.same_tokens):
        return Visible(mask.padded(), parts[0], queries, keys)
    return Visible(mask.padded(), (parts[0].new_zeros(batch, 1, 1, tokens), parts[0]), queries, keys)


def _with_marked_keys(visible: Visible, marked: Tensor, call: Setting) -> Visible:
    """Where lengths or a layout decide what is padding."""
    batch, _, _, tokens = call.scores
    if call.qkv_format == "thd" and not fits(marked, (1, 1, 1, tokens)):
        return visible  # it describes the batch before it was packed, as cu_seqlens does
    if call.split and marked.shape[3] in (tokens, tokens * call.groups.size) and marked.shape[0] in (1, batch):
        marked = _without_padding(marked, visible.queries if visible.keys.cu_seqlens is None else visible.keys, 3, call)
    return _with_matrix(visible, marked, call)


def _without_padding(matrix: Tensor, lengths: Lengths, dim: int, call: Setting) -> Tensor:
    """False along `dim` where the lengths of a batch's entries say that a token is padding."""
    batch, size, count = call.scores[0], call.groups.size, matrix.shape[dim]
    if lengths.cu_seqlens is None or call.qkv_format == "thd" or _in_one_row(lengths, call):
        return matrix
    positions = torch.arange(count, device=matrix.device)
    if size > 1 and count == call.scores[dim]:
        positions = whole_positions(positions, count // 2, size, call.groups.rank)
    counts = entry_lengths(lengths, batch, call.scores[dim] * size, None).to(matrix.device, non_blocking=matrix.is_cuda)
    real = positions < counts[:, None]
    return matrix & (real[:, None, None] if dim == 3 else real[:, None, :, None])


def _with_matrix(visible: Visible, matrix: Tensor, call: Setting, ambiguous: bool = False) -> Visible:
    (mask, padding, queries, keys, *_), refusal, shape = visible, "", list(matrix.shape)
    packed = call.qkv_format == "thd" or _in_one_row(queries, call)
    if call.split:
        refusal = "a layout or context parallelism takes no such mask. Give the lengths in a layout or in cu_seqlens_q"
    elif not fits(matrix, call.scores):
        refusal = f"it has shape {shape}. Pass one that broadcasts to {list(call.scores)}, or {_PADDING}"
    elif ambiguous:
        refusal = f"its first dimension may or may not be the batch. Pass [b or 1, heads or 1, s, s], or {_PADDING}"
    elif mask.padding and not packed:
        refusal = "cu_seqlens is given too. Hide the padding in the mask, and leave cu_seqlens out"
        if matrix.shape[0] > 1 or call.scores[0] == 1:  # which may repeat what the lengths say
            matrix = _without_padding(matrix, queries, 2, call)
            matrix = _without_padding(matrix, queries if keys.cu_seqlens is None else keys, 3, call)
    if traced_for_onnx():  # which cannot read the mask, to find that it hides nothing more
        if refusal:
            raise ValueError(f"An export to ONNX must apply attention_mask, but {refusal}.")
        return Visible(mask, padding, queries, keys, matrix)
    band = _band(mask, shape[2], shape[3], call, packed and not refusal and not call.same_tokens)
    message = refusal and f"attention_mask hides keys that attn_mask_type shows, but {refusal}."
    groups = [each.handle for each in call.groups.workspaces]
    matters = mask_matters(matrix, band, call.layer if call.q.is_cuda else None, message, groups)
    return Visible(mask, padding, queries, keys, None if refusal else matrix, matters)


def _band(mask: MaskType, rows: int, columns: int, call: Setting, unknown: bool) -> list[int]:
    """What the mask type hides of a matrix, as `mask_matters` takes it."""
    if unknown or rows == 1 or columns == 1:
        return [-1, -1, 0]
    rank, size = call.groups.rank, call.groups.size
    if size > 1 and rows * size == columns and rows % 2 == 0 and call.layout is None:  # this rank's queries, all keys
        return [mask.left, mask.right, rank * (rows // 2), (2 * size - 1 - rank) * (rows // 2)]
    return [mask.left, mask.right, columns - rows if mask.bottom_right else 0]
