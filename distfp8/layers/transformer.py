"""TransformerLayer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.blocks.dense import Skip
from distfp8.blocks.residual import drop
from distfp8.layers.arguments import check_probability, refuse_unimplemented
from distfp8.layers.attention_masks import AttentionMask
from distfp8.layers.base import Layer, untouched
from distfp8.layers.mlp import LayerNormMLP
from distfp8.layers.multihead_attention import MultiheadAttention
from distfp8.layers.norm import LayerNorm, RMSNorm
from distfp8.layers.projection import InitMethod
from distfp8.scaling.autocast import constant


class TransformerLayer(Layer):
    """Self-attention, then an MLP, each as residual + dropout(block(norm(x))).

    `ub_tp_comm_overlap=False` forbids all overlap. True forces it where the `ub_*` flag is not given.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        *,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool | None = None,
        ub_overlap_ag: bool | None = None,
        ub_overlap_rs: bool | None = None,
        ub_overlap_rs_dgrad: bool | None = None,
        ub_bulk_dgrad: bool | None = None,
        ub_bulk_wgrad: bool | None = None,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, Any] | None = None,
        normalization: str = "LayerNorm",
        device: torch.device | str | None = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__(tp_group, tp_size)
        refuse_unimplemented(
            parallel_attention_mlp=(parallel_attention_mlp, False),
            layer_type=(layer_type, "encoder"),
            drop_path_rate=(drop_path_rate, 0.0),
        )
        check_probability("hidden_dropout", hidden_dropout)
        self.hidden_dropout, self.layer_number, self.name = hidden_dropout, layer_number, name
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.output_layernorm = output_layernorm
        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        common: dict[str, Any] = norm | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
            "bias": bias,
            "normalization": normalization,
            "ub_overlap_ag": _flag(ub_overlap_ag, ub_tp_comm_overlap),
            "ub_overlap_rs": _flag(ub_overlap_rs, ub_tp_comm_overlap),
            "ub_overlap_rs_dgrad": False if ub_tp_comm_overlap is False else ub_overlap_rs_dgrad,
            "ub_bulk_dgrad": _flag(ub_bulk_dgrad, ub_tp_comm_overlap),
            "ub_bulk_wgrad": _flag(ub_bulk_wgrad, ub_tp_comm_overlap),
        }
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            kv_channels=kv_channels,
            attention_dropout=attention_dropout,
            layernorm_epsilon=layernorm_epsilon,
            layer_number=layer_number,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            num_gqa_groups=num_gqa_groups,
            input_layernorm=not output_layernorm,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qkv_format=attn_input_format,
            qk_norm_type=qk_norm_type,
            softmax_type=softmax_type,
            **common,
        )
        common |= {"eps": layernorm_epsilon, "activation": activation, "activation_params": activation_params}
        self.layernorm_mlp = LayerNormMLP(hidden_size, ffn_hidden_size, **common)
        if output_layernorm:
            kind = LayerNorm if normalization == "LayerNorm" else RMSNorm
            self.layernorm = kind(hidden_size, layernorm_epsilon, sequence_parallel=self.sequence_parallel, **norm)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: AttentionMask = None,
        *,
        self_attn_mask_type: str | None = None,
        enc_dec_attn_mask: AttentionMask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        **attention: Any,
    ) -> Tensor:
        """Rotary tables, masks and lengths are `MultiheadAttention`'s arguments."""
        x = hidden_states
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        attention["attn_mask_type"], first = self_attn_mask_type, is_first_microbatch
        mha, mlp = self.self_attention, self.layernorm_mlp
        skip = Skip.FORK if self.training and self.hidden_dropout > 0 else Skip.ADD
        if untouched(mha, MultiheadAttention) and mha._takes_skip():
            x = self._add(None, mha._with_skip(x, skip, first, attention_mask, attention))
        else:
            x = self._add(x, mha(x, attention_mask, is_first_microbatch=first, **attention))
        if untouched(mlp, LayerNormMLP) and not mlp.return_layernorm_output:
            x = self._add(None, mlp._project(x, first, skip=skip))
        else:
            x = self._add(x, mlp(x, first))
        return self.layernorm(x) if self.output_layernorm else x

    def _add(self, residual: Tensor | None, result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """A block may return the residual, such as its norm's output. Where there is none, it has added it."""
        out, residual = (result, residual) if isinstance(result, Tensor) else result
        if residual is None:
            return out
        if self.training and self.hidden_dropout > 0:
            return drop(out, constant(self.hidden_dropout), *self._dropout_stream(), residual)
        return residual + out

    def _dropout_stream(self) -> tuple[int, int | None]:
        """Ranks that hold the same tokens must drop the same elements, and the others must not."""
        if self._tp is not None and not self.sequence_parallel:
            return self._tp.ranks[0], self._tp.handle
        return self._own_stream(), None


def _flag(own: bool | None, overall: bool | None) -> bool | None:
    return overall if own is None or overall is False else own
