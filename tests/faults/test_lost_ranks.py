"""A rank is killed or stopped. Every survivor gets right results, and then an error that names it."""

import os
import random
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import distfp8 as te
import userbuffers
from tests.jobs import WAYS, run_job
from userbuffers.workspace import Workspace

CPU, VICTIM = torch.device("cpu"), 2


def named(error):
    assert isinstance(error, userbuffers.PeerError), repr(error)
    return [int(rank) for rank in re.match(r"Rank ([\d or]+) (has|did)", str(error))[1].split(" or ")]


def strike(number):
    os.kill(os.getpid(), number)


def strike_inside_the_next_transfer(number):
    """After the ranks have agreed on it, and before this one sends."""
    transport = Workspace.of(None).transport(CPU)
    for each in (transport, *(transport.levels or ())):
        each.open = each.exchange = lambda *_, **__: strike(number)


def ring(rank):
    arrived = torch.empty(1000)
    userbuffers.exchange({(rank + 1) % 4: torch.full((1000,), 1.0)}, {(rank - 1) % 4: arrived}).wait()
    return arrived


def layer_step(rank):
    layer = te.Linear(32, 64, tp_group=dist.group.WORLD, parallel_mode="row", sequence_parallel=True, device="cpu")
    with te.autocast():
        out = layer(torch.ones(64, 8))
    userbuffers.check()  # a layer's fault shows at the next call, as it must on a GPU
    return out.isfinite().float()


CALLS = {  # each gives ones
    "all_gather": lambda rank: userbuffers.all_gather(torch.ones(1000)),
    "reduce_scatter": lambda rank: userbuffers.reduce_scatter(torch.ones(1000)) / 4,
    "all_reduce": lambda rank: userbuffers.all_reduce(torch.ones(200_000)) / 4,
    "exchange": ring,
    "layer": layer_step,
}


def lose_a_rank(rank, call, when, number, timeout):
    if when != "before the first call":
        assert CALLS[call](rank).eq(1).all()
    dist.barrier()
    os.environ["UB_TIMEOUT"] = str(timeout)
    if rank == VICTIM and when == "inside a call":
        strike_inside_the_next_transfer(number)
    elif rank == VICTIM:
        time.sleep(0.2)  # for the others to leave the barrier
        strike(number)
    start, errors = time.monotonic(), []
    while len(errors) < 2:
        try:
            assert CALLS[call](rank).eq(1).all() and not errors
        except userbuffers.PeerError as error:
            errors.append(error)
    return errors, time.monotonic() - start


def survivors(way, *args):
    hosts, variables = WAYS[way]
    outcomes = run_job(hosts, lose_a_rank, *args, lost=[VICTIM], **variables)
    assert not any(outcome.error for outcome in outcomes.values()), outcomes
    return [outcome.value for outcome in outcomes.values()]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
@pytest.mark.parametrize(
    ("call", "when"),
    [("all_reduce", "before the first call"), ("all_reduce", "between calls"), *((c, "inside a call") for c in CALLS)],
)
def test_a_lost_rank_is_named_and_the_group_stays_failed(way, number, call, when):
    for errors, _ in survivors(way, call, when, number, 1):
        assert all(VICTIM in named(error) for error in errors), errors
        assert number == signal.SIGKILL or "UB_TIMEOUT=1 " in str(errors[0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_no_other_rank_is_blamed_for_one_that_never_joins(way, number):
    for errors, _ in survivors(way, "all_reduce", "between calls", number, 2):
        assert named(errors[0]) == [VICTIM] and "cannot be used again" in str(errors[1])


@pytest.mark.parametrize("when", ["between calls", "inside a call"])
def test_within_a_host_a_death_does_not_wait_for_the_deadline(when):
    for errors, _ in survivors("host", "all_reduce", when, signal.SIGKILL, 1e6):
        assert named(errors[0]) == [VICTIM] and "has exited" in str(errors[0])


def die_at_random(rank, seed):
    assert userbuffers.all_reduce(torch.ones(1)) == 4
    os.environ["UB_TIMEOUT"] = "1"
    if rank == VICTIM:
        threading.Timer(random.Random(seed).uniform(0.02, 0.2), strike, [signal.SIGKILL]).start()
    for step in range(10**9):
        assert userbuffers.all_reduce(torch.full((500_000,), step % 100.0)).eq(4 * (step % 100)).all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(2))
def test_a_death_at_any_moment_gives_no_wrong_number(way, seed):
    hosts, variables = WAYS[way]
    for outcome in run_job(hosts, die_at_random, seed, lost=[VICTIM], **variables).values():
        assert VICTIM in named(outcome.error)
