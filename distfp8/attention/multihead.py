"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8 import debug
from distfp8._torch import untouched
from distfp8.attention import missing_layout
from distfp8.attention.dot_product import DotProductAttention
from distfp8.attention.inputs import AttentionMask
from distfp8.attention.rope import Rotary, angles_of
from distfp8.functional.attention_arguments import FORMATS, token_dim
from distfp8.functional.dense import Skip
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.functional.rope import separated, split_for_norms
from distfp8.kernels.rope import Parts
from distfp8.module.base import Layer
from distfp8.module.linear import LayerNormLinear, Linear
from distfp8.module.norm import HeadNorm
from distfp8.module.projection import InitMethod, Sections, Split
from distfp8.settings import DPA_OUTPUT_IN_F16

# The child that reads the hidden states and the end of its `name`, by [cross-attention, input_layernorm].
_FIRST = {
    (False, False): ("qkv", "linear_qkv"),
    (False, True): ("layernorm_qkv", "layernorm_linear_qkv"),
    (True, False): ("query_layer", "linear_q"),
    (True, True): ("layernorm_query", "layernorm_linear_q"),
}


class MultiheadAttention(Layer):
    """Attention between the projections of Q, K and V, with an optional norm before them, and an output projection.

    With `fuse_qkv_params` and `qkv_weight_interleaved`, the weight's rows are, for each KV head, its query heads,
    K and V. Otherwise each rank holds all its Q, then K, then V. With `attention_type="cross"`, `key_value` makes K
    and V from the `encoder_output`, which the norm does not touch.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: torch.device | str | None = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__(tp_group, tp_size)
        head_dim = _head_size(hidden_size, num_attention_heads, kv_channels)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        if self.sequence_parallel and not set_parallel_mode:
            raise ValueError("sequence_parallel=True needs set_parallel_mode=True: attention must see every token.")
        self.qkv_format, self.rotary_pos_interleaved, self.name = qkv_format, rotary_pos_interleaved, name
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.input_layernorm, self.return_bias, self.layer_number = input_layernorm, return_bias, layer_number
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        self.attention_type, self.qk_norm_before_rope = attention_type, qk_norm_before_rope
        group: dict[str, Any] = {"tp_group": tp_group, "tp_size": tp_size}
        core_attention = DotProductAttention(
            num_attention_heads,
            head_dim,
            num_gqa_groups=num_gqa_groups,
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            softcap=softcap,
            name=child_name(name, "core_attention"),
            device=device,
            **(group if set_parallel_mode else {}),
        )
        groups = core_attention.num_gqa_groups
        self._heads = (groups // core_attention.tp_size, num_attention_heads // groups, head_dim)
        norm: dict[str, Any] = {"sequence_parallel": sequence_parallel, "params_dtype": params_dtype, "device": device}
        norm |= group if set_parallel_mode else {}
        self.q_norm, self.k_norm = (
            None if qk_norm_type is None else HeadNorm(qk_norm_type, head_dim, qk_norm_eps, **norm) for _ in "qk"
        )
        common: dict[str, Any] = group | {
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
            "ub_overlap_ag": ub_overlap_ag,
            "ub_overlap_rs": ub_overlap_rs,
            "ub_overlap_rs_dgrad": ub_overlap_rs_dgrad,
            "ub_bulk_dgrad": ub_bulk_dgrad,
            "ub_bulk_wgrad": ub_bulk_wgrad,
        }
        column, row = ("column", "row") if set_parallel_mode else (None, None)
        sizes = {"query": num_attention_heads * head_dim, "key": groups * head_dim, "value": groups * head_dim}
        norm = {"eps": layernorm_epsilon, "normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
        norm |= {"return_layernorm_output": return_layernorm_output}
        inputs = common | {"init_method": init_method, "parallel_mode": column}
        self._add_inputs(hidden_size, sizes, fuse_qkv_params, inputs, norm)
        self.core_attention = core_attention
        common |= {"init_method": output_layer_init_method, "parallel_mode": row, "ub_name": "proj"}
        common["save_original_input"] = DPA_OUTPUT_IN_F16()  # attention holds it anyway
        self.proj = Linear(
            sizes["query"], hidden_size, return_bias=return_bias, name=child_name(name, "proj"), **common
        )

    def _add_inputs(
        self, hidden_size: int, sizes: dict[str, int], fused: bool, options: dict[str, Any], norm: dict[str, Any]
    ) -> None:
        """The projections that make Q, K and V. The one that `_first` names reads the hidden states."""

        def split(parts: dict[str, int]) -> Split:
            return parts if not fused else None if self.qkv_weight_interleaved else Sections(tuple(parts.values()))

        cross = self.attention_type == "cross"
        self._first, title = _FIRST[cross, bool(self.input_layernorm)]
        own = {"query": sizes["query"]} if cross else sizes
        first: dict[str, Any] = options | {"ub_name": "qkv", "name": child_name(self.name, title)}
        first["parameters_split"] = None if self._first == "query_layer" else split(own)
        kind, first = (LayerNormLinear, first | norm) if self.input_layernorm else (Linear, first)
        self.add_module(self._first, kind(hidden_size, sum(own.values()), **first))
        if cross:
            others, name = {"key": sizes["key"], "value": sizes["value"]}, child_name(self.name, "linear_kv")
            self.key_value = Linear(hidden_size, 2 * sizes["key"], parameters_split=split(others), name=name, **options)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: AttentionMask = None,
        *,
        encoder_output: Tensor | None = None,
        is_first_microbatch: bool | None = None,
        rotary_pos_emb: Rotary = None,
        **attention: Any,
    ) -> Tensor | tuple[Tensor, ...]:
        """Returns (out[, bias][, norm's output]). Masks, lengths and biases are `DotProductAttention`'s arguments.

        `rotary_pos_emb` is one table of angles, or one each for Q and K, and covers the whole sequence.
        """
        first = is_first_microbatch
        self._check(hidden_states, encoder_output, attention_mask, attention)
        kv = self._keys_and_values(encoder_output, first)
        mixed = getattr(self, self._first)(hidden_states, first)
        mixed, *normed = mixed if self.return_layernorm_output else (mixed,)
        out = self.proj(self._attend(mixed, kv, rotary_pos_emb, attention_mask, attention), first)
        missing_layout.pass_on(out[0] if self.return_bias else out, attention.get("layout"))
        return (*(out if self.return_bias else (out,)), *normed) if normed else out

    @property
    def attn_mask_type(self) -> str:
        return getattr(self.core_attention, "attn_mask_type", "")

    @attn_mask_type.setter
    def attn_mask_type(self, kind: str) -> None:
        self.core_attention.attn_mask_type = kind

    def _check(self, x: Tensor, encoded: Tensor | None, mask: AttentionMask, attention: dict[str, Any]) -> None:
        """It adds to `attention` what the inputs and the other keywords imply, which the rotation must know too."""
        qkv_format, cross = attention.get("qkv_format") or self.qkv_format, self.attention_type == "cross"
        for name, tensor in (("hidden_states", x), ("encoder_output", encoded))[: 1 + cross]:
            if qkv_format not in FORMATS or tensor is None or tensor.dim() != len(qkv_format) - 1:
                check_choice("qkv_format", qkv_format, FORMATS)
                raise ValueError(
                    f"{name} {'is None' if tensor is None else f'has shape {list(tensor.shape)}'}, but the format "
                    f"{qkv_format!r} takes [{', '.join(qkv_format[:-2])}, hidden_size]."
                )
        if not cross and encoded is not None:
            raise ValueError("Self-attention reads no encoder_output. Build the layer with attention_type='cross'.")
        kind = cross and isinstance(mask, Tensor) and (attention.get("attn_mask_type") or self.attn_mask_type)
        if kind and "padding" in kind:
            raise ValueError(
                f"Cross-attention with the mask type {kind!r} was given one mask. "
                "Pass a pair: the queries' padding, and the encoder's."
            )
        parts = self.tp_size if self.sequence_parallel else 1
        missing_layout.fill(attention, self.qkv_format, self, parts, x, x if encoded is None else encoded)
        if encoded is None and attention.get("cu_seqlens_kv") is not None:
            if attention.get("cu_seqlens_q") is None:
                attention["cu_seqlens_q"] = attention["cu_seqlens_kv"]
                attention["cu_seqlens_q_padded"] = attention.get("cu_seqlens_kv_padded")
            if attention.get("cu_seqlens_kv_padded") is None:
                attention["cu_seqlens_kv_padded"] = attention.get("cu_seqlens_q_padded")

    def _keys_and_values(self, encoded: Tensor | None, first: bool | None) -> Tensor | None:
        """Before the queries, so that `proj` splits unequal shares as the queries' were."""
        return None if encoded is None else self.key_value(encoded, first)

    def _attend(self, q: Tensor, kv: Tensor | None, rotary: Rotary, mask: AttentionMask, attention: Any) -> Tensor:
        """From the first projection's output, `q`, to the last one's input."""
        (groups, share, head_dim), core, k, v = self._heads, self.core_attention, None, None
        runs = groups if self.qkv_weight_interleaved else 1
        if kv is not None:
            q, runs = q.unflatten(-1, (groups * share, head_dim)), 0
            sizes, dim = ((groups, 2, head_dim), -2) if self.qkv_weight_interleaved else ((2, groups, head_dim), -3)
            k, v = kv.unflatten(-1, sizes).unbind(dim)
        if self.q_norm is not None and self.k_norm is not None:
            before, rotary = (None, rotary) if self.qk_norm_before_rope else (rotary, None)
            q, k, v = self._separated(q, k, v, runs, before, attention, split_for_norms)
            q, k, runs = self.q_norm(q), self.k_norm(k), 0
        # It can split and rotate the heads itself, if it reads them alike and nothing else would get to see them.
        fuses = untouched(core, DotProductAttention) and core._sizes == (groups * share, groups, head_dim, head_dim)
        fuses = fuses and core._cp.ring is self._cp.ring and core._cp.a2a_group is self._cp.a2a_group
        if fuses and core.qkv_format == self.qkv_format:
            return core._attend(q, k, v, mask, attention, rotary, bool(self.rotary_pos_interleaved), runs)
        return core(*self._separated(q, k, v, runs, rotary, attention), mask, **attention)

    def _separated(self, q: Tensor, k: Any, v: Any, runs: int, rotary: Rotary, attention: Any, *how: Any) -> Any:
        (groups, share, head_dim), qkv_format = self._heads, attention.get("qkv_format") or self.qkv_format
        parts = Parts(runs, token_dim(qkv_format), bool(self.rotary_pos_interleaved), (groups * share, groups, groups))
        return separated(q, k, v, parts, angles_of(q, k, head_dim, rotary, qkv_format, self._cp, attention), *how)

    @debug.layer_call
    def _with_skip(self, x: Tensor, skip: int, first: bool | None, mask: AttentionMask, options: dict[str, Any]) -> Any:
        """`forward` with a residual connection, as `Skip` says, or None if its projections cannot take one.

        `options` are its other keywords.
        """
        inputs: Any = self._modules.get(self._first)
        proj: Any = self._modules.get("proj")
        forks = self.input_layernorm and not self.return_layernorm_output and untouched(inputs, LayerNormLinear)
        if not (forks and untouched(proj, Linear)):
            return None
        attention = dict(options)
        encoded, rotary = attention.pop("encoder_output", None), attention.pop("rotary_pos_emb", None)
        self._check(x, encoded, mask, attention)
        kv = self._keys_and_values(encoded, first)
        heads, x = inputs._project(x, first, skip=Skip.FORK)
        heads = self._attend(heads, kv, rotary, mask, attention)  # which frees Q, K and V
        del kv
        return proj._project(heads, first, x) if skip == Skip.ADD else (proj._project(heads, first), x)


def child_name(parent: str | None, child: str) -> str | None:
    return None if parent is None else f"{parent}.{child}"


def _head_size(hidden_size: int, heads: int, kv_channels: int | None) -> int:
    check_sizes(hidden_size=hidden_size, num_attention_heads=heads)
    if kv_channels is None and hidden_size % heads:
        raise ValueError(
            f"hidden_size={hidden_size} does not divide among num_attention_heads={heads}. Set kv_channels."
        )
    size = hidden_size // heads if kv_channels is None else kv_channels
    check_sizes(kv_channels=size)
    return size
