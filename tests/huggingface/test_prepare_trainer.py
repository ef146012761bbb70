import json

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("trl")

from safetensors.torch import load_file  # noqa: E402

from tests.helpers import error  # noqa: E402
from tests.huggingface import trainer_job  # noqa: E402
from tests.huggingface.tiny_models import saved  # noqa: E402
from tests.launching import together, torchrun  # noqa: E402

SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2}


def launch(ranks, source, folder, *cases):
    status, output = together(torchrun(["one"], ranks, trainer_job.__file__, source, folder, *cases))
    assert status == 0, output[-6000:]


def weights(folder):
    (file,) = (folder / "last").glob("*model.safetensors")
    return load_file(file)


def logged(folder, name):
    return [entry[name] for entry in json.loads((folder / "log.json").read_text()) if name in entry]


def check_resumed(folder):
    got, want = weights(folder / "resumed"), weights(folder / "unbroken")
    assert got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)
    transformers.AutoModelForCausalLM.from_pretrained(folder / "export")


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [["plain,2,1,off", "plain,1,4,off,streamed,smoothed", "plain,2,2,off,lora"], ["sft,2,1,off", "sft,1,2,off,lora"]],
    ids=["Trainer", "SFTTrainer"],
)
def test_a_trainer_on_a_mesh_matches_one_plain_process_and_resumes_exactly(cases, tmp_path):
    launch(4, source := saved(tmp_path / "model", **SIZES), tmp_path, *cases)
    for case in cases:
        trainer_job.run(source, alone := tmp_path / case / "alone", case)
        ours = tmp_path / case / "unbroken"
        for name in ("loss", "grad_norm", "eval_loss", "mean_token_accuracy", "num_tokens"):
            assert logged(ours, name) == pytest.approx(logged(alone, name), rel=1e-3), (case, name)
        assert len(logged(ours, "loss")) == 4
        got, want = weights(ours), weights(alone)
        assert got.keys() == want.keys() and max(error(got[key], want[key]) for key in want) < 1e-3, case
        check_resumed(tmp_path / case)


@pytest.mark.slow
def test_in_fp8_a_trainer_learns_and_resumes_exactly(tmp_path):
    cases = "sft,2,1,delayed", "sft,1,2,current,packed"
    launch(2, saved(tmp_path / "model", **SIZES), tmp_path, *cases)
    for case in cases:
        first, last = logged(tmp_path / case / "unbroken", "eval_loss")
        assert last < first
        check_resumed(tmp_path / case)


@pytest.mark.slow
def test_a_trainer_resumes_spread_experts_exactly(tmp_path):
    source = saved(tmp_path / "model", kind="mixtral", num_local_experts=4, num_hidden_layers=1, **SIZES)
    launch(2, source, tmp_path, case := "plain,1,1,delayed,spread")
    check_resumed(tmp_path / case)


@pytest.mark.online
@pytest.mark.parametrize(("ranks", "case"), [(3, "sft,3,1,current"), (2, "sft,1,2,current")])
def test_a_pretrained_model_fine_tunes_resumes_and_exports(ranks, case, tmp_path):
    launch(ranks, "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, case)
    first, last = logged(tmp_path / case / "unbroken", "eval_loss")
    assert last < first
    check_resumed(tmp_path / case)
