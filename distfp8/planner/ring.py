"""A model of causal attention's time, forward plus backward, and of what a context-parallel ring adds to it.

Its constants come from scripts/bench_context.py, at 131,072 tokens on 8 ranks with 32 and 8 heads of 128.
"""

import math
from typing import NamedTuple

SECONDS_PER_SCORE = 0.912 / (131072**2 / 2 * 32)
FORWARD = 0.26  # of the math
STEP = 0.8e-3 / (16384 * 32)  # a ring step's merges, for each token and query head
HEAD_BYTES = 256
LATENCY = 5e-6


class Attention(NamedTuple):
    """Of one sequence. Heads are counted as if they had 128 channels."""

    ranks: int
    tokens: float  # of each rank
    heads: float
    kv_heads: float
    node: int  # of its ranks on one node
    inside: float  # bytes a second
    between: float

    @property
    def ideal(self) -> float:
        return SECONDS_PER_SCORE * (self.ranks * self.tokens) ** 2 / 2 * self.heads / self.ranks

    def transfer(self, heads: float, ranks: int) -> float:
        """Seconds for one rank's tokens of so many heads, among so many consecutive ranks."""
        return LATENCY + self.tokens * heads * HEAD_BYTES / (self.inside if ranks <= self.node else self.between)


def ring(job: Attention, a2a_size: int = 1) -> float:
    """The math, and the ring between a2a groups. Backward, keys and their gradients share the link."""
    work = job.ideal * (math.ceil(job.heads / a2a_size) * a2a_size / job.heads if a2a_size > 1 else 1)
    if (steps := job.ranks // a2a_size) == 1:
        return work
    block = job.transfer(2 * max(job.kv_heads, a2a_size), job.ranks)
    waits = max(0, block - FORWARD * work / steps) + max(0, 2 * block - (1 - FORWARD) * work / steps)
    return work + (steps - 1) * (waits + STEP * job.tokens * job.heads) + block
