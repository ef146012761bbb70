"""Checks that what each rank sends is what its peer expects."""

import struct
import zlib
from collections.abc import Sequence

from torch import Tensor

from userbuffers.peer.shared_memory import AllGather
from userbuffers.transports import Messages

_SUMMARY = struct.Struct("qqI")  # of the messages between two ranks: bytes with padding and without, and a checksum


def padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // 16) * 16


def _summaries(messages: Messages, size: int) -> bytes:
    lists = [[tensor for other, tensor in messages if other == peer] for peer in range(size)]
    sizes = [[tensor.nbytes for tensor in tensors] for tensors in lists]
    checksums = [zlib.crc32(repr(one).encode()) for one in sizes]
    return b"".join(map(_SUMMARY.pack, (sum(map(padded_bytes, one)) for one in lists), map(sum, sizes), checksums))


def agreed_sizes(sends: Messages, receives: Messages, names: Sequence[int], all_gather: AllGather) -> list[list[int]]:
    """Collective. The padded bytes that each rank receives from each, or the same error on all."""
    size = len(names)
    tables = [list(_SUMMARY.iter_unpack(t)) for t in all_gather(_summaries(sends, size) + _summaries(receives, size))]
    for source in range(size):
        for target in range(size):
            sent, expected = tables[source][target], tables[target][size + source]
            if sent != expected:
                raise ValueError(
                    f"Rank {names[source]} sends {sent[1]} bytes to rank {names[target]}, which expects {expected[1]}. "
                    "Their messages must match in number, order and size."
                )
    return [[summary[0] for summary in table[size:]] for table in tables]
