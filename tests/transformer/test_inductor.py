import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import distfp8 as te
from tests.transformer.training import HIDDEN, RECIPES, differences, llama, rotary, train

OUT_OF_THE_GRAPH = """
import torch, distfp8 as te
layer, x, seen = te.LayerNormMLP(16, 16, device="cpu"), torch.ones(2, 16), []
def backend(graph, inputs):
    seen.extend(node.name for node in graph.graph.nodes if node.op.startswith("call"))
    return graph
with te.autocast():
    assert torch.equal(torch.compile(lambda x: layer(x.sin()).cos(), backend=backend)(x), layer(x.sin()).cos())
assert seen == ["sin", "cos"], seen
"""


@pytest.mark.slow
def test_a_setting_keeps_our_layers_out_of_compiled_graphs():
    environment = os.environ | {"NVTE_TORCH_COMPILE": "0"}
    subprocess.run([sys.executable, "-c", OUT_OF_THE_GRAPH], cwd=Path(__file__).parents[2], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed+attention", "block"])
def test_a_whole_compiled_layer_trains_as_an_eager_one(monkeypatch, device, recipe):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    torch._dynamo.reset()
    results, kwargs = [], rotary(device)
    for compiled in (True, False):
        layer = llama(device)
        call = torch.compile(layer, fullgraph=True) if compiled else layer
        results.append(train(layer, lambda x, _, call=call: call(x, **kwargs), RECIPES[recipe], device))
    assert not differences(*results)


@pytest.mark.parametrize(("recipe", "handles"), [("current", 0), ("delayed", 1)])
def test_an_operation_starts_with_an_activation_and_takes_a_handle_only_if_it_must(recipe, handles):
    """Otherwise Inductor would leave it out of its CUDA graphs, but expect its results in their memory."""
    found = []

    def note(graph, _inputs):
        for node in graph.graph.nodes:
            if "distfp8.dense" in str(node.target):
                found.append([each.meta["val"].dtype for each in node.all_input_nodes])
        return make_boxed_func(graph)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=note, bw_compiler=note)
    with te.autocast(recipe=RECIPES[recipe]):
        y = torch.compile(te.Linear(16, 16, device="cpu"), backend=backend, fullgraph=True)(torch.ones(2, 16))
    y.sum().backward()
    assert len(found) == 2 and all(each[0] == torch.float32 and each.count(torch.int64) == handles for each in found)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_the_compilers_own_cuda_graphs_never_keep_stale_scales(recipe):
    """The compiler may leave the casts of delayed scaling out of its graphs. If it does not, they refuse."""
    results = []
    for compiled in (False, True):
        torch.manual_seed(1)
        layer = te.Linear(HIDDEN, HIDDEN, bias=False, params_dtype=torch.bfloat16, device="cuda")
        train(layer, lambda x, _, layer=layer: layer(x), RECIPES[recipe], "cuda", steps=1)
        call = torch.compile(layer, mode="reduce-overhead", fullgraph=True) if compiled else layer
        try:
            results.append(train(layer, lambda x, _, call=call: call(x), RECIPES[recipe], "cuda", steps=5))
        except RuntimeError as error:
            assert compiled and recipe == "delayed" and "stale scales" in str(error), error
            return
        finally:
            torch._dynamo.reset()
    assert not differences(*results)
