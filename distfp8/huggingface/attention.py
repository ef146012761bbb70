"""Our attention as one of Hugging Face's attention implementations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distfp8.attention.dot_product import DotProductAttention
from distfp8.context_parallel.groups import Group
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.huggingface.masks import Visible, make_mask
from distfp8.module.arguments import refuse_unimplemented
from distfp8.module.converted import Converted
from distfp8.quantization.stack import Mode, active_mode

NAME = "distfp8"


class _Attention(DotProductAttention):
    """Outside an autocast, it follows the recipe that `convert` gave the projections beside it."""

    beside: tuple[nn.Module, ...] = ()

    def forward(self, q: Any, k: Any, v: Any, mask: Any = None, *, sinks: Any, **keywords: Any) -> Tensor:  # type: ignore[override]
        """The model holds the `sinks`."""
        return self._attend(q, k, v, mask, keywords, sinks=sinks)

    def _mode(self) -> Mode:
        mode = active_mode(self)
        for projection in self.beside if mode.outside else ():
            if isinstance(projection, Converted) and projection._binding is not None:
                return Mode(projection._binding.precision, mode.checkpointed)
        return mode


class _Kept(NamedTuple):
    settings: tuple[Any, ...]
    layer: DotProductAttention

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy of the model gets None and builds its own, since a process group cannot be copied."""
        return type(None), ()


def register_attention() -> str:
    """Make `attn_implementation="distfp8"` known to transformers, and return that name."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("register_attention needs transformers: pip install 'distfp8[huggingface]'.") from error
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(f"register_attention needs transformers 5, but {transformers.__version__} is installed.")
    transformers.AttentionInterface.register(NAME, attend)
    transformers.AttentionMaskInterface.register(NAME, make_mask)
    return NAME


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visible | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    layout: SequenceLayout | None = None,
    cp_group: Group = None,
    cp_comm_type: str = "p2p",
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head_dim], and gives [batch, tokens, heads, head_dim]."""
    refuse_unimplemented(
        output_attentions=(bool(given.get("output_attentions")), False),
        **{name: (given.get(name), None) for name in ("position_bias", "head_mask")},
    )
    if layout is None and isinstance(attention_mask, Visible) and attention_mask.shard is not None:
        layout, cp_group, cp_comm_type = attention_mask.shard
    # Rotary angles in FP32 widen the queries and keys alone.
    q, k, v = (tensor.transpose(1, 2).to(value.dtype) for tensor in (query, key, value))
    settings = (*q.shape[2:], *v.shape[2:], scaling, given.get("softcap"), cp_group, cp_comm_type)
    run = partial(layer_for(module, settings, dropout), sinks=given.get("s_aux"))
    if isinstance(attention_mask, Tensor):
        out = run(q, k, v, _hidden(attention_mask), attn_mask_type="arbitrary", layout=layout)
    else:
        out = _described(run, q, k, v, attention_mask or _unmasked(module, given), layout, given)
    return out.unflatten(-1, (q.shape[2], v.shape[3])), None


def layer_for(module: nn.Module, settings: tuple[Any, ...], dropout: float) -> DotProductAttention:
    """Each of the model's modules has its own, by which ranks check that they are in the same layer."""
    # A rank may run the model alone between the group's steps, which must still find their layer.
    name = "_distfp8_attention" if settings[-2] is None else "_distfp8_split_attention"
    kept = vars(module).get(name)  # not as a submodule, so that the model stays as it was built
    if kept is None or kept[0] != settings:
        kept = _add_layer(module, name, settings)
    if kept[1].attention_dropout != dropout:  # which is 0 outside training
        kept[1].attention_dropout = dropout
    return kept[1]


@torch.compiler.disable
def _add_layer(module: nn.Module, name: str, settings: tuple[Any, ...]) -> _Kept:
    heads, head_dim_qk, groups, head_dim_v, scale, softcap, cp_group, cp_comm_type = settings
    layer = _Attention(
        heads,
        (head_dim_qk, head_dim_v),
        num_gqa_groups=groups,
        qkv_format="bshd",
        softmax_scale=scale,
        softcap=softcap or 0.0,
        cp_group=cp_group,
        cp_comm_type=cp_comm_type,
    )
    layer.beside = tuple(module.modules())[1:]
    kept = vars(module)[name] = _Kept(settings, layer)
    return kept


def _unmasked(module: nn.Module, given: dict[str, Any]) -> Visible:
    """For a model that calls no mask function."""
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    return Visible(causal, given.get("sliding_window"))


def _hidden(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return ~mask
    hidden = mask <= -1e4
    if mask.dim() != 4 or not (hidden | (mask == 0)).all():
        raise ValueError(
            f"attention_mask is {mask.dtype} {list(mask.shape)}, and is no mask of four dimensions. Those are boolean, "
            "or hold 0 where a key is seen and -10000 or less elsewhere."
        )
    return hidden


def _packs_both_alike(given: dict[str, Any]) -> bool:
    """Whether offsets were given, and for as many documents of keys as of queries."""
    queries, keys = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    return queries is not None and (keys is None or keys.shape == queries.shape)


def mask_keywords(visible: Visible) -> dict[str, Any]:
    reach = -1 if visible.window is None else visible.window - 1
    window, kind = ((reach, 0), "causal") if visible.causal else ((reach, reach), "no_mask")
    return {"attn_mask_type": kind, "window_size": window}


def _described(
    layer: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Visible,
    layout: SequenceLayout | None,
    given: dict[str, Any],
) -> Tensor:
    kind, window = mask_keywords(visible).values()
    if layout is not None:
        return layer(q, k, v, attn_mask_type=kind, window_size=window, layout=layout)
    if q.shape[1] == k.shape[1] and (visible.causal or _packs_both_alike(given)):
        packing = visible.packing(q, given.get("position_ids") if visible.causal else None, given.get("cu_seq_lens_q"))
        if packing is None:
            return layer(q, k, v, attn_mask_type=kind, window_size=window)
        rows, cu_seqlens, longest = packing
        tokens = (t.flatten(0, 1) if rows is None else t.flatten(0, 1).index_select(0, rows) for t in (q, k, v))
        lengths = {"cu_seqlens_q": cu_seqlens, "max_seqlen_q": longest}
        out = layer(*tokens, qkv_format="thd", attn_mask_type=kind, window_size=window, **lengths)
        if rows is not None:
            out = out.new_zeros(q.shape[0] * q.shape[1], out.shape[1]).index_copy(0, rows, out)
        return out.unflatten(0, q.shape[:2])
    # The queries are the last of a cache's keys, or else belong to another sequence, whose padding is unknown.
    if visible.real is None:
        return layer(q, k, v, attn_mask_type="causal_bottom_right" if visible.causal else kind, window_size=window)
    keys = ~visible.real[:, None, None]
    queries = keys[..., -q.shape[1] :] if visible.causal else keys.new_zeros(len(q), 1, 1, q.shape[1])
    kind = "padding_causal_bottom_right" if visible.causal else "padding"
    return layer(q, k, v, (queries, keys), attn_mask_type=kind, window_size=window)
