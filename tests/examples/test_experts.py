"""--experts and --ep."""

import argparse

import pytest
import torch
import train

import distfp8 as te
from tests.examples.test_train import TINY, first_windows, launch
from tests.helpers import error


def check_step(group, device, tp, cp, ep):
    """In FP32, where no rounding sends a token elsewhere."""
    mesh, windows, models = te.init_distributed(tp, cp, ep), first_windows(device), []
    for each in (None, mesh):
        torch.manual_seed(0)
        models.append(train.Llama(TINY._replace(layers=1), device, each, experts=4))
    (plain, model), (inputs, targets) = models, (windows[:-1], windows[1:])

    def loss_of(logits, own):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), own.flatten(), reduction="sum") / targets.numel()

    def shares():
        yield train.backward(model, loss_of(model(train.shard(inputs, mesh)), train.shard(targets, mesh)), mesh)
        raise AssertionError("one step")

    (want := loss_of(plain(inputs), targets)).backward()
    assert next(train.train(model, shares(), argparse.Namespace(size="tiny", steps=1), mesh)) == pytest.approx(
        want.item(), rel=1e-5
    )
    te.update_expert_bias(plain, mesh)
    got, wanted = (each.layers[0].layernorm_mlp.router.expert_bias for each in (model, plain))
    assert wanted.any() and error(got, wanted) == 0


@pytest.mark.slow
def test_a_steps_loss_and_balancing_are_one_ranks(ranks):
    ranks.run(4, check_step, 2, 2, 2)


@pytest.mark.slow
@pytest.mark.distributed
def test_finetuning_spreads_the_experts_and_saves_them_all(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.huggingface.tiny_models import saved

    source, folder = saved(tmp_path / "model", kind="mixtral", num_local_experts=4), tmp_path / "saved"
    options = ["--model", source, "--data", train.__file__, "--steps", 2, "--tokens", 64, "--ep", 2]
    options += ["--checkpoint", tmp_path / "job"]
    for more, said in (([], "EP=2"), (["--save", folder], "holds all 2 steps")):
        status, output = launch(device, 2, *options, *more, script="finetune.py")
        assert status == 0 and said in output, output
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = (load(each).model.layers[0].mlp.experts.down_proj for each in (source, folder))
    assert all(0 < error(got, was) < 0.05 for got, was in zip(after, before, strict=True))
