"""A rank is killed or stopped. Every survivor gets right results, and then an error that names it."""

import functools
import itertools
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
from tests.jobs import GPU_WAYS, WAYS, on_gpu, run_job, values
from userbuffers.workspace import Workspace

CPU, VICTIM = torch.device("cpu"), 2


def named(error):
    assert isinstance(error, userbuffers.PeerError), repr(error)
    return [int(rank) for rank in re.match(r"Rank ([\d or]+) (has|did)", str(error))[1].split(" or ")]


def strike(number):
    os.kill(os.getpid(), number)


def strike_inside_the_next_transfer(number, device):
    """After the ranks have agreed on it, and before this one sends."""
    transport = Workspace.of(None).transport(device)
    for each in (transport, *(transport.levels or ())):
        each.open = each.exchange = lambda *_, **__: strike(number)


def ring(value):
    rank, size, arrived = dist.get_rank(), dist.get_world_size(), value.new_empty(1000)
    userbuffers.exchange({(rank + 1) % size: value.repeat(1000)}, {(rank - 1) % size: arrived}).wait()
    return arrived


def layer_step(value):
    features, options = 16 * dist.get_world_size(), {"init_method": torch.nn.init.ones_, "device": value.device}
    layer = te.Linear(features, 64, tp_group=dist.group.WORLD, parallel_mode="row", sequence_parallel=True, **options)
    with te.autocast():
        out = layer(value.repeat(96, 16))
    userbuffers.check()  # a layer's fault shows at the next call, as it must on a GPU
    return out.detach().round() - (features - 1) * value


@functools.cache
def captured_gather(device):
    graph, shard = torch.cuda.CUDAGraph(), torch.ones(1000, device=device)
    userbuffers.all_gather(shard)
    with torch.cuda.graph(graph):
        return graph, shard, userbuffers.all_gather(shard)


def replay(value):
    userbuffers.check()  # as a graphed module does
    graph, shard, gathered = captured_gather(value.device)
    shard.copy_(value)
    graph.replay()
    return gathered


def summed(collective, length, value):
    return collective(value.repeat(length)) - (dist.get_world_size() - 1) * value


def gather(value):
    return userbuffers.all_gather(value.repeat(1000))


CALLS = {  # each gives copies of its value
    "all_gather": gather,
    "reduce_scatter": functools.partial(summed, userbuffers.reduce_scatter, 1000),
    "all_reduce": functools.partial(summed, userbuffers.all_reduce, 200_000),
    "exchange": ring,
    "layer": layer_step,
}


def lose_a_rank(rank, call, when, number, timeout):
    """No two calls have the same result, so a stale one shows. Only a GPU may give NaN before it raises."""
    has_gpu, everyone = dist.get_backend() == "nccl", dist.new_group(backend="gloo")
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else CPU
    numbers = itertools.count(1.0)

    def attempt(may_be_nan):
        value = next(numbers)
        result = call(torch.full((1,), value, device=device)).cpu()  # so the host is blocked while the GPU waits
        assert (result.eq(value) | result.isnan() & may_be_nan).all(), f"{result.unique()} in place of {value}"

    for _ in range(0 if when == "before the first call" else 2):
        attempt(may_be_nan=False)
    dist.barrier(everyone)
    os.environ["UB_TIMEOUT"] = str(timeout)
    if rank == VICTIM and when == "inside a call":
        strike_inside_the_next_transfer(number, device)
    elif rank == VICTIM:
        time.sleep(0.2)  # for the others to leave the barrier
        strike(number)
    start, errors = time.monotonic(), []
    while len(errors) < 2:
        try:
            attempt(may_be_nan=has_gpu)
            assert not errors
        except userbuffers.PeerError as error:
            errors.append(error)
    return errors, time.monotonic() - start


def survivors(way, call, *args):
    hosts, variables = WAYS[way]
    return values(run_job(hosts, lose_a_rank, CALLS[call], *args, lost=[VICTIM], **variables))


@pytest.mark.sampled(3)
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


def lose_a_gpu(way, call, when, number):
    (hosts, variables), timeout = GPU_WAYS[way], 4
    arguments = (call, when, number, timeout)
    outcomes = run_job(hosts, lose_a_rank, *arguments, device="cuda", lost=[VICTIM], **variables)
    for errors, seconds in values(outcomes):
        assert all(VICTIM in named(error) for error in errors), errors
        assert seconds < 3 * timeout + 10  # a wait within a host, one between hosts and a roll call, on a busy GPU


@pytest.mark.parametrize("way", [*map(on_gpu, GPU_WAYS)])
def test_a_gpu_rank_that_is_killed_inside_a_call_is_named(way):
    lose_a_gpu(way, CALLS["all_reduce"], "inside a call", signal.SIGKILL)


@pytest.mark.parametrize("way", [*map(on_gpu, GPU_WAYS)])
def test_a_gpu_rank_that_stalls_inside_a_call_is_named(way):
    lose_a_gpu(way, CALLS["all_reduce" if way == "hierarchical" else "layer"], "inside a call", signal.SIGSTOP)


@pytest.mark.gpu
def test_a_replayed_graph_does_not_wait_for_nccl_for_ever():
    lose_a_gpu("process_group", replay, "between calls", signal.SIGSTOP)


@pytest.mark.sampled(1)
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
