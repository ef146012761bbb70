"""A Transformer Engine script: runs seeded layer configurations, and saves their outputs and gradients.

compare_te.py runs it as it stands, and again with its two imports of distfp8 changed. So it may use nothing that
Transformer Engine lacks.
"""

import argparse
import random
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import distfp8 as te
from distfp8 import recipe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS, BATCH, ENCODER_TOKENS, HIDDEN = 128, 2, 192, 256
DOCUMENTS = [0, 37, 165, 256]
HEADS = [(4, 4, 64), (4, 2, 64), (4, 1, 64), (2, 2, 128), (2, 1, 128), (6, 3, 64), (8, 2, 32)]  # query, KV, size
# A rounding error can flip the slope of relu and reglu at 0, so only the small MLPs draw them.
SMOOTH = ["gelu", "qgelu", "srelu", "silu", "geglu", "qgeglu", "sreglu", "swiglu", "glu"]
RECIPES = ["DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "amp": torch.float32}


@dataclass
class Case:
    seed: int
    layer: str = ""
    sizes: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # of the constructor
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)  # shapes of the leading arguments
    extras: dict[str, tuple[int, ...]] = field(default_factory=dict)  # shapes of keyword arguments with gradients
    arguments: dict[str, Any] = field(default_factory=dict)  # the other keyword arguments
    rope: dict[str, Any] | None = None
    real: Tensor | None = None  # which of the first output's tokens are not padding
    precision: str = "bf16"
    recipe: str | None = None
    recipe_options: dict[str, Any] = field(default_factory=dict)
    microbatches: bool = False
    reentrant: bool | None = None  # None for no checkpoint

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def draw(self, **choices: list[Any]) -> None:
        self.options |= {name: self.pick(*values) for name, values in choices.items()}

    def values(self, name: str, shape: tuple[int, ...], scale: float = 1.0) -> Tensor:
        """Bell-shaped, exact in BF16, and made of integers so that every machine draws the same."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
        return (torch.randint(-1024, 1025, (3, *shape), generator=generator).sum(0) * (scale / 1024)).bfloat16().float()

    def __str__(self) -> str:
        arguments = {name: "..." if torch.is_tensor(each) else each for name, each in self.arguments.items()}
        shown = self.options | arguments | self.extras | self.recipe_options
        shown |= {"rope": self.rope, "microbatches": self.microbatches, "reentrant": self.reentrant}
        listed = ", ".join(f"{name}={each}" for name, each in shown.items() if "_mask" not in name[-5:])
        return f"{self.layer}{self.sizes} {self.precision} {self.recipe}: {listed}"


def norm(case: Case) -> None:
    case.layer, case.sizes = case.pick("LayerNorm", "RMSNorm"), (case.pick(HIDDEN, 400),)
    case.inputs = {"x": (TOKENS, BATCH, *case.sizes)}
    case.draw(eps=[1e-5, 1e-2], zero_centered_gamma=[False, True])


def linear(case: Case) -> None:
    case.layer, case.sizes = case.pick("Linear", "LayerNormLinear"), (case.pick(HIDDEN, 384), 384)
    case.inputs = {"x": (*case.pick((TOKENS, BATCH), (3 * TOKENS,)), case.sizes[0])}
    if case.chance(0.3):
        case.draw(parameters_split=[("a", "b", "c"), {"wide": 256, "narrow": 128}])
    else:
        case.draw(delay_wgrad_compute=[False, False, True], fuse_wgrad_accumulation=[False, True])
    case.draw(bias=[True, True, False], return_bias=[False, True])
    if case.layer == "LayerNormLinear":
        draw_norm(case)
        case.draw(return_layernorm_output=[False, True])


def mlp(case: Case) -> None:
    case.layer, case.sizes, case.inputs = "LayerNormMLP", (HIDDEN, 256), {"x": (TOKENS, HIDDEN)}
    draw_norm(case)
    case.draw(activation=[*SMOOTH, "relu", "reglu", "clamped_swiglu", "clamped_swiglu"], bias=[True, False])
    case.draw(return_bias=[False, True], return_layernorm_output=[False, True], fuse_wgrad_accumulation=[False, True])
    if case.options["activation"] == "clamped_swiglu":
        case.draw(activation_params=[None, {"limit": 2.0, "alpha": 1.5}])
    case.options |= case.pick({}, {}, {"checkpoint": True}, {"delay_wgrad_compute": True})


def dot_product(case: Case) -> None:
    heads, groups, size = case.pick(*HEADS)
    cross, layout = case.chance(0.3), case.pick("sbhd", "bshd")
    layout = "thd" if not cross and case.chance(0.2) else layout
    keys = tokens_in(layout, ENCODER_TOKENS if cross else TOKENS)
    case.layer, case.sizes = "DotProductAttention", (heads, size)
    case.inputs = {"q": (*tokens_in(layout), heads, size), "k": (*keys, groups, size), "v": (*keys, groups, size)}
    case.options |= {"num_gqa_groups": groups, "qkv_format": layout, "attention_type": "cross" if cross else "self"}
    case.draw(softmax_scale=[None, 0.1])
    case.options["attn_mask_type"] = draw_mask(case, layout, cross)
    draw_scores(case, heads, layout, cross)


def multihead(case: Case) -> None:
    cross = case.chance(0.3)
    heads, layout = draw_heads(case, "qkv_format", cross)
    case.layer, case.sizes = "MultiheadAttention", (HIDDEN, heads)
    case.options |= {"attention_type": "cross" if cross else "self", "attn_mask_type": draw_mask(case, layout, cross)}
    case.draw(input_layernorm=[False, True], return_bias=[False, True])
    if case.options["input_layernorm"]:
        case.draw(return_layernorm_output=[False, True])
    draw_scores(case, heads, layout, cross)


def transformer(case: Case) -> None:
    decoder = case.chance(0.3)
    heads, layout = draw_heads(case, "attn_input_format", decoder)
    case.layer, case.sizes = "TransformerLayer", (HIDDEN, 512, heads)
    case.options |= {"hidden_dropout": 0.0, "self_attn_mask_type": draw_mask(case, layout, False)}
    case.draw(activation=SMOOTH)
    residuals = [{}, {}, {"output_layernorm": True}, {"apply_residual_connection_post_layernorm": True}]
    if decoder:
        case.options |= {"layer_type": "decoder"} | case.pick(*residuals)
        case.options["enc_dec_attn_mask_type"] = draw_mask(case, layout, True, "enc_dec_attn_mask")
    else:
        case.options |= case.pick(*residuals, {"parallel_attention_mlp": True})
        draw_scores(case, heads, layout, False)


def llama_with_fp8_attention(case: Case) -> None:
    """Within the little that Transformer Engine's FP8 attention covers on Hopper."""
    case.layer, case.sizes, case.inputs = "TransformerLayer", (HIDDEN, 512, 2), {"x": (TOKENS, BATCH, HIDDEN)}
    case.options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "normalization": "RMSNorm", "bias": False}
    case.draw(num_gqa_groups=[1, 2], activation=["swiglu"], fuse_qkv_params=[False, True])
    case.rope, case.recipe, case.recipe_options = {"dim": 128}, "DelayedScaling", {"fp8_dpa": True}


