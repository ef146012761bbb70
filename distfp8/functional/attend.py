"""Attention as a function: from its arguments to a call, and the one autograd node that runs a call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_dynamo_compiling

from distfp8 import _torch, settings
from distfp8.context_parallel.groups import MODES, Groups
from distfp8.context_parallel.layout import SequenceLayout, check_layout
from distfp8.context_parallel.placement import ORDERS
from distfp8.derivatives import first_order_only, refuse_transforms
from distfp8.export import traced_for_onnx
from distfp8.functional import attention_arguments as arguments
from distfp8.functional import reports
from distfp8.functional.attention_arguments import Extent, Lengths, Mask, ScoreMod
from distfp8.functional.attention_call import WHOLE, AttentionCall, AttentionConfig, FixedTensors, split_fields
from distfp8.functional.attention_passes import attention_backward, attention_forward, saved_for_backward
from distfp8.functional.inputs import check_choice, check_probability, described, distinct
from distfp8.functional.onnx_attention import attention_for_onnx
from distfp8.functional.rope import angles_for, are_learned, flattened, separated
from distfp8.kernels.attention.backends import fp8_objection
from distfp8.kernels.rope import Angles
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import active_mode, constant

# What it takes for FP8 to repay its casts on the GPU, and its launches on the host.
_KEYS_FOR_CASTS, _SCORES_FOR_LAUNCHES = 1536, 400_000_000
_MOST_SPLIT_DOCUMENTS = 128  # the ranks pool the ranges of each


@assume_constant_result
def _fp8_precision(wanted: int, device: torch.device, dtype: torch.dtype, feature: str, *numbers: Any) -> int:
    """What is `wanted`, as far as a backend takes the call. `feature` names anything in it that FP8 lacks."""
    head_dim_qk, head_dim_v, scale, dropout = numbers
    q, v = (torch.empty(0, 0, 1, head_dim, device=device, dtype=dtype) for head_dim in (head_dim_qk, head_dim_v))
    if objection := f"does not cover {feature}" if feature else fp8_objection(q, v, scale):
        settings.notice(f"FP8 attention {objection}, so such calls keep their inputs' precision.")
        return Attention.HIGH_PRECISION
    if wanted == Attention.FP8_FORWARD and dropout:
        settings.notice("No other backend can repeat FP8 attention's dropout, so its backward then stays in FP8.")
        return Attention.FP8
    return wanted


@assume_constant_result
def _unless_forced(wanted: int, reason: str) -> int:
    if settings.FORCE_FP8_ATTN() or settings.FUSED_ATTN_BACKEND() == "2":
        return wanted
    settings.notice(
        f"Attention {reason} is faster in 16 bits, and stays there without {settings.FORCE_FP8_ATTN.name}=1."
    )
    return Attention.HIGH_PRECISION


def _why_fp8_is_slower(q: Tensor, k: Tensor | None, mask: Mask, config: dict[str, Any]) -> str:
    """On a GPU, by lengths that the host knows. Empty if it is faster, as when it halves what split sequences send."""
    if q.dtype == torch.float32:
        return ""  # which has no fast backend of its own
    if config["dropout"] or config["head_dim_qk"] <= 64:
        return "with dropout" if config["dropout"] else "with heads of at most 64 channels"  # the softmax sets the pace
    if config.get("order", WHOLE) != WHOLE:  # by what all the ranks know alike
        many = mask.cu_seqlens_q is not None and mask.cu_seqlens_q.shape[0] - 1 > _MOST_SPLIT_DOCUMENTS
        return f"on over {_MOST_SPLIT_DOCUMENTS} split documents" if many else ""
    batch, queries = arguments.batch_and_tokens(q, config["qkv_format"])
    keys = queries if k is None else arguments.batch_and_tokens(k, config["qkv_format"])[1]
    if mask.cu_seqlens_q is not None:
        # Long documents hold more than their share of the queries.
        keys = max(keys // max(1, mask.cu_seqlens_q.shape[0] - 1), (mask.max_seqlen_kv or 0) // 2)
    reaches = mask.window[0], 0 if mask.causal else mask.window[1]
    seen = sum([keys // 2 if reach < 0 else min(reach, keys // 2) for reach in reaches])
    if seen < _KEYS_FOR_CASTS:
        return f"whose queries see under {_KEYS_FOR_CASTS} keys"
    return "of this size" if batch * queries * config["heads"] * seen < _SCORES_FOR_LAUNCHES else ""


@assume_constant_result
def _quantizes_output() -> bool:
    return not settings.DPA_OUTPUT_IN_F16()


@assume_constant_result
def _traced_digest(*fields: Any) -> str:
    return AttentionConfig(*fields).digest


def call_of(
    qkv: Any, mask: Mask, score_mod: ScoreMod, angles: list[Angles], precision: int, fixed: Any, config: dict[str, Any]
) -> AttentionCall:
    """From checked arguments and the `precision` that is wanted. The last two have the fields that those leave open."""
    (q, k, v), (bias, sinks), features = qkv, (score_mod.bias, score_mod.sinks), arguments.summary(score_mod)
    if are_learned(angles):  # the prologue has no gradient for them
        q, k, v = separated(q, k, v, AttentionConfig(**config).parts, angles)
        angles, config = [], config | {"runs": 0}
    if precision != Attention.HIGH_PRECISION and traced_for_onnx():
        precision = Attention.HIGH_PRECISION
    if precision != Attention.HIGH_PRECISION and q.is_cuda and (reason := _why_fp8_is_slower(q, k, mask, config)):
        precision = _unless_forced(precision, reason)
    if precision != Attention.HIGH_PRECISION:
        lacking = arguments.summary(score_mod._replace(sinks=None))
        feature = "arbitrary masks" if mask.matrix is not None and fixed.get("matters") is None else lacking
        numbers = [constant(config[name]) for name in ("head_dim_qk", "head_dim_v", "scale", "dropout")]
        precision = _fp8_precision(precision, q.device, q.dtype, feature, *numbers)
    tabled = score_mod.alibi_slopes is not None and config.get("order", WHOLE) != WHOLE  # its places come from the host
    frozen = AttentionConfig(
        left=mask.window[0],
        right=0 if mask.causal else mask.window[1],
        bottom_right=bool(mask.bottom_right),
        precision=precision,
        quantizes_output=precision != Attention.HIGH_PRECISION and _quantizes_output(),
        score_mod=features,
        softcap=score_mod.softcap,
        pre_scale=bool(score_mod.pre_scale),
        return_max_logit=bool(score_mod.return_max_logit),
        learns_bias=bias is not None and bias.requires_grad,
        learns_sinks=sinks is not None and sinks.requires_grad,
        planned=bias is None and mask.matrix is None and not (score_mod.return_max_logit or tabled),
        **config,
    )
    fixed = fixed | {"mask": mask.matrix, "slopes": score_mod.alibi_slopes}
    longest = q.new_empty(0, mask.max_seqlen_q, mask.max_seqlen_kv) if mask.max_seqlen_q or mask.max_seqlen_kv else None
    tensors = FixedTensors(mask.cu_seqlens_q, mask.cu_seqlens_kv, longest, *flattened(angles), **fixed)
    return AttentionCall(frozen, tensors, q, k, v, bias, sinks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Any, v: Any, bias: Any, sinks: Any, fixed: Any, config: Any) -> Any:
        results = attention_forward(config, (), inputs := (q, k, v, bias, sinks, *fixed))
        ctx.save_for_backward(*saved_for_backward(inputs, results))
        ctx.config, (out, _lse, peaks, *_) = config, results
        if peaks is None:
            return out
        ctx.mark_non_differentiable(peaks)
        return out, peaks

    @staticmethod
    @first_order_only("attention")
    def backward(ctx: Any, grad: Tensor, _peaks: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return *attention_backward(ctx.config, (), (grad, *ctx.saved_tensors)), None, None


_apply = _torch.apply_directly(_Attention)


def _seed(q: Tensor) -> Tensor:
    """From a generator that checkpointing restores: the host's, which any backend can read without a stall, unless a
    CUDA graph must draw again at each replay."""
    capturing = q.is_cuda and not is_dynamo_compiling() and torch.cuda.is_current_stream_capturing()
    return torch.randint(1 << 62, (), device=q.device if capturing else "cpu")


def run_attention(call: AttentionCall) -> Any:
    """The output with its heads merged, or under `return_max_logit` that and each head's largest logit."""
    config, fixed, q, k, v, bias, sinks = call
    if traced_for_onnx():
        return attention_for_onnx(call)
    refuse_transforms("attention", q, k, v, bias, sinks, *fixed)
    seed = _seed(q) if config.dropout else None
    if is_dynamo_compiling():
        q, k, v = distinct(q, k, v)
        digest = _traced_digest(*[each if isinstance(each, str) else constant(each) for each in config])
        result = _Attention.apply(q, k, v, bias, sinks, [seed, *fixed], digest)
        # The compiler would let a change in place reach the saved output. Inductor drops a needless copy.
        return (result[0].clone(), result[1]) if config.return_max_logit else result.clone()
    result = _apply(q, k, v, bias, sinks, (seed, *fixed), config)
    if _torch.dispatch_modes() and reports.watched():
        reports.count_attention(call, result[0] if config.return_max_logit else result)
    return result


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Mask | None = None,
    score_mod: ScoreMod | None = None,
    rope: Tensor | None = None,
    rope_interleaved: bool = False,
    layout: SequenceLayout | None = None,
    cp_comm_type: str = "p2p",
    qkv_format: str = "bshd",
    scale: float | None = None,
    dropout: float = 0.0,
) -> Any:
    """softmax(q kᵀ * scale) v, shaped like q with v's last size. A query that sees no key gives zeros.

    Tensors are [batch, tokens, heads, head_dim], or as `qkv_format` says: "sbhd", or "thd" for the packed sequences
    that `mask` describes. k and v may have fewer heads than q. `scale` defaults to 1 / sqrt(head_dim). It runs in FP8
    inside an `autocast` whose recipe has `fp8_dpa`. Under `score_mod.return_max_logit` it returns a pair: the output,
    and each head's largest logit.

    `rope` is a table of angles, [positions, 1, 1, width], as `RotaryPositionEmbedding` makes it. It rotates q and k
    first, from position 0 in each sequence. With a `layout`, the tensors are this rank's part of its documents, and
    all ranks of its group must call together.
    """
    mask, score_mod = Mask() if mask is None else mask, ScoreMod() if score_mod is None else score_mod
    for name, given, kind in (("mask", mask, Mask), ("score_mod", score_mod, ScoreMod)):
        if not isinstance(given, kind):
            raise ValueError(f"{name} is {described(given)}. Pass a distfp8.functional.{kind.__name__}.")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.dim() < 3 or not (tensor.shape[-2] and tensor.shape[-1]):
            raise ValueError(f"{name} is {described(tensor)}. Pass a tensor that ends in [heads, head_dim].")
    q, k, v = arguments.autocast(q), arguments.autocast(k), arguments.autocast(v)
    sizes = {"heads": q.shape[-2], "kv_heads": k.shape[-2], "head_dim_qk": q.shape[-1], "head_dim_v": v.shape[-1]}
    config: dict[str, Any] = {name: constant(size) for name, size in sizes.items()}
    arguments.check_tensors("qkv", (q, k, v), qkv_format, list(config.values()))
    if config["heads"] % config["kv_heads"]:
        raise ValueError(f"k's {config['kv_heads']} heads must divide q's {config['heads']}.")
    check_choice("cp_comm_type", cp_comm_type, MODES)
    check_probability("dropout", dropout)
    config |= {"scale": config["head_dim_qk"] ** -0.5 if scale is None else float(scale), "dropout": float(dropout)}
    if layout is not None:
        config |= _split(check_layout(layout), cp_comm_type, mask, score_mod)
    checked, extent = _checked_mask(mask, q, k, qkv_format, layout)
    angles = []
    if rope is not None:
        sides = [(q, mask.cu_seqlens_q), (k, mask.cu_seqlens_kv)]
        sides = sides[:1] if mask.cu_seqlens_kv is None and q.shape[:-2] == k.shape[:-2] else sides
        angles = [angles_for(t, t.shape[-1], rope, qkv_format, offsets, 1, 0, layout) for t, offsets in sides]
    config |= {"qkv_format": qkv_format, "by_document": qkv_format == "thd", "paired": mask.cu_seqlens_kv is None}
    config |= {"interleaved": bool(rope_interleaved)}
    precision, score_mod = active_mode(attention).precision, _checked_score_mod(score_mod, extent, q, qkv_format)
    wanted = Attention.HIGH_PRECISION if precision is None else precision.attention
    result = run_attention(call_of((q, k, v), checked, score_mod, angles, wanted, {}, config))
    out = (result[0] if score_mod.return_max_logit else result).unflatten(-1, (config["heads"], config["head_dim_v"]))
    return (out, result[1]) if score_mod.return_max_logit else out


