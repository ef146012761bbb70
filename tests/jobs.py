"""A fresh job for each test, whose ranks may be killed, stopped, limited, or put on pretended hosts."""

import faulthandler
import logging
import logging.handlers
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from tests.ranks import sharing_one_gpu
from userbuffers import build

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["distfp8", "pytest"])  # so that a rank starts in milliseconds; neither starts CUDA

DEADLINES = {"cpu": 120, "cuda": 70}  # seconds; a job takes about 25 on a GPU that four share

# Each way that CPU tensors can travel: the ranks' hosts, and the variables.
WAYS = {
    "host": ("aaaa", {"USERBUFFERS_TRANSPORT": "host"}),
    "process_group": ("aaaa", {"USERBUFFERS_TRANSPORT": "process_group"}),
    "hierarchical": ("aabb", {"USERBUFFERS_ALLREDUCE": "hierarchical"}),
}
GPU_WAYS = {
    "cuda_ipc": ("aaa", {"USERBUFFERS_TRANSPORT": "cuda_ipc"}),
    "process_group": ("aaa", {"USERBUFFERS_TRANSPORT": "process_group"}),
    "hierarchical": WAYS["hierarchical"],
    "nvshmem": (  # the other host's ranks are reached by puts
        "aabb",
        {
            "USERBUFFERS_TRANSPORT": "nvshmem",
            "USERBUFFERS_NVSHMEM_BYTES": str(1 << 26),
            "NVSHMEM_REMOTE_TRANSPORT": "none",
        },
    ),
}


def on_gpu(way, *values):
    """Parameters that start with one of GPU_WAYS."""
    absent = way == "nvshmem" and build.recorded().nvshmem_library is None
    marks = [pytest.mark.gpu, pytest.mark.skipif(absent, reason="needs a build with NVTE_ENABLE_NVSHMEM=1")]
    return pytest.param(way, *values, marks=marks)


class Outcome(NamedTuple):
    value: object
    error: BaseException | None
    log: list[tuple[str, str]]  # userbuffers' levels and messages


def join(rank, size, device, port):
    if device == "cuda":
        if torch.cuda.device_count() < size:
            os.environ.update(sharing_one_gpu(rank))
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", None, timedelta(seconds=300), size, rank, store)


def serve(rank, place, environment, output, seconds, pipe, function, args):
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable(2)
    # Every thread's stack, while all ranks still live, and again as the deadline ends this one. Neither needs the GIL.
    faulthandler.dump_traceback_later(seconds * 2 / 3, file=2)
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    signal.alarm(seconds)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logger, handler = logging.getLogger("userbuffers"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    value = error = trace = None
    try:
        join(rank, *place)
        value = function(rank, *args)
    except BaseException as raised:
        error, trace = raised if isinstance(raised, Exception) else AssertionError(str(raised)), traceback.format_exc()
    pipe.send((Outcome(value, error, [(record.levelname, record.getMessage()) for record in handler.buffer]), trace))
    time.sleep(seconds)  # a survivor must not owe its answer to the exit of another


def collect(pipes, seconds):
    """`pipes` maps each to its rank."""
    outcomes, deadline = {}, time.monotonic() + seconds
    while waiting := [pipe for pipe, rank in pipes.items() if rank not in outcomes]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hung"
        for pipe in ready:
            try:
                outcomes[pipes[pipe]], trace = pipe.recv()
            except EOFError:
                raise AssertionError(f"rank {pipes[pipe]} crashed or hung; its output says where") from None
            print(f"rank {pipes[pipe]}: {outcomes[pipes[pipe]]!r:.3000}\n{trace or ''}")
    return dict(sorted(outcomes.items()))


def run_job(hosts, function, *args, device="cpu", lost=(), seconds=None, **variables):
    """Call `function(rank, *args)` on a rank for each letter of `hosts`. The `lost` ranks are not waited for.

    Each rank's outcome and output are printed, which pytest shows if the test fails.
    """
    seconds = seconds or DEADLINES[device]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "UB_TIMEOUT": str(seconds // 2)} | variables
    workers, pipes = [], {}
    # Not a file, which a rank's limit on shared memory would cover too.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, str(rank)) for rank in range(len(hosts))]
        try:
            for rank, (host, output) in enumerate(zip(hosts, outputs)):
                output.touch()
                ours, theirs = CONTEXT.Pipe()
                setup = (rank, (len(hosts), device, store.port), environment | {"USERBUFFERS_HOST_ID": host}, output)
                worker = CONTEXT.Process(target=serve, args=(*setup, seconds, theirs, function, args))
                worker.start()
                theirs.close()
                workers.append(worker)
                pipes[ours] = rank
            return collect({pipe: rank for pipe, rank in pipes.items() if rank not in lost}, seconds + 10)
        finally:
            for worker in workers:
                worker.kill()
            for rank, (worker, output) in enumerate(zip(workers, outputs)):
                worker.join()
                print(f"output of rank {rank}:\n{output.read_text(errors='replace')[-20000:]}")


def values(outcomes):
    for outcome in outcomes.values():
        if outcome.error is not None:
            raise outcome.error
    return [outcome.value for outcome in outcomes.values()]
