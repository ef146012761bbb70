"""parallel_cross_entropy without a group, on logits whose vocabulary is split."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, parallel

import distfp8 as te
from tests.helpers import error

CHANGES = [
    lambda logits: logits,
    lambda logits: logits.double().flatten(0, 1).view(6, 2, -1) / 0.7,
    lambda logits: (3 * (logits / 3).tanh()).transpose(0, 1).contiguous().transpose(0, 1),
    lambda logits: torch.cat([logits[:2], logits[2:] + 1]),
]


def gathered(logits, group):
    parts = [torch.empty_like(logits).contiguous() for _ in range(group.size())]
    dist.all_gather(parts, logits.detach().contiguous(), group=group)
    return torch.cat(parts, -1)


def heads(group, device):
    embedding = te.VocabParallelEmbedding(21, 16, tp_group=group, device=device)
    yield embedding.output_layer(tied=True)
    yield embedding.output_layer(tied=False, bias=True)
    yield lambda x: F.linear(x, embedding.weight)
    yield te.Linear(16, 22, parallel_mode="column", tp_group=group, device=device)
    yield te.LayerNormLinear(16, 22, parallel_mode="column", tp_group=group, device=device)
    for style in (te.ColwiseParallel, parallel.ColwiseParallel):
        yield parallel.parallelize_module(
            nn.Linear(16, 22, device=device), DeviceMesh.from_group(group, device), style()
        )


def in_training(group, device):
    x, target = torch.randn(6, 2, 16, device=device, requires_grad=True), torch.randint(11, (6, 2), device=device)
    for number, head in enumerate(heads(group, device)):
        for change in CHANGES:
            logits = change(head(x))
            whole = gathered(logits, group).requires_grad_()
            got = te.parallel_cross_entropy(logits, target, reduce_loss=True)
            words = 21 if number < 3 else 22  # the embedding's heads have a word of padding
            want = F.cross_entropy(whole.flatten(0, 1)[:, :words], target.flatten())
            own = torch.autograd.grad(want, whole)[0].chunk(2, -1)[group.rank()]
            assert error(got, want) < 1e-6 > error(torch.autograd.grad(got, logits)[0], own), number
            assert error(te.parallel_cross_entropy(whole[..., :words], target, reduce_loss=True), want) < 1e-6


def test_the_loss_takes_the_group_of_any_column_parallel_head(ranks):
    ranks.run(2, in_training)


def in_evaluation(group, device):
    x, target = torch.randn(6, 16, device=device), torch.randint(11, (6,), device=device)
    head = te.Linear(16, 22, parallel_mode="column", tp_group=group, device=device)
    with torch.no_grad():
        logits = head(x).double()
        with pytest.raises(ValueError, match="dist_process_group is None"):
            te.parallel_cross_entropy(logits, target)
        said = te.parallel_cross_entropy(logits, target, vocab_size=11)
        assert error(said, F.cross_entropy(logits, target, reduction="none")) < 1e-6
    want = te.parallel_cross_entropy(head(x), target)
    with torch.no_grad():  # training has shown what this layer is
        assert error(te.parallel_cross_entropy(head(x).double(), target), want) < 1e-6


def test_without_a_graph_it_raises_unless_training_has_shown_the_head(ranks):
    ranks.run(2, in_evaluation)


def of_equal_width(group, device):
    x, target = torch.randn(6, 16, device=device), torch.randint(11, (6,), device=device)
    up = te.Linear(16, 22, parallel_mode="column", tp_group=group, device=device)
    down = te.Linear(22, 16, parallel_mode="row", tp_group=group, device=device)
    head = nn.Linear(16, 11, device=device)
    for trains in (False, True):
        with torch.set_grad_enabled(trains):
            logits = head(down(up(x)))
            if trains:
                up(x)
            assert error(te.parallel_cross_entropy(logits, target).mean(), F.cross_entropy(logits, target)) < 1e-6


def test_whole_logits_as_wide_as_some_shard_stay_whole(ranks):
    ranks.run(2, of_equal_width)


def smoothed(group, device):
    head = te.VocabParallelEmbedding(21, 16, tp_group=group, device=device).output_layer()
    logits, target = head(torch.randn(6, 16, device=device)), torch.randint(21, (6,), device=device)
    te.Linear(16, 8, parallel_mode="column", tp_group=group, device=device)(torch.randn(6, 16, device=device))
    want = F.cross_entropy(gathered(logits, group)[:, :21], target, label_smoothing=0.1)
    assert error(te.parallel_cross_entropy(logits, target, 0.1, True, group), want) < 1e-6


def test_label_smoothing_leaves_out_an_output_layers_padding(ranks):
    ranks.run(2, smoothed)


def padded(group, device):
    torch.manual_seed(0)
    embedding, target = te.VocabParallelEmbedding(21, 16, tp_group=group, device=device), torch.arange(6, device=device)
    x, scale = torch.randn(6, 16, device=device) / 9, torch.tensor(0.5, device=device, requires_grad=True)
    whole, tied = x @ gathered(embedding.weight.T, group)[:, :21], embedding.output_layer()
    for head in (tied, lambda x: F.linear(x, embedding.weight), lambda x: x @ embedding.weight.detach().T):
        for change in (lambda z: z * scale, lambda z: z / scale, lambda z: scale * (z / scale).tanh()):
            got, want = (
                te.parallel_cross_entropy(change(head(x)), target, 0, True, group),
                F.cross_entropy(change(whole), target),
            )
            (ours,), (theirs,) = (torch.autograd.grad(loss, scale) for loss in (got, want))
            dist.all_reduce(ours, group=group)
            assert error(got, want) < 1e-5 and error(ours, theirs) < 1e-4
            with torch.no_grad():
                assert error(te.parallel_cross_entropy(change(head(x)), target, 0, True, group), want) < 1e-5
        te.Linear(16, 8, parallel_mode="column", tp_group=group, device=device)(x)


def test_padding_stays_out_of_the_loss_and_of_a_temperatures_gradient(ranks):
    ranks.run(2, padded)


def whole_with_a_group(group, device):
    torch.manual_seed(0)
    x, target = torch.randn(6, 16, device=device), torch.randint(11, (6,), device=device)
    plain, mesh = nn.Linear(16, 12, device=device), DeviceMesh.from_group(group, device)
    styles = [style(output_layouts=Replicate()) for style in (te.ColwiseParallel, parallel.ColwiseParallel)]
    gathering = [parallel.parallelize_module(nn.Linear(16, 12, device=device), mesh, style) for style in styles]
    for head in (plain, te.Linear(16, 12, device=device), *gathering):
        with pytest.raises(ValueError, match="Leave dist_process_group out"):
            te.parallel_cross_entropy(head(x), target, dist_process_group=group)
    torch.manual_seed(group.rank())
    for head, said in ((plain, 24), (nn.Linear(16, 12, device=device), None)):  # split by hand
        got = te.parallel_cross_entropy(head(x), target, 0, True, group, vocab_size=said)
        assert error(got, F.cross_entropy(gathered(head(x), group), target)) < 1e-6


def test_a_group_with_whole_logits_raises(ranks):
    ranks.run(2, whole_with_a_group)


def compiled(group, device):
    torch.compiler.reset()
    x, target = torch.randn(6, 16, device=device), torch.randint(11, (6,), device=device)
    head = te.Linear(16, 22, parallel_mode="column", tp_group=group, device=device)

    def step(group=None):
        return te.parallel_cross_entropy(head(x).float(), target, dist_process_group=group)

    with pytest.raises(Exception, match="dist_process_group is None"):
        torch.compile(step, fullgraph=True, backend="aot_eager")()
    with pytest.raises(ValueError, match="dist_process_group is None"):
        te.parallel_cross_entropy(torch.compile(head, fullgraph=True, backend="aot_eager")(x), target)
    assert error(torch.compile(step, fullgraph=True, backend="aot_eager")(group), step()) < 1e-6
    embedding = te.VocabParallelEmbedding(25, 16, tp_group=group, device=device)
    for head in (lambda x: F.linear(x, embedding.weight), embedding.output_layer()):
        want = F.cross_entropy(gathered(head(x), group)[:, :25].tanh(), target, reduction="none")

        def capped(head):
            return te.parallel_cross_entropy(head(x).tanh(), target, dist_process_group=group)

        assert error(torch.compile(capped, fullgraph=True, backend="aot_eager")(head), want) < 1e-5


@pytest.mark.slow
def test_a_compiled_head_raises(ranks):
    ranks.run(2, compiled)
