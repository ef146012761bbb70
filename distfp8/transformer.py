"""TransformerLayer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8._torch import untouched
from distfp8.attention import missing_layout
from distfp8.attention.inputs import AttentionMask
from distfp8.attention.multihead import MultiheadAttention, child_name
from distfp8.functional.dense import Skip
from distfp8.functional.inputs import check_choice, check_probability
from distfp8.functional.residual import drop, drop_path
from distfp8.module.base import Layer
from distfp8.module.mlp import LayerNormMLP
from distfp8.module.moe import MixtureOfExperts
from distfp8.module.norm import LayerNorm, RMSNorm
from distfp8.module.projection import InitMethod
from distfp8.quantization.stack import constant

_OF_THE_ENCODER = ("cu_seqlens_kv", "cu_seqlens_kv_padded", "max_seqlen_kv")


class TransformerLayer(Layer):
    """Self-attention, cross-attention if it is a decoder, then an MLP, each as residual + dropout(block(norm(x))).

    A GPT block is an "encoder" with a causal mask. With `parallel_attention_mlp` both blocks read the input, and
    share one dropout and one residual. `drop_path_rate` drops a block's output for whole entries of dimension 0.

    `ub_tp_comm_overlap=False` forbids all overlap. True forces it where the `ub_*` flag is not given.

    With `num_experts`, `layernorm_mlp` is a `MixtureOfExperts` of so many MLPs, each `ffn_hidden_size` wide.
    `moe_options` are its further arguments, which go before the layer's own.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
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
        softcap: float = 0.0,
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
        num_experts: int | None = None,
        top_k: int = 2,
        ep_group: dist.ProcessGroup | None = None,
        moe_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        if parallel_attention_mlp:
            _check_parallel_block(layer_type, output_layernorm, apply_residual_connection_post_layernorm)
        check_probability("hidden_dropout", hidden_dropout)
        if not 0 <= drop_path_rate <= 1:
            raise ValueError(f"drop_path_rate={drop_path_rate} must be from 0 to 1.")
        self.layer_type, self.parallel_attention_mlp = layer_type, parallel_attention_mlp
        self.drop_path_rate, self.attn_input_format = drop_path_rate, attn_input_format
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
        attention: dict[str, Any] = common | {
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "num_gqa_groups": num_gqa_groups,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
            "softcap": softcap,
        }
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            name=child_name(name, "self_attention"),
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                hidden_size,
                num_attention_heads,
                attention_type="cross",
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                name=child_name(name, "inter_attention"),
                **attention,
            )
        common |= {"eps": layernorm_epsilon, "activation": activation, "activation_params": activation_params}
        common["name"] = child_name(name, "layernorm_mlp")
        if num_experts is not None:
            common |= {"ep_group": ep_group, **(moe_options or {})}
            self.layernorm_mlp: Any = MixtureOfExperts(num_experts, hidden_size, ffn_hidden_size, top_k, **common)
        elif top_k != 2 or ep_group is not None or moe_options:
            raise ValueError("top_k, ep_group and moe_options are for a mixture of experts. Give num_experts too.")
        else:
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
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: AttentionMask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        padding_mask: Tensor | None = None,
        **attention: Any,
    ) -> Tensor:
        """Rotary tables, masks, lengths and biases are `MultiheadAttention`'s arguments.

        A decoder's two attentions get the same ones, but `attention_mask`, `window_size` and `bottom_right_diagonal`
        are the self-attention's, and the `_kv` lengths are the `encoder_output`'s. `padding_mask` is the `Router`'s.
        """
        x, first, decodes = hidden_states, is_first_microbatch, self.layer_type == "decoder"
        if not decodes and (encoder_output is not None or enc_dec_attn_mask is not None):
            raise ValueError(
                "encoder_output and enc_dec_attn_mask are for cross-attention, which only layer_type='decoder' has."
            )
        if self_attn_mask_type is not None:
            if attention.get("attn_mask_type") not in (None, self_attn_mask_type):
                raise ValueError("attn_mask_type and self_attn_mask_type differ. Pass self_attn_mask_type alone.")
            attention["attn_mask_type"] = self_attn_mask_type
        mha, mlp, parts = self.self_attention, self.layernorm_mlp, self.tp_size if self.sequence_parallel else 1
        layout = missing_layout.fill(attention, self.attn_input_format, mha, parts, x)
        if not x.is_meta and torch.is_autocast_enabled(device := x.device.type):
            x = x.to(torch.get_autocast_dtype(device))
        own = {key: value for key, value in attention.items() if key not in _OF_THE_ENCODER} if decodes else attention
        path = constant(self.drop_path_rate) if self.training and self.drop_path_rate > 0 else 0.0
        if self.parallel_attention_mlp:
            attended = mha(x, attention_mask, is_first_microbatch=first, **own)
            return missing_layout.pass_on(self._add(x, attended + self._mlp(x, first, padding_mask), path), layout)
        drops = self.training and self.hidden_dropout > 0
        x = self._attend(mha, x, first, attention_mask, own, path, drops)
        if decodes:
            attention["encoder_output"], attention["attn_mask_type"] = encoder_output, enc_dec_attn_mask_type
            attention["window_size"] = enc_dec_window_size
            attention["bottom_right_diagonal"] = enc_dec_bottom_right_diagonal
            x = self._attend(self.inter_attention, x, first, enc_dec_attn_mask, attention, 0.0, drops)
        if not untouched(mlp, LayerNormMLP) or mlp.return_layernorm_output or padding_mask is not None:
            if untouched(mlp, MixtureOfExperts) and not (mlp.return_layernorm_output or path or drops):
                x = mlp(x, first, padding_mask=padding_mask, residual=x)
            else:
                x = self._add(x, self._mlp(x, first, padding_mask), path)
        elif path or drops:
            x = self._add(x, mlp._project(x, first, skip=Skip.FORK), path)
        else:
            x = mlp._project(x, first, skip=Skip.ADD)
        x = self.layernorm(x) if self.output_layernorm else x
        return x if layout is None else missing_layout.pass_on(x, layout)

    def _mlp(self, x: Tensor, first: bool | None, padding_mask: Tensor | None) -> Any:
        if padding_mask is None:
            return self.layernorm_mlp(x, first)
        if isinstance(self.layernorm_mlp, LayerNormMLP):
            raise ValueError("padding_mask is for a layer with num_experts. Attention takes an attention_mask.")
        return self.layernorm_mlp(x, first, padding_mask=padding_mask)

    def _attend(
        self, mha: Any, x: Tensor, first: bool | None, mask: AttentionMask, options: Any, path: float, drops: bool
    ) -> Tensor:
        skip = Skip.FORK if path or drops else Skip.ADD
        result = mha._with_skip(x, skip, first, mask, options) if untouched(mha, MultiheadAttention) else None
        if result is None:
            return self._add(x, mha(x, mask, is_first_microbatch=first, **options), path)
        return result if skip == Skip.ADD else self._add(x, result, path)

    def _add(self, residual: Tensor, result: Tensor | tuple[Tensor, Tensor], path: float) -> Tensor:
        """A block may return another residual, such as its norm's output.

        `path` is the probability that an entry skips the block.
        """
        out, residual = (result, residual) if isinstance(result, Tensor) else result
        rate = constant(self.hidden_dropout) if self.training else 0.0
        if not path:
            return drop(out, rate, *self._dropout_stream(), residual) if rate else residual + out
        out = drop(out, rate, *self._dropout_stream()) if rate else out
        sharers = [group.handle for group in self._cp.workspaces] if self.attn_input_format == "bshd" else []
        return drop_path(out, path, *self._dropout_stream(), residual, sharers)

    def _dropout_stream(self) -> tuple[int, int | None]:
        """Ranks that hold the same tokens must drop the same elements, and the others must not."""
        if self._tp is not None and not self.sequence_parallel:
            return self._tp.ranks[0], self._tp.handle
        return self._own_stream(), None


def _check_parallel_block(layer_type: str, output_layernorm: bool, post_layernorm: bool) -> None:
    for given, conflicts in (
        ("layer_type='decoder'", layer_type == "decoder"),
        ("output_layernorm=True", output_layernorm),
        ("apply_residual_connection_post_layernorm=True", post_layernorm),
    ):
        if conflicts:
            raise ValueError(f"parallel_attention_mlp=True cannot be used with {given}. Leave one of them out.")


def _flag(own: bool | None, overall: bool | None) -> bool | None:
    return overall if own is None or overall is False else own
