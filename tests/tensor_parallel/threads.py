"""Ranks as threads of one process. On a GPU their kernels run truly at once, each rank on a share of the SMs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from userbuffers.peer.cuda import CudaEngine
from userbuffers.peer.host import HostEngine
from userbuffers.peer.layout import Region
from userbuffers.transports.peer_memory import Peers, PeerTransport


class Meeting:
    def __init__(self, size):
        self.barrier, self.values = threading.Barrier(size, timeout=60), [None] * size

    def all_gather(self, rank, value):
        self.values[rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


class Rank(PeerTransport):
    """Dawdles at random, and poisons each buffer just before giving it up.

    The threads meet so that every send is queued before any wait for it, but for a GEMM's that does both. Unlike
    separate GPUs, they share hardware queues, in which a wait would otherwise hold up the send.
    """

    def __init__(self, rank, meeting, device):
        def allocate(nbytes):
            local = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            engine.drain()
            return Region(local, meeting.all_gather(rank, local.data_ptr()), lambda: None)

        engine = CudaEngine(device, blocks=2) if device.type == "cuda" else HostEngine()
        peers = Peers(rank, range(len(meeting.values)), allocate, lambda value: meeting.all_gather(rank, value))
        super().__init__("threads", engine, peers)
        self.meeting, self.delays, self.tamper = meeting, random.Random(rank), lambda round: None

    def dawdle(self):
        if self.delays.random() < 0.25:
            microseconds = self.delays.choice([3, 30, 300]) * self.delays.random()
            if self.engine.device.type == "cuda":
                torch.cuda._sleep(int(1700 * microseconds))
            else:
                threading.Event().wait(microseconds * 1e-5)

    def meet(self):
        if self.engine.device.type == "cuda":
            self.meeting.barrier.wait()

    def exchange(self, *args, **kwargs):
        self.meet()  # every credit is queued
        pending = super().exchange(*args, **kwargs)
        self.meet()
        return pending

    def open(self, *args):
        self.meet()
        self.dawdle()
        round, met = super().open(*args), []
        share, wait, close = round.share, round.wait, round.close

        def meet_once():
            if not met:
                met.append(self.meet())

        def poison():
            self.dawdle()
            round.slots.view(-1).view(torch.uint8).fill_(0xFF)

        round.share = lambda *args, **kwargs: (share(*args, **kwargs), meet_once())
        round.wait = lambda *args: (meet_once(), wait(*args))
        round.close = lambda: (meet_once(), poison(), close())
        self.tamper(round)
        return round


def run_threads(size, device, function):
    """Call `function(rank)` on each, with a stream of its own."""
    meeting, device = Meeting(size), torch.empty(0, device=device).device
    # Streams that are made one after another have different hardware queues.
    streams = [torch.cuda.Stream() for _ in range(size)] if device.type == "cuda" else []

    def main(rank):
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.synchronize()
                torch.cuda.set_stream(streams[rank])
            return function(Rank(rank, meeting, device))
        except BaseException:
            meeting.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(main, rank) for rank in range(size)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]
