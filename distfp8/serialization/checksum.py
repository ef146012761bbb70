"""A tensor's checksum, taken where the tensor is. A library's would need every replica's bytes on the host.

Checkpoints store these numbers, so the function must not change.
"""

import functools
import hashlib

import torch
from torch import Tensor

_WORDS = 1 << 18  # in a block
_STRIDE = 0x2545F4914F6CDD1D  # odd, so that no block's share is ever lost


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    random = bytearray(hashlib.shake_128(b"distfp8").digest(8 * _WORDS))
    return (torch.frombuffer(random, dtype=torch.int64) | 1).to(device)


def checksum(tensor: Tensor) -> int:
    """A multilinear hash modulo 2^64 of the bytes in row-major order, as 32-bit words. Any change to one word shows."""
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    multipliers, total = _multipliers(data.device), data.new_zeros((), dtype=torch.int64)
    for block in data.split(4 * _WORDS) if len(data) else ():
        if len(block) % 4 or block.storage_offset() % 4:
            block = torch.cat([block, block.new_zeros(-len(block) % 4)])
        words = block.view(torch.int32)
        total = total * _STRIDE + (words * multipliers[: len(words)]).sum()
    return int(total)
