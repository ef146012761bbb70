"""Four worker processes, started once and reused by every test that needs real ranks."""

import contextlib
import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import distfp8  # noqa: F401  so that the workers freeze its objects too
from userbuffers.transports.peer_memory import PeerTransport

WORLD = 4
MOST_THREADS = 200  # of a worker, at three for each gloo group


def sharing_one_gpu(rank):
    """NCCL refuses two ranks on one GPU unless they seem to be on different hosts."""
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def flags_after_a_fault():
    """A stamp is 8 times its lease's number, and then 16 bits of its shape."""
    lines = []
    for transport in (each for each in gc.get_objects() if type(each) is PeerTransport):
        with contextlib.suppress(Exception):  # its memory may be gone
            for lane in transport.words().lanes[: len(transport._lanes)] if transport.engine.fault() else ():
                arrived, credits = (list(each[: transport.size]) for each in (lane.arrived, lane.credits))
                lines.append(f"epoch {lane.epoch:x} sent {lane.stamp:x} got {[*map(hex, arrived)]} credits {credits}\n")
    return "".join(lines)


def serve(rank, device, rendezvous, pipe):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UB_TIMEOUT=os.environ.get("UB_TIMEOUT", "120"))
    if device == "cuda":
        if torch.cuda.device_count() < WORLD:
            os.environ.update(sharing_one_gpu(rank))
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), WORLD, rank)
    groups = {tuple(range(WORLD)): dist.group.WORLD}
    gc.freeze()  # as in conftest.py
    while True:
        function, members, settings, args, kwargs = pipe.recv()
        if members not in groups:
            groups[members] = dist.new_group(list(members))
        environment = dict(os.environ)
        os.environ.update(settings)
        try:
            torch.manual_seed(0)
            pipe.send((function(groups[members], device, *args, **kwargs) if rank in members else None, None))
        except BaseException:
            pipe.send((None, traceback.format_exc() + flags_after_a_fault()))
        os.environ.clear()
        os.environ.update(environment)


class Ranks:
    def __init__(self, device):
        self.device, self.workers, self.settings = device, {}, {}

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            args = (rank, self.device, f"{self.folder.name}/store", theirs)
            self.workers[ours] = context.Process(target=serve, args=args)
            self.workers[ours].start()

    def stop(self):
        for worker in self.workers.values():
            worker.kill()
            worker.join()
        if self.workers:
            self.folder.cleanup()
        self.workers = {}

    def stop_if_worn(self):
        """Each gloo group that a test leaves behind has a thread that polls, and hundreds take all of the cores."""
        threads = (len(os.listdir(f"/proc/{worker.pid}/task")) for worker in self.workers.values())
        if self.device == "cpu" and any(count > MOST_THREADS for count in threads):
            self.stop()

    def run(self, members, function, *args, timeout=240, **kwargs):
        """Call `function(group, device, *args)` on `members`, a count or a tuple of ranks, all seeded alike."""
        members = tuple(range(members)) if isinstance(members, int) else tuple(members)
        if not all(worker.is_alive() for worker in self.workers.values()):
            self.stop()
        if not self.workers:
            self.start()
        pipes, results, deadline = list(self.workers), {}, time.monotonic() + timeout
        try:
            for pipe in pipes:
                pipe.send((function, members, self.settings, args, kwargs))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    if failure:  # which may only be the echo of another rank's
                        waiting = [each for each in pipes if each not in results and self.workers[each].is_alive()]
                        others = {each: each.recv()[1] for each in waiting if each.poll(0.3)}
                        found = [(pipes.index(each), text) for each, text in ({pipe: failure} | others).items() if text]
                        raise AssertionError("\n".join(f"rank {rank} failed:\n{text}" for rank, text in found))
        except BaseException:
            self.stop()  # the others may be stuck in a collective
            raise
        return [results[pipes[rank]] for rank in members]
