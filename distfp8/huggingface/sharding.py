"""FSDP2 for a prepared model, over its data- and context-parallel ranks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from distfp8 import _torch
from distfp8.distributed.fsdp import gather_in_fp8, unrounded
from distfp8.huggingface.forwards import substituted, surround
from distfp8.huggingface.guard import reshard
from distfp8.module.converted import Converted
from distfp8.quantization.slots import WEIGHT
from distfp8.quantization.specs import Precision
from userbuffers.workspace import Workspace

_TEXT = ("inputs_embeds", "attention_mask", "num_items_in_batch")  # any other real numbers are an image's or a sound's


def replica_mesh(mesh: DeviceMesh) -> DeviceMesh | None:
    """Of one dimension, or of two if the first is "dp_replicate". None if there is one rank along them."""
    names = [name for name in mesh.mesh_dim_names or () if name != "tp" and mesh[name].size() > 1]
    if not names:
        return None
    apart = names[:1] if names[0] == "dp_replicate" and len(names) > 1 else []
    if len(rest := names[len(apart) :]) > 1:
        _torch.flattened_mesh(mesh[tuple(rest)])
    return mesh[(*apart, "_".join(rest))]


def _weight_quantizer(precision: Precision | None) -> Any:
    """None where FP8 gathers cannot serve."""
    if precision is None or precision.blocks or precision.override == "high_precision":
        return None
    return precision.quantizers[WEIGHT]


def _is_sharded(root: nn.Module) -> bool:
    """Its own group comes first, if it has parameters outside its blocks."""
    record = _torch.records_of(_torch.fsdp_groups(root)[0])[0]
    return getattr(*_torch.owner_and_name(record)) is _torch.sharded_parameter(record)


class Sharder:
    def __init__(self, mesh: DeviceMesh, options: Mapping[str, Any]) -> None:
        self._options = {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float32), **options, "mesh": mesh}
        # A cast of their arguments would copy what the blocks share, such as the mask. Their input has that dtype.
        self._for_blocks = {"mp_policy": dataclasses.replace(self._options["mp_policy"], cast_forward_inputs=False)}
        self._gemms: dict[nn.Module, list[list[Converted]]] = {}
        self._records: dict[nn.Module, Any] | None = None  # of the linears that are gathered in FP8
        self._quantizer: Any = None
        self._optional: list[nn.Module] = []
        self._pending = False  # a backward is to come
        self._running, self._modes = False, contextlib.ExitStack()

    def shard(self, block: nn.Module, gemms: list[list[Converted]]) -> None:
        """`gemms` may be gathered in FP8, each of its linears with one scale."""
        fully_shard(block, **self._options | self._for_blocks)
        resharding = isinstance(self._options.get("reshard_after_forward", True), bool | None)
        if gemms and resharding and "offload_policy" not in self._options:
            self._gemms[block] = gemms
            surround(block, lambda own, *args, **kwargs: self._with_right_weights(gemms, own, args, kwargs))

    def shard_experts(self, experts: nn.Module, holders: DeviceMesh) -> None:
        """Before their block, among the `holders` of the same ones. A norm or an activation in them is not spread."""
        for child in (each for each in experts.children() if list(each.parameters())):
            self.shard(child, [])
        options: dict[str, Any] = self._options | self._for_blocks | {"mesh": holders}
        if not isinstance(options.get("reshard_after_forward"), bool | None):  # a count of the other mesh's ranks
            options["reshard_after_forward"] = True
        fully_shard(experts, **options)

    def finish(self, model: nn.Module, tables: Iterable[nn.Module], optional: Iterable[nn.Module]) -> None:
        """Some replicas' batches may not reach the `optional` modules, as text does not reach a vision tower."""
        _torch.keep_name(model)  # by which Trainer knows that its labels are to be shifted
        # The root stays gathered until its backward, for logits that are read after the forward.
        fully_shard(model, **{name: value for name, value in self._options.items() if name != "reshard_after_forward"})
        self._optional = list(optional)
        model.register_forward_pre_hook(self._before_gathers, prepend=True)
        model.register_forward_pre_hook(self._begin_gradients, with_kwargs=True)
        model.register_forward_hook(self._put_back, always_call=True)
        for table in tables:
            surround(table, self._inside_only)

    def _before_gathers(self, model: nn.Module, _: Any) -> None:
        """FSDP2 keeps the buffers of its first gather. So the first forward's recipe decides what they hold, and they
        must not be of inference mode."""
        self._pending, self._running = torch.is_grad_enabled() or not _is_sharded(model), True
        if self._records is None:
            gemms = [each for own in self._gemms.values() for each in own]
            self._quantizer = _weight_quantizer(gemms[0][0]._mode().precision) if gemms else None
            self._records = {} if self._quantizer is None else gather_in_fp8(model, gemms, lambda _: self._quantizer)
            for mode in (torch.inference_mode(False), torch.no_grad()) if torch.is_inference_mode_enabled() else ():
                self._modes.enter_context(mode)

    def _inside_only(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._running:
            raise RuntimeError(
                "FSDP2 gathers a prepared model's embedding only inside the model's own forward. Pass input_ids to the "
                "model itself, and change the embeddings with a forward hook on get_input_embeddings()."
            )
        return own(*args, **kwargs)

    def _with_right_weights(self, gemms: list[list[Converted]], own: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Under another recipe, or none, they are gathered once more, unrounded."""
        if not self._records or _weight_quantizer(gemms[0][0]._mode().precision) == self._quantizer:
            return own(*args, **kwargs)
        linears = [each for gemm in gemms for each in gemm if each in self._records]
        with substituted({(each, "weight"): unrounded(self._records[each]) for each in linears}):
            return own(*args, **kwargs)

    def _put_back(self, model: Any, *_: Any) -> None:
        self._running = False
        if not self._pending:
            reshard(model)
        self._modes.close()

    def _begin_gradients(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """FSDP2 reduces the gradients that a rank has, so if one replica has images, all need their gradients."""
        if not (self._optional and torch.is_grad_enabled()):
            return
        others = args, {name: value for name, value in kwargs.items() if name not in _TEXT}
        used, mesh = _torch.tree_any_only(torch.Tensor, torch.is_floating_point, others), self._options["mesh"]
        for group in mesh.get_all_groups():
            used = bool(Workspace.of(group).agree("a forward of a prepared model", number=used))
        for module in self._optional if used else ():
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
