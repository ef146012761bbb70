"""How the ranks of a group tell that they are in the same layer, although each has its own handle for it."""

import bisect
import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers.workspace import Workspace

SAME_CALLS = "Every rank must build its layers in one order, and call them alike, with equal shapes and one recipe."


def handle_for(index: int) -> Tensor:
    """It names a layer to operations: an int would make the compiler retrace for each layer."""
    with torch.inference_mode(False):
        return torch.tensor(index, device="cpu")


def state(workspace: Workspace, statement: str, remedy: str, number: int = 0, count: int = 0) -> int:
    """`Workspace.agree`, for a statement that may be too long to travel whole."""
    try:
        return workspace.agree(statement, remedy, number, count)
    except ValueError as error:
        if statement in str(error):
            raise
        raise ValueError(f"{error} In full, rank {dist.get_rank()} has {statement}.") from None


def alike(texts: list[str], largest: Callable[[int], int]) -> bool:
    """Whether all ranks have the same texts. `largest` is the collective that gives a number's maximum."""
    checksum = zlib.crc32(repr(texts).encode())
    return largest(checksum) == -largest(-checksum)


def _either(ours: bytes, theirs: bytes) -> bytes:
    return (int.from_bytes(ours, "little") | int.from_bytes(theirs, "little")).to_bytes(len(ours), "little")


def merged(flags: Iterable[int], workspaces: Iterable[Workspace]) -> bytes:
    """Collective, on the hosts: each byte's bits that any rank of the grid has set."""
    value = bytes(flags)
    for workspace in workspaces if value else ():
        value = workspace.channel.merge(value, _either)
    return value


def device_of(workspace: Workspace) -> torch.device:
    """One that its backend serves."""
    on_gpu = "nccl" in dist.get_backend_config(workspace.group)
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class LayerRegistry:
    """A group's layers of one kind, under numbers that its ranks share. Handles rise in the order of construction.

    When a layer without a number first runs, the ranks compare the layers that have joined since that last happened.
    If they have the same, all are numbered in order. If not, the same is tried for each label as it first runs. Where
    that fails too, it is unknown which are the extra ones. Each then gets its number at its own first call, and the
    ranks check only that it has the same place among those before it.
    """

    def __init__(self, workspace: Workspace, kind: str) -> None:
        self._workspace, self._kind = workspace, kind
        self._labels: dict[int, str] = {}
        self._joined: list[int] = []
        self._kin: dict[int, list[int]] = {}  # those that joined with it, under its label
        self._names: dict[int, str] = {}
        self._numbered_singly: dict[str, list[int]] = defaultdict(list)  # sorted handles, by label

    def enrol(self, handle: int, label: str) -> None:
        """Local. Layers with different labels cannot be mistaken for each other."""
        if handle not in self._labels:
            self._labels[handle] = label
            self._joined.append(handle)

    def agree(self, handle: int, doing: str, remedy: str = SAME_CALLS, count: int = 0, number: int = 0) -> int:
        """Collective: all ranks must be in one layer, doing the same. Only a first call takes more than one round.
        Returns the largest `number`."""
        if handle not in self._names:
            self._introduce(handle, doing, remedy)
        return state(self._workspace, f"{self._names[handle]} in {doing}", remedy, number, count)

    def _introduce(self, handle: int, doing: str, remedy: str) -> None:
        largest = functools.partial(state, self._workspace, f"a new {self._kind} in {doing}", remedy)
        if not self._number_if_alike(self._joined, largest):
            by_label: dict[str, list[int]] = defaultdict(list)
            for each in self._joined:
                self._kin[each] = by_label[self._labels[each]]
                self._kin[each].append(each)
        self._joined.clear()
        self._number_if_alike(self._kin.get(handle, []), largest)
        if handle in self._names:
            return
        earlier = self._numbered_singly[self._labels.setdefault(handle, "")]
        place = bisect.bisect(earlier, handle)
        state(self._workspace, f"a new {self._kind}, built after {place} like it that have run, in {doing}", remedy)
        earlier.insert(place, handle)
        self._number(handle)

    def _number_if_alike(self, handles: list[int], largest: Callable[[int], int]) -> bool:
        unnumbered = sorted(each for each in handles if each not in self._names)
        if same := alike([self._labels[each] for each in unnumbered], largest):
            for each in unnumbered:
                self._number(each)
        return same

    def _number(self, handle: int) -> None:
        self._names[handle] = f"{self._kind} {len(self._names)}"


@functools.cache
def linears(workspace: Workspace) -> LayerRegistry:
    return LayerRegistry(workspace, "linear")


@functools.cache
def attentions(workspace: Workspace) -> LayerRegistry:
    return LayerRegistry(workspace, "attention")
