"""VocabParallelEmbedding and its output layer, against nn.Embedding and nn.Linear."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from distfp8.tensor_parallel.vocabulary import embed
from tests.helpers import error, opcheck, same_bits
from tests.serialization.test_sharded import adam, grid, save
from tests.transformer.test_steady_steps import syncs_raise


def rows(whole, group):
    """This rank's, with zeros for padding."""
    return F.pad(whole, (0, 0, 0, -len(whole) % group.size())).chunk(group.size())[group.rank()]


def sweep(group, device):
    for seed in range(24):
        draw = random.Random(seed)
        words, scatter = draw.choice([1, 2, 5, 12, 101]), draw.random() < 0.5
        shape = draw.choice([(0, 2), (12,), (24, 3)] + [(), (5, 1)] * (not scatter))
        common = {"padding_idx": draw.choice([None, 0, -1]), "device": device}
        torch.manual_seed(seed)
        plain = nn.Embedding(words, 7, **common)
        torch.manual_seed(seed)
        ours = te.VocabParallelEmbedding(words, 7, tp_group=group, sequence_parallel=scatter, **common)
        assert same_bits(ours.weight, rows(plain.weight, group))
        ids, dy = torch.randint(words, shape, device=device), torch.randn(*shape, 7, device=device)
        got, want = ours(ids.int() if seed % 2 else ids), plain(ids)
        want.backward(dy)
        if scatter:
            want, dy = (each.tensor_split(group.size())[group.rank()] for each in (want, dy))
        got.backward(dy)
        assert torch.equal(got, want) and error(ours.weight.grad, rows(plain.weight.grad, group)) < 1e-6


@pytest.mark.parametrize("members", [1, (0, 2), 3, 4])
def test_weights_outputs_and_gradients_are_nn_embeddings(ranks, transport, members):
    ranks.run(members, sweep)


class Ends(nn.Module):
    def __init__(self, group, device, tied, scatter=True, words=9):
        super().__init__()
        self.group = group
        self.embedding = te.VocabParallelEmbedding(words, 16, tp_group=group, sequence_parallel=scatter, device=device)
        self.norm = te.RMSNorm(16, device=device)
        self.head = self.embedding.output_layer(tied=tied, bias=True)

    def forward(self, ids, target, **options):
        logits = self.head(self.norm(self.embedding(ids)))
        return te.parallel_cross_entropy(logits, target, reduce_loss=True, dist_process_group=self.group, **options)


def tokens(device, seed=0):
    return torch.randint(9, (2, 12, 2), generator=torch.Generator().manual_seed(seed)).to(device)


def against_pytorch(group, device, tied, scatter):
    """At four ranks the last holds padding alone. The loss is not told of it."""
    torch.manual_seed(0)
    model = Ends(group, device, tied, scatter)
    torch.manual_seed(0)
    table, norm = nn.Embedding(9, 16, device=device), nn.RMSNorm(16, 1e-5, device=device)
    weight = table.weight if tied else torch.empty(9, 16, device=device).normal_(0, 0.023).requires_grad_()
    (ids, target), bias = tokens(device), torch.zeros(9, device=device, requires_grad=True)
    got = model(ids, target)
    want = F.cross_entropy(F.linear(norm(table(ids)), weight, bias).flatten(0, 1), target.flatten())
    got.backward(), want.backward()
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("tp",))
    te.sync_gradients(model, mesh)
    norms = (
        te.clip_grad_norm_(model, 0.1, mesh),
        nn.utils.clip_grad_norm_({table.weight, weight, bias, norm.weight}, 0.1),
    )
    assert error(got, want) < 1e-5 and error(*norms) < 1e-5 and error(model.norm.weight.grad, norm.weight.grad) < 1e-4
    assert error(model.embedding.weight.grad, rows(table.weight.grad, group)) < 1e-4
    assert error(model.head.weight.grad, rows(weight.grad, group)) < 1e-4
    assert error(model.head.bias.grad[:, None], rows(bias.grad[:, None], group)) < 1e-4


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("members, scatter", [(1, False), (2, False), (2, True), (4, True)])
def test_both_ends_give_pytorchs_loss_and_clipped_gradients(ranks, members, scatter, tied):
    ranks.run(members, against_pytorch, tied, scatter)


def trained(group, device, folder, tied, saves):
    torch.manual_seed(int(saves))
    model, losses = Ends(group, device, tied, scatter=False), []
    optimizer = adam(model)
    if not saves:
        te.load_sharded_checkpoint(folder, model, optimizer, process_group=group)
    for step in range(0 if saves else 2, 5):
        if saves and step == 2:
            save(folder, group, model, optimizer)
        losses.append(model(*tokens(device, step), label_smoothing=0.1, vocab_size=9))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses[-3:]).detach().cpu()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_a_checkpoint_loads_under_other_padding(ranks, tmp_path, tied):
    want = ranks.run(2, trained, tmp_path, tied, True)[0]
    for members in (1, 3, 4):
        assert error(ranks.run(members, trained, tmp_path, tied, False)[0], want) < 1e-5


