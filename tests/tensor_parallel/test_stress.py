"""The flag protocol under changing sizes, random delays and poisoned buffers. Small integers make every sum exact."""

import random
import time

import pytest
import torch

from distfp8.kernels.gemm import Product
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.tensor_parallel import methods as plans
from distfp8.tensor_parallel.methods import ATOMIC, NONE, PIPELINE, RING, OverlapMethod
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter
from tests.tensor_parallel.threads import run_threads
from userbuffers import PeerError
from userbuffers.collectives import start_all_reduce
from userbuffers.peer.layout import MAX_PARTS, Lane

BATCH = 20
MOST_ROWS = 400


class Problem:
    """Each call multiplies a random window of these rows."""

    def __init__(self, size, n, k, device):
        a, b = (torch.randint(-2, 3, (size, rows, k), device=device).float() for rows in (MOST_ROWS * (size + 1), n))
        self.gathered, self.summed = a[0] @ b.mT, (a @ b.mT).sum(0)
        self.a, self.b, self.one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), a.new_ones(())

    def call(self, rank, rng):
        """A result, and what it should be."""
        rows, start = rng.choice([1, 16, 128, 256, rng.randint(1, MOST_ROWS)]), rng.randrange(MOST_ROWS)
        whole, own = (
            slice(start, start + rank.size * rows),
            slice(start + rank.rank * rows, start + (rank.rank + 1) * rows),
        )
        product = Product(QuantizedMatrix(self.b[rank.rank], self.one), None, torch.float32, rng.random() < 0.5)
        name = rng.choices([ATOMIC, NONE, RING, PIPELINE], [16, 2, 1, 1])[0]
        method, kind = OverlapMethod(name, 2, rng.random() < 0.5, copy_engine=rng.random() < 0.5), rng.random()
        if kind < 0.47 and name != PIPELINE:
            got = gather_then_multiply(QuantizedMatrix(self.a[0, own], self.one), product, rank, method)
            return got, self.gathered[rank.rank, whole]
        a = QuantizedMatrix(self.a[rank.rank, whole], self.one)
        if kind < 0.94:
            return multiply_then_scatter(a, product, rank, method).wait(), self.summed[own]
        return start_all_reduce(product.of(a), rank, method.push).wait(), self.summed[whole]


def wrong_elements(size, device, calls, monkeypatch, tamper=None):
    if device == "cuda":
        sms = torch.cuda.get_device_properties().multi_processor_count
        monkeypatch.setenv("NVTE_EXT_MARGIN_SM", str(sms - sms // size // 2))
    monkeypatch.setenv("UB_TIMEOUT", "1" if tamper else "20")
    monkeypatch.setattr(plans, "LEAST_PART_BYTES", 1 << 16)
    problems = [Problem(size, n, k, device) for n, k in [(16, 16), (136, 400), (768, 128)]]

    def main(rank):
        rng, wrong, queueing = random.Random(0), torch.zeros((), dtype=torch.int64, device=device), 0.0
        rounds = [rank.open((size * MOST_ROWS, 768), torch.float32) for _ in range(2)]  # growth would line the ranks up
        for round in rounds:
            round.close()
        if tamper:
            rank.tamper = lambda round: tamper(rank, round)
        for _ in range(calls // BATCH):
            if device == "cuda":  # hold the GPU back while the host queues a batch, which then runs at full speed
                torch.cuda.current_stream().synchronize()
                rank.meet()
                torch.cuda._sleep(int(1.5e9 * min(queueing, 0.1)))
            start = time.perf_counter()
            for _ in range(BATCH):
                got, want = rng.choice(problems).call(rank, rng)
                wrong += (got != want).sum()
            queueing = time.perf_counter() - start
        rank.engine.drain()
        rank.meeting.barrier.wait()
        rank.check()
        return wrong.item()

    return sum(run_threads(size, device, main))


@pytest.mark.parametrize("size", [2, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_ranks_running_at_once_get_no_wrong_element(device, size, monkeypatch):
    assert wrong_elements(size, device, 10_000 if device == "cuda" else 100, monkeypatch) == 0


def words(rank, round, field):
    start = round.lease.lane - round.lease.health + field.offset
    return rank._control.local[start : start + field.size].view(torch.int64)


def without_credit_wait(rank, round):
    """Every credit seems to have come."""
    round._lane.credits = []
    words(rank, round, Lane.credits).fill_(1 << 40)


def without_flag_wait(rank, round):
    """Every flag seems to be up."""
    transfer = round.transfer
    round.transfer = lambda *args, **kwargs: transfer(*args, **kwargs | {"flagged": False})
    words(rank, round, Lane.arrived).copy_((words(rank, round, Lane.epoch) + 1) * MAX_PARTS * 65536 + round.lease.tag)


@pytest.mark.parametrize("tamper", [without_credit_wait, without_flag_wait])
def test_that_test_fails_without_either_wait(device, tamper, monkeypatch):
    try:
        wrong = wrong_elements(4, device, 200 if device == "cuda" else 60, monkeypatch, tamper)
    except PeerError:  # a sender that runs ahead also raises its next flag too soon, which the receiver reports
        return
    assert wrong > 0
