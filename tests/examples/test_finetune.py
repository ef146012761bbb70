import json
import re
import sys

import pytest
import torch
import torch.distributed as dist

transformers = pytest.importorskip("transformers")

import finetune  # noqa: E402

from tests.examples.recording import above, assert_follows, copies, errors, recording, records  # noqa: E402
from tests.examples.test_train import launch, run_recorded  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.tiny_models import saved  # noqa: E402

TEXT = "Caf\u00e9 tables stand in the square,\nand the square stands in the town.\n" * 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def run(monkeypatch, capsys, model, text):
    """One rank, in this process, since importing transformers takes longer than these jobs."""

    def run(*arguments):
        common = ["--model", model, "--data", text, "--steps", 6, "--tokens", 101, "--learning-rate", 5e-3]
        monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, [*common, *arguments])])
        try:
            finetune.main()
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        return capsys.readouterr().out

    return run


def held_out(output):
    before, after = map(float, re.findall(r"Held-out loss \w+: ([\d.]+)", output))
    return before, after


@pytest.mark.slow
@pytest.mark.parametrize("option, count", [("--cp", 2), ("--tp", 3)])
def test_ranks_follow_one_and_write_what_they_learned(device, run, model, text, tmp_path, option, count):
    with recording(tmp_path):
        run("--recipe", "bf16")
    (exact,) = records(tmp_path, 1)
    with recording(tmp_path):
        want = held_out(run("--eval", text))
    (serial,) = records(tmp_path, 1)
    options = ["--model", model, "--data", text, "--eval", text, "--steps", 6, "--tokens", 101, "--learning-rate", 5e-3]
    folders = ["--save", tmp_path / "saved", "--export", tmp_path / "fp8"]
    got = run_recorded(tmp_path, device, count, *options, option, count, *folders, script="finetune.py")
    assert_follows(got.records, serial, exact)
    assert want[1] < 0.8 * want[0] and held_out(got.output) == pytest.approx(want, rel=0.02)
    kept = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert all(torch.equal(weight, got.records[0].last_weights[name]) for name, weight in kept.named_parameters())
    pytest.importorskip("compressed_tensors")
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")(TEXT[:101], return_tensors="pt").input_ids
    assert served(inputs, labels=inputs).loss.item() == pytest.approx(want[1], rel=0.05)


def test_adapters_are_saved_and_exported(run, model, text, tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("compressed_tensors")
    folders = ["--save", tmp_path / "lora", "--export", tmp_path / "fp8"]
    before, after = held_out(run("--lora", 4, "--recompute", "--recipe", "block", "--eval", text, *folders))
    load, inputs = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(64)[None]
    plain, served = load(model)(inputs).logits, load(tmp_path / "fp8")(inputs).logits
    adapted = peft.PeftModel.from_pretrained(load(model), tmp_path / "lora")(inputs).logits
    assert after < before and error(served, adapted) < 0.1 < error(plain, adapted)


def test_bf16_quantizes_nothing_even_when_it_recomputes(run, model, text, tmp_path):
    with recording(tmp_path):
        run("--recipe", "bf16", "--recompute", "--steps", 1)
    (got,) = records(tmp_path, 1)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    inputs = transformers.AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids[:, :102]
    plain(inputs, labels=inputs).loss.backward()
    assert got.norm == pytest.approx(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item(), rel=0.01)
    assert not above(0.02, errors(got.gradients, copies(plain, lambda p: p.grad)))


def test_a_text_trains_alike_however_it_was_saved(run, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, "utf-16", newline="\r\n")
    run("--log", tmp_path / "want")
    run("--log", tmp_path / "got", "--data", tmp_path / "windows.txt")
    got, want = ([json.loads(line)["loss"] for line in (tmp_path / name).open()] for name in ("got", "want"))
    assert len(got) == 6 and got == pytest.approx(want, rel=1e-3)


def test_the_default_text_holds_out_what_it_scores():
    texts, tests = finetune.manual()
    trained = {paragraph for text in texts for paragraph in text.split(b"\n\n")}
    assert len(tests) > 4 and not any(trained.intersection(test.split(b"\n\n")[:-1]) for test in tests)


def test_mistakes_end_the_job_before_it_trains(run, model, text, tmp_path):
    (tmp_path / "empty.txt").touch()
    for arguments, message in [
        (["--model", tmp_path], "not a folder with a config.json"),
        (["--model", saved(tmp_path / "a", quantization_config={"quant_method": "fp8"})], "is quantized"),
        (["--model", saved(tmp_path / "b", max_position_embeddings=50)], "Use --tokens 50 or fewer"),
        (["--model", saved(tmp_path / "c", vocab_size=100)], "no embedding for token 256"),
        (["--model", saved(tmp_path / "d", kind="lfm2", layer_types=["conv", "full_attention"])], "has conv layers"),
        (["--eval", tmp_path / "empty.txt"], "empty.txt is empty"),
        (["--export", model], "is not an empty folder"),
        (["--model", saved(tmp_path / "e", kind="gpt2"), "--export", tmp_path / "fp8"], "quantizes no Conv1D"),
        (["--save", text], "is not an empty folder"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(*arguments)


@pytest.mark.online
def test_the_pretrained_model_learns():
    status, output = launch("cpu", 2, "--cp", 2, "--steps", 8, script="finetune.py")
    assert status == 0, output
    before, after = held_out(output)
    assert after < before
