"""Trains Megatron-Core's GPT in each of several cases, from one of its checkpoints to another.

python -m distfp8 run megatron_job.py FOLDER CASES

CASES is JSON. By name, each has the fields of a TransformerConfig, and any of `OWN`. It knows nothing of distfp8.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import megatron_on_cpu
import torch
import torch.distributed as dist

megatron_on_cpu.install()

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig  # noqa: E402
from megatron.core.distributed.finalize_model_grads import finalize_model_grads  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import MLATransformerConfig, TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402

WORDS, TOKENS, BATCH = 64, 32, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 96, "num_attention_heads": 4, "init_method_std": 0.1}
MODEL |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "use_cpu_initialization": True}
MODEL |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_head_dim": 16, "qk_pos_emb_head_dim": 16, "v_head_dim": 16}
OWN = {
    "local": False,  # Megatron-Core's own layers, in plain PyTorch
    "load": None,  # the case to start from
    "tied": False,  # the embedding and the head
    "reducing": {},  # the fields of a DistributedDataParallelConfig
    "resume": False,  # with its optimizer
    "steps": [0, 1],  # the first, and the one after the last
    "optimizer": {"optimizer": "sgd", "lr": 1.0, "sgd_momentum": 0.0, "clip_grad": 0.0},
}


class PlainAttention(torch.nn.Module):
    """For latent attention, whose head sizes Megatron-Core's own does not take."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=softmax_scale)

    def forward(self, *tensors, **_):
        return self.attend(*(each.permute(1, 2, 0, 3) for each in tensors[:3])).permute(2, 0, 1, 3).flatten(2)


def model_of(fields, local, tied):
    dtype, latent = torch.bfloat16 if fields.get("bf16") else torch.float32, fields.get("multi_latent_attention", False)
    fields = MODEL | (LATENT if latent else {"num_query_groups": 2}) | {"params_dtype": dtype} | fields
    config = (MLATransformerConfig if latent else TransformerConfig)(**fields, pipeline_dtype=dtype)
    kind = {
        "qk_layernorm": config.qk_layernorm,
        "multi_latent_attention": latent,
        "num_experts": config.num_moe_experts,
    }
    if local:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**kind, normalization=config.normalization)
        if config.num_moe_experts:  # whose norm is a module of its own in both specs
            del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
        if latent:
            spec.submodules.self_attention.submodules.core_attention = PlainAttention
            norms = {
                f"self_attention.{x}_layernorm.": f"self_attention.linear_{x}_up_proj.layer_norm_" for x in ("q", "kv")
            }
            spec.submodules.sharded_state_dict_keys_map = norms | {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    else:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            **kind, moe_grouped_gemm=config.moe_grouped_gemm
        )
    ends = {"pre_process": parallel_state.is_pipeline_first_stage()}
    ends |= {"post_process": parallel_state.is_pipeline_last_stage(), "share_embeddings_and_output_weights": tied}
    model = GPTModel(config, spec, WORDS, TOKENS, position_embedding_type="rope", **ends).to(DEVICE)
    return Float16Module(config, model) if config.bf16 else model


def forward_step(rows, model):
    cp, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
    row = next(rows)[None].to(DEVICE)
    own = torch.arange(TOKENS).view(2 * cp, -1)[[rank, -1 - rank]].flatten()
    hidden = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=DEVICE).triu(1)[:, :, own]

    def total(losses):
        return losses.sum(), torch.tensor(losses.numel(), device=DEVICE), {"loss": losses.mean().detach()}

    return model(row[:, own], own[None].to(DEVICE), hidden, labels=row[:, own + 1]), total


def train_step(model, optimizer, step):
    rows = torch.randint(WORDS, (BATCH, TOKENS + 1), generator=torch.Generator().manual_seed(step))
    rows = rows.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    model.zero_grad_buffer(), optimizer.zero_grad()
    sizes = {"num_microbatches": len(rows), "seq_length": TOKENS, "micro_batch_size": 1}
    run = partial(get_forward_backward_func(), forward_step_func=forward_step, data_iterator=iter(rows), **sizes)
    losses = [each["loss"] for each in run(model=[model], forward_only=False)]
    assert optimizer.step()[0]
    dist.all_reduce(totals := torch.tensor([float(sum(losses)), len(losses)], device=DEVICE))
    return (totals[0] / totals[1]).item()


def run_case(root, name, fields):
    local, load, tied, reducing, resume, steps, options = (fields.pop(key, default) for key, default in OWN.items())
    sizes = {key: value for key, value in fields.items() if key.endswith(("_parallel_size", "_parallel_sizes"))}
    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0, inference_rng_tracker=DEVICE == "cpu", force_reset_rng=True)
    inner = model_of(fields, local, tied)
    options = OptimizerConfig(
        **options, weight_decay=0.0, bf16=inner.config.bf16, params_dtype=inner.config.params_dtype
    )
    reducing = DistributedDataParallelConfig(**reducing, use_distributed_optimizer=options.use_distributed_optimizer)
    model = DistributedDataParallel(inner.config, reducing, inner)
    inner.config.finalize_model_grads_func, inner.config.no_sync_func = finalize_model_grads, model.no_sync
    optimizer = get_megatron_optimizer(options, [model])
    metadata = {"distrib_optim_sharding_type": "fully_reshardable"}
    metadata |= {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}

    def state(with_optimizer, **how):
        parts = {"model": inner.sharded_state_dict(metadata=metadata)}
        return parts | (
            {"optimizer": optimizer.sharded_state_dict(parts, metadata=metadata, **how)} if with_optimizer else {}
        )

    if load:
        loaded = dist_checkpointing.load(state(resume, is_loading=True), str(root / load))
        inner.load_state_dict(loaded["model"])
        if resume:
            optimizer.load_state_dict(loaded["optimizer"])
        else:
            optimizer.reload_model_params()
    losses = [train_step(model, optimizer, step) for step in range(*steps)]
    (root / name).mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state(options.optimizer == "adam"), str(root / name))
    if dist.get_rank() == 0:
        (root / f"{name}.json").write_text(json.dumps(losses))
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for name, fields in json.loads(sys.argv[2]).items():
        try:
            run_case(Path(sys.argv[1]), name, fields)
        except Exception:
            sys.exit(f"{name}: {traceback.format_exc()}")
