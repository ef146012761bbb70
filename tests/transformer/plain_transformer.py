"""Attention and a transformer layer as dense formulas in plain PyTorch. Tensors have the batch first."""

import math

import torch
import torch.nn.functional as F


def usual_slopes(heads):
    """As the ALiBi paper's code derives them."""
    power = 2 ** math.floor(math.log2(heads))
    slopes = [2 ** (-8 * (i + 1) / power) for i in range(power)]
    return torch.tensor(slopes + [2 ** (-4 * (i + 1) / power) for i in range(0, 2 * (heads - power), 2)]).double()


def geometry(real_queries, real_keys, mask_type, window=None, bottom_right=None):
    """[batch, 1, queries, keys]: which keys each query sees, and how far away they are, counting real tokens."""
    if "causal" in mask_type:
        bottom_right, window = "bottom_right" in mask_type, ((window or (-1, 0))[0], 0)
    (left, right), down, across = window or (-1, -1), real_queries.cumsum(1), real_keys.cumsum(1)
    if bottom_right is None or bottom_right:
        down = down + across[:, -1:] - down[:, -1:]
    ahead = across[:, None, None] - down[:, None, :, None]
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return visible & real_queries[:, None, :, None] & real_keys[:, None, None], ahead.abs()


def attention(q, k, v, visible, distance, kind="no_bias", bias=None, slopes=None, cap=0.0, sinks=None):
    """The output with its heads merged, and each head's largest logit."""
    heads = q.shape[2]
    k, v = (tensor.repeat_interleave(heads // tensor.shape[2], 2) for tensor in (k, v))
    logits = (torch.einsum("bqhd,bkhd->bhqk", q, k) + (bias if kind == "pre_scale_bias" else 0)) / q.shape[3] ** 0.5
    logits = cap * torch.tanh(logits / cap) if cap else logits
    if kind == "post_scale_bias":
        logits = logits + bias
    if kind == "alibi":
        logits = logits - (usual_slopes(heads) if slopes is None else slopes)[..., None, None] * distance
    logits = logits.masked_fill(~visible, -1e300)
    extended = logits if sinks is None else torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], 3)
    weights = extended.softmax(3)[..., : k.shape[1]] * visible
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2), logits.amax((0, 2, 3))


def norm(x, weight, bias, eps):
    return (
        F.rms_norm(x, x.shape[-1:], weight, eps) if bias is None else F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    )


def rotated(t, table):
    angles, (a, b) = table[: t.shape[1], 0].double().cpu(), t.chunk(2, -1)
    return t * angles.cos() + torch.cat([-b, a], -1) * angles.sin()


class Plain:
    """A layer from its constructor's `options`, and parameters that it finds by Transformer Engine's names."""

    def __init__(self, layer, options):
        self.weights = {name: p.detach().cpu().double().requires_grad_() for name, p in layer.named_parameters()}
        self.get = options.get

    def normed(self, x, prefix):
        return norm(x, self.weights[prefix + "weight"], self.weights.get(prefix + "bias"), 1e-5)

    def linear(self, x, prefix):
        return F.linear(x, self.weights[prefix + "weight"], self.weights[prefix + "bias"])

    def projected(self, x, prefix, heads):
        """`heads` counts those of each part, by its name."""
        channels, groups = self.get("kv_channels"), self.get("num_gqa_groups")
        if prefix + "weight" not in self.weights:
            return [self.linear(x, f"{prefix}{part}_").unflatten(2, (-1, channels)) for part in heads]
        runs = groups if self.get("fuse_qkv_params") and self.get("qkv_weight_interleaved", True) else 1
        mixed = self.linear(x, prefix).unflatten(2, (runs, -1, channels))
        return [part.flatten(2, 3) for part in mixed.split([count // runs for count in heads.values()], 3)]

    def head_norm(self, t, prefix):
        kind, eps = self.get("qk_norm_type"), self.get("qk_norm_eps", 1e-6)
        if kind == "L2Normalization":
            return t / (t.square().sum(-1, keepdim=True) + eps).sqrt()
        bias = self.weights[prefix + "bias"] if kind == "LayerNorm" else None
        return t if kind is None else norm(t, self.weights[prefix + "weight"], bias, eps)

    def attended(self, prefix, x, encoded, seen, has_norm, table=None, **scoring):
        """The block's output, and its norm's."""
        queries, groups = {"query": self.get("num_attention_heads")}, self.get("num_gqa_groups")
        others = {"key": groups, "value": groups}
        names = ("qkv.", "layernorm_qkv.") if encoded is None else ("query_layer.", "layernorm_query.")
        first = prefix + names[has_norm]
        x = self.normed(x, first + "layer_norm_") if has_norm else x
        if encoded is None:
            q, k, v = self.projected(x, first, queries | others)
        else:
            (q,), (k, v) = self.projected(x, first, queries), self.projected(encoded, prefix + "key_value.", others)
        steps = [self.head_norm, lambda t, _: t if table is None else rotated(t, table)]
        for step in steps if self.get("qk_norm_before_rope") else steps[::-1]:
            q, k = step(q, prefix + "q_norm."), step(k, prefix + "k_norm.")
        sinks = self.weights.get(prefix + "core_attention.softmax_offset")
        sinks = q.new_zeros(q.shape[2]) if self.get("softmax_type") == "off-by-one" else sinks
        context, _ = attention(q, k, v, *seen, cap=self.get("softcap", 0.0), sinks=sinks, **scoring)
        return self.linear(context, prefix + "proj."), x

    def mlp(self, x):
        x = self.normed(x, "layernorm_mlp.layer_norm_")
        return self.linear(F.gelu(self.linear(x, "layernorm_mlp.fc1_"), approximate="tanh"), "layernorm_mlp.fc2_"), x

    def layer(self, x, seen, encoded=None, seen_across=None, **call):
        def added(x, out, normed):
            return out + (normed if self.get("apply_residual_connection_post_layernorm") else x)

        own = self.attended("self_attention.", x, None, seen, not self.get("output_layernorm"), **call)
        if self.get("parallel_attention_mlp"):
            return x + own[0] + self.mlp(x)[0]
        x = added(x, *own)
        if self.get("layer_type") == "decoder":
            x = added(x, *self.attended("inter_attention.", x, encoded, seen_across, True, **call))
        x = added(x, *self.mlp(x))
        return self.normed(x, "layernorm.") if self.get("output_layernorm") else x
