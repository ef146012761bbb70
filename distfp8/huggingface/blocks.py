"""A transformers decoder block as three dense blocks and one attention, on the model's own parameters.

A mixture of experts takes the last one's place, with its own forward, in which its converted layers run.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from distfp8.attention.dot_product import DotProductAttention
from distfp8.context_parallel import shards
from distfp8.functional import qk_norm
from distfp8.functional.collectives import joined, parted
from distfp8.functional.dense_config import Skip
from distfp8.functional.norm import Norm, normalize
from distfp8.functional.rope import angles_for, split_for_norms
from distfp8.huggingface.attention import layer_for, mask_keywords
from distfp8.huggingface.families import Family
from distfp8.huggingface.forwards import below, is_watched
from distfp8.huggingface.linears import Gemm, can_fuse, project, summed
from distfp8.huggingface.masks import Shard, Visible
from distfp8.kernels.rope import Angles, Parts
from distfp8.quantization.stack import autocast

PASS = "distfp8_pass"  # the keyword by which a decoder tells its blocks of it


@dataclass(eq=False)
class Pass:
    """What one forward of a decoder decided. A block that is recomputed gets it again.

    A compiled block makes its own angles, so that its graph is the same wherever it lies in the decoder.
    """

    unfused: set["Block"]  # as a rule none
    shape: tuple[int, int]  # the rows and the tokens that attention sees
    positions: int  # of the longest document
    shard: Shard
    scatters: int | None  # the tensor-parallel group, if its ranks split the tokens between blocks
    rotary: Any  # the decoder's module
    _tables: dict[str, Tensor] = field(default_factory=dict)
    _rotations: dict[str, Angles] = field(default_factory=dict)

    def angles(self, prefix: str) -> Tensor:
        """Not before the decoder has called its own module, whose frequencies may follow the batch's length."""
        kept = {} if is_dynamo_compiling() else self._tables
        if prefix not in kept:
            frequencies = getattr(self.rotary, f"{prefix}inv_freq").float()
            half = torch.arange(self.positions, device=frequencies.device)[:, None] * frequencies
            kept[prefix] = torch.cat([half, half], 1)[:, None, None]
            if not is_dynamo_compiling():
                shards.counting_tables.put(kept[prefix], None)
        return kept[prefix]

    def rotation(self, prefix: str, heads: Tensor) -> Angles:
        """The `angles`, with each token's row."""
        kept = {} if is_dynamo_compiling() else self._rotations
        if prefix not in kept:
            table = self.angles(prefix)
            kept[prefix] = angles_for(heads, heads.shape[-1], table, "bshd", None, 1, 0, self.shard.layout)
        return kept[prefix]


