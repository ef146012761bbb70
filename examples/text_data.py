"""Text as a stream of bytes, and the batches cut from it."""

import codecs
import hashlib
import os
import random
import re
import sysconfig
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

Document = TypeVar("Document", bytes, list[int])

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Control characters, less the white space, backspace and escape that text files hold.
CONTROL = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f]")
# Decoding with "surrogateescape" turns a byte that is not UTF-8 into U+DC00 plus its value.
STRAY_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}


def standard_library_files() -> list[bytes]:
    """The source of Python's standard library: 10 to 35 MB of real text that every machine has."""
    sources = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - {"site-packages", "dist-packages", "__pycache__"})
        sources += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return [source.read_bytes() for source in sources if source.is_file()]


def standard_library() -> bytes:
    return b"".join(standard_library_files())


def read_text(path: Path, tell: Callable[[str], None] = print) -> bytes:
    """The file as composed UTF-8 with Unix line ends and one final newline, however it was saved."""
    if not path.is_file():  # every rank reads it, so a pipe will not do
        raise ValueError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Give a text file.")
    raw = path.read_bytes()
    encoding = wide_encoding(raw)
    try:
        text = raw.decode(encoding) if encoding else raw.decode("utf-8", "surrogateescape")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} starts as {encoding}, but is damaged at byte {error.start}. Save it again.") from None
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # byte-order marks, and the end mark of DOS
    if "\0" in text or len(CONTROL.findall(text)) > max(1, len(text) / 100):
        raise ValueError(f"{path} is binary, not text. Unpack it, or save it as plain text.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it.")
    if re.search("[\udc80-\udcff]", text):
        tell(f"{path} has bytes that are not UTF-8, and they are read as Windows-1252.")
        text = text.translate(STRAY_BYTES)
    text = re.sub("\r+\n|\r", "\n", text).rstrip("\n") + "\n"
    return unicodedata.normalize("NFC", text).encode()


def wide_encoding(raw: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte-order mark, or else by which reads as printable words."""
    for encoding in WIDE_ENCODINGS:
        if raw.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" not in raw:
        return None
    for encoding in WIDE_ENCODINGS:
        try:
            start = codecs.getincrementaldecoder(encoding)().decode(raw[:4096])
        except UnicodeDecodeError:
            continue
        # In the wrong byte order a space reads as U+2000, and ASCII letters as ideographs.
        worded = start.isascii() or " " in start or "\n" in start
        if worded and not any(unicodedata.category(c) in ("Cn", "Co") or CONTROL.match(c) for c in start):
            return encoding
    return None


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