def late(group, device):
    torch.manual_seed(0)
    want = te.VocabParallelEmbedding(9, 4, tp_group=group, device=device)
    layer = te.VocabParallelEmbedding(9, 4, tp_size=2, device="meta")
    torch.manual_seed(0)
    layer.to_empty(device=device).reset_parameters()
    with pytest.raises(ValueError, match="set_tensor_parallel_group"):
        layer(tokens(device))
    layer.set_tensor_parallel_group(group)
    assert same_bits(copy.deepcopy(layer)(tokens(device)), want(tokens(device))) and layer.weight.tensor_model_parallel
    layer.load_state_dict(want.state_dict())
    with pytest.raises(ValueError, match="Each rank must load what it saved"):
        layer.load_state_dict(want.state_dict() | {"tp_shard": torch.tensor([1 - group.rank(), 2])})


def test_memory_and_the_group_may_come_late_and_a_shard_keeps_to_its_rank(ranks):
    ranks.run(2, late)


def tied_by_hand(group, device):
    """Built on the meta device, and drawn under FSDP2."""
    mesh, (ids, target) = grid(device, 2), tokens(device)
    common = {"tp_group": mesh.get_group("tp"), "sequence_parallel": True, "device": "meta"}
    head = te.Linear(16, 10, bias=False, parallel_mode="column", **common)
    model = nn.Sequential(te.VocabParallelEmbedding(10, 16, **common), head)
    head.weight = model[0].weight
    fully_shard(model, mesh=mesh["dp"]).to_empty(device=device)
    torch.manual_seed(0)
    model[0].reset_parameters()
    torch.manual_seed(0)
    table = nn.Embedding(10, 16, device=device)
    te.parallel_cross_entropy(model(ids), target, 0.0, True, mesh.get_group("tp")).backward()
    F.cross_entropy(F.linear(table(ids), table.weight).flatten(0, 1), target.flatten()).backward()
    assert error(head.weight.grad.full_tensor(), rows(table.weight.grad, mesh.get_group("tp"))) < 1e-4


def test_a_plain_column_linear_can_be_tied_under_fsdp2(ranks):
    ranks.run(4, tied_by_hand)


def refused(group, device):
    layer = te.VocabParallelEmbedding(9, 4, tp_group=group, sequence_parallel=True, device=device)
    ids = torch.zeros(4, device=device).long()
    with pytest.raises(ValueError, match="the ids have no dimensions"):
        layer(ids[0])
    with pytest.raises(ValueError, match=r"an embedding of \[2\] ids"):
        layer(ids[2 * group.rank() :])
    if device == "cpu":
        with pytest.raises(ValueError, match="ids differs between tensor-parallel ranks"):
            layer(ids + group.rank())
        for outside in (-1, 9):  # 9 is a row of the padding
            with pytest.raises(ValueError, match=f"value {outside} in ids is outside the vocabulary, 0 to 8"):
                layer(ids + outside)


def test_bad_ids_raise_on_every_rank(ranks):
    ranks.run(2, refused)


@pytest.mark.parametrize("to_empty", [False, True])
def test_a_tied_model_leaves_the_meta_device_tied_and_drawn_as_in_place(device, to_empty):
    def built(where):
        torch.manual_seed(0)
        embedding = te.VocabParallelEmbedding(9, 4, padding_idx=2, device=where)
        return nn.Sequential(embedding, embedding.output_layer(bias=True))

    want, model = built(device), built("meta")
    with torch.device(device):
        for layer in model.to_empty(device=device) if to_empty else model:
            layer.reset_parameters()
    assert model[1].weight is model[0].weight and model[0].weight.shared_embedding
    assert torch.equal(model[0].weight, want[0].weight) and not model[1].bias.any()


def test_bad_arguments_are_named():
    layer = te.VocabParallelEmbedding(9, 4, device="cpu")
    with pytest.raises(ValueError, match="padding_idx=9"):
        te.VocabParallelEmbedding(9, 4, padding_idx=9)
    with pytest.raises(TypeError, match=r"ids is torch\.float32"):
        layer(torch.zeros(3))
    with pytest.raises(ValueError, match="tied=False"):
        layer.output_layer(init_method=nn.init.zeros_)


def stepped(model, run, batch):
    model.zero_grad()
    loss = run(*batch, overwrite_input=True)
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def compiled(group, device):
    torch.compiler.reset()
    model = Ends(group, device, tied=True)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    for count in (12, 8):  # the second has dynamic shapes
        batch = tokens(device)[:, :count]
        assert all(error(*pair) < 1e-5 for pair in zip(stepped(model, run, batch), stepped(model, model, batch)))


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 2])
def test_both_ends_compile_as_one_graph(ranks, members):
    ranks.run(members, compiled)


def without_syncs(group, device):
    model, batch = Ends(group, device, tied=True), tokens(device)
    stepped(model, model, batch)
    with syncs_raise():
        stepped(model, model, batch)
        model(*batch, label_smoothing=0.1, vocab_size=9, token_count=te.global_token_count(batch[1])).backward()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("members", [1, 2])
def test_neither_end_makes_a_host_sync(ranks, members):
    ranks.run(members, without_syncs)


@pytest.mark.gpu
def test_both_ends_replay_in_a_cuda_graph():
    model, batch, graph, stream = Ends(None, "cuda", True), tokens("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stepped(model, model, batch)
    with torch.cuda.graph(graph, stream=stream):
        got = stepped(model, model, batch)
    batch.copy_(tokens("cuda", 1))
    graph.replay()
    assert all(error(*pair) < 1e-5 for pair in zip(got, stepped(model, model, batch)))


def test_the_operation_is_registered_rightly(device):
    opcheck(embed, (torch.randn(9, 4, device=device), tokens(device), 9, None, False))
