import os

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.helpers import GROUPS, error, same_bits
from userbuffers.workspace import Workspace


def collectives_match(group, device):
    rank, size = group.rank(), group.size()
    for rows, columns in [(0, 3), (1, 1), (5, 7), (64, 33)]:
        partials = torch.randn(size, size * rows, columns).to(device, torch.bfloat16)
        total = sum(partials.float()).bfloat16()
        mine = partials[rank].t().contiguous().t()
        assert same_bits(userbuffers.all_gather(mine, group), partials.flatten(0, 1))
        assert same_bits(userbuffers.reduce_scatter(mine, group), total[rank * rows : (rank + 1) * rows])
        for os.environ["USERBUFFERS_ALLREDUCE"] in ("one_shot", "two_shot"):
            assert same_bits(userbuffers.all_reduce(mine[1:], group), total[1:])
    fp8 = torch.randn(size, 5).to(device, torch.float8_e4m3fn)
    assert same_bits(userbuffers.all_gather(fp8[rank], group), fp8.flatten())


@pytest.mark.parametrize("members", [*GROUPS, (1,)])
def test_collectives_sum_in_fp32_and_round_once(ranks, transport, members):
    ranks.run(members, collectives_match)


def maxima(group, device):
    """Back to back, so that a rank can be a call ahead, and between other collectives on the same lanes."""
    rank, found = group.rank(), []
    transport = Workspace.of(group).transport(torch.empty(0, device=device).device)
    for call, length in enumerate([1, 1, 3, 1, 96, 5000] * 5):
        values = torch.randn(group.size(), length, dtype=torch.float32 if call % 5 else torch.float64).exp()
        values[call % group.size(), 0] = torch.inf if call % 7 == 0 else 0
        transport.maximum_(mine := values[rank].to(device, copy=True))
        found.append((mine, values.amax(0)))
        if call % 4 == 0:
            found.append((userbuffers.all_gather(values[rank].to(device), group), values.flatten()))
    assert all(same_bits(got, want) for got, want in found)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_rank_gets_the_maximum(ranks, transport, size):
    ranks.run(size, maxima)


def disagree(group, device):
    with pytest.raises(
        ValueError, match=r"rank 0 has all_gather of torch.float32 \[3\] on \w+, but rank 2 has .* \[4\]"
    ):
        userbuffers.all_gather(torch.ones(4 if group.rank() == 2 else 3, device=device), group)
    with pytest.raises(ValueError, match=r"shape \[4\] does not divide among 3"):
        userbuffers.reduce_scatter(torch.ones(4, device=device), group)
    assert userbuffers.all_reduce(torch.ones((), device=device), group) == 3


def test_unequal_shapes_raise_on_every_rank_and_the_group_still_works(ranks):
    ranks.run(3, disagree)


def differ_in_a_setting(group, device):
    import distfp8.settings  # noqa: F401

    os.environ["NVTE_BATCH_MHA_P2P_COMM"] = str(group.rank() % 2)
    with pytest.raises(ValueError, match="NVTE_BATCH_MHA_P2P_COMM=False"):
        userbuffers.all_reduce(torch.ones(1, device=device), dist.new_group(backend="gloo"))


def test_ranks_compare_the_settings_that_change_a_collective(ranks):
    ranks.run(4, differ_in_a_setting)


def pass_round_the_ring(group, device, batched, backend):
    workspace = Workspace.of(dist.new_group(backend=backend) if backend else group)
    rank, size = workspace.rank, workspace.size
    received = torch.empty(1000, device=device)
    sends = [((rank + 1) % size, torch.full_like(received, rank))]
    workspace.transport(received.device).exchange(sends, [((rank - 1) % size, received)], None, batched).wait()
    assert received.eq((rank - 1) % size).all()


@pytest.mark.parametrize(("size", "batched", "backend"), [(3, True, None), (3, False, None), (4, True, "gloo")])
def test_exchange_passes_round_a_ring(ranks, transport, size, batched, backend):
    ranks.run(size, pass_round_the_ring, batched, backend)


def order_of_targets(group, device):
    transport, tensors = Workspace.of(group).transport(torch.device(device)), torch.zeros(2, group.size(), 4)
    sends, receives = ([(peer, x) for peer, x in enumerate(side) if peer != group.rank()] for side in tensors)
    targets, push = [], transport.sender.push
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport.sender, "push", lambda *args: (targets.extend(t[4] for t in args[1]), push(*args))[1])
        transport.exchange(sends, receives).wait()
    return targets


def test_in_an_all_to_all_no_two_ranks_send_to_one_at_once(pools):
    turns = list(zip(*pools["cpu"].run(4, order_of_targets)))
    assert len(turns) == 3 and all(len(set(targets)) == 4 for targets in turns)


def fp8_wire(group, device):
    rank, size = group.rank(), group.size()
    partials = (torch.randn(size, 7 * size, 300) * torch.logspace(-3, 3, 7 * size)[:, None]).to(device, torch.bfloat16)
    total = partials.float().sum(0)
    assert 0.015 < error(userbuffers.reduce_scatter(partials[rank], group, fp8=True), total.chunk(size)[rank]) < 0.035
    for os.environ["USERBUFFERS_ALLREDUCE"] in ("one_shot", "two_shot"):
        got = userbuffers.all_reduce(partials[rank], group, fp8=True)
        assert 0.015 < error(got, total) < 0.045 and error(got[0], total[0]) < 0.05
        assert same_bits(userbuffers.all_gather(got[None], group), got.expand(size, -1, -1))
        overflowed = torch.full((5,), torch.inf if rank == 1 else 1.0, device=device)
        assert not userbuffers.all_reduce(overflowed, group, fp8=True).isfinite().any()
        assert userbuffers.all_reduce(overflowed[:0], group, fp8=True).shape == (0,)


@pytest.mark.parametrize("size", [2, 3])
def test_the_fp8_wire_gives_every_rank_the_same_bits(ranks, transport, size):
    ranks.run(size, fp8_wire)


def send_and_receive(group, device):
    rank, first, second = group.rank(), *torch.randn(2, 5000, device=device)
    got = {0: torch.empty_like(first), 1: torch.empty_like(second[:3])} if rank == 2 else {}
    sends = {0: {2: first}, 1: {2: second[1:4]}}.get(rank, {})
    in_flight = userbuffers.exchange(sends, got, group)
    assert userbuffers.all_reduce(torch.ones((), device=device), group) == 4
    in_flight.wait()
    assert rank != 2 or (torch.equal(got[0], first) and torch.equal(got[1], second[1:4]))
    with pytest.raises(ValueError, match="Rank 1 sends 12 bytes to rank 2, which expects 0"):
        userbuffers.exchange(sends, {0: got[0]} if rank == 2 else {}, group)


def test_any_ranks_may_send_and_receive(ranks, transport):
    ranks.run(4, send_and_receive)
