"""DotProductAttention: Transformer Engine's formats, masks and lengths, turned into one call of the attention block."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8 import settings
from distfp8.blocks.attention import attention
from distfp8.blocks.attention_call import AttentionCall, AttentionConfig, PendingTurn
from distfp8.blocks.attention_runner import attention_backend
from distfp8.context_parallel.groups import Group
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.layers.arguments import check_choice, check_probability, check_sizes, divide, refuse_unimplemented
from distfp8.layers.attention_masks import FORMATS, AttentionMask, Lengths, Mask, arbitrary_mask, packings
from distfp8.layers.attention_precision import precision_of
from distfp8.layers.attention_split import split_of
from distfp8.layers.base import Layer
from distfp8.ops.attention import Choice
from distfp8.ops.attention.padding import Packing
from distfp8.scaling.agreement import attentions, handle_for
from distfp8.scaling.autocast import active_mode, constant
from distfp8.scaling.specs import Attention

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Transformer Engine's other arguments of `forward`, each with the only value that is accepted.
_UNIMPLEMENTED = {
    "core_attention_bias_type": "no_bias",
    "fp8_output": False,
    "qkv_interleave_dim": -3,
    **dict.fromkeys(("core_attention_bias", "alibi_slopes", "inference_params", "qkv_layer", "kv_layer")),
    **dict.fromkeys(("score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors")),
}
_indices = itertools.count()


class _Prepared(NamedTuple):
    call: AttentionCall
    packing: Packing | None  # of the queries
    by_entry: bool = False  # sbhd tensors were packed one batch entry after another

    def restored(self, out: Tensor, shape: Sequence[int]) -> Tensor:
        """With the heads merged, in the `shape` of the caller's tokens."""
        out = out.flatten(-2)
        if self.by_entry:
            return out.view(shape[1], shape[0], out.shape[-1]).transpose(0, 1).contiguous()
        return (out if self.packing is None else self.packing.unpack(out.squeeze(0))).view(*shape, out.shape[-1])


