"""The `nvshmem` transport, with peers that are mapped, peers that only puts reach, and both at once."""

import os
import time

import pytest
import torch

import userbuffers
from tests.context_parallel.test_modes import long_rows
from tests.ranks import Ranks
from tests.tensor_parallel.test_matches_serial import linears
from tests.tensor_parallel.test_methods import CONFIGS, methods_match, replayed, scatter_in_parts
from tests.userbuffers.arenas import ARENA, MIB, new_groups, on_nvshmem, transport_of
from tests.userbuffers.test_collectives import collectives_match, send_and_receive
from userbuffers import build
from userbuffers.transports import BESIDE
from userbuffers.workspace import Workspace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own_pools():
    """A process cannot undo NVSHMEM's start, so these are not the workers of the other tests."""
    pools = {device: Ranks(device) for device in ("cpu", "cuda")}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def ranks(own_pools, device):
    if device == "cuda" and build.recorded().nvshmem_library is None:
        pytest.skip("needs a build with NVTE_ENABLE_NVSHMEM=1")
    own_pools[device].settings["UB_TIMEOUT"] = "30"
    return own_pools[device]


on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def collectives(group, device):
    collectives_match(group, device)
    send_and_receive(group, device)
    for length in (ARENA // 64, 2 * ARENA // 64 + 5):  # the outbox exactly, and three pieces
        shards = torch.randint(256, (4, length), dtype=torch.uint8).to(device)
        assert torch.equal(userbuffers.all_gather(shards[group.rank()], group), shards.flatten())


@pytest.mark.parametrize("hosts", ["aaaa", "abcd", "aaab"])
def test_collectives_match(ranks, hosts):
    ranks.run(4, on_nvshmem, hosts, collectives)


def overlap(group, device):
    methods_match(group, device)
    linears(group, device, (torch.bfloat16, "current"))


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_every_overlap_method_matches_no_overlap_and_one_rank(ranks, hosts):
    ranks.run(4, on_nvshmem, hosts, overlap)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_a_large_atomic_scatter_is_exact(ranks, hosts):
    ranks.run(4, on_nvshmem, hosts, scatter_in_parts)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_ring_attention_matches_dense_attention(ranks, hosts):
    ranks.run(4, on_nvshmem, hosts, long_rows, "p2p")


def gather(group, device, mib, seed=0):
    """Through a lane of so many MiB."""
    length = mib * MIB // 4 // group.size()
    whole = torch.arange(length * group.size(), dtype=torch.int32, device=device) + seed
    assert torch.equal(userbuffers.all_gather(whole.chunk(group.size())[group.rank()], group), whole)


def grow_apart(world, device):
    """Ranks 1 and 2 are in both groups, so their offsets differ from those of ranks 0 and 3."""
    groups = new_groups(device, "aabb", (0, 1, 2), (1, 2, 3))
    for step, (which, mib) in enumerate([(0, 3), (1, 6), (0, 12), (0, 18), (1, 3), (1, 21), (0, 3), (1, 6)]):
        if (group := groups[which]) is not None:
            transport_of(group, device)
            gather(group, device, mib, step)
    first, second = groups
    if first is not None:  # rank 0 has the room, and raises with those that have not
        with pytest.raises(RuntimeError, match=r"rank 1 .* arena has no room .* Raise USERBUFFERS_NVSHMEM_BYTES"):
            gather(first, device, 78)
        gather(first, device, 3)
    if second is not None:
        gather(second, device, 21)
        userbuffers.free(second)
    if first is not None:
        gather(first, device, 78)
        userbuffers.free(first)
    assert userbuffers.workspace_bytes() == 0


def test_two_groups_grow_at_different_times_and_a_full_arena_says_so(ranks):
    ranks.run(4, grow_apart)


def reopen(group, device):
    for step in range(4):
        transport_of(group, device)
        gather(group, device, 60, step)
        userbuffers.free(group)


def test_freed_space_is_used_again(ranks):
    ranks.run(4, on_nvshmem, "ab", reopen)


def overrun(group, device):
    """Rank 1 is late for its first message, which rank 0 overwrites once it has given up on the credit."""
    transport, shard = transport_of(group, device), torch.ones(8, device=device)
    os.environ["UB_TIMEOUT"] = "0.5"
    round = transport.open(shard.shape, shard.dtype, BESIDE)
    round.share(shard)
    if group.rank() == 0:
        round.wait([1])
        round.close()
        round = transport.open(shard.shape, shard.dtype, BESIDE)
        round.share(2 * shard)
        round.close()
        transport.engine.drain()
    os.environ["UB_TIMEOUT"] = "30"
    Workspace.of(group).channel.all_gather(b"0")
    if group.rank() == 1:
        round.wait([0])
        assert round.slots.isnan().all()
        round.close()
    with pytest.raises(userbuffers.PeerError, match=["Rank 1 did not finish", "Rank 0 did not send"][group.rank()]):
        userbuffers.check(group)
    userbuffers.free(group)
    transport_of(group, device)
    assert userbuffers.all_reduce(shard, group).eq(2).all()


def test_a_put_without_its_credit_is_never_taken_for_a_message(ranks):
    ranks.run(4, on_nvshmem, "ab", overrun)


def leave_early(group, device):
    transport, shard = transport_of(group, device), torch.ones(8, device=device)
    round = transport.open(shard.shape, shard.dtype)
    round.share(shard)
    round.wait([1 - group.rank()])
    time.sleep(0.5 * group.rank())
    round.close()
    transport.linger()
    assert transport._has_every_credit()


def test_a_rank_that_is_leaving_waits_for_the_last_credit(ranks):
    ranks.run(4, on_nvshmem, "ab", leave_early)


@on_a_gpu
@pytest.mark.parametrize(("hosts", "config"), [("aa", 0), ("ab", 0), ("aab", 2)])
def test_a_captured_layer_replays_among_other_calls(ranks, hosts, config):
    ranks.run(4, on_nvshmem, hosts, replayed, CONFIGS[config][0])


def replayed_exchange(group, device):
    rank, size, graph = group.rank(), group.size(), torch.cuda.CUDAGraph()
    sent, arrived = torch.zeros(2, MIB, device=device)

    def pass_on():
        userbuffers.exchange({(rank + 1) % size: sent}, {(rank - 1) % size: arrived}, group).wait()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        pass_on()
    with torch.cuda.graph(graph, stream=stream):
        pass_on()
    for step in range(1, 6):
        sent.fill_(10 * step + rank)
        graph.replay()
        assert arrived.eq(10 * step + (rank - 1) % size).all()
        assert userbuffers.all_reduce(sent[: 3 + step], group).eq(10 * step * size + sum(range(size))).all()


@on_a_gpu
def test_a_captured_exchange_carries_new_values_at_each_replay(ranks):
    ranks.run(4, on_nvshmem, "abc", replayed_exchange)
