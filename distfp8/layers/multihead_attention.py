"""MultiheadAttention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.blocks.dense import Skip
from distfp8.layers.arguments import check_sizes, refuse_unimplemented
from distfp8.layers.attention import DotProductAttention
from distfp8.layers.attention_masks import AttentionMask
from distfp8.layers.base import Layer, untouched
from distfp8.layers.linear import LayerNormLinear, Linear
from distfp8.layers.projection import InitMethod, Sections, Split
from distfp8.layers.qkv import MixedHeads, Rotary, attend_mixed
from distfp8.settings import DPA_OUTPUT_IN_F16


class MultiheadAttention(Layer):
    """Self-attention between a QKV projection, with an optional norm before it, and an output projection.

    With `fuse_qkv_params` and `qkv_weight_interleaved`, the weight's rows are, for each KV head, its query heads,
    K and V. Otherwise each rank holds all its Q, then K, then V.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        *,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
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
        refuse_unimplemented(attention_type=(attention_type, "self"), qk_norm_type=(qk_norm_type, None))
        channels = _head_size(hidden_size, num_attention_heads, kv_channels)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        if self.sequence_parallel and not set_parallel_mode:
            raise ValueError("sequence_parallel=True needs set_parallel_mode=True: attention must see every token.")
        self.qkv_format, self.rotary_pos_interleaved, self.name = qkv_format, rotary_pos_interleaved, name
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.input_layernorm, self.return_bias, self.layer_number = input_layernorm, return_bias, layer_number
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        group: dict[str, Any] = {"tp_group": tp_group, "tp_size": tp_size}
        core_attention = DotProductAttention(
            num_attention_heads,
            channels,
            num_gqa_groups=num_gqa_groups,
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            layer_number=layer_number,
            softmax_type=softmax_type,
            **(group if set_parallel_mode else {}),
        )
        groups = core_attention.num_gqa_groups
        self._heads = (groups // core_attention.tp_size, num_attention_heads // groups, channels)
        sizes = {"query": num_attention_heads * channels, "key": groups * channels, "value": groups * channels}
        split: Split = sizes
        if fuse_qkv_params:
            split = None if self.qkv_weight_interleaved else Sections(tuple(sizes.values()))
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
        qkv: dict[str, Any] = common | {
            "init_method": init_method,
            "parallel_mode": column,
            "parameters_split": split,
            "ub_name": "qkv",
        }
        if input_layernorm:
            qkv |= {
                "eps": layernorm_epsilon,
                "normalization": normalization,
                "zero_centered_gamma": zero_centered_gamma,
            }
            qkv |= {"return_layernorm_output": return_layernorm_output}
            self.layernorm_qkv = LayerNormLinear(hidden_size, sum(sizes.values()), **qkv)
        else:
            self.qkv = Linear(hidden_size, sum(sizes.values()), **qkv)
        self.core_attention = core_attention
        common |= {"init_method": output_layer_init_method, "parallel_mode": row, "ub_name": "proj"}
        common["save_original_input"] = DPA_OUTPUT_IN_F16()  # attention holds it anyway
        self.proj = Linear(sizes["query"], hidden_size, return_bias=return_bias, **common)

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
        """Returns (out[, bias][, norm's output]). Masks and lengths are `DotProductAttention`'s arguments.

        `rotary_pos_emb` is one table of angles, or one each for Q and K, and covers the whole sequence.
        """
        self._check(hidden_states, encoder_output)
        mixed = (self.layernorm_qkv if self.input_layernorm else self.qkv)(hidden_states, is_first_microbatch)
        mixed, *normed = mixed if self.return_layernorm_output else (mixed,)
        out = self.proj(self._attend(mixed, rotary_pos_emb, attention_mask, attention), is_first_microbatch)
        return (*(out if self.return_bias else (out,)), *normed) if normed else out

    def _check(self, hidden_states: Tensor, encoder_output: Tensor | None) -> None:
        refuse_unimplemented(encoder_output=(encoder_output, None))
        if hidden_states.dim() != len(self.qkv_format) - 1:
            raise ValueError(
                f"hidden_states has shape {list(hidden_states.shape)}, but the format {self.qkv_format!r} "
                f"takes [{', '.join(self.qkv_format[:-2])}, hidden_size]."
            )

    def _attend(self, mixed: Tensor, rotary: Rotary, mask: AttentionMask, attention: dict[str, Any]) -> Tensor:
        heads = MixedHeads(*self._heads, self.qkv_weight_interleaved, self.qkv_format, self.rotary_pos_interleaved)
        return attend_mixed(self.core_attention, mixed, heads, self._cp, rotary, mask, attention)

    def _takes_skip(self) -> bool:
        if not self.input_layernorm or self.return_layernorm_output:
            return False
        return untouched(self.layernorm_qkv, LayerNormLinear) and untouched(self.proj, Linear)

    def _with_skip(self, x: Tensor, skip: int, first: bool | None, mask: AttentionMask, options: dict[str, Any]) -> Any:
        """`forward` with a residual connection, as `Skip` says. `options` are its other keywords."""
        attention = dict(options)
        self._check(x, attention.pop("encoder_output", None))
        mixed, x = self.layernorm_qkv._project(x, first, skip=Skip.FORK)
        context = self._attend(mixed, attention.pop("rotary_pos_emb", None), mask, attention)
        return self.proj._project(context, first, x) if skip == Skip.ADD else (self.proj._project(context, first), x)


def _head_size(hidden_size: int, heads: int, kv_channels: int | None) -> int:
    check_sizes(hidden_size=hidden_size, num_attention_heads=heads)
    if kv_channels is None and hidden_size % heads:
        raise ValueError(
            f"hidden_size={hidden_size} does not divide among num_attention_heads={heads}. Set kv_channels."
        )
    size = hidden_size // heads if kv_channels is None else kv_channels
    check_sizes(kv_channels=size)
    return size