class DotProductAttention(Layer):
    """softmax(q kᵀ * softmax_scale) v, with the heads merged in the result.

    Head counts are those of the whole model, and the tensors hold this tensor-parallel rank's share. Under context
    parallelism they hold this rank's part of a `layout`, or else chunks r and 2C - 1 - r of each sequence cut in 2C.
    Dropout needs no `get_rng_state_tracker`.
    """

    _mode = active_mode

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        *,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: object = None,
        tp_group: dist.ProcessGroup | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Group = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str | None = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        softcap: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        refuse_unimplemented(
            softmax_type=(softmax_type, "vanilla"),
            return_max_logit=(return_max_logit, False),
            softcap=(softcap or 0.0, 0.0),
        )
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        self._heads, self._groups = _local_heads(num_attention_heads, groups, self.tp_size)
        self._key_channels, self._value_channels = _channels(kv_channels)
        check_probability("attention_dropout", attention_dropout)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        Mask.of(attn_mask_type, window_size, bottom_right_diagonal)
        settings.APPLY_QK_LAYER_SCALING()  # only to refuse a bad value: logits in FP32 need no such guard
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout, self.qkv_format, self.attention_type = attention_dropout, qkv_format, attention_type
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal, self.layer_number, self.name = bottom_right_diagonal, layer_number, name
        self.softmax_scale = 1 / math.sqrt(self._key_channels) if softmax_scale is None else float(softmax_scale)
        self._index = next(_indices)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_index": next(_indices)})

    def _groups_changed(self) -> None:
        self._handle = handle_for(self._index) if self._cp.workspaces else None
        for workspace in self._cp.workspaces:
            attentions(workspace).enrol(self._index, f"{self._heads} heads of {self._key_channels}")

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: AttentionMask = None,
        *,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        layout: SequenceLayout | None = None,
        checkpoint_core_attention: bool = False,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        _turn: PendingTurn | None = None,
        **unimplemented: Any,
    ) -> Tensor:
        """Returns [s, b, heads * channels], [b, s, ...] or [t, ...], with zeros where a query sees no key.

        `bf16_backward` keeps FP8 attention's backward in the inputs' dtype. `checkpoint_core_attention`,
        `fast_zero_fill`, `pad_between_seqs` and `num_splits` change nothing: scores are always recomputed, padding
        is always zeroed, and the padded offsets say whether there is any.
        """
        _refuse(unimplemented)
        prepared = self._prepare(
            query_layer,
            key_layer,
            value_layer,
            attention_mask,
            qkv_format=qkv_format,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            layout=layout,
        )
        call = prepared.call if _turn is None else _turn.added_to(prepared.call)
        precision = self._precision(call.q, call.hidden is not None, bf16_backward)
        return prepared.restored(attention(call, precision), query_layer.shape[:-2])

    def backend(self, *args: Any, **kwargs: Any) -> Choice:
        """Which backend `forward` would take outside FP8 for these arguments, and why. Computes no attention."""
        return attention_backend(self._prepare(*args, **kwargs).call)

    def _quantizes_in_order(self, q: Tensor, keywords: dict[str, Any]) -> bool:
        """Whether `forward` would hand the tokens to FP8's quantizers as they lie, and so can take a `_turn`."""
        mask = keywords.get("attn_mask_type") or self.attn_mask_type
        if self.qkv_format == "thd":
            moves = keywords.get("cu_seqlens_q_padded") is not None or keywords.get("cu_seqlens_kv_padded") is not None
        else:
            moves = "padding" in mask
        wide_backward = keywords.get("bf16_backward", False)
        return not moves and self._precision(q, mask == "arbitrary", wide_backward) != Attention.WIDE

    def _precision(self, q: Tensor, arbitrary: bool, wide_backward: bool) -> int:
        precision = self._mode().precision
        if precision is None or precision.attention == Attention.WIDE:
            return Attention.WIDE
        wanted = Attention.FP8_FORWARD if wide_backward else precision.attention
        channels, scale = (self._key_channels, self._value_channels), constant(self.softmax_scale)
        drops = self.training and bool(constant(float(self.attention_dropout)))
        return precision_of(wanted, q.device, q.dtype, channels, arbitrary, scale, drops)

    def _prepare(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: AttentionMask = None,
        *,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        layout: SequenceLayout | None = None,
    ) -> _Prepared:
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        mask = Mask.of(
            self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            self.window_size if window_size is None else window_size,
            self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal,
        )
        q, k, v = _autocast(query_layer), _autocast(key_layer), _autocast(value_layer)
        self._check_tensors(q, k, v, qkv_format)
        given_q = Lengths("q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        given_kv = Lengths("kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
        softmax = (self.softmax_scale, float(self.attention_dropout) if self.training else 0.0)
        if layout is not None or self._cp.size > 1:
            if layout is not None and mask.padding and attention_mask is not None:
                raise ValueError("layout cannot be used with a padding mask. Give it the documents' real lengths.")
            split = split_of(q, k, qkv_format, mask, given_q, given_kv, layout, self._cp)
            if packed := qkv_format == "thd" or (layout is None and mask.padding):
                q, k, v = ((t.transpose(0, 1) if qkv_format == "sbhd" else t).flatten(0, -3)[None] for t in (q, k, v))
            config = split.applied(self._config(mask, qkv_format == "sbhd" and not packed), self._cp)
            call = AttentionCall(q, k, v, config, *softmax, None, *split.offsets, self._handle)
            return _Prepared(call, None, by_entry=packed and qkv_format == "sbhd")
        if qkv_format != "thd" and not mask.padding:
            hidden = arbitrary_mask(attention_mask, q, k, qkv_format) if mask.name == "arbitrary" else None
            return _Prepared(AttentionCall(q, k, v, self._config(mask, qkv_format == "sbhd"), *softmax, hidden), None)

        queries, keys, longest_query, longest_key = packings(q, k, qkv_format, mask, attention_mask, given_q, given_kv)
        same = keys.cu_seqlens is queries.cu_seqlens
        paired = same or (self.attention_type == "self" and q.shape[:-2] == k.shape[:-2])
        config = self._config(mask, paired=paired, longest_query=longest_query, longest_key=longest_key)
        q, k, v = (side.pack(tensor.flatten(0, -3))[None] for side, tensor in ((queries, q), (keys, k), (keys, v)))
        bounds = (queries.cu_seqlens, None if same else keys.cu_seqlens)
        return _Prepared(AttentionCall(q, k, v, config, *softmax, None, *bounds), queries)

    def _config(
        self,
        mask: Mask,
        sequence_first: bool = False,
        paired: bool = False,
        longest_query: int = 0,
        longest_key: int = 0,
    ) -> AttentionConfig:
        self._require_tp_group()
        return AttentionConfig(
            sequence_first=1 if sequence_first else 0,
            left=mask.left,
            right=mask.right,
            bottom_right=1 if mask.bottom_right else 0,
            paired=1 if paired else 0,
            longest_query=longest_query,
            longest_key=longest_key,
            dropout_stream=self._own_stream(),
        )

    def _check_tensors(self, q: Tensor, k: Tensor, v: Tensor, qkv_format: str) -> None:
        check_choice("qkv_format", qkv_format, FORMATS)
        for name, tensor, heads, channels in (
            ("query_layer", q, self._heads, self._key_channels),
            ("key_layer", k, self._groups, self._key_channels),
            ("value_layer", v, self._groups, self._value_channels),
        ):
            if tensor.dim() != len(qkv_format) or tensor.shape[-2:] != (heads, channels):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but this layer expects "
                    f"[{', '.join(qkv_format[:-2])}, {heads}, {channels}] with qkv_format={qkv_format!r}."
                )
            if tensor.dtype != q.dtype or tensor.device != q.device or tensor.dtype not in _DTYPES:
                raise ValueError(
                    f"{name} is {tensor.dtype} on {tensor.device}. Give query_layer ({q.dtype} on {q.device}), "
                    "key_layer and value_layer one device and one floating-point dtype of 16 bits or more."
                )
        batch = qkv_format.find("b")
        if k.shape[:-2] != v.shape[:-2] or (batch >= 0 and q.shape[batch] != k.shape[batch]):
            raise ValueError(
                f"query_layer {list(q.shape)}, key_layer {list(k.shape)} and value_layer {list(v.shape)} must have one "
                f"batch size, and as many keys as values, with qkv_format={qkv_format!r}."
            )


def _local_heads(heads: int, groups: int, tp_size: int) -> tuple[int, int]:
    check_sizes(num_attention_heads=heads, num_gqa_groups=groups)
    if heads % groups:
        raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}.")
    return divide("num_attention_heads", heads, tp_size), divide("num_gqa_groups", groups, tp_size)


def _channels(kv_channels: int | Sequence[int]) -> tuple[int, int]:
    sizes = list(kv_channels) if isinstance(kv_channels, Sequence) else [kv_channels] * 2
    if len(sizes) != 2:
        raise ValueError(f"kv_channels={kv_channels!r} must be one size, or the pair of K's and V's.")
    for size in sizes:
        check_sizes(kv_channels=size)
    return sizes[0], sizes[1]


def _refuse(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNIMPLEMENTED:
            raise TypeError(f"DotProductAttention.forward() got an unexpected keyword argument {name!r}")
        refuse_unimplemented(**{name: (value, _UNIMPLEMENTED[name])})


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype in _DTYPES[:3]:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
