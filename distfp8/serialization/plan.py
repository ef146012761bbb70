"""Which rank writes what. Equal values are written once, and values that differ under one key are all kept."""

import math
from collections import defaultdict

from distfp8.serialization.folder import Chunk, Entry

Source = tuple[str, tuple[int, ...]]  # a rank's key, and the corner of one of its boxes
_Values = tuple[str, object, Chunk]  # a key, a dtype and a chunk that has no place yet


def _volume(entry: Entry) -> int:
    return sum(math.prod(chunk.shape) for chunk in entry.chunks)


def _joined(entries: list[Entry]) -> Entry | None:
    """None if they differ in their form, or are too many to tile it."""
    whole = entries[0]._replace(chunks=list(dict.fromkeys(chunk for entry in entries for chunk in entry.chunks)))
    alike = all(entry[:3] == whole[:3] for entry in entries)
    distinct = len({chunk.corner for chunk in whole.chunks}) == len(whole.chunks)
    return whole if alike and distinct and _volume(whole) <= math.prod(whole.shape or ()) else None


def _fitted(entries: dict[int, Entry]) -> tuple[Entry, list[int]]:
    """The first, with each later one that contradicts none before it. Also the ranks of the others."""
    first = next(iter(entries.values()))
    chunks, others = dict.fromkeys(first.chunks), []
    for rank, entry in entries.items():
        new = [chunk for chunk in entry.chunks if chunk not in chunks]
        if entry[:3] != first[:3] or any(a.shared(b.corner, b.shape) for a in new for b in chunks):
            others.append(rank)
        else:
            chunks.update(dict.fromkeys(new))
    return first._replace(chunks=list(chunks)), others


class Plan:
    def __init__(self, offers: dict[int, dict[str, Entry]]) -> None:
        """`offers` is in the group's order, by each one's rank in the whole job."""
        holders: dict[str, dict[int, Entry]] = defaultdict(dict)
        for rank, entries in offers.items():
            for key, entry in entries.items():
                holders[key][rank] = entry
        self._entries: dict[str, tuple[str, Entry]] = {}  # with the key that the ranks know it by
        self._writes: dict[int, list[_Values]] = {rank: [] for rank in offers}
        self._loads = dict.fromkeys(offers, 0)
        for key, by_rank in holders.items():
            self._add(key, by_rank)
            self._share_out(key, by_rank)

    def _add(self, key: str, entries: dict[int, Entry]) -> None:
        whole, others = (joined, list[int]()) if (joined := _joined([*entries.values()])) else _fitted(entries)
        if not others and _volume(whole) < math.prod(whole.shape or ()):
            raise ValueError(f"These ranks hold only a part of {key}. Pass a process_group with all that hold it.")
        self._entries[key] = key, whole
        for rank in others:
            path = ("distfp8", "own", str(rank), key)
            self._entries[".".join(path)] = key, entries[rank]._replace(path=path)

    def _share_out(self, key: str, entries: dict[int, Entry]) -> None:
        holders: dict[_Values, list[int]] = defaultdict(list)
        for rank, entry in entries.items():
            for chunk in entry.chunks:
                holders[key, entry.dtype, chunk].append(rank)
        for values, ranks in holders.items():
            writer = min(ranks, key=self._loads.__getitem__)
            self._writes[writer].append(values)
            self._loads[writer] += math.prod(values[2].shape) * getattr(values[1], "itemsize", 1)

    def sources(self) -> list[list[Source]]:
        """What each rank writes, in order."""
        return [[(key, chunk.corner) for key, _, chunk in writes] for writes in self._writes.values()]

    def placed(self, files: list[str], lengths: list[list[int]]) -> dict[str, Entry]:
        """The checkpoint's entries, once each rank has written its file."""
        chunks = {}
        for writes, file, own in zip(self._writes.values(), files, lengths, strict=True):
            offset = 0
            for values, length in zip(writes, own, strict=True):
                chunks[values] = values[2]._replace(file=file, offset=offset, length=length)
                offset += length
        return {
            stored: entry._replace(chunks=[chunks[key, entry.dtype, chunk] for chunk in entry.chunks])
            for stored, (key, entry) in self._entries.items()
        }
