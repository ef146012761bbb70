"""A model's state under names and shapes that depend on neither its layout nor its wrappers.

Delayed scaling's state differs between ranks, so each saves its own, and another layout gets them merged.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import pad

from distfp8._torch import CHECKPOINTED_CHILD, COMPILED_CHILD, with_metadata
from distfp8.kernels.matrix import dequantized
from distfp8.module import spread
from distfp8.module.base import Layer, Sharding, check_registered
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.sharded_layer import ShardedLayer
from distfp8.serialization.conversions import Conversion, conversions, recorded
from distfp8.serialization.pieces import Held, checksum
from distfp8.serialization.reader import Reader


class Scales(NamedTuple):
    """One GEMM's. The fields end its keys in a state dict."""

    scale: Tensor
    amax: Tensor
    amax_history: Tensor
    steps: Tensor

    def merged(self, other: "Scales") -> "Scales":
        """As if the two ranks had reduced their amaxes. A scale that was never fitted to an amax does not count."""
        length = max(each.amax_history.shape[1] for each in (self, other))
        ours, theirs = (pad(each.amax_history, (0, length - each.amax_history.shape[1])) for each in (self, other))
        scale = torch.where(ours.any(1), self.scale, other.scale)
        scale = torch.where(theirs.any(1), scale.minimum(other.scale), scale)
        return Scales(scale, self.amax.maximum(other.amax), ours.maximum(theirs), self.steps.maximum(other.steps))


def take_scales(state: dict[str, Any]) -> dict[str, Scales]:
    """Remove the scaling keys from a model's state dict, and return them by their prefix."""
    prefixes = [key.removesuffix("amax_history") for key in state if key.endswith("fp8_amax_history")]
    complete = [prefix for prefix in prefixes if all(prefix + field in state for field in Scales._fields)]
    return {prefix: Scales(*(state.pop(prefix + field) for field in Scales._fields)) for prefix in complete}


def merged_scales(ranks: Iterable[tuple[Any, ...]]) -> dict[str, Scales]:
    found: dict[str, Scales] = {}
    for _, scales in ranks:
        for prefix, fields in scales.items():
            found[prefix] = found[prefix].merged(Scales(*fields)) if prefix in found else Scales(*fields)
    return found


def _walk(module: nn.Module, own: str = "", bare: str = "") -> Iterator[tuple[nn.Module, str, str]]:
    """Each module, with its prefix in the state dict, and that prefix without DDP's and the compiler's wrappers."""
    yield module, own, bare
    for name, child in module._modules.items():
        hidden = name == CHECKPOINTED_CHILD
        wrapped = hidden or name == COMPILED_CHILD or isinstance(module, nn.parallel.DistributedDataParallel)
        if child is not None:
            yield from _walk(child, own if hidden else f"{own}{name}.", bare if wrapped else f"{bare}{name}.")


def _split(key: str) -> tuple[str, str]:
    path, dot, name = key.rpartition(".")
    return path + dot, name


