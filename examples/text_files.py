"""The documents in a user's file: one for plain text, and one for each record of JSON Lines."""

import io
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import chardet

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
# Control characters, less the white space, backspace and escape that text files hold.
CONTROL = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f]")
GARBLED = re.compile("\xc3[\xa0-\xbf]|\xe2\u20ac")  # UTF-8's accents and punctuation, read as Windows-1252
RECORD = 'Write one object on each line, as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


class Document(NamedTuple):
    text: bytes  # of a conversation, each message as "role: content"
    where: str  # for errors
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def read_documents(path: Path, tell: Callable[[str], None] = print) -> list[Document]:
    text = decoded(path, tell)
    if path.suffix.lower() not in RECORD_SUFFIXES:
        return [Document(tidy(text).encode(), str(path))]
    documents = [document(record, where) for where, record in records(text, path)]
    if not (documents := [each for each in documents if each.text.strip()]):
        raise ValueError(f"{path} has no record with any text. Give a file with text in it.")
    return documents


def decoded(path: Path, tell: Callable[[str], None]) -> str:
    if not path.is_file():  # every rank reads it, so a pipe will not do
        raise ValueError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}. Give a text file.")
    raw, options = path.read_bytes(), dict[str, Any](include_encodings=ENCODINGS, no_match_encoding="utf-8")
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, compat_names=False, **options)["encoding"]
    unreadable = ValueError(
        f"{path} is binary, damaged or in an unknown encoding. Unpack it, or save it as UTF-8 text."
    )
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        raise unreadable from None
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # the marks of joined files, and DOS's end mark
    if len(CONTROL.findall(text)) > max(1, len(text) / 100):
        raise unreadable
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path} has a NUL character in line {line}. Remove it, or save it as UTF-8 text.")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it.")
    if encoding == "cp1252" and not text.isascii():
        if garbled := GARBLED.search(text):
            line = text.count("\n", 0, garbled.start()) + 1
            raise ValueError(f"{path} has UTF-8 in line {line}, but other bytes elsewhere. Save it all as UTF-8 text.")
        tell(f"{path} is not UTF-8, and is read as Windows-1252.")
    return text


def unix_lines(text: str) -> str:
    return re.sub("\r+\n|\r", "\n", text)


def tidy(text: str) -> str:
    """Composed, with Unix line ends and one final newline."""
    return unicodedata.normalize("NFC", unix_lines(text).rstrip("\n") + "\n")


def parse(text: str, lines: bool) -> list[Any]:
    import pandas  # which takes a second that plain text need not

    return pandas.read_json(io.StringIO(text), lines=lines, typ="series", dtype=False).tolist()


def records(text: str, path: Path) -> list[tuple[str, Any]]:
    """Each with its place in the file."""
    if re.match(r"\s*(\[|\{\s*\n)" if path.suffix.lower() == ".json" else r"\s*\[\s*\n", text):
        array = text if text.lstrip().startswith("[") else f"[{text}]"  # or else one record over several lines
        try:
            return [(f"{path}, record {number}", each) for number, each in enumerate(parse(array, lines=False), 1)]
        except ValueError as error:
            raise ValueError(f"{path} cannot be read as JSON ({error}). {cure(str(error))}.") from None
    lines = enumerate(unix_lines(text).split("\n"), 1)
    return parse_lines([(f"{path}, line {number}", line) for number, line in lines if line.strip()])


def parse_lines(lines: list[tuple[str, str]]) -> list[tuple[str, Any]]:
    """pandas does not say which line is wrong, so a part that fails is halved."""
    try:
        values = parse("\n".join(line for _, line in lines), lines=True)
        if len(values) == len(lines):
            return [(where, value) for (where, _), value in zip(lines, values)]
        cause = "it holds several values"
    except ValueError as error:
        cause = str(error)
    if len(lines) > 1:
        return parse_lines(lines[: len(lines) // 2]) + parse_lines(lines[len(lines) // 2 :])
    raise ValueError(f"{lines[0][0]} cannot be read as one JSON record ({cause}). {cure(cause)}.")


def cure(cause: str) -> str:
    return "Put integers of more than 64 bits in quotes" if cause.startswith("Value is too") else RECORD


def document(record: Any, where: str) -> Document:
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object. {RECORD}.")
    text, messages = record.get("text"), record.get("messages")
    if messages:
        if not isinstance(messages, list):
            raise ValueError(f'{where} has "messages" that are not a list. {RECORD}.')
        messages = [message(each, f"{where}, message {number}") for number, each in enumerate(messages, 1)]
        text = "\n".join(map(transcript, messages))
    elif "text" not in record and "messages" not in record:
        raise ValueError(
            f'{where} has no "text" or "messages", among the fields {list(record)}. Rename the field that holds the '
            'text to "text", or give the file the suffix .txt to train on it as it is.'
        )
    elif text is not None and not isinstance(text, str):
        raise ValueError(f'{where} has a "text" that is not a string. {RECORD}.')
    try:
        return Document(tidy(text or "").encode(), where, messages or None, record.get("tools"))
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"{where} has {half}, which is half of a character. Remove it.") from None


def message(given: Any, where: str) -> dict[str, Any]:
    """With its content as one string, which every chat template takes, and without the nulls that tables add."""
    fields = {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else {}
    content = fields.get("content", "" if fields.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(fields.get("role"), str) or not isinstance(content, str):
        raise ValueError(f'{where} needs a "role", and a "content" that is text alone. {RECORD}.')
    return fields | {"content": unicodedata.normalize("NFC", unix_lines(content))}


def transcript(message: dict[str, Any]) -> str:
    calls = json.dumps(message["tool_calls"], ensure_ascii=False, sort_keys=True) if message.get("tool_calls") else ""
    return f"{message['role']}: {message['content']}{calls}"