def tokens_in(layout: str, tokens: int = TOKENS) -> tuple[int, ...]:
    return {"sbhd": (tokens, BATCH), "bshd": (BATCH, tokens), "thd": (BATCH * tokens,)}[layout]


def draw_norm(case: Case) -> None:
    case.draw(normalization=["LayerNorm", "RMSNorm"], zero_centered_gamma=[False, True])


def draw_heads(case: Case, layout_option: str, encoder: bool) -> tuple[int, str]:
    heads, groups, size = case.pick(*HEADS)
    layout = "thd" if not encoder and case.chance(0.2) else case.pick("sbhd", "bshd")
    case.inputs = {"x": (*tokens_in(layout), HIDDEN)}
    if encoder:
        case.extras["encoder_output"] = (*tokens_in(layout, ENCODER_TOKENS), HIDDEN)
    case.options |= {"num_gqa_groups": groups, "kv_channels": size, "attention_dropout": 0.0, layout_option: layout}
    draw_norm(case)
    case.draw(bias=[True, False], fuse_qkv_params=[False, True], qkv_weight_interleaved=[True, False])
    if case.options["fuse_qkv_params"]:
        case.draw(fuse_wgrad_accumulation=[False, False, True])
    if case.chance(0.4):
        case.draw(qk_norm_type=["RMSNorm", "LayerNorm", "L2Normalization"], qk_norm_before_rope=[False, True])
    if case.chance(0.5):
        case.rope = {"dim": size, "rotary_percent": case.pick(1.0, 0.5), "interleaved": case.chance(0.3)}
        case.options["rotary_pos_interleaved"] = case.rope["interleaved"]
    return heads, layout


