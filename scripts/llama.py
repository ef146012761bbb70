"""Llama's layer, as the benchmarks build and step it. It uses the public API alone, and so serves any version."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

NVLINK = 350.0  # GB/s in each direction, as the emulated link is paced


class Shape(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    kv_heads: int


MODELS = {
    "1B": Shape(2048, 8192, 32, 8),
    "8B": Shape(4096, 14336, 32, 8),
    "70B": Shape(8192, 28672, 64, 8),
    "405B": Shape(16384, 53248, 128, 8),
    "tiny": Shape(256, 384, 4, 2),
}


def transformer_layer(te: ModuleType, shape: Shape, device: str, **options: Any) -> nn.Module:
    llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": shape.kv_heads}
    layout = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "params_dtype": torch.bfloat16}
    rest = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": device}
    return te.TransformerLayer(shape.hidden, shape.ffn, shape.heads, **llama | layout | rest | options)


def angles(size: int, tokens: int, device: str) -> Tensor:
    frequencies = 500_000.0 ** (-torch.arange(0, size, 2) / size)
    return torch.outer(torch.arange(tokens).float(), frequencies).repeat(1, 2)[:, None, None].to(device)


class Training:
    """Calling it runs some layers forward, inside an autocast, and backward. `group` splits them and their tokens."""

    def __init__(
        self,
        te: Any,
        shape: Shape,
        tokens: int,
        recipe: Any,
        device: str,
        depth: int = 1,
        group: Any = None,
        **options: Any,
    ) -> None:
        self._ranks = 1 if group is None else group.size()
        if group is not None:
            options |= {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
        self._layers = [transformer_layer(te, shape, device, **options) for _ in range(depth)]
        self._leaves = [parameter for layer in self._layers for parameter in layer.parameters()]
        self._te, self._recipe = te, recipe
        self._angles = angles(options.get("kv_channels", shape.hidden // shape.heads), tokens, device)
        self._data = torch.randn(2, tokens // self._ranks, 1, shape.hidden, device=device, dtype=torch.bfloat16)
        self.take(tokens)

    def take(self, tokens: int) -> None:
        """So many from now on, of those that it was made for."""
        x, self._grad = self._data[:, : tokens // self._ranks]
        self._x = x.detach().requires_grad_()

    def __call__(self) -> None:
        y = self._x
        with self._te.autocast(recipe=self._recipe):
            for layer in self._layers:
                y = layer(y, rotary_pos_emb=self._angles)
        y.backward(self._grad)
        for leaf in (self._x, *self._leaves):
            leaf.grad = None
