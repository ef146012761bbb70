"""FP8 transformer training across GPUs, with Transformer Engine's layers."""

from distfp8 import (
    attention,
    context_parallel,
    distributed,
    export,
    fp8,
    functional,
    module,
    optimizers,
    permutation,
    quantization,
    recipe,
    router,
    settings,
    utils,
)
from distfp8.alias import install_as_transformer_engine
from distfp8.attention.dot_product import DotProductAttention
from distfp8.attention.multihead import MultiheadAttention
from distfp8.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.distributed.fsdp import enable_fp8_all_gather
from distfp8.distributed.gradients.clip import clip_grad_norm_
from distfp8.distributed.gradients.shares import global_token_count
from distfp8.distributed.gradients.sync import sync_gradients
from distfp8.distributed.launch import init_distributed
from distfp8.distributed.recompute import checkpoint
from distfp8.distributed.rng import CudaRNGStatesTracker
from distfp8.distributed.styles import ColwiseParallel, RowwiseParallel
from distfp8.doctor.report import explain
from distfp8.export import onnx_export
from distfp8.graph.callables import make_graphed_callables
from distfp8.huggingface.attention import register_attention
from distfp8.huggingface.batches import check_packing, shard_batch
from distfp8.huggingface.export import export_fp8_weights
from distfp8.huggingface.preparation import log_probs, prepare
from distfp8.module.balancing import add_balancing_loss, set_balancing_loss_scale, update_expert_bias
from distfp8.module.conversion import convert
from distfp8.module.cross_entropy import parallel_cross_entropy
from distfp8.module.embedding import VocabParallelEmbedding
from distfp8.module.experts import Experts
from distfp8.module.foreign_state import load_te_checkpoint
from distfp8.module.grouped_linear import GroupedLinear
from distfp8.module.linear import LayerNormLinear, Linear
from distfp8.module.mlp import LayerNormMLP
from distfp8.module.moe import MixtureOfExperts
from distfp8.module.norm import LayerNorm, RMSNorm
from distfp8.module.padding import Fp8Padding, Fp8Unpadding
from distfp8.module.router import Router
from distfp8.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from distfp8.quantization.queries import (
    get_cudnn_version,
    get_default_recipe,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from distfp8.quantization.stack import autocast, fp8_autocast
from distfp8.quantization.stored import fp8_model_init, quantized_model_init
from distfp8.serialization.load import load_sharded_checkpoint
from distfp8.serialization.save import save_sharded_checkpoint, sharded_state_dict
from distfp8.tensor_parallel.configuration import UserBufferQuantizationMode, destroy_ub, initialize_ub
from distfp8.transformer import TransformerLayer

__all__ = [
    "ColwiseParallel",
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Experts",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MixtureOfExperts",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "Router",
    "RowwiseParallel",
    "SequenceLayout",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "VocabParallelEmbedding",
    "add_balancing_loss",
    "apply_rotary_pos_emb",
    "attention",
    "autocast",
    "check_packing",
    "checkpoint",
    "clip_grad_norm_",
    "context_parallel",
    "convert",
    "destroy_ub",
    "distributed",
    "enable_fp8_all_gather",
    "explain",
    "export",
    "export_fp8_weights",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "functional",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "global_token_count",
    "init_distributed",
    "initialize_ub",
    "install_as_transformer_engine",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "load_sharded_checkpoint",
    "load_te_checkpoint",
    "log_probs",
    "make_graphed_callables",
    "module",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "onnx_export",
    "optimizers",
    "parallel_cross_entropy",
    "permutation",
    "prepare",
    "quantization",
    "quantized_model_init",
    "recipe",
    "register_attention",
    "router",
    "save_sharded_checkpoint",
    "set_balancing_loss_scale",
    "shard_batch",
    "sharded_state_dict",
    "sync_gradients",
    "update_expert_bias",
    "utils",
]

settings.notice_unknown_variables()
