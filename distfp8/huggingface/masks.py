"""Hugging Face's masks, padding and packing, read as windows and document lengths, so that no matrix is built."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from distfp8.context_parallel.groups import Group
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.export import refuse_export

_NOT_A_TENSOR = (
    "This model computes with its attention mask itself, so it cannot take distfp8's attention. Load it with another "
    "attn_implementation: distfp8.convert still runs its linears in FP8."
)


class Shard(NamedTuple):
    """How the tokens are split. It travels as keywords, and also with the mask, since some models drop keywords."""

    layout: SequenceLayout | None
    cp_group: Group
    cp_comm_type: str

    def mask_for(self, inputs: Tensor) -> Tensor:
        mask = torch.ones_like(inputs, dtype=torch.bool)
        vars(mask)["_distfp8_shard"] = self
        return mask


class Documents(NamedTuple):
    """Those of a batch whose rows are laid end to end."""

    rows: Tensor | None  # of the tokens that are not padding; None if all
    lengths: list[int]

    @staticmethod
    def of(
        shape: tuple[int, int], real: Tensor | None, positions: Tensor | None, offsets: Tensor | None
    ) -> "Documents":
        """One begins with each row, at each of `offsets`, and wherever `positions` fail to rise. On the host."""
        refuse_export("a decoder that finds its documents on the host", "Load its state dict into a `convert`ed model")
        rows = torch.arange(shape[0] * shape[1], device="cpu")
        rows = rows if real is None else rows[real.cpu().flatten().bool()]
        begins = (rows // shape[1]).diff() > 0
        if positions is not None:
            begins |= positions.cpu().expand(shape).flatten()[rows].diff() <= 0
        if offsets is not None:
            begins |= torch.bucketize(rows, offsets.cpu().long(), right=True).diff() > 0
        bounds = [0, *(begins.nonzero().flatten() + 1).tolist(), len(rows)]
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
        return Documents(None if len(rows) == shape[0] * shape[1] else rows, lengths)


class Packing(NamedTuple):
    rows: Tensor | None
    cu_seqlens: Tensor
    longest: int


@dataclass
class Visible:
    """Which keys a query sees. A model makes one for each forward, and hands it to its layers as their mask."""

    causal: bool
    window: int | None = None  # keys, the query's own included
    real: Tensor | None = None  # [batch, keys], False at padding
    documents: Tensor | None = None  # [batch, keys], each token's document
    shard: Shard | None = None
    ndim = 4  # `generate` may give a finished mask back to the model, which leaves those of four dimensions alone

    def __post_init__(self) -> None:
        self._read = False
        self._packing: Packing | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} It asked for the mask's {name!r}.")

    def __radd__(self, other: object) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __getitem__ = __radd__

    def packing(self, q: Tensor, positions: Tensor | None, offsets: Tensor | None) -> Packing | None:
        """None if each row is one document. Only the first layer to ask waits for the GPU."""
        if not self._read:
            self._packing, self._read = self._find_packing(q, positions, offsets), True
        return self._packing

    @torch.compiler.disable
    def _find_packing(self, q: Tensor, positions: Tensor | None, offsets: Tensor | None) -> Packing | None:
        batch, tokens = q.shape[:2]
        if positions is None or positions.dim() != 2:  # the model keeps them from attention, or has several axes
            positions = None if self.documents is None else torch.arange(tokens, device="cpu") - self.documents.cpu()
        rows, lengths = Documents.of((batch, tokens), self.real, positions, offsets)
        if rows is None and len(lengths) == batch:
            return None
        cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=q.device)
        return Packing(None if rows is None else rows.to(q.device), cu_seqlens, max(lengths))


def _conditions(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The conditions that transformers joined into a mask function: who made each, and from what."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        yield "unknown", {}
        return
    maker, given = function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)
    if maker == "and_masks" and "mask_functions" in given:
        for part in given["mask_functions"]:
            yield from _conditions(part)
    elif maker == "remap_positions_for_packed_sequence" and "mask_function" in given:
        yield from _conditions(given["mask_function"])  # inside a document, it keeps the distance between two tokens
    else:
        yield maker, given


def _described(function: Callable[..., Any]) -> Visible | None:
    visible = Visible(causal=False)
    for maker, given in _conditions(function):
        if maker == "causal_mask_function":
            visible.causal = True
        elif maker == "sliding_window_overlay" and "sliding_window" in given and visible.window is None:
            visible.window = given["sliding_window"]
        elif maker == "packed_sequence_mask_function" and "packed_sequence_mask" in given:
            visible.documents = given["packed_sequence_mask"]
        elif maker != "bidirectional_mask_function":
            return None
    return visible if visible.causal or (visible.window is None and visible.documents is None) else None


@torch.compiler.disable
def make_mask(
    *, q_length: int, kv_length: int, mask_function: Callable[..., Any], attention_mask: Any = None, **rest: Any
) -> Visible | Tensor:
    """The mask function that transformers calls. What `Visible` cannot describe becomes a matrix, as for SDPA."""
    if isinstance(attention_mask, Visible):
        return attention_mask
    visible, first_query, first_key = _described(mask_function), rest.get("q_offset", 0), rest.get("kv_offset", 0)
    end = first_key + kv_length
    # A static cache has room for keys after the last query.
    if visible is not None and (not visible.causal or first_query + q_length == end):
        if attention_mask is None:
            return visible
        if attention_mask.shape[-1] >= end:
            visible.real = attention_mask[:, first_key:end]
            visible.shard = getattr(attention_mask, "_distfp8_shard", None)
            return visible
    from transformers.masking_utils import sdpa_mask

    rest |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    matrix: Any = sdpa_mask(
        q_length=q_length, kv_length=kv_length, mask_function=mask_function, attention_mask=attention_mask, **rest
    )
    return matrix
