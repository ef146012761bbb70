"""A loss that is divided by a global count has one rank's gradient under any wrapper, and no other loss changes."""

import copy
import functools
import io
import json

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from tests.distributed.test_gradient_syncs import line
from tests.distributed.test_gradients import whole
from tests.helpers import error
from tests.quantization.model import randn


def in_place(loss, count):
    loss /= count
    return loss


def with_a_break(losses, count):
    inverse = 1 / count.clamp(min=1)
    torch._dynamo.graph_break()
    return losses.sum() * inverse


SHARES = {
    "divided": lambda losses, count: losses.sum() / count,
    "the loss's own": lambda losses, count: losses.sum() / count.reshape(()).clamp(min=1),
    "in place": lambda losses, count: in_place(losses.sum(), count),
    "times the inverse": lambda losses, count: (1 / count.float().clamp(min=1)) * losses.sum(),
    "weighted mean": lambda losses, count: losses.mean() * (len(losses) / count),
    "each token": lambda losses, count: (losses * (torch.ones_like(losses, dtype=torch.bool) / count)).sum(),
    "stacked": lambda losses, count: 2 * losses.sum() / (torch.stack([count, count]).sum().type_as(losses) + 1e-9),
    "weighed anew": lambda losses, count: 2 * (losses.sum() / count) * count / (count + count),
    "beside a schedule": lambda losses, count: 7 * (losses / (1 + count)).sum() / count,
    "recomputed": lambda losses, count: sum(
        checkpoint(lambda part: part.sum() / count, part, use_reentrant=True) for part in losses.chunk(2)
    ),
    "two counts": lambda losses, count: 2 * losses.sum() / sum([count, count]),
    "broken graph": lambda losses, count: torch.compile(with_a_break, backend="aot_eager")(losses, count),
    "compiled": lambda losses, count: torch.compile(SHARES["the loss's own"], backend="aot_eager", fullgraph=True)(
        losses, count
    ),
}


def wrapped(module, mesh, wrapper):
    if wrapper == "fsdp":
        return fully_shard(module, mesh=mesh)
    return module if wrapper is None else DistributedDataParallel(module, process_group=mesh.get_group())


def worst_error(model, serial):
    return max(error(whole(ours.grad), theirs.grad) for ours, theirs in zip(model.parameters(), serial.parameters()))


def ways_to_divide(group, device, wrapper):
    """Beside another wrapped model, and in turn with a plain mean. A wrapped model needs no sync."""
    mesh, serial, x = line(group, device, "dp"), nn.Linear(4, 4, device=device), randn(6, 4, device=device, seed=0)
    count, own = te.global_token_count(torch.zeros(3), mesh), x.chunk(2)[group.rank()]
    model, _other = wrapped(copy.deepcopy(serial), mesh, wrapper), wrapped(copy.deepcopy(serial), mesh, "ddp")
    serial(x).square().sum(1).mean().backward()
    errors = {}
    for name, share in [*SHARES.items(), *[("mean", lambda losses, _: losses.mean())] * bool(wrapper)]:
        model.zero_grad()
        share(model(own).square().sum(1), count).backward()
        if wrapper is None:
            te.sync_gradients(model, mesh)
        errors[name] = worst_error(model, serial)
    return [name for name, off in errors.items() if not off < 1e-5]


@pytest.mark.parametrize("wrapper", [None, "ddp", "fsdp"])
def test_every_way_to_divide_by_the_count_gives_one_ranks_gradient(ranks, wrapper):
    assert ranks.run(2, ways_to_divide, wrapper) == [[], []]


def partly_wrapped(group, device, wrapper, loss, apart):
    mesh, x = line(group, device, "dp"), randn(6, 4, device=device, seed=0)
    serial = nn.Sequential(*(nn.Linear(4, 4, device=device) for _ in range(3)))
    model = copy.deepcopy(serial)
    model[1] = wrapped(model[1], mesh, wrapper)
    for _ in range(2):
        serial(x).square().sum(1).mean().backward()
        y = model[0](x.chunk(2)[group.rank()])
        y = checkpoint(model[1], y, use_reentrant=True) if wrapper == "fsdp" else model[1](y)
        losses = model[2](y).square().sum(1)
        (losses.mean() if loss == "mean" else losses.sum() / te.global_token_count(torch.zeros(3), mesh)).backward()
        for part in model if apart else [model]:
            te.sync_gradients(part, mesh)
    return worst_error(model, serial)


@pytest.mark.parametrize(("loss", "apart"), [("mean", False), ("share", False), ("share", True)])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_parameters_outside_the_wrapper_go_the_same_way(ranks, wrapper, loss, apart):
    assert max(ranks.run(2, partly_wrapped, wrapper, loss, apart)) < 1e-5


def behind_a_checkpoint(group, device, wrapper, recompute):
    """The graph shows no parameter. Another model is wrapped in any case."""
    mesh, serial, x = line(group, device, "dp"), nn.Linear(4, 4, device=device), randn(6, 4, device=device, seed=0)
    layer, _other = copy.deepcopy(serial), wrapped(copy.deepcopy(serial), mesh, "ddp")
    model = wrapped(Calling(layer, RECOMPUTES[recompute]), mesh, wrapper)
    serial(x).square().sum(1).mean().backward()
    y = model(x.chunk(2)[group.rank()].requires_grad_())
    (y.square().sum() / te.global_token_count(torch.zeros(3), mesh)).backward()
    te.sync_gradients(model, mesh)
    return worst_error(model, serial)


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


RECOMPUTES = {
    "closure": lambda layer, x: checkpoint(lambda x: layer(x), x, use_reentrant=True),
    "partial": lambda layer, x: checkpoint(functools.partial(layer.__call__), x, use_reentrant=True),
    "ours": te.checkpoint,
}


@pytest.mark.parametrize("recompute", RECOMPUTES)
@pytest.mark.parametrize("wrapper", [None, "ddp", "fsdp"])
def test_a_reentrant_checkpoint_hides_no_wrapper(ranks, wrapper, recompute):
    assert max(ranks.run(2, behind_a_checkpoint, wrapper, recompute)) < 1e-5


def as_a_number(group, device):
    count, stored = te.global_token_count(torch.zeros(3), line(group, device, "dp")), io.BytesIO()
    gradient = torch.ones(2, device=device)
    gradient /= count
    torch.save([count, count.item(), torch.ones(()) / count], stored)
    stored.seek(0)
    kinds = [type(each) for each in (*torch.load(stored, weights_only=True), gradient)]
    return kinds, f"{count:,} {count.item()}", json.dumps(count.item()), copy.deepcopy(count).item(), int(count)


def test_a_count_prints_as_a_number_and_is_stored_as_a_plain_tensor(ranks):
    assert ranks.run(2, as_a_number) == [([torch.Tensor, int, torch.Tensor, torch.Tensor], "6 6", "6", 6, 6)] * 2