def _split(layout: SequenceLayout, mode: str, mask: Mask, score_mod: ScoreMod) -> dict[str, Any]:
    if mask.matrix is not None or score_mod.bias is not None:
        raise NotImplementedError("With a layout, distfp8 implements neither mask.matrix nor score_mod.bias.")
    groups = layout._groups
    if groups.a2a_group is None:  # a layout for two groups needs both
        groups = Groups(groups.ring) if mode == "a2a" else Groups(None, groups.ring, mode == "all_gather")
    fields = split_fields(ORDERS.index(layout.order), layout.multiple_of, groups)
    return fields | {"dropout_stream": groups.rank}


def _checked_mask(mask: Mask, q: Tensor, k: Tensor, qkv_format: str, layout: Any) -> tuple[Mask, Extent]:
    (batch, queries), keys = arguments.batch_and_tokens(q, qkv_format), arguments.batch_and_tokens(k, qkv_format)[1]
    extent, matrix = (batch, q.shape[-2], queries, keys), mask.matrix
    if matrix is not None:
        matrix = arguments.check_boolean("mask.matrix", matrix, extent, "True where a key is hidden").to(q.device)
    cu_queries, cu_keys, longest = None if layout is None else layout._offsets, None, (0, 0)
    if qkv_format == "thd" and layout is None:
        cu_queries = arguments.check_offsets("mask.cu_seqlens_q", mask.cu_seqlens_q, q.device)
        if mask.cu_seqlens_kv is not None or queries != keys:
            cu_keys = arguments.check_offsets("mask.cu_seqlens_kv", mask.cu_seqlens_kv, q.device, cu_queries.shape[0])
        most = Lengths("q", None, None, mask.max_seqlen_q).longest(0)
        longest = most, Lengths("kv", None, None, mask.max_seqlen_kv).longest(most if cu_keys is None else 0)
        extent = (cu_queries.shape[0] - 1, q.shape[-2], *longest)
    elif mask.cu_seqlens_q is not None or mask.cu_seqlens_kv is not None:
        raise ValueError("mask.cu_seqlens_q and mask.cu_seqlens_kv are for qkv_format='thd' without a layout.")
    elif qkv_format == "thd":
        extent = (len(layout.lengths), *extent[1:])
    window = arguments.check_window("mask.window", mask.window)
    return Mask(mask.causal, window, mask.bottom_right, cu_queries, cu_keys, *longest, matrix), extent


def _checked_score_mod(given: ScoreMod, extent: Extent, q: Tensor, qkv_format: str) -> ScoreMod:
    bias, softcap, sinks, slopes, pre_scale, return_max_logit = given
    if sinks is not None and (not isinstance(sinks, Tensor) or sinks.shape != extent[1:2]):
        raise ValueError(f"score_mod.sinks is {described(sinks)}. Pass [{extent[1]}], a logit for each head.")
    bias = None if bias is None else arguments.check_bias("score_mod.bias", bias, extent, qkv_format, q.device)
    slopes = None if slopes is None else arguments.check_slopes(slopes, extent, q.device)
    softcap, sinks = arguments.check_softcap(constant(softcap)), None if sinks is None else sinks.to(q.device)
    return ScoreMod(bias, softcap, sinks, slopes, pre_scale, return_max_logit)
