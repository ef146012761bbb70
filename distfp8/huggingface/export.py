"""Writing a model for inference, in compressed-tensors' FP8 layout.

PEFT's LoRA adapters are added to the weights beside them.
"""

import copy
import json
import os
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distfp8._torch import COMPILED_CHILD, class_name, own_class
from distfp8.distributed.gradients.parameters import WRAPPERS
from distfp8.distributed.together import from_each_rank, own_rank
from distfp8.functional.inputs import check_choice
from distfp8.huggingface.experts import whole
from distfp8.huggingface.export_config import Form, Loaded, check_loadable, quantization_config
from distfp8.huggingface.export_experts import cut_scales, is_stored_apart
from distfp8.huggingface.export_stages import Stages
from distfp8.kernels.matrix import E4M3
from distfp8.module.arguments import check_model
from distfp8.module.base import Layer, check_registered
from distfp8.module.conversion import WHY_NOT, accepts
from distfp8.module.converted import Converted
from distfp8.module.converted_experts import is_experts, weights_of
from distfp8.module.roles import head_of, is_adapted, roles_of
from distfp8.module.spread import spread_over
from distfp8.serialization.pieces import checksum
from distfp8.settings import notice
from userbuffers.workspace import Workspace

Filter = Callable[[nn.Module, str], bool]

_MERGE = "Export model.merge_and_unload(), which folds it in."

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CONFIG = "config.json"
_LEAST_FP16 = 2.0**-24


class _Term(NamedTuple):
    """scale * up @ down. Both are keys of the state dict."""

    up: str
    down: str
    scale: float


def _base_model(model: Any) -> nn.Module | None:
    """What a PeftModel wraps, with the adapters still in it. None for any other model."""
    if not hasattr(type(model), "get_base_model"):
        return None
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(f"A {type(model.active_peft_config).__name__} is no part of the weights, so it cannot ship.")
    return model.get_base_model()


