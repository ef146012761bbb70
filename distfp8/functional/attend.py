"""Attention as a function."""

from typing import Any

from torch import Tensor

from distfp8.context_parallel.groups import MODES, Groups
from distfp8.context_parallel.layout import SequenceLayout, check_layout
from distfp8.context_parallel.placement import ORDERS
from distfp8.functional import attention_arguments as arguments
from distfp8.functional.attention_arguments import Extent, Mask, ScoreMod
from distfp8.functional.attention_call import split_fields
from distfp8.functional.attention_function import call_of, run_attention
from distfp8.functional.inputs import check_choice, check_probability, described
from distfp8.functional.rope_positions import angles_for
from distfp8.functional.token_formats import Lengths, batch_and_tokens, check_boolean, check_offsets
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import active_mode, constant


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
    (batch, queries), keys = batch_and_tokens(q, qkv_format), batch_and_tokens(k, qkv_format)[1]
    extent, matrix = (batch, q.shape[-2], queries, keys), mask.matrix
    if matrix is not None:
        matrix = check_boolean("mask.matrix", matrix, extent, "True where a key is hidden").to(q.device)
    cu_queries, cu_keys, longest = None if layout is None else layout._offsets, None, (0, 0)
    if qkv_format == "thd" and layout is None:
        cu_queries = check_offsets("mask.cu_seqlens_q", mask.cu_seqlens_q, q.device)
        if mask.cu_seqlens_kv is not None or queries != keys:
            cu_keys = check_offsets("mask.cu_seqlens_kv", mask.cu_seqlens_kv, q.device, cu_queries.shape[0])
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
