"""What an export's config tells a loader: the model to build, and the layers that it will find in FP8.

A loader builds its layers from this before it reads a weight, and may cast a 16-bit weight into an FP8 layer unnoticed.
transformers goes by its modules' names, and means nn.Linear by "Linear". vLLM goes by the names in the files, which may
differ, and also means experts and routers, but not the head.
"""

import contextlib
import copy
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distfp8._torch import class_name, own_class

_METHOD = "compressed-tensors"
_EXPERTS = r".*\.experts\..*"  # vLLM asks about each expert, even where the files stack them in one tensor


class Form(NamedTuple):
    """Of one of the model's tensors."""

    shape: tuple[int, ...]
    kind: str  # "linear", "head" or "embedding" for the weight of one, and otherwise ""
    quantized: bool


def _rebuilt(model: Any) -> nn.Module | None:
    """On the meta device. None unless it is of one of transformers' own classes, and its config alone describes it."""
    kind = own_class(model)
    if not kind.__module__.startswith("transformers.models.") or not hasattr(kind, "can_generate"):
        return None
    arguments = inspect.signature(kind).parameters.values()
    if sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments) == 1:
        with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.device("meta"):
            return kind(copy.deepcopy(model.config))
    return None


class Loaded:
    """The model that transformers will build from the export. It draws the weights that it does not find."""

    def __init__(self, model: nn.Module) -> None:
        self.model = _rebuilt(model)
        self._state = {} if self.model is None else self.model.state_dict(keep_vars=True)

    def lacking(self, forms: dict[str, Form]) -> set[str]:
        for key in self._state.keys() & forms.keys():
            if forms[key].shape != self._state[key].shape:
                raise ValueError(
                    f"{key} has shape {list(forms[key].shape)}, but the model's config describes "
                    f"{list(self._state[key].shape)}. Export the whole weight, under a config that fits it."
                )
        return self._state.keys() - forms.keys()

    def tie(self, state: dict[str, Tensor], config: Any) -> None:
        """Tensors that share memory are written once. Make them those that the config ties, or else untie it."""
        holders: dict[int, list[str]] = defaultdict(list)
        for key, tensor in self._state.items():
            holders[id(tensor)].append(key)
        firsts = {key: keys[0] for keys in holders.values() for key in keys[1:]}
        pairs = [(state[key], state[first]) for key, first in firsts.items()]
        if not all(a.dtype == b.dtype and a.element_size() > 1 and torch.equal(a, b) for a, b in pairs):
            firsts, config.tie_word_embeddings, config.get_text_config().tie_word_embeddings = {}, False, False
        seen = set()
        for key in self._state:
            if key in firsts:
                state[key] = state[firsts[key]]
            elif id(state[key]) in seen:
                state[key] = state[key].clone()
            seen.add(id(state[key]))


def check_loadable(modules: dict[str, nn.Module]) -> None:
    """Under this config transformers builds some modules in another form, whose weights it would draw at random."""
    rebuilt = getattr(sys.modules.get("transformers.quantizers.base"), "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    for name, module in modules.items():
        if _METHOD in rebuilt.get(kind := class_name(module), {}).get("quantization_methods", ()):
            raise ValueError(f"{name} is a {kind}, which transformers would not load from an export as it is stored.")


def _matrices(folder: Path) -> dict[str, bool]:
    """The layers that hold matrices, by their names in the files, and whether those are in FP8."""
    from safetensors import safe_open

    found = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                if len(header.get_shape()) > (1 if key.endswith(".weight") else 2):  # experts may be stacked
                    found[key.removesuffix(".weight")] = header.get_dtype() == "F8_E4M3"
    return found


def _layers(forms: dict[str, Form], *kinds: str) -> dict[str, Form]:
    return {key.rpartition(".")[0]: form for key, form in forms.items() if form.kind in kinds}


def _ignored(forms: dict[str, Form], folder: Path) -> list[str]:
    linears, embeddings = _layers(forms, "linear", "head"), _layers(forms, "embedding")
    matrices = _matrices(folder)
    quantized = [name for name, form in linears.items() if form.quantized] + [
        name for name in matrices if matrices[name]
    ]
    names = [name for name, form in linears.items() if not form.quantized]
    names += [name for name, fp8 in matrices.items() if not fp8 and name not in embeddings]
    if not any(re.match(_EXPERTS, name) for name in quantized):
        names = [f"re:{_EXPERTS}" if re.match(_EXPERTS, name) else name for name in names]
    else:  # vLLM asks about a layer's `gate_proj` also where the files have another name for it
        layers = {name: name.rpartition(".experts.")[0] for name in names + quantized if re.match(_EXPERTS, name)}
        plain = set(layers.values()) - {layers.get(name) for name in quantized}
        names = [rf"re:{re.escape(layers[name])}\.experts\..*" if layers.get(name) in plain else name for name in names]
    return list(dict.fromkeys(names))


def quantization_config(forms: dict[str, Form], folder: Path) -> dict[str, Any]:
    """The scheme that compressed-tensors calls FP8_DYNAMIC, for the weights that have been written to `folder`."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {
        "targets": [*(name for name, form in _layers(forms, "head").items() if form.quantized), "Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": _METHOD,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": _ignored(forms, folder),
    }
