"""Writing a model for inference, in compressed-tensors' FP8 layout."""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8.integrations import hf_adapters
from distfp8.integrations.converted import ConvertedLinear
from distfp8.integrations.export_config import check_loadable, head_of, quantization_config, routers_of
from distfp8.integrations.gradients import _WRAPPERS
from distfp8.layers.base import Layer
from distfp8.ops.quantize_rows import quantize_rows

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CONFIG = "config.json"

Filter = Callable[[nn.Module, str], bool]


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
    if none is, less a transformers model's head and its experts' routers. Other parameters are stored in `dtype`. LoRA
    adapters are added to the weights that are written; the model is not changed. Rank 0 writes. If the model is
    sharded, all ranks must call.
    """
    if dtype not in _DTYPES:
        raise ValueError(f"dtype={dtype} is not one of {', '.join(map(str, _DTYPES))}.")
    if filter is not None and not callable(filter):
        raise ValueError(f"filter={filter!r} must be a function of (module, name) that says whether to quantize it.")
    weights, folder = _Weights(_unwrapped(model)), Path(folder)
    check_loadable(weights.modules)
    chosen = weights.chosen(filter)
    writes = not dist.is_initialized() or dist.get_rank() == 0
    with _together(weights.meshes):
        if writes:
            _check_free(folder)
    state = dict(weights.stored(chosen, dtype, writes))
    with _together(weights.meshes):
        if writes:
            _write(weights, state, [name for name in weights.linears if _key(name) in chosen], dtype, folder)


def _plain(name: str) -> str:
    """As it was before any wrapper or adapter."""
    return ".".join(part for part in _WRAPPERS.sub("", f"{name}.").split(".")[:-1] if part != "base_layer")


def _key(module: str) -> str:
    return f"{module}.weight".lstrip(".")


def _unwrapped(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(f"export_fp8_weights takes an nn.Module, not a {type(model).__name__}.")
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model._modules.get("_orig_mod")
    inner = hf_adapters.base_model(model) if inner is None else inner
    return model if inner is None else _unwrapped(inner)


class _Weights:
    """A model's tensors, by the names that a loader knows."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # This comes first, since it makes FSDP2 put the sharded parameters back.
        self.state = {_plain(name): tensor for name, tensor in model.state_dict().items()}
        self.meshes = list(dict.fromkeys(t.device_mesh for t in self.state.values() if hasattr(t, "device_mesh")))
        named = [(_plain(name), module) for name, module in model.named_modules(remove_duplicate=False)]
        adapted = {name: module for name, module in named if hf_adapters.is_adapted(module)}
        self.terms = {_key(name): hf_adapters.terms_of(name, module) for name, module in adapted.items()}
        added = hf_adapters.prefixes(adapted)
        modules = {name: module for name, module in named if not name.startswith(added)}  # the innermost of a name
        self.modules = modules
        self.linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: set[str] = set()
        for name, module in modules.items():
            self.buffers |= {f"{name}.{own}".lstrip(".") for own in module._buffers}
            for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._add(f"{name}.{own}".lstrip("."), parameter, _is_split(module, own))
        self.holders: dict[int, list[str]] = {}
        for key, parameter in self.parameters.items():
            self.holders.setdefault(id(parameter), []).append(key)
        for key, terms in self.terms.items():
            if terms and len(self.holders[id(self.parameters[key])]) > 1:
                raise ValueError(f"{key} is tied, so its adapter would change another layer too. Untie it first.")

    def _add(self, key: str, parameter: nn.Parameter, split: bool) -> None:
        if split and not hasattr(parameter, "device_mesh"):
            raise ValueError(f"{key} is one tensor-parallel rank's part. Load a checkpoint at tp=1, and export that.")
        if parameter.is_meta or parameter.element_size() == 1:
            found = "on the meta device" if parameter.is_meta else f"already {parameter.dtype}"
            raise ValueError(f"{key} is {found}. Export a model that holds its weights in 16 bits or more.")
        self.parameters[key] = parameter

    def chosen(self, filter: Filter | None) -> set[str]:
        """The keys to quantize. A loader ties weights again, so a tied one counts only with all its holders."""
        if filter is None:
            head, routers = head_of(self.model), routers_of(self.modules)
            converted = [name for name, module in self.linears.items() if isinstance(module, ConvertedLinear)]
            names = [
                name for name in converted or self.linears if self.linears[name] is not head and name not in routers
            ]
        else:
            names = [name for name, module in self.linears.items() if filter(module, name)]
        keys = set(map(_key, names)) & set(self.parameters)
        if not (keys := {key for key in keys if keys.issuperset(self.holders[id(self.parameters[key])])}):
            among = "that `filter` accepts" if filter else "outside its head"
            raise ValueError(f"{type(self.model).__name__} has no untied nn.Linear {among}, so nothing to quantize.")
        return keys

    def _whole(self, key: str) -> Tensor:
        tensor: Any = self.state[key]
        if hasattr(tensor, "device_mesh"):
            tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # FSDP2 may keep its shards on the host
        for up, down, scale in self.terms.get(key, ()):
            with torch.autocast(tensor.device.type, enabled=False):
                tensor = torch.addmm(tensor.float(), self._whole(up).float(), self._whole(down).float(), alpha=scale)
        return tensor

    def stored(self, chosen: set[str], dtype: torch.dtype, keeps: bool) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time is whole on the device. The state of delayed scaling, which is neither a parameter nor a
        buffer, is left out."""
        copies: dict[int, Tensor] = {}  # by which transformers finds tied weights
        for key in self.state:
            if key in self.buffers:
                yield key, self._whole(key).cpu()
            if key not in self.parameters:
                continue
            whole = self._whole(key)
            whole = whole.to(dtype) if key not in chosen and whole.is_floating_point() else whole
            if not whole.isfinite().all():
                raise ValueError(f"{key} holds Inf or NaN as {whole.dtype}. Export weights that have not diverged.")
            if keeps and key in chosen:
                # A loader rounds scales to the model's dtype, which leaves these powers of two as they are.
                data, scale = quantize_rows(whole)
                yield key, data.cpu()
                yield f"{key}_scale", scale[:, None].cpu()
            elif keeps:
                yield key, copies.setdefault(id(self.parameters[key]), whole.to("cpu", copy=True))


def _is_split(module: nn.Module, parameter: str) -> bool:
    return isinstance(module, Layer) and module.tp_size > 1 and parameter in module.sharded_parameters


@contextmanager
def _together(meshes: list[DeviceMesh]) -> Iterator[None]:
    """If rank 0 fails, so do the ranks that share the model with it, which would otherwise wait in a collective."""

    def spread(failure: str | None) -> str | None:
        for group in dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()):
            failures: list[str | None] = [None] * group.size()
            dist.all_gather_object(failures, failure, group)
            failure = next(filter(None, failures), None)
        return failure

    try:
        yield
    except Exception as error:
        spread(f"{type(error).__name__}: {error}")
        raise
    if failure := spread(None):
        raise RuntimeError(f"export_fp8_weights failed on rank 0 with {failure}")


def _saver(model: Any) -> Any:
    """A shallow twin. `save_pretrained` edits its config, and would save adapters alone, or wait for other ranks."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), config=copy.deepcopy(model.config), _hf_peft_config_loaded=False)
    vars(twin.config).pop("distributed_config", None)
    return twin


def _write(weights: _Weights, state: dict[str, Tensor], quantized: list[str], dtype: torch.dtype, folder: Path) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError("export_fp8_weights needs safetensors: pip install 'distfp8[huggingface]'.") from error
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
        staged, config = Path(temporary), {}
        if hasattr(type(weights.model), "can_generate"):  # transformers knows the files' names, and which ties to drop
            _saver(weights.model).save_pretrained(staged, state_dict=state)
            config = json.loads((staged / _CONFIG).read_bytes())
        else:
            separate = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
            save_file(separate, staged / "model.safetensors", {"format": "pt"})
        config["dtype"] = str(dtype).removeprefix("torch.")
        config["quantization_config"] = quantization_config(weights.modules, quantized, staged)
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
