"""A small Llama-style layer, and a few optimizer steps whose every result is kept."""

import torch

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.quantization.model import randn, snapshot

TOKENS, HIDDEN, HEAD = 96, 128, 64
DELAYED = DelayedScaling(amax_history_len=4)
RECIPES = {
    "delayed": DELAYED,
    "current": Float8CurrentScaling(),
    "block": Float8BlockScaling(),
    "delayed+attention": DelayedScaling(amax_history_len=4, fp8_dpa=True),
    "current+attention": Float8CurrentScaling(fp8_dpa=True),
}


def llama(device, seed=1, **options):
    torch.manual_seed(seed)
    plain = {"normalization": "RMSNorm", "bias": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    shape = {"num_gqa_groups": 2, "kv_channels": HEAD, "activation": "swiglu", "fuse_qkv_params": True}
    layer = te.TransformerLayer(HIDDEN, 256, 4, params_dtype=torch.bfloat16, device=device, **plain | shape | options)
    for parameter in layer.parameters():
        if options.get("fuse_wgrad_accumulation") and parameter.dim() == 2:
            parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
    return layer


def rotary(device, tokens=TOKENS):
    return {"rotary_pos_emb": te.RotaryPositionEmbedding(HEAD)(tokens).to(device)}


def batch(device, seed):
    """An input whose range changes with the seed, so that a stale scale shows, and its output's gradient."""
    x, dy = (randn(2, TOKENS, 2, HIDDEN, device=device, seed=seed, gain=1.7 ** (seed % 3))).bfloat16()
    return x.clone().requires_grad_(), dy


def fp8(recipe):
    return te.autocast(recipe is not None, recipe=recipe)


@torch.no_grad()
def descend(model):
    """One step of gradient descent. Returns the gradients."""
    gradients = {}
    for name, parameter in model.named_parameters():
        gradients[name] = getattr(parameter, "main_grad", parameter.grad).clone()
        parameter.sub_(gradients[name], alpha=2e-4)
        parameter.grad = None
    return gradients


def train(model, forward, recipe, device, steps=4, microbatches=1, seed=0):
    """`forward` takes the input and the number of its microbatch."""
    torch.manual_seed(2)
    results = {}
    for step in range(steps):
        for microbatch in range(microbatches):
            x, dy = batch(device, seed + step * microbatches + microbatch)
            with fp8(recipe):
                y = forward(x, microbatch)
            results[f"step {step}.{microbatch} output"] = y.detach().clone()
            y.backward(dy)
            results[f"step {step}.{microbatch} input gradient"] = x.grad.clone()
        results |= {f"step {step} gradient of {name}": value for name, value in descend(model).items()}
    return results | snapshot(model)


def differences(got, want, limit=0):
    """The first few results that are not finite, or are off by more than `limit`, with their errors."""
    assert got.keys() == want.keys()
    errors = {key: error(got[key], want[key]) for key in want if limit or not same_bits(got[key], want[key])}
    wrong = [f"{key}: {value:.3g}" for key, value in errors.items() if not (limit and value <= limit)]
    return (wrong + [f"{key} is not finite" for key in want if not want[key].isfinite().all()])[:5]
