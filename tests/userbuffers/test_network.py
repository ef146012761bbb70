"""How the hosts of a group reach each other, and what they do when they cannot."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.jobs import run_job, values
from userbuffers.bootstrap import gloo
from userbuffers.workspace import Workspace


def link_after_calls():
    size, last = dist.get_world_size(), dist.get_rank() == dist.get_world_size() - 1
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    for value in (1.0, 2.0):
        assert userbuffers.all_reduce(torch.full((1000,), value, device=device)).eq(value * size).all()
    with pytest.raises(ValueError, match="Ranks disagree"):
        userbuffers.all_reduce(torch.ones(1 + last, device=device))
    return type(Workspace.of(None).channel._link).__name__


def refuse(*_):
    raise RuntimeError("Connection refused\nand a stack")


def without_gloo(rank, trouble, troubled):
    gloo._CONNECT_SECONDS = 0.2
    if rank in troubled and trouble == "interface":
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    elif rank in troubled:
        dist.ProcessGroupGloo.__init__ = refuse
    return link_after_calls()


@pytest.mark.parametrize(
    ("trouble", "troubled", "cause"),
    [
        ("interface", [0, 1, 2], "on rank 0 of the group, gloo found no interface"),
        ("interface", [2], "on rank 2 of the group, gloo found no interface"),
        ("connection", [1], "gloo could not connect"),
    ],
    ids=["no interface anywhere", "no interface on one rank", "no connection"],
)
def test_if_gloo_fails_on_any_rank_all_keep_the_store_and_one_warns(device, trouble, troubled, cause):
    outcomes = run_job("aab", without_gloo, trouble, troubled, device=device)
    assert values(outcomes) == ["StoreLink"] * 3
    (warning,) = (message for outcome in outcomes.values() for level, message in outcome.log if level == "WARNING")
    assert cause in warning and "Set GLOO_SOCKET_IFNAME" in warning


def bind(rank, stores):
    del os.environ["GLOO_SOCKET_IFNAME"]
    assert gloo._store_host(dist.group.WORLD.get_group_store()) == "127.0.0.1"
    bound, device = [], gloo._device
    gloo._store_host, gloo._device = lambda _: stores[rank], lambda address: bound.append(address) or device(address)
    return link_after_calls(), *bound


def test_ranks_that_all_reach_the_store_by_loopback_bind_that():
    assert values(run_job("ab", bind, ["127.0.0.1"] * 2)) == [("GlooLink", "127.0.0.1")] * 2


def test_every_rank_binds_the_interface_by_which_other_hosts_reach_the_store():
    """Debian gives a host's own name a loopback address, which is how the store's host then reaches it."""
    interfaces = pytest.importorskip("psutil").net_if_addrs().values()
    addresses = [each.address for interface in interfaces for each in interface if each.family == socket.AF_INET]
    own = next(filter(gloo._is_outward, addresses), None) or pytest.skip("needs an interface besides loopback")
    assert values(run_job("abb", bind, ["127.0.1.1", own, own])) == [("GlooLink", own)] * 3


def come_late(rank):
    gloo._CONNECT_SECONDS = 0.5
    link = link_after_calls()
    time.sleep(1.0 * rank)
    return link, link_after_calls()


def test_the_short_deadline_covers_only_connecting():
    assert values(run_job("ab", come_late)) == [("GlooLink", "GlooLink")] * 2