def _terms_of(name: str, layer: Any) -> list[_Term]:
    """Those that the adapted `layer` adds in its forward."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or layer.fan_in_fan_out:
        raise ValueError(f"{name} is PEFT's {kind.__name__}, and no LoRA on an nn.Linear. {_MERGE}")
    if layer.merged and layer.disable_adapters:
        raise ValueError(f"{name} has an adapter that is both merged and disabled. Unmerge it, or enable it.")
    active = [] if layer.merged or layer.disable_adapters else [a for a in layer.active_adapters if a in layer.lora_A]
    for adapter in active:
        if adapter in layer.lora_variant or layer.lora_B[adapter].bias is not None:
            raise ValueError(f"{name} has a variant of LoRA, such as DoRA or one with a bias. {_MERGE}")
    return [_Term(f"{name}.lora_B.{a}.weight", f"{name}.lora_A.{a}.weight", layer.scaling[a]) for a in active]


def _plain(name: str) -> str:
    """As it was before any wrapper or adapter."""
    return ".".join(part for part in WRAPPERS.sub("", f"{name}.").split(".")[:-1] if part != "base_layer")


def _key(module: str) -> str:
    return f"{module}.weight".lstrip(".")


def unwrapped(model: Any) -> nn.Module:
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get(COMPILED_CHILD)
    inner = _base_model(model) if inner is None else inner
    return model if inner is None else unwrapped(inner)


class Weights:
    """A model's tensors, by the names that a loader knows."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # This comes first, since it makes FSDP2 put the sharded parameters back.
        self.state = {_plain(name): tensor for name, tensor in model.state_dict().items()}
        named = [(_plain(name), module) for name, module in model.named_modules(remove_duplicate=False)]
        adapted = {name: module for name, module in named if is_adapted(module)}
        self.terms = {_key(name): _terms_of(name, module) for name, module in adapted.items()}
        added = tuple(f"{name}.lora_" for name in adapted)  # the names of all that PEFT added
        # The innermost module of each name comes last.
        self.modules = modules = {name: module for name, module in named if not name.startswith(added)}
        self.linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: set[str] = set()
        self._spread: dict[str, Workspace] = {}
        for name, module in modules.items():
            check_registered(module, f"{name}.".lstrip("."))
            self.buffers |= {f"{name}.{own}".lstrip(".") for own in module._buffers}
            for own in (*module._parameters, *module._buffers):
                if (workspace := spread_over(module, own)) is not None:
                    self._spread[f"{name}.{own}".lstrip(".")] = workspace
            split = module.sharded_parameters if isinstance(module, Layer) and module.tp_size > 1 else ()
            for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._add(f"{name}.{own}".lstrip("."), parameter, own in split)
        meshes = dict.fromkeys(each.device_mesh for each in self.state.values() if hasattr(each, "device_mesh"))
        self.groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        self.groups += [each.group for each in self._spread.values()]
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
        if key not in self.state:
            raise ValueError(f"{key} is a parameter that the model's state_dict() leaves out or renames. Undo that.")
        self.parameters[key] = parameter

    def keys(self) -> list[str]:
        """The state of delayed scaling, which is neither a parameter nor a buffer, is left out."""
        return [key for key in self.state if key in self.parameters or key in self.buffers]

    def chosen(self, filter: Filter | None, saver: Any) -> set[str]:
        """The keys to quantize. A loader ties weights again, so a tied one counts only with all its holders."""
        if filter is None:
            roles = roles_of(self.model)
            converted = [module for module in self.modules.values() if isinstance(module, Converted)]
            eligible = set[nn.Module](converted or self.linears.values()) - roles.keys()
            names = [name for name, module in self.linears.items() if module in eligible]
        else:
            names = [name for name, module in self.linears.items() if filter(module, name)]
        keys = {*map(_key, names), *self._chosen_experts(filter, saver)} & set(self.parameters)
        return {key for key in keys if keys.issuperset(self.holders[id(self.parameters[key])])}

    def _chosen_experts(self, filter: Filter | None, saver: Any) -> Iterator[str]:
        for name, module in self.modules.items():
            if is_experts(module) and (accepts(filter, module, name) if filter else not vars(module).get(WHY_NOT)):
                keys = [f"{name}.{each}" for each in weights_of(module)]
                plain = not (module.is_transposed or module.has_bias) and all(key in self.parameters for key in keys)
                if plain and saver is not None and all(is_stored_apart(saver, key, self._shape(key)) for key in keys):
                    yield from keys
                else:
                    notice(
                        f"export_fp8_weights does not quantize a {class_name(module)}. Loaders take experts in FP8 "
                        "only as separate linears without biases, which is not how transformers stores this model's."
                    )

    def _shape(self, key: str) -> tuple[int, ...]:
        shape = tuple(self.state[key].shape)
        return (shape[0] * self._spread[key].size, *shape[1:]) if key in self._spread else shape

    def forms(self, chosen: set[str]) -> dict[str, Form]:
        head = head_of(self.model)
        kinds = {_key(name): "embedding" for name, each in self.modules.items() if isinstance(each, nn.Embedding)}
        kinds |= {_key(name): "head" if each is head else "linear" for name, each in self.linears.items()}
        return {key: Form(self._shape(key), kinds.get(key, ""), key in chosen) for key in self.keys()}

    def checksums(self) -> dict[str, int]:
        """Of the parameters. Replicas need not agree on a buffer."""
        return {key: checksum(self._whole(key)) for key in self.parameters}

    def _whole(self, key: str) -> Tensor:
        tensor = whole(self.state[key], self._spread.get(key))
        for up, down, scale in self.terms.get(key, ()):
            with torch.autocast(tensor.device.type, enabled=False):
                tensor = torch.addmm(tensor.float(), self._whole(up).float(), self._whole(down).float(), alpha=scale)
        return tensor

    def stored(self, chosen: set[str], dtype: torch.dtype, kept: Container[str]) -> Iterator[tuple[str, Tensor]]:
        """One tensor at a time is whole on the device. Every rank that shares it takes part, whatever it keeps."""
        copies: dict[int, Tensor] = {}  # by which transformers finds tied weights
        for key in self.keys():
            tensor, keeps = self._whole(key), key in kept
            if key in self.buffers:
                yield from [(key, tensor.cpu())] if keeps else []
                continue
            tensor = tensor.to(dtype) if key not in chosen and tensor.is_floating_point() else tensor
            if not tensor.isfinite().all():
                raise ValueError(f"{key} holds Inf or NaN as {tensor.dtype}. Export weights that have not diverged.")
            if keeps and key in chosen:
                data, scale = _quantized(tensor)
                yield key, data.cpu()
                yield f"{key}_scale", scale.cpu()
            elif keeps:
                yield key, copies.setdefault(id(self.parameters[key]), tensor.to("cpu", copy=True))


