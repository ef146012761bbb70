"""A transport fails on one rank. All fall back together, or all raise, and one says why."""

import ctypes
import os
import re
import resource

import pytest
import torch

import userbuffers
from tests.jobs import run_job, values
from userbuffers.peer.host import HostEngine
from userbuffers.transports import trial
from userbuffers.workspace import Workspace

CPU = torch.device("cpu")


def limit_shared_memory(nbytes):
    """The limit on a file's size covers it."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def garble(self, lease, transfers, *rest, push=HostEngine.push):
    noise = ctypes.create_string_buffer(transfers[0][2])
    push(self, lease, [(ctypes.addressof(noise), *transfer[1:]) for transfer in transfers], *rest)


def break_rank_1(rank, fault):
    trial._SECONDS = 1
    if rank == 1 and fault in ("garbles", "drops"):
        HostEngine.push = garble if fault == "garbles" else lambda *_: None
    elif rank == 1:
        limit_shared_memory(fault)
    for _ in range(2):
        assert userbuffers.all_reduce(torch.ones(200_000)).eq(Workspace.of(None).size).all()
    transport = Workspace.of(None).transport(CPU)
    return transport.name, transport.levels, userbuffers.workspace_bytes()


FAULTS = [
    (8000, "on rank 1 of the group, .* bytes of shared memory could not be had"),  # too little even for a mailbox
    (100_000, "on rank 1 of the group, .* bytes of shared memory could not be had"),
    (1 << 20, "on rank 1 of the group, 2097152 bytes of shared memory could not be had"),
    ("garbles", "the test pattern arrived wrong"),
    ("drops", "the test pattern did not arrive"),
]


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_all_fall_back_and_the_first_rank_says_why_once(hosts, fault, cause):
    outcomes = run_job(hosts, break_rank_1, fault)
    assert values(outcomes) == [("process_group", None, 0)] * len(hosts)
    ((level, message),) = (line for outcome in outcomes.values() for line in outcome.log)
    assert level == "WARNING" and outcomes[0].log and "use process_group" in message
    assert re.search(cause, message) and "cannot grow" not in message


@pytest.mark.parametrize(("fault", "cause"), FAULTS[2:4])
def test_a_forced_transport_raises_on_every_rank_instead(fault, cause):
    for outcome in run_job("aaa", break_rank_1, fault, USERBUFFERS_TRANSPORT="host").values():
        assert re.search(f"USERBUFFERS_TRANSPORT=host cannot be used: .*{cause}", str(outcome.error))


def outgrow(rank):
    if rank == 1:
        limit_shared_memory(3 << 20)
    assert userbuffers.all_reduce(torch.ones(8)).eq(4).all()
    with pytest.raises(RuntimeError, match=r"cannot grow: on rank 1 .* shared memory .* USERBUFFERS_TRANSPORT="):
        userbuffers.all_reduce(torch.ones(1 << 20))
    assert userbuffers.all_reduce(torch.ones(8)).eq(4).all()
    os.environ["USERBUFFERS_TRANSPORT"] = "process_group"
    assert userbuffers.all_reduce(torch.ones(1 << 20)).eq(4).all()


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_workspace_that_cannot_grow_raises_everywhere_and_its_remedy_works(hosts):
    values(run_job(hosts, outgrow, USERBUFFERS_ALLREDUCE="hierarchical"))
