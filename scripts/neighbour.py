"""A kernel of NCCL's shape, which holds whole SMs as a collective does while it waits for another GPU. Needs nvcc."""

import contextlib
import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch


class Neighbour:
    def __init__(self, patience: float = 2.0) -> None:
        """It gives up after so many seconds."""
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cu"), Path(folder, "neighbour.so")
            subprocess.run(["nvcc", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", "-o", library, source], check=True)
            self._start = ctypes.CDLL(str(library)).start
        self._start.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p]
        self._words = torch.zeros(2, dtype=torch.int64, device="cuda")
        self._stream = torch.cuda.Stream(priority=-2)  # as NCCL's may be; torch shares out each priority's streams
        self._ticket, self._patience = 0, int(patience * 1e9)
        # Loading a kernel may wait for the GPU, so these are loaded before anything waits for them.
        torch.cuda._sleep(1), self._words[0].fill_(1)
        with self.holding(4, 1):
            pass
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def holding(self, sms: int, delay: int = 0) -> Iterator[None]:
        """A multiple of 4 SMs, from `delay` cycles after the current stream's present point, until what is queued
        inside has run."""
        self._ticket += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(delay)
        arguments = self._words.data_ptr(), self._ticket, self._patience, self._stream.cuda_stream
        if sms and (status := self._start(sms, *arguments)):
            raise RuntimeError(f"The neighbour's launch failed with CUDA error {status}.")
        yield
        self._words[0].fill_(self._ticket)

    def gave_up(self) -> bool:
        """Waits for the GPU."""
        torch.cuda.synchronize()
        return bool(self._words[1])