def draw_mask(case: Case, layout: str, cross: bool, argument: str = "attention_mask") -> str:
    """Adds the arguments that the mask needs, and returns its type."""
    if layout == "thd":
        ends = torch.tensor(DOCUMENTS, dtype=torch.int32)
        case.arguments |= {"cu_seqlens_q": ends, "cu_seqlens_kv": ends, "max_seqlen_q": 128, "max_seqlen_kv": 128}
        kind = case.pick("padding", "padding_causal")
    elif cross:
        kind = case.pick("no_mask", "padding", "causal_bottom_right")
    else:
        kind = case.pick("causal", "causal", "no_mask", "padding", "padding_causal", "arbitrary")
    if "padding" in kind and layout != "thd":
        queries = torch.arange(TOKENS) >= torch.tensor([[TOKENS], [83]])
        keys = torch.arange(ENCODER_TOKENS) >= torch.tensor([[101], [ENCODER_TOKENS]])
        case.arguments[argument] = (queries[:, None, None], keys[:, None, None]) if cross else queries[:, None, None]
        case.real = ~(queries.T if layout == "sbhd" else queries)[..., None]
    if kind == "arbitrary":
        case.arguments[argument] = (case.values("mask", (BATCH, 1, TOKENS, TOKENS)) > 0) & ~torch.eye(TOKENS).bool()
    elif argument == "attention_mask" and case.chance(0.25):
        # Each real query must see a key. If not, Transformer Engine's unfused backend gives it the mean of all values.
        case.arguments["window_size"] = (40, 0 if "causal" in kind else 32 if cross else 16)
    return kind


def draw_scores(case: Case, heads: int, layout: str, cross: bool) -> None:
    kind = case.pick("plain", "plain", "plain", "sink", "softcap", "alibi", "pre_scale_bias", "post_scale_bias")
    if kind == "sink":
        case.draw(softmax_type=["off-by-one", "learnable"])
    elif kind == "softcap":
        case.options["softcap"] = 2.0
    elif kind == "alibi" and layout != "thd" and not cross:
        case.arguments["core_attention_bias_type"] = kind
        if heads == 4:  # Transformer Engine keeps slopes that it was given, for later layers with as many heads
            case.arguments["alibi_slopes"] = torch.tensor([0.5, 0.125, 0.25, 0.03125])
    elif "bias" in kind and layout != "thd":
        case.arguments["core_attention_bias_type"] = kind
        leading = case.pick((1, heads), (BATCH, heads), (BATCH, 1))
        case.extras["core_attention_bias"] = (*leading, TOKENS, ENCODER_TOKENS if cross else TOKENS)


KINDS: list[Callable[[Case], None]] = [norm, llama_with_fp8_attention]
KINDS += [linear, mlp, dot_product, multihead, transformer] * 3 + [transformer]


def case_of(seed: int) -> Case:
    case, kind = Case(seed), KINDS[seed % len(KINDS)]
    kind(case)
    case.precision = case.pick("bf16", "bf16", "bf16", "fp16", "bf16" if kind is dot_product else "amp")
    if kind in (norm, dot_product, llama_with_fp8_attention):
        return case
    case.recipe, case.microbatches = case.pick(None, *RECIPES), case.chance(0.25)
    if case.recipe == "DelayedScaling":
        case.recipe_options = {"margin": case.pick(0, 1), "amax_compute_algo": case.pick("max", "most_recent")}
    if case.recipe and case.chance(0.3):
        case.recipe_options["fp8_format"] = case.pick("E4M3", "HYBRID")
    if kind in (multihead, transformer) and not case.microbatches and case.chance(0.25):
        # A parameter that a plain reentrant checkpoint returns becomes its own source, and the backward never ends.
        case.reentrant = case.pick(False, True) and not case.options.get("return_bias")
    return case


