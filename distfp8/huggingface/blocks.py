"""A transformers decoder block as three dense blocks and one attention, on the model's own parameters."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distfp8.functional.collectives import SumGradient, parted
from distfp8.functional.dense import LinearCall, dense
from distfp8.functional.dense_config import Skip
from distfp8.functional.inputs import compute_dtype
from distfp8.functional.norm import Norm, normalize
from distfp8.functional.rope import separated
from distfp8.huggingface.attention import layer_for, mask_keywords
from distfp8.huggingface.families import Family
from distfp8.huggingface.forwards import is_watched
from distfp8.huggingface.masks import Shard, Visible
from distfp8.kernels.rope import Parts
from distfp8.module.converted import ConvertedLinear
from distfp8.quantization.stack import autocast

PASS = "distfp8_pass"  # the keyword by which a decoder tells its blocks of it


@dataclass(eq=False)
class Pass:
    """What one forward of a decoder decided. A block that is recomputed gets it again."""

    fused: set["Block"]
    shape: tuple[int, int]  # the rows and the tokens that attention sees
    positions: int  # of the longest document
    shard: Shard
    scatters: int | None  # the tensor-parallel group, if its ranks split the tokens between blocks
    rotary: Any  # the decoder's module
    _tables: dict[str, Tensor] = field(default_factory=dict)

    def angles(self, prefix: str) -> Tensor:
        """Not before the decoder has called its own module, whose frequencies may follow the batch's length."""
        if prefix not in self._tables:
            frequencies = getattr(self.rotary, f"{prefix}inv_freq").float()
            half = torch.arange(self.positions, device=frequencies.device)[:, None] * frequencies
            self._tables[prefix] = torch.cat([half, half], 1)[:, None, None]
        return self._tables[prefix]

    def summed(self, parameter: Tensor) -> Tensor:
        """For one that acts on the tokens between blocks."""
        return parameter if self.scatters is None else SumGradient.apply(parameter, self.scatters)


