"""Unless UB_TIMEOUT is set, a rank waits for a peer as long as its process group would."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.jobs import WAYS, run_job, values
from userbuffers import timeout
from userbuffers.timeout import Timeout
from userbuffers.workspace import Workspace


def seconds_in_force(rank):
    def change(seconds):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))

    groups = dist.group.WORLD, dist.new_group(), dist.new_group(timeout=timedelta(seconds=77))
    timeouts = [Workspace.of(group).channel.timeout for group in groups]
    usual = 600 if dist.get_backend() == "nccl" else 1800
    assert [each() for each in timeouts] == [300, usual, 77]
    change(7200)
    assert [each() for each in timeouts] == [7200, 7200, 77]
    assert str(timeouts[0]) == "7200 seconds (the process group's timeout, as UB_TIMEOUT is unset)"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UB_TIMEOUT", "5")
        assert [each() for each in timeouts] == [5] * 3 and str(timeouts[0]) == "UB_TIMEOUT=5 seconds"
    return Timeout()()


def test_the_variable_comes_first_then_the_group_then_the_job(device):
    assert values(run_job("aa", seconds_in_force, device=device, UB_TIMEOUT="")) == [600] * 2


def be_late(rank, seconds, inside):
    """The last rank is late for a call, or for its transfer once the ranks have agreed on it."""
    timeout._WITHOUT_A_GROUP = 0.1
    ones = torch.ones(200_000)
    userbuffers.all_reduce(ones)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
    if rank == 3:
        workspace = Workspace.of(None)
        agree, delay = workspace.agree, 1 if seconds > 1 else 100

        def late(*args):
            time.sleep(0 if inside else delay)
            number = agree(*args)
            time.sleep(delay if inside else 0)
            return number

        workspace.agree = late
    return userbuffers.all_reduce(ones).unique().item()


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("inside", [False, True], ids=["for a call", "inside a call"])
def test_a_late_rank_is_waited_for_within_the_groups_timeout(way, inside):
    hosts, variables = WAYS[way]
    assert values(run_job(hosts, be_late, 60, inside, UB_TIMEOUT="", **variables)) == [4] * 4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("inside", [False, True], ids=["for a call", "inside a call"])
def test_a_rank_that_outlasts_the_groups_timeout_is_an_error_that_says_so(way, inside):
    hosts, variables = WAYS[way]
    for outcome in run_job(hosts, be_late, 0.5, inside, lost=[3], UB_TIMEOUT="", **variables).values():
        assert isinstance(outcome.error, userbuffers.PeerError)
        assert "within 0.5 seconds (the process group's timeout" in str(outcome.error)
