"""The protocol between GPUs, and device memory shared by CUDA IPC."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from userbuffers import _torch, native, plan, settings
from userbuffers.errors import Unavailable
from userbuffers.peer.layout import Health, Lease, Part, Push, Region, Sends, Transfer
from userbuffers.peer.shared_memory import AllGather, all_succeed

_HANDLE_BYTES = 64


def gpus_of(device: torch.device, all_gather: AllGather) -> list[bytes]:
    """Collective. Equal for the ranks that share a GPU."""
    return all_gather(str(torch.cuda.get_device_properties(device).uuid).encode())


def bytes_at(address: int, nbytes: int, device: torch.device) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    with torch.inference_mode(False):
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def share_device_memory(
    nbytes: int, rank: int, node_ranks: Sequence[int], all_gather: AllGather, device: torch.device
) -> Region:
    """As `share_host_memory`. The memory is not torch's, whose blocks cannot always be exported."""
    kernels, index = native.kernels, device.index
    if not (own := kernels.allocate(nbytes, index)):
        torch.cuda.empty_cache()
        own = kernels.allocate(nbytes, index)
    handle, failure, mapped = bytes(_HANDLE_BYTES), None, {rank: own}

    def free() -> None:
        for peer, address in mapped.items():
            if peer != rank:
                kernels.unmap_memory(address, index)
        all_gather(b"0")  # no rank may still map what its owner frees
        kernels.deallocate(own, index)

    try:
        if not own:
            raise RuntimeError(f"the GPU lacks {nbytes} free bytes")
        handle = kernels.export_memory(own, index)
    except RuntimeError as error:
        failure = str(error)
    handles = all_gather(handle)
    try:
        for peer in node_ranks:
            if peer != rank and failure is None and any(handles[peer]):
                mapped[peer] = kernels.map_memory(handles[peer], index)
    except RuntimeError as error:
        failure = str(error)
    try:
        all_succeed(all_gather, failure)
    except Unavailable:
        free()
        raise
    return Region(bytes_at(own, nbytes, device), [mapped[peer] for peer in node_ranks], free)


