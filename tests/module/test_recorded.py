import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import distfp8 as te
from tests.helpers import error

FILES = sorted((Path(__file__).parents[1] / "data/te").glob("*.safetensors"))


def under(prefix, tensors):
    return {name.removeprefix(prefix): value for name, value in sorted(tensors.items()) if name.startswith(prefix)}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_transformer_engines_results_replay(path, device):
    with safe_open(path, "pt", device) as file:
        spec, tensors = json.loads(file.metadata()["spec"]), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    init = {name: tuple(value) if isinstance(value, list) else value for name, value in spec["init"].items()}
    layer = getattr(te, spec["module"])(**init).to(device, getattr(torch, spec["dtype"]))
    layer.load_state_dict(under("state.", tensors), strict=True)
    recipe = spec["recipe"] and getattr(te.recipe, spec["recipe"])(**spec["recipe_args"])
    for step in range(spec["steps"]):
        want = under(f"{step}.", tensors)
        inputs = [x.requires_grad_() for x in under("input.", want).values()]
        layer.zero_grad()
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            output = layer(*inputs, **spec["call"], **under("call.", tensors))
        output.backward(want["grad_output"])
        got = {"output": output} | {f"grad_input.{i}": x.grad for i, x in enumerate(inputs)}
        got |= {f"grad.{name}": parameter.grad for name, parameter in layer.named_parameters()}
        assert got.keys() == {name for name in want if not name.startswith(("input.", "grad_output"))}
        for name, value in got.items():
            if not name.endswith("key_bias"):  # zero but for rounding
                assert error(value, want[name]) < spec["tolerance"], f"step {step}: {name}"
