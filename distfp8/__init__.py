"""FP8 transformer training across GPUs, with Transformer Engine's layers."""

from distfp8 import context_parallel, module, recipe, settings
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.integrations.convert import convert
from distfp8.integrations.explain import explain
from distfp8.integrations.export import export_fp8_weights
from distfp8.integrations.gradients import clip_grad_norm_, sync_gradients
from distfp8.integrations.graphs import make_graphed_callables
from distfp8.integrations.hf_attention import register_attention
from distfp8.integrations.hf_batch import shard_batch
from distfp8.integrations.launch import init_distributed
from distfp8.layers.attention import DotProductAttention
from distfp8.layers.linear import LayerNormLinear, Linear
from distfp8.layers.mlp import LayerNormMLP
from distfp8.layers.multihead_attention import MultiheadAttention
from distfp8.layers.norm import LayerNorm, RMSNorm
from distfp8.layers.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from distfp8.layers.stored import fp8_model_init, quantized_model_init
from distfp8.layers.transformer import TransformerLayer
from distfp8.scaling.autocast import autocast, fp8_autocast
from distfp8.tensor_parallel.configuration import UserBufferQuantizationMode, destroy_ub, initialize_ub

__all__ = [
    "DotProductAttention",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "SequenceLayout",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "apply_rotary_pos_emb",
    "autocast",
    "clip_grad_norm_",
    "context_parallel",
    "convert",
    "destroy_ub",
    "explain",
    "export_fp8_weights",
    "fp8_autocast",
    "fp8_model_init",
    "init_distributed",
    "initialize_ub",
    "make_graphed_callables",
    "module",
    "quantized_model_init",
    "recipe",
    "register_attention",
    "shard_batch",
    "sync_gradients",
]

settings.notice_unknown_variables()
