import gzip
import unicodedata

import pytest
import torch
from text_data import batches, fingerprint, read_text, standard_library

TEXT = "Zoë paid 5 € at the café.\n\n\t“Naïve”, she said…\n"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
SAVED = {
    **{encoding: TEXT.encode(encoding) for encoding in ["utf-8", "cp1252", *WIDE]},
    **{f"marked {encoding}": ("\ufeff" + TEXT).encode(encoding) for encoding in ["utf-8", *WIDE]},
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "crlf utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "no final newline": TEXT[:-1].encode(),
    "blank lines at the end": (TEXT + "\n\n").encode(),
    "dos end mark": TEXT.encode() + b"\x1a",
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "text.txt"


@pytest.mark.parametrize("how", SAVED)
def test_a_text_reads_the_same_however_it_was_saved(file, how):
    file.write_bytes(SAVED[how])
    told = []
    assert read_text(file, told.append) == TEXT.encode()
    assert len(told) == (how == "cp1252")
    assert fingerprint([read_text(file)]) == "00779ac3b2b47762", "as the checkpoints of version 0.1.0 record it"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        "a",
        "é",
        "# coding: latin-1\ncafé",
        "\x1b[31mred\x1b[0m",
        "┌──┐\n│ß²│",
        "£5 ± 2°",
        "| a ÷ b |\n|---|" * 99,
        "世界 🌍",
    ],
    ids=lambda text: ascii(text[:6]),
)
def test_unicode_is_never_taken_for_another_encoding(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == f"{text}\n".encode()


def test_a_file_in_two_encodings_is_refused(file):
    file.write_bytes(TEXT[:12].encode() + TEXT[12:].encode("cp1252"))
    with pytest.raises(ValueError, match="has UTF-8 in line 1, but other bytes elsewhere"):
        read_text(file)


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("text", ["hi there", "Привет, мир", "你好。\n世界 🌍"])
def test_wide_text_without_a_mark_is_recognised(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == f"{text}\n".encode()


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"\xff\xfe", "is empty"),
        (gzip.compress(TEXT.encode(), mtime=1), "is binary"),
        (bytes(range(1, 256)) * 4, "is binary"),
        (bytes(64), "is binary"),
        (b"one\ntwo\0", "has a NUL character in line 2"),
        (torch.arange(1000, dtype=torch.int16).numpy().tobytes(), "is binary"),
        (TEXT.encode("utf-16")[:-1], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_file_without_text_is_refused_by_name(file, content, message):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=f"text.txt .*{message}"):
        read_text(file)


def test_a_missing_file_and_a_folder_are_refused(file):
    with pytest.raises(ValueError, match="does not exist"):
        read_text(file)
    with pytest.raises(ValueError, match="is not a regular file"):
        read_text(file.parent)


def test_the_default_text_outlasts_500_steps_of_the_100m_model():
    assert len(standard_library()) > 500 * 32 * 512


def test_one_pass_covers_every_byte_once(device):
    stream = batches(bytes(range(240)), batch=5, length=8, seed=0, device=device)
    windows = torch.cat([next(stream) for _ in range(6)], dim=1)
    assert sorted(windows[:-1].flatten().tolist()) == list(range(240))
    assert torch.equal(windows[1:], (windows[:-1] + 1) % 240)


def test_a_text_shorter_than_a_window_repeats(device):
    windows = next(batches(b"ab\n", batch=4, length=8, seed=0, device=device))
    assert windows.shape == (9, 4)
    assert all(bytes(window) in b"ab\n" * 4 for window in windows.t().tolist())


def test_the_seed_sets_the_order():
    first, again, other = (next(batches(bytes(range(240)), 5, 8, seed, "cpu")) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