def _quantized(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scale is an odd number of up to 8 bits times a power of two.

    A loader rounds scales to the model's dtype, which leaves those as they are. A power of two alone would put one in
    16 of a pretrained model's BF16 values on a tie, which the least update breaks its own way, by half of E4M3's step.
    """
    if weight.dim() == 3:  # an expert at a time, since all of a layer's in FP32 may not fit
        data, scales = zip(*map(_quantized, weight))
        return torch.stack(data), torch.stack(scales)
    weight = weight.float()
    least = (weight.abs().amax(1, keepdim=True) / torch.finfo(E4M3).max).clamp(min=2.0**-100)
    unit = torch.ldexp(torch.ones_like(least), least.frexp().exponent - 7)
    unit = torch.where(least < _LEAST_FP16, unit, unit.clamp(min=_LEAST_FP16))
    scale = ((least / unit).ceil().int() | 1) * unit
    return (weight / scale).to(E4M3), scale


@torch.no_grad()
def export_fp8_weights(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    filter: Filter | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Write `model` to `folder` as safetensors, with E4M3 weights and a scale for each output channel.

    The nn.Linears and transformers' experts for which `filter(module, name)` holds are quantized. By default those are
    the converted ones, or all if none is, less output heads, routers and adapters. Other parameters, and experts that
    loaders would not take in FP8, are stored in `dtype`. PEFT's LoRA
    adapters are added to the weights that are written; the model is not changed. Rank 0 writes. If the model is
    sharded, or cut into pipeline stages, all ranks must call.
    """
    check_choice("dtype", dtype, _DTYPES)
    check_model("export_fp8_weights", model, filter, "quantize it")
    model, folder, writes = unwrapped(model), Path(folder), own_rank() == 0
    with Stages(folder) as stages:
        weights, loaded = Weights(model), Loaded(model)
        check_loadable(weights.modules)
        saver = _saver(model, loaded) if hasattr(type(model), "can_generate") else None
        chosen = weights.chosen(filter, saver)
        with _together(weights.groups):
            if writes:
                _check_free(folder)
        forms, kept = stages.meet(weights.forms(chosen), weights.checksums, loaded)
        if not any(form.quantized for form in forms.values()):
            among = "that `filter` accepts" if filter else "outside its head"
            raise ValueError(f"{class_name(model)} has no untied nn.Linear {among}, so nothing to quantize.")
        state = stages.gathered(dict(weights.stored(chosen, dtype, kept)))
        with _together(weights.groups):
            if writes:
                _write(saver, loaded, state, forms, dtype, folder)


@contextmanager
def _together(groups: list[dist.ProcessGroup]) -> Iterator[None]:
    """If rank 0 fails, so do the ranks that share the model with it, which would otherwise wait in a collective."""

    def spread(failure: str | None) -> str | None:
        for group in dict.fromkeys(groups):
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
    twin: Any = object.__new__(own_class(model))
    vars(twin).update(vars(model), config=copy.deepcopy(model.config), _hf_peft_config_loaded=False)
    if loaded.model is not None:  # a pipeline stage lacks some of the modules, which know their names in the files
        vars(twin)["_modules"] = loaded.model._modules
    vars(twin.config).pop("distributed_config", None)
    return twin


def _write(
    saver: Any, loaded: Loaded, state: dict[str, Tensor], forms: dict[str, Form], dtype: torch.dtype, folder: Path
) -> None:
    try:
        from safetensors.torch import save_file
    except ImportError as error:
        raise ImportError("export_fp8_weights needs safetensors: pip install 'distfp8[huggingface]'.") from error
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as temporary:
        staged, config = Path(temporary), {}
        if saver is not None:  # transformers knows the files' names, and which ties to drop
            cut_scales(saver, state, [key for key, form in forms.items() if form.quantized and len(form.shape) == 3])
            loaded.tie(state, saver.config)
            type(saver).save_pretrained(saver, staged, state_dict=state)  # a prepared model's own is collective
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
