import re
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.__main__ import main  # noqa: E402
from distfp8.doctor.accuracy import check  # noqa: E402
from tests.huggingface.tiny_models import saved  # noqa: E402

CURRENT = te.recipe.Float8CurrentScaling()


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["distfp8", "check", *map(str, arguments)])
    main()


@pytest.mark.parametrize(("kind", "fused"), [("llama", True), ("olmo2", False)])
def test_it_finds_the_block_that_fp8_hurts_and_gives_the_plain_models_loss(kind, fused, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, kind=kind, num_hidden_layers=3))
    with torch.no_grad():
        mlp = model.model.layers[1].mlp
        mlp.up_proj.weight[0] *= 1e6  # which leaves the other rows next to no bits
        mlp.down_proj.weight[:, 0] = 0
        mlp.down_proj.weight *= 30
    model.save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("Eight bits are enough for most products.")
    findings = check(str(tmp_path), CURRENT, False, text, 100)
    first, second, third = findings.blocks
    assert [(each.fused, each.linears) for each in findings.blocks] == [(fused, (7, 7))] * 3
    assert 0.02 < first.own < second.own / 2 and third.own < second.own / 2 and third.so_far > 2 * first.so_far
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)(text.read_text(), return_tensors="pt").input_ids
    assert findings.losses[0].mean().item() == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=2e-3)


def test_the_command_prints_a_table_and_draws_a_plot(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    run(monkeypatch, saved(tmp_path), "--tokens", 32, "--fp8-head", "--recipe", "block", "--plot", tmp_path / "a.png")
    assert re.search(r"model.layers.1 \| yes +\| 7 of 7.*#.*Loss: 5\.\d+ in BF16", capsys.readouterr().out, re.S)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("contents", "cause"), [(b"\xff\xfe\xfd", "not in UTF-8"), (b"", "gives 0 tokens")])
def test_a_text_that_cannot_serve_is_named(contents, cause, tmp_path, monkeypatch):
    (text := tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(SystemExit, match=cause):
        run(monkeypatch, saved(tmp_path), "--text", text)
