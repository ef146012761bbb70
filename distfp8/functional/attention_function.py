"""Attention's one autograd node, and the call that it is given."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result, is_dynamo_compiling

from distfp8 import _torch, settings
from distfp8.derivatives import first_order_only, refuse_transforms
from distfp8.functional import flops
from distfp8.functional.attention_arguments import Mask, ScoreMod, summary
from distfp8.functional.attention_call import WHOLE, AttentionCall, AttentionConfig, FixedTensors
from distfp8.functional.attention_passes import attention_backward, attention_forward, saved_for_backward
from distfp8.functional.split_heads import are_learned, flattened, separated
from distfp8.kernels.attention.backends import fp8_objection
from distfp8.kernels.rope import Angles
from distfp8.quantization.specs import Attention
from distfp8.quantization.stack import constant


@assume_constant_result
def _fp8_precision(wanted: int, device: torch.device, dtype: torch.dtype, feature: str, *numbers: Any) -> int:
    """What is `wanted`, as far as a backend takes the call. `feature` names anything in it that FP8 lacks."""
    head_dim_qk, head_dim_v, scale, dropout = numbers
    q, v = (torch.empty(0, 0, 1, head_dim, device=device, dtype=dtype) for head_dim in (head_dim_qk, head_dim_v))
    if objection := f"does not cover {feature}" if feature else fp8_objection(q, v, scale):
        settings.notice(f"FP8 attention {objection}, so such calls keep their inputs' precision.")
        return Attention.HIGH_PRECISION
    if wanted == Attention.FP8_FORWARD and dropout:
        settings.notice("No other backend can repeat FP8 attention's dropout, so its backward then stays in FP8.")
        return Attention.FP8
    return wanted


@assume_constant_result
def _quantizes_output() -> bool:
    return not settings.DPA_OUTPUT_IN_F16()


@assume_constant_result
def _traced_digest(*fields: Any) -> str:
    return AttentionConfig(*fields).digest


def call_of(
    qkv: Any, mask: Mask, score_mod: ScoreMod, angles: list[Angles], precision: int, fixed: Any, config: dict[str, Any]
) -> AttentionCall:
    """From checked arguments and the `precision` that is wanted. The last two have the fields that those leave open."""
    (q, k, v), (bias, sinks), features = qkv, (score_mod.bias, score_mod.sinks), summary(score_mod)
    if are_learned(angles):  # the prologue has no gradient for them
        q, k, v = separated(q, k, v, AttentionConfig(**config).parts, angles)
        angles, config = [], config | {"runs": 0}
    if precision != Attention.HIGH_PRECISION:
        feature = "arbitrary masks" if mask.matrix is not None and fixed.get("matters") is None else features
        numbers = [constant(config[name]) for name in ("head_dim_qk", "head_dim_v", "scale", "dropout")]
        precision = _fp8_precision(precision, q.device, q.dtype, feature, *numbers)
    frozen = AttentionConfig(
        left=mask.window[0],
        right=0 if mask.causal else mask.window[1],
        bottom_right=bool(mask.bottom_right),
        precision=precision,
        quantizes_output=precision != Attention.HIGH_PRECISION and _quantizes_output(),
        score_mod=features,
        softcap=score_mod.softcap,
        pre_scale=bool(score_mod.pre_scale),
        return_max_logit=bool(score_mod.return_max_logit),
        learns_bias=bias is not None and bias.requires_grad,
        learns_sinks=sinks is not None and sinks.requires_grad,
        planned=not (features or config["dropout"]) and mask.matrix is None and config.get("order", WHOLE) == WHOLE,
        **config,
    )
    fixed = fixed | {"mask": mask.matrix, "slopes": score_mod.alibi_slopes}
    longest = q.new_empty(0, mask.max_seqlen_q, mask.max_seqlen_kv) if mask.max_seqlen_q or mask.max_seqlen_kv else None
    tensors = FixedTensors(mask.cu_seqlens_q, mask.cu_seqlens_kv, longest, *flattened(angles), **fixed)
    return AttentionCall(frozen, tensors, q, k, v, bias, sinks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Any, v: Any, bias: Any, sinks: Any, fixed: Any, config: Any) -> Any:
        results = attention_forward(config, (), inputs := (q, k, v, bias, sinks, *fixed))
        ctx.save_for_backward(*saved_for_backward(inputs, results))
        ctx.config, (out, _lse, peaks, *_) = config, results
        if peaks is None:
            return out
        ctx.mark_non_differentiable(peaks)
        return out, peaks

    @staticmethod
    @first_order_only("attention")
    def backward(ctx: Any, grad: Tensor, _peaks: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return *attention_backward(ctx.config, (), (grad, *ctx.saved_tensors)), None, None


_apply = _torch.apply_directly(_Attention)


def run_attention(call: AttentionCall) -> Any:
    """The output with its heads merged, or under `return_max_logit` that and each head's largest logit."""
    config, fixed, q, k, v, bias, sinks = call
    refuse_transforms("attention", q, k, v, bias, sinks, *fixed)
    # Drawn on the host, so that reading it stalls nothing, and from the generator that checkpointing restores.
    seed = torch.randint(1 << 62, (), device="cpu") if config.dropout else None
    if is_dynamo_compiling():
        if k is not None and (k is q or v is q or v is k):  # the compiler refuses to be given one tensor twice
            k, v = k.view_as(k), v.view_as(v)
        digest = _traced_digest(*[each if isinstance(each, str) else constant(each) for each in config])
        return _Attention.apply(q, k, v, bias, sinks, [seed, *fixed], digest)
    result = _apply(q, k, v, bias, sinks, (seed, *fixed), config)
    if _torch.dispatch_modes() and flops.watched():
        flops.count_attention(call, result[0] if config.return_max_logit else result)
    return result
