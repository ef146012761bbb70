"""Calls of attention, as models make them, for any library with Transformer Engine's API."""

import itertools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

Options = dict[str, Any]


class Case(NamedTuple):
    title: str
    tokens: int  # in each entry
    batch: int = 1
    heads: tuple[int, int] = (32, 8)
    channels: tuple[int, int] = (128, 128)
    causal: bool = True
    window: int = 0
    lengths: tuple[int, int] | None = None  # the range of the packed documents', or of a batch's entries before padding
    qkv_format: str = "bshd"
    extra: str = ""  # a key of `extras`

    def __str__(self) -> str:
        return self.title or ", ".join(filter(None, self._described()))

    def _described(self) -> list[str]:
        sizes = (
            f"{self.batch} x {self.tokens} {self.qkv_format}",
            "{}/{} heads of {}/{}".format(*self.heads, *self.channels),
        )
        lengths = "lengths of {} to {}".format(*self.lengths) if self.lengths else ""
        return [*sizes, "causal" * self.causal, f"window {self.window}" * bool(self.window), lengths]

    def shrunk(self) -> "Case":
        """For a CPU."""
        lengths = self.lengths and (8, 24)
        return self._replace(
            tokens=24, batch=min(self.batch, 2), heads=(2, 1), window=min(self.window, 8), lengths=lengths
        )

    def tensors(self, device: str) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        tokens = {"bshd": (self.batch, self.tokens), "sbhd": (self.tokens, self.batch), "thd": (self.tokens,)}
        (heads, kv_heads), (keys, values) = self.heads, self.channels
        shapes = (heads, keys), (kv_heads, keys), (kv_heads, values), (heads * values,)
        return [torch.randn(*tokens[self.qkv_format], *shape, device=device, dtype=torch.bfloat16) for shape in shapes]

    def options(self, device: str) -> tuple[Options, Options]:
        """The arguments of the layer, and of its call."""
        mask = "_".join(["padding"] * bool(self.lengths) + ["causal"] * self.causal) or "no_mask"
        layer: Options = {"num_attention_heads": self.heads[0], "num_gqa_groups": self.heads[1]}
        layer |= {"kv_channels": self.channels, "qkv_format": self.qkv_format, "attn_mask_type": mask}
        layer |= {"window_size": (self.window - 1, 0 if self.causal else self.window - 1)} if self.window else {}
        more_for_layer, call = self._extras(device)
        return layer | more_for_layer, call | self._padding(device)

    def _padding(self, device: str) -> Options:
        if self.lengths is None:
            return {}
        draw = random.Random(0)
        lengths = (draw.randint(*self.lengths) for _ in itertools.count())
        if self.qkv_format != "thd":
            ends = torch.tensor([next(lengths) for _ in range(self.batch)], device=device)
            return {"attention_mask": torch.arange(self.tokens, device=device) >= ends.view(-1, 1, 1, 1)}
        starts = itertools.takewhile(self.tokens.__gt__, itertools.accumulate(lengths, initial=0))
        bounds = torch.tensor([*starts, self.tokens], device=device, dtype=torch.int32)
        longest = int(bounds.diff().max())
        return {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "max_seqlen_q": longest, "max_seqlen_kv": longest}

    def _extras(self, device: str) -> tuple[Options, Options]:
        def scores(*leading: int) -> Tensor:
            return torch.randn(*leading, self.tokens, self.tokens, device=device, dtype=torch.bfloat16)

        match self.extra.split():
            case ["dropout"]:
                return {"attention_dropout": 0.1}, {}
            case ["sinks"]:
                return {"softmax_type": "learnable"}, {}
            case ["softcap"]:
                return {"softcap": 30.0}, {}
            case ["alibi"]:
                return {}, {"core_attention_bias_type": "alibi"}
            case ["arbitrary"]:
                return {"attn_mask_type": "arbitrary"}, {"attention_mask": scores(self.batch, 1) > 0}
            case [state, kind]:
                bias = scores(1, self.heads[0]).requires_grad_(state == "trained")
                return {}, {"core_attention_bias_type": kind, "core_attention_bias": bias}
        return {}, {}


MODELS = [
    Case("causal 2k", 2048),
    Case("causal 8k", 8192),
    Case("causal 32k", 32768),
    Case("unmasked 16k", 16384, causal=False),
    Case("32k in documents of 200 to 8k", 32768, lengths=(200, 8192), qkv_format="thd"),
    Case("16k in documents under 1k", 16384, lengths=(64, 1024), qkv_format="thd"),
    Case("a window of 4k in 32k", 32768, window=4096),
    Case("a padded encoder, 64 x 512, heads of 64", 512, 64, (16, 16), (64, 64), False, lengths=(128, 512)),
    Case("heads of 256, 8k", 8192, heads=(16, 8), channels=(256, 256)),
    Case("heads of 192/128, 8k", 8192, heads=(32, 32), channels=(192, 128)),
    Case("heads of 64 with sinks, 16k", 16384, heads=(64, 8), channels=(64, 64), extra="sinks"),
]
_EXTRAS = {
    "dropout": "dropout",
    "ALiBi": "alibi",
    "a soft cap": "softcap",
    "a fixed bias": "fixed post_scale_bias",
    "a trained bias": "trained post_scale_bias",
    "a trained pre-scale bias": "trained pre_scale_bias",
    "an arbitrary mask": "arbitrary",
}
SCORES = [Case(f"{title}, 2 x 4k", 4096, 2, qkv_format="sbhd", extra=extra) for title, extra in _EXTRAS.items()]


def random_case(draw: random.Random) -> Case:
    qkv_format, group = draw.choice(["bshd", "sbhd", "thd"]), draw.choice([1, 2, 4, 8])
    kv_heads = draw.choice([each for each in (1, 2, 4, 5, 8, 12, 16, 32) if 4 <= each * group <= 64])
    channels = draw.choice([(size, size) for size in (64, 64, 80, 96, 128, 128, 128, 256)] + [(192, 128)])
    total, longest = draw.randint(4096, 24576), round(2 ** draw.uniform(8, 14))
    longest, causal = min(longest, total), draw.random() < 0.7
    window = draw.choice([128, 512, 1024, 4096]) if causal and draw.random() < 0.3 else 0
    lengths = (longest // 8, longest) if qkv_format == "thd" or draw.random() < 0.3 else None
    tokens, batch = (total, 1) if qkv_format == "thd" else (longest, total // longest)
    return Case(
        "",
        tokens,
        batch,
        (kv_heads * group, kv_heads),
        channels,
        causal,
        window * (window < longest),
        lengths,
        qkv_format,
    )
