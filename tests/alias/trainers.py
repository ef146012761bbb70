"""Trains a small model through Accelerate or Lightning Fabric, beside plain PyTorch. It knows nothing of distfp8.

python -m distfp8 run trainers.py FRAMEWORK FOLDER
"""

import copy
import sys

import torch
import transformer_engine.pytorch as te
from torch import nn

from tests.helpers import error


def network():
    return nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128, False), nn.GELU(), nn.Linear(128, 32))


def batch(step, rank):
    return torch.randn(48, 64, generator=torch.Generator().manual_seed(10 * step + rank))


def accelerated(model):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp8", cpu=not torch.cuda.is_available())
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    files = accelerator.save_state, accelerator.load_state
    return accelerator, model, optimizer, files


def woven(model, replacing=False):
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import TransformerEnginePrecision

    precision = TransformerEnginePrecision(weights_dtype=torch.float32, replace_layers=replacing or None)
    fabric = Fabric(devices=2, plugins=precision)  # which starts the other rank itself
    fabric.launch()
    if replacing:
        weights = model.state_dict()
        with fabric.init_module():
            model = network()
            assert nn.LayerNorm(8, bias=False).bias is None and nn.Linear(8, 8, dtype=torch.half).bias.itemsize == 2
        model.load_state_dict(weights)
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    state = {"model": model, "optimizer": optimizer}
    return fabric, model, optimizer, (lambda path: fabric.save(path, state), lambda path: fabric.load(path, state))


def train(framework, model, optimizer, steps, rank=0):
    for step in steps:
        optimizer.zero_grad()
        framework.backward(model(batch(step, rank).to(framework.device)).square().mean())
        optimizer.step()


if __name__ == "__main__":
    start = {"accelerate": accelerated, "fabric": woven, "replacing": lambda model: woven(model, True)}[sys.argv[1]]
    torch.manual_seed(0)
    plain, path = network(), f"{sys.argv[2]}/saved"
    framework, model, optimizer, _ = start(copy.deepcopy(plain))
    assert sum(isinstance(each, te.Linear | te.LayerNorm) for each in model.modules()) == 3
    train(framework, model, optimizer, [0], torch.distributed.get_rank())
    plain(torch.cat([batch(0, 0), batch(0, 1)])).square().mean().backward()
    errors = [error(ours.grad.cpu(), theirs.grad) for ours, theirs in zip(model.parameters(), plain.parameters())]
    assert 0.01 < max(errors) < 0.15, errors
    # Only the first rank's scales are saved, so from here on both ranks read the same batches.
    framework, model, optimizer, (save, _) = start(network())
    train(framework, model, optimizer, [0, 1])
    save(path)
    torch.distributed.barrier()
    train(framework, model, optimizer, [2])
    framework, resumed, optimizer, (_, load) = start(network())
    load(path)
    train(framework, resumed, optimizer, [2])
    print(f"resumed alike: {all(map(torch.equal, resumed.parameters(), model.parameters()))}")
    torch.distributed.barrier()  # gloo aborts if a thread is still freeing DDP's last tensors when Python ends
