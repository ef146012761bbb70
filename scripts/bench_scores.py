"""Times BF16 attention with a bias, ALiBi, a soft cap or an arbitrary mask, beside Transformer Engine."""

import importlib
from functools import partial
from typing import Any

import timing
import torch
from contenders import OURS, TE, Contender, Field, argument_parser
from torch import Tensor, nn

BATCH, HEADS, KV_HEADS, CHANNELS = 2, 32, 8, 128
CONTENDERS = [Contender("distfp8", OURS[0]), Contender("TE", TE[0])]

Options = dict[str, Any]


def cases(field: Field, tokens: int) -> dict[str, tuple[Options, Options]]:
    """The arguments of the layer, and of its call."""
    bias, hidden = field.random(1, HEADS, tokens, tokens), field.random(BATCH, 1, tokens, tokens) > 0
    late = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    trained = late | {"core_attention_bias": bias.clone().requires_grad_()}
    return {
        "causal": ({}, {}),
        "with ALiBi": ({}, {"core_attention_bias_type": "alibi"}),
        "with a fixed bias": ({}, late),
        "with a trained bias": ({}, trained),
        "with a trained pre-scale bias": ({}, trained | {"core_attention_bias_type": "pre_scale_bias"}),
        "with a soft cap": ({"softcap": 30.0}, {}),
        "an arbitrary mask": ({"attn_mask_type": "arbitrary"}, {"attention_mask": hidden}),
    }


def step(layer: nn.Module, inputs: list[Tensor], grad: Tensor, arguments: Options) -> list[Tensor]:
    out, trained = layer(*inputs, **arguments), [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    return [out.detach(), *torch.autograd.grad(out, inputs + trained, grad)]


def main() -> None:
    field = Field(argument_parser(__doc__).parse_args(), CONTENDERS)
    tokens, names = 16 if field.smoke else 4096, [each.name for each in field.contenders]
    inputs = [field.random(tokens, BATCH, heads, CHANNELS).requires_grad_() for heads in (HEADS, KV_HEADS, KV_HEADS)]
    grad = field.random(tokens, BATCH, HEADS * CHANNELS)
    title = f"{BATCH} x {tokens} tokens, {HEADS} query and {KV_HEADS} KV heads of {CHANNELS}, forward plus backward"
    timing.print_table(title, ["", *(f"{name}, ms" for name in names), "largest difference"], [])
    for label, (options, arguments) in cases(field, tokens).items():
        steps = {}
        for each in field.contenders:
            make = importlib.import_module(str(each.library)).DotProductAttention
            layer = make(HEADS, CHANNELS, num_gqa_groups=KV_HEADS, **options).to(field.device)
            steps[each.name] = partial(step, layer, inputs, grad, arguments)
        pairs = zip(steps[names[0]](), steps[names[-1]]())
        apart = max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs)
        times = field.time(steps, timing.wall_clock, calls=5)
        timing.print_row([label, *(f"{times[name]:.2f}" for name in names), f"{apart:.3f}"])
    field.finish()


if __name__ == "__main__":
    main()
