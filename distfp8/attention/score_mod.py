"""Reads Transformer Engine's ways of describing biases and ALiBi."""

import torch
from torch import Tensor

from distfp8.attention.inputs import Keywords
from distfp8.attention.packing import Prepared
from distfp8.attention.visible import Setting
from distfp8.functional.attention_arguments import Extent, check_bias, check_slopes
from distfp8.functional.inputs import check_choice

SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def bias_and_slopes(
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
        return None, check_slopes(slopes, extent, device)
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
    return check_bias("core_attention_bias", bias, extent, setting.qkv_format, device), None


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
