"""JSON Lines as training data."""

import json
import random
import re

import pytest
from text_data import read_text, read_texts
from text_files import read_documents

TEXTS = ["Café at 5 €.\nA second line.", "2024-01-02", "12", '{"text": "\u2028🌍\\n"}', "\n\u0303 after an escape"]
WANT = [f"{text}\n".encode() for text in TEXTS]
CHAT = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


BARE = lines([{"text": text} for text in TEXTS], ensure_ascii=False)
EXTRAS = [1, "one", None, {"text": "no"}, [1.5, float("nan")]]
SAVED = {
    "bare.jsonl": BARE.encode(),
    "escaped.jsonl": lines({"text": text} for text in TEXTS).encode(),
    "annotated.jsonl": lines({"date": x, "text": t, "messages": None} for x, t in zip(EXTRAS, TEXTS)).encode(),
    "windows.JSONL": BARE.replace("\n", "\r\n").encode("utf-16"),
    "marked.ndjson": BARE.encode("utf-8-sig"),
    "gaps.jsonl": (
        "\n" + BARE.replace("\n", '\n  \n{"text": " "}\n{"text": null}\n{"messages": []}\n').rstrip()
    ).encode(),
    "lines.json": BARE.encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS]).encode(),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize("name", SAVED)
def test_records_give_their_texts_and_nothing_else(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_texts([tmp_path / name]) == WANT and read_text(tmp_path / name) == b"".join(WANT)


def test_a_record_reads_as_a_file_of_its_text(file):
    text = "Cafe\u0301\r\n\r\n"
    file.write_text(lines([{"text": text}]))
    file.with_suffix(".txt").write_bytes(text.encode())
    assert read_texts([file, file.with_suffix(".txt")]) == ["Café\n".encode()] * 2


def test_another_suffix_is_plain_text_whatever_it_holds(tmp_path):
    (tmp_path / "data.txt").write_text('{"text": "a"}\n')
    assert read_text(tmp_path / "data.txt") == b'{"text": "a"}\n'


def test_a_conversation_is_written_out_with_its_roles(file):
    parts = {"role": "user", "name": None, "content": [{"type": "text", "text": "O"}, {"type": "text", "text": "ù?"}]}
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "map"}]}
    file.write_text(lines([{"messages": CHAT, "id": 1}, {"messages": [parts, CHAT[1]]}, {"messages": [call]}]))
    first, second, third = read_documents(file)
    assert first.text == second.text == "user: Où?\nassistant: Ici.\n".encode()
    assert first.messages == second.messages == CHAT
    assert third.text == b'assistant: [{"name": "map"}]\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut sho', "cannot be read as one JSON record .* Write one object on each line"),
        ("{'text': 'Python'}", "cannot be read as one JSON record"),
        ('{"text": "a"}, {"text": "b"}', "holds several values"),
        ('{\n"text": "a"\n}', "cannot be read as one JSON record"),
        (json.dumps({"text": "a", "hash": 2**100}), "64 bits in quotes"),
        ('"a"', "is not a JSON object"),
        ('{"body": "a"}', r"among the fields \['body'\]. Rename the field"),
        ('{"text": 5}', "not a string"),
        ('{"text": "\\ude00"}', "half of a character"),
        ('{"messages": "a"}', "not a list"),
        ('{"messages": [{"from": "human", "value": "a"}]}', 'message 1 needs a "role"'),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "text alone"),
    ],
)
def test_a_bad_record_is_named_with_its_file_line_and_cure(file, line, message):
    generator = random.Random(line)
    before, after = (generator.choices(['{"text": "good"}', ""], k=generator.randrange(40)) for _ in range(2))
    file.write_text("\n".join([*before, line, *after]))
    with pytest.raises(ValueError, match=rf"{re.escape(str(file))}, line {len(before) + 1}\b.*{message}"):
        read_documents(file)


def test_records_without_any_text_are_refused(file):
    file.write_text('{"text": ""}\n')
    with pytest.raises(ValueError, match="has no record with any text"):
        read_documents(file)


@pytest.fixture(scope="module")
def finetune():
    pytest.importorskip("transformers")
    return pytest.importorskip("finetune")


@pytest.fixture
def tokenizer(finetune):
    """Of characters. It begins a plain text with <s>."""
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(256)}, []))
    inner.add_special_tokens(["<s>", "</s>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return finetune.transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def tokens(finetune, tokenizer, file):
    return finetune.tokenized("--data", [finetune.templated(d, tokenizer) for d in read_documents(file)], tokenizer)


def test_fine_tuning_takes_the_chat_template_where_there_is_one(finetune, tokenizer, file):
    tools = [{"name": "map"}]
    file.write_text(lines([{"messages": CHAT, "tools": tools}, {"text": "a"}]))
    plain = [256, *b"a\n", 257]
    assert tokens(finetune, tokenizer, file) == [[256, *map(ord, "user: Où?\nassistant: Ici.\n"), 257], plain]
    tokenizer.chat_template = (
        "<s>{{ tools[0].name }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    )
    want = tokenizer.apply_chat_template(CHAT, tools=tools, return_dict=False)
    assert tokens(finetune, tokenizer, file) == [want, plain] and want.count(256) == 1


def test_a_conversation_that_the_template_refuses_is_named(finetune, tokenizer, file):
    file.write_text(lines([{"text": "a"}, {"messages": CHAT}]))
    tokenizer.chat_template = "{{ raise_exception('Begin with a system message') }}"
    with pytest.raises(ValueError, match=r"data.jsonl, line 2 does not suit .*Begin with a system message"):
        tokens(finetune, tokenizer, file)


def test_a_json_file_may_be_one_record_over_several_lines(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps({"text": TEXTS[0]}, indent=2))
    assert read_texts([tmp_path / "one.json"]) == WANT[:1]