class CudaEngine:
    """Pushes beside the math share one stream, as they share one link.

    `blocks` is how many SMs a kernel push is given. `bytes_per_ns` above 0 paces it, to emulate a link.
    """

    def __init__(self, device: torch.device, blocks: int = 12, bytes_per_ns: float = 0) -> None:
        self.device, self._blocks, self._bytes_per_ns = device, blocks, bytes_per_ns
        self._link = torch.cuda.Stream(device, priority=-1)
        self._aside = torch.cuda.Stream(device)
        self._fault = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._fault_word = ctypes.c_uint64.from_address(self._fault.data_ptr())
        self._streams: dict[int, torch.cuda.Stream] = {}  # each lane's latest, outside graphs
        self._switches = 0  # how often that has changed

    def attach(self, control: Region) -> None:
        health = control.local[: ctypes.sizeof(Health)].view(torch.int64)
        health[Health.host_copy.offset // 8] = self._fault.data_ptr()
        self.drain()

    def fault(self) -> int:
        return self._fault_word.value

    def _switched(self) -> int:
        return self._switches

    def _current(self) -> tuple[int, int]:
        return native.stream(self.device.index)

    def enter(self, lane: int) -> bool:
        if self.may_reorder():
            return True
        plan.guarded(self._switched)
        last = self._streams.get(lane)
        if last is None or last.cuda_stream != self._current()[1]:
            plan.needs_tensors()
            current = self._streams[lane] = torch.cuda.current_stream(self.device)
            if last is not None:
                self._switches += 1
                current.wait_stream(last)
        return False

    def _mark(self, stream: tuple[int, int]) -> object:
        native.kernels.record_event(event := native.kernels.Event(self.device.index), stream)
        return event

    def _follow(self, side: torch.cuda.Stream, after: object) -> tuple[int, int]:
        """Orders that stream after the mark, or after the present point of the current one."""
        stream = self.device.index, side.cuda_stream
        native.kernels.wait_event(after or self.mark(), stream)
        return stream

    def mark(self) -> object:
        return self._mark(self._current())

    def may_reorder(self) -> bool:
        return plan.guarded(_torch.is_capturing)

    def by_kernel(self, how: Push) -> bool:
        wanted = bool(settings.PUSH_BY_KERNEL()) if how.copy_engine is None else not how.copy_engine
        # Out of order, a copy behind a waiting kernel could block the GEMM.
        return wanted or self._bytes_per_ns > 0 or self.may_reorder()

    @contextlib.contextmanager
    def on_link(self, after: Any) -> Iterator[None]:
        self._follow(self._link, after)
        with torch.cuda.stream(self._link):
            yield

    def announce(self, lease: Lease, peer: int, awaited: int) -> None:
        native.kernels.announce(lease, peer, awaited, self._current())

    def hold_link(self, lease: Lease, chunk: int, after: Any) -> None:
        if not self.may_reorder():  # there, such pushes follow the GEMM
            native.kernels.await_counting(lease, chunk, self._follow(self._link, after))

    @contextlib.contextmanager
    def beside_gemm(self, lease: Lease, chunk: int, after: Any) -> Iterator[None]:
        if self.may_reorder():  # a wait might then come before what it waits for
            yield
            return
        native.kernels.await_counting(lease, chunk, aside := self._follow(self._aside, after))
        with torch.cuda.stream(self._aside):
            yield
        self.join(self._mark(aside))

    def push(
        self, lease: Lease, transfers: list[Transfer], how: Push, after: Any, parts: int, part_stride: int
    ) -> object:
        blocks, kernels = how.blocks or self._blocks, native.kernels
        if not how.beside:
            sending = parts, part_stride, 10 * blocks, self._bytes_per_ns
            kernels.push_by_kernel(lease, transfers, sending, True, self._current())
            return None
        link = self._follow(self._link, after)
        if (sends := self.for_gemm(transfers, how, parts, part_stride)) is not None:
            kernels.push_by_kernel(lease, *sends, False, link)
        else:
            assert parts == 1
            kernels.push_by_copy_engine(lease, transfers, link)
        return self._mark(link)

    def for_gemm(self, transfers: list[Transfer], how: Push, parts: int, part_stride: int) -> Sends | None:
        sending = parts, part_stride, how.blocks or self._blocks, self._bytes_per_ns
        return Sends(transfers, sending) if self.by_kernel(how) else None

    def sm_margin(self, how: Push) -> int:
        """Even the copy engine's helper warps find no registers on an SM that the GEMM holds."""
        return (how.blocks or self._blocks) if self.by_kernel(how) else 2

    def await_messages(self, lease: Lease, sources: int, part: Part, buffer: int, nbytes: int) -> None:
        native.kernels.await_messages(lease, sources, part, buffer, nbytes, self._current())

    def add_produced(self, lease: Lease, part: int, chunk: int, elements: int) -> None:
        raise AssertionError("on a GPU only the kernel may pass a gate")

    def join(self, push: Any) -> None:
        if push is not None:
            native.kernels.wait_event(push, self._current())

    def release(self, lease: Lease, credits: list[int]) -> None:
        native.kernels.release(lease, credits, self._current())

    def maximum(
        self, lease: Lease, transfers: list[Transfer], values: torch.Tensor, slots: int, credits: list[int]
    ) -> None:
        """A whole lease in one launch."""
        native.kernels.maximum(lease, transfers, values.data_ptr(), values.numel(), slots, credits, self._current())

    def idle(self) -> bool:
        streams = [torch.cuda.current_stream(self.device), self._link, *self._streams.values()]
        return all(stream.query() for stream in streams)

    def drain(self) -> None:
        torch.cuda.synchronize(self.device)
