"""Styles for torch's `parallelize_module`, under which a linear casts before it communicates, and overlaps the two."""

from typing import Any, ClassVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor, parallel
from torch.utils.weak import WeakIdKeyDictionary

from distfp8._torch import class_name
from distfp8.distributed.adapters import split_embeddings
from distfp8.module.arguments import divide
from distfp8.module.converted import ConvertedLinear, is_convertible
from distfp8.module.layouts import Layouts
from distfp8.tensor_parallel.config import Overlap

_successors = WeakIdKeyDictionary()  # so that the next module to hold a tied parameter gets the same DTensor


def _checked(name: str, layout: Any, default: Placement) -> Placement:
    if layout is not None and type(layout) not in (Shard, Replicate):
        raise ValueError(f"{name}={layout!r} must be one Shard(dim) or Replicate().")
    return default if layout is None else layout


class _Style(parallel.ParallelStyle):
    _mode: ClassVar[str]
    _stock: ClassVar[Any]  # torch's style, which serves an embedding
    _defaults: ClassVar[tuple[Placement, Placement]]

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        overlap: bool | None = None,
    ) -> None:
        if overlap not in (None, False, True):
            raise ValueError(f"overlap={overlap!r} must be True to force it, False to forbid it, or None.")
        given = _checked("input_layouts", input_layouts, self._defaults[0])
        wanted = _checked("output_layouts", output_layouts, self._defaults[1])
        self._layouts, self._overlap = Layouts(self._mode, given, wanted, use_local_output), overlap

    def __repr__(self) -> str:
        _, given, wanted, local = self._layouts
        return f"{type(self).__name__}(input_layouts={given!r}, output_layouts={wanted!r}, use_local_output={local})"

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        mode, given, wanted, local = self._layouts
        if isinstance(module, nn.Embedding):
            weight = self._distributed(module.weight, device_mesh, Shard(int(mode == "column")))
            module.weight = weight
            self._stock(input_layouts=given, output_layouts=wanted, use_local_output=local)._apply(module, device_mesh)
            module.weight = weight  # torch's style wrapped it anew
            if device_mesh.size() > 1:
                split_embeddings.add(module)
            return module
        assert isinstance(module, nn.Linear)
        name = "out_features" if mode == "column" else "in_features"
        divide(name, module.weight.shape[mode == "row"], device_mesh.size())
        weight = self._distributed(module.weight, device_mesh, Shard(int(mode == "row")))
        layer, flag = ConvertedLinear.of(module), self._overlap
        layer.split(device_mesh, self._layouts, Overlap(flag, flag) if flag is not False else Overlap(*[False] * 5))
        layer.weight = weight
        if layer.bias is not None:
            layer.bias = self._distributed(layer.bias, device_mesh, Shard(0) if mode == "column" else Replicate())
        return layer

    def _check(self, module: nn.Module, mesh: DeviceMesh) -> None:
        style = type(self).__name__
        if mesh.ndim != 1:
            raise ValueError(f"{style} needs a mesh of one dimension, not {mesh.ndim}. Pass mesh['tp'].")
        if not (is_convertible(module) or isinstance(module, nn.Embedding)):
            raise ValueError(
                f"{style} takes an nn.Linear, converted or not, or an nn.Embedding, but got a {class_name(module)}. "
                "distfp8's own layers take tp_group when they are built."
            )
        if isinstance(module.weight, DTensor):
            raise ValueError(f"{style} got a module that is already sharded. Apply it once, before fully_shard.")

    def _distributed(self, parameter: Any, mesh: DeviceMesh, placement: Placement) -> nn.Parameter:
        if parameter not in _successors:
            shard = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=self.src_data_rank)
            # A view would keep the whole weight's memory.
            _successors[parameter] = nn.Parameter(shard.clone(), parameter.requires_grad)
        successor = _successors[parameter]
        if (successor.device_mesh, successor.placements) != (mesh, (placement,)):
            raise ValueError(
                f"A tied weight is already laid out as {successor.placements[0]!r}, and {type(self).__name__} needs "
                f"{placement!r}. Give a tied embedding RowwiseParallel, and its head ColwiseParallel, on one mesh."
            )
        return successor


class ColwiseParallel(_Style):
    """As torch's: each rank holds some rows of the weight, and gives those features of the output.

    `input_layouts=Shard(dim)` is sequence parallelism along `dim`. `overlap` is True to force it, False to forbid it,
    and None for wherever it pays.
    """

    _mode, _stock, _defaults = "column", parallel.ColwiseParallel, (Replicate(), Shard(-1))


class RowwiseParallel(_Style):
    """As torch's: each rank holds some columns of the weight, and takes those features of the input.

    `output_layouts=Shard(dim)` is sequence parallelism along `dim`. `overlap` is as in `ColwiseParallel`.
    """

    _mode, _stock, _defaults = "row", parallel.RowwiseParallel, (Shard(-1), Replicate())
