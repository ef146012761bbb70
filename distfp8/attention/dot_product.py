"""DotProductAttention: Transformer Engine's formats, masks and lengths, turned into one call of attention."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from distfp8 import debug, settings
from distfp8.attention import decisions, inputs, missing_layout
from distfp8.attention.inputs import AttentionMask, Keywords, MaskType
from distfp8.attention.packing import Prepared, prepare
from distfp8.attention.rope import Rotary, angles_of
from distfp8.attention.visible import Setting, read_visible
from distfp8.context_parallel.groups import Group
from distfp8.functional import attention_arguments as arguments
from distfp8.functional.attend import call_of, run_attention
from distfp8.functional.attention_arguments import Extent, Lengths, ScoreMod
from distfp8.functional.attention_call import AttentionCall
from distfp8.functional.attention_passes import attention_backend
from distfp8.functional.inputs import check_choice, check_probability
from distfp8.functional.reports import LastRun
from distfp8.functional.rope import separated
from distfp8.kernels.attention.backends import Choice
from distfp8.kernels.rope import Parts
from distfp8.module.arguments import default_device
from distfp8.module.sharded_layer import ShardedLayer
from distfp8.quantization.agreement import attentions, handle_for
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import active_mode, constant

_indices = itertools.count()

SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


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
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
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
        name: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        groups = num_attention_heads if num_gqa_groups is None else num_gqa_groups
        self._heads, self._groups = inputs.local_heads(num_attention_heads, groups, self.tp_size)
        self._head_dim_qk, self._head_dim_v = inputs.head_dims_of(kv_channels)
        self._sizes = self._heads, self._groups, self._head_dim_qk, self._head_dim_v
        check_probability("attention_dropout", attention_dropout)
        check_choice("qkv_format", qkv_format, arguments.FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        MaskType.of(attn_mask_type, window_size, bottom_right_diagonal)
        settings.APPLY_QK_LAYER_SCALING()  # only to refuse a bad value: logits in FP32 need no such guard
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, groups
        self.attention_dropout, self.qkv_format, self.attention_type = attention_dropout, qkv_format, attention_type
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal, self.layer_number, self.name = bottom_right_diagonal, layer_number, name
        self.softmax_scale = 1 / math.sqrt(self._head_dim_qk) if softmax_scale is None else float(softmax_scale)
        self.softmax_type, self.return_max_logit = softmax_type, return_max_logit
        self.softcap = arguments.check_softcap(softcap)
        self.softmax_offset: nn.Parameter | None = None
        if softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(torch.zeros(self._heads, device=default_device(device)))
            self.sharded_parameters.update(["softmax_offset"] if self.tp_size > 1 else [])
            self._tag_parameters()
        self._index, self._last_run = next(_indices), LastRun()
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

    def _draw(self) -> None:
        if self.softmax_offset is not None:
            nn.init.zeros_(self.softmax_offset)

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}
        return dict.fromkeys(self.sharded_parameters, tags)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_index": next(_indices), "_last_run": LastRun()})

    def _groups_changed(self) -> None:
        self._handle = handle_for(self._index)
        for workspace in self._cp.workspaces:
            attentions(workspace).enrol(self._index, f"{self._heads} heads of {self._head_dim_qk}")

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
        **keywords: Any,
    ) -> Any:
        """Returns [s, b, heads * head_dim], [b, s, ...] or [t, ...], with zeros where a query sees no key. With
        `return_max_logit`, returns that and each head's largest logit.

        These `keywords` say which keys a query sees: `qkv_format`, `attn_mask_type`, `window_size`,
        `bottom_right_diagonal`, `layout`, and for q and kv `cu_seqlens_*`, `cu_seqlens_*_padded` and `max_seqlen_*`.
        Lengths and `attention_mask` hide keys under every mask type. `core_attention_bias_type`, `core_attention_bias`,
        `alibi_slopes` and `softcap` change the logits.

        `bf16_backward` keeps FP8 attention's backward in the inputs' dtype. `checkpoint_core_attention`,
        `fast_zero_fill`, `pad_between_seqs` and `num_splits` change nothing: scores are always recomputed, padding
        is always zeroed, and the padded offsets say whether there is any.
        """
        q, k, v = query_layer, key_layer, value_layer
        if q is None or k is None or v is None or qkv_layer is not None or kv_layer is not None:
            q, k, v = inputs.unpacked([q, k, v], qkv_layer, kv_layer, qkv_interleave_dim)
        return self._attend(q, k, v, attention_mask, keywords)

    def backend(
        self, query_layer: Any, key_layer: Any, value_layer: Any, attention_mask: AttentionMask = None, **keywords: Any
    ) -> Choice:
        """Which backend `forward` would take outside FP8 for these arguments, and why. Computes no attention."""
        return attention_backend(self._describe(query_layer, key_layer, value_layer, attention_mask, keywords)[0])

    @debug.layer_call
    def _attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        mask: AttentionMask,
        keywords: dict[str, Any],
        rotary: Rotary = None,
        interleaved: bool = False,
        runs: int = 0,
        sinks: Tensor | None = None,
    ) -> Any:
        """`forward`, after a rotation by `rotary`. With `runs`, as in `Parts`, `q` is a projection to Q, K and V.

        `sinks` stands in for `softmax_offset`.
        """
        recipe, key, call = self._mode().precision, None, None
        options = Attention.HIGH_PRECISION if recipe is None else recipe.attention, interleaved, runs
        if mask is None and sinks is None and not is_compiling():
            key, call = decisions.recall(self, q, k, v, keywords, rotary, *options)
        layout = prepared = None
        if call is None:
            layout = missing_layout.fill(keywords, self.qkv_format, self, 1, q, q if k is None else k)
            if key is None:
                call, prepared = self._describe(q, k, v, mask, keywords, sinks, rotary, *options)
            else:
                call, prepared = decisions.decide(key, self, q, k, v, keywords, rotary, *options)
            if layout is None:
                missing_layout.check_attention(call, q, prepared.qkv_format, self._cp)
        self._last_run.note_attention(call)
        out, peaks = run_attention(call) if self.return_max_logit else (run_attention(call), None)
        if prepared is not None:
            tokens = q.shape[: len(prepared.qkv_format) - 2]
            out = missing_layout.pass_on(prepared.restored(out, tokens) if prepared.moves else out, layout)
        return out if peaks is None else (out, peaks.to(out.dtype))

    def _describe(
        self,
        q: Tensor,
        k: Any,
        v: Any,
        mask: AttentionMask,
        keywords: dict[str, Any],
        sinks: Tensor | None = None,
        rotary: Rotary = None,
        precision: int = Attention.HIGH_PRECISION,
        interleaved: bool = False,
        runs: int = 0,
    ) -> tuple[AttentionCall, Prepared]:
        given, q = inputs.read_keywords(keywords), arguments.autocast(q)
        qkv_format = self.qkv_format if given.qkv_format is None else given.qkv_format
        parts = Parts(
            runs or 1, arguments.token_dim(qkv_format), interleaved, (self._heads, self._groups, self._groups)
        )
        if not runs:
            k, v = arguments.autocast(k), arguments.autocast(v)
            arguments.check_tensors(("query_layer", "key_layer", "value_layer"), (q, k, v), qkv_format, self._sizes)
        elif q.shape[-1] != (width := sum(parts.heads) * self._head_dim_qk):
            raise ValueError(f"The projection to Q, K and V gave {q.shape[-1]} features, and not {width}.")
        self._require_tp_group()
        angles = angles_of(q, k, self._head_dim_qk, rotary, qkv_format, self._cp, keywords)
        kinds = self.attention_type == "cross", given.core_attention_bias_type == "alibi"
        setting = Setting(q, q if runs else k, self._heads, qkv_format, *kinds, given.layout, self._cp, self._handle)
        queries = Lengths("q", given.cu_seqlens_q, given.cu_seqlens_q_padded, given.max_seqlen_q)
        keys = Lengths("kv", given.cu_seqlens_kv, given.cu_seqlens_kv_padded, given.max_seqlen_kv)
        prepared = prepare(setting, read_visible(self._mask_type(given), mask, queries, keys, setting))
        score_mod = self._score_mod(given, setting, prepared, sinks)
        if prepared.moves:
            (q, k, v), angles, runs = separated(q, k, v, parts, angles), [], 0
        dropout = float(self.attention_dropout) if self.training else 0.0
        stream = self._own_stream() if dropout else 0
        config = dict(zip(("heads", "kv_heads", "head_dim_qk", "head_dim_v"), self._sizes)) | prepared.config
        config |= {"qkv_format": "thd" if prepared.moves else qkv_format, "runs": runs, "interleaved": interleaved}
        config |= {"scale": float(self.softmax_scale), "dropout": dropout, "dropout_stream": stream}
        precision = min(precision, Attention.FP8_FORWARD) if given.bf16_backward else precision
        qkv = prepared.moved(q, k, v) if prepared.moves else (q, k, v)
        return call_of(qkv, prepared.mask, score_mod, angles, precision, prepared.fixed, config), prepared

    def _mask_type(self, given: Keywords) -> MaskType:
        name, diagonal = given.attn_mask_type, given.bottom_right_diagonal
        if diagonal is None and (name is None or "causal" not in name):
            diagonal = self.bottom_right_diagonal
        window = self.window_size if given.window_size is None else given.window_size
        return MaskType.of(self.attn_mask_type if name is None else name, window, diagonal)

    def _score_mod(self, given: Keywords, setting: Setting, prepared: Prepared, sinks: Tensor | None) -> ScoreMod:
        q, rank = setting.q, 0 if self._tp is None else self._tp.rank
        bias, slopes = _bias_and_slopes(given, setting, prepared, rank, self.tp_size)
        if sinks is None and self.softmax_type != "vanilla":
            sinks = q.new_zeros(self._heads) if self.softmax_type == "off-by-one" else self.softmax_offset
        if sinks is not None and sinks.device != q.device:
            remedy = "Call reset_parameters()" if sinks.is_meta else "Move one of them"
            raise ValueError(f"softmax_offset is on {sinks.device}, but query_layer is on {q.device}. {remedy}.")
        softcap = arguments.check_softcap(constant(self.softcap if given.softcap is None else given.softcap))
        pre_scale = given.core_attention_bias_type == "pre_scale_bias"
        return ScoreMod(bias, softcap, sinks, slopes, pre_scale, self.return_max_logit)


def _bias_and_slopes(
    given: Keywords, setting: Setting, prepared: Prepared, tp_rank: int, tp_size: int
) -> tuple[Tensor | None, Tensor | None]:
    """It also tells `prepared` where the packed rows lie in the bias."""
    kind, bias, slopes = given.core_attention_bias_type, given.core_attention_bias, given.alibi_slopes
    device = setting.q.device
    check_choice("core_attention_bias_type", kind, _BIAS_TYPES)
    if (bias is not None) != kind.endswith("scale_bias"):
        raise ValueError(
            f"core_attention_bias_type={kind!r} does not fit the core_attention_bias that was "
            f"{'left out' if bias is None else 'given'}. 'pre_scale_bias' and 'post_scale_bias' take one."
        )
    if slopes is not None and kind != "alibi":
        raise ValueError(f"alibi_slopes needs core_attention_bias_type='alibi', not {kind!r}.")
    if kind == "no_bias":
        return None, None
    if kind == "alibi" and slopes is None:
        return None, _usual_slopes(setting.heads * tp_size, device).view(tp_size, 1, -1)[tp_rank]
    extent = _extent(setting, prepared)
    if kind == "alibi":
        return None, arguments.check_slopes(slopes, extent, device)
    if setting.split and (prepared.mask.cu_seqlens_q is not None or setting.groups.a2a_group is not None):
        raise NotImplementedError(
            "Where sequences are split, distfp8 implements core_attention_bias only for cp_comm_type='p2p' and "
            "'all_gather', without a layout, packing or padding. core_attention_bias_type='alibi' works everywhere."
        )
    sides = () if prepared.packings is None or setting.qkv_format == "thd" else prepared.packings
    for name, packing, tokens in zip(("query_indices", "key_indices"), sides, extent[2:]):
        # A padded batch's bias goes by where each token lay in its entry.
        order = torch.arange(tokens, device=device) if packing.order is None else packing.order
        prepared.fixed[name] = order // extent[0] if setting.qkv_format == "sbhd" else order % tokens
    return arguments.check_bias("core_attention_bias", bias, extent, setting.qkv_format, device), None


def _extent(setting: Setting, prepared: Prepared) -> Extent:
    (batch, heads, queries, keys), mask = setting.scores, prepared.mask
    if setting.qkv_format != "thd":
        return batch, heads, queries, keys * setting.groups.size
    assert mask.cu_seqlens_q is not None
    return mask.cu_seqlens_q.shape[0] - 1, heads, mask.max_seqlen_q or 0, mask.max_seqlen_kv or 0


def _usual_slopes(heads: int, device: torch.device) -> Tensor:
    """The geometric series of the ALiBi paper. Heads past a power of two fall between the first ones."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, dtype=torch.float64, device=device)
    return torch.exp2(torch.where(steps <= power, steps, steps - power - 0.5) * (-8 / power))
