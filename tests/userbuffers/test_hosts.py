"""Groups on several hosts, which are pretended by USERBUFFERS_HOST_ID."""

import os
import random

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.helpers import error, same_bits
from tests.jobs import run_job, values
from userbuffers.bootstrap import LETTER_BYTES
from userbuffers.bootstrap.gloo import GlooLink
from userbuffers.bootstrap.torch_group import StoreLink
from userbuffers.channel import rounds
from userbuffers.collectives import start_all_reduce
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.transports.choice import nodes
from userbuffers.transports.process_group import ProcessGroupTransport
from userbuffers.workspace import Workspace

CPU = torch.device("cpu")


def test_nodes_are_equal_and_as_large_as_the_hosts_allow():
    assert nodes([0, 1, 0, 1]) == [[0, 2], [1, 3]]
    assert nodes([0, 0, 0, 0, 1, 1]) == [[0, 1], [2, 3], [4, 5]]
    assert [len(node) for node in nodes([0] * 72)] == [24] * 3
    generator = random.Random(0)
    for _ in range(200):
        hosts = [host for host in range(generator.randint(1, 4)) for _ in range(generator.randint(1, 40))]
        generator.shuffle(hosts)
        found = nodes(hosts)
        assert sorted(rank for node in found for rank in node) == list(range(len(hosts)))
        assert len({len(node) for node in found}) == 1 and len(found[0]) <= MAX_RANKS
        assert all(len({hosts[rank] for rank in node}) == 1 for node in found)


@pytest.mark.parametrize("reach", [2, 3, 16])
def test_dissemination_brings_every_rank_all_values_nearest_first(reach):
    for size in (*range(1, 40), 257):
        plans, held = [rounds(rank, size, reach) for rank in range(size)], [[rank] for rank in range(size)]
        for round in zip(*plans):
            assert all(rank in round[source].targets for rank in range(size) for source in round[rank].sources)
            held = [[each for r in (rank, *round[rank].sources) for each in held[r]] for rank in range(size)]
        assert all(held[rank][:size] == [(rank - d) % size for d in range(size)] for rank in range(size))


def messages(rank, reach):
    StoreLink.reach = GlooLink.reach = reach
    channel = Workspace.of(None).channel
    for length in (0, 1, LETTER_BYTES - 1, LETTER_BYTES, 3 * LETTER_BYTES + 5):
        letters = [random.Random(each).randbytes(length) for each in range(5)]
        assert channel.all_gather(letters[rank]) == letters
        assert channel.merge(letters[rank], max) == max(letters)
    assert channel.agree("the same", "", rank) == 4
    if reach > 5:
        with pytest.raises(ValueError, match="is in another collective"):
            channel.all_gather(bytes(LETTER_BYTES + (rank == 3)))
    return channel.hosts


@pytest.mark.parametrize(("hosts", "reach"), [("aaaaa", 16), ("abaca", 16), ("abaca", 2)])
def test_the_channel_carries_any_length_and_knows_the_hosts(hosts, reach):
    assert values(run_job(hosts, messages, reach)) == [["abc".index(host) for host in hosts]] * 5


def sums(rank):
    transport, size = Workspace.of(None).transport(CPU), dist.get_world_size()
    for shape in [(0, 3), (1, 1), (7, 5), (64, 300)]:
        # Whole numbers add exactly in FP32, but not in BF16: a second rounding would show.
        partials, bias = (torch.randint(-255, 256, each).bfloat16() for each in ((size, *shape), shape[1:]))
        total = partials.float().sum(0)
        assert same_bits(userbuffers.all_reduce(partials[rank]), total.bfloat16())
        assert same_bits(start_all_reduce(partials[rank], transport, bias=bias).wait(), (total + bias).bfloat16())
        assert same_bits(userbuffers.all_reduce(partials[rank].long() << 40), total.long() << 40)
    for fp8, least, most in ((False, 0, 1e-6), (True, 0.015, 0.045)):
        partials = torch.randn(size, 700, 500)
        got = userbuffers.all_reduce(partials[rank], fp8=fp8)
        assert least <= error(got, partials.sum(0)) < most
        assert same_bits(userbuffers.all_gather(got[None]), got.expand(size, -1, -1))
    assert (userbuffers.workspace_bytes() > 0) == (transport.levels is not None)
    userbuffers.free()
    assert userbuffers.workspace_bytes() == 0 and userbuffers.all_reduce(torch.ones(())) == size
    return transport.name, transport.levels and [(each.name, each.size) for each in transport.levels]


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("hosts", "inside", "between"), [("aabb", 2, 2), ("abbaba", 3, 2), ("aaaabb", 2, 3), ("aab", None, None)]
)
def test_a_hierarchical_all_reduce_rounds_once_and_gives_all_the_same_bits(hosts, inside, between):
    levels = inside and [("host", inside), ("process_group", between)]
    outcomes = run_job(hosts, sums, USERBUFFERS_ALLREDUCE="hierarchical")
    assert values(outcomes) == [("process_group", levels)] * len(hosts)
    ((level, message),) = (line for outcome in outcomes.values() for line in outcome.log)
    assert level == "INFO" and "the ranks are on 2 hosts" in message


def bytes_between_hosts(rank):
    exchange, all_gather, counts = ProcessGroupTransport.exchange, ProcessGroupTransport.all_gather, []
    Workspace.of(None).transport(CPU)

    def counted_exchange(self, sends, receives, *options):
        counts[-1] += sum(tensor.nbytes for peer, tensor in sends if peer // 3 != rank // 3)
        return exchange(self, sends, receives, *options)

    def counted_all_gather(self, out, shard):
        counts[-1] += 3 * shard.nbytes
        return all_gather(self, out, shard)

    ProcessGroupTransport.exchange, ProcessGroupTransport.all_gather = counted_exchange, counted_all_gather
    for os.environ["USERBUFFERS_ALLREDUCE"] in ("auto", "two_shot"):
        counts.append(0)
        userbuffers.all_reduce(torch.ones(600_000))
    return counts


def test_a_large_all_reduce_is_hierarchical_by_default_and_sends_less_between_hosts():
    assert values(run_job("aaabbb", bytes_between_hosts)) == [[800_000, 2_400_000]] * 6


def odd_groups(rank):
    found = []
    for members in ([0, 3], [1, 2, 4], [0, 1], [4], [0, 1, 2, 3]):
        group = dist.new_group(members)
        if rank in members:
            assert userbuffers.all_gather(torch.tensor([rank]), group).tolist() == members
            found.append(Workspace.of(group).transport(CPU).name)
    return found


def test_groups_of_any_ranks_each_take_their_own_transport():
    assert values(run_job("abbab", odd_groups))[:2] == [["host", "process_group", "process_group"]] * 2
