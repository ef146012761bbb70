"""Overlapped calls get through, whatever else holds SMs until they have. Small integers make every sum exact."""

import random

import pytest
import torch
from mirror import mirrored_rank
from neighbour import Neighbour

from distfp8.kernels.gemm import Product, has_kernel
from distfp8.kernels.matrix import E4M3, QuantizedMatrix
from distfp8.tensor_parallel.methods import ATOMIC, NONE, RING, OverlapMethod
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter
from userbuffers import plan

pytestmark = pytest.mark.gpu

RANKS, ROWS, FEATURES, DEPTH, SHIFTS = 8, 512, 2048, 256, 64


@pytest.fixture(scope="module")
def neighbour():
    if not has_kernel(torch.empty(1, device="cuda")):
        pytest.skip("needs our GEMM")
    return Neighbour()


class Calls:
    """Of a rank whose peers are its mirror images, so that all wait for each other as it waits for itself. Each call
    takes another window of the rows, which shows a stale slot."""

    def __init__(self):
        a, b = (
            torch.randint(-2, 3, (rows, DEPTH), device="cuda").float() for rows in (RANKS * ROWS + SHIFTS, FEATURES)
        )
        self.rows, self.products, one = a.to(E4M3), a @ b.t(), a.new_ones(())
        self.input, self.transport = self.rows[: RANKS * ROWS].clone(), mirrored_rank(RANKS)
        self.wrong, self.outputs = torch.zeros((), dtype=torch.int64, device="cuda"), {}
        operands = QuantizedMatrix(self.input, one), Product(QuantizedMatrix(b.to(E4M3), one), None, a.dtype, True)
        methods = [OverlapMethod(name, copy_engine=ce) for name in (ATOMIC, ATOMIC, RING) for ce in (False, True)]
        self.kinds = [(gathers, method) for gathers in (False, True) for method in (*methods, OverlapMethod(NONE))]
        self.runs = {kind: self.planned(*kind, *operands) for kind in self.kinds}
        for kind in self.kinds * 2:
            self(kind, 0)
        torch.cuda.synchronize()

    def planned(self, gathers, method, *operands):
        def overlapped(a, product):
            if gathers:
                return gather_then_multiply(a.part(slice(0, ROWS)), product, self.transport, method)
            return multiply_then_scatter(a, product, self.transport, method).wait()

        out = self.outputs[gathers, method] = self.products.new_empty(RANKS * ROWS if gathers else ROWS, FEATURES)
        return plan.bound(lambda out, *operands: out.copy_(overlapped(*operands)), out, *operands)

    def capture(self):
        for kind, run in list(self.runs.items()):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                run()
            self.runs[kind] = graph.replay
            self(kind, 0)
        torch.cuda.synchronize()

    def __call__(self, kind, shift):
        window = slice(shift, shift + RANKS * ROWS)
        self.input.copy_(self.rows[window])
        self.runs[kind]()
        chunks = self.products[window].view(RANKS, ROWS, FEATURES)
        self.wrong += (self.outputs[kind].view(-1, ROWS, FEATURES) != (chunks[0] if kind[0] else chunks.sum(0))).sum()


@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphed"])
@pytest.mark.parametrize(("count", "held"), [(10_000, range(8, 65, 4)), (300, [120])], ids=["8 to 64", "nearly all"])
def test_no_call_stalls_or_is_wrong(neighbour, count, held, graphed, monkeypatch):
    monkeypatch.setenv("UB_TIMEOUT", "1")
    rng, calls = random.Random(0), Calls()
    if graphed:
        calls.capture()
    for _ in range(count // 100):
        torch.cuda._sleep(10**7)  # so that the host gets ahead, and the delays decide who comes first
        for _ in range(100):
            with neighbour.holding(rng.choice(held), rng.randrange(150_000)):
                torch.cuda._sleep(rng.randrange(50_000))
                calls(rng.choice(calls.kinds), rng.randrange(SHIFTS))
        assert not neighbour.gave_up()
        calls.transport.check()
    assert calls.wrong == 0
    plan.forget_all()
