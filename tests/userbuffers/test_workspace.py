import os

import pytest
import torch

import userbuffers
from userbuffers.peer.layout import Push
from userbuffers.workspace import Workspace


def grow_and_free(group, device):
    userbuffers.free(group)
    assert userbuffers.workspace_bytes(group) == 0
    sizes, descriptors = [], []
    for elements in (10, 1000, 1 << 20, 10):
        assert userbuffers.all_gather(torch.ones(elements, device=device), group).eq(1).all()
        sizes.append(userbuffers.workspace_bytes(group))
    assert 0 < sizes[0] == sizes[1] < 3 * 4 << 20 <= sizes[2] == sizes[3] < 13 << 20
    for _ in range(3):
        userbuffers.all_gather(torch.ones(1, device=device), group)
        userbuffers.free(group)
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert userbuffers.workspace_bytes(group) == 0 and descriptors[1] == descriptors[2]


def test_the_workspace_grows_reports_its_size_and_can_be_freed(ranks):
    ranks.run(3, grow_and_free)


def stale_buffer(group, device, copy_engine):
    """Rank 1 never closes its round, so rank 0's next message finds no room."""
    transport = Workspace.of(group).transport(torch.ones(1, device=device).device)
    shard, how = torch.ones(8, device=device), Push(beside=True, copy_engine=copy_engine)
    userbuffers.all_gather(shard, group)
    os.environ["UB_TIMEOUT"] = "0.5"
    for _ in range(2 - group.rank()):
        round = transport.open(shard.shape, shard.dtype, how)
        round.share(shard)
        if group.rank() == 0:
            round.close()
    if group.rank() == 0:
        with pytest.raises(userbuffers.PeerError, match="Rank 1 did not finish its previous call"):
            userbuffers.check(group)
    os.environ["UB_TIMEOUT"] = "60"
    userbuffers.free(group)
    assert userbuffers.all_reduce(shard, group).eq(2).all()


@pytest.mark.parametrize("copy_engine", [False, True])
def test_a_credit_that_never_comes_names_the_peer(ranks, copy_engine):
    ranks.run(2, stale_buffer, copy_engine)
