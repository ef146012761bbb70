"""DotProductAttention: Transformer Engine's formats, masks and lengths, turned into one call of the attention block."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import settings
from distfp8.attention import missing_layout
from distfp8.attention.inputs import (
    Prepared,
    autocast,
    channels_of,
    check_tensors,
    local_heads,
    refuse,
    unpacked,
)
from distfp8.attention.masks import FORMATS, AttentionMask, Lengths, Mask
from distfp8.attention.packing import prepare
from distfp8.attention.precision import precision_of
from distfp8.attention.score_mod import SOFTMAX_TYPES, Bias, Extent, check_softcap
from distfp8.attention.visible import Setting, marks_tokens, read_visible
from distfp8.context_parallel.groups import Group
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.functional.attend import attention
from distfp8.functional.attention_call import PendingTurn
from distfp8.functional.attention_runner import attention_backend
from distfp8.functional.attention_scoring import Scoring, scored_attention
from distfp8.functional.last_run import LastRun
from distfp8.kernels.attention import Choice
from distfp8.module.arguments import check_choice, check_probability, default_device
from distfp8.module.sharded_layer import ShardedLayer
from distfp8.quantization.agreement import attentions, handle_for
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import active_mode, constant

_indices = itertools.count()


class DotProductAttention(ShardedLayer):
    """softmax(q kᵀ * softmax_scale) v, with the heads merged in the result.

    Head counts are those of the whole model, and the tensors hold this tensor-parallel rank's share. Under context
    parallelism they hold this rank's part of a `layout`, or else chunks r and 2C - 1 - r of each sequence cut in 2C.
    Dropout needs no `get_rng_state_tracker`. `device` is that of the learnable softmax's `softmax_offset`.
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
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        self._heads, self._groups = local_heads(num_attention_heads, groups, self.tp_size)
        self._key_channels, self._value_channels = channels_of(kv_channels)
        check_probability("attention_dropout", attention_dropout)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        Mask.of(attn_mask_type, window_size, bottom_right_diagonal)
        settings.APPLY_QK_LAYER_SCALING()  # only to refuse a bad value: logits in FP32 need no such guard
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout, self.qkv_format, self.attention_type = attention_dropout, qkv_format, attention_type
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal, self.layer_number, self.name = bottom_right_diagonal, layer_number, name
        self.softmax_scale = 1 / math.sqrt(self._key_channels) if softmax_scale is None else float(softmax_scale)
        self.softmax_type, self.softcap, self.return_max_logit = softmax_type, check_softcap(softcap), return_max_logit
        self.softmax_offset: nn.Parameter | None = None
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.zeros(self._heads, device=default_device(device)))
            self.sharded_parameters.update(["softmax_offset"] if self.tp_size > 1 else [])
            self._tag_parameters()
        self._index, self._last_run = next(_indices), LastRun()
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """A `softmax_offset` on the meta device first gets memory, on the default device."""
        if not defer_init and self.softmax_offset is not None:
            self._leave_meta()
            nn.init.zeros_(self.softmax_offset)

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
        return dict.fromkeys(self.sharded_parameters, tags)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_index": next(_indices), "_last_run": LastRun()})

    def _groups_changed(self) -> None:
        self._handle = handle_for(self._index)
        for workspace in self._cp.workspaces:
            attentions(workspace).enrol(self._index, f"{self._heads} heads of {self._key_channels}")

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: AttentionMask = None,
        *,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        _turn: PendingTurn | None = None,
        _sinks: Tensor | None = None,  # in place of `softmax_offset`, for a model that holds its own
        **visible: Any,
    ) -> Any:
        """Returns [s, b, heads * channels], [b, s, ...] or [t, ...], with zeros where a query sees no key. With
        `return_max_logit`, returns that and each head's largest logit.

        `visible` says which keys a query sees: `qkv_format`, `attn_mask_type`, `window_size`, `bottom_right_diagonal`,
        `layout`, and for q and kv `cu_seqlens_*`, `cu_seqlens_*_padded` and `max_seqlen_*`. Lengths and
        `attention_mask` hide keys under every mask type.

        `bf16_backward` keeps FP8 attention's backward in the inputs' dtype. `checkpoint_core_attention`,
        `fast_zero_fill`, `pad_between_seqs` and `num_splits` change nothing: scores are always recomputed, padding
        is always zeroed, and the padded offsets say whether there is any.
        """
        q, k, v = query_layer, key_layer, value_layer
        if q is None or k is None or v is None or qkv_layer is not None or kv_layer is not None:
            q, k, v = unpacked([q, k, v], qkv_layer, kv_layer, qkv_interleave_dim)
        layout = missing_layout.fill(visible, self.qkv_format, self.attn_mask_type, 1, q, k)
        prepared = self._prepare(q, k, v, attention_mask, _alibi=core_attention_bias_type == "alibi", **visible)
        if layout is None:
            missing_layout.check_attention(prepared.call, q, prepared.qkv_format, self._cp)
        call = prepared.call if _turn is None else _turn.added_to(prepared.call)
        feature = self._unusual_softmax(core_attention_bias_type, softcap) if _sinks is None else "attention sinks"
        precision = self._precision(call.q, feature, call.hidden is not None and call.matters is None, bf16_backward)
        self._last_run.note_attention(call, precision)
        if not feature and core_attention_bias is None and alibi_slopes is None:
            return missing_layout.pass_on(prepared.restored(attention(call, precision), q.shape[:-2]), layout)
        bias = Bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        out, peaks = scored_attention(call, self._scoring(prepared, q, k, bias, softcap, _sinks))
        out = missing_layout.pass_on(prepared.restored(out, q.shape[:-2]), layout)
        return (out, peaks.to(out.dtype)) if self.return_max_logit else out

    def backend(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        *args: Any,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        softcap: float | None = None,
        **visible: Any,
    ) -> Choice:
        """Which backend `forward` would take outside FP8 for these arguments, and why. Computes no attention."""
        prepared = self._prepare(query_layer, key_layer, *args, _alibi=core_attention_bias_type == "alibi", **visible)
        bias = Bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        scoring = self._scoring(prepared, query_layer, key_layer, bias, softcap)
        return attention_backend(prepared.call, scoring.scores(prepared.call))

    def _unusual_softmax(self, bias_type: str, softcap: float | None) -> str:
        """The first argument that makes it so, or nothing."""
        if bias_type != "no_bias":
            return f"core_attention_bias_type={bias_type!r}"
        if self.softmax_type != "vanilla":
            return f"softmax_type={self.softmax_type!r}"
        if constant(self.softcap if softcap is None else softcap):
            return "softcap"
        return "return_max_logit" if self.return_max_logit else ""

    def _scoring(
        self, prepared: Prepared, q: Tensor, k: Tensor, bias: Bias, softcap: float | None, sinks: Tensor | None = None
    ) -> Scoring:
        bias.check()
        extent = Extent.of(prepared, q, k, self._cp.size)
        sinks = self.softmax_offset if sinks is None else sinks
        if sinks is not None and sinks.device != q.device:
            remedy = "Call reset_parameters()" if sinks.is_meta else "Move one of them"
            raise ValueError(f"softmax_offset is on {sinks.device}, but query_layer is on {q.device}. {remedy}.")
        sinks = q.new_zeros(self._heads) if self.softmax_type == "off-by-one" else sinks
        cap = check_softcap(constant(self.softcap if softcap is None else softcap))
        terms = bias.scoring(prepared, extent, 0 if self._tp is None else self._tp.rank, self.tp_size)
        return terms.completed(sinks, cap, bool(self.return_max_logit))

    def _quantizes_in_order(self, q: Tensor, keywords: dict[str, Any]) -> bool:
        """Whether `forward` would hand the tokens to FP8's quantizers as they lie, and so can take a `_turn`."""
        mask = keywords.get("attn_mask_type") or self.attn_mask_type
        if self.qkv_format == "thd":
            moves = keywords.get("cu_seqlens_q_padded") is not None or keywords.get("cu_seqlens_kv_padded") is not None
        else:
            counted = keywords.get("cu_seqlens_q") is not None or keywords.get("cu_seqlens_kv") is not None
            moves = "padding" in mask or counted or marks_tokens(keywords.get("attention_mask"))
        feature = self._unusual_softmax(keywords.get("core_attention_bias_type", "no_bias"), keywords.get("softcap"))
        wide_backward = keywords.get("bf16_backward", False)
        return not moves and self._precision(q, feature, mask == "arbitrary", wide_backward) != Attention.WIDE

    def _precision(self, q: Tensor, feature: str, arbitrary: bool, wide_backward: bool) -> int:
        precision = self._mode().precision
        if precision is None or precision.attention == Attention.WIDE:
            return Attention.WIDE
        wanted = Attention.FP8_FORWARD if wide_backward else precision.attention
        channels, scale = (self._key_channels, self._value_channels), constant(self.softmax_scale)
        drops = self.training and bool(constant(float(self.attention_dropout)))
        return precision_of(
            wanted, q.device, q.dtype, channels, "arbitrary masks" if arbitrary else feature, scale, drops
        )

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
        _alibi: bool = False,
        **unimplemented: Any,
    ) -> Prepared:
        refuse(unimplemented)
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        if bottom_right_diagonal is None and (attn_mask_type is None or "causal" not in attn_mask_type):
            bottom_right_diagonal = self.bottom_right_diagonal
        mask = Mask.of(
            self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            self.window_size if window_size is None else window_size,
            bottom_right_diagonal,
        )
        q, k, v = autocast(query_layer), autocast(key_layer), autocast(value_layer)
        check_tensors(q, k, v, qkv_format, (self._heads, self._groups, self._key_channels, self._value_channels))
        self._require_tp_group()
        queries = Lengths("q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        keys = Lengths("kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
        dropout = float(self.attention_dropout) if self.training else 0.0
        setting = Setting(q, k, qkv_format, self.attention_type == "cross", _alibi, layout, self._cp, self._handle)
        visible = read_visible(mask, attention_mask, queries, keys, setting)
        return prepare(setting, v, visible, self.softmax_scale, dropout, self._own_stream())
