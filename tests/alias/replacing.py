"""What Accelerate and Lightning Fabric must leave as it was when they replace a model's layers.

python -m distfp8 run replacing.py
"""

import copy

import torch
import transformer_engine.pytorch as te
from accelerate import Accelerator
from lightning_fabric import Fabric
from lightning_fabric.plugins import TransformerEnginePrecision
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import distfp8
from tests.helpers import error


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    model = nn.Sequential(nn.Embedding(32, 64), nn.Linear(64, 64), nn.LayerNorm(64), Doubling(64, 64))
    model.extend([nn.Linear(64, 64), nn.LayerNorm(64, bias=False), nn.Linear(64, 32, False)])
    model[1].weight.requires_grad_(False)
    model[4].register_forward_hook(lambda _, inputs, y: y + inputs[0])
    model[6].weight = model[0].weight
    return model


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))


def check_a_step(model, plain, setup, loss_of):
    before, steppers = copy.deepcopy(plain), [torch.optim.SGD(each.parameters(), 1.0) for each in (model, plain)]
    for each, optimizer in (setup(model, steppers[0]), (plain, steppers[1])):
        loss_of(each, torch.arange(32).view(2, 16)).backward()
        optimizer.step()
    steps = zip(model.parameters(), plain.parameters(), before.parameters(), strict=True)
    errors = [error(got - start, want - start) for got, want, start in steps]
    assert 0.01 < max(errors) < 0.2, errors


torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="fp8", cpu=True)
fabric = Fabric(accelerator="cpu", plugins=TransformerEnginePrecision(weights_dtype=torch.float32))
for setup in (accelerator.prepare, fabric.setup):
    check_a_step(model := network(), copy.deepcopy(model), setup, lambda each, ids: each(ids).square().mean())
    assert [i for i, each in enumerate(model) if isinstance(each, te.Linear | te.LayerNorm)] == [1, 2, 6]
    for prepare in (distfp8.prepare, lambda model: model):
        plain = copy.deepcopy(model := llama())
        check_a_step(prepare(model), plain, setup, lambda each, ids: each(ids, labels=ids).loss)

model = network()
model[1] = own = te.Linear(64, 64)
assert own.weight.requires_grad, "a script's own replacement is left alone"