class Block:
    def __init__(self, module: Any, family: Family, rotary: nn.Module) -> None:
        attention, mlp = module.self_attn, module.mlp
        self.module, self.family, self._activation = module, family, family.activation_of(module)
        self.qkv, self.out = [getattr(attention, name) for name in family.qkv], attention.o_proj
        self.gate_up, self.down = [getattr(mlp, name) for name in family.gate_up], mlp.down_proj
        self._after = [getattr(module, name) for name in family.after] or [None, None]
        self.layer_type = None if hasattr(rotary, "inv_freq") else attention.layer_type
        self._prefix = "" if self.layer_type is None else f"{self.layer_type}_"
        self.heads = attention.config.num_attention_heads, attention.config.num_key_value_heads  # of this rank
        self._members = self._present()

    def _present(self) -> list[tuple[nn.Module, type]]:
        return [(each, type(each)) for each in self.module.modules()][1:]

    def can_fuse(self) -> bool:
        """Whether it is as it was recognised, and nothing would miss the calls of its parts."""
        plain = all(type(each) is ConvertedLinear for each in (*self.qkv, self.out, *self.gate_up, self.down))
        members = self._present()
        touched = any(is_watched(each) or "forward" in vars(each) for each, _ in members)
        return plain and members == self._members and not touched

    def __call__(self, own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        run = kwargs.pop(PASS, None)
        if run is None or self not in run.fused:
            return own(*args, **kwargs)
        return self._fused(args[0], kwargs["attention_mask"], run)

    def _fused(self, x: Tensor, visible: Visible, run: Pass) -> Tensor:
        module, whole = self.module, run.scatters is None
        if run.scatters is not None and x.dim() == 3:  # only the first block gets all the tokens
            x = parted(x.flatten(0, 1), run.scatters)
        mixed, x = self._project(x, module.input_layernorm, run, Skip.FORK, ("qkv", self.qkv))
        heads = self._attend(mixed if whole else mixed.unflatten(0, run.shape), visible, run)
        del mixed
        heads, after = heads if whole else heads.flatten(0, 1), self._active(0)
        if after is None and heads.dtype == x.dtype:
            x = self._project(heads, None, run, Skip.NONE, ("proj", [self.out]), addend=x)
        else:
            x = self._added(x, self._project(heads, None, run, Skip.NONE, ("proj", [self.out])), after, run)
        norm, after = getattr(module, self.family.mlp_norm), self._active(1)
        linears = ("fc1", self.gate_up), ("fc2", [self.down])
        if after is None and heads.dtype == x.dtype:
            return self._project(x, norm, run, Skip.ADD, *linears)
        y, x = self._project(x, norm, run, Skip.FORK, *linears)
        return self._added(x, y, after, run)

    def _active(self, place: int) -> Any:
        after = self._after[place]
        return None if isinstance(after, nn.Dropout) and not (after.training and after.p) else after

    def _added(self, x: Tensor, y: Tensor, after: Any, run: Pass) -> Tensor:
        if after is None:
            return x + y
        return x + (after(y) if isinstance(after, nn.Dropout) else normalize(y, self._norm(after, run.summed)))

    def _norm(self, module: Any, summed: Callable[[Tensor], Tensor] = lambda weight: weight) -> Norm:
        eps = module.eps if self.family.zero_centered else module.variance_epsilon
        return Norm(summed(module.weight), None, eps, self.family.zero_centered)

    def _project(
        self, x: Tensor, norm: Any, run: Pass, skip: int, *linears: tuple[str, list[Any]], addend: Any = None
    ) -> Any:
        calls, first = tuple([_call(name, layers, run) for name, layers in linears]), linears[0][1][0]
        # Under torch.autocast the residual stream keeps its own dtype, so it passes the block by.
        passes = skip == Skip.FORK and compute_dtype(first, x, calls[0].weights[0], None) != x.dtype
        block = first._mode(), norm and self._norm(norm, run.summed), self._activation if len(calls) == 2 else None
        last_run = first._projections[0].last_run
        out = dense(first, x, calls, *block, addend, Skip.NONE if passes else skip, last_run=last_run)
        for layer in [layer for _, layers in linears for layer in layers][1:]:
            vars(layer._projections[0].last_run).update(vars(last_run))
        return (out, x) if passes else out

    def _attend(self, mixed: Tensor, visible: Visible, run: Pass) -> Tensor:
        attention, (heads, groups), (layout, *split) = self.module.self_attn, self.heads, run.shard
        angles, head_dim = run.angles(self._prefix), attention.head_dim
        q, runs = mixed, 1
        k: Any = None
        v: Any = None
        # Some kinds of rotation also lengthen the channels that they turn.
        gain, scale = getattr(run.rotary, f"{self._prefix}attention_scaling") ** 2, attention.scaling
        partly = gain != 1 and angles.shape[-1] < head_dim
        if self.family.qk_norm or partly:
            (q, k, v), runs = separated(mixed, None, None, Parts(1, 1, False, (heads, groups, groups)), []), 0
        if self.family.qk_norm:
            q, k = normalize(q, self._norm(attention.q_norm)), normalize(k, self._norm(attention.k_norm))
        if partly:
            q, gain = torch.cat([q[..., : angles.shape[-1]] * gain, q[..., angles.shape[-1] :]], -1), 1
        softcap = attention.attn_logit_softcapping if self.family.caps else None
        dropout = attention.attention_dropout if attention.training else 0.0
        layer = layer_for(attention, (heads, head_dim, groups, head_dim, scale * gain, softcap, *split), dropout)
        keywords = mask_keywords(visible) | ({} if layout is None else {"layout": layout})
        return layer._attend(q, k, v, None, keywords, angles, False, runs)

    @torch.no_grad()
    def agrees(self, rotary: nn.Module) -> bool:
        """With the module's own forward, unquantized, on a few tokens. Only the update counts, and not the residual."""
        module, weight, tokens = self.module, self.out.weight, 16
        x = torch.randn(1, tokens, len(weight), generator=torch.Generator().manual_seed(0), device="cpu")
        x, positions = (x / 64).to(weight), torch.arange(tokens, device=weight.device)[None]
        rotary = copy.deepcopy(rotary)  # some remember the longest input
        turns = rotary(x, positions, *filter(None, [self.layer_type]))
        modes = {each: each.training for each in module.modules()}
        try:
            with autocast(enabled=False), torch.autocast(x.device.type, enabled=False):
                want = module.eval().forward(x, attention_mask=Visible(True), position_embeddings=turns).float()
                run = Pass({self}, (1, tokens), tokens, Shard(None, None, "p2p"), None, rotary)
                got = self._fused(x, Visible(True), run)
        finally:
            for each, training in modes.items():
                each.training = training
        rounding = torch.finfo(x.dtype).eps
        return bool((got - want).norm() <= max(2e-3, 8 * rounding) * (want - x).norm() + 2 * rounding * want.norm())


def _call(name: str, layers: Sequence[Any], run: Pass) -> LinearCall:
    """Linears of one input as one GEMM, with the first one's scaling state."""
    found = [layer._projections[0].parameters(layer, True) for layer in layers]
    weights, biases = (tuple([part for each in found for part in each[i]]) for i in (0, 2))
    first = layers[0]
    parallel = first._parallel(first._projections[0])
    if parallel is not None:
        parallel = parallel._replace(sequence=run.scatters is not None, name=name)
        biases = biases if parallel.column else tuple(map(run.summed, biases))
    handle = first._projections[0].slots.handle
    return LinearCall(weights, None, biases, handle, parallel, first._is_fsdp_managed_module)
