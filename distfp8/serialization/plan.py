"""Which rank writes what. Equal values are written once, and values that differ under one key are all kept."""

import math
from collections import defaultdict
from typing import NamedTuple

from distfp8.serialization.folder import Chunk, Entry

Source = tuple[str, tuple[int, ...]]  # a rank's key, and the corner of one of its boxes
_Values = tuple[str, object, Chunk]  # a key, a dtype and a chunk that has no place yet


class Offer(NamedTuple):
    rank: int  # in the whole job
    entries: dict[str, Entry]


def _volume(entry: Entry) -> int:
    return sum(math.prod(chunk.shape) for chunk in entry.chunks)


def _joined(entries: list[Entry]) -> Entry | None:
    """None if they differ in their form, or are too many to tile it."""
    whole = entries[0]._replace(chunks=list(dict.fromkeys(chunk for entry in entries for chunk in entry.chunks)))
    alike = all(entry[:3] == whole[:3] for entry in entries)
    distinct = len({chunk.corner for chunk in whole.chunks}) == len(whole.chunks)
    return whole if alike and distinct and _volume(whole) <= math.prod(whole.shape or ()) else None


def _fitted(entries: list[Entry]) -> tuple[Entry, list[int]]:
    """The first, with each later one that contradicts none before it. Also the indices of the others."""
    chunks, others = dict.fromkeys(entries[0].chunks), []
    for index, entry in enumerate(entries):
        new = [chunk for chunk in entry.chunks if chunk not in chunks]
        if entry[:3] != entries[0][:3] or any(a.shared(b.corner, b.shape) for a in new for b in chunks):
            others.append(index)
        else:
            chunks.update(dict.fromkeys(new))
    return entries[0]._replace(chunks=list(chunks)), others


class Plan:
    def __init__(self, offers: list[Offer]) -> None:
        holders: dict[str, list[int]] = defaultdict(list)
        for index, offer in enumerate(offers):
            for key in offer.entries:
                holders[key].append(index)
        self._entries: dict[str, tuple[str, Entry]] = {}  # with the key that the ranks know it by
        self._writes: list[list[_Values]] = [[] for _ in offers]
        self._loads = [0] * len(offers)
        for key, indices in holders.items():
            self._add(key, [offers[index] for index in indices])
            self._share_out(key, {index: offers[index].entries[key] for index in indices})

    def _add(self, key: str, offers: list[Offer]) -> None:
        entries = [offer.entries[key] for offer in offers]
        whole, others = (joined, list[int]()) if (joined := _joined(entries)) else _fitted(entries)
        if not others and _volume(whole) < math.prod(whole.shape or ()):
            raise ValueError(f"These ranks hold only a part of {key}. Pass a process_group with all that hold it.")
        self._entries[key] = key, whole
        for index in others:
            path = ("distfp8", "own", str(offers[index].rank), key)
            self._entries[".".join(path)] = key, entries[index]._replace(path=path)

    def _share_out(self, key: str, entries: dict[int, Entry]) -> None:
        holders: dict[_Values, list[int]] = defaultdict(list)
        for index, entry in entries.items():
            for chunk in entry.chunks:
                holders[key, entry.dtype, chunk].append(index)
        for values, indices in holders.items():
            writer = min(indices, key=self._loads.__getitem__)
            self._writes[writer].append(values)
            self._loads[writer] += math.prod(values[2].shape) * getattr(values[1], "itemsize", 1)

    def sources(self) -> list[list[Source]]:
        """What each rank writes, in order."""
        return [[(key, chunk.corner) for key, _, chunk in writes] for writes in self._writes]

    def placed(self, files: list[str], lengths: list[list[int]]) -> dict[str, Entry]:
        """The checkpoint's entries, once each rank has written its file."""
        chunks = {}
        for writes, file, own in zip(self._writes, files, lengths, strict=True):
            offset = 0
            for values, length in zip(writes, own, strict=True):
                chunks[values] = values[2]._replace(file=file, offset=offset, length=length)
                offset += length
        return {
            stored: entry._replace(chunks=[chunks[key, entry.dtype, chunk] for chunk in entry.chunks])
            for stored, (key, entry) in self._entries.items()
        }
