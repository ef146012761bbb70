"""Text as a stream of bytes, and the batches cut from it."""

import hashlib
import os
import random
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from text_files import read_documents
from torch import Tensor

Document = TypeVar("Document", bytes, list[int])


def standard_library_files() -> list[bytes]:
    """The source of Python's standard library: 10 to 35 MB of real text that every machine has."""
    sources = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - {"site-packages", "dist-packages", "__pycache__"})
        sources += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return [source.read_bytes() for source in sources if source.is_file()]


def standard_library() -> bytes:
    return b"".join(standard_library_files())


def read_texts(paths: list[Path], tell: Callable[[str], None] = print) -> list[bytes]:
    """The files' documents as composed UTF-8, each with Unix line ends and one final newline."""
    return [document.text for path in paths for document in read_documents(path, tell)]


def read_text(path: Path, tell: Callable[[str], None] = print) -> bytes:
    return b"".join(read_texts([path], tell))


def fingerprint(documents: list[bytes]) -> str:
    """It changes with the documents' bytes, their order and where each ends."""
    return hashlib.sha256(b"".join(hashlib.sha256(document).digest() for document in documents)).hexdigest()[:16]


def batches(text: bytes, batch: int, length: int, seed: int, device: str) -> Iterator[Tensor]:
    """Endless [length + 1, batch] windows. Each pass covers the text once, shuffled; its end wraps round."""
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    generator = torch.Generator().manual_seed(seed)
    positions = torch.arange(length + 1, device=device)[:, None]
    starts = torch.empty(0, dtype=torch.long, device=device)
    while True:
        while len(starts) < batch:
            order = torch.randperm(-(-len(text) // length), generator=generator)
            shift = torch.randint(length, (), generator=generator)
            starts = torch.cat([starts, (order * length + shift).to(device)])
        yield tokens[(starts[:batch] + positions) % len(text)].long()
        starts = starts[batch:]


def packs(documents: list[Document], tokens: int, seed: int) -> Iterator[list[Document]]:
    """Endless lists of shuffled documents that have `tokens` tokens to predict. One that does not fit goes on in the
    next list."""
    generator, pack, room = random.Random(seed), list[Document](), tokens
    while True:
        for document in generator.sample(documents, len(documents)):
            start = 0
            while (count := min(room, len(document) - 1 - start)) > 0:
                pack.append(document[start : start + count + 1])
                start, room = start + count, room - count
                if not room:
                    yield pack
                    pack, room = [], tokens
