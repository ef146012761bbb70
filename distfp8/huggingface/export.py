"""Writing a model for inference, in compressed-tensors' FP8 layout."""

import copy
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8.distributed.together import from_each_rank, own_rank
from distfp8.functional.inputs import check_choice
from distfp8.huggingface.export_config import Form, Loaded, check_loadable, quantization_config
from distfp8.huggingface.export_stages import Stages
from distfp8.huggingface.export_weights import Filter, Weights, unwrapped
from distfp8.module.arguments import check_model

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CONFIG = "config.json"


@torch.no_grad()
def export_fp8_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    filter: Filter | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Write `model` to `folder` as safetensors, with E4M3 weights and a scale for each output channel.

    The nn.Linears for which `filter(module, name)` holds are quantized. By default those are the converted ones, or all
    if none is, less output heads, routers and adapters. Other parameters are stored in `dtype`. PEFT's LoRA
    adapters are added to the weights that are written; the model is not changed. Rank 0 writes. If the model is
    sharded, or cut into pipeline stages, all ranks must call.
    """
    check_choice("dtype", dtype, _DTYPES)
    check_model("export_fp8_weights", model, filter, "quantize it")
    model, folder, writes = unwrapped(model), Path(folder), own_rank() == 0
    with Stages(folder) as stages:
        weights, loaded = Weights(model), Loaded(model)
        check_loadable(weights.modules)
        chosen = weights.chosen(filter)
        with _together(weights.meshes):
            if writes:
                _check_free(folder)
        forms, kept = stages.meet(weights.forms(chosen), weights.checksums, loaded)
        if not any(form.quantized for form in forms.values()):
            among = "that `filter` accepts" if filter else "outside its head"
            raise ValueError(f"{type(model).__name__} has no untied nn.Linear {among}, so nothing to quantize.")
        state = stages.gathered(dict(weights.stored(chosen, dtype, kept)))
        with _together(weights.meshes):
            if writes:
                _write(model, loaded, state, forms, dtype, folder)


@contextmanager
def _together(meshes: list[DeviceMesh]) -> Iterator[None]:
    """If rank 0 fails, so do the ranks that share the model with it, which would otherwise wait in a collective."""

    def spread(failure: str | None) -> str | None:
        for group in dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()):
            failure = next(filter(None, from_each_rank(failure, group)), None)
        return failure

    try:
        yield
    except Exception as error:
        spread(f"{type(error).__name__}: {error}")
        raise
    if failure := spread(None):
        raise RuntimeError(f"export_fp8_weights failed on rank 0 with {failure}")


def _saver(model: Any, loaded: Loaded) -> Any:
    """A shallow twin. `save_pretrained` edits its config, and would save adapters alone, or wait for other ranks."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), config=copy.deepcopy(model.config), _hf_peft_config_loaded=False)
    if loaded.model is not None:  # a pipeline stage lacks some of the modules, which know their names in the files
        vars(twin)["_modules"] = loaded.model._modules
    vars(twin.config).pop("distributed_config", None)
    return twin


def _write(
    model: nn.Module, loaded: Loaded, state: dict[str, Tensor], forms: dict[str, Form], dtype: torch.dtype, folder: Path
) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError("export_fp8_weights needs safetensors: pip install 'distfp8[huggingface]'.") from error
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
        staged, config = Path(temporary), {}
        if hasattr(type(model), "can_generate"):  # transformers knows the files' names, and which ties to drop
            saver = _saver(model, loaded)
            loaded.tie(state, saver.config)
            saver.save_pretrained(staged, state_dict=state)
            config = json.loads((staged / _CONFIG).read_bytes())
        else:
            separate = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
            save_file(separate, staged / "model.safetensors", {"format": "pt"})
        config["dtype"] = str(dtype).removeprefix("torch.")
        config["quantization_config"] = quantization_config(forms, staged)
        (staged / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        _publish(staged, folder)


def _publish(staged: Path, folder: Path) -> None:
    """All the files or none. The config comes last, since no loader starts without it."""
    paths = sorted(staged.iterdir(), key=lambda path: path.name == _CONFIG)
    _check_free(folder, *(path.name for path in paths))
    with ExitStack() as undo:
        for path in paths:
            path.chmod((staged / _CONFIG).stat().st_mode)  # safetensors makes files that only their owner can read
            with path.open("rb") as file:
                os.fsync(file.fileno())
            undo.callback(path.replace(folder / path.name).unlink)
        undo.pop_all()


def _check_free(folder: Path, *names: str) -> None:
    """An export loses precision, so it never replaces a file."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give a folder to export to.")
    for path in folder.iterdir() if folder.exists() else ():
        if path.suffix == ".safetensors" or path.name in (_CONFIG, *names):
            raise ValueError(f"{folder} already holds {path.name}. Export to another folder, or remove this one.")
