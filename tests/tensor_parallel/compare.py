"""Runs a layer sharded and whole, and lines their results up."""

import torch

import distfp8 as te
import userbuffers
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

RECIPES = {None: None, "current": Float8CurrentScaling(), "delayed": DelayedScaling(amax_history_len=4)}
RECIPES |= {"block": Float8BlockScaling(), "tall blocks": Float8BlockScaling(True, x_block_scaling_dim=2)}


def run(layer, x, dy, recipe=None, steps=None, **kwargs):
    """The output and all gradients; under delayed scaling, those of the second step."""
    for _ in range(steps or (2 if recipe == "delayed" else 1)):
        layer.zero_grad()
        leaf = x.detach().requires_grad_()
        with te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
            y = layer(leaf, **kwargs)
        y.backward(dy)
    return {"output": y.detach(), "input": leaf.grad} | {name: p.grad for name, p in layer.named_parameters()}


def seeded(build, **kwargs):
    """A bias of zero would hide being added once for each rank."""
    torch.manual_seed(1)
    layer = build(**kwargs)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.endswith("bias"):
                parameter.fill_(0.25)
    return layer


def shard_of(whole, parameter, sections, group):
    """This rank's part of a whole parameter's gradient, where `sections` are the sizes of its row blocks."""
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    dim = parameter.partition_dim
    blocks = whole.split([len(whole) * s // sum(sections) for s in sections]) if dim == 0 else [whole]
    return torch.cat([block.chunk(group.size(), dim)[group.rank()] for block in blocks])


def part(tensor, dim, group):
    return tensor if dim is None else tensor.tensor_split(group.size(), dim)[group.rank()]


def errors(sharded, got, want, group, in_dim, out_dim, sections=None):
    """Each result's error over the whole group. `in_dim` and `out_dim` are where activations are split."""
    pairs = {
        "output": (got["output"], part(want["output"], out_dim, group)),
        "input": (got["input"], part(want["input"], in_dim, group)),
    }
    for name, parameter in sharded.named_parameters():
        if not name.endswith("key_bias"):  # its gradient is zero but for rounding
            partial = getattr(parameter, "sequence_parallel", False)
            mine = userbuffers.all_reduce(got[name], group) if partial else got[name]
            pairs[name] = (mine, shard_of(want[name], parameter, (sections or {}).get(name, [1]), group))
    assert all(mine.shape == wanted.shape for mine, wanted in pairs.values())
    norms = [torch.stack([(a.double() - b).norm(), b.double().norm()]) for a, b in pairs.values()]
    differences, sizes = userbuffers.all_reduce(torch.stack(norms).square(), group).sqrt().t()
    assert differences.isfinite().all()
    return dict(zip(pairs, (differences / sizes).tolist()))
