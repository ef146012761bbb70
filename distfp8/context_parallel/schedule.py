"""What each rank attends to at each step of a ring.

A sequence is cut into 2C chunks for C ranks, and rank r holds chunks r and 2C - 1 - r. An early chunk and a late
one together see as many keys as any other such pair, so causal work is even.
"""

from distfp8.ops.attention import Segment


def ring_schedule(rank: int, size: int, queries: int, keys: int, causal: bool) -> list[Segment]:
    """Step i meets the keys of rank `rank - i`."""
    if not causal:
        return [Segment(range(queries), range(keys))] * size
    if queries % 2:
        raise ValueError(
            f"Causal context parallelism gives each rank two equal chunks, but this rank has {queries} tokens. "
            f"Pad the whole sequence to a multiple of {2 * size}."
        )
    return [_causal_step(rank, (rank - step) % size, size, queries // 2) for step in range(size)]


def _causal_step(rank: int, source: int, size: int, chunk: int) -> Segment:
    both, early, late = range(2 * chunk), range(chunk), range(chunk, 2 * chunk)
    # A causal mask depends on order alone, so a segment may run across the gap between a rank's two chunks.
    if source == rank:
        return Segment(both, both)
    if source < rank:
        return Segment(both, early, (rank - source) * chunk)
    return Segment(late, both, (2 * size - 1 - rank - source) * chunk)