def build(case: Case, dtype: torch.dtype) -> nn.Module:
    placement = {} if case.layer == "DotProductAttention" else {"params_dtype": dtype, "device": DEVICE}
    layer: nn.Module = getattr(te, case.layer)(*case.sizes, **case.options, **placement).to(DEVICE)
    for name, parameter in layer.named_parameters():
        values = case.values(name, parameter.shape, parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.25)
        if parameter.ndim == 1 and "weight" in name:  # of a norm, which starts at 0 or 1
            values = (values + parameter.detach().cpu()).bfloat16()
        parameter.detach().copy_(values)
        if parameter.ndim == 2 and case.options.get("fuse_wgrad_accumulation"):
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)  # type: ignore[attr-defined]
    return layer


def on_device(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(on_device, value))
    return value.to(DEVICE) if torch.is_tensor(value) else value


def step(case: Case, layer: nn.Module, precision: str, scaling: Any, first: bool) -> dict[str, Tensor]:
    shapes = case.inputs | case.extras
    leaves = {name: case.values(name, shapes[name]).to(DEVICE, DTYPES[precision]).requires_grad_() for name in shapes}
    leading = [leaves[name] for name in case.inputs]
    arguments = {name: on_device(each) for name, each in case.arguments.items()}
    arguments |= {name: leaves[name] for name in case.extras}
    if case.rope:
        arguments["rotary_pos_emb"] = te.RotaryPositionEmbedding(**case.rope)(ENCODER_TOKENS).to(DEVICE)
    if case.microbatches:
        arguments["is_first_microbatch"] = first
    layer.zero_grad()
    amp = torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "amp")
    with amp, te.autocast(enabled=scaling is not None, recipe=scaling):
        if case.reentrant is None:
            result = layer(*leading, **arguments)
        else:
            result = te.checkpoint(layer, *leading, use_reentrant=case.reentrant, **arguments)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if case.real is not None:
        outputs[0] = outputs[0].where(case.real.to(DEVICE), 0)
    results = {f"output {at}": each for at, each in enumerate(outputs) if each is not None and each.numel()}
    torch.autograd.backward([*results.values()], [case.values(name, y.shape).to(y) for name, y in results.items()])
    if case.options.get("delay_wgrad_compute"):
        layer.backward_dw()  # type: ignore[operator]
    for name, leaf in (leaves | dict(layer.named_parameters())).items():
        gradient = getattr(leaf, "main_grad", leaf.grad)
        assert gradient is not None, f"{name} has no gradient"
        results[f"gradient of {name}"] = gradient
    return {name: each.detach().cpu().clone() for name, each in results.items()}


def run(case: Case, exact: bool) -> dict[str, Tensor]:
    """The second of two steps, by when delayed scaling has its scales. `exact` is FP32 throughout."""
    precision, scaling = "fp32" if exact else case.precision, None
    if case.recipe and not exact:
        options = dict(case.recipe_options)
        if "fp8_format" in options:
            options["fp8_format"] = recipe.Format[options["fp8_format"]]
        scaling = getattr(recipe, case.recipe)(**options)
    layer = build(case, DTYPES[precision])
    step(case, layer, precision, scaling, first=True)
    return step(case, layer, precision, scaling, first=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a file for each seed")
    parser.add_argument("seeds", type=int, nargs="*")
    args = parser.parse_args()
    # Gives autograd's thread a CUDA context, without which Transformer Engine's first backward may fail.
    torch.ones(1, device=DEVICE, requires_grad=True).exp().backward()
    for seed in args.seeds:
        case = case_of(seed)
        results: dict[str, Any] = {"case": str(case), "fp8": case.recipe is not None}
        try:
            results["exact"] = run(case, exact=True)
            results["rounded"] = run(case, exact=False)
        except Exception:
            results["error"] = traceback.format_exc(limit=-4)
        torch.save(results, args.folder / f"{seed}.part")
        (args.folder / f"{seed}.part").rename(args.folder / f"{seed}.pt")


if __name__ == "__main__":
    main()
