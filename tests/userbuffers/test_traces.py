"""What userbuffers holds of the machine, who can see it, and what is left afterwards."""

import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.jobs import WAYS, run_job, values
from userbuffers.workspace import Workspace


def descriptors():
    links = [Path(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [os.readlink(link) for link in links if link.is_symlink()]


def holdings():
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:" in line]
    return len(descriptors()), len(shared), len(os.listdir("/proc/self/task"))


def allocated_bytes():
    """By glibc's count, which unlike the resident size leaves out what was freed and is only kept for reuse."""

    class Counts(ctypes.Structure):
        _fields_ = (("words", ctypes.c_int * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Counts
    words = mallinfo().words
    return words[4] + words[7]  # mapped on their own, and in use in the heaps


def open_and_close(rank, by_destroying, turns):
    gc.disable()
    for turn in range(5 + turns):
        group = dist.new_group() if by_destroying else None
        assert userbuffers.all_reduce(torch.ones(1000), group).eq(dist.get_world_size()).all()
        if by_destroying:
            dist.destroy_process_group(group)
            del group
        else:
            userbuffers.free()
        assert userbuffers.workspace_bytes() == 0
        if turn == 4:
            before, allocated = holdings(), allocated_bytes()
    assert holdings() == before
    return (allocated_bytes() - allocated) / turns


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("way", "by_destroying", "turns"),
    [
        *((way, False, 100) for way in WAYS),
        ("host", True, 100),
        ("process_group", True, 20),
        ("hierarchical", True, 10),
    ],
)
def test_opening_and_closing_a_workspace_leaks_nothing(way, by_destroying, turns):
    hosts, variables = WAYS[way]
    hosts = hosts if way == "hierarchical" else hosts[:2]
    # torch's flight recorder keeps its latest 2,000 calls.
    grown = values(run_job(hosts, open_and_close, by_destroying, turns, TORCH_FR_BUFFER_SIZE="0", **variables))
    # Bytes a turn. Of a destroyed group there remain its keys in the store, and the object that says it is gone.
    assert max(grown) < (16384 if by_destroying else 2048)


def traces(rank):
    dist.barrier()
    before = set(descriptors())
    assert userbuffers.all_reduce(torch.ones(8)).eq(2).all()
    return set(descriptors()) - before


def test_within_a_host_it_opens_no_socket_and_nothing_that_has_a_name():
    for opened in values(run_job("aa", traces)):
        assert opened and all(link.startswith("/memfd:") and link.endswith("(deleted)") for link in opened)


def use_a_destroyed_group(rank):
    workspace = Workspace.of(group := dist.new_group())
    arrived = torch.empty(3)
    in_flight = userbuffers.exchange({1 - rank: torch.full((3,), 7.0)}, {1 - rank: arrived}, group)
    dist.destroy_process_group(group)
    assert userbuffers.workspace_bytes() > 0
    in_flight.wait()
    assert arrived.eq(7).all() and userbuffers.workspace_bytes(group) == 0
    userbuffers.free(group)
    with pytest.raises(ValueError, match="This process group has been destroyed"):
        userbuffers.all_reduce(torch.ones(1), group)
    with pytest.raises(userbuffers.PeerError, match=r"The group of ranks \[0, 1\] has been destroyed"):
        workspace.agree("a layer's call")


def test_a_destroyed_group_finishes_its_transfer_and_then_says_that_it_is_gone():
    values(run_job("aa", use_a_destroyed_group))