class Block:
    def __init__(self, module: Any, family: Family, rotary: nn.Module) -> None:
        attention = module.self_attn
        self.module, self.family, self._activation = module, family, family.activation_of(module)
        self._after = [getattr(module, name) for name in family.after] or [None, None]
        self.layer_type = None if hasattr(rotary, "inv_freq") else attention.layer_type
        self._prefix = "" if self.layer_type is None else f"{self.layer_type}_"
        self.heads = attention.config.num_attention_heads, attention.config.num_key_value_heads  # of this rank
        self.kind = type(module), self.layer_type, family  # blocks of one kind compute alike
        self._recognised = self._parts()

    def gemms(self, scatters: int | None = None) -> list[Gemm]:
        """As they are now, since adapters may come later."""
        attention, mlp, family = self.module.self_attn._modules, self.module.mlp._modules, self.family
        names: Any = ("qkv", attention, family.qkv), ("proj", attention, ["o_proj"])
        names += () if family.mixture else (("fc1", mlp, family.gate_up), ("fc2", mlp, ["down_proj"]))
        return [Gemm(name, [parent[each] for each in own], scatters) for name, parent, own in names]

    def _parts(self) -> list[nn.Module]:
        """Apart from the linears."""
        parents = [self.module, self.module.self_attn] + ([] if self.family.mixture else [self.module.mlp])
        return [each for parent in parents for name, each in parent._modules.items() if not name.endswith("_proj")]

    def can_fuse(self, watched: bool = True) -> bool:
        """Whether it is as it was recognised, and nothing would miss the calls of its parts, if any is `watched`."""
        if self._parts() != self._recognised or not all(can_fuse(e) for gemm in self.gemms() for e in gemm.linears):
            return False
        called = [self.module.mlp, *below(self.module.mlp)] if self.family.mixture else []
        parts = [each for each in below(self.module) if each not in called]
        return not any(["forward" in vars(each) or (watched and is_watched(each)) for each in parts])

    def __call__(self, own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        run = kwargs.pop(PASS, None)
        if run is None or (run.unfused and self in run.unfused):  # to look a block up ties a compiled graph to it
            return own(*args, **kwargs)
        return self._fused(args[0], kwargs["attention_mask"], run)

    def _fused(self, x: Tensor, visible: Visible, run: Pass) -> Tensor:
        module, scatters = self.module, run.scatters
        if scatters is not None and x.dim() == 3:  # only the first block gets all the tokens
            x = parted(x.flatten(0, 1), scatters)
        (qkv, out, *mlp), norms = self.gemms(scatters), self._norms(scatters)
        mixed, x = project(x, qkv, norm=norms[module.input_layernorm], skip=Skip.FORK)
        heads = self._attend(mixed if scatters is None else mixed.unflatten(0, run.shape), visible, run)
        del mixed
        heads, alike = heads if scatters is None else heads.flatten(0, 1), heads.dtype == x.dtype
        if (after := self._active(0)) is None and alike:
            x = project(heads, out, addend=x)
        else:
            x = self._added(x, project(heads, out), norms.get(after, after))
        norm, after = norms[getattr(module, self.family.mlp_norm)], self._active(1)
        if self.family.mixture:
            return x + self._mixed(normalize(x, norm), run)
        if after is None and alike:
            return project(x, *mlp, norm=norm, activation=self._activation, skip=Skip.ADD)
        y, x = project(x, *mlp, norm=norm, activation=self._activation, skip=Skip.FORK)
        return self._added(x, y, norms.get(after, after))

    def _mixed(self, x: Tensor, run: Pass) -> Tensor:
        """The mixture sees all tensor-parallel ranks' tokens, and so does the loss that reads its router's logits."""
        out = self.module.mlp(x if run.scatters is None else joined(x, run.scatters).unflatten(0, run.shape))
        out = out[0] if self.family.scored else out
        return out if run.scatters is None else parted(out.flatten(0, 1), run.scatters)

    def _active(self, place: int) -> Any:
        after = self._after[place]
        return None if isinstance(after, nn.Dropout) and not (after.training and after.p) else after

    @staticmethod
    def _added(x: Tensor, y: Tensor, after: Norm | nn.Dropout | None) -> Tensor:
        if after is None:
            return x + y
        return x + (after(y) if isinstance(after, nn.Dropout) else normalize(y, after))

    def _norm(self, module: Any, weight: Tensor | None = None) -> Norm:
        eps = module.eps if self.family.zero_centered else module.variance_epsilon
        return Norm(module.weight if weight is None else weight, None, eps, self.family.zero_centered)

    def _norms(self, scatters: int | None) -> dict[Any, Norm]:
        """Those of the tokens between blocks, by module. One exchange sums all their gradients."""
        modules = [self.module.input_layernorm, getattr(self.module, self.family.mlp_norm)]
        modules += [each for each in self._after if each is not None and not isinstance(each, nn.Dropout)]
        weights: Any = [each.weight for each in modules]
        weights = weights if scatters is None else summed(torch.stack(weights), scatters).unbind()
        return {each: self._norm(each, weight) for each, weight in zip(modules, weights)}

    def last_norm(self, module: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Around the decoder's own, if that is of the same class as this block's."""
        norm = self._norm(module)
        return normalize(x, norm) if x.dtype == norm.weight.dtype else own(x)

    def _gain(self, run: Pass) -> tuple[float, bool]:
        """Some kinds of rotation also lengthen the channels that they turn. Also whether that leaves others out."""
        gain = getattr(run.rotary, f"{self._prefix}attention_scaling") ** 2
        frequencies, head_dim = getattr(run.rotary, f"{self._prefix}inv_freq"), self.module.self_attn.head_dim
        return gain, gain != 1 and 2 * len(frequencies) < head_dim

    def attention(self, run: Pass) -> DotProductAttention:
        """The first call for each way of splitting builds it, which the compiler cannot."""
        attention, (heads, groups), (_, *split) = self.module.self_attn, self.heads, run.shard
        head_dim, (gain, partly) = attention.head_dim, self._gain(run)
        softcap = attention.attn_logit_softcapping if self.family.caps else None
        dropout = attention.attention_dropout if attention.training else 0.0
        scale = attention.scaling * (1 if partly else gain)
        return layer_for(attention, (heads, head_dim, groups, head_dim, scale, softcap, *split), dropout)

    def _attend(self, mixed: Tensor, visible: Visible, run: Pass) -> Tensor:
        attention, (heads, groups), layout = self.module.self_attn, self.heads, run.shard.layout
        layer, table, (gain, partly) = self.attention(run), run.angles(self._prefix), self._gain(run)
        head_dim, width, sinks = attention.head_dim, table.shape[-1], attention.sinks if self.family.sinks else None
        keywords = mask_keywords(visible) | ({} if layout is None else {"layout": layout})
        if not (self.family.qk_norm or partly):
            return layer._attend(mixed, None, None, None, keywords, table, False, 1, sinks)
        parts, mixed = Parts(1, 1, False, (heads, groups, groups)), mixed.unflatten(-1, (-1, head_dim))
        norms = [self._norm(attention.q_norm), self._norm(attention.k_norm)] if self.family.qk_norm else []
        if norms and qk_norm.can_fuse(mixed, norms, angles := run.rotation(self._prefix, mixed)):
            q, k, v = qk_norm.normed_heads(mixed, parts.heads, 1, norms, angles)
            return layer._attend(q, k, v, None, keywords, sinks=sinks)
        q, k, v = split_for_norms(mixed, parts, [])
        q, k = map(normalize, (q, k), norms) if norms else (q, k)
        q = torch.cat([q[..., :width] * gain, q[..., width:]], -1) if partly else q
        return layer._attend(q, k, v, None, keywords, table, sinks=sinks)

    @torch.no_grad()
    def agrees(self, rotary: nn.Module) -> bool:
        """With the module's own forward, unquantized, on a few tokens. Only the update counts, and not the residual."""
        module, weight, tokens = self.module, self.module.input_layernorm.weight, 16
        x = torch.randn(1, tokens, len(weight), generator=torch.Generator().manual_seed(0), device="cpu")
        x, positions = (x / 64).to(weight), torch.arange(tokens, device=weight.device)[None]
        rotary = copy.deepcopy(rotary)  # some remember the longest input
        turns = rotary(x, positions, *filter(None, [self.layer_type]))
        modes = {each: each.training for each in module.modules()}
        if self.family.mixture:  # both ways call it, and a rounding could send their tokens to different experts
            module.mlp.forward = lambda x: (x / 64, None) if self.family.scored else x / 64
        try:
            with autocast(enabled=False), torch.autocast(x.device.type, enabled=False):
                want = module.eval().forward(x, attention_mask=Visible(True), position_embeddings=turns).float()
                run = Pass(set(), (1, tokens), tokens, Shard(None, None, "p2p"), None, rotary)
                got = self._fused(x, Visible(True), run)
        finally:
            if self.family.mixture:
                del module.mlp.forward
            for each, training in modes.items():
                each.training = training
        rounding = torch.finfo(x.dtype).eps
        return bool((got - want).norm() <= max(2e-3, 8 * rounding) * (want - x).norm() + 2 * rounding * want.norm())
