import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import distfp8 as te  # noqa: E402
from tests.helpers import same_bits  # noqa: E402
from tests.huggingface.test_hf_batch import RECIPES  # noqa: E402
from tests.huggingface.tiny_models import VOCABULARY, in_decoder, tiny  # noqa: E402

ROWS = [{"input_ids": ((3 * torch.arange(5 + i % 17) + i) % VOCABULARY).tolist()} for i in range(32)]


def trained(recipe, folder, resume=None):
    """The model, and its loss at each step."""
    model = te.convert(tiny(initializer_range=0.02), RECIPES[recipe], filter=in_decoder)
    steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(folder, learning_rate=3e-3, use_cpu=True, report_to=[], **steps)
    collate = transformers.DataCollatorWithFlattening()
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, data_collator=collate)
    trainer.train(resume_from_checkpoint=resume)
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_trainer_trains_a_converted_model_and_resumes_it_exactly(recipe, tmp_path):
    want, losses = trained(recipe, tmp_path / "unbroken")
    got, _ = trained(recipe, tmp_path / "resumed", str(tmp_path / "unbroken" / "checkpoint-3"))
    assert losses[-1] < losses[0] - 0.2 and all(map(same_bits, got.parameters(), want.parameters()))
