"""A fresh job of CPU ranks for each test, whose ranks may be killed, stopped, limited, or put on pretended hosts."""

import logging
import logging.handlers
import multiprocessing
import os
import time
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["distfp8", "pytest"])  # so that a rank starts in milliseconds

# Each way that CPU tensors can travel: the ranks' hosts, and the variables.
WAYS = {
    "host": ("aaaa", {"USERBUFFERS_TRANSPORT": "host"}),
    "process_group": ("aaaa", {"USERBUFFERS_TRANSPORT": "process_group"}),
    "hierarchical": ("aabb", {"USERBUFFERS_ALLREDUCE": "hierarchical"}),
}


class Outcome(NamedTuple):
    value: object
    error: BaseException | None
    log: list[tuple[str, str]]  # userbuffers' levels and messages


def serve(rank, size, environment, port, pipe, function, args):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logger, handler = logging.getLogger("userbuffers"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    value = error = None
    try:
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", None, timedelta(seconds=300), size, rank, store)
        value = function(rank, *args)
    except BaseException as raised:
        error = raised if isinstance(raised, Exception) else AssertionError(str(raised))
    pipe.send(Outcome(value, error, [(record.levelname, record.getMessage()) for record in handler.buffer]))
    time.sleep(600)  # a survivor must not owe its answer to the exit of another


def run_job(hosts, function, *args, lost=(), seconds=120, **variables):
    """Call `function(rank, *args)` on a rank for each letter of `hosts`. The `lost` ranks are not waited for."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "UB_TIMEOUT": "60"} | variables
    workers, outcomes = {}, {}
    # Not a file, which a rank's limit on shared memory would cover too.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    try:
        for rank, host in enumerate(hosts):
            ours, theirs = CONTEXT.Pipe()
            place = (rank, len(hosts), environment | {"USERBUFFERS_HOST_ID": host}, store.port, theirs)
            workers[ours] = CONTEXT.Process(target=serve, args=(*place, function, args))
            workers[ours].start()
            theirs.close()
        pipes, deadline = list(workers), time.monotonic() + seconds
        while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in lost and rank not in outcomes]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung"
            outcomes |= {pipes.index(pipe): pipe.recv() for pipe in ready}
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
    return dict(sorted(outcomes.items()))


def values(outcomes):
    for outcome in outcomes.values():
        if outcome.error is not None:
            raise outcome.error
    return [outcome.value for outcome in outcomes.values()]
