"""Weight gradients that go to main_grad, or wait for backward_dw, beside ties, optimizers and pipeline schedules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from tests.distributed.test_gradient_syncs import gradient_of
from tests.helpers import error
from tests.quantization.model import all_same, randn

OPTIONS = {"fused": (True, False), "delayed": (False, True), "both": (True, True)}


def with_options(model, kind, fill=0.0):
    twin = copy.deepcopy(model)
    for layer in (each for each in twin.modules() if isinstance(each, te.Linear | te.LayerNormMLP)):
        layer.fuse_wgrad_accumulation, layer.delay_wgrad_compute = OPTIONS[kind]
        for weight in (each for each in layer.parameters() if each.dim() == 2 and layer.fuse_wgrad_accumulation):
            weight.main_grad = torch.full_like(weight, fill)
    return twin


def worst_error(model, plain):
    return max(error(gradient_of(ours), theirs.grad) for ours, theirs in zip(model.parameters(), plain.parameters()))


class Tied(nn.Module):
    """The head's weight is also an embedding's, and the MLP runs twice."""

    def __init__(self, device):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8, device=device), te.Linear(8, 12, device=device)
        self.mlp, self.embedding.weight = te.LayerNormMLP(8, 16, device=device), self.head.weight

    def forward(self, ids, first=None, call=lambda layer, *args: layer(*args)):
        x = call(self.mlp, call(self.mlp, self.embedding(ids), first), first)
        return F.cross_entropy(self.head(x, first), ids.roll(1))


ORDERS = {"in turn": iter, "one backward": lambda losses: [sum(losses)], "reversed": lambda losses: [*losses][::-1]}
CALLS = {
    "eager": {},
    "checkpointed": {"call": lambda *args: checkpoint(*args, use_reentrant=False)},
    "reentrant": {"call": lambda *args: checkpoint(*args, use_reentrant=True)},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["fused", "both"])
def test_main_grad_sums_every_use_in_any_order_of_backwards(device, kind, order, call):
    plain, batches = Tied(device), torch.randint(12, (2, 3, 5), device=device)
    model = with_options(plain, kind, torch.nan)
    for microbatches in batches:
        plain.zero_grad(), model.zero_grad()
        sum(map(plain, microbatches)).backward()
        losses = (model(ids, i == 0, **CALLS[call]) for i, ids in enumerate(microbatches))
        for loss in ORDERS[order](losses):
            loss.backward()
        with torch.no_grad():
            model(microbatches[0], True)
        assert error(te.clip_grad_norm_(model, 1e9), nn.utils.get_total_norm(p.grad for p in plain.parameters())) < 1e-5
        assert worst_error(model, plain) < 1e-5 and model.head.weight.grad is None


@pytest.mark.parametrize("kind", OPTIONS)
def test_asking_for_the_inputs_gradient_leaves_the_weights_alone(device, kind):
    plain, x = te.LayerNormMLP(8, 16, device=device), randn(4, 8, device=device, seed=0).requires_grad_()
    model = with_options(plain, kind)
    for layer in (plain, model):
        torch.autograd.grad(layer(x).sum(), x)
        layer(x).sum().backward(inputs=[x])
        layer(x).square().sum().backward()
    model.backward_dw()
    assert worst_error(model, plain) < 1e-5 and not model._projections[0].wgrad_queue


def test_a_delayed_gradient_that_is_asked_for_is_given_at_once(device):
    layer, x = te.Linear(4, 2, delay_wgrad_compute=True, device=device), torch.ones(3, 4, device=device)
    assert torch.autograd.grad(layer(x).sum(), layer.weight)[0].unique().item() == 3
    layer.backward_dw()
    assert layer.weight.grad is None


@pytest.mark.parametrize(("kind", "cure"), [("fused", "main_grad"), ("delayed", "backward_dw")])
def test_an_optimizer_that_would_miss_a_gradient_is_stopped_in_time(device, kind, cure):
    plain = te.Linear(8, 8, device=device)
    layer, x = with_options(plain, kind), randn(4, 8, device=device, seed=0)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.1) for each in (layer, plain)]
    for each in (layer, plain):
        each(x).square().sum().backward()
    with pytest.raises(RuntimeError, match=cure):
        optimizers[0].step()
    assert all_same(layer.state_dict(), plain.state_dict())
    layer.backward_dw()
    layer.weight.grad = gradient_of(layer.weight)
    for optimizer in optimizers:
        optimizer.step()
    assert max(map(error, layer.parameters(), plain.parameters())) < 1e-6


def test_an_optimizer_of_ones_own_may_read_main_grad(device):
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= gradient_of(parameter)

    layer = with_options(te.Linear(4, 4, init_method=nn.init.zeros_, device=device), "fused")
    layer(torch.ones(1, 4, device=device)).sum().backward()
    Descent(layer.parameters(), {}).step()
    assert (layer.weight == -1).all()


def test_backward_dw_may_follow_what_needed_its_gradient(device):
    layer = te.Linear(4, 4, bias=False, delay_wgrad_compute=True, device=device)
    for _ in range(2):
        layer(torch.ones(1, 4, device=device)).sum().backward()
    assert te.clip_grad_norm_(layer, 100.0).item() == 8
    layer.backward_dw(), layer.backward_dw()
    assert (layer.weight.grad == 2).all()
    with pytest.raises(RuntimeError, match="no backward left"):
        layer.backward_dw()


def piped(group, device, schedule, kind):
    chunks = 2 if "Interleaved" in schedule else 1
    plain = nn.Sequential(*(te.LayerNormMLP(8, 16, device=device) for _ in range(2 * chunks)))
    model, (x, target) = with_options(plain, kind), randn(2, 16, 8, device=device, seed=0)
    own = range(group.rank(), len(model), 2)
    stages = [pipelining.PipelineStage(model[i], i, len(model), x.device, group=group) for i in own]
    pipeline = getattr(pipelining, f"Schedule{schedule}")(stages if chunks > 1 else stages[0], 4, F.mse_loss)
    F.mse_loss(plain(x), target).backward()
    pipeline.step(target=target) if group.rank() else pipeline.step(x)
    for i in own:
        for _ in range(4):
            model[i].backward_dw()
    assert kind == "delayed" or all(model[i].fc1_weight.grad is None for i in own)
    return max(worst_error(model[i], plain[i]) for i in own)


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize("schedule", ["1F1B", "GPipe", "Interleaved1F1B", "InterleavedZeroBubble"])
def test_pipeline_schedules_give_the_mean_losss_gradient(ranks, schedule, kind):
    if "ZeroBubble" in schedule and torch.__version__ < (2, 12):
        pytest.skip("torch 2.11's split backward fails on any autograd Function")
    assert max(ranks.run(2, piped, schedule, kind)) < 1e-4


def tied_across_stages(group, device):
    def build(seed=0):
        torch.manual_seed(seed)
        embedding = te.VocabParallelEmbedding(12, 8, device=device)
        return nn.Sequential(embedding, te.Linear(8, 8, device=device), embedding.output_layer(tied=True))

    serial, model, rank = build(), build(), group.rank()
    mesh, stage = DeviceMesh.from_group(group, device, mesh_dim_names=("pp",)), model[rank]
    for ids in torch.randint(12, (2, 6), device=device):
        values = [ids]
        for layer in serial:
            values.append(layer(values[-1]))
            values[-1].retain_grad()
        values[-1].square().sum().backward()
        stage(values[rank].detach()).backward(values[rank + 1].grad)
        te.sync_gradients(stage, mesh), te.sync_gradients(stage, mesh)
    norms = te.clip_grad_norm_(stage, 1.0, mesh), nn.utils.clip_grad_norm_(serial.parameters(), 1.0)
    with pytest.raises(ValueError, match="different values"):
        te.sync_gradients(build(seed=rank)[rank], mesh)
    return max(error(*norms), worst_error(stage, serial[rank]))


def test_a_weight_that_is_tied_across_stages_is_summed_and_counted_once(ranks):
    assert max(ranks.run(3, tied_across_stages)) < 1e-5


def tied_on_one_rank(group, device):
    """As under a V schedule, with each stage cut from a copy of the model."""
    embedding = te.VocabParallelEmbedding(12, 8, device=device)
    ends = [copy.deepcopy(each) for each in (embedding, embedding.output_layer(tied=True))]
    chunks = nn.ModuleList([te.Linear(8, 8, device=device)] if group.rank() else ends)
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("pp",))
    for _ in range(2):
        sum((i + 1) * each.weight.sum() for i, each in enumerate(chunks)).backward()
        te.sync_gradients(chunks, mesh)
    return [each.weight.grad.unique().item() for each in chunks], te.clip_grad_norm_(chunks, 1e9, mesh).square().item()


def test_two_copies_of_a_tied_weight_on_one_rank_are_summed(ranks):
    squares = pytest.approx(96 * 36 + 64 * 4)
    assert ranks.run(2, tied_on_one_rank) == [([6, 6], squares), ([2], squares)]


@pytest.mark.gpu
@pytest.mark.parametrize("cached", [False, True])
def test_graphs_sum_microbatches_in_one_backward(cached):
    plain, microbatches = te.Linear(32, 32, device="cuda"), randn(2, 8, 32, device="cuda", seed=0)
    model, samples = with_options(plain, "fused"), tuple((x.clone().requires_grad_(),) for x in microbatches)
    flags = {"cache_quantized_params": True} if cached else {"sample_kwargs": [{"is_first_microbatch": True}] * 2}
    calls = te.make_graphed_callables((model,), samples, _order=[1, 1, -1, -1], **flags)
    model.weight.main_grad.fill_(torch.nan)
    plain(microbatches).square().sum().backward()
    inputs = [x.clone().requires_grad_() for x in microbatches]
    outputs = [call(x, is_first_microbatch=not (cached and i)) for i, (call, x) in enumerate(zip(calls, inputs))]
    for y in outputs:
        y.square().sum().backward()
    assert worst_error(model, plain) < 2e-3