class _Part:
    """One module that the user passed."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.state = root, root.state_dict(keep_vars=True)  # first, since FSDP2 reshards for it
        self.modules = list(_walk(root))
        self._bare = {own: bare for _, own, bare in self.modules}
        self.own = {bare: own for _, own, bare in self.modules}  # the innermost module comes last
        self.scales = {self.bare(prefix): each for prefix, each in take_scales(self.state).items()}
        self.stand_ins: list[tuple[Tensor, Tensor]] = []
        for module, own, _ in self.modules:
            check_registered(module, own)
            if isinstance(module, ShardedLayer):
                self.state.pop(own + "tp_shard", None)
            if spread.spread_of(module) is not None:
                self.state.pop(own + spread.KEY, None)
            if isinstance(module, ProjectionLayer):
                self._dequantize_stored(module, own)

    def bare(self, key: str) -> str:
        prefix = _split(key)[0]
        while prefix not in self._bare:
            prefix = _split(prefix[:-1])[0]
        return self._bare[prefix] + key.removeprefix(prefix)

    def _dequantize_stored(self, layer: ProjectionLayer, prefix: str) -> None:
        """The scales of FP8 weights fit one layout alone, so the values are stored, and cast again as they load."""
        for projection in [each for each in layer._projections if each.storage is not None]:
            keys = [prefix + name for name in projection.weights]
            parts = [self.state[key] for key in keys]
            if isinstance(parts[0], DTensor):
                raise NotImplementedError(f"{keys[0]} is in FP8 and also a DTensor, which these checkpoints lack.")
            whole = torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
            values = dequantized(whole, self.state.pop(prefix + projection.scales))
            for key, part, value in zip(keys, parts, values.split(projection.rows)):
                self.state[key] = value if value.is_meta else value.cpu()
                self.stand_ins.append((self.state[key], part))


class ModelState:
    def __init__(self, model: nn.Module | Sequence[nn.Module]) -> None:
        roots = list(model) if isinstance(model, list | tuple) else [model]
        if strays := [type(root).__name__ for root in roots if not isinstance(root, nn.Module)]:
            raise ValueError(f"Pass the model itself, not a {strays[0]}: its layers know what is sharded.")
        self._parts = [_Part(root) for root in roots]  # type: ignore[arg-type]
        self._modules = [(module, bare) for part in self._parts for module, _, bare in part.modules]
        self.shardings = self._find_shardings()
        self.conversions: dict[str, Conversion] = defaultdict(Conversion)
        self.values: dict[str, Any] = {}
        self.names: dict[Tensor, list[str]] = defaultdict(list)  # a tied parameter has several
        for part in self._parts:
            for key, value in part.state.items():
                self._add(part.bare(key), value)
            for stand_in, parameter in part.stand_ins:
                self.names[parameter] = self.names[stand_in]
                if parameter in self.shardings:
                    self.shardings[stand_in] = self.shardings[parameter]

    def _layers(self) -> list[tuple[Layer, str]]:
        return [(each, bare) for each, bare in self._modules if isinstance(each, Layer)]

    def _spreads(self) -> list[tuple[nn.Module, str, spread.Spread]]:
        return [(module, bare, each) for module, bare in self._modules if (each := spread.spread_of(module))]

    def _find_shardings(self) -> dict[Tensor, list[Sharding]]:
        """Among the tensor-parallel ranks, and among the expert-parallel ones."""
        found: dict[Tensor, list[Sharding]] = {}
        for layer, _ in self._layers():
            for name in layer.sharded_parameters:
                layer._require_tp_group()
                tensor, sharding = getattr(layer, name), layer._sharding(name)
                if tensor not in found or sharding.padding:  # of tied layers, only one may know about the padding
                    found[tensor] = [sharding]
        rows = {getattr(module, name): each for module, _, each in self._spreads() for name in each.names}
        return found | {tensor: [*found.get(tensor, ()), each.sharding(tensor)] for tensor, each in rows.items()}

    def _add(self, name: str, value: Any) -> None:
        if self.values.setdefault(name, value) is not value:
            raise ValueError(
                f"Two of the modules have a {name}. Name them apart, as in nn.ModuleDict({{'stage0': first, ...}})."
            )
        if not isinstance(value, Tensor):
            return
        if value.is_meta:
            raise ValueError(f"{name} is on the meta device. Give it memory first, with model.to_empty(device=...).")
        if getattr(value, "tensor_model_parallel", False) and not self.is_split(value):
            raise ValueError(
                f"{name} has tensor_model_parallel=True, but no layer says which part this rank holds. "
                "Make it a DTensor."
            )
        self.names[value].append(name)

    def is_split(self, tensor: Tensor) -> bool:
        return tensor in self.shardings or isinstance(tensor, DTensor)

    def held(self, tensor: Tensor) -> Held:
        return Held.of(tensor, self.shardings.get(tensor))

    def layout(self) -> str:
        """A digest of the groups that this rank's layers belong to."""
        groups = [
            (name, layer.tp_size, [list(each.ranks) for each in layer._workspaces()]) for layer, name in self._layers()
        ]
        spreads = [(name, list(each.workspace.ranks)) for _, name, each in self._spreads()]
        return hashlib.sha256(repr([*groups, *spreads]).encode()).hexdigest()

    def scaling(self) -> tuple[Any, ...]:
        """torch.distributed.checkpoint stores a tuple as one value."""
        scales = {prefix: each for part in self._parts for prefix, each in part.scales.items()}
        return self.layout(), {prefix: tuple(tensor.cpu() for tensor in each) for prefix, each in scales.items()}

    def entries(self) -> dict[str, Any]:
        """Extra state that is no tensor goes in a tuple, which torch.distributed.checkpoint does not take apart."""
        values = self.values.items()
        return {name: self.held(each).entry() if isinstance(each, Tensor) else (each,) for name, each in values}

    def _with_conventions(self) -> dict[str, tuple[nn.Module, str]]:
        """Each with its prefix, by its name. A root has none, and there may be several, so it takes its least key's."""
        found: dict[str, tuple[nn.Module, str]] = {}
        for part in self._parts:
            root = f"({part.bare(min(part.state, default=''))})"
            found |= {bare[:-1] or root: (module, bare) for module, _, bare in part.modules if recorded(module)}
        return found

    def conventions(self) -> dict[str, Any]:
        return {name: (recorded(module),) for name, (module, _) in self._with_conventions().items()}

    def buffers(self) -> set[str]:
        """The names of the tensors that are neither trained nor split, which replicas need not agree on."""
        names = {bare + name for module, bare in self._modules for name in module._buffers}
        return {name for name in names & self.values.keys() if not self.is_split(self.values[name])}

    def match(self, reader: Reader) -> tuple[set[str], set[str]]:
        """The keys that this rank takes, and those that it misses. Raises if a shape or a convention differs."""
        for name, (module, bare) in self._with_conventions().items():
            if (key := f"distfp8.conventions.{name}") in reader.entries:
                self.conversions.update(conversions(module, bare, reader.value(key)[0]))
        wanted = {f"model.{name}": value for name, value in self.values.items()}
        found = wanted.keys() & reader.entries.keys()
        for key in sorted(found):
            reader.check(key, self.held(wanted[key]).shape if isinstance(wanted[key], Tensor) else None)
        return found, wanted.keys() - found

    def verify(self, reader: Reader) -> None:
        """Read all that `load` will, and change nothing."""
        sharers: dict[object, list[str]] = defaultdict(list)
        for name, value in self.values.items():
            if f"model.{name}" not in reader.entries:
                continue
            if not isinstance(value, Tensor):
                reader.value(f"model.{name}")
                continue
            held = self.conversions[name].placed(self.held(value))
            reader.verify(f"model.{name}", held)
            if held.boxes:
                sharers[held.local.device, held.local.data_ptr(), held.local.shape, held.local.stride()].append(name)
        for first, *others in sharers.values():
            for other in others:
                if self._checksums(reader, first, first) != self._checksums(reader, other, first):
                    raise ValueError(
                        f"{first} and {other} are tied in this model, but differ in {reader.folder}, so one of them "
                        "would be lost. Untie them, or tie them after the load."
                    )

    def _checksums(self, reader: Reader, name: str, like: str) -> list[int]:
        """Of the values that a load of `name` would give this rank's part of `like`."""
        held, conversion = self.held(self.values[like]), self.conversions[name]
        boxes = {corner: torch.empty_like(box, device="cpu") for corner, box in held.boxes.items()}
        blank = Held(held.shape, torch.empty(0), boxes)
        reader.fill(f"model.{name}", conversion.placed(blank), conversion.shift)
        return [checksum(box) for box in boxes.values()]

    def load(self, reader: Reader, scales: dict[str, Scales]) -> None:
        """Tensors are read in place. `load_state_dict` then lets the layers drop what they derived from old weights."""
        for part in self._parts:
            state = {key: value for key, value in part.state.items() if f"model.{part.bare(key)}" in reader.entries}
            for key, value in state.items():
                if isinstance(value, Tensor):
                    conversion = self.conversions[part.bare(key)]
                    reader.fill(f"model.{part.bare(key)}", conversion.placed(self.held(value)), conversion.shift)
                else:
                    (state[key],) = reader.value(f"model.{part.bare(key)}")
            for prefix, each in scales.items():
                path, name = _split(prefix)
                if path in part.own:
                    state.update((part.own[path] + name + field, value) for field, value in each._asdict().items())
            part.root.load_state_dict(with_metadata(type(part.state)(state), part.state), strict=False)
