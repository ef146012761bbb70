"""The threads that keep NCCL's deadline, on CPU ranks. The test counts the waits, as a stream would."""

import ctypes
import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.jobs import run_job, values
from userbuffers import PeerError, native
from userbuffers.transports.process_group import Calls
from userbuffers.transports.watch import Watch, _Words

CPU = torch.device("cpu")


def watch_of_the_world():
    """Also its words, and an event that stands for the abort."""
    words, aborted = _Words(), threading.Event()
    native.kernels = SimpleNamespace(new_watch=lambda _: ctypes.addressof(words))
    watch = Watch(dist.group.WORLD, CPU, lambda error: error)
    watch._nccl = SimpleNamespace(get_error=lambda: SimpleNamespace(name="SUCCESS"), abort=aborted.set)
    dist.barrier()
    return watch, words, aborted


def replay_without_rank_1(rank):
    watch, words, aborted = watch_of_the_world()
    os.environ["UB_TIMEOUT"] = "0.5"
    time.sleep(1)
    watch.check()
    dist.barrier()
    if rank == 0:
        words.begun += 1
    assert aborted.wait(20) and words.given_up
    with pytest.raises(PeerError, match=["NCCL did not finish", "another rank gave up"][rank]):
        watch.check()


def test_a_replayed_wait_ends_at_the_present_timeout_and_a_rank_that_is_not_waiting_hears_of_it():
    values(run_job("aa", replay_without_rank_1))


def order_of_launches(rank, capturing):
    calls, order = Calls(dist.group.WORLD, CPU, lambda error: error), []
    calls._watch, _words, _ = watch_of_the_world()
    native.queue, torch.cuda.is_current_stream_capturing = lambda _: None, lambda: capturing
    native.kernels.begin_wait = lambda *_: order.append("begin")
    native.kernels.end_wait = lambda *_: order.append("end")
    calls.start(lambda: order.append("transfer") or [], [], []).wait()
    calls._watch.close()
    return order


def test_a_graph_counts_before_its_transfer_and_a_stream_only_as_it_waits():
    assert values(run_job("a", order_of_launches, True)) == [["begin", "transfer", "end"]]
    assert values(run_job("a", order_of_launches, False)) == [["transfer", "begin", "end"]]
