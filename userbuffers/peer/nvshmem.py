"""NVSHMEM's symmetric memory, through nvshmem4py's bindings. Its higher layer finds tensors by their exact address,
and so cannot put slices."""

from typing import Any

import torch
from torch import Tensor

from userbuffers import native
from userbuffers.peer.arena import place_of
from userbuffers.peer.cuda import bytes_at


class NvshmemHeap:
    """NVSHMEM launches on the current device, and ends the process if that fails. So each call sets it."""

    def __init__(self, bindings: Any, base: int, nbytes: int, device: torch.device) -> None:
        self.pe, self.nbytes, self.device = bindings.my_pe(), nbytes, device
        self._nvshmem, self._base, self._add = bindings, base, int(bindings.Signal_op.SIGNAL_ADD)

    def _symmetric(self, address: int) -> tuple[int, int]:
        """NVSHMEM names a peer's memory by the same place in our own, and the PE."""
        pe, offset = place_of(address)
        return self._base + offset, pe

    def _stream(self) -> int:
        return native.stream(self.device.index)[1]

    def zeroed(self, offset: int, nbytes: int) -> Tensor:
        local = bytes_at(self._base + offset, nbytes, self.device).zero_()
        torch.cuda.synchronize(self.device)
        return local

    def mapping(self, pe: int) -> int:
        return self._base if pe == self.pe else self._nvshmem.ptr(self._base, pe)

    def put(self, target: int, source: int, nbytes: int) -> None:
        target, pe = self._symmetric(target)
        with torch.cuda.device(self.device):
            self._nvshmem.putmem_on_stream(target, source, nbytes, pe, self._stream())

    def put_with_signal(self, target: int, source: int, nbytes: int, word: int, addend: int) -> None:
        (target, pe), (word, _) = self._symmetric(target), self._symmetric(word)
        with torch.cuda.device(self.device):
            self._nvshmem.putmem_signal_on_stream(target, source, nbytes, word, addend, self._add, pe, self._stream())

    def signal(self, word: int, addend: int) -> None:
        word, pe = self._symmetric(word)
        with torch.cuda.device(self.device):
            self._nvshmem.signal_op_on_stream(word, addend, self._add, pe, self._stream())

    def quiet(self) -> None:
        with torch.cuda.device(self.device):
            self._nvshmem.quiet_on_stream(self._stream())
