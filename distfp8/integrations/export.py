"""Writing a model for inference, in compressed-tensors' FP8 layout."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.integrations.converted import ConvertedLinear
from distfp8.integrations.gradients import _WRAPPERS
from distfp8.layers.base import Layer
from distfp8.ops.quantize_rows import quantize_rows

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CONFIG = "config.json"


@torch.no_grad()
def export_fp8_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Write `model` to `folder` as safetensors, with E4M3 weights and a scale for each output channel.

    The nn.Linears for which `filter(module, name)` holds are quantized, by default the converted ones. The other
    parameters are stored in `dtype`. Rank 0 writes. If the model is sharded, all ranks must call this.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype={dtype} is not one of {', '.join(map(str, _DTYPES))}.")
    model, folder = _unwrapped(model), Path(folder)
    modules = {_plain(name): module for name, module in model.named_modules(remove_duplicate=False)}
    _check_modules(modules)
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    wanted = filter or (lambda module, _: isinstance(module, ConvertedLinear))
    chosen = {_key(name) for name, module in linears.items() if wanted(module, name)}
    if not chosen:
        raise ValueError("There is no nn.Linear to quantize. Call convert first, or choose the layers with `filter`.")
    chosen -= _tied(model, modules)
    writes = not dist.is_initialized() or dist.get_rank() == 0
    state = dict(_stored(model, chosen, dtype, writes))
    if writes:
        _write(model, state, [name for name in linears if _key(name) not in chosen], dtype, folder)


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", f"{name}.").removesuffix(".")


def _key(module: str) -> str:
    return f"{module}.weight".lstrip(".")


def _unwrapped(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(f"export_fp8_weights takes an nn.Module, not a {type(model).__name__}.")
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _check_modules(modules: dict[str, nn.Module]) -> None:
    for name, module in modules.items():
        if "base_layer" in module._modules:
            raise ValueError(f"{name} has a PEFT adapter. Export model.merge_and_unload(), which folds it in.")
        for own, parameter in module.named_parameters(recurse=False):
            key = f"{name}.{own}".lstrip(".")
            split = isinstance(module, Layer) and module.tp_size > 1 and own in module.sharded_parameters
            if split and not hasattr(parameter, "full_tensor"):
                raise ValueError(
                    f"{key} is one tensor-parallel rank's part. Load a checkpoint at tp=1, and export that."
                )
            if parameter.is_meta or parameter.element_size() == 1:
                found = "on the meta device" if parameter.is_meta else f"already {parameter.dtype}"
                raise ValueError(f"{key} is {found}. Export a model that holds its weights in 16 bits or more.")


def _tied(model: nn.Module, modules: dict[str, nn.Module]) -> set[str]:
    """Weights that an embedding or the like shares. A loader ties them again, so they must stay as they are."""
    others = {
        id(p) for module in modules.values() if not isinstance(module, nn.Linear) for p in module.parameters(False)
    }
    return {_plain(name) for name, p in model.named_parameters(remove_duplicate=False) if id(p) in others}


def _stored(model: nn.Module, chosen: set[str], dtype: torch.dtype, keeps: bool) -> Iterator[tuple[str, Tensor]]:
    """One tensor at a time is whole on the device. Names of one parameter get one tensor."""
    parameters = {_plain(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    buffers = {_plain(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    copies: dict[int, Tensor] = {}
    for name, tensor in model.state_dict().items():
        if (key := _plain(name)) not in parameters and key not in buffers:
            continue  # the state of delayed scaling, which only training reads
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if key in parameters and not whole.isfinite().all():
            raise ValueError(f"{key} holds Inf or NaN. Export a checkpoint from before training diverged.")
        if not keeps:
            continue
        if key in chosen:
            # A loader rounds scales to the model's dtype, which leaves these powers of two as they are.
            data, scale = quantize_rows(whole)
            yield key, data.cpu()
            yield f"{key}_scale", scale[:, None].cpu()
        elif key in parameters and whole.is_floating_point():
            if id(parameters[key]) not in copies:
                copies[id(parameters[key])] = whole.to("cpu", dtype, copy=True)
            yield key, copies[id(parameters[key])]
        else:
            yield key, whole.cpu()


def _quantization_config(ignored: list[str]) -> dict[str, Any]:
    """The scheme that compressed-tensors calls FP8_DYNAMIC."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ignored,
    }


def _write(model: Any, state: dict[str, Tensor], ignored: list[str], dtype: torch.dtype, folder: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError("export_fp8_weights needs safetensors: pip install 'distfp8[huggingface]'.") from error
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
        staged, config = Path(temporary), {}
        if hasattr(model, "save_pretrained"):  # it knows the checkpoint's names, and which tied weights to drop
            model.save_pretrained(staged, state_dict=state)
            config = json.loads((staged / _CONFIG).read_text())
        else:
            separate = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
            save_file(separate, staged / "model.safetensors", {"format": "pt"})
        config |= {"dtype": str(dtype).removeprefix("torch."), "quantization_config": _quantization_config(ignored)}
        (staged / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        for path in sorted(staged.iterdir(), key=lambda path: path.name == _CONFIG):  # no loader starts without it
            path.replace(folder / path.name)


def check_free(folder: Path) -> None:
    """An export loses precision, so it never replaces a model."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give a folder to export to.")
    if held := sorted(path.name for path in [*folder.glob("*.safetensors"), *folder.glob(_CONFIG)]):
        raise ValueError(f"{folder} already holds {held[0]}. Export to another folder, or remove this one.")
