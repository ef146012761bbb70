"""Trains a prepared model through a Trainer, breaks off and resumes, and saves what came of each run.

trainer_job.py MODEL FOLDER CASE...

A case is trainer,tp,cp,recipe and then any of lora, packed, smoothed, streamed and spread, which is ep=2.
"""

import contextlib
import json
import sys
from pathlib import Path

import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl

import distfp8 as te

TEXTS = [" ".join(str(i * j % 7) for j in range(4 + i % 9)) for i in range(43)]
RECIPES = {"current": te.recipe.Float8CurrentScaling(), "delayed": te.recipe.DelayedScaling(), "off": None}


def trainer_for(source, folder, case, mesh=None):
    """Without a mesh, the model is plain, and one process takes all the replicas' batches."""
    kind, _, _, recipe, *more = case.split(",")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if "lora" in more:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    if mesh is not None:
        te.prepare(model, mesh, RECIPES[recipe])
    size = 4 // (1 if mesh is None else mesh["dp"].size())
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
    options |= {"per_device_train_batch_size": size, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 1e-4, "max_grad_norm": 0.5, "use_cpu": not torch.cuda.is_available(), "bf16": False}
    options |= {"report_to": [], "disable_tqdm": True, "label_smoothing_factor": 0.1 * ("smoothed" in more)}
    rows, held_out = (datasets.Dataset.from_dict({"text": part}) for part in (TEXTS[:35], TEXTS[35:]))
    if kind == "sft":
        packing = {"packing": True, "max_length": 48, "eval_packing": False} if "packed" in more else {}
        config = trl.SFTConfig(folder, **options, **packing)
        return trl.SFTTrainer(model, config, train_dataset=rows, eval_dataset=held_out, processing_class=tokenizer)
    rows, held_out = (each.map(lambda row: tokenizer(row["text"]), remove_columns="text") for each in (rows, held_out))
    tokenizer.pad_token = tokenizer.eos_token
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = rows.to_iterable_dataset() if "streamed" in more else rows
    return transformers.Trainer(model, transformers.TrainingArguments(folder, **options), collate, rows, held_out)


def run(source, folder, case, mesh=None, resume=None):
    trainer = trainer_for(source, str(folder), case, mesh)
    with te.autocast(enabled=False) if ",off" in case else contextlib.nullcontext():
        trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(str(folder / "last"))
    if trainer.is_world_process_zero():
        (folder / "log.json").write_text(json.dumps(trainer.state.log_history))
    return trainer.model


def main(source, root, *cases):
    for case in cases:
        mesh = te.init_distributed(*map(int, case.split(",")[1:3]), ep=1 + ("spread" in case))
        folder = Path(root, case)
        run(source, folder / "unbroken", case, mesh)
        model = run(source, folder / "resumed", case, mesh, str(folder / "unbroken" / "checkpoint-2"))
        te.export_fp8_weights(model, folder / "export")
        dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
