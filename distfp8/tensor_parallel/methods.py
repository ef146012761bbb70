"""The overlap methods, and the order of GEMMs that each chunked one stands for. A chunk is one rank's rows."""

from typing import NamedTuple

from distfp8.kernels.matrix import aligned
from userbuffers.peer.layout import Push
from userbuffers.transports import AT_ONCE

NONE = "none"  # the collective and the GEMM, one after the other
BULK = "bulk"  # the whole collective beside another GEMM, which does not need it
RING = "ring_exchange"  # a GEMM for each chunk, in the order in which the chunks travel
PIPELINE = "pipeline"  # a GEMM for each part of the output features, scattered while the next is computed
ATOMIC = "atomic"  # one GEMM that waits for, or reports, each chunk

MOST_PARTS = 4
LEAST_PART_BYTES = 1 << 21  # a flag costs the link a few microseconds


class OverlapMethod(NamedTuple):
    name: str = NONE
    splits: int = 4  # of the pipeline
    aggregate: bool = False  # the ring takes two chunks at a time
    copy_engine: bool | None = None
    push_sms: int | None = None
    fp8_wire: bool = False  # for partial sums

    @property
    def push(self) -> Push:
        return AT_ONCE if self.name == NONE else Push(True, self.copy_engine, self.push_sms)


def feature_parts(method: OverlapMethod, features: int) -> list[slice]:
    width = aligned(-(-features // method.splits)) if method.name == PIPELINE else features
    return [slice(start, start + width) for start in range(0, features, width)]


def atomic_parts(column_bytes: int, features: int) -> int:
    """Into how many parts an atomic scatter cuts the features. Each is whole tiles of the GEMM."""
    fits = (n for n in range(MOST_PARTS, 1, -1) if features % (256 * n) == 0)
    return next((n for n in fits if column_bytes * features // n >= LEAST_PART_BYTES), 1)


def gemm_chunks(method: OverlapMethod, first: int, size: int) -> list[range]:
    """Each GEMM's chunks. The ring goes upwards from `first`. Chunks share a GEMM only where they are adjacent."""
    if method.name != RING:
        return [range(size)]
    stride = 2 if method.aggregate else 1
    runs = (range(first, size), range(first))
    return [run[start : start + stride] for run in runs for start in range(0, len(run), stride)]
