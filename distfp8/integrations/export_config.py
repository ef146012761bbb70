"""An export's `quantization_config`, which tells a loader the layers that it will find in FP8.

A loader builds its layers from this before it reads a weight, and may cast a 16-bit weight into an FP8 layer unnoticed.
transformers goes by its modules' names, and means nn.Linear by "Linear". vLLM goes by the names in the files, which may
differ, and also means experts and routers, but not the head.
"""

import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

_METHOD = "compressed-tensors"
_EXPERTS = r".*\.experts\..*"  # vLLM asks about each expert, even where the files stack them in one tensor


def head_of(model: nn.Module) -> nn.Module | None:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return getattr(head, "base_layer", head)


def routers_of(modules: dict[str, nn.Module]) -> set[str]:
    """The linears beside a block's experts. vLLM builds some of them in 16 bits, whatever the config says."""
    blocks = {name.removesuffix(".experts") for name in modules if name.endswith(".experts")}
    return {name for name, each in modules.items() if isinstance(each, nn.Linear) and name.rpartition(".")[0] in blocks}


def check_loadable(modules: dict[str, nn.Module]) -> None:
    """Under this config transformers builds some modules in another form, whose weights it would draw at random."""
    rebuilt = getattr(sys.modules.get("transformers.quantizers.base"), "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
    for name, module in modules.items():
        if _METHOD in rebuilt.get(kind := type(module).__name__, {}).get("quantization_methods", ()):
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


def _ignored(modules: dict[str, nn.Module], quantized: Collection[str], folder: Path) -> list[str]:
    matrices = _matrices(folder)
    names = [name for name, module in modules.items() if isinstance(module, nn.Linear) and name not in quantized]
    names += [name for name, fp8 in matrices.items() if not fp8 and not isinstance(modules.get(name), nn.Embedding)]
    if not any(re.match(_EXPERTS, name) for name in quantized):
        names = [f"re:{_EXPERTS}" if re.match(_EXPERTS, name) else name for name in names]
    return list(dict.fromkeys(names))


def quantization_config(modules: dict[str, nn.Module], quantized: Collection[str], folder: Path) -> dict[str, Any]:
    """The scheme that compressed-tensors calls FP8_DYNAMIC, for the weights that have been written to `folder`."""
    fp8, head = {"num_bits": 8, "type": "float", "symmetric": True}, head_of(modules[""])
    scheme = {
        "targets": [*(name for name in quantized if modules[name] is head), "Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": _METHOD,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": _ignored(modules, quantized, folder),
    }
